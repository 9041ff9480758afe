"""Run folders of format 1, brought up to date as they are opened.

Releases 0.1 and 0.2 stored the version of their rules, where format 2 stores what was decided. This
module alone knows those rules. Stored runs are found by its digests, so these must never change.
"""

import hashlib
import inspect
import json
import platform
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ftmagic.data.examples import example_of
from ftmagic.data.holding_out import Digests, Mask
from ftmagic.data.snapshot import all_rows, digest_of_rows, shared_by_all
from ftmagic.data.splitting import StoredSplit
from ftmagic.data.statistics import digest_of, prompt_and_answer
from ftmagic.messages import Finding, FtmagicError
from ftmagic.recipe.derived import eval_sources, method_of
from ftmagic.recipe.recipe import Recipe, join_keys, split_keys
from ftmagic.records.data import HARMFUL_FAULTS
from ftmagic.records.facts import Facts
from ftmagic.records.folder import EarlierRun, Manifest, Request, RunFolder, Start
from ftmagic.records.model import Layout, Model
from ftmagic.runs.code_digests import codes_in, compiled_parts_of
from ftmagic.runs.user_code import (
    SOURCE,
    Contents,
    PackedCode,
    digest_of_template,
    template_on_disk,
    values_of,
)
from ftmagic.serving.turns import Row

WithLayout = TypeVar("WithLayout", Model, EarlierRun)

_FIRST_EPOCHS, _BATCH_SIZE = 3, 8
_LAYOUTS = {1: Layout(is_flat=True), 2: Layout(mamba_classes="[MZ]amba.*Mixer")}
_WERE_WARNINGS = (
    *HARMFUL_FAULTS.values(), "columns-swapped", "ephemeral-output", "images-unused",
    "labels-near-duplicate", "pixel-boxes", "prompt-prefix-mismatch", "system-prompt-unused",
    "labels-imbalanced", "metric-unfit",
)  # fmt: skip
_KINDS = {
    "tool calls": ("right_arguments", "right_tool"),
    "json": ("field_accuracy", "json_valid", "exact_match"),
    "label": ("accuracy", "macro_f1"),
    "text": ("chrf",),
}
_WERE_EXECUTION_FIELDS = ("eval_delay", "eval_on_start", "eval_steps", "eval_strategy")
_COUNTED_BY_0_1 = (".json", ".safetensors", ".bin", ".model", ".jinja", ".txt", ".py")
_MOST_PARTS = 500


def is_old(folder: RunFolder) -> bool:
    return folder.manifest().format == 1


def _is_of_0_1(folder: RunFolder) -> bool:
    return is_old(folder) and "defaults" not in folder.manifest().experiment


def manifest_of(folder: RunFolder) -> Manifest:
    manifest = folder.manifest()
    keys = {name: each for name, each in manifest.experiment.items() if name != "defaults"}
    if _is_of_0_1(folder) and keys["epochs"] == _FIRST_EPOCHS:
        keys["epochs"] = "auto"
    if is_old(folder) and keys.get("batch_size") == _BATCH_SIZE:
        keys["batch_size"] = "auto"
    return manifest.model_copy(update={"experiment": keys})


def stated(folder: RunFolder, recipe: Recipe) -> Recipe:
    """The recipe with what the run's release took for granted, written out."""
    if not is_old(folder):
        return recipe
    keys: dict[str, object] = {"ignore": tuple(dict.fromkeys((*recipe.ignore, *_WERE_WARNINGS)))}
    if _is_of_0_1(folder):
        usual = {"epochs": _FIRST_EPOCHS, "learning_rate": method_of(recipe).usual_rate(None, 0)}
        keys |= {name: each for name, each in usual.items() if getattr(recipe, name) == "auto"}
        warmup = {} if "warmup_ratio" in recipe.trainer else {"warmup_steps": 0}
        keys |= {"keep": "last", "trainer": warmup | recipe.trainer}
    return recipe.model_copy(update=keys)


def execution_of(folder: RunFolder, recipe: Recipe) -> dict[str, Any]:
    """The keys for a new attempt's request. An old `run.json` lacks the evaluation's fields."""
    execution = split_keys(recipe)[1]
    execution["trainer"] |= _evaluation_fields(recipe.trainer) if is_old(folder) else {}
    return execution


def _evaluation_fields(trainer: dict[str, Any]) -> dict[str, Any]:
    return {name: trainer[name] for name in _WERE_EXECUTION_FIELDS if name in trainer}


def facts_of(folder: RunFolder, facts: Facts) -> Facts:
    """The facts with the model's layout, and with the system prompt and the tools that all rows
    share."""
    model, data = facts.model, facts.data
    if not (model and data) or "layout" in model.model_fields_set or not is_old(folder):
        return facts
    system, tools = folder.manifest().experiment.get("system"), None
    with suppress(FtmagicError):  # its rows are gone
        system, tools = shared_by_all(folder, system)
    data = data.model_copy(update={"system": system, "tools": tools})
    return facts.model_copy(update={"model": _with_layout(model), "data": data})


def earlier_runs(folder: RunFolder) -> list[EarlierRun]:
    return list(map(_with_layout, folder.earlier_runs()))


def _with_layout(record: WithLayout) -> WithLayout:
    if "layout" in record.model_fields_set:
        return record
    return record.model_copy(update={"layout": _LAYOUTS[getattr(record, "loading", 1)]})


def split_of(folder: RunFolder, facts: Facts | None) -> StoredSplit | None:
    """Format 1 noted up to a thousand of the rows that were set aside."""
    data, keys = facts and facts.data, folder.manifest().experiment
    if data and len(noted := data.held_out_numbers) == data.eval_rows:
        return lambda rows, _: (np.isin(rows, noted), np.isin(rows, data.validation_numbers))
    if not is_old(folder):
        return None

    def split(rows: Any, digests: Digests) -> tuple[Mask, Mask]:
        if _is_of_0_1(folder):
            held = _split_as_0_1(digests, keys["eval_data"], keys["seed"])
        else:
            both = np.array([*map(_digests_as_0_2, all_rows(folder))], np.uint64)[rows]
            held = _split_as_0_2(both[:, 0], both[:, 1], keys["eval_data"], keys["seed"])
        return held, np.zeros_like(held)

    return split


def _digests_as_0_2(row: Row) -> tuple[int, int]:
    example = None if "text" in row else example_of(row)
    return prompt_and_answer(row)[0], digest_of(example.reference) if example else 0


def _split_as_0_2(prompts: Digests, answers: Digests, asked: str | float, seed: int) -> Mask:
    distinct, firsts, sizes = np.unique(prompts, return_index=True, return_counts=True)
    total = len(distinct)
    count = _count(total, asked, round(min(max(0.1 * total, 30), 0.2 * total, 200)))
    _, strata, members = np.unique(answers[firsts], return_inverse=True, return_counts=True)
    draw = np.random.RandomState(seed)
    order = np.lexsort((draw.permutation(total), draw.permutation(len(members))[strata]))
    is_needed = (members[strata] == 1) & (2 * len(members) <= total)
    free = order[(~is_needed & (sizes <= max(count, np.median(sizes) if total else 0)))[order]]
    free = free if len(free) >= count else order
    chosen = free[((np.arange(count) + 0.5) * len(free) / max(count, 1)).astype(int)]
    return np.isin(prompts, distinct[chosen])


def _split_as_0_1(rows: Digests, asked: str | float, seed: int) -> Mask:
    total = len(distinct := np.unique(rows))
    count = _count(total, asked, min(200, round(0.05 * total)))
    return np.isin(rows, distinct[np.random.RandomState(seed).permutation(total)[:count]])


def _count(total: int, asked: str | float, usual: int) -> int:
    if isinstance(asked, float):
        return min(max(1, round(asked * total)), max(total - 1, 0))
    if isinstance(asked, int):
        return asked if asked < total else 0
    return usual if asked == "auto" and total >= 100 else 0


def kinds_of(folder: RunFolder) -> dict[str, tuple[str, ...]] | None:
    """The kinds of task that the run's release knew, with their metrics."""
    return _KINDS if is_old(folder) else None


def base_files(manifest: Manifest, own: list[Path], others: list[Path]) -> Iterator[list[Path]]:
    """Release 0.1 took files for a part of the base by their endings. The newest may be new."""
    own = [path for path in own if path.suffix in _COUNTED_BY_0_1]
    others = [path for path in others if path.suffix in _COUNTED_BY_0_1]
    others.sort(key=lambda path: path.stat().st_mtime)
    for count in range(len(others), -1, -1) if manifest.format == 1 else ():
        yield [*own, *others[:count]]


def has_the_fingerprint(
    folder: RunFolder, recipe: Recipe, contents: Contents, start: Start | None
) -> bool:
    """`recipe` is as its cell has it, with nothing taken over from an earlier stage."""
    manifest, stored = manifest_of(folder), folder.manifest().fingerprint
    latest = _first_request(folder, reversed(folder.attempt_numbers()))
    if latest and not _is_of_0_1(folder):  # 0.2 chose its weights by these, unlike 0.1
        then = _evaluation_fields(latest.execution["trainer"])
        if then != _evaluation_fields(recipe.trainer):
            return False
    if contents.code.digest and _began_under_another_python(folder):
        begun = join_keys(manifest.experiment, {"trainer": {}})
        own = Contents(digest_of_rows(folder), contents.code, digest_of_template(begun, folder))
        stored = _fingerprint(folder, begun, own, manifest.start)
    return _fingerprint(folder, recipe, contents, start) == stored


def _fingerprint(folder: RunFolder, recipe: Recipe, contents: Contents, start: Start | None) -> str:
    manifest, experiment = folder.manifest(), split_keys(recipe)[0]
    given = recipe.model_dump(mode="json", exclude_defaults=True)
    left_out = {"data", "columns", *(["eval_data"] if eval_sources(recipe) else [])}
    left_out |= {"chat_template"} if template_on_disk(recipe) else set()
    left_out |= {"epochs"} if _is_of_0_1(folder) and recipe.epochs == _FIRST_EPOCHS else set()
    left_out |= {"batch_size"} if recipe.batch_size == _BATCH_SIZE else set()
    keys = {name: given[name] for name in (given.keys() & experiment.keys()) - left_out}
    fields = {k: v for k, v in experiment["trainer"].items() if k not in _WERE_EXECUTION_FIELDS}
    model = manifest.experiment["model"] if manifest.model_digest else recipe.model
    digest = contents.rows + _digest_of_bytecode(contents.code) + contents.template
    parts = [keys | {"model": model, "trainer": fields}, digest, manifest.model_digest]
    text = json.dumps([*parts, start and start.digest], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def comparable_values(folder: RunFolder, code: PackedCode) -> tuple[dict[str, str], dict[str, str]]:
    """The digests of what the code reads, as the run stored them and as they are now."""
    stored = folder.reward_values()
    if not stored or SOURCE in stored:
        return stored, code.values
    now = values_of(code.functions, compiled_parts_of)
    if _began_under_another_python(folder):  # so only what holds no code can be compared
        now = dict(now.items() & code.values.items())
        stored = {name: stored.get(name, "") for name in now}
    return stored, now


def forget_foreign_bytecode(folder: RunFolder, staged: RunFolder) -> list[Finding]:
    """Digests that this Python cannot make give way to those of the present code's source."""
    is_by_bytecode = SOURCE in staged.reward_values().keys() - folder.reward_values()
    if not (is_by_bytecode and _began_under_another_python(folder)):
        return []
    with suppress(OSError):
        (folder.path / "reward-values.json").unlink()
    finding = Finding(
        id="reward-values-changed",
        level="warning",
        message=f"`{folder.label}` knew its functions by the bytecode of another Python. It is "
        "taken to have had the present ones, whose names and values are the same.",
        fix="If you have edited one since, start anew with `--fresh`.",
    )
    return [finding]


def _began_under_another_python(folder: RunFolder) -> bool:
    first = _first_request(folder, folder.attempt_numbers())
    version = first.preflight.facts.host.python if first else ""
    return bool(version) and version.split(".")[:2] != list(platform.python_version_tuple()[:2])


def _first_request(folder: RunFolder, numbers: Iterable[int]) -> Request | None:
    return next(filter(None, (folder.attempt(number).request() for number in numbers)), None)


def _digest_of_bytecode(code: PackedCode) -> str:
    digest = hashlib.sha256()
    for _, _, function in code.functions:
        digest.update(repr(list(map(_by_bytecode, _parts(function)))).encode())
    return digest.hexdigest() if code.functions else ""


def _parts(function: object) -> list[object]:
    """The function, and what it names, nearest first."""
    found, opened = [function], {id(function)}
    for owner in found:
        for _, part in _named_by(owner) if len(found) < _MOST_PARTS else ():
            if id(part) not in opened or _is_plain(part):
                opened.add(id(part))
                found.append(part)
    return found


def _named_by(owner: object) -> Iterator[tuple[str, object]]:
    if isinstance(owner, partial):
        yield "func", owner.func
        yield from ((f"args[{index}]", each) for index, each in enumerate(owner.args))
        yield from owner.keywords.items()
    elif inspect.ismethod(owner):
        yield from (("self", owner.__self__), (owner.__name__, owner.__func__))
    elif inspect.isfunction(owner) and _is_the_users(owner):
        names = dict.fromkeys(name for code in codes_in(owner.__code__) for name in code.co_names)
        yield from ((n, owner.__globals__[n]) for n in names if n in owner.__globals__)
        with suppress(ValueError):  # a variable of its closure is not bound yet
            yield from inspect.getclosurevars(owner).nonlocals.items()
        parameters = inspect.signature(owner).parameters.values()
        yield from (
            (each.name, each.default) for each in parameters if each.default is not each.empty
        )
    elif isinstance(owner, type) and hasattr(owner, "on_step_end"):
        yield from ((n, each) for n, each in vars(owner).items() if inspect.isfunction(each))
    elif _is_the_users(type(owner)):
        yield from getattr(owner, "__dict__", {}).items()
        yield from ((n, each) for n, each in vars(type(owner)).items() if inspect.isfunction(each))


def _is_the_users(definition: Any) -> bool:
    """Made in a notebook, a script or a function, and so not imported by the worker."""
    return definition.__module__ in ("__main__", "<run_path>") or "<" in definition.__qualname__


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | bytes | int | float | None)


def _by_bytecode(part: object) -> object:
    if not inspect.isfunction(part):
        if isinstance(part, frozenset):  # as `in {"a", "b"}` compiles to, in this process's order
            return sorted(repr(each) for each in part if _is_plain(each))
        return part if _is_plain(part) else part.pattern if isinstance(part, re.Pattern) else None
    return [
        (code.co_code, code.co_names, [*map(_by_bytecode, code.co_consts)])
        for code in codes_in(part.__code__)
    ]

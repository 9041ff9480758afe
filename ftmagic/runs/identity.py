"""Which run a recipe has already: its fingerprint, and putting back what a copy has lost."""

import filecmp
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftmagic.data.snapshot import holds_the_same_rows
from ftmagic.messages import Finding, FtmagicError, code, fixed
from ftmagic.recipe.derived import eval_sources, model_of
from ftmagic.recipe.recipe import Recipe, join_keys, split_keys
from ftmagic.records.checkpoints import Checkpoint
from ftmagic.records.data import HARMFUL_FAULTS, IMBALANCED
from ftmagic.records.files import copy_once, files_under
from ftmagic.records.folder import Manifest, RunFolder, Start, weights_in
from ftmagic.records.ladder import ModelName
from ftmagic.runs import migration
from ftmagic.runs.base import folder_of, is_base_of, model_digest
from ftmagic.runs.user_code import Contents, PackedCode, template_on_disk
from ftmagic.runs.watch import Watch

ID_CHARACTERS = 10


def experiment_of(recipe: Recipe) -> dict[str, Any]:
    """The run must find its model from any working directory."""
    named = recipe.model
    model = _absolute(named) if isinstance(named, str) else list(map(_absolute, named))
    return split_keys(recipe)[0] | {"model": model}


def _absolute(model: str) -> str:
    folder = folder_of(model)
    return str(replace(ModelName.of(model), base=folder)) if folder else model


def _models_of(recipe: Recipe) -> object:
    """A list's folders count by their files too, as a single one does through its digest."""
    named = experiment_of(recipe)["model"]
    return named if isinstance(named, str) else [[each, model_digest(each)] for each in named]


def fingerprint(recipe: Recipe, contents: Contents, start: Start | None) -> str:
    return _fingerprint(recipe, contents, start, _models_of(recipe), model_digest(model_of(recipe)))


def is_run_of(
    folder: RunFolder,
    recipe: Recipe,
    contents: Contents,
    start: Start | None,
    as_typed: Recipe | None = None,
) -> bool:
    """`as_typed` is the recipe before it took keys over from an earlier stage.

    A fingerprint holds a base folder's path, so that is taken from the run, and the folder's files
    are compared instead.
    """
    manifest = folder.manifest()
    is_local = manifest.model_digest is not None
    if is_local != bool(folder_of(named := model_of(recipe))):
        return False
    then = replace(ModelName.of(str(manifest.experiment["model"])), base="")
    if is_local and then != replace(ModelName.of(named), base=""):
        return False
    if migration.is_old(folder):
        is_same = migration.has_the_fingerprint(folder, as_typed or recipe, contents, start)
    else:
        model = manifest.experiment["model"] if is_local else _models_of(recipe)
        key = _fingerprint(recipe, contents, start, model, manifest.model_digest)
        is_same = key == manifest.fingerprint
    return is_same and (not is_local or is_base_of(manifest, named))


def changed_values(folder: RunFolder, code: PackedCode) -> list[str]:
    """The names of what the code reads, where that is not what the run has stored."""
    stored, now = migration.comparable_values(folder, code)
    return sorted({name for name, _ in stored.items() ^ now.items()}) if stored else []


def _fingerprint(
    recipe: Recipe, contents: Contents, start: Start | None, model: object, base_digest: str | None
) -> str:
    # Keys at their default are left out, so that a release which adds one finds older runs.
    experiment = split_keys(recipe)[0]
    stated = recipe.model_dump(mode="json", exclude_defaults=True)
    # These say where the rows came from. The rows themselves stand in for them.
    about_sources = {"data", "columns", "teacher", "corrections"}
    about_sources |= {"eval_data"} if eval_sources(recipe) else set()
    about_sources |= {"chat_template"} if template_on_disk(recipe) else set()
    keys = {name: stated[name] for name in (stated.keys() & experiment.keys()) - about_sources}
    keys |= {"model": model, "trainer": experiment["trainer"]}
    if kept := set(recipe.ignore) & {*HARMFUL_FAULTS.values(), IMBALANCED}:  # which decide the rows
        keys["ignore"] = sorted(kept)
    digest = contents.rows + contents.code.digest + contents.template
    parts = [keys, digest, base_digest, start and start.digest]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def find_existing(
    runs: Path,
    wanted: Manifest,
    packed: PackedCode,
    is_wanted: Callable[[RunFolder], bool],
    notes: list[Finding],
) -> Watch | None:
    """`wanted` is what a new run would get. Work that is passed over is noted."""
    alike, with_other_rows = [], []
    for folder in map(RunFolder, runs.glob("*")):
        has_work = bool(folder.attempt_numbers()) or folder.adapter.exists()
        if has_work and folder.path.name.startswith(wanted.fingerprint[:ID_CHARACTERS]):
            if not folder.exists:
                folder.write_manifest(wanted)
                notes.append(fixed("run-restored", "Wrote the run's lost `run.json` again."))
            folder.manifest()  # which says why, if it cannot be read
        with suppress(FtmagicError):
            manifest = migration.manifest_of(folder)
            if has_work and is_wanted(folder):
                alike.append((manifest.created, folder))
            elif has_work and not folder.adapter.exists() and _differs_in_rows(manifest, wanted):
                with_other_rows.append((manifest.created, folder.label))
    folders = [folder for _, folder in sorted(alike, key=lambda each: each[0], reverse=True)]
    changed = {each: changed_values(each, packed) for each in folders}
    if not (newest := next((each for each in folders if not changed[each]), None)):
        notes += [_other_values(each, changed[each]) for each in folders[:1]]
        notes += [_other_rows(max(with_other_rows)[1])] if with_other_rows and not folders else []
        return None
    try:
        watch = Watch(newest)
    except FtmagicError:
        if any(newest.attempt(number).had_a_worker for number in newest.attempt_numbers()):
            raise
        return None  # its kernel died as it was starting it
    if watch.state.status == "finished" and (
        not weights_in(newest.adapter) or Checkpoint(newest.adapter).damaged_files()
    ):
        message = f"The adapter of `{newest.label}` is missing or damaged, so this is a new run."
        notes.append(Finding(id="adapter-damaged", level="warning", message=message))
        return None
    return watch


def restore(watch: Watch, staged: RunFolder) -> list[Finding]:
    """The files that the kernel has just made anew take the place of lost or damaged ones."""
    folder, notes = watch.folder, []
    if watch.was_incomplete:
        message = "Some of the run's records were missing, and were read from its last save."
        notes.append(fixed("run-restored", message))
    if staged.reward_values() and not folder.reward_values():
        notes.append(_unknown_values(folder))
    else:
        notes += migration.forget_foreign_bytecode(folder, staged)
    for path in files_under(staged.path):
        kept = folder.path / path.relative_to(staged.path)
        is_rows = path.suffix == ".jsonl"
        is_whole = kept.exists() and (path.parent != staged.images or filecmp.cmp(kept, path))
        if holds_the_same_rows(kept, path) if is_rows else is_whole:
            continue
        with suppress(OSError):  # a run that is only shown may be read-only
            kept.unlink(missing_ok=True)
            copy_once(path.parent, kept.parent, [path.name])
            if is_rows:
                message = f"The run's copy of its rows, `{kept.name}`, was missing or damaged."
                notes.append(fixed("run-restored", f"{message} It was made again from the source."))
    return notes


def _differs_in_rows(earlier: Manifest, wanted: Manifest) -> bool:
    """Whether the same cell made it. Keys that it did not store count as unset."""
    then, now = (join_keys(each.experiment, {"trainer": {}}) for each in (earlier, wanted))
    is_same_model = (earlier.model_digest, earlier.start) == (wanted.model_digest, wanted.start)
    return is_same_model and then.model_dump(mode="json") == now.model_dump(mode="json")


def _other_rows(label: str) -> Finding:
    return fixed(
        "rows-changed",
        f"This is a new run, because what the recipe names now reads otherwise than for the "
        f"unfinished `{label}`: it has changed, or that release of ftmagic misread it.",
    )


def _other_values(folder: RunFolder, names: list[str]) -> Finding:
    return Finding(
        id="reward-values-changed",
        level="fixed",
        message=f"This is a new run, because the rewards read other values than in "
        f"`{folder.label}`: {code(names)}.",
        fix="To go on with that run, put them back. If they are only a log or a cache, delete its "
        "`reward-values.json`.",
    )


def _unknown_values(folder: RunFolder) -> Finding:
    return Finding(
        id="reward-values-changed",
        level="warning",
        message=f"`{folder.label}` has no record of the lists, dicts and objects that its rewards "
        "read. It is taken to have had the present ones.",
        fix="If you have changed one since, start anew with `--fresh`.",
    )

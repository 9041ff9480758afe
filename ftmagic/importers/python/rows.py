"""A script's rows: as a source or as its own code, and whether they hold more than text."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ftmagic.importers.common import SourceValues, set_sources, sources_of
from ftmagic.importers.draft import lacking
from ftmagic.importers.python.excerpt import Needs
from ftmagic.importers.python.values import Call, Function, Part, is_call, name_of
from ftmagic.importers.source_keys import Entry, Keys, is_count, is_plain

_OF_AUDIO = re.compile(r"(input_)?audios?|input_features|sampling_rate", re.IGNORECASE)
_OF_VISION = ("UnslothVisionDataCollator", "DataCollatorForVisionLanguageModeling")
_SEEING = ("Vision", "ImageText", "VL")

_LOADING = ("path", "name", "split", "data_files")
_INERT = ("token", "use_auth_token", "cache_dir", "num_proc", "trust_remote_code", "streaming")
_SAME_ROWS = ("shuffle", "with_format", "flatten_indices")
_STANDARDIZING = ("standardize_sharegpt", "standardize_data_formats")
_OF_A_TEMPLATE = ("apply_chat_template", "removeprefix")


def takes_images(trainer: Call, collator: Entry | None, calls: Sequence[Call]) -> bool:
    """Audio is refused. Without a collator of its own, a script cannot train on any."""
    own = collator.value if collator else None
    in_collator = set(_words(own.node)) if isinstance(own, Function) else set()
    parts = {kind for step in trainer.before for kind in _kinds_of_parts(step.node)}
    has_audio = any(map(_OF_AUDIO.fullmatch, in_collator | parts))
    if collator and (has_audio or any(is_call(each, "Audio") for each in calls)):
        raise lacking(f"training on audio (`data_collator={collator.code}`)")
    loaders = (name_of(each.owner) for each in calls if each.name == "from_pretrained")
    sees = any(kind in name for name in loaders for kind in _SEEING)
    return is_call(own, *_OF_VISION) or "images" in in_collator or (sees and "image" in parts)


def _words(node: ast.AST) -> Iterator[str]:
    for each in ast.walk(node):
        if isinstance(each, ast.keyword | ast.Constant):
            yield str(each.arg if isinstance(each, ast.keyword) else each.value)


def _kinds_of_parts(node: ast.AST) -> Iterator[str]:
    """Each `"type"` in a dict that is written out."""
    for each in (each for each in ast.walk(node) if isinstance(each, ast.Dict)):
        for key, value in zip(each.keys, each.values, strict=True):
            if getattr(key, "value", None) == "type" and isinstance(value, ast.Constant):
                yield str(value.value)


@dataclass
class _Loaded:
    sources: list[SourceValues]
    held_out: Any
    conversations: str | None
    """The column that the script only writes in the chat template."""


def translate_rows(keys: Keys, needs: Needs, calls: Sequence[Call]) -> None:
    draft = keys.draft
    train, held_out = (_loaded(keys.get(name)) for name in ("train_dataset", "eval_dataset"))
    formatting = keys.entry("formatting_func")
    by_template = _templated_column(formatting.value) if formatting else None
    is_formatted = bool(formatting and not by_template)
    is_split = bool(train and held_out and train.held_out and train.sources == held_out.sources)
    for name, to, loaded in (
        ("train_dataset", "data", train),
        ("eval_dataset", "eval_data", held_out),
    ):
        if not (entry := keys.entry(name)):
            continue
        if loaded and is_split and not is_formatted and to == "eval_data":
            keys.say(name, "translated", f"{draft.set(to, loaded.held_out)}, of other rows.")
        elif loaded and (is_split or not loaded.held_out) and not is_formatted:
            keys.say(name, "translated", f"{set_sources(draft, to, loaded.sources)}.")
        else:
            code = _formatted(entry.code, formatting) if formatting and is_formatted else entry.code
            needs.rows(keys, name, to, code)
    if not keys.has("eval_dataset"):
        keys.translate("eval_dataset", "eval_data", "none")
    if draft.method == "sft":
        column = by_template or (train.conversations if train else None)
        _what_is_learnt(keys, needs, calls, column, is_formatted)


def _what_is_learnt(
    keys: Keys, needs: Needs, calls: Sequence[Call], conversations: str | None, is_formatted: bool
) -> None:
    draft = keys.draft
    masks = [each.name for each in calls if each.name == "train_on_responses_only"]
    if is_call(keys.get("data_collator"), "DataCollatorForCompletionOnlyLM"):
        masks.append("data_collator")
    field = keys.get("dataset_text_field")
    if draft.has_images:
        why = "The rows' conversations are written by the model's processor."
        keys.say("dataset_text_field formatting_func", "auto", why)
        return
    if conversations:
        line = draft.set("columns", {"messages": conversations})
        why = f"{line}. ftmagic writes them in the model's own template."
        keys.say("formatting_func dataset_text_field", "translated", why)
        line = draft.set("train_on", "answers" if masks else "everything")
        draft.note("translated", next(iter(masks), "apply_chat_template"), f"{line}.")
        keys.say("data_collator" if masks else "", "translated", f"{line}.")
        return
    if is_formatted or (not field and needs.makes_a_text_column()):
        line = draft.set("columns", {"text": "text"})
        keys.say("formatting_func", "translated", f"The code below calls it, for {line}.")
    for name in masks:
        why = "All of a text is learnt. For the answers alone, give `prompt` and `completion`."
        keys.say(name, "not supported", why) if keys.has(name) else draft.note(
            "not supported", name, why
        )


def _formatted(rows: str, function: Any) -> str:
    """Older TRL gave the function a batch, over which it had to loop."""
    body = ast.walk(function.value.node) if isinstance(function.value, Function) else ()
    batched = (
        ", batched=True" if any(isinstance(each, ast.For | ast.ListComp) for each in body) else ""
    )
    call = function.code if function.code.isidentifier() else f"({function.code})"
    return rows and function.code and f"({rows}).map(lambda row: {{'text': {call}(row)}}{batched})"


def _loaded(rows: Any) -> _Loaded | None:
    """How the rows were loaded, from the trainer back through the steps that a recipe can say."""
    split = limit = held_out = conversations = None
    while not is_call(rows, "load_dataset"):
        if isinstance(rows, Part) and isinstance(rows.key, str) and not split:
            split, rows = rows.key, rows.owner
        elif is_call(rows, "train_test_split") and split and not limit and not held_out:
            held_out, split, rows = rows.value("test_size"), None, rows.owner
            if not isinstance(held_out, int | float):
                return None
        elif is_call(rows, *_SAME_ROWS) and not limit:
            rows = rows.owner
        elif is_call(rows, *_STANDARDIZING):
            rows = rows.value("dataset")
        elif is_call(rows, "select", "take") and not limit and (limit := _first(rows)):
            rows = rows.owner
        elif is_call(rows, "map") and not conversations:
            if not (conversations := _templated_column(rows.value("function"))):
                return None
            rows = rows.owner
        else:
            return None
    given = {name: each.value for name, each in rows.entries("path", "name").items()}
    loading = [given.pop(name, None) for name in _LOADING]
    loading[2] = loading[2] or split
    if given.keys() - set(_INERT) or not is_plain(loading) or not (found := sources_of(*loading)):
        return None
    if limit and (len(found) > 1 or "limit" in found[0]):
        return None
    return _Loaded(
        [each | {"limit": limit} if limit else each for each in found], held_out, conversations
    )


def _first(call: Call) -> int | None:
    count = call.value("indices")
    if is_call(count, "range") and len(count.arguments) == 1:
        count = count.value("stop")
    return count if is_count(count) else None


def _templated_column(function: object) -> str | None:
    if not isinstance(function, Function):
        return None
    nodes = list(ast.walk(function.node))
    called = [getattr(each.func, "attr", "") for each in nodes if isinstance(each, ast.Call)]
    read = [
        each.slice.value
        for each in nodes
        if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Load)
        and isinstance(each.slice, ast.Constant)
    ]  # fmt: skip
    builds = any(isinstance(each, ast.List | ast.BinOp | ast.JoinedStr | ast.If) for each in nodes)
    is_alone = _OF_A_TEMPLATE[0] in called and set(called) <= set(_OF_A_TEMPLATE) and not builds
    return read[0] if is_alone and len(read) == 1 and isinstance(read[0], str) else None

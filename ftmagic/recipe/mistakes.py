"""What is wrong with a recipe, in the user's terms and with the line to mend."""

import re
from collections.abc import Collection, Iterator, Mapping
from math import prod
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ftmagic.messages import Finding, code, did_you_mean, mistake, shortened
from ftmagic.recipe.sources import BY_COLUMN, ByColumn
from ftmagic.recipe.trainer_keys import INERT_FIELDS, MICRO_BATCH_FIELD, OWNED_FIELDS
from ftmagic.recipe.values import Key
from ftmagic.recipe.writing import write_value

_RECOMPUTING = "gradient_checkpointing use_gradient_checkpointing activation_checkpointing"
# Our key, and its value when theirs is on and when it is off.
_SWITCHES = {
    "bf16": ("precision", "bf16", "auto"),
    "fp16": ("precision", "fp16", "auto"),
    "load_in_4bit": ("quantization", "4bit", "none"),
    "load_best_model_at_end": ("keep", "best", "last"),
    "load_in_8bit": ("quantization", "8bit", "auto"),
    "disable_gradient_checkpointing": ("checkpointing", "off", "on"),
    **dict.fromkeys(_RECOMPUTING.split(), ("checkpointing", "on", "off")),
    **dict.fromkeys(("train_on_inputs", "train_on_prompt"), ("train_on", "everything", "answers")),
    "assistant_only_loss": ("train_on", "answers", "everything"),
}
_MICRO_BATCH, _ACCUMULATION = (MICRO_BATCH_FIELD, "micro_batch_size"), "gradient_accumulation_steps"
_PACKING = ("packing", "sample_packing", "neat_packing", "eval_sample_packing", "padding_free")


def key_of(field: FieldInfo) -> Key:
    return next(item for item in field.metadata if isinstance(item, Key))


def locate(
    mistakes: list[Finding], lines: Mapping[str, int], skip: Collection[str] = ()
) -> list[Finding]:
    """Give each finding the line of its key, or of the nearest key above that has one."""
    located = []
    for found in mistakes:
        path = next((path for path in _spellings(found.key or "") if path in lines), None)
        if not any(path == skipped or skipped.startswith(f"{found.key}.") for skipped in skip):
            located.append(found.model_copy(update={"line": lines[path] if path else None}))
    return located


def _spellings(dotted: str) -> Iterator[str]:
    """The path and its parents; also without the index that a lone source is given."""
    parts = dotted.split(".")
    for end in range(len(parts), 0, -1):
        yield ".".join(parts[:end])
        if parts[1:2] == ["0"]:
            yield ".".join([parts[0], *parts[2:end]])


def section_in(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def _each(names: str, ours: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), ours)


_RENAMED = {
    **_each("model_name_or_path model_name base_model model_id", "model"),
    **_each("model_revision", "revision"),
    **_each("dataset datasets dataset_name train_dataset", "data"),
    **_each("eval_dataset test_datasets val_size val_set_size", "eval_data"),
    **_each("cutoff_len max_seq_length sequence_len", "max_length"),
    **_each("num_train_epochs num_epochs", "epochs"),
    **_each("stage rl", "method"),
    **_each("lr", "learning_rate"),
    **_each("output_dir", "output"),
    **_each("save_steps", "save_every"),
    **_each("default_system system_prompt default_system_message", "system"),
    **_each("reward_funcs", "rewards"),
    **_each("random_state", "seed"),
    **_each("early_stopping_patience early_stopping_steps", "patience"),
    **_each("gradient_checkpointing_layers", "checkpointing"),
    **_each("dataset_text_field", "columns.text"),
    **_each("lora_r lora_rank r rank", "lora.r"),
    **_each("lora_alpha alpha", "lora.alpha"),
    **_each("lora_dropout", "lora.dropout"),
    **_each("lora_target lora_target_modules target_modules", "lora.targets"),
    **_each("lr_scheduler lr_scheduler_type", "trainer.lr_scheduler_type"),
    **_each("warmup_steps warmup_ratio", "trainer.warmup_steps"),
    **_each("optim optimizer", "trainer.optim"),
    **_each("beta pref_beta rl_beta", "trainer.beta"),
    **{
        name: f"trainer.{name}"
        for name in (
            "weight_decay", "max_grad_norm", "eval_steps", "num_generations",
            "max_completion_length", "neftune_noise_alpha",
        )
    },
}  # fmt: skip


def our_line(given: Mapping[str, object], name: str) -> str | None:
    """The recipe's line for one of the keys in `given`, with those others that end up on the same
    line."""
    if name in (*_MICRO_BATCH, _ACCUMULATION):
        return f"batch_size: {_effective_batch(given)}"
    if not (path := _path_of(name)):
        return None
    section, _, key = path.rpartition(".")
    if not section:
        return f"{key}: {write_value(_value_of(name, given[name]), key)}"
    paths = {other: _path_of(other) or "" for other in given}
    inside = {
        path.removeprefix(f"{section}."): _value_of(other, given[other])
        for other, path in paths.items()
        if path.startswith(f"{section}.")
    }
    return f"{section}: {write_value(inside, '')}"


def advice_on(given: Mapping[str, object], name: str) -> str:
    """What to do about another tool's key, or nothing where it is not known."""
    if line := our_line(given, name):
        advice = f"Write `{shortened(line, 200)}` instead."
        if line.startswith("batch_size"):
            advice += (
                " It counts the rows of a whole step: the micro-batch, times the steps of "
                "gradient accumulation, times the devices."
            )
        return advice
    if name in _PACKING:
        return "Remove it: the fast path packs each step's rows unasked, without mixing them."
    if name in INERT_FIELDS:
        return f"Remove it: {INERT_FIELDS[name]}."
    return OWNED_FIELDS.get(name, "").replace(" at the top level", "")


def _effective_batch(given: Mapping[str, object]) -> int | str:
    """Beside gradient accumulation, `batch_size` was meant as the micro-batch."""
    trainer = given.get("trainer")
    known = {**(trainer if isinstance(trainer, Mapping) else {}), **given}
    micro_batch = next((known[each] for each in (*_MICRO_BATCH, "batch_size") if each in known), "")
    factors = [
        str(each) for each in (micro_batch, known.get(_ACCUMULATION, 1), known.get("devices", 1))
    ]
    are_numbers = all(each.isascii() and each.isdigit() and len(each) < 10 for each in factors)
    return prod(map(int, factors)) if are_numbers else "N"


def _path_of(name: str) -> str | None:
    if name == "quantization_bit":
        return "quantization"
    return _SWITCHES[name][0] if name in _SWITCHES else _RENAMED.get(name)


def _value_of(name: str, value: object) -> Any:
    word = str(value).lower() if isinstance(value, str | int) else ""
    if name == "quantization_bit":
        return f"{word}bit"
    if name in _SWITCHES:
        key, when_on, when_off = _SWITCHES[name]
        if word in ("auto", "unsloth"):
            return "offload" if key == "checkpointing" and word == "unsloth" else "auto"
        return when_on if word in ("true", "on", "yes", "1") else when_off
    if word == "all" and _RENAMED[name] == "lora.targets":
        return "all-linear"
    return value if word or isinstance(value, list | float) else "..."


def explain(
    error: ValidationError, schema: type[BaseModel], keys: Mapping[str, object]
) -> list[Finding]:
    """One mistake for each key at fault; pydantic gives one for each branch of a union."""
    by_key: dict[str | None, Finding] = {}
    for details in error.errors():
        found = _explain_one(details, schema, keys)
        by_key.setdefault(found.key, found)
    # A list whose only item is wrong is reported as empty too, and a misspelt key as missing.
    return [
        found
        for key, found in by_key.items()
        if not any(str(other).startswith(f"{key}.") for other in by_key)
        and not (
            found.message.endswith("is missing.")
            and any(other.fix.startswith(_standing_for(key)) for other in by_key.values())
        )
    ]


def _standing_for(key: str | None) -> tuple[str, ...]:
    return f"Did you mean `{key}`?", f"Write `{key}: "


def _explain_one(
    details: ErrorDetails, schema: type[BaseModel], keys: Mapping[str, object]
) -> Finding:
    path: list[str] = []
    section: type[BaseModel] | None = schema
    key = Key("experiment", "", "")
    for index, part in enumerate(details["loc"]):
        is_last = index == len(details["loc"]) - 1
        if section and details["type"] == "extra_forbidden" and is_last:
            return _unknown_key([*path, str(part)], section, schema, keys)
        if part == BY_COLUMN:
            section = ByColumn
        elif section and isinstance(part, int):
            path.append(str(part))
        elif section and part in section.model_fields:
            field = section.model_fields[str(part)]
            path.append(str(part))
            key, section = key_of(field), section_in(field.annotation)
    dotted, shown = ".".join(path), _shown(path)
    if details["type"] == "missing":
        return mistake(dotted, f"`{path[-1]}` is missing.", f"Add it, with {key.expects}.")
    if details["type"] == "value_error":
        return mistake(dotted, f"`{shown}` {details['ctx']['error']}")
    given = details["input"]
    if given is None:
        return mistake(dotted, f"`{shown}` has no value.", f"Give it {key.expects}.")
    if not isinstance(given, str | int | float):
        fix = "Put text that starts with a bracket in quotes." if key.expects == "text" else ""
        kind = "map" if isinstance(given, dict) else type(given).__name__
        return mistake(dotted, f"`{shown}` must be {key.expects}, not this {kind}.", fix)
    message = f"`{shown}` must be {key.expects}, not `{shortened(str(given))}`."
    if section and re.match(r"\w+:\S", str(given)):
        return mistake(dotted, message, "Write `key: value`, with a space after the colon.")
    return mistake(dotted, message, did_you_mean(str(given), key.choices))


def _unknown_key(
    path: list[str], section: type[BaseModel], schema: type[BaseModel], keys: Mapping[str, object]
) -> Finding:
    name, known = path[-1], section.model_fields
    if ":" in name or "=" in name:
        fix = "Write `key: value`, with a colon and a space."
    elif section is not schema and name in schema.model_fields:
        fix = "It belongs at the top level: remove its indent."
    else:
        fix = _in_our_words(path, keys) or did_you_mean(name, known)
        fix = fix or f"The keys are {code(known, most=40)}."
    where = f"`{_shown(path[:-1])}`" if path[:-1] else "a recipe"
    return mistake(".".join(path), f"`{shortened(name)}` is not a key of {where}.", fix)


def _in_our_words(path: list[str], keys: Mapping[str, object]) -> str:
    """The cure for another tool's key."""
    beside = keys if len(path) == 1 else keys.get("lora") if path[:-1] == ["lora"] else None
    return advice_on(beside, path[-1]) if isinstance(beside, Mapping) else ""


def _shown(path: list[str]) -> str:
    return ".".join(part for part in path if not part.isdigit() and part != "source")

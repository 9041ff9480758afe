"""Other tools' keys that people write in a recipe, and our line for each."""

from collections.abc import Mapping
from math import prod
from typing import Any

from ftmagic.messages import shortened
from ftmagic.recipe.trainer_keys import INERT_FIELDS, MICRO_BATCH_FIELD, OWNED_FIELDS
from ftmagic.recipe.writing import write_value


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


def our_line(given: Mapping[str, object], name: str) -> str | None:
    """For one of the keys in `given`, with those others that end up on the same line."""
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

"""Resolve every `auto`. The rest is planned as asked, and the checks refuse the impossible."""

import math
from functools import partial

from ftmagic.planning.memory import resident_bytes, step_bytes
from ftmagic.planning.precision import best_precision
from ftmagic.planning.updates import Schedule
from ftmagic.recipe.schema import Recipe
from ftmagic.recipe.trainer_keys import MICRO_BATCH_FIELD
from ftmagic.records.facts import Data, Device, Memory, Model, Plan, Precision, Quantization
from ftmagic.records.wording import size

_LORA_RATE = 2e-4
# The estimate is rough, so recomputation is spared only where memory is ample.
_AMPLE_SHARE = 0.6
# A CPU is fastest on small micro-batches; a GPU needs large ones to stay busy.
_MICRO_BATCH_TOKENS = {"cpu": 512, "mps": 1024, "cuda": 2048}
_LARGE_GPU_BYTES, _LARGE_GPU_TOKENS = 30 * 2**30, 8192


def decide_precision(recipe: Recipe, device: Device) -> tuple[Precision, str]:
    return best_precision(device) if recipe.precision == "auto" else (recipe.precision, "as asked")


def decide(recipe: Recipe, device: Device, model: Model, data: Data) -> Plan:
    precision, precision_reason = decide_precision(recipe, device)
    quantization: Quantization = "none" if recipe.quantization == "none" else "4bit"
    most_tokens, most_rows, split_reason = _micro_batch(recipe, device, data)
    longest = min(data.longest, data.max_length)
    tokens = max(longest, min(most_tokens, most_rows * longest))
    resident = resident_bytes(model, precision, quantization)
    all_logits = bool(recipe.trainer.get("label_smoothing_factor"))
    step = partial(step_bytes, model, precision, tokens, all_logits=all_logits)
    unchecked = sum((resident | step(0)).values())
    checkpointed, checkpointing_reason = _checkpointing(recipe, device, model, unchecked)
    per_epoch = Schedule(data.rows, recipe.batch_size, recipe.seed).updates_per_epoch
    # Rounded first, or 1.1 epochs of 10 updates would be 12.
    updates = recipe.max_steps or max(1, math.ceil(round(recipe.epochs * per_epoch, 6)))
    warmup = recipe.trainer.get("warmup_steps")
    return Plan(
        device=device.torch_name,
        precision=precision,
        quantization=quantization,
        checkpointed=checkpointed,
        learning_rate=_LORA_RATE if recipe.learning_rate == "auto" else recipe.learning_rate,
        batch_size=recipe.batch_size,
        updates=updates,
        warmup_updates=warmup if isinstance(warmup, int) else 0,
        updates_per_epoch=per_epoch,
        micro_batch_tokens=most_tokens,
        micro_batch_rows=most_rows,
        memory=Memory(
            by_component=resident | step(len(checkpointed)),
            limit_bytes=device.free_bytes,
        ),
        reasons={
            "precision": precision_reason,
            "checkpointing": checkpointing_reason,
            "batch_size": split_reason,
        },
    )


def _micro_batch(recipe: Recipe, device: Device, data: Data) -> tuple[int, int, str]:
    rows = min(recipe.batch_size, data.rows)
    asked = recipe.trainer.get(MICRO_BATCH_FIELD)
    if isinstance(asked, int) and asked > 0:
        rows = min(rows, asked)
        return rows * data.max_length, rows, f"rows per update, computed {rows} at a time as asked"
    is_large = device.kind == "cuda" and device.total_bytes >= _LARGE_GPU_BYTES
    tokens = _LARGE_GPU_TOKENS if is_large else _MICRO_BATCH_TOKENS[device.kind]
    return tokens, rows, f"rows per update, computed up to {tokens:,} tokens at a time"


def _checkpointing(
    recipe: Recipe, device: Device, model: Model, unchecked_bytes: int
) -> tuple[list[int], str]:
    every = list(range(model.layers))
    if isinstance(recipe.checkpointing, tuple):
        return [layer for layer in every if layer in recipe.checkpointing], "as asked"
    if recipe.checkpointing != "auto":
        return every if recipe.checkpointing == "on" else [], "as asked"
    if not model.supports_checkpointing:
        return [], f"{model.architecture} cannot recompute"
    need = f"about {size(unchecked_bytes)} of the {size(device.free_bytes)} free"
    if unchecked_bytes <= _AMPLE_SHARE * device.free_bytes:
        return [], f"a step needs {need}, so recomputing would only cost time"
    return every, f"without it a step would need {need}"

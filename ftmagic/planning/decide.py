"""Resolve every `auto`. The rest is planned as asked, and the checks refuse the impossible."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ftmagic.planning.fit import Fit, computed_share, fastest_fit, updates_of
from ftmagic.planning.footprint import Footprint
from ftmagic.planning.precision import best_precision
from ftmagic.planning.remedies import what_would_fit
from ftmagic.planning.techniques import obstacles, with_dependents
from ftmagic.planning.updates import Schedule
from ftmagic.recipe.schema import Recipe
from ftmagic.recipe.trainer_keys import MICRO_BATCH_FIELD
from ftmagic.recipe.values import bytes_in
from ftmagic.records.costs import TECHNIQUES, Technique
from ftmagic.records.facts import Data, Device, Memory, Model, Plan, Precision, Quantization
from ftmagic.records.wording import counted, size

USABLE_SHARE = 0.9
"""The rest is for what no shape tells: fragments, and kernels' workspaces."""

_LORA_RATE = 2e-4


def decide_precision(recipe: Recipe, device: Device) -> tuple[Precision, str]:
    return best_precision(device) if recipe.precision == "auto" else (recipe.precision, "as asked")


def memory_limit(recipe: Recipe, device: Device) -> int:
    return min(bytes_in(recipe.memory_limit) or device.free_bytes, device.free_bytes)


def total_updates(recipe: Recipe, rows: int) -> int:
    per_epoch = Schedule(rows, recipe.batch_size, recipe.seed).updates_per_epoch
    # Rounded first, or 1.1 epochs of 10 updates would be 12.
    return recipe.max_steps or max(1, math.ceil(round(recipe.epochs * per_epoch, 6)))


def decide(
    recipe: Recipe,
    device: Device,
    model: Model,
    data: Data,
    refused: Mapping[Technique, str] | None = None,
    ceiling: float = math.inf,
) -> Plan:
    """`refused` and `ceiling` are what trying has taught: inexact techniques, and less room."""
    precision, precision_reason = decide_precision(recipe, device)
    quantization: Quantization = "none" if recipe.quantization == "none" else "4bit"
    left_out = with_dependents({**obstacles(recipe, model, data), **(refused or {})})
    techniques = [each for each in TECHNIQUES if each not in left_out]
    smooths = bool(recipe.trainer.get("label_smoothing_factor"))
    footprint = Footprint(model, device.kind, precision, quantization, techniques, smooths)
    limit = memory_limit(recipe, device)
    room = min(USABLE_SHARE * limit, ceiling)
    fit = fastest_fit(recipe, footprint, data, room)
    per_epoch = Schedule(data.rows, recipe.batch_size, recipe.seed).updates_per_epoch
    updates, warmup = total_updates(recipe, data.rows), recipe.trainer.get("warmup_steps")
    share = computed_share(fit, updates_of(recipe, data), "shared_prefix" in techniques)
    is_tight = fit.bytes > USABLE_SHARE * limit
    return Plan(
        device=device.torch_name,
        precision=precision,
        quantization=quantization,
        checkpointed=fit.checkpointed,
        offload=fit.offload,
        techniques=techniques,
        left_out=left_out,
        learning_rate=_LORA_RATE if recipe.learning_rate == "auto" else recipe.learning_rate,
        batch_size=recipe.batch_size,
        updates=updates,
        warmup_updates=warmup if isinstance(warmup, int) else 0,
        updates_per_epoch=per_epoch,
        micro_batch_tokens=fit.splitter.most_tokens,
        micro_batch_rows=fit.splitter.most_rows,
        tokens_per_update=round(share * data.tokens / max(per_epoch, 1)),
        memory=Memory(
            by_component=fit.by_component,
            limit_bytes=limit,
            is_rough=model.layer_cost is None,
            remedies=what_would_fit(recipe, footprint, data, limit, device, USABLE_SHARE)
            if is_tight
            else [],
        ),
        reasons={
            "precision": precision_reason,
            "checkpointing": _why_recomputed(recipe, footprint, fit, room),
            "batch_size": _how_split(recipe, fit),
        },
    )


def _how_split(recipe: Recipe, fit: Fit) -> str:
    if MICRO_BATCH_FIELD in recipe.trainer:
        return f"rows per update, computed {fit.splitter.most_rows} at a time as asked"
    return f"rows per update, computed up to {counted(fit.splitter.most_tokens, 'token')} at a time"


def _why_recomputed(recipe: Recipe, footprint: Footprint, fit: Fit, room: float) -> str:
    if recipe.checkpointing != "auto":
        return "as asked"
    if not footprint.model.supports_checkpointing:
        return f"{footprint.model.architecture} cannot recompute"
    if not fit.checkpointed:
        return "a step fits without it, so recomputing would only cost time"
    without = replace(fit, by_component=footprint.by_component(fit.batch, [], False))
    least = "the least that fits" if fit.bytes <= room else "the most that can be saved"
    return f"{least}; with none a step would need {size(without.bytes)}"

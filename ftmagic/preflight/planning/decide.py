"""Resolve every `auto`. The rest is planned as asked, and the checks refuse the impossible."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ftmagic.engine.schedule import Schedule
from ftmagic.messages import counted, size
from ftmagic.preflight.planning.defaults import learning_rate, total_steps, warmup_steps
from ftmagic.preflight.planning.fit import Fit, computed_share, fastest_fit, step_shapes
from ftmagic.preflight.planning.footprint import Footprint
from ftmagic.preflight.planning.memory import ADAMW_BYTES, bytes_per_value, optimizer_bytes
from ftmagic.preflight.planning.precision import best_precision, decide_quantization
from ftmagic.preflight.planning.remedies import what_would_fit
from ftmagic.preflight.planning.techniques import choose_techniques
from ftmagic.recipe.derived import lora_of, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.trainer_keys import MICRO_BATCH_FIELD
from ftmagic.recipe.values import bytes_in
from ftmagic.records.costs import Technique
from ftmagic.records.data import Data
from ftmagic.records.facts import Device, Memory, Plan
from ftmagic.records.model import Model, Precision

USABLE_SHARE = 0.9
"""The rest is for what no shape tells: fragments, and kernels' workspaces."""


def decide_precision(recipe: Recipe, device: Device, model: Model | None) -> tuple[Precision, str]:
    if recipe.precision == "auto":
        return best_precision(device, model)
    return recipe.precision, "as asked"


def memory_limit(recipe: Recipe, device: Device) -> int:
    return min(bytes_in(recipe.memory_limit) or device.free_bytes, device.free_bytes)


def decide(
    recipe: Recipe,
    device: Device,
    model: Model,
    data: Data,
    refused: Mapping[Technique, str] | None = None,
    ceiling: float = math.inf,
    *,
    continues: bool = False,
) -> Plan:
    """`refused` and `ceiling` are what trying has taught: inexact techniques, and less room."""
    precision, precision_reason = decide_precision(recipe, device, model)
    quantization = decide_quantization(recipe, model)
    techniques, left_out = choose_techniques(recipe, device, model, data, refused or {})
    smooths = bool(recipe.trainer.get("label_smoothing_factor"))
    processes = 1 if recipe.devices == "all" else recipe.devices
    method, lora = method_of(recipe), lora_of(recipe)
    reference = method.reference(continues=continues)
    per_completion = method.completion_bytes(model, data, bytes_per_value(precision))
    is_copied = reference == "model" or (reference not in (None, "base") and lora)
    copy = {"reference": 4 * model.trained_parameters} if is_copied else {}
    state_bytes = optimizer_bytes(str(method.option("optim") or "adamw"), lora.r if lora else None)
    footprint = Footprint(
        *(model, device.kind, precision, quantization, techniques, smooths, processes),
        strategy=recipe.strategy if processes > 1 else "ddp",
        beside=copy | method.extra_bytes(device),
        images=data.images,
        adapts_tower=bool(lora and lora.vision),
        least_sampled=per_completion,
        state_bytes=ADAMW_BYTES if state_bytes is None else state_bytes,
    )
    limit = memory_limit(recipe, device)
    room = min(USABLE_SHARE * limit, ceiling)
    fit = fastest_fit(recipe, footprint, data, room)
    per_epoch = Schedule(data.rows, method.rows_per_step, recipe.seed).updates_per_epoch
    updates = total_steps(recipe, data.rows)
    share = computed_share(fit, step_shapes(recipe, data, techniques))
    is_tight = fit.bytes > USABLE_SHARE * limit
    # Each of a rank's prompts has its group of completions.
    at_once = -(-method.rows_per_step // processes) * (recipe.batch_size // method.rows_per_step)
    at_once *= method.samples
    by_component, dequantized = fit.by_component, 0
    if per_completion:
        spare = int(room - sum(footprint.resident.values()))
        at_once = max(min(at_once, spare // per_completion), 1)
        if "fused_lora" in techniques and quantization == "4bit":
            dequantized = model.linear_parameters * bytes_per_value(precision)
            dequantized *= dequantized + at_once * per_completion <= spare
        at_its_fullest = replace(footprint, least_sampled=at_once * per_completion + dequantized)
        by_component = at_its_fullest.by_component(fit.batch, fit.checkpointed, fit.offload)
    return Plan(
        method=recipe.method,
        reference=reference,
        device=device.torch_name,
        processes=processes,
        strategy=footprint.strategy,
        precision=precision,
        quantization=quantization,
        checkpointed=fit.checkpointed,
        offload=fit.offload,
        techniques=techniques,
        left_out=left_out,
        learning_rate=learning_rate(recipe, model, updates),
        batch_size=recipe.batch_size,
        updates=updates,
        warmup_updates=warmup_steps(recipe, updates),
        updates_per_epoch=per_epoch,
        micro_batch_tokens=fit.batcher.most_tokens,
        micro_batch_rows=fit.batcher.most_rows,
        micro_batch_padding=fit.batcher.most_padding,
        sampled_at_once=at_once,
        dequantizes_to_sample=bool(dequantized),
        tokens_per_update=round(share * data.tokens / max(per_epoch, 1)),
        memory=Memory(
            by_component=by_component,
            limit_bytes=limit,
            is_rough=not model.layer_costs
            or quantization == "8bit"
            or footprint.strategy != "ddp"
            or state_bytes is None,
            remedies=what_would_fit(recipe, footprint, data, limit, device, USABLE_SHARE)
            if is_tight
            else [],
        ),
        reasons={
            "precision": precision_reason,
            "checkpointing": _why_checkpointed(recipe, footprint, fit, room),
            "batch_size": _why_accumulated(recipe, fit),
        },
    )


def _why_accumulated(recipe: Recipe, fit: Fit) -> str:
    what = method_of(recipe).batch_words
    if MICRO_BATCH_FIELD in recipe.trainer:
        rows = fit.batcher.most_rows
        return f"{what}, by gradient accumulation over micro-batches of {rows}, as asked"
    alike = ", of rows of similar lengths" * (fit.batcher.most_padding is not None)
    return f"{what}, in micro-batches of up to {counted(fit.batcher.most_tokens, 'token')}{alike}"


def _why_checkpointed(recipe: Recipe, footprint: Footprint, fit: Fit, room: float) -> str:
    if recipe.checkpointing != "auto":
        return "as asked"
    if not footprint.model.supports_checkpointing:
        return f"{footprint.model.architecture} has no gradient checkpointing"
    if not fit.checkpointed:
        return "a step fits without it, so gradient checkpointing would only cost time"
    without = replace(fit, by_component=footprint.by_component(fit.batch, [], False))
    least = "the least that fits" if fit.bytes <= room else "the most that can be saved"
    return f"{least}; with none a step would need {size(without.bytes)}"

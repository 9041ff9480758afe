"""Resolve every `auto` into a plan. A resumed run keeps its stored plan wherever that fits."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ftmagic.engine.schedule import Schedule
from ftmagic.messages import counted, size
from ftmagic.preflight.planning.fit import (
    Fit,
    computed_share,
    fastest_fit,
    step_shapes,
    what_would_fit,
)
from ftmagic.preflight.planning.memory import (
    ADAMW_BYTES,
    Footprint,
    bytes_per_value,
    optimizer_bytes,
)
from ftmagic.preflight.planning.precision import best_precision, can_run, decide_quantization
from ftmagic.preflight.planning.techniques import choose_techniques
from ftmagic.recipe.derived import batch_size_of, lora_of, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.trainer_keys import MICRO_BATCH_FIELD
from ftmagic.recipe.values import bytes_in
from ftmagic.records.costs import Technique, Timing
from ftmagic.records.data import Data
from ftmagic.records.facts import Device, Memory, Plan
from ftmagic.records.model import Model, Precision

_USUAL_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS, _ENOUGH_STEPS = 3, 6, 60, 2000
_FEWEST_FOR_RECORDS = 240
_STEPS_PER_WARMUP_STEP = 10

USABLE_SHARE = 0.9
"""The rest is for what no shape tells: fragments, and kernels' workspaces."""


def total_steps(recipe: Recipe, data: Data) -> int:
    fewest = _FEWEST_FOR_RECORDS if data.for_extraction else _FEWEST_STEPS
    per_epoch = Schedule(data.rows, method_of(recipe).rows_per_step, recipe.seed).updates_per_epoch
    epochs = _usual_epochs(recipe, per_epoch, fewest) if recipe.epochs == "auto" else recipe.epochs
    # Rounded first, or 1.1 epochs of 10 steps would be 12.
    return recipe.max_steps or max(1, math.ceil(round(epochs * per_epoch, 6)))


def _usual_epochs(recipe: Recipe, per_epoch: int, fewest: int) -> int:
    if not per_epoch:
        return _USUAL_EPOCHS
    if per_epoch * _USUAL_EPOCHS < fewest and method_of(recipe).is_supervised:
        return min(math.ceil(fewest / per_epoch), _MOST_EPOCHS)
    return min(math.ceil(_ENOUGH_STEPS / per_epoch), _USUAL_EPOCHS)


def learning_rate(recipe: Recipe, model: Model, steps: int) -> float:
    if recipe.learning_rate != "auto":
        return recipe.learning_rate
    # The first steps move the model by the rate times alpha, whatever the rank.
    alpha = lora.alpha * math.sqrt(lora.r) ** lora.use_rslora if (lora := lora_of(recipe)) else 1
    return method_of(recipe).usual_rate(model.hidden_size, steps, alpha)


def warmup_steps(recipe: Recipe, steps: int) -> int:
    fields = recipe.trainer
    asked = fields.get("warmup_steps", fields.get("warmup_ratio"))
    if fields.get("lr_scheduler_type") == "constant":
        return 0
    if asked is None:
        return steps // _STEPS_PER_WARMUP_STEP
    if not isinstance(asked, int | float) or not 0 < asked < math.inf:
        return 0
    return math.ceil(asked * steps) if asked < 1 else int(asked)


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
    updates = total_steps(recipe, data)
    share = computed_share(fit, step_shapes(recipe, data, techniques))
    is_tight = fit.bytes > USABLE_SHARE * limit
    # Each of a rank's prompts has its group of completions.
    at_once = -(-method.rows_per_step // processes) * (
        batch_size_of(recipe) // method.rows_per_step
    )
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
        batch_size=batch_size_of(recipe),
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
    alike = ", of rows of similar lengths" if fit.batcher.most_padding is not None else ""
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


def as_begun(recipe: Recipe, device: Device, stored: Plan) -> Recipe:
    """What `auto` chose then is part of the experiment now."""
    kept: dict[str, object] = {"learning_rate": stored.learning_rate, "max_steps": stored.updates}
    kept["trainer"] = recipe.trainer | {"warmup_steps": stored.warmup_updates}
    if can_run(stored.precision, device):
        kept["precision"] = stored.precision
    return recipe.model_copy(update=kept)


def timing_on(device: Device, stored: Plan | None) -> Timing | None:
    return (
        stored.timing if stored and stored.timing and stored.timing.device == device.name else None
    )


def decide_as_timed(
    recipe: Recipe, device: Device, model: Model, data: Data, stored: Plan | None, continues: bool
) -> Plan:
    """What was slower on a device of this kind stays out."""
    timing = timing_on(device, stored) if recipe.fast_path != "off" else None
    plan = decide(recipe, device, model, data, timing.slower if timing else {}, continues=continues)
    return plan.model_copy(update={"timing": timing})


def plan_again(
    recipe: Recipe, device: Device, model: Model, data: Data, stored: Plan, is_asked_alike: bool
) -> tuple[Plan, str | None]:
    """The plan, and why it is not the stored one. Another split would round differently."""
    keeps_precision = can_run(stored.precision, device) or recipe.precision != "auto"
    limit = memory_limit(recipe, device)
    if not is_asked_alike:
        why = "the recipe asks for another"
    elif not keeps_precision:
        why = f"this device does not run {stored.precision}"
    elif stored.device.partition(":")[0] != device.kind:  # each rank has an index of its own
        why = f"the stored one was for {stored.device}"
    elif stored.memory.predicted_bytes > limit:
        why = "the stored one no longer fits"
    else:
        memory = stored.memory.model_copy(update={"limit_bytes": limit})
        reasons = stored.reasons | dict.fromkeys(
            ("precision", "checkpointing"), "as this run began"
        )
        own = {"memory": memory, "reasons": reasons, "device": device.torch_name}
        return stored.model_copy(update=own), None
    begun, continues = as_begun(recipe, device, stored), stored.reference == "start"
    plan = decide_as_timed(begun, device, model, data, stored, continues)
    reasons = plan.reasons | ({"precision": "as this run began"} if keeps_precision else {})
    return plan.model_copy(update={"reasons": reasons}), why

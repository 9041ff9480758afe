"""Number formats: what the device can run, and what the step really used."""

import math

from ftmagic.messages import counted, listing, size
from ftmagic.preflight.checks.watchdog import MANY_SKIPPED
from ftmagic.preflight.planning.precision import best_precision, can_run
from ftmagic.preflight.settings.observed import observed_precision, quantization_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.facts import Device, Observed, Plan
from ftmagic.records.model import Model
from ftmagic.records.trainer import OwnTrainer

_LEAST_QUANTIZED = 0.9
_NOTABLE_BYTES = 256 * 2**20
_TO_FP32 = (
    "After building the trainer: `for p in trainer.model.parameters(): p.data = p.data.float() if "
    "p.requires_grad else p.data`."
)


def _use_instead(device: Device, model: Model | None = None) -> str:
    return f"Set `precision: {best_precision(device, model)[0]}`, or leave it on `auto`."


@check("bf16-on-old-gpu")
def bf16_is_native(recipe: Recipe, device: Device, model: Model | None = None) -> Findings:
    """Whether bf16, if asked for, runs natively on the device."""
    if recipe.precision == "bf16" and not can_run("bf16", device):
        yield found(
            "error",
            f"{device.name} has no native bf16, and emulating it is many times slower.",
            _use_instead(device, model),
            evidence=best_precision(device)[1],
            key="precision",
        )


@check("bf16-on-old-gpu", "trainer")
def bf16_is_not_emulated(plan: Plan, device: Device, model: Model | None = None) -> Findings:
    """Whether bf16, if asked for, runs natively on the device."""
    if plan.precision == "bf16" and not can_run("bf16", device):
        best = best_precision(device, model)[0]
        flags = "`bf16=False, fp16=True`" if best == "fp16" else "`bf16=False`"
        yield found(
            "warning",
            f"This run computes in bf16, which {device.name} only emulates, many times slower. "
            "TRL turns bf16 on unasked, and models load in the type that they were saved in.",
            f"Pass {flags}, and make {best} the model's `dtype` and any 4-bit compute type.",
            evidence=best_precision(device)[1],
        )


@check("fp16-needs-cuda", can_be_ignored=False)
def fp16_has_a_scaler(recipe: Recipe, device: Device) -> Findings:
    """Whether fp16, if asked for, has the loss scaler that it needs."""
    if recipe.precision == "fp16" and not can_run("fp16", device):
        message = f"fp16 needs a CUDA GPU's loss scaler, and this run is on {device.name}."
        yield found("error", message, _use_instead(device), key="precision")


@check("precision-differs", "recipe")
def precision_is_as_planned(plan: Plan, observed: Observed) -> Findings:
    """Whether the step computes in the precision that was set, with a scaler under fp16."""
    seen = observed_precision(observed)
    if plan.precision == "fp16" and not observed.scaler:
        seen += " without a loss scaler"
    elif plan.precision != "fp32" and not observed.autocast:
        seen += " without autocast"
    if seen == plan.precision:
        yield found("ok", f"The step computes in {seen}.")
    else:
        message = f"The plan is {plan.precision}, but the step computed in {seen}."
        yield found("error", message, "Set `precision: fp32`.", key="precision")


@check("precision-differs")
def precision_is_as_flagged(trainer: OwnTrainer, observed: Observed) -> Findings:
    """Whether the step computes in the precision that was set, with a scaler under fp16."""
    flagged, seen = trainer.flagged_precision, observed_precision(observed)
    if flagged != observed.autocast:
        cause = "`ACCELERATE_MIXED_PRECISION` counts too, and a flag that is set late does not."
        if flagged == trainer.mixed_precision:
            cause = f"accelerate does not autocast to {flagged} on this device."
        message = (
            f"The flags say {flagged or 'fp32'}, but autocast is {observed.autocast or 'off'}."
        )
        fix = "Pass `bf16` or `fp16` as the arguments are built, and only what the device runs."
        yield found("warning", f"{message} {cause}", fix)
    elif "fp16" in observed.compute_dtypes and not observed.scaler:
        yield found(
            "warning",
            "Layers compute in fp16 without a loss scaler, so small gradients round to zero.",
            "On a GPU, pass `fp16=True`. Or make bf16 or fp32 the compute type.",
        )
    elif flagged and trainer.quantized_compute not in (None, flagged):
        yield found(
            "warning",
            f"The run is {flagged}, but the 4-bit layers unpack to {trainer.quantized_compute}, "
            "which is a setting of its own.",
            f"Make {flagged} the `bnb_4bit_compute_dtype`.",
        )
    else:
        yield found("ok", f"The step computes in {seen}.")


@check("fp16-scaler-dtype", can_be_ignored=False)
def scaler_has_fp32(trainer: OwnTrainer, device: Device) -> Findings:
    """Whether the trained weights are fp32, as a loss scaler needs."""
    if unscalable(trainer, device):
        kinds = listing(trainer.trainable_dtypes)
        message = f"Trained weights are {kinds}, and fp16's loss scaler unscales only fp32."
        yield found("error", message, f"{_TO_FP32} A guard does so itself.")


def unscalable(trainer: OwnTrainer, device: Device) -> bool:
    has_scaler = trainer.mixed_precision == "fp16" and device.kind != "cpu"
    is_narrow = bool(set(trainer.trainable_dtypes) - {"fp32"})
    return has_scaler and is_narrow and not trainer.distribution.sharded_by


@check("updates-rounded-away", "trainer")
def updates_survive_rounding(observed: Observed) -> Findings:
    """Whether 16-bit trained weights are too coarse for the steps that they get."""
    if (coarse := observed.rounded_away).count > observed.trainable_tensors / 4:
        yield found(
            "warning",
            f"In {coarse.count} of {observed.trainable_tensors} trained tensors most values did "
            f"not change: they are {listing(observed.adapter_dtypes)}, and the steps round away. "
            "TRL casts a 4-bit model's adapters to bf16.",
            _TO_FP32,
            evidence=coarse,
        )
    else:
        yield found("ok", "The steps are not lost to rounding.")


@check("fp16-scaler-dtype", "recipe")
def adapters_are_fp32(observed: Observed) -> Findings:
    """Whether the trained weights are fp32, as a loss scaler needs."""
    if observed.adapter_dtypes == ["fp32"]:
        yield found("ok", "The trained weights are fp32.")
        return
    effect = "a loss scaler cannot unscale" if observed.scaler else "rounds small updates away"
    yield found(
        "error" if observed.scaler else "warning",
        f"Trained weights are {listing(observed.adapter_dtypes)}, which {effect}.",
        "Set `precision: fp32`.",
    )


@check("fp16-overflow-nan")
def numbers_are_finite(observed: Observed) -> Findings:
    """Whether the loss and every gradient are finite."""
    if observed.is_finite:
        yield found("ok", "The loss and every gradient are finite.")
        return
    overflows = "fp16" in (observed.autocast, *observed.compute_dtypes)
    yield found(
        "error",
        f"The loss was {listing(f'{loss:.4g}' for loss in observed.losses[-2:])}, and "
        f"{counted(observed.not_finite.count, 'gradient')} held NaN or infinity.",
        "This model overflows fp16: set `precision: fp32`, or use a GPU with bf16."
        if overflows
        else "Lower `learning_rate`, or set `precision: fp32`. If neither helps, the weights "
        "are damaged: download them again.",
        in_code="This model overflows fp16: compute in fp32, or on a GPU with bf16."
        if overflows
        else "Lower `learning_rate`, or compute in fp32. If neither helps, the weights are "
        "damaged: download them again.",
        evidence=observed.not_finite,
    )


@check("scaler-skips-steps", "trainer")
def scaler_settles_in_time(plan: Plan, observed: Observed) -> Findings:
    """Whether the loss scaler finds its scale within a small part of the run."""
    if not observed.loss_scale or observed.not_finite:
        return
    skipped = f"The loss scaler skipped {counted(observed.skipped_steps, 'optimizer step')}"
    if observed.skipped_steps > MANY_SKIPPED * plan.updates:
        yield found(
            "warning",
            f"{skipped} before it found a scale at which the gradients fit fp16. `train()` would "
            f"search again, and has only {plan.updates:,}.",
            "Before `train()`, start it at that scale: `trainer.accelerator.scaler = "
            f"torch.amp.GradScaler(trainer.args.device.type, {observed.loss_scale})`.",
        )
    else:
        yield found("ok", f"{skipped}, and settled on a scale of {observed.loss_scale:g}.")


@check("fp16-overflow-family")
def family_survives_fp16(model: Model, plan: Plan) -> Findings:
    """Whether the model is of a family that is known to overflow fp16."""
    if not model.overflows_fp16:
        return
    known = f"{model.architecture} is known to overflow fp16, also on rows that a trial passes."
    if plan.quantization == "8bit" and plan.device.startswith("cuda"):
        yield found(
            "warning",
            f"{known} On CUDA, 8-bit layers compute in fp16 under any precision.",
            "Set `quantization: 4bit` or `none`.",
            in_code="Load the model in 4 bits, or unquantized.",
            key="quantization",
        )
    if plan.precision == "fp16":
        yield found(
            "warning",
            known,
            "Set `precision: fp32`, or use a GPU with bf16.",
            in_code="Compute in fp32, or use a GPU with bf16.",
            key="precision",
        )


@check("kbit-upcast")
def frozen_weights_are_not_widened(plan: Plan, observed: Observed) -> Findings:
    """Whether frozen weights were widened to fp32 in a 16-bit run."""
    if plan.precision == "fp32":
        return
    wide = observed.stored_bytes.get("fp32", 0)
    # Some architectures keep their norms or routers in fp32, which costs next to nothing.
    is_notable = plan.quantization != "none" or wide > _NOTABLE_BYTES
    if is_notable and wide > 0.05 * sum(observed.stored_bytes.values()):
        message = f"{size(wide)} of frozen weights are fp32, twice what {plan.precision} needs."
        yield found(
            "warning",
            message,
            "Allow for it in memory: the model's code asks for it.",
            in_code="Leave out `prepare_model_for_kbit_training`, which widens them and is no "
            f"longer needed, and load the model with {plan.precision} as its `dtype`.",
        )
    else:
        yield found("ok", "No frozen weights were widened to fp32.")


@check("quantization-differs", "recipe")
def weights_are_quantized(model: Model, plan: Plan, observed: Observed) -> Findings:
    """Whether the weights are stored as planned."""
    seen, words = quantization_of(observed.stored_bytes), {"4bit": "as NF4", "8bit": "in 8 bits"}
    if seen == plan.quantization:
        yield found("ok", f"Linear layers are stored {words.get(seen, 'unquantized')}.")
    elif seen == "4bit":
        fix = "Set `quantization: 4bit`, or choose the model's 16-bit original."
        yield found("error", f"{model.name} is stored in 4 bits.", fix, key="quantization")
    else:
        fix = "Set `quantization: none`."
        yield found(
            "error", f"No layer was stored {words[plan.quantization]}.", fix, key="quantization"
        )


@check("quantized-share-low")
def most_weights_are_quantized(plan: Plan, observed: Observed) -> Findings:
    """Whether nine in ten of the layers' frozen weights really are stored in 4 or 8 bits."""
    if plan.quantization == "none" or not (share := observed.quantized_share):
        return
    message = f"{math.floor(100 * share)}% of the layers' frozen weights are quantized."
    if share >= _LEAST_QUANTIZED:
        yield found("ok", message)
        return
    others = listing(f"`{name}` ({size(held)})" for name, held in observed.unquantized.items())
    yield found(
        "warning",
        f"Only {message} The largest of the rest are {others}.",
        "The memory plan counts them as they are stored. If it fits, nothing needs to change.",
        key="quantization",
    )


@check("4bit-repacked")
def evaluation_keeps_the_layout(trainer: OwnTrainer) -> Findings:
    """Whether bitsandbytes would repack 4-bit weights at an evaluation, and cut the gradients."""
    if trainer.will_repack and trainer.evaluation:
        yield found(
            "error",
            "On this CPU, bitsandbytes repacks 4-bit weights at the first evaluation, for a "
            "kernel that has no backward pass. From then on, gradients would be wrong.",
            "Train under a guard, which switches that off, or do not evaluate during training.",
        )

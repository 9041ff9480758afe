"""Number formats: what the device can run, and what the step really used."""

import math

from ftmagic.checks.registry import Findings, check, found
from ftmagic.planning.precision import best_precision, can_run
from ftmagic.planning.settings import observed_precision
from ftmagic.recipe.schema import Recipe
from ftmagic.records.facts import Device, Model, Observed, Plan
from ftmagic.records.wording import counted, listing, size


def _use_instead(device: Device) -> str:
    return f"Set `precision: {best_precision(device)[0]}`, or leave it on `auto`."


@check("bf16-on-old-gpu")
def bf16_is_native(recipe: Recipe, device: Device) -> Findings:
    """Whether bf16, if asked for, runs natively on the device."""
    if recipe.precision == "bf16" and not can_run("bf16", device):
        yield found(
            "error",
            f"{device.name} has no native bf16, and emulating it is many times slower.",
            _use_instead(device),
            evidence=best_precision(device)[1],
            key="precision",
        )


@check("fp16-needs-cuda", can_be_ignored=False)
def fp16_has_a_scaler(recipe: Recipe, device: Device) -> Findings:
    """Whether fp16, if asked for, has the loss scaler that it needs."""
    if recipe.precision == "fp16" and not can_run("fp16", device):
        message = f"fp16 needs a CUDA GPU's loss scaler, and this run is on {device.name}."
        yield found("error", message, _use_instead(device), key="precision")


@check("precision-differs")
def precision_is_as_planned(plan: Plan, observed: Observed) -> Findings:
    """Whether the step computes in the planned precision, with a scaler under fp16."""
    seen = observed_precision(observed)
    if plan.precision == "fp16" and not observed.scaler:
        seen += " without a loss scaler"
    if seen == plan.precision:
        yield found("ok", f"The step computes in {seen}.")
    else:
        message = f"The plan is {plan.precision}, but the step computed in {seen}."
        yield found("error", message, "Set `precision: fp32`.", key="precision")


@check("fp16-scaler-dtype")
def adapters_are_fp32(observed: Observed) -> Findings:
    """Whether the trained weights are fp32."""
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
    if all(map(math.isfinite, observed.losses)) and not observed.not_finite:
        yield found("ok", "The loss and every gradient are finite.")
        return
    overflows = observed.autocast == "fp16"
    yield found(
        "error",
        f"The loss was {listing(f'{loss:.4g}' for loss in observed.losses[-2:])}, and "
        f"{counted(observed.not_finite.count, 'gradient')} held NaN or infinity.",
        "This model overflows fp16: set `precision: fp32`, or use a GPU with bf16."
        if overflows
        else "Lower `learning_rate`, or set `precision: fp32`. If neither helps, the weights "
        "are damaged: download them again.",
        evidence=observed.not_finite,
    )


@check("kbit-upcast")
def frozen_weights_are_not_widened(plan: Plan, observed: Observed) -> Findings:
    """Whether frozen weights were widened to fp32 in a 16-bit run."""
    if plan.precision == "fp32":
        return
    wide = observed.stored_bytes.get("fp32", 0)
    # Some architectures keep their norms or routers in fp32, which costs next to nothing.
    if wide > 0.05 * sum(observed.stored_bytes.values()):
        message = f"{size(wide)} of frozen weights are fp32, twice what {plan.precision} needs."
        yield found("warning", message, "Allow for it in memory: the model's code asks for it.")
    else:
        yield found("ok", "No frozen weights were widened to fp32.")


@check("quantization-differs")
def weights_are_quantized(model: Model, plan: Plan, observed: Observed) -> Findings:
    """Whether the weights are stored as planned."""
    is_nf4 = "nf4" in observed.stored_bytes
    if is_nf4 == (plan.quantization == "4bit"):
        yield found("ok", f"Linear layers are stored {'as NF4' if is_nf4 else 'unquantized'}.")
    elif is_nf4:
        fix = "Set `quantization: 4bit`, or choose the model's 16-bit original."
        yield found("error", f"{model.name} is stored in 4 bits.", fix, key="quantization")
    else:
        fix = "Set `quantization: none`."
        yield found("error", "No layer was stored as NF4.", fix, key="quantization")

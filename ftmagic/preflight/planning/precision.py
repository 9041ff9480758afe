"""Which number format a device really runs."""

from ftmagic.preflight.planning.memory import resident_bytes
from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.facts import Device, Plan
from ftmagic.records.model import Model, Precision, Quantization

_SHARE_FOR_WEIGHTS = 0.75


def has_native_bf16(device: Device) -> bool:
    # Not `torch.cuda.is_bf16_supported()`: it counts emulation, so a T4 or a V100 passes.
    if device.kind == "cuda":
        return device.capability is not None and device.capability >= (8, 0)
    return device.bf16_instructions


def best_precision(device: Device, model: Model | None = None) -> tuple[Precision, str]:
    if device.kind == "cuda":
        capability = "compute capability " + ".".join(map(str, device.capability or "?"))
        if has_native_bf16(device):
            return "bf16", f"{capability} runs bf16 natively"
        if model and model.overflows_fp16:
            how = "overflowed fp16 in a trial" if model.overflowed_in_trial else "overflows fp16"
            return "fp32", f"{capability} would emulate bf16, and {model.architecture} {how}"
        return "fp16", f"{capability} is below 8, so bf16 would be emulated; a scaler guards fp16"
    chip = "this CPU" if device.kind == "cpu" else "this Apple GPU"
    if has_native_bf16(device):
        return "bf16", f"{chip} has bf16 instructions"
    return "fp32", f"{chip} has no bf16 instructions, and emulating them is slower than fp32"


def can_run(precision: Precision, device: Device) -> bool:
    return {"bf16": has_native_bf16(device), "fp16": device.kind == "cuda", "fp32": True}[precision]


def precision_to_predict(plan: Plan, model: Model, device: Device) -> Precision:
    """The run's own, where the device runs that.

    A model that was trained in bf16 has never been tried in fp16, whose range is far smaller. So on
    a card without bf16 it gets fp32, and where that does not fit, the card's emulation of bf16.
    """
    if can_run(plan.precision, device):
        return plan.precision
    if device.kind != "cuda":
        return best_precision(device)[0]
    weights = resident_bytes(model, "fp32", plan.quantization, 0)["weights"]
    return "fp32" if weights <= _SHARE_FOR_WEIGHTS * device.free_bytes else "bf16"


def decide_quantization(recipe: Recipe, model: Model) -> Quantization:
    if recipe.quantization != "auto":
        return recipe.quantization
    return (model.stored_in or "4bit") if lora_of(recipe) else "none"

"""Which number format a device really runs."""

from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.facts import Device
from ftmagic.records.model import Model, Precision, Quantization


def has_native_bf16(device: Device) -> bool:
    # Not `torch.cuda.is_bf16_supported()`: it counts emulation, so a T4 or a V100 passes.
    if device.kind == "cuda":
        return device.capability is not None and device.capability >= (8, 0)
    return device.bf16_instructions


def best_precision(device: Device) -> tuple[Precision, str]:
    if device.kind == "cuda":
        capability = "compute capability " + ".".join(map(str, device.capability or "?"))
        if has_native_bf16(device):
            return "bf16", f"{capability} runs bf16 natively"
        return "fp16", f"{capability} is below 8, so bf16 would be emulated; a scaler guards fp16"
    chip = "this CPU" if device.kind == "cpu" else "this Apple GPU"
    if has_native_bf16(device):
        return "bf16", f"{chip} has bf16 instructions"
    return "fp32", f"{chip} has no bf16 instructions, and emulating them is slower than fp32"


def can_run(precision: Precision, device: Device) -> bool:
    return {"bf16": has_native_bf16(device), "fp16": device.kind == "cuda", "fp32": True}[precision]


def decide_quantization(recipe: Recipe, model: Model) -> Quantization:
    if recipe.quantization != "auto":
        return recipe.quantization
    return (model.stored_in or "4bit") if lora_of(recipe) else "none"

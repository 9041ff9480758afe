"""Memory from shapes alone. Activations are a rule of thumb, for where no layer is traced."""

import re

from ftmagic.records.costs import LayerCost, Terms
from ftmagic.records.model import Model, Precision, Quantization

# Four bits, plus an 8-bit scale for each block of 64, plus that scale's own.
_NF4_BYTES = 0.516
_MXFP4_BYTES = 0.5 + 1 / 32
# A layer keeps about three values for each output of its linear maps, with LoRA on all of them.
_KEPT_PER_OUTPUT = 3
ADAMW_BYTES = 8
# The values that each kind of optimizer keeps for a weight, by a part of its name under `optim`.
_STATES = {"ademamix": 3, "adam": 2, "schedule_free_sgd": 1, "sgd": 0}
_STATES |= dict.fromkeys(("lion", "rmsprop", "adagrad"), 1)
_LOW_RANK = re.compile("galore|apollo|lomo|grok|anyprecision")


def optimizer_bytes(optim: str, rank: int | None = None) -> float | None:
    """For each trained weight in fp32, where that is known. `rank` is that of the adapters."""
    if optim == "adafactor":  # a value for each row and each column
        return 4 / rank if rank else 0
    states = next((count for name, count in _STATES.items() if name in optim), None)
    if states is None or _LOW_RANK.search(optim):
        return None
    # Quantized states have a scale in fp32 for each block of 256, or in 4 bits of 128.
    return states * (1 + 4 / 256 if "8bit" in optim else 0.5 + 4 / 128 if "4bit" in optim else 4)


def resident_bytes(
    model: Model, precision: Precision, quantization: Quantization, state_bytes: float
) -> dict[str, int]:
    """What is held for the whole run, whatever the batch."""
    width = 4 if model.is_tuned_whole else bytes_per_value(precision)
    packs_experts = quantization == "4bit" and model.quantizes_experts
    quantized = model.linear_parameters + model.expert_parameters * packs_experts
    in_4bit = _MXFP4_BYTES if model.stored_as == "mxfp4" else _NF4_BYTES
    each = {"4bit": in_4bit, "8bit": 1}.get(quantization, width)
    return {
        "weights": round(quantized * each + (model.parameters - quantized) * width),
        "adapters": model.adapter_parameters * 4,
        "gradients": model.trained_parameters * 4,
        "optimizer": round(model.trained_parameters * state_bytes),
    }


def rough_layer_cost(model: Model, precision: Precision) -> LayerCost:
    width = bytes_per_value(precision)
    # Autocast keeps a 16-bit copy of each weight that is trained.
    copies = model.linear_parameters // max(model.layers, 1) * (width % 4) * model.is_tuned_whole
    kept = Terms(fixed=copies, per_token=model.layer_width * _KEPT_PER_OUTPUT * width)
    return LayerCost(kept=kept, peaks=[kept])


def bytes_per_value(precision: Precision) -> int:
    return 4 if precision == "fp32" else 2

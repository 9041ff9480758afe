"""A layer's weight as the trained model uses it: dequantized, and with its adapter added."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from ftmagic.models.architecture import values_in
from ftmagic.models.device import find_device
from ftmagic.models.libraries import import_bitsandbytes, linear


@torch.no_grad()
def merged_weight(module: Any) -> torch.Tensor:
    """In fp32. `module` is a linear layer, with or without LoRA around it."""
    weight = _dequantized(_bare(module)).float()
    if isinstance(module, LoraLayer):
        weight = weight + module.get_delta_weight("default")
        if module.use_dora["default"]:
            weight *= (module.lora_magnitude_vector["default"].weight / weight.norm(dim=1))[:, None]
    return weight


@contextmanager
def unpacked(model: PreTrainedModel) -> Iterator[None]:
    """Meanwhile each layer is one product, where its weights fit in half of the free memory.

    8-bit layers stay as they are, because they also round their inputs.
    """
    four_bit, dtype = import_bitsandbytes().nn.Linear4bit, model.get_input_embeddings().weight.dtype
    modules = [
        module
        for name, module in model.named_modules()
        if not name.endswith(".base_layer")
        and type(layer := _bare(module)) in (four_bit, torch.nn.Linear)
        and (layer is not module or isinstance(layer, four_bit))
    ]
    needed = sum(values_in(_bare(each).weight) for each in modules) * dtype.itemsize
    with ExitStack() as stack:
        try:
            for module in modules if 2 * needed < find_device().free_bytes else ():
                bias = _bare(module).bias
                parts = merged_weight(module).to(dtype), None if bias is None else bias.to(dtype)
                stack.enter_context(mock.patch.object(module, "forward", partial(_linear, *parts)))
        except torch.OutOfMemoryError:  # another process has taken the room meanwhile
            stack.close()
        yield


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    return linear(x.to(weight.dtype), weight, bias).to(x.dtype)


def _bare(module: Any) -> Any:
    return module.get_base_layer() if isinstance(module, LoraLayer) else module


def _dequantized(layer: Any) -> torch.Tensor:
    weight, functional = layer.weight, import_bitsandbytes().functional
    if hasattr(weight, "quant_state"):
        weight = functional.dequantize_4bit(weight.data, weight.quant_state)
    elif not weight.is_floating_point():
        # The first pass through an 8-bit layer moves its scales from the weight to its state.
        scales = layer.state.SCB if weight.SCB is None else weight.SCB
        weight = functional.int8_vectorwise_dequant(weight.data, scales)
    plain: torch.Tensor = weight
    return plain

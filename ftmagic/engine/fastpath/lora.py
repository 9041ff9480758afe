"""A frozen linear layer and its adapter as one step of autograd, which adds in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from ftmagic.engine.fastpath.packing import RAN
from ftmagic.models.libraries import laid_out_for_products, linear

_ADAPTER = "default"


def fusable_layers(model: torch.nn.Module) -> Iterator[LoraLayer]:
    for module in model.modules():
        if isinstance(module, LoraLayer) and _ADAPTER in module.lora_A:
            base = module.get_base_layer()
            if type(base) in (torch.nn.Linear, Conv1D) or type(base).__name__ == "Linear4bit":
                yield module


def fused_forward(layer: LoraLayer, x: torch.Tensor) -> torch.Tensor:
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    flat, (name, *_) = x.reshape(-1, x.shape[-1]).to(dtype), layer.active_adapters
    # A reference's pass switches the adapter off, or to a frozen one.
    if layer.disable_adapters:
        return _frozen_product(layer.base_layer, flat).view(*x.shape[:-1], -1)
    RAN.add("fused_lora")
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    result: torch.Tensor = _Adapted.apply(flat, down, up, layer.base_layer, layer.scaling[name])
    return result.view(*x.shape[:-1], -1)


@contextmanager
def readied_for_decoding(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Each layer is two products for a token. Merging would round a young adapter away."""
    before = {layer: vars(layer)["forward"] for layer in fusable_layers(model)}
    try:
        for layer in before:
            base, down = layer.base_layer, layer.lora_A[_ADAPTER].weight * layer.scaling[_ADAPTER]
            stacked = laid_out_for_products(torch.cat([_weight_of(base, dtype), down.to(dtype)]))
            bias = None if base.bias is None else pad(base.bias.to(dtype), (0, len(down)))
            up = layer.lora_B[_ADAPTER].weight.to(dtype).t().contiguous()
            layer.forward = partial(_two_products, stacked, bias, up)
        yield
    finally:
        for layer, forward in before.items():
            layer.forward = forward


def _two_products(
    stacked: torch.Tensor, bias: torch.Tensor | None, up: torch.Tensor, x: torch.Tensor
) -> torch.Tensor:
    both = linear(x.reshape(-1, x.shape[-1]).to(up.dtype), stacked, bias)
    frozen, narrow = both.split_with_sizes(up.shape[::-1], 1)
    return torch.addmm(frozen, narrow, up).view(*x.shape[:-1], -1)


def _frozen_product(base: Any, x: torch.Tensor) -> torch.Tensor:
    bias = None if base.bias is None else base.bias.to(x.dtype)
    return linear(x, _weight_of(base, x.dtype), bias)


def _weight_of(base: Any, dtype: torch.dtype) -> torch.Tensor:
    """The layer's weight, with a row for each output."""
    weight: Any = base.weight
    if state := getattr(weight, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight.data, state)
    return torch.Tensor.to(weight.t() if isinstance(base, Conv1D) else weight, dtype)


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, down: torch.Tensor, up: torch.Tensor, base: object, scale: float
    ) -> torch.Tensor:
        # A fast GPU waits for each launch, so casts are kept and the products do the scaling.
        ctx.base, ctx.scale, ctx.dtype = base, scale, down.dtype
        result, down, up = _frozen_product(base, x), down.to(x.dtype), up.to(x.dtype)
        narrow = torch.mm(x, down.t())
        ctx.save_for_backward(x, narrow, down, up)
        return result.addmm_(narrow, up.t(), alpha=scale)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, narrow, down, up = ctx.saved_tensors
        upstream = upstream.contiguous()
        # With `beta=0`, the first argument gives only the result's shape.
        of_narrow = torch.addmm(narrow, upstream, up, beta=0, alpha=ctx.scale)
        of_up = torch.addmm(up, upstream.t(), narrow, beta=0, alpha=ctx.scale)
        of_down, of_x = torch.mm(of_narrow.t(), x), None
        if ctx.needs_input_grad[0]:
            of_x = linear(upstream, _weight_of(ctx.base, x.dtype).t())
            of_x.addmm_(of_narrow, down)
        return of_x, of_down.to(ctx.dtype), of_up.to(ctx.dtype), None, None

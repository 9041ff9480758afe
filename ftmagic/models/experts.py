"""The fused experts of a mixture in 4 bits, as NF4 or MXFP4, which bitsandbytes does not reach.

transformers trains such weights only in 16 bits. Packed again, they keep every published value.

They are packed as they load, and unpacked for one layer at a time, in the backward pass too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from ftmagic.host import internals
from ftmagic.models.architecture import is_fused_experts
from ftmagic.models.libraries import import_bitsandbytes

_BLOCK, _BIAS = 32, 127
_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_VALUES = torch.cat([_SIZES, -_SIZES])


class Mxfp4(torch.nn.Module):
    """A parametrization that unpacks a weight of experts by inputs by outputs."""

    exponents: torch.Tensor
    pairs: torch.Tensor

    def __init__(self, exponents: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("exponents", exponents, persistent=False)
        pairs = torch.cartesian_prod(_VALUES, _VALUES)  # the two values in each byte
        self.register_buffer("pairs", pairs.to(exponents.device, dtype), persistent=False)

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        weight = self.pairs.new_empty(*self.exponents.shape[:-1], _BLOCK)
        # An expert at a time, since the indices take as much room as the result.
        for own, codes, exponents in zip(weight, packed, self.exponents, strict=True):
            values = torch.nn.functional.embedding(codes.int(), self.pairs).flatten(-2)
            torch.mul(values, (exponents.float() - _BIAS).exp2_().to(own.dtype), out=own)
        return weight.flatten(-2).mT


def pack_mxfp4(weight: torch.Tensor) -> tuple[torch.Tensor, Mxfp4]:
    codes, exponents, sizes = [], [], _SIZES.to(weight.device)
    for expert in weight:
        blocks = expert.T.float().unflatten(1, (-1, _BLOCK))
        largest = blocks.abs().amax(-1, keepdim=True)
        # The nudge keeps a rounded logarithm from lifting an exact power of two to the next.
        exponent = ((largest / sizes[-1]).log2() - 0.01).ceil().clamp(min=-_BIAS + 1)
        nearest = torch.bucketize(
            (blocks.abs() / exponent.exp2()).contiguous(), (sizes[1:] + sizes[:-1]) / 2
        )
        nearest += len(sizes) * (blocks < 0)
        codes.append((nearest[..., ::2] * len(_VALUES) + nearest[..., 1::2]).byte())
        exponents.append((exponent + _BIAS).byte())
    return torch.stack(codes), Mxfp4(torch.stack(exponents), weight.dtype)


def _pack_nf4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.nn.Module]:
    quantize = import_bitsandbytes().functional.quantize_4bit
    from bitsandbytes.nn.parametrize import Bnb4bitParametrization

    packed, state = quantize(weight.contiguous(), compress_statistics=True, quant_type="nf4")
    return packed, Bnb4bitParametrization(state)


_PACK: dict[str, Callable[[torch.Tensor], tuple[torch.Tensor, torch.nn.Module]]] = {
    "nf4": _pack_nf4,
    "mxfp4": pack_mxfp4,
}


@contextmanager
def packing_experts(kind: str, dtype: torch.dtype) -> Iterator[None]:
    """Around `from_pretrained`, so that no more than one such weight is ever held in 16 bits."""
    packed: dict[tuple[torch.nn.Module, str], tuple[torch.nn.Module, int]] = {}

    def pack(module: torch.nn.Module, name: str, weight: torch.Tensor) -> Any:
        # A loaded weight takes the place of an empty one.
        is_loaded = getattr(getattr(module, name, None), "is_meta", False) and not weight.is_meta
        if not (is_loaded and is_fused_experts(module, weight)):
            return None
        codes, unpacker = _PACK[kind](weight.data.to(dtype))
        packed[module, name] = unpacker, weight.numel()
        parameter = torch.nn.Parameter(codes, requires_grad=False)
        vars(parameter).update(vars(weight))  # by which transformers knows that it is loaded
        return parameter

    with internals.loading_one_by_one(), register_module_parameter_registration_hook(pack):
        yield
    for (module, name), (unpacker, values) in packed.items():
        vars(getattr(module, name)).update(quant_type=kind, unpacked_values=values)
        parametrize.register_parametrization(module, name, unpacker, unsafe=True)


def packed_experts(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each packed module of experts as its parent calls it, which is with its adapters around
    it."""
    for name, module in model.named_modules():
        is_outermost = not name.endswith(".base_layer")
        experts = bare_experts(module)
        if (
            is_outermost
            and "Experts" in type(experts).__name__
            and parametrize.is_parametrized(experts)
        ):
            yield name, module


def bare_experts(module: torch.nn.Module) -> Any:
    return module.get_base_layer() if isinstance(module, ParamWrapper) else module


def unpack_by_layer(layers: list[torch.nn.Module]) -> None:
    """Left to itself, autograd would keep every layer's unpacked weights for the backward pass."""
    for layer in layers:
        for _, module in packed_experts(layer):
            module.forward = partial(_forward, module, layer)


def unpacked_weights(module: Any, dtype: torch.dtype | None = None) -> dict[str, torch.Tensor]:
    """The experts' weights with the active adapter added.

    PEFT's own way would unpack each weight six times.
    """
    experts = bare_experts(module)
    with parametrize.cached():
        weights = {name: getattr(experts, name).to(dtype) for name in experts.parametrizations}
        while isinstance(module, ParamWrapper):
            for adapter in () if module.disable_adapters else module.active_adapters:
                left, right, scale = module.get_delta_factors(adapter)
                weight = weights[name := module.parameter_name]
                with torch.autocast(weight.device.type, enabled=False):
                    weights[name] = weight.baddbmm(left.to(weight), right.to(weight), alpha=scale)
            module = module.base_layer
    return weights


def _forward(module: torch.nn.Module, layer: torch.nn.Module, *inputs: Any, **options: Any) -> Any:
    is_recomputed = layer.training and getattr(layer, "gradient_checkpointing", False)
    if is_recomputed or not torch.is_grad_enabled():
        return _unpacked_pass(module, *inputs, **options)
    return checkpoint(_unpacked_pass, module, *inputs, use_reentrant=False, **options)


def _unpacked_pass(module: torch.nn.Module, *inputs: Any, **options: Any) -> Any:
    """The family's own forward pass, on a copy of its module that has the unpacked weights."""
    experts = bare_experts(module)
    kind: Any = parametrize.type_before_parametrizations(experts)
    plain = object.__new__(kind)
    vars(plain).update(vars(experts), **unpacked_weights(module))
    return kind.forward(plain, *inputs, **options)

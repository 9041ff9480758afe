"""RMSNorm and SwiGLU as single CUDA kernels, where transformers takes several and keeps more."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ftmagic.engine.fastpath.packing import RAN
from ftmagic.host import operators
from ftmagic.models.architecture import rms_norms, swiglu_blocks

Kernel = Callable[..., torch.Tensor]

# For 16-bit tensors `T` is float, so a value is rounded once.
FORWARD = """template <typename T> void swiglu(T gate, T up, T& result) {
    result = gate / (T(1) + ::exp(-gate)) * up;
}"""
BACKWARD = """template <typename T> void swiglu_back(T above, T gate, T up, T& of_gate, T& of_up) {
    const T share = T(1) / (T(1) + ::exp(-gate));
    of_gate = above * up * share * (T(1) + gate * (T(1) - share));
    of_up = above * gate * share;
}"""


def fuse_norms(model: torch.nn.Module, kernel: Kernel | None) -> None:
    """Give each norm the kernel. Without one, each computes in its own way again."""
    for norm, epsilon in rms_norms(model):
        if isinstance(vars(norm).get("forward"), partial):  # and not Liger's, which is a method
            del norm.forward
        if kernel:
            # Gemma's kind scales by one plus its weight, and so gives a result where that is zero.
            zeros = torch.zeros(norm.get_parameter("weight").shape)
            adds_one = torch.func.functional_call(norm, {"weight": zeros}, zeros[None] + 1).any()
            norm.forward = partial(_normalize, norm, bool(adds_one), partial(kernel, eps=epsilon))


def _normalize(
    norm: torch.nn.Module, adds_one: bool, kernel: Kernel, x: torch.Tensor
) -> torch.Tensor:
    RAN.add("fused_norms")
    weight: torch.Tensor = norm.get_parameter("weight")
    weight = weight.float() + 1 if adds_one else weight
    dtype = torch.promote_types(x.dtype, weight.dtype)
    with torch.autocast(x.device.type, enabled=False):  # it would widen the input
        result = kernel(x.to(dtype), weight.shape, weight.to(dtype))
    return result.to(x.dtype) if adds_one else result


class Kernels(NamedTuple):
    forward: Callable[..., torch.Tensor]
    backward: Callable[..., tuple[torch.Tensor, torch.Tensor]]


ALLOCATING = Kernels(torch.mul, lambda above, gate, up: (above * up, above * gate))
"""Kernels for tensors without values, which allocate what the real ones do."""


@cache
def cuda_kernels() -> Kernels:
    return Kernels(*map(operators.elementwise_kernel, (FORWARD, BACKWARD), (1, 2)))


def fuse_swiglu(model: torch.nn.Module, kernels: Kernels | None) -> None:
    """Give each block the kernels. Without them, each block computes in its own way again."""
    for block in swiglu_blocks(model):
        if isinstance(vars(block).get("forward"), partial):  # and not Liger's, which is a method
            del block.forward
        if kernels:
            block.forward = partial(_through, block, kernels)


def _through(block: Any, kernels: Kernels, x: torch.Tensor) -> torch.Tensor:
    RAN.add("fused_swiglu")
    result: torch.Tensor = block.down_proj(
        _SwiGlu.apply(block.gate_proj(x), block.up_proj(x), kernels)
    )
    return result


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        ctx.kernels = kernels
        return kernels.forward(gate, up)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *ctx.kernels.backward(upstream, *ctx.saved_tensors), None

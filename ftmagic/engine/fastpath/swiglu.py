"""SwiGLU as one CUDA kernel each way. transformers takes five, and keeps a tensor more."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ftmagic.engine.fastpath.usage import RAN
from ftmagic.host import operators
from ftmagic.models.architecture import swiglu_blocks

# For 16-bit tensors `T` is float, so a value is rounded once.
FORWARD = """template <typename T> void swiglu(T gate, T up, T& result) {
    result = gate / (T(1) + ::exp(-gate)) * up;
}"""
BACKWARD = """template <typename T> void swiglu_back(T above, T gate, T up, T& of_gate, T& of_up) {
    const T share = T(1) / (T(1) + ::exp(-gate));
    of_gate = above * up * share * (T(1) + gate * (T(1) - share));
    of_up = above * gate * share;
}"""


class Kernels(NamedTuple):
    forward: Callable[..., torch.Tensor]
    backward: Callable[..., tuple[torch.Tensor, torch.Tensor]]


ALLOCATING = Kernels(torch.mul, lambda above, gate, up: (above * up, above * gate))
"""For tensors without values, they allocate what the real ones do."""


@cache
def cuda_kernels() -> Kernels:
    return Kernels(*map(operators.elementwise_kernel, (FORWARD, BACKWARD), (1, 2)))


def fuse_swiglu(model: torch.nn.Module, kernels: Kernels | None) -> None:
    """Without kernels, each block computes in its own way again."""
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

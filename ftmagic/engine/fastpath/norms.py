"""RMSNorm as torch's one CUDA kernel. transformers takes eight steps, and keeps a copy in fp32."""

from collections.abc import Callable
from functools import partial

import torch

from ftmagic.engine.fastpath.usage import RAN
from ftmagic.models.architecture import rms_norms

Kernel = Callable[..., torch.Tensor]


def fuse_norms(model: torch.nn.Module, kernel: Kernel | None) -> None:
    """Without a kernel, each computes in its own way again."""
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

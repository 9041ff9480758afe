"""RMSNorm as torch's one CUDA kernel. transformers takes eight steps, and keeps a copy in fp32."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ftmagic.engine.fastpath.usage import RAN
from ftmagic.host import internals

Kernel = Callable[..., torch.Tensor]


def fusable_norms(model: torch.nn.Module) -> Iterator[Any]:
    for module in model.modules() if internals.has_fused_rms_norm() else ():
        shapes = [(name, p.dim()) for name, p in module.named_parameters(recurse=False)]
        if type(module).__name__.endswith("RMSNorm") and shapes == [("weight", 1)]:
            yield from [module] if _epsilon_of(module) else []


def fused_norm_of(norm: Any, kernel: Kernel = torch.nn.functional.rms_norm) -> Kernel:
    """Gemma's kind scales by one plus its weight, and so gives a result where that is zero."""
    zeros = torch.zeros(len(norm.weight), device="cpu")
    adds_one = bool(torch.func.functional_call(norm, {"weight": zeros}, zeros[None] + 1).any())
    return partial(_normalize, norm, adds_one, kernel)


def _epsilon_of(norm: Any) -> float | None:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


def _normalize(norm: Any, adds_one: bool, kernel: Kernel, x: torch.Tensor) -> torch.Tensor:
    RAN.add("fused_norms")
    weight = norm.weight.float() + 1 if adds_one else norm.weight
    dtype = torch.promote_types(x.dtype, weight.dtype)
    with torch.autocast(x.device.type, enabled=False):  # it would widen the input
        result = kernel(x.to(dtype), weight.shape, weight.to(dtype), eps=_epsilon_of(norm))
    return result.to(x.dtype) if adds_one else result

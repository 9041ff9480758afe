"""torch's private operators, which the fast path calls."""

from importlib import import_module
from typing import Any

import torch


def softmax_backward(upstream: object, weights: Any) -> Any:
    return torch.ops.aten._softmax_backward_data(upstream, weights, -1, weights.dtype)


def onednn_linear(x: object, weight: object, bias: object) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def onednn_weight(weight: object) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16)


def elementwise_kernel(source: str, outputs: int) -> Any:
    """CUDA's own NVRTC compiles it at its first call, so the host needs no compiler."""
    return import_module("torch.cuda.jiterator")._create_multi_output_jit_fn(source, outputs)


def has_fused_rms_norm() -> bool:
    return hasattr(torch.ops.aten, "_fused_rms_norm")


class FlashAttention:
    """FlashAttention for packed sequences.

    The public `varlen_attn` takes no gradient through its log-sum-exp.
    """

    @staticmethod
    def forward(*arguments: object, window: int | None = None) -> tuple[Any, Any, Any]:
        *inputs, is_causal, scale = arguments
        run = torch.ops.aten._flash_attention_forward
        result, sums, *state = run(*inputs, 0.0, is_causal, False, scale=scale, **_sides(window))
        return result, sums, state[:2]

    @staticmethod
    def backward(*arguments: Any, window: int | None = None) -> Any:
        *inputs, is_causal, state, scale = arguments
        run = torch.ops.aten._flash_attention_backward
        return run(*inputs, 0.0, is_causal, *state, scale=scale, **_sides(window))


def _sides(window: int | None) -> dict[str, int]:
    """A model's window counts the token itself, and the kernel's does not."""
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


class EfficientAttention:
    """The same in fp32 and before Ampere. Grouped heads are repeated for the length of a call."""

    @staticmethod
    def forward(query: Any, key: Any, value: Any, *arguments: Any) -> tuple[Any, Any, Any]:
        (*bounds, is_causal, scale), groups = arguments, query.shape[1] // key.shape[1]
        inputs = (
            each[None] for each in (query, *(t.repeat_interleave(groups, 1) for t in (key, value)))
        )
        run = torch.ops.aten._efficient_attention_forward
        result, sums, *state = run(*inputs, None, *bounds, 0.0, int(is_causal), True, scale=scale)
        return result[0], sums, state[:2]

    @staticmethod
    def backward(above: Any, query: Any, key: Any, value: Any, result: Any, *arguments: Any) -> Any:
        (sums, *bounds, is_causal, state, scale), groups = arguments, query.shape[1] // key.shape[1]
        inputs = (above, query, *(each.repeat_interleave(groups, 1) for each in (key, value)))
        of_query, *repeated, _ = torch.ops.aten._efficient_attention_backward(
            *(*(each[None] for each in inputs), None, result[None], *bounds, sums),
            *(0.0, *state, int(is_causal), False),
            scale=scale,
        )
        return of_query[0], *(each[0].unflatten(1, (-1, groups)).sum(2) for each in repeated)

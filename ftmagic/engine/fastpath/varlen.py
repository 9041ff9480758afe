"""Attention over packed rows on CUDA, by torch's kernels for sequences of unequal length.

One call attends within every row and every prefix. Where rows share a prefix, a second attends from
them to it, and the two results are weighed by their softmax denominators. Nothing is copied for
each row, and the backward pass keeps only the inputs, the result and that denominator.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.backends import cuda

from ftmagic.engine.fastpath.packing import RAN, Layout
from ftmagic.host import operators

Kernel = type[operators.FlashAttention] | type[operators.EfficientAttention]


class Segments:
    """Sequences that lie end to end."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        starts = torch.tensor([0, *accumulate(lengths)])
        owners = torch.arange(len(lengths)).repeat_interleave(starts.diff())
        self.starts, self.longest = starts.to(device, torch.int32), max(lengths)
        self.owners = owners.to(device)
        self.positions = (torch.arange(len(owners)) - starts[owners]).to(device)


@dataclass(frozen=True)
class Call:
    """Which tokens attend to which. Without indices it is all tokens, causally."""

    queries: Segments
    keys: Segments
    query_indices: torch.Tensor | None = None
    key_indices: torch.Tensor | None = None

    @property
    def arguments(self) -> tuple[torch.Tensor, torch.Tensor, int, int, bool]:
        queries, keys = self.queries, self.keys
        is_causal = self.query_indices is None
        return queries.starts, keys.starts, queries.longest, keys.longest, is_causal


def calls_for(layout: Layout, device: torch.device) -> list[Call]:
    own = Segments(
        [n for prefix, rows in layout.prefix_groups for n in (prefix, *rows) if n], device
    )
    prefixes, followers, at = [], [], 0
    for prefix, lengths in layout.prefix_groups:
        start, at = at, at + prefix + sum(lengths)
        if prefix:
            prefixes.append(torch.arange(start, start + prefix))
            followers.append(torch.arange(start + prefix, at))
    if not prefixes:
        return [Call(own, own)]
    queries, keys = (Segments([*map(len, each)], device) for each in (followers, prefixes))
    indices = (torch.cat(each).to(device) for each in (followers, prefixes))
    return [Call(own, own), Call(queries, keys, *indices)]


class NoKernel(Exception):
    pass


def kernel_for(query: torch.Tensor, value: torch.Tensor) -> Kernel:
    """FlashAttention where this device, dtype and head size have it."""
    if query.shape[-1] % 8 == 0 and query.shape[-1] == value.shape[-1]:
        asked = cuda.SDPAParams(query, query, query, None, 0.0, True, False)
        if cuda.can_use_flash_attention(asked):
            return operators.FlashAttention
        if cuda.can_use_efficient_attention(asked):
            return operators.EfficientAttention
    raise NoKernel


def attend_varlen(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    scale: float,
    kernel: Kernel,
    window: int | None = None,
) -> torch.Tensor:
    """Only FlashAttention takes a window."""
    RAN.add("varlen_attention")
    layout.calls = layout.calls or calls_for(layout, query.device)
    options = {"window": window} if window else {}
    states = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    result: torch.Tensor = _Attention.apply(*states, layout.calls, scale, kernel, options)
    return result.unsqueeze(0)


def _taken(indices: torch.Tensor | None, *tensors: torch.Tensor) -> list[torch.Tensor]:
    return [each if indices is None else each.index_select(0, indices) for each in tensors]


class _Attention(torch.autograd.Function):
    """Attention over tensors of tokens by heads by width."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        calls: list[Call],
        scale: float,
        kernel: Kernel,
        options: dict[str, int],
    ) -> torch.Tensor:
        ctx.options = options
        ctx.calls, ctx.scale, ctx.kernel, ctx.states = calls, scale, kernel, []
        for call in calls:
            rows = call.query_indices
            inputs = *_taken(rows, query), *_taken(call.key_indices, key, value)
            part, sums, state = kernel.forward(*inputs, *call.arguments, scale, **options)
            # Each token's log of its softmax denominator. Some kernels pad every sequence's.
            is_padded = sums.dim() == 3
            ctx.states.append((state, sums.shape if is_padded else None))
            sums = sums[call.queries.owners, :, call.queries.positions] if is_padded else sums.t()
            if rows is None:
                result, log_sums = part, sums
            else:
                own, own_sums = _taken(rows, result, log_sums)
                share = (sums - own_sums).sigmoid_().unsqueeze(-1)
                result.index_copy_(0, rows, own.float().lerp_(part.float(), share).to(own.dtype))
                log_sums.index_copy_(0, rows, own_sums.logaddexp(sums))
        ctx.save_for_backward(query, key, value, result, log_sums)
        merged: torch.Tensor = result
        return merged

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Given the merged result and denominator, each call's backward pass gives its share."""
        query, key, value, result, log_sums = ctx.saved_tensors
        gradients: list[torch.Tensor] = []
        for call, (state, padded) in zip(ctx.calls, ctx.states, strict=True):
            rows, seen = call.query_indices, call.key_indices
            above, asking, merged, sums = _taken(
                rows, upstream.contiguous(), query, result, log_sums
            )
            if padded:
                flat, sums = sums, sums.new_full(padded, torch.inf)
                sums[call.queries.owners, :, call.queries.positions] = flat
            else:
                sums = sums.t().contiguous()
            inputs = above, asking, *_taken(seen, key, value), merged, sums
            parts = ctx.kernel.backward(*inputs, *call.arguments, state, ctx.scale, **ctx.options)
            for whole, indices, part in zip(gradients, (rows, seen, seen), parts, strict=False):
                assert indices is not None
                whole.index_add_(0, indices, part)
            gradients = gradients or list(parts)
        return *gradients, None, None, None, None

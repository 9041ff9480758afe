"""Attention over packed rows, a block or a tile at a time, so that no row attends to another.

It serves where torch has no kernel, for capped scores and for sinks. It also serves in bf16 on a
CPU, where torch's kernel is no faster than in fp32, though products are four times as fast. Like a
kernel, it keeps no scores, and makes them again in the backward pass.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ftmagic.engine.fastpath.packing import RAN, Block, Layout
from ftmagic.engine.fastpath.varlen import attend_varlen, kernel_for
from ftmagic.host import operators
from ftmagic.host.operators import FlashAttention
from ftmagic.records.costs import BLOCK_TOKENS, tile_tokens

ATTENTION = "ftmagic_rows"


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None
    cap: float | None = None


def attend_in_tiles(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    scoring: Scoring,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Heads come before tokens in the arguments, and after them in the result.

    A sink is one more score for each head, which takes a share of the softmax and has no value.
    """
    # The queries that share a key head lie token by token, so that a tile is one matrix for each.
    grouped = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2).contiguous()
    sinks = None if sinks is None else sinks.to(value.dtype).view(key.shape[1], -1)
    with torch.autocast(query.device.type, enabled=False):
        result: torch.Tensor = _Tiled.apply(
            grouped, key[0].contiguous(), value[0].contiguous(), sinks, layout, scoring
        )
    return result.flatten(1, 2)[None]


def _weights(
    queries: torch.Tensor,
    keys: torch.Tensor,
    sinks: torch.Tensor | None,
    block: Block,
    layout: Layout,
    scoring: Scoring,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The attention weights, with a last column for the sinks, if there are any.

    Also the slope of the cap.
    """
    scores = torch.baddbmm(queries.new_empty(()), queries, keys.mT, beta=0, alpha=scoring.scale)
    slope, own = None, sum(block.lengths)
    if scoring.cap:
        slope = scores.div_(scoring.cap).tanh_().square().neg_().add_(1)
        scores.mul_(scoring.cap)
    # All of the context is seen, unless a window ends within it.
    context = keys.shape[1] - own if scoring.window else 0
    mask = layout.mask(block.lengths, context, scores, scoring.window)
    scores.unflatten(1, (own, -1))[..., -own - context :] += mask[:, None]
    if sinks is not None:
        scores = torch.cat([scores, sinks.repeat(1, own)[..., None]], dim=-1)
    return scores.softmax(-1), slope


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
        layout: Layout,
        scoring: Scoring,
    ) -> torch.Tensor:
        heads, tokens, group, _ = query.shape
        result = value.new_empty(tokens, heads, group, value.shape[-1])
        tiles = layout.blocks(tile_tokens(query.device.type), cuts_rows=True)
        ctx.blocks = [each.within(scoring.window) for each in tiles]
        for block in ctx.blocks:
            queries, keys = query[:, block.own].flatten(1, 2), block.keys_in(key, 1)
            weights, _ = _weights(queries, keys, sinks, block, layout, scoring)
            mixed = torch.bmm(weights[..., : keys.shape[1]], block.keys_in(value, 1))
            result[block.own] = mixed.unflatten(1, (-1, group)).transpose(0, 1)
        ctx.save_for_backward(query, key, value, sinks)
        ctx.layout, ctx.scoring = layout, scoring
        return result

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        upstream, of_query = upstream.transpose(0, 1).contiguous(), torch.empty_like(query)
        # Summed over many tiles, so in fp32.
        of_key, of_value = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
        of_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
        for block in ctx.blocks:
            queries, above = (each[:, block.own].flatten(1, 2) for each in (query, upstream))
            keys = block.keys_in(key, 1)
            weights, slope = _weights(queries, keys, sinks, block, ctx.layout, ctx.scoring)
            of_weights = torch.bmm(above, block.keys_in(value, 1).mT)
            if of_sinks is None:
                of_scores = operators.softmax_backward(of_weights, weights)
            else:
                of_weights = torch.nn.functional.pad(of_weights, (0, 1))
                of_scores = operators.softmax_backward(of_weights, weights)
                of_sinks += of_scores[..., -1].unflatten(1, (-1, query.shape[2])).float().sum(1)
                of_scores, weights = of_scores[..., :-1], weights[..., :-1]
            of_scores = of_scores if slope is None else of_scores.mul_(slope)
            of_query[:, block.own] = torch.bmm(of_scores, keys).unflatten(1, (-1, query.shape[2]))
            _add_back(of_key, torch.bmm(of_scores.mT, queries), block)
            _add_back(of_value, torch.bmm(weights.mT, above), block)
        scale = ctx.scoring.scale
        of_sinks = None if of_sinks is None else of_sinks.to(value.dtype)
        of_key, of_value = of_key.mul_(scale).to(key.dtype), of_value.to(value.dtype)
        return of_query.mul_(scale), of_key, of_value, of_sinks, None, None


def _add_back(total: torch.Tensor, part: torch.Tensor, block: Block) -> None:
    at = 0
    for each in block.seen:
        total[:, each] += part[:, at : (at := at + each.stop - each.start)]


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    row_layout: Layout,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    """A model that does not hand `row_layout` down fails here, and so is never packed."""
    RAN.add("packing")
    if shares := any(prefix for prefix, _ in row_layout.prefix_groups):
        RAN.add("shared_prefix")
    # Rotary embeddings may have widened them, which autocast would undo once for each block.
    query, key = query.to(value.dtype), key.to(value.dtype)
    scale = scaling or query.shape[-1] ** -0.5
    row_layout.has_window |= bool(sliding_window)
    window = sliding_window if sliding_window and sliding_window < row_layout.longest else None
    # None of torch's kernels caps its scores, or has the sinks of `s_aux`.
    has_no_kernel = softcap or s_aux is not None
    is_slow = query.device.type == "cpu" and value.dtype == torch.bfloat16
    if row_layout.is_varlen and not (has_no_kernel or dropout):
        kernel = kernel_for(query, value)
        # The call that attends to a prefix cannot tell each row's window.
        if not window or (kernel is FlashAttention and not shares):
            return attend_varlen(query, key, value, row_layout, scale, kernel, window), None
    # Blocks would each keep a copy of the prefix, and a GPU's micro-batch has many of them.
    would_copy = shares and query.device.type != "cpu"
    if (has_no_kernel or is_slow or would_copy) and not dropout:
        scoring = Scoring(scale, window, softcap)
        return attend_in_tiles(query, key, value, row_layout, scoring, s_aux), None
    return attend_by_kernel(query, key, value, row_layout, scale, dropout, window), None


def attend_by_kernel(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    scale: float,
    dropout: float = 0.0,
    window: int | None = None,
) -> torch.Tensor:
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and query.device.type != "cpu":
        # With a mask, or before Ampere, CUDA's kernels that save memory take no grouped heads.
        key, value = (each.repeat_interleave(groups, dim=1) for each in (key, value))
    blocks = list(layout.blocks(BLOCK_TOKENS, cuts_rows=False))
    sizes = [sum(block.lengths) for block in blocks]
    # One split and not a slice each, whose gradients would each be as large as the whole.
    parts = zip(
        *(each.transpose(1, 2).split(sizes, 1) for each in (query, key, value)), strict=True
    )
    by_start = {
        block.own.start: [each.transpose(1, 2) for each in part]
        for block, part in zip(blocks, parts, strict=True)
    }

    def of(block: Block) -> torch.Tensor:
        (q, k, v), own = by_start[block.own.start], sum(block.lengths)
        prefix = sum(each.stop - each.start for each in block.context)
        # Asking for a short prefix again costs less than a mask, with which no score is skipped.
        is_causal = len(block.lengths) == 1 and prefix <= own <= (window or math.inf) - prefix
        if prefix:
            shared = by_start[block.context[0].start]
            q = torch.cat([shared[0], q], dim=2) if is_causal else q
            k, v = torch.cat([shared[1], k], dim=2), torch.cat([shared[2], v], dim=2)
        mask = None if is_causal else layout.mask(block.lengths, prefix, v, window)
        result = scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=q.shape[1] > k.shape[1]
        )
        return result.transpose(1, 2)[:, prefix * is_causal :]

    results = list(map(of, blocks))
    return results[0].contiguous() if len(results) == 1 else torch.cat(results, dim=1)


AttentionInterface.register(ATTENTION, attend)

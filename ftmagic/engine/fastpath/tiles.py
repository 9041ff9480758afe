"""Causal attention as matrix products, for a tile of queries at a time.

It serves where torch has no kernel, for capped scores and for sinks. It also serves in bf16 on a
CPU, where torch's kernel is no faster than in fp32, though products are four times as fast. Like a
kernel, it keeps no scores, and makes them again in the backward pass.
"""

from dataclasses import dataclass
from typing import Any

import torch

from ftmagic.engine.fastpath.packing import Block, Layout
from ftmagic.host import operators
from ftmagic.records.costs import tile_tokens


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
    """With a last column for the sinks, if there are any. Also the slope of the cap."""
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

"""Causal attention in bf16 on a CPU as matrix products, for a tile of queries at a time.

torch's own kernel is no faster there in bf16 than in fp32, though products are four times as fast.
Like it, this keeps no scores, and makes them again in the backward pass.
"""

from typing import Any

import torch

from ftmagic.engine.fastpath.packing import Block, Layout
from ftmagic.host import internals
from ftmagic.records.costs import TILE_TOKENS


def attend_in_tiles(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout, scale: float
) -> torch.Tensor:
    """Heads come before tokens in the arguments, and after them in the result."""
    # The queries that share a key head lie token by token, so that a tile is one matrix for each.
    grouped = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2).contiguous()
    with torch.autocast("cpu", enabled=False):
        result: torch.Tensor = _Tiled.apply(
            grouped, key[0].contiguous(), value[0].contiguous(), layout, scale
        )
    return result.flatten(1, 2)[None]


def _weights(
    queries: torch.Tensor, keys: torch.Tensor, block: Block, layout: Layout, scale: float
) -> torch.Tensor:
    scores = torch.baddbmm(queries.new_empty(()), queries, keys.mT, beta=0, alpha=scale)
    own = sum(block.lengths)
    scores.unflatten(1, (own, -1))[..., -own:] += layout.mask(block.lengths, 0, scores)[:, None]
    return scores.softmax(-1)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        layout: Layout,
        scale: float,
    ) -> torch.Tensor:
        heads, tokens, group, _ = query.shape
        result = value.new_empty(tokens, heads, group, value.shape[-1])
        ctx.blocks = list(layout.blocks(TILE_TOKENS, cuts_rows=True))
        for block in ctx.blocks:
            queries = query[:, block.own].flatten(1, 2)
            weights = _weights(queries, block.keys_in(key, 1), block, layout, scale)
            mixed = torch.bmm(weights, block.keys_in(value, 1))
            result[block.own] = mixed.unflatten(1, (-1, group)).transpose(0, 1)
        ctx.save_for_backward(query, key, value)
        ctx.layout, ctx.scale = layout, scale
        return result

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        upstream, of_query = upstream.transpose(0, 1).contiguous(), torch.empty_like(query)
        # Summed over many tiles, so in fp32.
        of_key, of_value = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
        for block in ctx.blocks:
            queries, above = (each[:, block.own].flatten(1, 2) for each in (query, upstream))
            keys = block.keys_in(key, 1)
            weights = _weights(queries, keys, block, ctx.layout, ctx.scale)
            of_weights = torch.bmm(above, block.keys_in(value, 1).mT)
            of_scores = internals.softmax_backward(of_weights, weights)
            of_query[:, block.own] = torch.bmm(of_scores, keys).unflatten(1, (-1, query.shape[2]))
            _add_back(of_key, torch.bmm(of_scores.mT, queries), block)
            _add_back(of_value, torch.bmm(weights.mT, above), block)
        of_key = of_key.mul_(ctx.scale).to(key.dtype)
        return of_query.mul_(ctx.scale), of_key, of_value.to(value.dtype), None, None


def _add_back(total: torch.Tensor, part: torch.Tensor, block: Block) -> None:
    at = 0
    for each in block.seen:
        total[:, each] += part[:, at : (at := at + each.stop - each.start)]

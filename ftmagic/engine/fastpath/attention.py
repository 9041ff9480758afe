"""Attention over packed rows, a block at a time, so that no row is scored against another."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ftmagic.engine.fastpath.packing import Block, Layout
from ftmagic.engine.fastpath.tiles import Scoring, attend_in_tiles
from ftmagic.engine.fastpath.usage import RAN
from ftmagic.engine.fastpath.varlen import attend_varlen, kernel_for
from ftmagic.host.operators import FlashAttention
from ftmagic.records.costs import BLOCK_TOKENS

ATTENTION = "ftmagic_rows"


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
    if shares := any(prefix for prefix, _ in row_layout.families):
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

"""Rows end to end without padding, what they all start with once, and attention row by row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ftmagic.data.tokens import NO_LOSS
from ftmagic.planning.footprint import BLOCK_TOKENS
from ftmagic.planning.updates import Row

ATTENTION = "ftmagic_rows"


@dataclass
class Layout:
    """The shared prefix comes first, and then blocks of rows without it, by their lengths."""

    prefix: int
    blocks: list[list[int]]
    _masks: list[torch.Tensor | None] = field(default_factory=list)

    def masks(self, like: torch.Tensor) -> list[torch.Tensor | None]:
        """One for each block, which all layers share. None is plain causal attention."""
        if not self._masks:
            self._masks = [self._mask(block, like) for block in self.blocks]
        return self._masks

    def _mask(self, lengths: list[int], like: torch.Tensor) -> torch.Tensor | None:
        if len(lengths) == 1 and self.prefix <= lengths[0]:
            return None
        own = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in lengths)).tril_()
        sees = torch.cat([own.new_ones(len(own), self.prefix), own], dim=1).to(like.device)
        return like.new_zeros(sees.shape).masked_fill_(~sees, -torch.inf)


def pack(rows: Sequence[Row], prefix: int) -> dict[str, Any]:
    """The rows' first `prefix` tokens must be alike, and predict nothing that is learnt."""
    prefix = prefix if len(rows) > 1 else 0
    ids, positions, targets = rows[0]["input_ids"][:prefix], [*range(prefix)], [NO_LOSS] * prefix
    blocks: list[list[int]] = []
    for row in rows:
        own = row["input_ids"][prefix:]
        ids += own
        positions += range(prefix, prefix + len(own))
        targets += [*row["labels"][prefix + 1 :], NO_LOSS]
        if blocks and sum(blocks[-1]) + len(own) <= BLOCK_TOKENS:
            blocks[-1].append(len(own))
        else:
            blocks.append([len(own)])
    return {
        "input_ids": torch.tensor([ids]),
        "position_ids": torch.tensor([positions]),
        "shift_labels": torch.tensor([targets]),
        "row_layout": Layout(prefix, blocks),
    }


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
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """A model that does not hand `row_layout` down fails here, and so is never packed."""
    # Rotary embeddings may have widened them, which autocast would undo once for each block.
    query, key = query.to(value.dtype), key.to(value.dtype)
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and query.device.type != "cpu":
        # With a mask, or before Ampere, CUDA's kernels that save memory take no grouped heads.
        key, value = (each.repeat_interleave(groups, dim=1) for each in (key, value))

    def block(q: Any, k: Any, v: Any, mask: torch.Tensor | None) -> torch.Tensor:
        return scaled_dot_product_attention(
            q, k, v, mask, dropout, mask is None, scale=scaling, enable_gqa=q.shape[1] > k.shape[1]
        ).transpose(1, 2)

    masks = row_layout.masks(value)
    if len(masks) == 1 and not row_layout.prefix:
        return block(query, key, value, masks[0]).contiguous(), None
    sizes = [row_layout.prefix, *map(sum, row_layout.blocks)]
    # Split with the tokens first, as they lie in memory, so that the gradients do too.
    shared, *parts = zip(
        *(
            [p.transpose(1, 2) for p in t.transpose(1, 2).split(sizes, 1)]
            for t in (query, key, value)
        ),
        strict=True,
    )
    outputs = [block(shared[0], shared[1], shared[2], None)] if row_layout.prefix else []
    for (q, k, v), mask in zip(parts, masks, strict=True):
        if row_layout.prefix:
            k, v = torch.cat([shared[1], k], dim=2), torch.cat([shared[2], v], dim=2)
        if row_layout.prefix and mask is None:
            # Asking for the prefix again costs less than a mask, with which no score is skipped.
            whole = block(torch.cat([shared[0], q], dim=2), k, v, None)
            outputs.append(whole[:, row_layout.prefix :])
        else:
            outputs.append(block(q, k, v, mask))
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(ATTENTION, attend)

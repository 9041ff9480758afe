"""FlashAttention for TRL's `padding_free`, from torch's own copy of that kernel.

TRL wants the `flash-attn` package for it, which is often hard to install. Without either, it masks
one long row, and would be a weaker baseline than a careful user can have.
"""

from functools import lru_cache
from typing import Any

import torch
from transformers import AttentionInterface

FLASH = "benchmark_varlen"


@lru_cache(maxsize=1)
def _bounds(positions: torch.Tensor) -> tuple[torch.Tensor, int]:
    starts = (positions[0] == 0).nonzero()[:, 0]
    ends = starts.new_tensor([positions.shape[1]])
    return torch.cat([starts, ends]).int(), int(positions.max()) + 1


def _attend(
    module: Any, *states: Any, position_ids: torch.Tensor, scaling: float, **others: Any
) -> tuple[torch.Tensor, None]:
    starts, longest = _bounds(position_ids)
    inputs = (each.to(states[2].dtype).squeeze(0).transpose(0, 1) for each in states[:3])
    result, *_ = torch.ops.aten._flash_attention_forward(
        *inputs, starts, starts, longest, longest, 0.0, True, False, scale=scaling
    )
    return result.unsqueeze(0), None


AttentionInterface.register(FLASH, _attend)

"""Rows end to end without padding, with a shared prefix once; and which techniques ran."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ftmagic.records.costs import Technique
from ftmagic.records.data import NO_LOSS, TokenRow

RAN: set[Technique] = set()
"""The techniques that have run since this was last cleared."""

Inputs = dict[str, Any]
"""A micro-batch as the model or the loss takes it: tensors, and for packed rows their `Layout`."""

PrefixGroup = tuple[Sequence[TokenRow], int]
"""Rows, and how many tokens they start with alike. Those must predict nothing that is learnt."""


@dataclass(frozen=True)
class Block:
    """Tokens that attend in one call: to all of `context`, and each row to its own past."""

    own: slice
    lengths: tuple[int, ...]
    context: tuple[slice, ...]

    def keys_in(self, states: torch.Tensor, dim: int) -> torch.Tensor:
        parts = [states.narrow(dim, each.start, each.stop - each.start) for each in self.seen]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def within(self, window: int | None) -> "Block":
        """The block without the context that lies before the sliding window of its first token."""
        if not window:
            return self
        context, room = list[slice](), window - 1
        for each in reversed(self.context):
            context.insert(0, kept := slice(max(each.start, each.stop - room), each.stop))
            room -= kept.stop - kept.start
        return Block(self.own, self.lengths, tuple(context))

    @property
    def seen(self) -> list[slice]:
        joined: list[slice] = []
        for each in (each for each in (*self.context, self.own) if each.stop > each.start):
            start = joined.pop().start if joined and joined[-1].stop == each.start else each.start
            joined.append(slice(start, each.stop))
        return joined


@dataclass
class Layout:
    prefix_groups: list[tuple[int, list[int]]]
    """Each group is a prefix, and the lengths of the rows that follow it."""
    is_varlen: bool = False
    """Whether attention takes all rows in one call."""
    block_tokens: int | None = None
    """A block size in the place of the usual one, so that short rows too can fill several
    blocks."""
    calls: list[Any] = field(default_factory=list)
    """On CUDA, the kernel calls that the first layer has worked out for all of them."""
    has_window: bool = False
    """Whether any layer has told of a sliding window."""
    _masks: dict[tuple[object, ...], torch.Tensor] = field(default_factory=dict)

    def blocks(self, most: int, *, cuts_rows: bool) -> Iterator[Block]:
        """Short rows share a block of up to `most` tokens. A longer one is cut, or goes alone."""
        at, most = 0, self.block_tokens or most
        for prefix, lengths in self.prefix_groups:
            shared = slice(at, at + prefix)
            for index, rows in enumerate([[prefix], *_gathered(lengths, most)]):
                end, before = at + sum(rows), ((shared,) if index > 0 else ())
                if cuts_rows and end - at > most:
                    for start in range(at, end, most):
                        own = slice(start, min(start + most, end))
                        yield Block(own, (own.stop - start,), (*before, slice(at, start)))
                elif end > at:
                    yield Block(slice(at, end), tuple(rows), before)
                at = end

    @property
    def longest(self) -> int:
        return max(prefix + max(lengths) for prefix, lengths in self.prefix_groups)

    def copies(self) -> torch.Tensor:
        """For each token, how many rows have it."""
        parts = ([len(rows)] * prefix + [1] * sum(rows) for prefix, rows in self.prefix_groups)
        return torch.tensor([[count for part in parts for count in part]])

    def mask(
        self, lengths: tuple[int, ...], context: int, like: torch.Tensor, window: int | None = None
    ) -> torch.Tensor:
        """The mask to add to a block's scores. All layers share it."""
        if (key := (lengths, context, like.dtype, window)) not in self._masks:
            ones = (torch.ones(n, n, dtype=torch.bool, device=like.device) for n in lengths)
            own = torch.block_diag(*ones).tril_()
            sees = torch.cat([own.new_ones(len(own), context), own], dim=1)
            if window:
                offsets = torch.cat([torch.arange(n) for n in lengths])
                places = torch.cat([torch.arange(-context, 0), offsets]).to(like.device)
                sees &= places > places[context:, None] - window
            # CUDA's kernel would copy a mask whose rows are not aligned, in every layer.
            aligned = like.new_zeros(len(own), -(-sees.shape[1] // 16) * 16)[:, : sees.shape[1]]
            self._masks[key] = aligned.masked_fill_(~sees, -torch.inf)
        return self._masks[key]


def _gathered(lengths: list[int], most: int) -> list[list[int]]:
    blocks: list[list[int]] = []
    for length in lengths:
        if blocks and sum(blocks[-1]) + length <= most:
            blocks[-1].append(length)
        else:
            blocks.append([length])
    return blocks


def pack(*prefix_groups: PrefixGroup, is_varlen: bool = False) -> Inputs:
    ids: list[int] = []
    positions: list[int] = []
    targets: list[int] = []
    layout = Layout([], is_varlen)
    for rows, alike in prefix_groups:
        prefix = alike if len(rows) > 1 else 0
        ids += rows[0]["input_ids"][:prefix]
        positions += range(prefix)
        targets += [NO_LOSS] * prefix
        for row in rows:
            ids += row["input_ids"][prefix:]
            positions += range(prefix, len(row["input_ids"]))
            targets += [*row["labels"][prefix + 1 :], NO_LOSS]
        layout.prefix_groups.append((prefix, [len(row["input_ids"]) - prefix for row in rows]))
    return {
        "input_ids": torch.tensor([ids]),
        "position_ids": torch.tensor([positions]),
        "shift_labels": torch.tensor([targets]),
        "row_layout": layout,
    }

"""A key-value cache for rows that are read end to end, so that only attention sees padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

_ATTENTION = "ftmagic_packed_cache"
_SPARE_PLACES = 48
_SCORES_BY_PRODUCTS = range(2**16, 2**24)  # fewer do not repay the set-up, and more fill the memory
_ROUNDING = 0.15  # of the logits' spread; bf16 alone moves SmolLM2's by 0.02
_PROBED = [[11, 7, 23, 5, 19], [13, 29, 17]]
_verdicts: WeakKeyDictionary[PreTrainedModel, bool] = WeakKeyDictionary()


@dataclass
class PackedCache:
    lengths: list[int]
    """The tokens that each row has. Lower one, and the row forgets its last."""
    layers: list[list[torch.Tensor]] = field(default_factory=list)
    """Keys and values for each call of attention, by row, head and place."""

    def keep(self, rows: list[int]) -> None:
        """Keep these rows, in this order. A row may be named several times."""
        if rows != [*range(len(self.lengths))]:
            self.lengths = [self.lengths[each] for each in rows]
            for layer in self.layers:
                layer[:] = [_rows_of(each, rows) for each in layer]

    def copy_of(self, rows: list[int]) -> "PackedCache":
        layers = [[_rows_of(each, rows) for each in layer] for layer in self.layers]
        return PackedCache([self.lengths[each] for each in rows], layers)

    def read(
        self,
        model: PreTrainedModel,
        ids: torch.Tensor,
        counts: dict[int, int],
        wanted: Sequence[int],
        **inputs: Any,
    ) -> torch.Tensor:
        """Add `ids` to neighbouring rows, by their `counts`.

        Returns the logits of as many of each row's last tokens as are `wanted`.
        """
        step, ends = _Step(self, counts, ids.device), accumulate(counts.values())
        places = [n for end, last in zip(ends, wanted, strict=True) for n in range(end - last, end)]
        config = model.config.get_text_config()
        with mock.patch.object(config, "_attn_implementation_internal", _ATTENTION):
            logits: torch.Tensor = model(
                input_ids=ids,
                position_ids=step.positions[None],
                use_cache=False,
                logits_to_keep=ids.new_tensor(places),
                packed_step=step,
                **inputs,
            ).logits[0]
        for row, count in counts.items():
            self.lengths[row] += count
        return logits


def _rows_of(held: torch.Tensor, rows: list[int]) -> torch.Tensor:
    return held.index_select(0, torch.tensor(rows, device=held.device))


class _Step:
    """Where the tokens of one pass belong."""

    def __init__(self, cache: PackedCache, counts: dict[int, int], device: torch.device) -> None:
        starts, widest = [cache.lengths[row] for row in counts], max(counts.values())
        spots = [(row, n) for row, count in enumerate(counts.values()) for n in range(count)]
        self.cache, self.rows, self.calls = cache, slice(min(counts), max(counts) + 1), 0
        self.reach = max(map(sum, zip(starts, counts.values(), strict=True)))
        self.row, self.column = torch.tensor(spots, device=device).T
        grid = torch.tensor(starts, device=device)[:, None] + torch.arange(widest, device=device)
        self.positions = grid[self.row, self.column]
        self._grid, self._masks = grid, dict[int, torch.Tensor]()
        self.tokens = torch.zeros_like(grid)
        self.tokens[self.row, self.column] = torch.arange(len(spots), device=device)

    def mask_for(self, query: torch.Tensor) -> torch.Tensor:
        """What is added to the scores. A token's queries lie side by side."""
        if (size := query.shape[2]) not in self._masks:
            places = self._grid.repeat_interleave(size // self._grid.shape[1], 1)
            is_ahead = torch.arange(self.reach, device=query.device) > places[:, None, :, None]
            self._masks[size] = torch.where(is_ahead, -torch.inf, 0).to(query.dtype)
        return self._masks[size]

    def stored(self, *new: torch.Tensor) -> list[torch.Tensor]:
        """All keys and values of the rows, after the `new` ones are added."""
        layers, rows = self.cache.layers, len(self.cache.lengths)
        if self.calls == len(layers):
            layers.append([it.new_zeros(rows, it.shape[1], 0, it.shape[3]) for it in new])
        layer, self.calls = layers[self.calls], self.calls + 1
        if (missing := self.reach - layer[0].shape[2]) > 0:
            layer[:] = [pad(each, (0, 0, 0, missing + _SPARE_PLACES)) for each in layer]
        for held, own in zip(layer, new, strict=True):
            held[self.rows][self.row, :, self.positions] = own[0].transpose(0, 1)
        return [each[self.rows, :, : self.reach] for each in layer]


def _attend(
    module: object,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    packed_step: _Step,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    step, scale = packed_step, scaling or query.shape[-1] ** -0.5
    key, value = step.stored(key.to(value.dtype), value)
    # The queries that share a key head are one matrix, so no key is repeated.
    query = query[0].to(value.dtype).transpose(0, 1)[step.tokens].unflatten(2, (key.shape[1], -1))
    query, group = query.transpose(1, 2).flatten(2, 3), query.shape[3]
    mask = step.mask_for(query)
    # On a CPU, torch's kernel is no faster in bf16 than in fp32, and products are.
    is_slow = query.device.type == "cpu" and value.dtype == torch.bfloat16
    if (
        softcap
        or s_aux is not None
        or (is_slow and mask.numel() * key.shape[1] in _SCORES_BY_PRODUCTS)
    ):
        scores = (query * scale) @ key.mT
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        scores += mask
        if s_aux is not None:  # a sink takes a share of the softmax, and has no value
            sinks = s_aux.view(-1, group).repeat(len(scores), 1, step.tokens.shape[1])
            scores = torch.cat([scores, sinks[..., None].to(scores.dtype)], -1)
        mixed = scores.softmax(-1)[..., : step.reach].to(value.dtype) @ value
    else:
        mixed = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return mixed.unflatten(2, (-1, group))[step.row, :, step.column].flatten(1, 2)[None], None


AttentionInterface.register(_ATTENTION, _attend)


def takes_packed_cache(model: PreTrainedModel, device: Any) -> bool:
    """Whether two rows, read in two passes, get the logits that each gets alone."""
    if model not in _verdicts:
        try:
            _verdicts[model] = _distance(model, device) < _ROUNDING
        except Exception:
            _verdicts[model] = False
    return _verdicts[model]


@torch.no_grad()
def _distance(model: PreTrainedModel, device: Any) -> float:
    (first, second), cache = _PROBED, PackedCache([0, 0])
    ids = [torch.tensor([each], device=device) for each in (first, second)]
    due = torch.cat([model(input_ids=each, use_cache=False).logits[0, -1:] for each in ids]).float()
    starts, ends = (
        torch.cat([each[:, part] for each in ids], 1) for part in (slice(-1), slice(-1, None))
    )
    cache.read(model, starts, {0: len(first) - 1, 1: len(second) - 1}, [1, 1])
    found = cache.read(model, ends, {0: 1, 1: 1}, [1, 1]).float()
    is_finite = due.isfinite()  # a model may rule tokens out
    return float((found - due)[is_finite].std() / due[is_finite].std())

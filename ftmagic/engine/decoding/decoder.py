"""Batches of drafts through the model, until each is whole or out of room."""

import copy
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
from transformers import Cache, LogitsProcessorList, PreTrainedModel

from ftmagic.engine.decoding.choosers import Draft, Greedy, are_finite
from ftmagic.engine.seeing import Seeing
from ftmagic.host.diagnosis.explain import is_out_of_memory
from ftmagic.models.architecture import architecture_of
from ftmagic.models.description import sees_plainly, traits_of
from ftmagic.models.libraries import attention_chosen_for

Caches = dict[str, Cache]
"""A model's cache under the name that it has there, which differs between versions."""

_SHORTEST_PREFIX = 8
_IMAGES_AT_ONCE = 4


@dataclass
class BatchSize:
    """It shrinks when the memory runs out, and stays so."""

    rows: int
    tokens: int = 32_768


@dataclass
class Decoder:
    model: PreTrainedModel
    pad_id: int
    context: int | None
    size: BatchSize
    chooser: Greedy
    after_step: Callable[[], None] = lambda: None
    seeing: Seeing | None = None
    sees_once: bool = False

    @torch.no_grad()
    def finish(self, drafts: Sequence[Draft], progress: Callable[[int, int], None]) -> None:
        for draft in drafts:
            self.chooser.begin(draft)
        left = sorted((each for each in drafts if each.is_open), key=lambda each: -len(each.ids))
        with attention_chosen_for(self.model):
            self._in_batches(left, len(drafts), progress)

    def _in_batches(
        self, left: list[Draft], total: int, progress: Callable[[int, int], None]
    ) -> None:
        prefix = self._shared_by(left)
        caches = self._pass(prefix) if prefix else {}
        while left:
            progress(total - len(left), total)
            fitting = self.size.tokens // (len(left[0].prompt) + left[0].room)
            if left[0].pictures and not (self.sees_once and self._widest):
                fitting = min(fitting, _IMAGES_AT_ONCE)
            batch = left[: min(self.size.rows, fitting) or 1]
            try:
                self._on_one_cache(batch, len(prefix), caches)
                self._by_generate([each for each in batch if each.is_open])
            except Exception as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                self.size.rows = len(batch) // 2
            left = [each for each in batch if each.is_open] + left[len(batch) :]

    @cached_property
    def _widest(self) -> float:
        """Up to this many places, padding between a row's tokens changes nothing.

        A window or a recurrent layer would count it, and so may a model that takes no positions.
        """
        parts = architecture_of(self.model)
        traits, takes = traits_of(parts), inspect.signature(parts.base.forward).parameters
        is_plain = traits["takes_other_attention"] and not traits["is_recurrent"]
        if self.seeing and not sees_plainly(parts):
            return 0
        if not is_plain or not takes.keys() >= {"position_ids", "logits_to_keep"}:
            return 0
        # Phi's rotary frequencies change at this length, and `generate` then starts its cache anew.
        turning = getattr(parts.text_config, "original_max_position_embeddings", None)
        limits = (traits["window"], self.context, turning)
        return float(min(filter(None, limits), default=torch.inf)) - 1

    def _shared_by(self, drafts: list[Draft]) -> list[int]:
        """Each row keeps a token of its own, whose logits it needs."""
        if len(drafts) < 2:
            return []
        shared: Any = os.path.commonprefix([each.ids[:-1] for each in drafts])  # noqa: RUF071
        for picture in (each for draft in drafts for each in draft.pictures[:1]):
            assert self.seeing
            own = set(self.seeing.vision.expansion(picture).ids)
            shared = list(takewhile(lambda token: token not in own, shared))  # noqa: B023
        return list(shared) if _SHORTEST_PREFIX <= len(shared) < self._widest else []

    def _pass(self, prefix: list[int]) -> Caches:
        return self._forward(self._tensor([prefix]), self._tensor([[1] * len(prefix)]), {})[1]

    def _on_one_cache(self, drafts: list[Draft], shared: int, of_the_prefix: Caches) -> None:
        """Each pass reads all that a row has gained, and a finished row leaves the batch."""
        # Drafts that begin alike are one row in the first pass.
        firsts: dict[tuple[tuple[Any, ...], ...], int] = {}
        starts = ((tuple(each.ids[shared:]), tuple(each.pictures)) for each in drafts)
        rows = [firsts.setdefault(each, len(firsts)) for each in starts]
        caches, gained = copy.deepcopy(of_the_prefix), [list(ids) for ids, _ in firsts]
        pictures = [each for _, own in firsts for each in own]
        mask = self._tensor([[1] * shared] * len(gained))
        for cache in caches.values():
            cache.batch_repeat_interleave(len(gained))
        while True:
            ids, own = self._padded(gained)
            if (mask := torch.cat([mask, own], 1)).shape[1] > self._widest:
                return
            with self._shown(ids, pictures, self.sees_once) as images:
                logits, caches = self._forward(ids, mask, caches | images)
            pictures = []
            read = {each: len(each.tokens) for each in drafts}
            self._extend(drafts, logits if len(logits) == len(drafts) else logits[rows])
            rows = [row for row, each in zip(rows, drafts, strict=True) if each.is_open]
            if not (drafts := [each for each in drafts if each.is_open]):
                return
            if rows != [*range(len(mask))]:
                for cache in caches.values():
                    cache.batch_select_indices(self._tensor(rows))
                mask, rows = mask[rows], [*range(len(rows))]
            gained = [each.tokens[read[each] :] for each in drafts]

    def _shown(
        self, ids: torch.Tensor, pictures: list[Any], once: bool
    ) -> AbstractContextManager[dict[str, Any]]:
        return (
            self.seeing.shown(self.model, ids, pictures, once) if self.seeing else nullcontext({})
        )

    def _forward(
        self, ids: torch.Tensor, mask: torch.Tensor, caches: Caches
    ) -> tuple[torch.Tensor, Caches]:
        output = self.model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **caches,
        )
        return output.logits[:, -1], {k: v for k, v in output.items() if isinstance(v, Cache)}

    def _by_generate(self, drafts: list[Draft]) -> None:
        """transformers' own loop, which knows every kind of cache, and takes a token at a time."""
        if not drafts:
            return
        ids, mask = self._padded([each.ids for each in drafts])
        width, had = ids.shape[1], [len(each.tokens) for each in drafts]
        most = max(each.room - count for each, count in zip(drafts, had, strict=True))
        if self.context and width + most > self.context and len(drafts) > 1:
            for draft in drafts:  # or a long prompt would go on past the model's last position
                self._by_generate([draft])
            return
        stop = self.model.generation_config.eos_token_id[0]

        def dictate(so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            places = [count + so_far.shape[1] - width for count in had]
            rows = list(zip(drafts, places, strict=True))
            due = [
                n for n, (each, at) in enumerate(rows) if each.is_open and len(each.tokens) == at
            ]
            if due:
                self._extend([drafts[n] for n in due], logits[due])
            tokens = [[each.tokens[at] if each.is_open else stop] for each, at in rows]
            return torch.zeros_like(logits).scatter(1, self._tensor(tokens), 1)

        steering = LogitsProcessorList([dictate])
        options = {"attention_mask": mask, "max_new_tokens": most, "logits_processor": steering}
        with self._shown(ids, [p for each in drafts for p in each.pictures], False) as images:
            self.model.generate(input_ids=ids, **options, **images)

    def _extend(self, drafts: list[Draft], logits: torch.Tensor) -> None:
        for draft, is_finite in zip(drafts, are_finite(logits).tolist(), strict=True):
            draft.is_broken = not is_finite
        if sound := [row for row, each in enumerate(drafts) if not each.is_broken]:
            kept = logits if len(sound) == len(drafts) else logits[sound]
            self.chooser.extend([drafts[row] for row in sound], kept)
        self.after_step()

    def _padded(self, rows: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        width = max(map(len, rows))
        ids = [[self.pad_id] * (width - len(row)) + row for row in rows]
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
        return self._tensor(ids), self._tensor(mask)

    def _tensor(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=device_for_inputs(self.model))


def device_for_inputs(model: PreTrainedModel) -> Any:
    """Weights that are read from the disk at each pass are on no device."""
    return "cpu" if model.device.type == "meta" else model.device


def batch_size_for(model: PreTrainedModel, free_bytes: int) -> BatchSize:
    """A token's keys and values are held twice while the cache grows, beside a layer's outputs."""
    parts = architecture_of(model)
    width, per_layer = parts.text_config.hidden_size, 2 * traits_of(parts)["key_width"]
    values = 2 * per_layer * len(parts.layers) + 24 * width
    tokens = free_bytes // 2 // (values * parts.embeddings.weight.element_size())
    # A CPU gains nothing from more rows, and their cache no longer fits its own.
    return BatchSize(64 if model.device.type == "cpu" else 256, min(tokens, 2**17))

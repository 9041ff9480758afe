"""Decoding: batches of sequences through the model, until each is complete or at its limit."""

import copy
import operator
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any, Self

import torch
import transformers
from transformers import Cache, LogitsProcessorList, PreTrainedModel
from transformers.integrations import sdpa_attention

from ftmagic.serving.samplers import Generation, Greedy, are_finite
from ftmagic.serving.vision import ImageInputs

Caches = dict[str, Cache]
"""A model's cache under the name that it has there, which differs between versions."""

_SHORTEST_PREFIX = 8
_IMAGES_AT_ONCE, _READ_AHEAD = 4, 16
_LEAST_FILLED, _FEWEST_ROWS = 0.8, 16
_OUT_OF_MEMORY = re.compile(r"out of memory|MemoryError|can't allocate memory|STATUS_ALLOC_FAILED")


def choose_cuda_attention(capability: int, precision: str) -> None:
    """Choose the attention kernels for the rest of a process, which must be ftmagic's own."""
    # cuDNN keeps a graph for each shape, and rows here have every length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Only FlashAttention takes grouped heads. Without it, torch would keep every score.
    if capability < 8 or precision == "fp32":
        sdpa_attention.use_gqa_in_sdpa = lambda *arguments: False


@contextmanager
def attention_chosen_for(model: transformers.PreTrainedModel) -> Iterator[None]:
    """The same choice for a while, in a process that may be the user's."""
    had_cudnn, grouping = torch.backends.cuda.cudnn_sdp_enabled(), sdpa_attention.use_gqa_in_sdpa
    if model.device.type == "cuda":
        precision = "fp32" if model.dtype == torch.float32 else "half"
        choose_cuda_attention(torch.cuda.get_device_capability(model.device)[0], precision)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
        sdpa_attention.use_gqa_in_sdpa = grouping


@dataclass
class BatchLimits:
    widest: int
    """Up to this many places, padding between a row's tokens changes nothing for the model."""
    rows: int
    """The rows of a batch. This shrinks when the memory runs out, and stays so."""
    tokens: int = 32_768

    @classmethod
    def within(cls, free_bytes: int, model: PreTrainedModel, values: int, widest: int) -> Self:
        """`values` are those that decoding holds for each token."""
        tokens = free_bytes // 2 // (values * model.get_input_embeddings().weight.element_size())
        # A CPU gains nothing from more rows, and their cache no longer fits its own.
        return cls(widest, 64 if model.device.type == "cpu" else 256, min(tokens, 2**17))


@dataclass
class Decoder:
    model: PreTrainedModel
    pad_id: int
    context: int | None
    limits: BatchLimits
    sampler: Greedy
    after_step: Callable[[], None] = lambda: None
    images: ImageInputs | None = None
    reuses_features: bool = False
    _wanted: torch.Tensor | None = None
    """Of the last positions, those whose logits are needed, unless that is each row's last."""

    @torch.no_grad()
    def finish(
        self, generations: Sequence[Generation], progress: Callable[[int, int], None]
    ) -> None:
        for generation in generations:
            self.sampler.begin(generation)
        left = sorted(
            (each for each in generations if each.is_open), key=lambda each: -len(each.ids)
        )
        head = self.model.get_output_embeddings()
        with (
            attention_chosen_for(self.model),
            head.register_forward_pre_hook(lambda _, inputs: self._for_the_head(inputs[0])),
        ):
            self._in_batches(left, len(generations), progress)

    def _for_the_head(self, states: torch.Tensor) -> torch.Tensor:
        """They are a slice of the last positions, which torch would multiply row by row."""
        return states.contiguous() if self._wanted is None else states[self._wanted][:, None]

    def _in_batches(
        self, left: list[Generation], total: int, progress: Callable[[int, int], None]
    ) -> None:
        prefix = self._shared_by(left)
        caches = self._pass(prefix) if prefix else {}
        while left:
            progress(total - len(left), total)
            fitting = self.limits.tokens // (len(left[0].prompt) + left[0].max_new_tokens)
            if left[0].images and not (self.reuses_features and self.limits.widest):
                fitting = min(fitting, _IMAGES_AT_ONCE)
            batch = self._of_like_length(left[: min(self.limits.rows, fitting) or 1], len(prefix))
            try:
                self._on_one_cache(batch, len(prefix), caches)
                self._by_generate([each for each in batch if each.is_open])
            except Exception as error:
                if len(batch) == 1 or not _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}"):
                    raise
                self.limits.rows = len(batch) // 2
            left = [each for each in batch if each.is_open] + left[len(batch) :]

    def _of_like_length(self, batch: list[Generation], shared: int) -> list[Generation]:
        """A CPU takes as long for padding as for tokens, so much shorter rows wait."""
        if self.model.device.type != "cpu":
            return batch
        least = shared + _LEAST_FILLED * (len(batch[0].ids) - shared)
        return batch[: max(sum(len(each.ids) >= least for each in batch), _FEWEST_ROWS)]

    def _shared_by(self, generations: list[Generation]) -> list[int]:
        """The prefix that all rows share.

        Each row keeps a token of its own, whose logits it needs.
        """
        if len(generations) < 2:
            return []
        shared: Any = os.path.commonprefix([each.ids[:-1] for each in generations])  # noqa: RUF071
        for image in (each for generation in generations for each in generation.images[:1]):
            assert self.images
            own = set(self.images.vision.expansion(image).ids)
            shared = list(takewhile(lambda token: token not in own, shared))  # noqa: B023
        return list(shared) if _SHORTEST_PREFIX <= len(shared) < self.limits.widest else []

    def _pass(self, prefix: list[int]) -> Caches:
        return self._forward(self._tensor([prefix]), self._tensor([[1] * len(prefix)]), {})[1]

    def _on_one_cache(
        self, generations: list[Generation], shared: int, of_the_prefix: Caches
    ) -> None:
        """Each pass reads all that a row has gained, and a finished row leaves the batch."""
        # Generations that begin alike are one row in the first pass.
        firsts: dict[tuple[tuple[Any, ...], ...], int] = {}
        starts = ((tuple(each.ids[shared:]), tuple(each.images)) for each in generations)
        rows = [firsts.setdefault(each, len(firsts)) for each in starts]
        caches, gained = copy.deepcopy(of_the_prefix), [list(ids) for ids, _ in firsts]
        images = [each for _, own in firsts for each in own]
        mask = self._tensor([[1] * shared] * len(gained))
        for cache in caches.values():
            cache.batch_repeat_interleave(len(gained))
        drafts: list[list[int]] = [[] for _ in gained]
        while True:
            ids, own = self._padded([*map(operator.add, gained, drafts)])
            if (mask := torch.cat([mask, own], 1)).shape[1] > self.limits.widest:
                return
            with self._shown(ids, images, self.reuses_features) as shown:
                logits, caches = self._forward(ids, mask, caches | shown, [*map(len, drafts)])
            images, places = [], [*accumulate((1 + len(each) for each in drafts), initial=0)]
            read = self._verify(generations, logits, [(places[n], drafts[n]) for n in rows])
            if any(drafts):  # what was not chosen stays in the cache, and is hidden
                wrong = [len(drafts[n]) - each for n, (_, each) in zip(rows, read, strict=True)]
                ages = torch.arange(mask.shape[1], 0, -1, device=mask.device)
                mask = mask * (ages > self._tensor(wrong)[:, None])
            left = [n for n, each in enumerate(generations) if each.is_open]
            if not left:
                return
            gained = [generations[n].tokens[sum(read[n]) :] for n in left]
            generations, rows = [generations[n] for n in left], [rows[n] for n in left]
            if rows != [*range(len(mask))]:
                for cache in caches.values():
                    cache.batch_select_indices(self._tensor(rows))
                mask, rows = mask[rows], [*range(len(rows))]
            drafts = self._drafts(generations, gained)

    def _drafts(self, generations: list[Generation], gained: list[list[int]]) -> list[list[int]]:
        """On a CPU they only take the place of padding. A GPU reads more in the same time."""
        width = max(map(len, gained)) + _READ_AHEAD * (self.model.device.type != "cpu")
        rooms = (
            min(width - len(own), each.max_new_tokens - len(each.tokens) - 1)
            for each, own in zip(generations, gained, strict=True)
        )
        pairs = zip(generations, rooms, strict=True)
        return [self.sampler.draft(each, room) if room > 0 else [] for each, room in pairs]

    def _verify(
        self,
        generations: list[Generation],
        logits: torch.Tensor,
        drafts: list[tuple[int, list[int]]],
    ) -> list[tuple[int, int]]:
        """Extend each generation for as long as it follows its draft, whose logits start there.

        Returns for each the tokens that it had, and how many of the draft's it has taken.
        """
        had, due = [len(each.tokens) for each in generations], [*range(len(generations))]

        def new(n: int) -> list[int]:
            return generations[n].tokens[had[n] :]

        while due:
            places = [drafts[n][0] + len(new(n)) for n in due]
            is_all = places == [*range(len(logits))]
            self._extend([generations[n] for n in due], logits if is_all else logits[places])
            due = [
                n for n in due if generations[n].is_open and new(n) == drafts[n][1][: len(new(n))]
            ]
        return [
            (had[n], sum(takewhile(bool, map(operator.eq, new(n), draft))))
            for n, (_, draft) in enumerate(drafts)
        ]

    def _shown(
        self, ids: torch.Tensor, images: list[Any], once: bool
    ) -> AbstractContextManager[dict[str, Any]]:
        return self.images.shown(self.model, ids, images, once) if self.images else nullcontext({})

    def _forward(
        self, ids: torch.Tensor, mask: torch.Tensor, caches: Caches, drafted: Sequence[int] = ()
    ) -> tuple[torch.Tensor, Caches]:
        """The logits after each row's own tokens, and then after each of those `drafted`."""
        if most := max(drafted, default=0):
            self._wanted = (
                self._tensor([[n <= it for n in range(most, -1, -1)] for it in drafted]) > 0
            )
        try:
            output = self.model(
                input_ids=ids,
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
                use_cache=True,
                logits_to_keep=1 + most,
                **caches,
            )
        finally:
            self._wanted = None
        return output.logits[:, -1], {k: v for k, v in output.items() if isinstance(v, Cache)}

    def _by_generate(self, generations: list[Generation]) -> None:
        """transformers' own loop, which knows every kind of cache, and takes a token at a time."""
        if not generations:
            return
        ids, mask = self._padded([each.ids for each in generations])
        width, had = ids.shape[1], [len(each.tokens) for each in generations]
        most = max(
            each.max_new_tokens - count for each, count in zip(generations, had, strict=True)
        )
        if self.context and width + most > self.context and len(generations) > 1:
            for (
                generation
            ) in generations:  # or a long prompt would go on past the model's last position
                self._by_generate([generation])
            return
        stop = self.model.generation_config.eos_token_id[0]

        def dictate(so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            places = [count + so_far.shape[1] - width for count in had]
            rows = list(zip(generations, places, strict=True))
            due = [
                n for n, (each, at) in enumerate(rows) if each.is_open and len(each.tokens) == at
            ]
            if due:
                self._extend([generations[n] for n in due], logits[due])
            tokens = [[each.tokens[at] if each.is_open else stop] for each, at in rows]
            return torch.zeros_like(logits).scatter(1, self._tensor(tokens), 1)

        steering = LogitsProcessorList([dictate])
        options = {"attention_mask": mask, "max_new_tokens": most, "logits_processor": steering}
        with self._shown(ids, [p for each in generations for p in each.images], False) as images:
            self.model.generate(input_ids=ids, **options, **images)

    def _extend(self, generations: list[Generation], logits: torch.Tensor) -> None:
        for generation, is_finite in zip(generations, are_finite(logits).tolist(), strict=True):
            generation.is_broken = not is_finite
        if sound := [row for row, each in enumerate(generations) if not each.is_broken]:
            kept = logits if len(sound) == len(generations) else logits[sound]
            self.sampler.extend([generations[row] for row in sound], kept)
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

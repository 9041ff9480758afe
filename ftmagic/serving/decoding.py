"""Decoding: batches of sequences through the model, until each is complete or at its limit."""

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
from transformers import LogitsProcessorList, PreTrainedModel
from transformers.integrations import sdpa_attention

from ftmagic.serving.packed_cache import PackedCache, takes_packed_cache
from ftmagic.serving.samplers import Generation, Greedy, are_finite
from ftmagic.serving.vision import ImageInputs

_SHORTEST_PREFIX = 8
_IMAGES_AT_ONCE, _READ_AHEAD = 4, 16
_FEWEST_ROWS = 16
# On a CPU, a pass of fewer tokens than the first waits for the weights, and one of more than the
# second for its own outputs.
_FREE_TOKENS, _CPU_TOKENS = 128, 1024
# Some models scale attention by a token's place in its pass, from this one on.
_GPU_TOKENS = 8000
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
    longest_packed: int
    """Up to this many tokens a row, every layer attends to all of them and to nothing else."""
    rows: int
    """The rows of a batch. This shrinks when the memory runs out, and stays so."""
    tokens: int = 32_768

    @classmethod
    def within(
        cls, free_bytes: int, model: PreTrainedModel, values: int, longest_packed: int
    ) -> Self:
        """`values` are those that decoding holds for each token."""
        tokens = free_bytes // 2 // (values * model.get_input_embeddings().weight.element_size())
        # A CPU gains nothing from more rows, and their cache no longer fits its own.
        return cls(longest_packed, 128 if model.device.type == "cpu" else 256, min(tokens, 2**17))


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

    @torch.no_grad()
    def finish(
        self, generations: Sequence[Generation], progress: Callable[[int, int], None]
    ) -> None:
        for generation in generations:
            self.sampler.begin(generation)
        left = sorted(
            (each for each in generations if each.is_open), key=lambda each: -len(each.ids)
        )
        with attention_chosen_for(self.model):
            self._in_batches(left, len(generations), progress)

    @property
    def _is_on_cpu(self) -> bool:
        return bool(self.model.device.type == "cpu")

    def _in_batches(
        self, left: list[Generation], total: int, progress: Callable[[int, int], None]
    ) -> None:
        device = device_for_inputs(self.model)
        packs = bool(left and self.limits.longest_packed) and takes_packed_cache(self.model, device)
        prefix, of_the_prefix = self._shared_by(left) if packs else [], PackedCache([0])
        if prefix:
            self._forward(of_the_prefix, [prefix], [1], [()])
        while left:
            progress(total - len(left), total)
            fitting = self.limits.tokens // (len(left[0].prompt) + left[0].max_new_tokens)
            if left[0].images and not (self.reuses_features and packs):
                fitting = min(fitting, _IMAGES_AT_ONCE)
            batch = self._of_like_length(left[: min(self.limits.rows, fitting) or 1], packs)
            try:
                if packs:
                    self._on_one_cache(batch, of_the_prefix)
                self._by_generate([each for each in batch if each.is_open])
            except Exception as error:
                if len(batch) == 1 or not _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}"):
                    raise
                self.limits.rows = len(batch) // 2
            left = [each for each in batch if each.is_open] + left[len(batch) :]

    def _of_like_length(self, batch: list[Generation], packs: bool) -> list[Generation]:
        """A CPU takes as long for padding as for tokens, so much shorter rows wait.

        Packed rows are padded only in attention.
        """
        if not self._is_on_cpu:
            return batch
        least = (0.4 if packs else 0.8) * len(batch[0].ids)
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
        return list(shared) if _SHORTEST_PREFIX <= len(shared) < self.limits.longest_packed else []

    def _on_one_cache(self, generations: list[Generation], of_the_prefix: PackedCache) -> None:
        """Each pass reads all that a row has gained, and a finished row leaves the batch."""
        # Generations that begin alike are one row in the first pass.
        firsts: dict[tuple[tuple[Any, ...], ...], int] = {}
        shared = of_the_prefix.lengths[0]
        starts = ((tuple(each.ids[shared:]), tuple(each.images)) for each in generations)
        rows = [firsts.setdefault(each, len(firsts)) for each in starts]
        gained, images = [list(ids) for ids, _ in firsts], [own for _, own in firsts]
        cache, drafts = of_the_prefix.copy_of([0] * len(gained)), [list[int]() for _ in gained]
        while True:
            tokens, wanted = [*map(operator.add, gained, drafts)], [1 + len(it) for it in drafts]
            if max(map(operator.add, cache.lengths, map(len, tokens))) > self.limits.longest_packed:
                return
            logits, places = self._forward(cache, tokens, wanted, images), [0, *accumulate(wanted)]
            read = self._verify(generations, logits, [(places[n], drafts[n]) for n in rows])
            left = [n for n, each in enumerate(generations) if each.is_open]
            if not left:
                return
            cache.keep([rows[n] for n in left])
            for row, n in enumerate(left):
                cache.lengths[row] -= len(drafts[rows[n]]) - read[n][1]
            gained = [generations[n].tokens[sum(read[n]) :] for n in left]
            generations, rows = [generations[n] for n in left], [*range(len(left))]
            drafts, images = self._drafts(generations, gained), [()] * len(left)

    def _drafts(self, generations: list[Generation], gained: list[list[int]]) -> list[list[int]]:
        """As many tokens as the device reads in about the same time."""
        free = (_FREE_TOKENS - sum(map(len, gained))) // len(gained)
        most = min(free, _READ_AHEAD) if self._is_on_cpu else _READ_AHEAD
        rooms = (min(most, each.max_new_tokens - len(each.tokens) - 1) for each in generations)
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
        self,
        cache: PackedCache,
        tokens: list[list[int]],
        wanted: list[int],
        images: Sequence[Sequence[Any]],
    ) -> torch.Tensor:
        """The logits of as many of each row's last tokens as are `wanted`."""
        passes, most = [dict[int, int]()], _CPU_TOKENS if self._is_on_cpu else _GPU_TOKENS
        for row, own in enumerate(tokens):
            if passes[-1] and sum(passes[-1].values()) + len(own) > most:
                passes.append({})
            passes[-1][row] = len(own)
        logits = []
        for counts in passes:
            ids = self._tensor([[token for row in counts for token in tokens[row]]])
            own_images = [each for row in counts for each in images[row]]
            with self._shown(ids, own_images, self.reuses_features) as shown:
                lasts = [wanted[row] for row in counts]
                logits.append(cache.read(self.model, ids, counts, lasts, **shown))
        return logits[0] if len(logits) == 1 else torch.cat(logits)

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

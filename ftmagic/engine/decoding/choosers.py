"""How an answer's next tokens are chosen from the logits."""

import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ftmagic.records.errors import FtmagicError


@dataclass(eq=False)
class Draft:
    """An answer that is being written."""

    prompt: Sequence[int]
    room: int
    """The most tokens that it may have."""
    tokens: list[int] = field(default_factory=list)
    is_whole: bool = False
    was_closed: bool = False
    """Whether it ran too long, and its chooser brought it to an end."""
    is_broken: bool = False
    """Whether the model gave it logits that are not finite, from which nothing can be chosen."""
    confidence: float = 1.0
    state: Any = None
    """Its chooser's."""
    pictures: Sequence[Any] = ()

    @property
    def ids(self) -> list[int]:
        return [*self.prompt, *self.tokens]

    @property
    def is_open(self) -> bool:
        return not (self.is_whole or self.is_broken) and len(self.tokens) < self.room


NOT_FINITE = "The model's logits hold NaN or infinity."


class LogitsNotFinite(FtmagicError):
    def __init__(self, dtype: torch.dtype) -> None:
        fix = "Training may have diverged: train again with a lower `learning_rate`."
        if dtype == torch.float16:
            fix = "The model has probably overflowed fp16: train with `precision: fp32`."
        super().__init__(NOT_FINITE, fix, id="logits-not-finite")


def are_finite(logits: torch.Tensor) -> torch.Tensor:
    """For each row. A model may rule some tokens out with minus infinity, but not all."""
    return logits.amax(-1).isfinite()


def refuse_broken(drafts: Iterable[Draft], model: Any) -> None:
    if any(each.is_broken for each in drafts):
        raise LogitsNotFinite(model.dtype)


class Greedy:
    def __init__(self, stop_ids: Collection[int]) -> None:
        self.stop_ids = stop_ids

    def begin(self, draft: Draft) -> None:
        """It may add tokens that need no choice."""

    def extend(self, drafts: Sequence[Draft], logits: torch.Tensor) -> None:
        """Each by the token that is chosen, and by any that must follow it."""
        for draft, token in zip(drafts, self.choose(drafts, logits).tolist(), strict=True):
            draft.tokens.append(token)
            draft.is_whole = token in self.stop_ids

    def choose(self, drafts: Sequence[Draft], logits: torch.Tensor) -> torch.Tensor:
        return logits.argmax(-1)


class Sampling(Greedy):
    """Each answer draws from a generator of its own, so that batching changes none."""

    def __init__(
        self, stop_ids: Collection[int], temperature: float, top_p: float, seed: int | None
    ) -> None:
        super().__init__(stop_ids)
        self._temperature, self._top_p, self._seeds = temperature, top_p, random.Random(seed)

    def begin(self, draft: Draft) -> None:
        draft.state = random.Random(self._seeds.random())

    def choose(self, drafts: Sequence[Draft], logits: torch.Tensor) -> torch.Tensor:
        scaled = (logits.float() - logits.amax(-1, keepdim=True)) / self._temperature
        shares, tokens = scaled.softmax(-1), None
        if self._top_p < 1:
            shares, tokens = shares.sort(descending=True)
            shares *= shares.cumsum(-1) - shares < self._top_p
        reached = shares.cumsum(-1)
        draws = reached.new_tensor([[1 - draft.state.random()] for draft in drafts])
        places = torch.searchsorted(reached, draws * reached[:, -1:])
        return (places if tokens is None else tokens.gather(-1, places))[:, 0]

"""How a sequence's next tokens are chosen from the logits: freely, among labels or by a grammar."""

import random
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import llguidance
import llguidance.hf
import torch
from transformers import PreTrainedTokenizerBase

from ftmagic.messages import FtmagicError
from ftmagic.serving.choices import Choices

NOT_FINITE = "The model's logits hold NaN or infinity."

# Within a string all of these are text, and only the first ends it.
_CLOSING = ('"', "}", "]", ",", ":", "0")
_OPEN_VALUE, _LONGEST_TAIL = re.compile(r'[:\[,]\s*"([^"]+)\Z'), 40


@dataclass(eq=False)
class Generation:
    """A sequence that is being generated."""

    prompt: Sequence[int]
    max_new_tokens: int
    tokens: list[int] = field(default_factory=list)
    is_complete: bool = False
    was_closed: bool = False
    """Whether it ran too long, and its sampler brought it to an end."""
    is_broken: bool = False
    """Whether the model gave it logits that are not finite, from which nothing can be chosen."""
    confidence: float = 1.0
    state: Any = None
    """What the sampler keeps for this sequence."""
    branches: list[tuple[list[int], float]] = field(default_factory=list)
    """Among labels: each start of a label that was passed by, with its probability."""
    images: Sequence[Any] = ()
    grammar: str | None = None
    """Its own, in place of its sampler's."""
    source: str = ""
    """The text that it copies from."""
    chances: list[float] = field(default_factory=list)
    """Under a grammar, the probability of each token. One that was forced has 1."""

    @property
    def ids(self) -> list[int]:
        return [*self.prompt, *self.tokens]

    @property
    def is_open(self) -> bool:
        return not (self.is_complete or self.is_broken) and len(self.tokens) < self.max_new_tokens


class LogitsNotFinite(FtmagicError):
    def __init__(self, dtype: torch.dtype) -> None:
        fix = "Training may have diverged: train again with a lower `learning_rate`."
        if dtype == torch.float16:
            fix = "The model has probably overflowed fp16: train with `precision: fp32`."
        super().__init__(NOT_FINITE, fix, id="logits-not-finite")


def are_finite(logits: torch.Tensor) -> torch.Tensor:
    """For each row, whether its logits can be chosen from.

    A model may rule some tokens out with minus infinity, but not all.
    """
    return logits.amax(-1).isfinite()


def refuse_broken(generations: Iterable[Generation], model: Any) -> None:
    if any(each.is_broken for each in generations):
        raise LogitsNotFinite(model.dtype)


class Greedy:
    def __init__(self, stop_ids: Collection[int]) -> None:
        self.stop_ids = stop_ids

    def begin(self, generation: Generation) -> None:
        """Start a generation, with any tokens that need no choice."""

    def draft(self, generation: Generation, most: int) -> list[int]:
        """Tokens that may come next. They are read ahead, and count only if they are chosen."""
        return []

    def extend(self, generations: Sequence[Generation], logits: torch.Tensor) -> None:
        """Extend each generation by the token that is chosen, and by any that must follow it."""
        for generation, token in zip(
            generations, self.choose(generations, logits).tolist(), strict=True
        ):
            generation.tokens.append(token)
            generation.is_complete = token in self.stop_ids

    def choose(self, generations: Sequence[Generation], logits: torch.Tensor) -> torch.Tensor:
        return logits.argmax(-1)


class Sampling(Greedy):
    """Each answer draws from a generator of its own, so that batching changes none."""

    def __init__(
        self,
        stop_ids: Collection[int],
        temperature: float,
        top_p: float,
        seed: int | None,
        top_k: int = 0,
    ) -> None:
        super().__init__(stop_ids)
        self._top_k = top_k
        self._temperature, self._top_p, self._seeds = temperature, top_p, random.Random(seed)

    def begin(self, generation: Generation) -> None:
        generation.state = random.Random(self._seeds.random())

    def choose(self, generations: Sequence[Generation], logits: torch.Tensor) -> torch.Tensor:
        scaled = (logits.float() - logits.amax(-1, keepdim=True)) / self._temperature
        if 0 < self._top_k < scaled.shape[-1]:
            scaled = scaled.masked_fill(
                scaled < scaled.topk(self._top_k).values[:, -1:], -torch.inf
            )
        shares, tokens = scaled.softmax(-1), None
        if self._top_p < 1:
            shares, tokens = shares.sort(descending=True)
            shares *= shares.cumsum(-1) - shares < self._top_p
        reached = shares.cumsum(-1)
        draws = reached.new_tensor([[1 - generation.state.random()] for generation in generations])
        places = torch.searchsorted(reached, draws * reached[:, -1:])
        return (places if tokens is None else tokens.gather(-1, places))[:, 0]


class AmongLabels(Greedy):
    """The model is asked only where labels part, and the likeliest branch is followed.

    A label's probability is the product of its shares at those places.
    """

    def __init__(self, choices: Choices) -> None:
        self._choices = choices

    def begin(self, generation: Generation) -> None:
        """A generation may start with the tokens of a branch."""
        self._follow(generation, self._choices.after(generation.tokens))

    def extend(self, generations: Sequence[Generation], logits: torch.Tensor) -> None:
        allowed = sorted({token for each in generations for token in each.state.children})
        places = {token: place for place, token in enumerate(allowed)}
        for generation, row in zip(generations, logits[:, allowed].float().cpu(), strict=True):
            tokens = list(generation.state.children)
            shares = row[[places[token] for token in tokens]].softmax(0)
            self.take(generation, dict(zip(tokens, shares.tolist(), strict=True)))

    def take(self, generation: Generation, shares: dict[int, float]) -> None:
        best, so_far = max(shares, key=shares.__getitem__), generation.confidence
        generation.branches += [
            ([*generation.tokens, token], so_far * share)
            for token, share in shares.items()
            if token != best
        ]
        generation.tokens.append(best)
        generation.confidence *= shares[best]
        self._follow(generation, generation.state.children[best])

    def _follow(self, generation: Generation, node: Choices) -> None:
        while len(node.children) == 1:
            ((token, node),) = node.children.items()
            generation.tokens.append(token)
        generation.state, generation.is_complete = node, not node.children


@lru_cache(maxsize=1)
def _vocabulary_of(
    tokenizer: PreTrainedTokenizerBase, size: int, stop_ids: tuple[int, ...]
) -> llguidance.LLTokenizer:
    """It takes half a second to make. `size` tells a tokenizer from itself with more tokens."""
    return llguidance.hf.from_tokenizer(tokenizer, eos_token=list(stop_ids))


class ByGrammar(Greedy):
    """Past `most` tokens, it closes whatever is open."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int], grammar: str, most: int
    ) -> None:
        super().__init__(stop_ids)
        try:
            vocabulary = _vocabulary_of(tokenizer, len(tokenizer), tuple(stop_ids))
        except ValueError as error:
            message = f"JSON cannot be enforced with this model's tokenizer: {error}"
            raise FtmagicError(message, "Pass `constrain=False`.") from None
        self.grammar, self.most, self._vocabulary = grammar, most, vocabulary
        self._start = self._matcher(grammar)
        self._size = vocabulary.vocab_size  # a model may have rows past its tokenizer's
        self._closing = [vocabulary.tokenize_str(sign)[0] for sign in _CLOSING]
        self._nulls = [vocabulary.tokenize_str(each)[:1] for each in (" null", "null")]

    def begin(self, generation: Generation) -> None:
        own = generation.grammar
        generation.state = self._matcher(own) if own else self._start.deep_copy()

    def _matcher(self, grammar: str) -> llguidance.LLMatcher:
        # A row's grammar holds its text, and the usual limit refuses a long one.
        limits = llguidance.LLParserLimits(initial_lexer_fuel=1_000_000 + 50 * len(grammar))
        return llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)

    def draft(self, generation: Generation, most: int) -> list[int]:
        """Within a copied value, how its text goes on. Before a value, that it is null."""
        if not generation.source:
            return []
        tail = b"".join(self.spelt(generation.tokens[-_LONGEST_TAIL:])).decode(errors="ignore")
        if begun := _OPEN_VALUE.search(tail):
            rest = generation.source.partition(begun[1])[2][: 8 * most]
            return list(self._vocabulary.tokenize_str(rest)[:most])
        matcher, tokens = generation.state.deep_copy(), list[int]()
        while len(tokens) < most and (
            null := next(filter(matcher.try_consume_tokens, self._nulls), None)
        ):
            matcher.consume_tokens(forced := matcher.compute_ff_tokens())
            tokens += [*null, *forced]
        return tokens[:most]

    def spelt(self, tokens: Sequence[int]) -> list[bytes]:
        return [self._vocabulary.decode_bytes([each]) for each in tokens]

    def allows(self, tokens: list[int]) -> bool:
        matcher = self._start.deep_copy()
        return bool(matcher.consume_tokens(tokens) and matcher.is_accepting())

    def extend(self, generations: Sequence[Generation], logits: torch.Tensor) -> None:
        chosen = self.choose(generations, logits := logits.float())
        chances = logits.softmax(-1).gather(1, chosen[:, None].to(logits.device))[:, 0]
        for generation, token, chance in zip(
            generations, chosen.tolist(), chances.tolist(), strict=True
        ):
            matcher: Any = generation.state
            matcher.consume_token(token)
            matcher.consume_tokens(forced := matcher.compute_ff_tokens())
            generation.tokens += [token, *forced]
            generation.chances += [chance, *[1.0] * len(forced)]
            generation.is_complete = matcher.is_stopped() and not matcher.is_error()
            generation.max_new_tokens = 0 if matcher.is_error() else generation.max_new_tokens

    def choose(self, generations: Sequence[Generation], logits: torch.Tensor) -> torch.Tensor:
        # A mask costs more than a question, and a tuned model mostly keeps to its form unaided.
        chosen = logits[:, : self._size].max(-1).indices.cpu()
        for row, generation in enumerate(generations):
            is_late = len(generation.tokens) >= self.most
            generation.was_closed |= is_late
            wishes = [*(self._closing if is_late else ()), int(chosen[row])]
            token = next(
                (each for each in wishes if generation.state.validate_tokens([each])), None
            )
            chosen[row] = self._best_allowed(generation, logits[row]) if token is None else token
        return chosen

    def _best_allowed(self, generation: Generation, logits: torch.Tensor) -> int:
        mask = bytearray(generation.state.compute_logit_bias())
        allowed = torch.frombuffer(mask, dtype=torch.uint8)[: len(logits)].to(logits.device)
        return int(logits[: len(allowed)].masked_fill(allowed == 0, -torch.inf).argmax())

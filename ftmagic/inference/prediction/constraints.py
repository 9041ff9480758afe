"""Choosers that can only write a trained label, or JSON that fits a schema."""

from collections.abc import Sequence
from typing import Any

import llguidance
import llguidance.hf
import torch
from transformers import PreTrainedTokenizerBase

from ftmagic.engine.decoding.choosers import Draft, Greedy
from ftmagic.records.errors import FtmagicError

Tree = dict[int, "Tree"]

# Within a string all of these are text, and only the first ends it.
_CLOSING = ('"', "}", "]", ",", ":", "0")


class AmongLabels(Greedy):
    """The model is asked only where labels part. `confidence` multiplies its shares there."""

    def __init__(self, labels: Sequence[Sequence[int]]) -> None:
        self._tree: Tree = {}
        for label in labels:
            node = self._tree
            for token in label:
                node = node.setdefault(token, {})
        self._tokens = sorted({token for label in labels for token in label})
        self._places = {token: place for place, token in enumerate(self._tokens)}

    def begin(self, draft: Draft) -> None:
        self._follow(draft, self._tree)

    def extend(self, drafts: Sequence[Draft], logits: torch.Tensor) -> None:
        for draft, row in zip(drafts, logits[:, self._tokens].float().cpu(), strict=True):
            tokens = list(draft.state)
            shares = row[[self._places[token] for token in tokens]].softmax(0)
            self.take(draft, tokens[int(shares.argmax())], float(shares.max()))

    def take(self, draft: Draft, token: int, share: float) -> None:
        draft.tokens.append(token)
        draft.confidence *= share
        self._follow(draft, draft.state[token])

    def _follow(self, draft: Draft, node: Tree) -> None:
        while len(node) == 1:
            ((token, node),) = node.items()
            draft.tokens.append(token)
        draft.state, draft.is_whole = node, not node


class ByGrammar(Greedy):
    """Past `most` tokens, it closes whatever is open."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int], grammar: str, most: int
    ) -> None:
        super().__init__(stop_ids)
        try:
            vocabulary = llguidance.hf.from_tokenizer(tokenizer, eos_token=stop_ids)
        except ValueError as error:
            message = f"JSON cannot be enforced with this model's tokenizer: {error}"
            raise FtmagicError(message, "Pass `constrain=False`.") from None
        self.grammar, self.most = grammar, most
        self._start = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        self._size = vocabulary.vocab_size  # a model may have rows past its tokenizer's
        self._closing = [vocabulary.tokenize_str(sign)[0] for sign in _CLOSING]

    def begin(self, draft: Draft) -> None:
        draft.state = self._start.deep_copy()

    def extend(self, drafts: Sequence[Draft], logits: torch.Tensor) -> None:
        for draft, token in zip(drafts, self.choose(drafts, logits).tolist(), strict=True):
            matcher: Any = draft.state
            matcher.consume_token(token)
            matcher.consume_tokens(forced := matcher.compute_ff_tokens())
            draft.tokens += [token, *forced]
            draft.is_whole = matcher.is_stopped() and not matcher.is_error()
            draft.room = 0 if matcher.is_error() else draft.room

    def choose(self, drafts: Sequence[Draft], logits: torch.Tensor) -> torch.Tensor:
        # A mask costs more than a question, and a tuned model mostly keeps to its form unaided.
        chosen = logits[:, : self._size].argmax(-1).cpu()
        for row, draft in enumerate(drafts):
            is_late = len(draft.tokens) >= self.most
            draft.was_closed |= is_late
            wishes = [*(self._closing if is_late else ()), int(chosen[row])]
            token = next((each for each in wishes if draft.state.validate_tokens([each])), None)
            chosen[row] = self._best_allowed(draft, logits[row]) if token is None else token
        return chosen

    def _best_allowed(self, draft: Draft, logits: torch.Tensor) -> int:
        mask = bytearray(draft.state.compute_logit_bias())
        allowed = torch.frombuffer(mask, dtype=torch.uint8)[: len(logits)].to(logits.device)
        return int(logits[: len(allowed)].masked_fill(allowed == 0, -torch.inf).argmax())

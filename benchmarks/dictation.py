"""GRPO's contestants sample for real and are then told each token, so that all do the same work."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any
from unittest import mock

import torch
from transformers import GenerationMixin
from workloads import COMPLETION_TOKENS, Conversation

from ftmagic.serving.samplers import Sampling


@contextmanager
def dictating(rows: list[Conversation], tokenizer: Any) -> Iterator[None]:
    groups = {}
    for question, *answers in rows:
        text = tokenizer.apply_chat_template([question], tokenize=False, add_generation_prompt=True)
        prompt, *completions = tokenizer(
            [text, *(each["content"] for each in answers)], add_special_tokens=False
        )["input_ids"]
        ended = [each + [tokenizer.eos_token_id] * COMPLETION_TOKENS for each in completions]
        groups[tuple(prompt)] = cycle(ended)

    def begin(self: Any, draft: Any, usual: Any = Sampling.begin) -> None:
        usual(self, draft)
        draft.told = next(groups[tuple(draft.prompt)])

    def choose(self: Any, drafts: Any, logits: Any, usual: Any = Sampling.choose) -> torch.Tensor:
        return usual(self, drafts, logits).new_tensor([d.told[len(d.tokens)] for d in drafts])

    def generate(self: Any, usual: Any = GenerationMixin.generate, **inputs: Any) -> Any:
        ids, masks = inputs["input_ids"], inputs["attention_mask"].bool()
        told = [
            next(groups[tuple(row[mask].tolist())]) for row, mask in zip(ids, masks, strict=True)
        ]

        def tell(so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            tokens = so_far.new_tensor([[each[so_far.shape[1] - ids.shape[1]]] for each in told])
            return logits.scatter_(1, tokens, 1e4)

        return usual(self, **inputs, logits_processor=[tell])

    with (
        mock.patch.multiple(Sampling, begin=begin, choose=choose),
        mock.patch.object(GenerationMixin, "generate", generate),
    ):
        yield

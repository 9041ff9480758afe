"""A causal language model with its prompt format: text goes in, and text comes out."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ftmagic.messages import DataError, Record
from ftmagic.serving.cells import BadRow
from ftmagic.serving.chat import ChatFormat, Encoded, Template, TemplateRejects, opening_ids
from ftmagic.serving.decoding import BatchLimits, Decoder, device_for_inputs
from ftmagic.serving.images import with_images
from ftmagic.serving.predictor import Example
from ftmagic.serving.samplers import (
    Generation,
    Greedy,
    refuse_broken,
)
from ftmagic.serving.turns import Message, Tool, images_in, message, read_turns
from ftmagic.serving.vision import ImageInputs

Prompt = str | Sequence[Mapping[str, object]]


class PromptFormat(Record):
    """How a run's model was given its prompts in training."""

    template: Template
    is_chat: bool
    system: str | None = None
    tools: list[Any] | None = None
    context: int | None = None
    max_new_tokens: int


@dataclass
class LanguageModel:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    format: PromptFormat
    limits: BatchLimits
    images: ImageInputs | None = None
    reuses_features: bool = False
    """Whether training has shown that an image's features can be kept."""
    progress: Callable[[int, int], None] = lambda done, total: None
    backend: Callable[[list[Generation], Greedy], None] | None = None
    """Finishes the generations, where another program holds the weights."""

    @property
    def stop_ids(self) -> list[int]:
        return self.format.template.stop_ids

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int | None,
        tools: list[Tool] | None = None,
        sampler: Greedy | None = None,
        stream: Callable[[str], object] | None = None,
    ) -> list[str]:
        """Greedily, unless a `sampler` is given. `stream` gets the first answer as it comes."""
        encoded = [self.encode(each, tools, f"Prompt {n}") for n, each in enumerate(prompts)]
        asked = encoded if sampler else list(dict.fromkeys(encoded))
        generations = [self.start(each, max_new_tokens) for each in asked]
        after_step = self._streaming(generations[0], stream) if stream else lambda: None
        self.finish(generations, sampler or Greedy(self.stop_ids), after_step)
        refuse_broken(generations, self.model)
        texts = [self.decode(each.tokens) for each in generations]
        by_prompt = dict(zip(asked, texts, strict=True))
        return texts if sampler else [by_prompt[each] for each in encoded]

    def start(self, prompt: Encoded, most: int | None, opening: Sequence[int] = ()) -> Generation:
        ids, most = [*prompt.ids, *opening], most or self.format.max_new_tokens
        context = self.format.context
        return Generation(
            ids, min(most, context - len(ids)) if context else most, images=prompt.images
        )

    def finish(
        self,
        generations: list[Generation],
        sampler: Greedy,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        if self.backend:
            self.backend(generations, sampler)
            return
        about = self.model, self.tokenizer.pad_token_id, self.format.context, self.limits
        decoder = Decoder(*about, sampler, after_step, self.images, self.reuses_features)
        decoder.finish(generations, self.progress)

    @torch.no_grad()
    def next_logits(self, example: Example) -> torch.Tensor:
        prompt = self.encode(example.prompt, example.tools)
        ids = torch.tensor([prompt.ids], device=device_for_inputs(self.model))
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        images: Any = prompt.images
        shown = self.images and self.images.shown(self.model, ids, images, False)
        with shown or nullcontext({}) as pixels:
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **pixels}
            output = self.model.generate(**inputs, **options)
        logits: torch.Tensor = output.logits[0][0].float().cpu()
        return logits

    def encode(self, prompt: Prompt, tools: list[Tool] | None, name: str = "The prompt") -> Encoded:
        """With `tools` as None, the model is offered those that it was trained with."""
        turns: list[Message] = []
        if isinstance(prompt, str) and not self.format.is_chat:
            text, opening = prompt, opening_ids(self.tokenizer)
        else:
            vision = self.images.vision if self.images else None
            chat = ChatFormat(self.tokenizer, self.format.template, self.format.system, vision)
            try:
                is_text = isinstance(prompt, str)
                turns = [message("user", str(prompt))] if is_text else read_turns(prompt, "it")
                if images_in(turns) and not vision:
                    cause = "it holds an image, and this run was trained on none."
                    raise BadRow(cause, "Remove it.")
                offered = self.format.tools if tools is None else tools
                text, opening = chat.prompt(with_images(turns), offered or None), []
            except BadRow as fault:
                raise DataError(f"{name}: {fault.cause}", fault.fix) from None
            except TemplateRejects as error:
                cause = f"The chat template refuses {name.lower()}: {error}"
                raise DataError(cause, "Order its turns as the template asks.") from None
        if re.search("[\ud800-\udfff]", text):  # on which the tokenizer raises a `TypeError`
            raise DataError(f"{name} holds half of a character.", "Remove the lone `\\ud...`.")
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        ids = ids if ids[:1] == opening else opening + ids
        if (context := self.format.context) and len(ids) >= context:
            cause = f"{name} has {len(ids):,} tokens, and the model reads {context:,}."
            raise DataError(cause, "Shorten it.")
        return Encoded.of(ids or [self.tokenizer.eos_token_id], images_in(turns))

    def decode(self, ids: list[int]) -> str:
        own = list(takewhile(lambda token: token not in self.stop_ids, ids))
        return self.tidied(self.tokenizer.decode(own, clean_up_tokenization_spaces=False))

    def tidied(self, text: str) -> str:
        if not self.format.is_chat:
            return text
        # Templates put a space or a line break before an answer; a plain text's is its own.
        return text.strip().removeprefix(self.format.template.answer_opening).strip()

    def _streaming(
        self, generation: Generation, stream: Callable[[str], object]
    ) -> Callable[[], None]:
        told, opening = "", self.format.template.answer_opening

        def tell() -> None:
            nonlocal told
            text = self.decode(generation.tokens)
            # A character may span tokens, and the template's opening is no part of the answer.
            is_settled = not (text.endswith("\ufffd") or opening.startswith(text))
            if (is_settled or not generation.is_open) and text != told:
                stream(text.removeprefix(told))
                told = text

        return tell

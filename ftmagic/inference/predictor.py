"""Using a run's result, in the user's own process."""

import gc
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import cast

import torch
from peft import PeftConfig, PeftModel, PeftModelForCausalLM
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ftmagic.data.chat import ChatFormat, TemplateRejects, opening_ids, pin_date
from ftmagic.data.pictures import with_pictures
from ftmagic.data.table import BadRow
from ftmagic.data.turns import read_turns
from ftmagic.engine.decoding.choosers import Draft, Greedy, Sampling, refuse_broken
from ftmagic.engine.decoding.decoder import BatchSize, Decoder, batch_size_for, device_for_inputs
from ftmagic.engine.seeing import Seeing
from ftmagic.models import hub
from ftmagic.models.architecture import architecture_of
from ftmagic.models.device import find_device
from ftmagic.models.embeddings import start_embeddings
from ftmagic.models.experts import unpack_by_layer
from ftmagic.models.loading import load_base, load_trained_weights
from ftmagic.models.saving import greedy_config
from ftmagic.models.token_rows import avoid_table_copies
from ftmagic.models.vision import Vision
from ftmagic.preflight.planning.memory import resident_bytes
from ftmagic.preflight.planning.precision import precision_to_predict
from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import Data
from ftmagic.records.errors import DataError
from ftmagic.records.examples import Encoded, Message, Tool, message, pictures_in
from ftmagic.records.facts import Facts

Prompt = str | Sequence[Mapping[str, object]]

_KEPT_FEATURES = 2**28
_BYTES_BESIDE_WEIGHTS = 3 * 2**29  # a process, its CUDA context and a batch
_FEWEST_NEW_TOKENS, _TEXT_NEW_TOKENS = 64, 256


@dataclass
class Predictor:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    data: Data
    context: int | None
    load_base: Callable[[], PreTrainedModel]
    batch: BatchSize
    known: dict[Encoded, list[int]] | None = None
    """For each prompt, what these weights go on with up to a stop token. It is added to."""
    progress: Callable[[int, int], None] = lambda done, total: None
    elsewhere: Callable[[list[Draft], Greedy], None] | None = None
    """It finishes the drafts, where another program holds the model."""
    seeing: Seeing | None = None
    sees_once: bool = False
    """Whether training has shown that an image's features can be kept."""

    @contextmanager
    def untuned(self) -> Iterator["Predictor"]:
        """With the adapter off. After full fine-tuning, the base takes the model's place."""
        if isinstance(self.model, PeftModel):
            with self.model.disable_adapter():
                yield replace(self, known=None)
            return
        device, base = self.model.device, replace(self, known=None)
        self.model.to("cpu")
        try:
            base.model = self.load_base()
            yield base
        finally:
            base.model = None
            return_freed_memory()
            self.model.to(device)

    @property
    def usual_new_tokens(self) -> int:
        answer = self.data.longest_answer
        return max(_FEWEST_NEW_TOKENS, 2 * answer) if answer else _TEXT_NEW_TOKENS

    def can_answer(self, prompt: Prompt, tools: list[Tool] | None) -> bool:
        """A row that was cut for training, or left out, may not fit the model or its template."""
        try:
            return bool(self.encode(prompt, tools))
        except DataError:
            return False

    @torch.no_grad()
    def next_logits(self, prompt: Prompt, tools: list[Tool] | None) -> torch.Tensor:
        draft = self.draft(self.encode(prompt, tools), 1)
        ids = torch.tensor([draft.ids], device=device_for_inputs(self.model))
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        shown = self.seeing and self.seeing.shown(self.model, ids, draft.pictures, False)
        with shown or nullcontext({}) as images:
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **images}
            output = self.model.generate(**inputs, **options)
        logits: torch.Tensor = output.logits[0][0].float().cpu()
        return logits

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int | None,
        tools: Sequence[list[Tool] | None] = (),
        sampling: tuple[float, float, int | None] | None = None,
        stream: Callable[[str], object] | None = None,
    ) -> list[str]:
        """`tools`, if given, has an entry for each prompt. `stream` gets the first one's answer.

        `sampling` is the temperature, `top_p` and the seed.
        """
        most, stops = max_new_tokens or self.usual_new_tokens, self.data.template.stop_ids
        encoded = [
            self.encode(prompt, tools[number] if tools else None, f"Prompt {number}")
            for number, prompt in enumerate(prompts)
        ]
        known = {} if self.known is None else self.known
        asked = encoded if sampling else [ids for ids in dict.fromkeys(encoded) if ids not in known]
        drafts = [self.draft(ids, most) for ids in asked]
        after_step = self._streaming(drafts[0], stream) if stream else lambda: None
        self.finish(drafts, Sampling(stops, *sampling) if sampling else Greedy(stops), after_step)
        refuse_broken(drafts, self.model)
        if sampling:
            return [self.decode(each.tokens) for each in drafts]
        known |= zip(asked, (each.tokens for each in drafts), strict=True)
        return [self.decode(known[ids]) for ids in encoded]

    def draft(self, prompt: Encoded, most: int, start: Sequence[int] = ()) -> Draft:
        ids = [*prompt.ids, *start]
        room = min(most, self.context - len(ids)) if self.context else most
        return Draft(ids, room, pictures=prompt.pictures)

    def finish(
        self, drafts: list[Draft], chooser: Greedy, after_step: Callable[[], None] = lambda: None
    ) -> None:
        if self.elsewhere:
            self.elsewhere(drafts, chooser)
            return
        about = self.model, self.tokenizer.pad_token_id, self.context, self.batch
        decoder = Decoder(*about, chooser, after_step, self.seeing, self.sees_once)
        decoder.finish(drafts, self.progress)

    def _streaming(self, draft: Draft, stream: Callable[[str], object]) -> Callable[[], None]:
        told, opening = "", self.data.template.answer_opening

        def tell() -> None:
            nonlocal told
            text = self.decode(draft.tokens)
            # A character may span tokens, and the template's opening is no part of the answer.
            is_settled = not (text.endswith("\ufffd") or opening.startswith(text))
            if (is_settled or not draft.is_open) and text != told:
                stream(text.removeprefix(told))
                told = text

        return tell

    def encode(self, prompt: Prompt, tools: list[Tool] | None, name: str = "The prompt") -> Encoded:
        turns: list[Message] = []
        if isinstance(prompt, str) and not self.data.conversations:
            text, opening = prompt, opening_ids(self.tokenizer)
        else:
            vision = self.seeing.vision if self.seeing else None
            chat = ChatFormat(self.tokenizer, self.data.template, self.data.system, vision)
            try:
                is_text = isinstance(prompt, str)
                turns = [message("user", str(prompt))] if is_text else read_turns(prompt, "it")
                if pictures_in(turns) and not vision:
                    raise BadRow(
                        "it holds an image, and this run was trained on none.", "Remove it."
                    )
                offered = cast("list[Tool] | None", self.data.tools) if tools is None else tools
                text, opening = chat.prompt(with_pictures(turns), offered or None), []
            except BadRow as fault:
                raise DataError(f"{name}: {fault.cause}", fault.fix) from None
            except TemplateRejects as error:
                cause = f"The chat template refuses {name.lower()}: {error}"
                raise DataError(cause, "Order its turns as the template asks.") from None
        if re.search("[\ud800-\udfff]", text):  # on which the tokenizer raises a `TypeError`
            raise DataError(f"{name} holds half of a character.", "Remove the lone `\\ud...`.")
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        ids = ids if ids[:1] == opening else opening + ids
        if self.context and len(ids) >= self.context:
            cause = f"{name} has {len(ids):,} tokens, and the model reads {self.context:,}."
            raise DataError(cause, "Shorten it.")
        return Encoded.of(ids or [self.tokenizer.eos_token_id], pictures_in(turns))

    def decode(self, ids: list[int]) -> str:
        stops = self.data.template.stop_ids
        end = next((position for position, token in enumerate(ids) if token in stops), len(ids))
        return self.tidied(self.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False))

    def tidied(self, text: str) -> str:
        if not self.data.conversations:
            return text
        # Templates put a space or a line break before an answer; a plain text's is its own.
        return text.strip().removeprefix(self.data.template.answer_opening).strip()


def load_predictor(adapter: Path, recipe: Recipe, facts: Facts, created: datetime) -> Predictor:
    """The base exactly as it was trained on, where this device can run that, and the adapter."""
    assert facts.model
    assert facts.data
    is_trusted = recipe.trust_remote_code
    tokenizer = AutoTokenizer.from_pretrained(adapter, trust_remote_code=is_trusted)
    pin_date(tokenizer, created, facts.data.template.options)  # which release 0.2 did not
    load = partial(model_to_answer, recipe, facts, tokenizer)
    if lora_of(recipe):
        model = PeftModelForCausalLM(load(), PeftConfig.from_pretrained(str(adapter)))
        load_trained_weights(model, adapter)
        avoid_table_copies(model)
        unpack_by_layer(architecture_of(model).layers)
    else:
        model = load(hub.ModelFiles(recipe.model, adapter, is_trusted=is_trusted))
    size, context = batch_size_for(model, find_device().free_bytes), facts.model.context
    tuned = Predictor(model.eval(), tokenizer, facts.data, context, load, size)
    if facts.data.images and facts.plan:
        files = hub.describe_again(
            recipe.model, facts.model.commit, recipe.hub_endpoint, is_trusted
        )
        tuned.seeing = Seeing(Vision(files), _KEPT_FEATURES)
        tuned.seeing.vision.limit_to(facts.data.images.size)
        tuned.sees_once = "image_features" in facts.plan.techniques
    return tuned


def model_to_answer(
    recipe: Recipe,
    facts: Facts,
    tokenizer: PreTrainedTokenizerBase,
    tuned: hub.ModelFiles | None = None,
) -> PreTrainedModel:
    """The run's base, or after full fine-tuning what is `tuned`."""
    assert facts.model and facts.plan and facts.data  # noqa: PT018
    device = find_device()
    files = tuned or hub.describe_again(
        recipe.model, facts.model.commit, recipe.hub_endpoint, recipe.trust_remote_code
    )
    hub.fetch_weights(files)
    model = load_base(
        replace(files, loading=facts.model.loading),
        device=device.torch_name,
        precision=precision_to_predict(facts.plan, facts.model, device),
        quantization=facts.plan.quantization,
    )
    start_embeddings(model, [] if tuned else facts.model.tokenizer_changes.tokens)
    model.generation_config = greedy_config(tokenizer, facts.data.template)
    return model


def reach_base(recipe: Recipe, facts: Facts) -> None:
    """Raises where this process could not load the run's base. No weights are downloaded."""
    assert facts.model
    files = hub.describe_again(recipe.model, facts.model.commit, recipe.hub_endpoint, False)
    hub.weight_names(files)


def room_for_copies(facts: Facts) -> tuple[int, int]:
    """How many processes could each hold the model on this device, and the GPUs that they see."""
    assert facts.model and facts.plan  # noqa: PT018
    precision = precision_to_predict(facts.plan, facts.model, device := find_device())
    held = resident_bytes(facts.model, precision, facts.plan.quantization, 0)
    each = held["weights"] + held["adapters"] + _BYTES_BESIDE_WEIGHTS
    return device.total_bytes // each, torch.cuda.device_count()


def return_freed_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()

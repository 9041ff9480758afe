"""A run's trained weights on their base, loaded to answer."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel, PeftModelForCausalLM
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ftmagic.data.chat import pin_date
from ftmagic.engine.image_features import ImageFeatures
from ftmagic.host.internals import without_progress_bars
from ftmagic.messages import FtmagicError
from ftmagic.models import hub
from ftmagic.models.architecture import architecture_of
from ftmagic.models.description import longest_packed_row, values_per_token
from ftmagic.models.device import find_device
from ftmagic.models.embeddings import avoid_table_copies, start_embeddings
from ftmagic.models.experts import unpack_by_layer
from ftmagic.models.libraries import without_hub_kernels
from ftmagic.models.loading import load_base, load_trained_weights
from ftmagic.models.merging import unpacked
from ftmagic.models.saving import greedy_config
from ftmagic.models.sequence_classifier import as_sequence_classifier
from ftmagic.preflight.planning.memory import resident_bytes
from ftmagic.preflight.planning.precision import precision_to_predict
from ftmagic.recipe.derived import lora_of, model_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import Data
from ftmagic.records.facts import Planned
from ftmagic.serving.classifier import Classifier
from ftmagic.serving.decoder_predictor import DecoderPredictor
from ftmagic.serving.decoding import BatchLimits
from ftmagic.serving.encoder import Encoder
from ftmagic.serving.language_model import LanguageModel, PromptFormat
from ftmagic.serving.loading import load_classifier
from ftmagic.serving.outputs import Output, output_of
from ftmagic.serving.task import Task
from ftmagic.serving.vision import Vision

_KEPT_FEATURES = 2**28
_BYTES_BESIDE_WEIGHTS = 3 * 2**29  # a process, its CUDA context and a batch
_FEWEST_NEW_TOKENS, _TEXT_NEW_TOKENS = 64, 256


@dataclass(kw_only=True)
class TunedModel(LanguageModel):
    data: Data
    load_base: Callable[[], PreTrainedModel]

    @contextmanager
    def untuned(self) -> Iterator["TunedModel"]:
        """The base model, with the adapter off.

        After full fine-tuning, the base takes the model's place.
        """
        if isinstance(self.model, PeftModel):
            with self.model.disable_adapter():
                yield self
            return
        device, base = self.model.device, replace(self)
        self.model.to("cpu")
        try:
            base.model = self.load_base()
            yield base
        finally:
            base.model = None
            return_freed_memory()
            self.model.to(device)

    def plain_predictor(self, max_new_tokens: int | None = None) -> DecoderPredictor:
        """A predictor that answers freely, as `generate` does."""
        return DecoderPredictor(self, Output(), max_new_tokens=max_new_tokens)

    @contextmanager
    def predictor(
        self, task: Task, output: Output | None = None, max_new_tokens: int | None = None
    ) -> Iterator[DecoderPredictor]:
        """The one behind `predict`. Meanwhile the weights are merged, where there is room."""
        with nullcontext() if self.backend else unpacked(self.model):
            yield DecoderPredictor(
                self, output or output_of(task), task.reasons_first, max_new_tokens
            )

    @contextmanager
    def base_predictor(self, task: Task, *, unpacks: bool = True) -> Iterator[DecoderPredictor]:
        """The base, held to the labels or the schema as the tuned model is."""
        with self.untuned() as base, unpacked(base.model) if unpacks else nullcontext():
            yield DecoderPredictor(base, output_of(task), task.reasons_first)


@dataclass
class TunedClassifier:
    """A classifier behind the calls by which a `TunedModel` is asked."""

    classifier: Classifier
    progress: Callable[[int, int], None] = lambda done, total: None

    def plain_predictor(self) -> Classifier:
        return self.classifier

    @contextmanager
    def predictor(
        self, task: Task, output: Output | None = None, max_new_tokens: int | None = None
    ) -> Iterator[Classifier]:
        every = bool(output and output.with_probabilities)
        yield replace(self.classifier, with_probabilities=every, progress=self.progress)

    def base_predictor(self, task: Task) -> None:
        return None


def load_saved(
    folder: Path, recipe: Recipe, facts: Planned, created: datetime
) -> TunedModel | TunedClassifier:
    """Whichever kind of model a run has saved there."""
    if not facts.is_classifier:
        return load_tuned(folder, recipe, facts, created)
    with without_progress_bars(), without_hub_kernels(recipe.trust_remote_code):
        return TunedClassifier(load_classifier(folder, is_trusted=recipe.trust_remote_code))


def in_full_precision(folder: Path, recipe: Recipe) -> Classifier:
    with without_progress_bars(), without_hub_kernels(trusts := recipe.trust_remote_code):
        return load_classifier(folder, is_trusted=trusts, is_exact=True)


def stock_classifier(
    folder: Path, recipe: Recipe
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    classifier = in_full_precision(folder, recipe)
    if not isinstance(encoder := classifier.features, Encoder) or encoder.reading.is_apart:
        message = f"`load` gives a model of transformers', and `{recipe.model}` is none."
        raise FtmagicError(message, "Call `predict`, or export `mlflow`.")
    return as_sequence_classifier(classifier, recipe.trust_remote_code), encoder.tokenizer


def prompt_format(data: Data, context: int | None) -> PromptFormat:
    longest = data.longest_answer
    return PromptFormat(
        template=data.template,
        is_chat=bool(data.conversations),
        system=data.system,
        tools=data.tools,
        context=context,
        max_new_tokens=max(_FEWEST_NEW_TOKENS, 2 * longest) if longest else _TEXT_NEW_TOKENS,
    )


def load_tuned(adapter: Path, recipe: Recipe, facts: Planned, created: datetime) -> TunedModel:
    """The base exactly as it was trained on, where this device can run that, and the adapter."""
    is_trusted, data, context = recipe.trust_remote_code, facts.data, facts.model.context
    tokenizer = AutoTokenizer.from_pretrained(adapter, trust_remote_code=is_trusted)
    pin_date(tokenizer, created, data.template.options)  # unless its template has it already
    load = partial(model_to_answer, recipe, facts, tokenizer)
    if lora_of(recipe):
        model = PeftModelForCausalLM(load(), PeftConfig.from_pretrained(str(adapter)))
        load_trained_weights(model, adapter)
        avoid_table_copies(model)
        unpack_by_layer(architecture_of(model).layers)
    else:
        model = load(hub.ModelFiles(model_of(recipe), adapter, is_trusted=is_trusted))
    longest_packed = longest_packed_row(model, context, bool(data.images))
    limits = BatchLimits.within(
        find_device().free_bytes, model, values_per_token(model), longest_packed
    )
    about = model.eval(), tokenizer, prompt_format(data, context), limits
    tuned = TunedModel(*about, data=data, load_base=load)
    if data.images:
        files = hub.describe_again(
            model_of(recipe), facts.model.commit, recipe.hub_endpoint, is_trusted
        )
        tuned.images = ImageFeatures(Vision(files.folder, files.name, is_trusted), _KEPT_FEATURES)
        tuned.images.vision.limit_to(data.images.size)
        tuned.reuses_features = "image_features" in facts.plan.techniques
    return tuned


def model_to_answer(
    recipe: Recipe,
    facts: Planned,
    tokenizer: PreTrainedTokenizerBase,
    tuned: hub.ModelFiles | None = None,
) -> PreTrainedModel:
    """The run's base, or after full fine-tuning what is `tuned`."""
    device = find_device()
    files = tuned or hub.describe_again(
        model_of(recipe), facts.model.commit, recipe.hub_endpoint, recipe.trust_remote_code
    )
    hub.fetch_weights(files)
    model = load_base(
        replace(files, layout=facts.model.layout),
        device=device.torch_name,
        precision=precision_to_predict(facts.plan, facts.model, device),
        quantization=facts.plan.quantization,
    )
    start_embeddings(model, [] if tuned else facts.model.tokenizer_changes.tokens)
    model.generation_config = greedy_config(tokenizer, facts.data.template)
    return model


def reach_base(recipe: Recipe, facts: Planned) -> None:
    """Raises where this process could not load the run's base. No weights are downloaded."""
    if facts.is_classifier:  # whose folder holds all of it
        return
    files = hub.describe_again(model_of(recipe), facts.model.commit, recipe.hub_endpoint, False)
    hub.weight_names(files)


def room_for_copies(facts: Planned) -> tuple[int, int]:
    """How many processes could each hold the model on this device, and the GPUs that they see."""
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

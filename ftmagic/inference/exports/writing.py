"""Writing an export to local disk, loading it again, and measuring how far it is from the run."""

import dataclasses
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer

from ftmagic.data.questions import Question
from ftmagic.host.internals import ignored_on_loading, without_progress_bars
from ftmagic.host.survey import host_memory
from ftmagic.inference.exports.card import model_card
from ftmagic.inference.exports.merging import merged_copy
from ftmagic.inference.exports.published import keep_published_files, keep_unloaded_weights
from ftmagic.inference.exports.pyfunc import load_pyfunc, save_pyfunc, serving_settings
from ftmagic.inference.predictor import Predictor, load_predictor, return_freed_memory
from ftmagic.models import hub
from ftmagic.models.architecture import kind_of
from ftmagic.models.device import DTYPES, find_device
from ftmagic.models.libraries import silenced
from ftmagic.models.portable import edited
from ftmagic.models.saving import greedy_config
from ftmagic.preflight.checks.precision import OVERFLOWING_FAMILIES
from ftmagic.preflight.planning.precision import can_run
from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.errors import FtmagicError
from ftmagic.records.facts import Facts
from ftmagic.records.files import copy_once
from ftmagic.records.history import HISTORY_FILE, History
from ftmagic.records.model import Precision
from ftmagic.records.wording import size

# What a checkpoint holds beside its adapter.
_TRAINER_STATE = ("*.pt", "*.pth", "trainer_state.json", "whole.json", HISTORY_FILE)
_NEW_TOKENS = 32


@dataclass(frozen=True)
class Subject:
    adapter: Path
    recipe: Recipe
    run: History
    stages: list[tuple[str, str]]
    """The name and the recipe of each run that led to this one, and its own."""
    questions: list[Question]

    @property
    def facts(self) -> Facts:
        assert self.run.state.trained
        return self.run.state.trained


@dataclass(frozen=True)
class _Behaviour:
    answers: list[str]
    logits: torch.Tensor


def write_export(
    format: str,
    subject: Subject,
    folder: Path,
    trained: Callable[[], Predictor],
    release: Callable[[], None],
) -> tuple[int, int, float, float]:
    """Returns the prompts, the same answers, the largest change of a logit, and the tuning's."""
    if format != "adapter":
        _refuse_without_memory(subject.facts)
    tuned = trained()
    # An MLflow model takes single strings.
    asked = (
        [Question(q.shown) for q in subject.questions] if format == "mlflow" else subject.questions
    )
    questions = [each for each in asked if tuned.can_answer(each.prompt, each.tools)]
    subject = dataclasses.replace(subject, questions=questions or [Question("Hello")])
    expected = _behaviour(tuned, subject.questions)
    with tuned.untuned() as base:
        effect = _distance(expected.logits, _logits(base, subject.questions))
    release()  # merging takes the model apart, and two of them may not fit
    # transformers warns of the temperature that the export sets for vLLM.
    with without_progress_bars(), silenced("transformers.generation.configuration_utils"):
        saved = folder.with_name("model") if format == "mlflow" else folder
        recipe, model, unloaded = (
            subject.recipe,
            subject.facts.model,
            ignored_on_loading(tuned.model),
        )
        assert model
        (_write_adapter if format == "adapter" else _write_merged)(tuned, subject, saved)
        files = hub.describe_again(recipe.model, model.commit, recipe.hub_endpoint, False).folder
        if format == "merged" and model.loading > 1:
            keep_unloaded_weights(files, saved, unloaded)
        keep_published_files(files, saved, tuned.tokenizer, trusted=recipe.trust_remote_code)
        tuned.model = None
        return_freed_memory()
        actual = _LOAD_AND_TRY[format](tuned, subject, folder)
    return_freed_memory()
    card = model_card(format, subject.recipe, subject.run, subject.stages)
    (folder / "README.md").write_text(card, encoding="utf-8")
    same = sum(map(str.__eq__, expected.answers, actual.answers))
    return len(subject.questions), same, _distance(expected.logits, actual.logits), effect


def _saved_precision(facts: Facts) -> Precision:
    """fp16 keeps three more bits of each weight, where the model stays within its range."""
    assert facts.plan
    assert facts.model
    needs_range = facts.plan.precision == "bf16" or facts.model.family.startswith(
        OVERFLOWING_FAMILIES
    )
    return "bf16" if needs_range else "fp16"


def _refuse_without_memory(facts: Facts) -> None:
    assert facts.model
    needed, free = 2 * facts.model.parameters, host_memory()[1]
    if needed > free:
        raise FtmagicError(
            f"Merging builds the 16-bit model in the host's memory: {size(needed)}, and "
            f"{size(free)} is free.",
            "Export the `adapter`, or open the run on a larger machine with `ftmagic.open_run`.",
            id="merge-does-not-fit",
        )


def _write_adapter(tuned: Predictor, subject: Subject, folder: Path) -> None:
    assert subject.facts.model
    copy_once(subject.adapter, folder)
    for path in (path for pattern in _TRAINER_STATE for path in folder.glob(pattern)):
        path.unlink()
    with edited(folder / "adapter_config.json") as config:
        config["base_model_name_or_path"] = subject.recipe.model
        config["revision"] = subject.facts.model.commit


def _write_merged(tuned: Predictor, subject: Subject, folder: Path) -> None:
    dtype = DTYPES[_saved_precision(subject.facts)]
    plain = (
        merged_copy(tuned.model, dtype) if lora_of(subject.recipe) else tuned.model.to("cpu", dtype)
    )
    plain.config.get_text_config().use_cache = True
    plain.generation_config = greedy_config(tuned.tokenizer, tuned.data.template)
    plain.save_pretrained(folder)
    tuned.tokenizer.save_pretrained(folder)


def _try_adapter(like: Predictor, subject: Subject, folder: Path) -> _Behaviour:
    return _behaviour(load_predictor(folder, subject.recipe, subject.facts), subject.questions)


def _try_merged(like: Predictor, subject: Subject, folder: Path) -> _Behaviour:
    assert subject.facts.model
    device, saved = find_device(), _saved_precision(subject.facts)
    parameters = subject.facts.model.parameters
    fits = 2.4 * parameters < device.free_bytes
    # Where 16 bits would be emulated and memory allows, widening is faster, and changes no weight.
    widens = not (fits and can_run(saved, device)) and 4.8 * parameters < host_memory()[1]
    trust = {"trust_remote_code": subject.recipe.trust_remote_code}
    kind = kind_of(AutoConfig.from_pretrained(folder, **trust))
    model = kind.auto_class.from_pretrained(
        folder,
        dtype=torch.float32 if widens else "auto",
        device_map={"": device.torch_name if fits and not widens else "cpu"},
        **trust,
    )
    tokenizer = AutoTokenizer.from_pretrained(folder, **trust)
    return _behaviour(
        dataclasses.replace(like, model=model, tokenizer=tokenizer), subject.questions
    )


def _try_mlflow(like: Predictor, subject: Subject, folder: Path) -> _Behaviour:
    merged, saved = folder.with_name("model"), _saved_precision(subject.facts)
    assert subject.facts.model
    settings = serving_settings(like, saved, subject.recipe.trust_remote_code)
    save_pyfunc(merged, settings | {"auto_class": subject.facts.model.auto_class}, folder)
    shutil.rmtree(merged)
    loaded = load_pyfunc(folder)
    prompts, served = [each.prompt for each in subject.questions], loaded.unwrap_python_model()
    try:
        answers = loaded.predict(prompts, params={"max_new_tokens": _NEW_TOKENS})
        inner = dataclasses.replace(like, model=served.model)
        return _Behaviour(list(answers), _logits(inner, subject.questions))
    finally:
        served.model = None  # MLflow keeps `served` in a global


_LOAD_AND_TRY: dict[str, Callable[[Predictor, Subject, Path], _Behaviour]] = {
    "adapter": _try_adapter,
    "merged": _try_merged,
    "mlflow": _try_mlflow,
}


def _behaviour(tuned: Predictor, questions: list[Question]) -> _Behaviour:
    prompts, tools = [each.prompt for each in questions], [each.tools for each in questions]
    return _Behaviour(tuned.generate(prompts, _NEW_TOKENS, tools), _logits(tuned, questions))


def _logits(tuned: Predictor, questions: list[Question]) -> torch.Tensor:
    return torch.stack([tuned.next_logits(each.prompt, each.tools) for each in questions])


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first - second).abs().max())

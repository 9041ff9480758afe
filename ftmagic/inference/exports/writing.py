"""Writing an export to local disk, and trying it."""

import dataclasses
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer

from ftmagic.data.chat import ChatFormat
from ftmagic.data.questions import Question
from ftmagic.host.internals import ignored_on_loading, without_progress_bars
from ftmagic.host.survey import host_memory
from ftmagic.inference.exports import gguf, ollama, pyfunc
from ftmagic.inference.exports.card import model_card
from ftmagic.inference.exports.merging import merged_copy
from ftmagic.inference.exports.outcome import Outcome
from ftmagic.inference.exports.published import keep_published_files, keep_unloaded_weights
from ftmagic.inference.exports.templates import with_its_defaults
from ftmagic.inference.exports.trying import Program, Trial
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
_SHARD_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Subject:
    format: str
    adapter: Path
    recipe: Recipe
    run: History
    stages: list[tuple[str, str]]
    """The name and the recipe of each run that led to this one, and its own."""
    tried: list[Question]
    scored: list[Question]
    metric: str | None
    name: str
    """Of a GGUF file, or of a model in Ollama."""
    quantization: str

    @property
    def facts(self) -> Facts:
        assert self.run.state.trained
        return self.run.state.trained


def write_export(
    subject: Subject, folder: Path, trained: Callable[[], Predictor], release: Callable[[], None]
) -> Outcome:
    format, recipe, model = subject.format, subject.recipe, subject.facts.model
    assert model
    if not lora_of(recipe):
        _refuse_without_memory(model.parameters)
    tuned, asked = trained(), [subject.tried, subject.scored]
    if format == "mlflow":  # which takes single strings
        asked = [[Question(each.shown, each.reference) for each in part] for part in asked]
    trial = Trial(tuned, asked[0], asked[1], subject.metric)
    release()  # merging takes the model apart, and two of them may not fit
    chat = ChatFormat(tuned.tokenizer, tuned.data.template, tuned.system)
    if tuned.data.conversations:
        tuned.tokenizer.chat_template = with_its_defaults(chat)
    # transformers warns of the temperature that the export sets for vLLM.
    with without_progress_bars(), silenced("transformers.generation.configuration_utils"):
        is_plain = format in ("adapter", "merged", "hub")
        saved, unloaded = (
            folder if is_plain else folder.with_name("model"),
            ignored_on_loading(tuned.model),
        )
        (_write_adapter if format == "adapter" else _write_merged)(tuned, subject, saved)
        files = hub.describe_again(recipe.model, model.commit, recipe.hub_endpoint, False).folder
        if format in ("merged", "hub") and model.loading > 1:
            keep_unloaded_weights(files, saved, unloaded)
        keep_published_files(files, saved, tuned.tokenizer, trusted=recipe.trust_remote_code)
        tuned.model = None
        return_freed_memory()
        outcome = trial.of(_FINISH_AND_OPEN[format](tuned, subject, saved, folder))
    return_freed_memory()
    card = model_card(format, subject.recipe, subject.run, subject.stages)
    (folder / "README.md").write_text(card, encoding="utf-8")
    return outcome


def _saved_precision(facts: Facts) -> Precision:
    """fp16 keeps three more bits of each weight, where the model stays within its range."""
    assert facts.plan
    assert facts.model
    needs_range = facts.plan.precision == "bf16" or facts.model.family.startswith(
        OVERFLOWING_FAMILIES
    )
    return "bf16" if needs_range else "fp16"


def _refuse_without_memory(parameters: int) -> None:
    if (needed := 2 * parameters) > (free := host_memory()[1]):
        raise FtmagicError(
            f"A fully tuned model is put into 16 bits in the host's memory: {size(needed)}, and "
            f"{size(free)} is free.",
            "Open the run on a larger machine with `ftmagic.open_run`.",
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
    tuned.tokenizer.save_pretrained(folder)


def _write_merged(tuned: Predictor, subject: Subject, folder: Path) -> None:
    assert subject.facts.model
    dtype, fits = (
        DTYPES[_saved_precision(subject.facts)],
        4 * subject.facts.model.parameters < host_memory()[1],
    )
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as spare:
        if lora_of(subject.recipe):
            plain = merged_copy(tuned.model, dtype, None if fits else Path(spare))
        else:
            plain = tuned.model.to("cpu", dtype)
        plain.config.get_text_config().use_cache = True
        plain.generation_config = greedy_config(tuned.tokenizer, tuned.data.template)
        plain.save_pretrained(folder, **({} if fits else {"max_shard_size": _SHARD_BYTES}))
    tuned.tokenizer.save_pretrained(folder)


@contextmanager
def _adapter(like: Predictor, subject: Subject, saved: Path, folder: Path) -> Iterator[Program]:
    yield Program(load_predictor(folder, subject.recipe, subject.facts))


@contextmanager
def _merged(like: Predictor, subject: Subject, saved: Path, folder: Path) -> Iterator[Program]:
    assert subject.facts.model
    device, precision = find_device(), _saved_precision(subject.facts)
    parameters, of_the_host = subject.facts.model.parameters, host_memory()[1]
    fits = 2.4 * parameters < device.free_bytes
    # Where 16 bits would be emulated and memory allows, widening is faster, and changes no weight.
    widens = not (fits and can_run(precision, device)) and 4.8 * parameters < of_the_host
    place: dict[str, object] = {
        "device_map": {"": device.torch_name if fits and not widens else "cpu"}
    }
    if not fits and 2.4 * parameters > of_the_host:  # so some layers are read from their files
        room = {"cpu": of_the_host // 2} | (
            {0: device.free_bytes * 3 // 4} if device.kind == "cuda" else {}
        )
        place = {
            "device_map": "auto",
            "max_memory": room,
            "offload_folder": folder.with_name("spare"),
        }
    trust = {"trust_remote_code": subject.recipe.trust_remote_code}
    kind = kind_of(AutoConfig.from_pretrained(folder, **trust))
    model = kind.auto_class.from_pretrained(
        folder, dtype=torch.float32 if widens else "auto", **place, **trust
    )
    tokenizer = AutoTokenizer.from_pretrained(folder, **trust)
    yield Program(dataclasses.replace(like, model=model, tokenizer=tokenizer))


def _mlflow(
    like: Predictor, subject: Subject, saved: Path, folder: Path
) -> AbstractContextManager[Program]:
    assert subject.facts.model
    is_trusted, is_chat = subject.recipe.trust_remote_code, subject.format == "mlflow-chat"
    settings = pyfunc.serving_settings(like, _saved_precision(subject.facts), is_trusted)
    settings |= {"auto_class": subject.facts.model.auto_class, "name": subject.run.state.name}
    pyfunc.save_pyfunc(saved, settings | {"speaks_chat": is_chat}, folder)
    shutil.rmtree(saved)
    return (pyfunc.served if is_chat else pyfunc.loaded)(like, folder)


def _gguf(
    like: Predictor, subject: Subject, saved: Path, folder: Path
) -> AbstractContextManager[Program | None]:
    folder.mkdir()
    gguf.write_gguf(saved, like, subject.quantization, path := folder / subject.name)
    shutil.rmtree(saved)
    return gguf.serving(path, like, folder.parent)


def _ollama(
    like: Predictor, subject: Subject, saved: Path, folder: Path
) -> AbstractContextManager[Program]:
    settings, quantization = ollama.settings_of(like), subject.quantization
    files = gguf.files_to_convert(saved, like)
    if gguf.has_llama_cpp(quantization):
        gguf.write_gguf(saved, like, quantization, path := saved / "model.gguf")
        files, quantization = [path], "f16"
    server = ollama.running_ollama(subject.name)
    ollama.create(server, subject.name, files, quantization, settings)
    folder.mkdir()
    (folder / "settings.json").write_text(json.dumps(settings, indent=1), encoding="utf-8")
    return nullcontext(ollama.InOllama(like, server, subject.name))


_FINISH_AND_OPEN: dict[
    str, Callable[[Predictor, Subject, Path, Path], AbstractContextManager[Program | None]]
] = {
    "adapter": _adapter,
    "merged": _merged,
    "hub": _merged,
    "mlflow": _mlflow,
    "mlflow-chat": _mlflow,
    "gguf": _gguf,
    "ollama": _ollama,
}

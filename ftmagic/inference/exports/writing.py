"""Each format, made from the saved weights on local disk, and tried."""

import dataclasses
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer

from ftmagic.data.questions import Question
from ftmagic.engine.seeing import Seeing
from ftmagic.host.survey import host_memory
from ftmagic.inference.exports import gguf, ollama, pyfunc
from ftmagic.inference.exports.card import model_card
from ftmagic.inference.exports.outcome import Outcome
from ftmagic.inference.exports.trying import Program, Trial
from ftmagic.inference.exports.weights import (
    quietly,
    refuse_without_memory,
    saved_precision,
    write_weights,
)
from ftmagic.inference.predictor import Predictor, load_predictor, return_freed_memory
from ftmagic.models.architecture import empty_architecture, kind_of
from ftmagic.models.device import find_device
from ftmagic.models.hub import ModelFiles
from ftmagic.models.libraries import chooses_experts_by_device, from_pretrained
from ftmagic.models.vision import Vision
from ftmagic.preflight.planning.precision import can_run
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.facts import Facts
from ftmagic.records.history import History


@dataclass(frozen=True)
class Subject:
    format: str
    adapter: Path
    recipe: Recipe
    facts: Facts
    run: History
    stages: list[tuple[str, str]]
    """The name and the recipe of each run that led to this one, and its own."""
    tried: list[Question]
    scored: list[Question]
    metric: str | None
    name: str
    """Of a GGUF file, or of a model in Ollama."""
    quantization: str


def write_export(subject: Subject, folder: Path, take: Callable[[], Predictor]) -> Outcome:
    """`take` gives up the trained model, since two of them may not fit."""
    format, recipe = subject.format, subject.recipe
    refuse_without_memory(recipe, subject.facts)
    tuned, asked = take(), [subject.tried, subject.scored]
    if format == "mlflow":  # which takes single turns
        asked = [list(map(pyfunc.as_one_request, part)) for part in asked]
    if format == "ollama":
        ollama.refuse_unfit_template(tuned)
    trial = Trial(tuned, asked[0], asked[1], subject.metric)
    saved = folder if format in ("adapter", "merged", "hub") else folder.with_name("model")
    adapter, is_whole = (
        subject.adapter if format == "adapter" else None,
        format in ("merged", "hub"),
    )
    write_weights(tuned, recipe, subject.facts, saved, adapter, is_whole=is_whole)
    with quietly():
        outcome = trial.of(_FINISH_AND_OPEN[format](tuned, subject, saved, folder))
    return_freed_memory()
    card = model_card(format, subject.recipe, subject.facts, subject.run, subject.stages)
    (folder / "README.md").write_text(card, encoding="utf-8")
    return outcome


@contextmanager
def _adapter(like: Predictor, subject: Subject, saved: Path, folder: Path) -> Iterator[Program]:
    yield Program(
        load_predictor(folder, subject.recipe, subject.facts, subject.run.manifest.created)
    )


@contextmanager
def _merged(like: Predictor, subject: Subject, saved: Path, folder: Path) -> Iterator[Program]:
    assert subject.facts.model
    device, precision = find_device(), saved_precision(subject.facts)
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
    is_trusted = subject.recipe.trust_remote_code
    kind = kind_of(AutoConfig.from_pretrained(folder, trust_remote_code=is_trusted))
    dtype = torch.float32 if widens else "auto"
    model = from_pretrained(kind.auto_class, folder, is_trusted, dtype=dtype, **place)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=is_trusted)
    own = dataclasses.replace(like, model=model, tokenizer=tokenizer, sees_once=False)
    if like.seeing:
        own.seeing = Seeing(Vision(ModelFiles("the export", folder, is_trusted=is_trusted)))
    yield Program(own)


def _mlflow(
    like: Predictor, subject: Subject, saved: Path, folder: Path
) -> AbstractContextManager[Program]:
    assert subject.facts.model
    is_trusted, is_chat = subject.recipe.trust_remote_code, subject.format == "mlflow-chat"
    settings = pyfunc.serving_settings(like, saved_precision(subject.facts), is_trusted)
    settings |= {"auto_class": subject.facts.model.auto_class, "name": subject.run.state.name}
    empty = empty_architecture(ModelFiles("the export", saved, is_trusted=is_trusted))
    groups = chooses_experts_by_device(empty.model)
    settings["loading"] = {"experts_implementation": "grouped_mm"} if groups else {}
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

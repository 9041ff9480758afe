"""The model as a run begins: its base, its added tokens, and the weights that it continues from."""

import dataclasses
from pathlib import Path

from transformers import PreTrainedModel

from ftmagic.models import loading
from ftmagic.models.embeddings import inspect_embeddings, start_embeddings
from ftmagic.models.hub import ModelFiles
from ftmagic.models.portable import edited
from ftmagic.recipe.derived import lora_of
from ftmagic.records.data import Data
from ftmagic.records.facts import Plan
from ftmagic.records.files import copy_once, remove_folder, write_once
from ftmagic.records.tokenizer import TrainedToken, vocabulary_for
from ftmagic.runs.worker.job import Job


def starting_model(
    job: Job, files: ModelFiles, plan: Plan, data: Data, loaded: PreTrainedModel | None = None
) -> PreTrainedModel:
    """`loaded` is a base that has served another of a sweep's candidates."""
    changes, lora = job.facts.model.tokenizer_changes, lora_of(job.recipe)
    start, is_sharded = _local_start(job) if job.manifest.start else None, plan.strategy != "ddp"
    if start and not lora:
        _add_config(start, files.folder, changes.tokens[: changes.inherited])
    base = loaded or loading.load_base(
        dataclasses.replace(files, folder=start) if start and not lora else files,
        device=None if is_sharded else plan.device,
        precision=loading.stored_precision(lora, plan.precision),
        quantization=plan.quantization,
        progress=job.events.progress("loading"),
    )
    started = start_embeddings(base, changes.tokens if lora else changes.own_tokens)
    trained = [token.id for token in changes.tokens]
    frozen = {index: text for index, text in data.special_tokens.items() if index not in trained}
    stay_frozen = lora and not is_sharded and not lora.trains(job.facts.model.tables[0])
    embeddings = inspect_embeddings(base, frozen if stay_frozen else {})
    job.add_facts(embeddings=embeddings.model_copy(update={"started": started}))
    model = loading.attach_adapters(base, lora, job.recipe.seed, files, trained)
    if start and lora:
        loading.load_trained_weights(model, start, adds_tokens=bool(changes.own_tokens))
    return model


def _local_start(job: Job) -> Path:
    run, local = job.storage.attempt.run, job.scratch / "start"
    if not run.has_its_start():
        cure = "Copy the folder again, or give the earlier run as `model` and run the cell."
        raise run.damaged("the weights that it continues from, in `start`, are damaged", cure)
    remove_folder(local)
    copy_once(run.starting_adapter, local)
    return local


def _add_config(start: Path, base: Path, added: list[TrainedToken]) -> None:
    """Whole weights load as a model, because only transformers knows how it has renamed them."""
    for path in (*base.glob("*config.json"), *base.glob("*.py")):
        write_once(start / path.name, path.read_bytes())
    with edited(start / "config.json") as config:
        if added and "vocab_size" in (text := config.get("text_config") or config):
            text["vocab_size"] = vocabulary_for(added, text["vocab_size"])

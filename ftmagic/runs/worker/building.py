"""From a run's tokenized rows and a plan to its starting model and its trainer."""

import dataclasses
import gc
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ftmagic.data.prepare import Prepared
from ftmagic.engine.distributed import ProcessGroup
from ftmagic.engine.image_features import ImageFeatures
from ftmagic.engine.schedule import Schedule, heavy_updates, shape_of
from ftmagic.engine.trackers import log_to_the_run
from ftmagic.engine.trainer import BaseTrainer, Setup
from ftmagic.host.scratch import note_download
from ftmagic.models import hub, loading
from ftmagic.models.embeddings import inspect_embeddings, start_embeddings
from ftmagic.models.hub import ModelFiles
from ftmagic.models.saving import edited
from ftmagic.preflight.arguments import build_config
from ftmagic.preflight.planning.decide import total_steps
from ftmagic.recipe.derived import eval_sources, lora_of, method_of
from ftmagic.records.data import Data
from ftmagic.records.facts import Plan
from ftmagic.records.files import copy_once, remove_folder, write_once
from ftmagic.records.model import TrainedToken, vocabulary_for
from ftmagic.runs.worker.job import Job
from ftmagic.serving.images import RowImage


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


@dataclass
class Builder:
    """Builds trainers from the job's recipe, which a sweep changes."""

    job: Job
    files: hub.ModelFiles
    tokenizer: PreTrainedTokenizerBase
    rows: Prepared
    group: ProcessGroup
    image_features: ImageFeatures | None
    _base: PreTrainedModel | None = None

    @property
    def _schedule(self) -> Schedule:
        recipe = self.job.recipe
        return Schedule(len(self.rows.train), method_of(recipe).rows_per_step, recipe.seed)

    def heavy_steps(self) -> tuple[list[list[int]], Data]:
        """The heaviest steps' rows, and the data's facts with their shapes."""
        rows, total = self.rows, total_steps(self.job.recipe, self.rows.facts)
        updates = heavy_updates(self._schedule, total, rows.lengths[rows.train])
        stored = Dataset.from_file(str(rows.path))
        shapes = [shape_of([stored[int(row)] for row in rows.train[update]]) for update in updates]
        return updates, rows.facts.model_copy(update={"heavy_updates": shapes})

    def trainer(self, plan: Plan, *, is_tracked: bool) -> BaseTrainer:
        job, rows, recipe = self.job, self.rows, self.job.recipe
        if self._base is None:
            gc.collect()
            clear_device_cache()
            if self.files.commit:
                note_download(job.scratch, self.files.repository)
            hub.fetch_weights(self.files, job.events.progress("downloading"))
            job.begin("loading")
        # Shards are saved side by side. ZeRO-3 must know of its config before the model loads.
        staging = Path(job.request.scratch) if plan.strategy != "ddp" else job.scratch
        config = build_config(recipe, plan, staging, has_held_out=len(rows.held_out) > 0)
        if is_tracked and self.group.rank == 0:
            log_to_the_run(config, job.storage.attempt.run, job.manifest, staging)
        else:
            config.report_to = []
        model, self._base = starting_model(job, self.files, plan, rows.facts, self._base), None
        stored = Dataset.from_file(str(rows.path))
        # A supervised run's closing score is of its answers, which the scorer gets.
        parts = (
            rows.train,
            rows.held_out,
            rows.test[:0] if method_of(recipe).is_supervised else rows.test,
        )
        train, held_out, test = (stored.select(each, keep_in_memory=True) for each in parts)
        again = partial(starting_model, job, self.files, plan, rows.facts, None)
        about = rows.facts, recipe.system, self.group, job.scratch, again, self.image_features
        return method_of(recipe).trainer_class()(
            Setup(plan, self._schedule, *about, self._image, self._eval_sources(), test or None),
            model=model,
            args=config,
            processing_class=self.tokenizer,
            train_dataset=train,
            eval_dataset=held_out or None,
        )

    def take_back(self, trainer: BaseTrainer) -> None:
        """The base serves the next trainer, unless this one has changed more than its adapters."""
        lora, model = lora_of(self.job.recipe), self.job.facts.model
        if lora and not (
            lora.modules_to_save or model.has_experts or model.tokenizer_changes.tokens
        ):
            self._base = trainer.without_adapters()
        trainer.dismantle()

    def _image(self, name: str) -> RowImage:
        return RowImage(name, self.job.storage.attempt.run.images.parent / name)

    def _eval_sources(self) -> list[int]:
        """Only supervised tuning scores a row alike whatever rows share its step."""
        recipe = self.job.recipe
        if len(eval_sources(recipe) or recipe.data) == 1 or not method_of(recipe).is_supervised:
            return []
        ends = list(accumulate(source.rows for source in self.job.facts.sources))
        return [bisect_right(ends, n) + 1 for n in self.rows.row_numbers[self.rows.held_out]]

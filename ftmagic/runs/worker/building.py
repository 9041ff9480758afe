"""From a run's tokenized rows and a plan to a trainer."""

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
from ftmagic.engine.group import ProcessGroup
from ftmagic.engine.image_features import ImageFeatures
from ftmagic.engine.schedule import Schedule, heavy_updates, shape_of
from ftmagic.engine.trackers import log_to_the_run
from ftmagic.engine.trainer import BaseTrainer, Setup
from ftmagic.host.scratch import note_download
from ftmagic.models import hub
from ftmagic.preflight.arguments import build_config
from ftmagic.preflight.planning.defaults import total_steps
from ftmagic.recipe.derived import eval_sources, lora_of, method_of
from ftmagic.records.data import Data
from ftmagic.records.facts import Plan
from ftmagic.runs.worker.job import Job
from ftmagic.runs.worker.starting_model import starting_model
from ftmagic.serving.images import Picture


@dataclass
class Builder:
    """It follows the job's recipe, which a sweep changes."""

    job: Job
    files: hub.ModelFiles
    tokenizer: PreTrainedTokenizerBase
    rows: Prepared
    group: ProcessGroup
    seeing: ImageFeatures | None
    _base: PreTrainedModel | None = None

    @property
    def _schedule(self) -> Schedule:
        recipe = self.job.recipe
        return Schedule(len(self.rows.train), method_of(recipe).rows_per_step, recipe.seed)

    def heavy_steps(self) -> tuple[list[list[int]], Data]:
        """Their rows, and the data's facts with their shapes."""
        rows, total = self.rows, total_steps(self.job.recipe, len(self.rows.train))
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
        train, held_out = (
            stored.select(each, keep_in_memory=True) for each in (rows.train, rows.held_out)
        )
        again = partial(starting_model, job, self.files, plan, rows.facts, None)
        about = rows.facts, recipe.system, self.group, job.scratch, again, self.seeing
        return method_of(recipe).trainer_class()(
            Setup(plan, self._schedule, *about, self._picture, self._eval_sources()),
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

    def _picture(self, name: str) -> Picture:
        return Picture(name, self.job.storage.attempt.run.images.parent / name)

    def _eval_sources(self) -> list[int]:
        """Only supervised tuning scores a row alike whatever rows share its step."""
        recipe = self.job.recipe
        if len(eval_sources(recipe) or recipe.data) == 1 or not method_of(recipe).is_supervised:
            return []
        ends = list(accumulate(source.rows for source in self.job.facts.sources))
        return [bisect_right(ends, number) + 1 for number in self.rows.held_out_numbers]

"""Training from the start or a checkpoint: reporting, saving, stopping and keeping the best."""

import math
import shutil
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ftmagic.engine.batches import steps_in
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.host.scratch import receive_code
from ftmagic.messages import FtmagicError
from ftmagic.models import loading
from ftmagic.models.device import memory_in_use
from ftmagic.models.libraries import reading_any_numpy
from ftmagic.preflight.checks.watchdog import Watchdog, too_few_applied
from ftmagic.recipe.derived import is_save_due, lora_of, method_of
from ftmagic.records.checkpoints import Checkpoint
from ftmagic.records.events import Began, Evaluated, Kept, Samples, Step, is_out_of_patience, ranked
from ftmagic.records.files import copy_once
from ftmagic.runs.worker.job import Job, StopRequested
from ftmagic.runs.worker.scorer import DecoderScorer

# Without its usual ending, by which a server would take it for a part of the model.
_FILE = "best-weights"

_SAMPLE_SECONDS, _MOST_REWARDS = 15, 1000


class BestCheckpoint:
    def __init__(self, trainer: BaseTrainer, job: Job, resumed: Path | None) -> None:
        assert job.facts.scoring
        self._trainer, self._job, self._scoring = trainer, job, job.facts.scoring
        self._path = job.scratch / _FILE
        if resumed and (resumed / _FILE).exists():
            (resumed / _FILE).replace(self._path)

    def note_evaluation(self) -> bool:
        """Sets the weights aside if they are the best. Returns whether patience has run out."""
        state, trainer = self._job.state, self._trainer
        if not (points := ranked(state.held_out, self._scoring.metric)):
            return False
        step, best = trainer.state.global_step, points[0].step
        if best == step and self._scoring.keeps_best and trainer.setup.group.rank == 0:
            self._path.unlink(missing_ok=True)
            if step < trainer.state.max_steps:
                weights = {name: each.detach() for name, each in self._trained().items()}
                save_file(weights, self._path, {"step": str(step)})
        return is_out_of_patience(points, self._job.recipe.patience)

    def add_to(self, checkpoint: Path) -> None:
        if self._path.exists():
            shutil.copyfile(self._path, checkpoint / _FILE)

    @torch.no_grad()
    def restore(self) -> int:
        """Returns the step of the weights that the model then has."""
        if not self._path.exists():
            return int(self._trainer.state.global_step)
        with safe_open(self._path, "pt") as best:
            for name, each in self._trained().items():
                each.copy_(best.get_tensor(name))
            return int(best.metadata()["step"])

    def _trained(self) -> dict[str, torch.nn.Parameter]:
        return {name: p for name, p in self._trainer.model.named_parameters() if p.requires_grad}


class Progress(TrainerCallback):
    def __init__(self, trainer: BaseTrainer, job: Job, best_checkpoint: BestCheckpoint) -> None:
        self._best = best_checkpoint
        self._trainer, self._job, self._group = trainer, job, trainer.setup.group
        self._watchdog, self._sampled_at = (
            Watchdog(may_idle=method_of(job.recipe).samples),
            -math.inf,
        )
        self._parameters = [p for p in trainer.model.parameters() if p.requires_grad]
        self._saved_at = time.monotonic()
        earlier = job.state.steps[-1] if job.state.steps else None
        self._began = time.monotonic() - (earlier.seconds if earlier else 0)
        trainer.tokens_seen = earlier.tokens if earlier else 0
        self._gradient_norm = self._loss_scale = 0.0
        self.is_stopped = False

    def on_pre_optimizer_step(self, *args: object, **_: object) -> None:
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        if not self._trainer.is_sharded:
            self._gradient_norm = float(torch.nn.utils.get_total_norm(gradients))
        if scaler := self._trainer.accelerator.scaler:
            self._loss_scale = scaler.get_scale()

    def _scaler_metrics(self) -> dict[str, float]:
        """The loss scaler's figures of the optimizer step just taken.

        Empty without a loss scaler.
        """
        accelerator = self._trainer.accelerator
        if scaler := accelerator.scaler:
            # accelerate misses a fused optimizer's skip, but the scale falls at every one.
            is_skipped = scaler.get_scale() < self._loss_scale
            return {"loss_scale": self._loss_scale, "skipped": float(is_skipped)}
        if self._trainer.args.fp16:  # DeepSpeed has a scaler of its own
            return {"skipped": float(accelerator.optimizer_step_was_skipped)}
        return {}

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if state.global_step >= state.max_steps or control.should_training_stop:
            control.should_evaluate = args.eval_strategy != "no"
            return
        unsaved = time.monotonic() - self._saved_at
        is_due = is_save_due(self._job.recipe, state.global_step, unsaved)
        self.is_stopped, is_due = self._group.broadcast((self._job.should_stop, is_due))
        has_a_part = self._group.rank == 0 or self._trainer.is_sharded
        control.should_save = has_a_part and (is_due or self.is_stopped)
        if self.is_stopped:
            control.should_training_stop, control.should_evaluate = True, False

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **_: object,
    ) -> None:
        """The trainer logs before it evaluates and saves, so a bad step is never saved."""
        if "loss" not in logs:
            return
        # Not from `logs`, where older trainers round the loss to four places.
        metrics = self._trainer.last_metrics | self._scaler_metrics()
        step = Step(
            step=state.global_step,
            loss=metrics.pop("loss"),
            metrics=metrics,
            seconds=time.monotonic() - self._began,
            epoch=state.epoch,
            learning_rate=logs["learning_rate"],
            grad_norm=logs.get("grad_norm"),
            tokens=self._trainer.tokens_seen,
            memory_bytes=memory_in_use(args.device),
            at=time.time(),
        )
        self._job.events.record(step)
        is_due = step.seconds - self._sampled_at >= _SAMPLE_SECONDS or step.step == state.max_steps
        if is_due and (samples := self._trainer.last_samples):
            self._sampled_at = step.seconds
            self._job.events.record(Samples(step=step.step, completions=samples))
        if self._trainer.is_sharded:  # only the library sees the whole gradient
            self._gradient_norm = 1.0 if step.grad_norm is None else step.grad_norm
        fault = self._watchdog.judge(
            step.step, step.loss, self._gradient_norm, "skipped" in metrics
        )
        if step.step >= state.max_steps:
            fault = fault or too_few_applied(self._job.state)
        if fault:
            raise FtmagicError(fault.message, fault.fix, id=fault.id)
        if control.should_evaluate:
            self._job.begin("evaluating")

    def on_train_begin(self, args: TrainingArguments, *others: object, **_: object) -> None:
        if args.eval_on_start:
            self._job.begin("evaluating")

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: dict[str, float],
        **_: object,
    ) -> None:
        own = {name.removeprefix("eval_"): value for name, value in metrics.items()}
        loss = own.pop("loss", None)
        step, rewards = state.global_step, self._trainer.last_rewards[:_MOST_REWARDS]
        point = Evaluated(step=step, loss=loss, metrics=own, rewards=rewards, at=time.time())
        self._job.events.record(point.model_copy(update={"test": self._on_the_test_rows(step)}))
        if self._best.note_evaluation():
            control.should_training_stop, control.should_save = True, False
        self._job.begin("training")

    def _on_the_test_rows(self, step: int) -> Evaluated | None:
        """Taken at each evaluation, since the weights of the start and the best are not kept."""
        trainer = self._trainer
        if not (rows := trainer.setup.test_dataset):
            return None
        metrics = trainer.score(steps_in(rows, trainer.plan.batch_size))
        return Evaluated(step=step, metrics=metrics, rewards=trainer.last_rewards[:_MOST_REWARDS])

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        job, staged = self._job, Path(args.output_dir, f"checkpoint-{state.global_step}")
        if self._trainer.is_sharded:
            self._group.all_gather("written")
        if self._group.rank:
            return
        with job.checkpointing(staged, state.global_step):
            self._best.add_to(staged)
        self._saved_at = time.monotonic()


def train(
    job: Job, trainer: BaseTrainer, checkpoint: Checkpoint | None, scorer: DecoderScorer
) -> Path:
    """Gives the local folder of the trained weights. After a stop it raises `StopRequested`."""
    scratch, group = job.scratch, trainer.setup.group
    trainer.before_training(job.stoppable("scoring"))
    if group.broadcast(job.should_stop):
        raise StopRequested
    resumed = _fetch(job, trainer, checkpoint) if checkpoint else None
    job.events.record(Began(step=checkpoint.step if checkpoint else 0))
    job.begin("training")
    if checkpoint:  # a stop passes over the evaluation that is due at its step
        is_due = trainer.args.eval_strategy == "steps" and scorer.is_due(checkpoint.step)
        was_made = any(each.step == checkpoint.step for each in job.state.held_out)
        trainer.args.eval_on_start = is_due and not was_made
    trainer.more_scores, best_checkpoint = scorer.watched, BestCheckpoint(trainer, job, resumed)
    progress = Progress(trainer, job, best_checkpoint)
    for callback in (*receive_code(scratch, "callbacks").values(), progress):
        trainer.add_callback(callback)
    with reading_any_numpy():
        trainer.train(resume_from_checkpoint=resumed and str(resumed))
    if progress.is_stopped:
        raise StopRequested

    job.begin("saving")
    job.storage.assert_still_in_charge()
    job.events.record(Kept(step=best_checkpoint.restore()), at_once=True)
    if group.rank == 0:
        shutil.rmtree(job.scratch / "adapter", ignore_errors=True)  # another candidate's
    trainer.save_model(str(scratch / "adapter"))
    return scratch / "adapter"


def _fetch(job: Job, trainer: BaseTrainer, checkpoint: Checkpoint) -> Path:
    """safetensors maps its files into memory, which a mount may refuse."""
    copy_once(checkpoint.path, local := job.scratch / "resumed")
    if trainer.accelerator.scaler is None:  # Trainer would load it all the same
        (local / "scaler.pt").unlink(missing_ok=True)
    if lora_of(job.recipe) and not trainer.is_sharded:  # Trainer would not mind a misfit
        loading.load_trained_weights(trainer.model, local)
    return local

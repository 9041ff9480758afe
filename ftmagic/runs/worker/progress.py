"""The callback that reports and watches each step, saves checkpoints, and stops when asked."""

import math
import shutil
import time
from pathlib import Path

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ftmagic.engine.trainer import BaseTrainer
from ftmagic.messages import FtmagicError
from ftmagic.models.device import memory_in_use
from ftmagic.preflight.checks.watchdog import Watchdog, too_few_applied
from ftmagic.recipe.derived import method_of, save_interval
from ftmagic.records.events import Evaluated, Samples, Saved, Step
from ftmagic.runs.worker.job import Job
from ftmagic.runs.worker.keeping import Keeper

_SAMPLE_SECONDS, _MOST_REWARDS = 15, 1000


class Progress(TrainerCallback):
    def __init__(self, trainer: BaseTrainer, job: Job, keeper: Keeper) -> None:
        self._keeper = keeper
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
        """Of the optimizer step just taken. Empty without a loss scaler."""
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
        steps, seconds = save_interval(self._job.recipe)
        is_late = seconds and time.monotonic() - self._saved_at >= seconds
        is_due = bool(is_late or (steps and state.global_step % steps == 0))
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
        self._job.events.record(
            Evaluated(step=step, loss=loss, metrics=own, rewards=rewards, at=time.time())
        )
        if self._keeper.note_evaluation():
            control.should_training_stop, control.should_save = True, False
        self._job.begin("training")

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        job, staged = self._job, Path(args.output_dir, f"checkpoint-{state.global_step}")
        if self._trainer.is_sharded:
            self._group.all_gather("written")
        if self._group.rank:
            return
        job.storage.assert_still_in_charge()
        # Written at once, so that the history up to a checkpoint is never lost with a worker.
        job.begin("checkpointing")
        self._keeper.add_to(staged)
        job.storage.save_checkpoint(staged, state.global_step)
        shutil.rmtree(staged)
        self._saved_at = time.monotonic()
        job.events.record(Saved(step=state.global_step))
        job.begin("training")

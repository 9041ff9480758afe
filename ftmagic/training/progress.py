"""The callback that reports each update, and ends training when asked to."""

import math
import time
from typing import Any

from transformers import TrainerCallback

from ftmagic.records.errors import FtmagicError
from ftmagic.records.events import HeldOut, Step
from ftmagic.training.journal import Journal
from ftmagic.training.sft import UpdateTrainer


class Progress(TrainerCallback):
    def __init__(self, trainer: UpdateTrainer, journal: Journal) -> None:
        self._trainer, self._journal = trainer, journal
        self._began = time.monotonic()
        self.stopped_early = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_evaluate = args.eval_strategy != "no"
        elif self._journal.should_stop:
            self.stopped_early = control.should_training_stop = True
            control.should_evaluate = False

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        if "loss" not in logs:
            return
        step = Step(
            step=state.global_step,
            loss=self._trainer.last_loss,
            seconds=time.monotonic() - self._began,
            epoch=state.epoch,
            learning_rate=logs["learning_rate"],
            grad_norm=logs.get("grad_norm"),
            tokens=self._trainer.tokens_seen,
        )
        self._journal.record(step, at_once=control.should_evaluate)
        # A scaler throws such a step away. Without one, the adapters are NaN from here on.
        if not math.isfinite(step.loss) and self._trainer.accelerator.scaler is None:
            raise FtmagicError(
                f"The loss became {step.loss} at update {step.step}.",
                "Lower `learning_rate`, or set `precision: fp32`.",
                id="loss-not-finite",
            )

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        self._journal.record(HeldOut(step=state.global_step, loss=metrics["eval_loss"]))

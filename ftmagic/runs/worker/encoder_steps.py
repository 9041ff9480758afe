"""An encoder's steps in the worker: reporting, evaluating, saving and keeping the best."""

import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ftmagic.engine.encoder_training import EncoderTrainer
from ftmagic.inference.evaluator import Evaluator
from ftmagic.inference.intervals import score_of
from ftmagic.messages import FtmagicError
from ftmagic.models.device import memory_in_use
from ftmagic.preflight.checks.watchdog import Watchdog, too_few_applied
from ftmagic.preflight.planning.scoring import steps_between_evaluations
from ftmagic.recipe.derived import is_save_due
from ftmagic.records.events import Evaluated, Kept, Step, is_out_of_patience, ranked
from ftmagic.runs.worker.job import Job, StopRequested
from ftmagic.runs.worker.scorer import IsBehind
from ftmagic.serving.predictor import Prediction

_BEST = "best-weights"


class EncoderSteps:
    def __init__(
        self,
        job: Job,
        trainer: EncoderTrainer,
        evaluator: Evaluator | None,
        is_behind: IsBehind = lambda *_: None,
    ) -> None:
        assert job.facts.scoring
        self._job, self._trainer, self._evaluator = job, trainer, evaluator
        self._is_behind, self._scoring = is_behind, job.facts.scoring
        self._best: dict[str, torch.Tensor] = {}
        self._answers: list[Prediction] = []

    def train(self, resumed: Path | None) -> None:
        """Raises `StopRequested` once it has saved."""
        job, trainer, watchdog = self._job, self._trainer, Watchdog(may_idle=True)
        total, every = trainer.plan.updates, steps_between_evaluations(trainer.plan)
        if resumed:
            trainer.resume(resumed)
            self._best = load_file(resumed / _BEST) if (resumed / _BEST).exists() else {}
        elif self._evaluator:
            job.events.record(self.evaluate()[0])
        job.begin("training")
        began = time.monotonic() - (job.state.steps[-1].seconds if job.state.steps else 0)
        saved_at = time.monotonic()
        for figures in trainer.steps():
            step = self._recorded(figures, time.monotonic() - began)
            fault = watchdog.judge(step.step, step.loss, step.grad_norm or 0, "skipped" in figures)
            if fault := fault or (too_few_applied(job.state) if step.step == total else None):
                raise FtmagicError(fault.message, fault.fix, id=fault.id)
            is_due = self._evaluator and (step.step == total or not step.step % every)
            if (is_due and self._has_lost_patience()) or step.step == total:
                break
            stops = job.should_stop
            if stops or is_save_due(job.recipe, step.step, time.monotonic() - saved_at):
                self._save()
                saved_at = time.monotonic()
            if stops:
                raise StopRequested
        job.events.record(Kept(step=self._keep()), at_once=True)

    def evaluate(self) -> tuple[Evaluated, list[Prediction]]:
        evaluator, classifier = self._evaluator, self._trainer.classifier
        assert evaluator
        task, rows = evaluator.task, evaluator.examples
        (loss, answers), metrics = self._trainer.objective.evaluate(classifier, rows), {}
        if self._scoring.metric != "loss":
            metrics[self._scoring.metric] = evaluator.main.of(
                evaluator.main.count(task, answers, rows)
            )
        about = {"step": self._trainer.step, "loss": loss, "at": time.time()}
        return Evaluated(**about, metrics=metrics), answers

    def _recorded(self, figures: dict[str, float], seconds: float) -> Step:
        trainer, own = self._trainer, ("loss", "learning_rate", "grad_norm")
        step = Step(
            **{name: figures[name] for name in own},
            metrics={name: each for name, each in figures.items() if name not in own},
            step=trainer.step,
            seconds=seconds,
            epoch=trainer.step / trainer.plan.updates_per_epoch,
            tokens=trainer.tokens_seen,
            memory_bytes=memory_in_use(trainer.device),
            at=time.time(),
        )
        self._job.events.record(step)
        return step

    def _has_lost_patience(self) -> bool:
        """Evaluates, and sets the weights aside if they are the best."""
        job, trainer = self._job, self._trainer
        point, self._answers = self.evaluate()
        job.events.record(point)
        self._is_behind(trainer.step / trainer.plan.updates, self._answers)
        points = ranked(job.state.held_out, self._scoring.metric)
        if points[0].step == trainer.step and self._scoring.keeps_best:
            self._best = trainer.weights()
        return is_out_of_patience(points, job.recipe.patience)

    def _keep(self) -> int:
        """The step whose weights the model then has.

        An encoder mostly ends at its best, so unless asked it goes back only for a gain that is
        more than the score's standard error.
        """
        job, evaluator, last = self._job, self._evaluator, self._trainer.step
        if not (evaluator and self._best):
            return last
        best, name = ranked(job.state.held_out, self._scoring.metric)[0], self._scoring.metric
        if job.recipe.keep == "auto" and not job.recipe.patience and name in best.metrics:
            counts = evaluator.main.count(evaluator.task, self._answers, evaluator.examples)
            score = score_of(evaluator.main, counts)
            if not abs(best.metrics[name] - score.value) > (score.high - score.low) / 4:
                return last
        self._trainer.put_back(self._best)
        return best.step

    def _save(self) -> None:
        staged = self._job.scratch / f"checkpoint-{self._trainer.step}"
        with self._job.checkpointing(staged, self._trainer.step):
            self._trainer.save(staged)
            if self._best:
                save_file(self._best, staged / _BEST)

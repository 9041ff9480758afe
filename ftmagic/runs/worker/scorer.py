"""Scoring in the worker: the main metric as training goes, and all scores once it has ended."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from ftmagic.data.questions import evaluation_questions, some_of, training_questions
from ftmagic.engine.decoding.decoder import BatchSize
from ftmagic.engine.rng import rng_state_kept
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.host.diagnosis.explain import explain_failure
from ftmagic.host.handed_code import receive_code
from ftmagic.inference.predictor import Predictor, model_to_answer
from ftmagic.inference.scoring.examining import Examination
from ftmagic.inference.scoring.kinds import Text, kind_of_answers
from ftmagic.inference.scoring.metrics import METRICS, Metric
from ftmagic.inference.scoring.own_metrics import metric_of
from ftmagic.inference.scoring.scorecard import summary_of
from ftmagic.recipe.derived import method_of
from ftmagic.records.data import Data
from ftmagic.records.errors import FtmagicError
from ftmagic.records.events import Evaluated, Scored
from ftmagic.records.findings import Finding
from ftmagic.records.scores import ANSWERED_AT_ONCE, Answers, Scores
from ftmagic.runs.worker.job import Job, StopRequested

_ROWS_TRIED = 2


class Scorer:
    def __init__(self, job: Job, data: Data) -> None:
        self._job, recipe, self._kind = job, job.recipe, Text([])
        self._metrics: dict[str, Metric] = {}
        self.answers: Answers | None = None
        self.failures: list[Finding] = []
        is_answering = method_of(recipe).is_supervised and data.conversations
        if not (is_answering or isinstance(recipe.metrics, tuple) or recipe.answers != "auto"):
            return
        facts = job.state.facts.model_copy(update={"data": data})
        training = training_questions(job.storage.attempt.run, facts, method_of(recipe).rows)
        self._kind = kind_of_answers(training, recipe.answers)
        if isinstance(recipe.metrics, tuple):
            own = iter(receive_code(job.scratch, "metrics").items())
            for label in (each.label for each in recipe.metrics):
                name, function = (label, None) if label in METRICS else next(own)
                self._metrics[name] = metric_of(function, name) if function else METRICS[name]
        elif recipe.metrics == "auto":
            self._metrics = {name: METRICS[name] for name in self._kind.metrics}
        self.answers = self._kind.study(list(self._metrics))

    def prepare(self, trainer: BaseTrainer) -> None:
        """A metric that fails does so here, before any step."""
        job, facts = self._job, self._job.state.facts
        assert facts.scoring and facts.model and facts.data  # noqa: PT018
        self._trainer, self._scoring, self._examination = trainer, facts.scoring, None
        if not (facts.scoring.rows and self._metrics) or trainer.setup.group.rank:
            return
        tokenizer = trainer.processing_class
        self._tuned = Predictor(
            *(trainer.model, tokenizer, facts.data, facts.model.context),
            partial(model_to_answer, job.recipe, facts, tokenizer),
            BatchSize(ANSWERED_AT_ONCE),
            seeing=trainer.setup.seeing,
        )
        every = evaluation_questions(job.storage.attempt.run, facts, method_of(job.recipe).rows)
        asked = some_of(every, facts.scoring.rows)
        with self._guarded():
            self._examination = Examination.of(self._tuned, self._kind, asked, self._metrics)
        tried = self._examination.questions[:_ROWS_TRIED] if self._examination else []
        with rng_state_kept(trainer.args.device):
            for metric in self._metrics.values() if tried else ():
                metric.count([each.reference or "An answer." for each in tried], tried)

    def let_go(self) -> None:
        """Of a model that is given up before training, and of what went wrong with it."""
        vars(self).pop("_tuned", None)
        self.failures = []

    def is_due(self, step: int, every: int = 1) -> bool:
        args = self._trainer.args
        steps = args.eval_steps or 1
        return not step % (math.ceil(steps * args.max_steps if steps < 1 else steps) * every)

    def watched(self) -> dict[str, float]:
        """The main metric, where this evaluation is one that has it."""
        trainer, every, scores = self._trainer, self._scoring.every, {}
        step, is_by_steps = trainer.state.global_step, trainer.args.eval_strategy == "steps"
        is_last = step == trainer.state.max_steps or trainer.control.should_training_stop
        is_due = step and every and (is_last or not is_by_steps or self.is_due(step, every))
        if is_due and self._examination:
            with self._guarded(), self._answering() as tuned:
                scores = {self._scoring.metric: self._examination.main_score(tuned)}
        return trainer.setup.group.broadcast(scores)

    def close(self) -> None:
        """The adapter is saved by now, so a stop only leaves the run without scores."""
        job, state = self._job, self._job.state
        with suppress(StopRequested), self._guarded():
            if not (scores := self._of_the_answers() or self._of_the_method()):
                return
            if state.candidates or self._scoring.keeps_best:
                chosen = "candidate" if state.candidates else "step"
                why = f"these rows also chose the {chosen}, so unseen ones may score a little lower"
                remarks = [*scores.summary.remarks, ("Optimistic", why)]
                summary = scores.summary.model_copy(update={"remarks": remarks})
                scores = scores.model_copy(update={"summary": summary})
            job.storage.write(lambda: job.storage.attempt.run.write_scores(scores))
            job.events.record(Scored(summary=scores.summary, at=time.time()))

    def _of_the_answers(self) -> Scores | None:
        if not self._examination:
            return None
        state, trainer = self._job.state, self._trainer
        self._job.begin("answering")
        if not state.held_out or state.held_out[-1].step != state.kept_step:
            trainer.greedy_answers.clear()  # which other weights gave
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.release_memory()
        self._tuned.progress = self._job.stoppable("answering")
        with self._answering() as tuned:
            return self._examination.scores(tuned)

    def _of_the_method(self) -> Scores | None:
        state, method = self._job.state, method_of(self._job.recipe)
        points, data = {each.step: each for each in state.held_out}, state.facts.data
        assert data
        if method.is_supervised or self._job.recipe.metrics == "none":
            return None
        steps = {"tuned": state.kept_step, "base": 0}
        sides: dict[str, Evaluated] = {side: points[n] for side, n in steps.items() if n in points}
        if len(sides) < len(steps):
            return None
        metric = Metric(lambda *_: np.empty(0), is_share=method.judged_by == "accuracy")
        counts = {
            side: {
                method.metric: np.array(
                    [(n, 1) for n in method.row_scores(at, data.eval_rows)], float
                )
            }
            for side, at in sides.items()
        }
        summary = summary_of(method.learns_from, {method.metric: metric}, counts)
        return Scores(summary=summary.model_copy(update={"remarks": [("Base", method.base_words)]}))

    @contextmanager
    def _answering(self) -> Iterator[Predictor]:
        trainer, tuned = self._trainer, self._tuned
        tuned.known = trainer.greedy_answers
        tuned.sees_once = "image_features" in trainer.techniques
        with trainer.decoding(), rng_state_kept(trainer.args.device):
            yield tuned

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A score is never worth the run. The first failure is told once that has ended."""
        try:
            yield
        except StopRequested:
            raise
        except Exception as error:
            known = error.findings if isinstance(error, FtmagicError) else []
            cause = known[0] if known else explain_failure(error, in_recipe=True)
            told = {
                "id": "scoring-failed",
                "level": "warning",
                "message": f"Training went on, but a score is missing. {cause.message}",
            }
            self.failures = self.failures or [cause.model_copy(update=told)]

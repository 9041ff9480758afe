"""Scoring in the worker: the main metric as training goes, and all scores once it has ended."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import numpy as np

from ftmagic.data.examples import evaluation_examples, some_of, training_sample
from ftmagic.engine.restoring import rng_state_kept
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.host.diagnosis.explain import explain_failure
from ftmagic.host.scratch import receive_code
from ftmagic.inference.evaluator import Evaluator, summary_of
from ftmagic.inference.tuned_model import TunedModel, model_to_answer, prompt_format
from ftmagic.messages import Finding, FtmagicError
from ftmagic.models.description import widest_padding
from ftmagic.models.merging import unpacked
from ftmagic.recipe.derived import method_of
from ftmagic.records.data import Data
from ftmagic.records.events import Evaluated, Scored
from ftmagic.records.scores import ANSWERED_AT_ONCE, Answers, Scores, scale_of
from ftmagic.runs.stages import task_of
from ftmagic.runs.worker.job import Job, StopRequested
from ftmagic.serving.decoder_predictor import DecoderPredictor
from ftmagic.serving.decoding import BatchLimits
from ftmagic.serving.outputs import output_of
from ftmagic.serving.predictor import Predictor
from ftmagic.tasks.kinds import KINDS
from ftmagic.tasks.metrics import METRICS, Metric, metric_of

_ROWS_TRIED = 2


class Scorer:
    def __init__(self, job: Job, data: Data) -> None:
        self._job, recipe, folder = job, job.recipe, job.storage.attempt.run
        self._metrics: dict[str, Metric] = {}
        self.answers: Answers | None = None
        self.failures: list[Finding] = []
        self._answered_at: int | None = None
        facts = job.state.facts.model_copy(update={"data": data})
        self.task = task_of(job.history, facts)
        is_answering = method_of(recipe).is_supervised and data.conversations
        if not (is_answering or isinstance(recipe.metrics, tuple) or recipe.answers != "auto"):
            return
        self._training = training_sample(folder, facts, method_of(recipe).rows)
        if isinstance(recipe.metrics, tuple):
            own = iter(receive_code(job.scratch, "metrics").items())
            for label in (each.label for each in recipe.metrics):
                name, function = (label, None) if label in METRICS else next(own)
                self._metrics[name] = metric_of(function, name) if function else METRICS[name]
        elif recipe.metrics == "auto":
            self._metrics = {name: METRICS[name] for name in self.task.metrics}
        self.answers = KINDS[self.task.kind].faults(self.task, self._training, list(self._metrics))

    def prepare(self, trainer: BaseTrainer) -> None:
        """A metric that fails does so here, before any step."""
        job, facts = self._job, self._job.facts
        assert facts.scoring
        self._trainer, self._scoring, self._evaluator = trainer, facts.scoring, None
        if not (facts.scoring.rows and self._metrics) or trainer.setup.group.rank:
            return
        model, tokenizer, context = trainer.model, trainer.processing_class, facts.model.context
        self._tuned = TunedModel(
            *(model, tokenizer, prompt_format(facts.data, context)),
            BatchLimits(widest_padding(model, context, bool(facts.data.images)), ANSWERED_AT_ONCE),
            images=trainer.setup.image_features,
            data=facts.data,
            load_base=partial(model_to_answer, job.recipe, facts, tokenizer),
        )
        every = evaluation_examples(job.storage.attempt.run, facts, method_of(job.recipe).rows)
        asked = some_of(every, facts.scoring.rows)
        with self._guarded():
            self._predictor = DecoderPredictor(
                self._tuned, output_of(self.task), self.task.reasons_first
            )
            self._evaluator = Evaluator.of(self.task, asked, self._predictor, self._metrics)
        tried = self._evaluator.examples[:_ROWS_TRIED] if self._evaluator else []
        with rng_state_kept(trainer.args.device):
            for metric in self._metrics.values() if tried else ():
                metric.count([each.reference or "An answer." for each in tried], tried)

    def let_go(self) -> None:
        """Forget a model that is given up before training, and what went wrong with it."""
        for name in ("_tuned", "_predictor"):
            vars(self).pop(name, None)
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
        if is_due and self._evaluator:
            with self._guarded(), self._decoding():
                self._predictor.remember(trainer.greedy_answers)
                self._answered_at = step
                scores = {self._scoring.metric: self._evaluator.main_score(self._predictor)}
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
        if not self._evaluator:
            return None
        trainer, base = self._trainer, self._tuned.base_predictor(self.task)
        self._job.begin("answering")
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.release_memory()
        self._tuned.progress = self._job.stoppable("answering")
        with self._decoding():
            return self._evaluator.scores(self._closing_predictor(), base, self._training)

    @contextmanager
    def _closing_predictor(self) -> Iterator[Predictor]:
        """`predict`'s own. A label is asked again, since its confidence is stored."""
        is_known = self._answered_at == self._job.state.kept_step and not self.task.label_counts
        self._predictor.known = self._predictor.known if is_known else None
        # Merged weights would not stay within a limit that the user has set.
        with (
            unpacked(self._tuned.model)
            if self._job.recipe.memory_limit == "auto"
            else nullcontext()
        ):
            yield self._predictor

    def _of_the_method(self) -> Scores | None:
        state, method = self._job.state, method_of(self._job.recipe)
        points, data = {each.step: each for each in state.held_out}, self._job.facts.data
        if method.is_supervised or self._job.recipe.metrics == "none":
            return None
        steps = {"tuned": state.kept_step, "base": 0}
        sides: dict[str, Evaluated] = {side: points[n] for side, n in steps.items() if n in points}
        if len(sides) < len(steps):
            return None
        metric = Metric(lambda *_: np.empty(0), scale=scale_of(method.judged_by))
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
    def _decoding(self) -> Iterator[None]:
        trainer = self._trainer
        self._tuned.reuses_features = "image_features" in trainer.techniques
        with trainer.decoding(), rng_state_kept(trainer.args.device):
            yield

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

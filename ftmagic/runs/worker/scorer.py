"""Scoring in the worker: the main metric as training goes, and all scores once it has ended."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ftmagic.data.examples import (
    evaluation_examples,
    some_of,
    training_sample,
    validation_examples,
)
from ftmagic.engine.restoring import rng_state_kept
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.host.diagnosis.explain import explain_failure
from ftmagic.host.scratch import receive_code
from ftmagic.inference.evaluator import Evaluator, answers_of
from ftmagic.inference.tuned_model import TunedModel, load_saved, model_to_answer, prompt_format
from ftmagic.messages import Finding, FtmagicError
from ftmagic.models.description import longest_packed_row
from ftmagic.models.merging import unpacked
from ftmagic.recipe.derived import method_of
from ftmagic.records.data import Data
from ftmagic.records.events import Ended, Scored
from ftmagic.records.scores import ANSWERED_AT_ONCE, Answers, Scores, metric_name
from ftmagic.runs.closing import (
    as_closing,
    closing_evaluator,
    closing_examples,
    scores_of_the_method,
)
from ftmagic.runs.stages import task_of
from ftmagic.runs.worker.job import Job, StopRequested
from ftmagic.serving.decoder_predictor import DecoderPredictor
from ftmagic.serving.decoding import BatchLimits
from ftmagic.serving.outputs import output_of
from ftmagic.serving.predictor import Prediction, Predictor, Recorded
from ftmagic.tasks.kinds import KINDS, is_imbalanced
from ftmagic.tasks.metrics import METRICS, Counts, Metric, metric_of, why_unfit

IsBehind = Callable[[float, list[Prediction]], None]
"""Is told the share of the steps that are done, and the answers. It raises to end the training."""

_ROWS_TRIED, _POLL_SECONDS = 2, 0.2


class Scorer:
    def __init__(self, job: Job, data: Data) -> None:
        self._job, recipe, folder = job, job.recipe, job.storage.attempt.run
        self.metrics: dict[str, Metric] = {}
        self.answers: Answers | None = None
        self.failures: list[Finding] = []
        facts = job.state.facts.model_copy(update={"data": data})
        self.task = task_of(job.history, facts)
        is_answering = method_of(recipe).is_supervised and data.conversations
        if not (is_answering or isinstance(recipe.metrics, tuple) or recipe.answers != "auto"):
            return
        sample = training_sample(folder, facts, method_of(recipe).rows)
        if isinstance(recipe.metrics, tuple):
            own = iter(receive_code(job.scratch, "metrics").items())
            for label in (each.label for each in recipe.metrics):
                name, function = (label, None) if label in METRICS else next(own)
                name = name if function else metric_name(name, "agreement" in self.task.metrics)
                self.metrics[name] = self._own(function, name) if function else METRICS[name]
        elif recipe.metrics == "auto":
            self.metrics = {name: METRICS[name] for name in self.task.metrics}
        answers, counts = (
            KINDS[self.task.kind].faults(self.task, sample, [*self.metrics]),
            self.task.label_counts,
        )
        more: dict[str, object] = {"unfit": why_unfit(self.metrics, self.task, sample)}
        if self.task.kind == "label" and is_imbalanced(counts):
            more["commonest_share"] = max(counts.values()) / sum(counts.values())
            more["rare_weight"] = max(self.task.label_weights.values(), default=1)
        self.answers = answers.model_copy(update=more)

    def _own(self, function: Callable[..., list[float | None]], name: str) -> Metric:
        """The user's function runs in a thread, so that one which hangs cannot hold up a stop."""
        metric = metric_of(function, name)

        def count(*arguments: object) -> Counts:
            result = Future[Counts]()

            def call() -> None:
                try:
                    result.set_result(metric.count(*arguments))  # type: ignore[arg-type]
                except BaseException as error:
                    result.set_exception(error)

            threading.Thread(target=call, daemon=True).start()
            while wait([result], _POLL_SECONDS).not_done:
                if self._job.should_stop:
                    raise StopRequested
            return result.result()

        return replace(metric, count=count)

    def leave_out_embeddings(self) -> None:
        """Frozen embeddings are no baseline for a run that is one, or that has tried them."""
        kept = tuple(name for name in self.task.baselines if name != "embeddings")
        self.task = replace(self.task, baselines=kept)

    def finish_with(self, folder: Path) -> Ended:
        """Store the model in this local folder as the run's, and score it as `predict` loads it."""

        def scores() -> Scores | None:
            if not (self.metrics and job.facts.data.test_rows):
                return None
            job.begin("answering")
            saved = load_saved(folder, job.recipe, job.facts, job.manifest.created)
            saved.progress = job.stoppable("answering")
            models = saved.predictor(self.task), saved.base_predictor(self.task)
            return self._closing_scores(saved.plain_predictor(), *models)

        (job := self._job).begin("saving")
        job.storage.assert_still_in_charge()
        job.storage.save_adapter(folder)
        return self._ended(scores)

    def _ended(self, take_scores: Callable[[], Scores | None]) -> Ended:
        """The model is saved by now. After a stop, whoever asks for the scores takes them."""
        job = self._job
        with suppress(StopRequested), self._guarded():
            if taken := take_scores():
                scores = as_closing(taken, job.state)
                job.storage.write(lambda: job.storage.attempt.run.write_scores(scores))
                job.events.record(Scored(summary=scores.summary, at=time.time()))
        adapter = job.storage.attempt.run.adapter.name
        return Ended(status="finished", adapter=adapter, failures=self.failures)

    def _closing_scores(
        self,
        judge: Predictor,
        tuned: AbstractContextManager[Predictor],
        base: AbstractContextManager[Predictor] | None,
    ) -> Scores:
        """`judge` tells which rows the model can take."""
        folder, facts, recipe = self._job.history.folder, self._job.facts, self._job.recipe
        examples = closing_examples(folder, facts, recipe)
        evaluator = closing_evaluator(self.task, examples, judge, self.metrics)
        training = training_sample(folder, facts, method_of(recipe).rows)
        scores = evaluator.scores(tuned, base, training, None, recipe.hub_endpoint)
        self._note(evaluator.failures)
        return scores

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A score is never worth the run. The first failure is told once that has ended."""
        try:
            yield
        except StopRequested:
            raise
        except Exception as error:
            known = error.findings if isinstance(error, FtmagicError) else []
            self._note(known or [explain_failure(error, in_recipe=True)])

    def _note(self, causes: list[Finding]) -> None:
        for cause in causes[:1]:
            message = f"Training went on, but a score is missing. {cause.message}"
            told = {"id": "scoring-failed", "level": "warning", "message": message}
            self.failures = self.failures or [cause.model_copy(update=told)]


class DecoderScorer(Scorer):
    """Asks the model inside its trainer."""

    _answered_at: int | None = None
    is_behind: IsBehind | None = None

    def prepare(self, trainer: BaseTrainer) -> None:
        """A metric that fails does so here, before any step."""
        job, facts = self._job, self._job.facts
        assert facts.scoring
        self._trainer, self._scoring, self._evaluator = trainer, facts.scoring, None
        if not (facts.scoring.rows and self.metrics) or trainer.setup.group.rank:
            return
        model, tokenizer, context = trainer.model, trainer.processing_class, facts.model.context
        self._tuned = TunedModel(
            *(model, tokenizer, prompt_format(facts.data, context)),
            BatchLimits(
                longest_packed_row(model, context, bool(facts.data.images)), ANSWERED_AT_ONCE
            ),
            images=trainer.setup.image_features,
            data=facts.data,
            load_base=partial(model_to_answer, job.recipe, facts, tokenizer),
        )
        watched = validation_examples if facts.data.validation_numbers else evaluation_examples
        every = watched(job.storage.attempt.run, facts, method_of(job.recipe).rows)
        asked = some_of(every, facts.scoring.rows)
        with self._guarded():
            self._predictor = DecoderPredictor(
                self._tuned, output_of(self.task), self.task.reasons_first
            )
            self._evaluator = Evaluator.of(self.task, asked, self._predictor, self.metrics)
        tried = self._evaluator.examples[:_ROWS_TRIED] if self._evaluator else []
        with rng_state_kept(trainer.args.device):
            for metric in self.metrics.values() if tried else ():
                metric.count(
                    self.task, [Prediction(it.reference or "An answer.") for it in tried], tried
                )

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
        answers: list[Prediction] = []
        step, is_by_steps = trainer.state.global_step, trainer.args.eval_strategy == "steps"
        is_last = step == trainer.state.max_steps or trainer.control.should_training_stop
        is_due = step and every and (is_last or not is_by_steps or self.is_due(step, every))
        if is_due and self._evaluator:
            # After a stop the trainer goes on to the end of a step, where it saves.
            with suppress(StopRequested), self._guarded(), self._decoding():
                needs_chances = self._scoring.metric == "average_precision"
                self._predictor.remember({} if needs_chances else trainer.greedy_answers)
                self._answered_at = step
                answers = answers_of(self._predictor, self._evaluator.examples)
                scores = {self._scoring.metric: self._evaluator.main_score(Recorded(answers))}
        if self.is_behind:
            self.is_behind(step / trainer.plan.updates, answers)
        return trainer.setup.group.broadcast(scores)

    def close(self) -> Ended:
        job = self._job
        return self._ended(
            lambda: self._of_the_answers() or scores_of_the_method(job.state, job.recipe)
        )

    def _of_the_answers(self) -> Scores | None:
        if not self._evaluator:
            return None
        job, trainer = self._job, self._trainer
        base = self._tuned.base_predictor(self.task, unpacks=self._may_unpack)
        job.begin("answering")
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.release_memory()
        self._tuned.progress = job.stoppable("answering")
        with self._decoding():
            return self._closing_scores(self._predictor, self._closing_predictor(), base)

    @contextmanager
    def _closing_predictor(self) -> Iterator[Predictor]:
        """`predict`'s own. A label is asked again, since its confidence is stored."""
        is_known = self._answered_at == self._job.state.kept_step and not self.task.label_counts
        self._predictor.known = self._predictor.known if is_known else None
        with unpacked(self._tuned.model) if self._may_unpack else nullcontext():
            yield self._predictor

    @property
    def _may_unpack(self) -> bool:
        """Dequantized weights would not stay within a limit that the user has set."""
        return self._job.recipe.memory_limit == "auto"

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        trainer = self._trainer
        self._tuned.reuses_features = "image_features" in trainer.techniques
        with trainer.decoding(), rng_state_kept(trainer.args.device):
            yield

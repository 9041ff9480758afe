"""One classifier in the worker: its facts and plan, and fitting or tuning it."""

import copy
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from scipy import sparse

from ftmagic.data.examples import evaluation_examples, some_of, validation_examples
from ftmagic.data.labelled import Labelled, as_encoded, epoch_of, prepare_labelled
from ftmagic.engine.encoder_training import EncoderTrainer
from ftmagic.host.diagnosis.explain import is_out_of_memory
from ftmagic.inference.evaluator import Evaluator
from ftmagic.messages import code, mistake, recipe_error
from ftmagic.models import hub
from ftmagic.models.device import hold_to
from ftmagic.models.encoders import describe_encoder, load_encoder
from ftmagic.preflight.planning.encoders import (
    encoder_rate,
    plan_classifier,
    scoring_of_a_classifier,
)
from ftmagic.preflight.planning.precision import can_run
from ftmagic.recipe.derived import keys_for_decoders, method_of, model_of
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checkpoints import Checkpoint
from ftmagic.records.data import Data
from ftmagic.records.events import Began, Ended, Evaluated, Kept
from ftmagic.records.facts import Device, Plan, Resume
from ftmagic.records.files import copy_once
from ftmagic.records.ladder import LINEAR_MODELS, ModelName
from ftmagic.records.model import Model
from ftmagic.runs.worker.attempts import newest_complete
from ftmagic.runs.worker.encoder_steps import EncoderSteps
from ftmagic.runs.worker.job import Job
from ftmagic.runs.worker.objectives import objective_of, untrained_head
from ftmagic.runs.worker.scorer import IsBehind, Scorer
from ftmagic.runs.worker.sweep import ShortRun, Sweep, averaged
from ftmagic.serving.classifier import Classifier, Head
from ftmagic.serving.encoder import Encoder
from ftmagic.serving.extractor import Extractor, Reader
from ftmagic.serving.features import Features, Matrix, Similarity, Tfidf
from ftmagic.serving.predictor import Example, Prediction, Recorded
from ftmagic.serving.reading import Reading, limited, tokenize
from ftmagic.serving.spans import Source
from ftmagic.tasks.heads import HeadFitter, name_examples
from ftmagic.tasks.kinds import KINDS

CLASSIFIED = ("label", "tags", "number")
_MOST_FITTED, _MOST_WATCHED, _CHUNK_ROWS = 50_000, 200, 512


@dataclass(frozen=True)
class Fitted:
    folder: Path
    """On local disk."""
    cross_validated: float | None = None
    """The main metric on training rows that were predicted by heads which had not seen them."""
    answers: list[Prediction] | None = None
    """For the validation rows, from a head that had not seen them."""


@dataclass
class Classifiers:
    """The rows and the task that all of a run's classifiers share."""

    job: Job
    device: Device
    rows: Labelled
    scorer: Scorer
    _embedded: dict[tuple[str, str], Matrix] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job, device: Device) -> "Classifiers":
        job.begin("tokenizing")
        rows = prepare_labelled(job.recipe, job.storage.attempt.run, job.history.split())
        if not rows.facts.rows:
            job.add_facts(data=rows.facts)  # which a check refuses
        scorer = Scorer(job, rows.facts)
        facts = rows.facts.model_copy(update={"for_extraction": bool(scorer.task.fields)})
        return cls(job, device, replace(rows, facts=facts), scorer)

    @property
    def misfit(self) -> str | None:
        """Why no classifier can learn these rows."""
        task = self.scorer.task
        if self.job.storage.attempt.run.images.exists():
            return "these rows hold images"
        if task.fields and task.is_constrained:
            free = [name for name, field in task.fields.items() if not field.suits_an_encoder]
            return f"the values of {code(free)} are neither in the text nor few" if free else None
        if task.kind not in CLASSIFIED or not task.is_constrained:
            return f"these answers are {KINDS[task.kind].description(task)}"
        return None

    @cached_property
    def training(self) -> list[Example]:
        facts = self.job.state.facts.model_copy(update={"data": self.rows.facts})
        return epoch_of(self.job.storage.attempt.run, facts, self.rows, self.job.recipe.seed)

    @cached_property
    def evaluator(self) -> Evaluator | None:
        """For the rows that are scored as training goes."""
        job, data = self.job, self.rows.facts
        watched = validation_examples if data.validation_numbers else evaluation_examples
        facts = job.state.facts.model_copy(update={"data": data})
        every = watched(job.storage.attempt.run, facts, method_of(job.recipe).rows)
        asked = some_of([each for each in every if not each.problem], _MOST_WATCHED)
        task, metrics = self.scorer.task, self.scorer.metrics
        return Evaluator.of(task, asked, Recorded([]), metrics) if asked else None

    def describe(self, name: ModelName) -> tuple[hub.ModelFiles | None, Model]:
        recipe, columns = self.job.recipe, len(self.scorer.task.joined_columns)
        if (name.is_apart and columns != 2) or (name.base == "similarity" and columns < 2):
            message = f"`{name}` compares two prompt columns, and the prompt has {columns or 1}."
            fix = "Name them, as in `columns: {prompt: [first, second], ...}`."
            raise recipe_error(locate([mistake("model", message, fix)], self.job.request.lines))
        if self.scorer.task.fields and (name.is_cheap or name.is_apart):
            message = f"`{name}` gives one answer a row, and these answers are records."
            fix = "Remove `model`, or name an encoder to tune."
            raise recipe_error(locate([mistake("model", message, fix)], self.job.request.lines))
        if name.is_linear:
            sizes = (
                "parameters",
                "linear_parameters",
                "adapter_parameters",
                "layers",
                "vocabulary",
            )
            nothing = dict.fromkeys((*sizes, "hidden_size", "layer_width"), 0)
            about = {"name": name.base, "architecture": LINEAR_MODELS[name.base]}
            return None, Model(**about, kind="linear", **nothing)
        # A branch may have moved on since the run began.
        begun = self.job.state.trained and self.job.state.trained.model
        revision = begun.commit if begun and begun.name == name.base else recipe.revision
        files = hub.fetch_description(
            name.base, revision, recipe.hub_endpoint, recipe.trust_remote_code
        )
        kind = "frozen" if name.is_frozen else "encoder"
        return files, describe_encoder(files).model_copy(update={"kind": kind})

    def fit(self, is_behind: IsBehind = lambda *_: None) -> Fitted | None:
        """Plan, try and train the job's model. None where the goal is not to train."""
        job, name = self.job, ModelName.of(model_of(self.job.recipe))
        files, model = self.describe(name)
        shutil.rmtree(folder := job.scratch / "adapter", ignore_errors=True)
        if not files:
            if not self._plan(model, self.rows.facts) or not self._begin(None):
                return None
            job.begin("fitting")
            kind = Similarity if name.base == Similarity.kind else Tfidf
            features, known = kind.fitted(self._sample, self.scorer.task.joined_columns)
            return self._with_a_head(features, known, folder)
        reading, tokenizer = self._reading(files, model, name), hub.load_tokenizer(files)
        if (task := self.scorer.task).fields:
            reader = Reader(tokenizer, reading.max_length, reading.prompt)
            rows = [reader.read(Source.of(each, task)).windows for each in self.training]
        else:
            rows = tokenize(limited(tokenizer, reading.max_length), reading, self.training)
        data = as_encoded(self.rows.facts, self.training, rows, tokenizer, reading)
        if not self._plan(model, data):
            return None
        hub.fetch_weights(files, job.events.progress("downloading"))
        job.begin("loading")
        hold_to(job.facts.plan.memory.limit_bytes, self.device)
        reading = reading.model_copy(update={"precision": job.facts.plan.precision})
        if not name.is_frozen:
            return self._tune(files, reading, is_behind, folder)
        encoder = load_encoder(files, reading)
        if not self._begin(None):
            return None
        return self._with_a_head(encoder, self._embeddings(files, encoder), folder)

    @cached_property
    def _sample(self) -> list[Example]:
        """The rows that a head is fitted on."""
        return some_of(self.training, _MOST_FITTED) + name_examples(self.scorer.task)

    def _reading(self, files: hub.ModelFiles, model: Model, name: ModelName) -> Reading:
        asked, columns = self.job.recipe.max_length, self.scorer.task.joined_columns
        reading = hub.own_reading(files, model.context or 512 if asked == "auto" else max(asked, 8))
        pair = {"pair": columns, "is_apart": name.is_apart} if len(columns) == 2 else {}
        return reading if self.scorer.task.fields else reading.model_copy(update=pair)

    def _plan(self, model: Model, data: Data) -> bool:
        """Whether there is more to do than to plan."""
        job, (checkpoint, torn) = self.job, newest_complete(self.job)
        plan = plan_classifier(job.recipe, self.device, model, data)
        stored = job.state.trained.plan if checkpoint and job.state.trained else None
        if stored and stored.device == plan.device and can_run(stored.precision, self.device):
            is_alike = job.state.trained_execution == job.state.execution
            plan = stored if is_alike else plan
        resume = Resume(step=checkpoint.step if checkpoint else 0, torn=torn)
        is_spare = job.recipe.eval_data == "auto" and model.kind != "encoder"
        job.add_facts(
            model=model,
            data=data.model_copy(
                update={"fits_validation": is_spare and bool(data.validation_numbers)}
            ),
            plan=plan,
            answers=self.scorer.answers,
            scoring=scoring_of_a_classifier(job.recipe, model, data, self.scorer.answers),
            observed=None,
            resume=resume if checkpoint or torn else None,
        )
        return job.state.goal != "plan"

    def _begin(self, checkpoint: Checkpoint | None) -> bool:
        if self.job.state.goal != "train":
            return False
        self.job.storage.save_decisions(self.scorer.task, self.rows.eval_rows)
        self.job.events.record(Began(step=checkpoint.step if checkpoint else 0))
        return True

    def _embeddings(self, files: hub.ModelFiles, encoder: Encoder) -> Matrix:
        """Computed once for a frozen fit and for the tuning that starts from it."""
        if (key := (files.name, encoder.reading.model_dump_json())) not in self._embedded:
            placed = replace(encoder, body=copy.deepcopy(encoder.body))
            placed.placed(self.device.torch_name)
            report, rows, parts = self.job.stoppable("embedding"), self._sample, []
            for start in range(0, len(rows), _CHUNK_ROWS):
                report(start, len(rows))
                parts.append(placed.of(rows[start : start + _CHUNK_ROWS])[0])
            self._embedded[key] = np.concatenate(parts)
        return self._embedded[key]

    @cached_property
    def _judge(self) -> Evaluator:
        return Evaluator.of(self.scorer.task, self._sample[:1], Recorded([]), self.scorer.metrics)

    def _merit(self, answers: list[Prediction], rows: list[Example]) -> float:
        return self._judge.merit(self._judge.judge(), answers, rows)

    def _with_a_head(self, features: Features, known: Matrix, folder: Path) -> Fitted:
        self.job.begin("fitting")
        task = self.scorer.task
        watched = self.evaluator.examples if self.evaluator else []
        spare = watched if self.job.facts.data.fits_validation else []
        if spare:
            own = features.of(spare)[0]
            known = sparse.vstack([known, own]) if sparse.issparse(own) else np.vstack([known, own])
        fitter, unseen = HeadFitter(task, known, self._sample + spare), None
        strength, answers, rows = fitter.cross_validate(self._merit)
        if spare:
            head = fitter.fit(strength, slice(len(self._sample)))
            unseen = head.predictions(task, head.logits(own))
        Classifier(task, features, fitter.fit(strength)).save(folder)
        self.job.events.record(Kept(step=0))
        main = self._judge.main
        return Fitted(folder, main.of(main.count(task, answers, rows)) if rows else None, unseen)

    def _tune(
        self,
        files: hub.ModelFiles,
        reading: Reading,
        is_behind: IsBehind,
        folder: Path,
    ) -> Fitted | None:
        job, task, (checkpoint, _) = self.job, self.scorer.task, newest_complete(self.job)

        @cache
        def frozen_head() -> Head:
            known = self._embeddings(files, load_encoder(files, reading))
            fitter = HeadFitter(task, known, self._sample)
            return fitter.fit(fitter.cross_validate(self._merit)[0])

        def trainer_for(plan: Plan, saved: Path | None = None) -> EncoderTrainer:
            encoder = load_encoder(replace(files, folder=saved or files.folder), reading)
            if saved:
                head = Classifier.load_head(saved)
            else:
                head = (
                    untrained_head(task, encoder, job.recipe.seed) if task.fields else frozen_head()
                )
            model = (Extractor if task.fields else Classifier)(task, encoder, head)
            objective = objective_of(model, self.training)
            return EncoderTrainer(model, objective, plan, job.recipe.seed, job.recipe.trainer)

        resumed = None
        if checkpoint:  # safetensors maps its files into memory, which a mount may refuse
            shutil.rmtree(resumed := job.scratch / "resumed", ignore_errors=True)
            copy_once(checkpoint.path, resumed)
        trainer = self._tried(partial(trainer_for, saved=resumed))
        if job.recipe.sweep and not job.state.winner and self._begin(None):
            del trainer
            job.recipe = Sweep(job, partial(encoder_rate, model=job.facts.model)).winner(
                partial(self._short_run, trainer_for)
            )
            self._plan(job.facts.model, job.facts.data)
            trainer = self._tried(trainer_for)
        if not self._begin(checkpoint):
            return None
        EncoderSteps(job, trainer, self.evaluator, is_behind).train(resumed)
        job.begin("saving")
        trainer.classifier.save(folder)
        return Fitted(folder)

    def _tried(self, trainer_for: Callable[[Plan], EncoderTrainer]) -> EncoderTrainer:
        """Where memory runs out, the micro-batches are halved for as long as that helps."""
        job = self.job
        trainer = trainer_for(job.facts.plan)
        job.begin("trial")
        while True:
            try:
                job.add_facts(observed=trainer.trial())
                return trainer
            except Exception as error:
                tokens, facts = trainer.plan.micro_batch_tokens, job.facts
                leaner = plan_classifier(
                    job.recipe, self.device, facts.model, facts.data, tokens / 2
                )
                if not is_out_of_memory(error) or leaner.micro_batch_tokens >= tokens:
                    raise
            trainer.plan = leaner
            job.add_facts(plan=leaner)

    def _short_run(self, trainer_for: Callable[[Plan], EncoderTrainer], share: float) -> ShortRun:
        job, facts = self.job, self.job.facts
        whole = plan_classifier(job.recipe, self.device, facts.model, facts.data)
        short = {
            "updates": math.ceil(share * whole.updates),
            "warmup_updates": int(share * whole.warmup_updates),
            "micro_batch_tokens": facts.plan.micro_batch_tokens,
        }
        trainer, losses = trainer_for(whole.model_copy(update=short)), list[float]()
        report = job.stoppable("sweeping")
        for figures in trainer.steps():
            losses.append(figures["loss"])
            report(len(losses), trainer.plan.updates)
        point: Evaluated = EncoderSteps(job, trainer, self.evaluator).evaluate()[0]
        return point, averaged(losses)


def train_classifier(job: Job, device: Device) -> Ended:
    """The whole run of a recipe that names one classifier."""
    classifiers = Classifiers.of(job, device)
    _refuse_what_does_not_apply(job.recipe, classifiers.misfit, job.request.lines)
    if ModelName.of(model_of(job.recipe)).is_cheap:
        classifiers.scorer.leave_out_embeddings()
    if not (fitted := classifiers.fit()):
        return Ended(status="finished")
    return classifiers.scorer.finish_with(fitted.folder)


def _refuse_what_does_not_apply(recipe: Recipe, misfit: str | None, lines: dict[str, int]) -> None:
    name, keys = model_of(recipe), keys_for_decoders(recipe)
    keys += ["system"] if recipe.system and not recipe.teacher else []
    mistakes = [
        mistake(key, f"`{key}` is for a decoder, and `{name}` is a classifier.", "Remove it.")
        for key in keys
    ]
    if misfit and not mistakes:
        kinds: Sequence[str] = [f"answers: {each}" for each in CLASSIFIED]
        message = f"`{name}` predicts labels, tags, a number or fields from text, and {misfit}."
        mistakes = [mistake("model", message, f"Remove `model`, or set {code(kinds, 'or')}.")]
    if mistakes:
        raise recipe_error(locate(mistakes, lines))

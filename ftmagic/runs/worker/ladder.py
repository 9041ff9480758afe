"""`model: auto`, or a list of models: try each that is worth its time, and end as the winner's run.

The best so far waits in the run's folder with its history. So an attempt goes on at the candidate
that it was stopped in, and the finished run is as the winner's own would be.
"""

import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import torch

from ftmagic.data.examples import some_of
from ftmagic.host.diagnosis.explain import explain_failure
from ftmagic.inference.choosing import Validation, margin, takes_the_lead
from ftmagic.inference.tuned_model import load_saved, return_freed_memory
from ftmagic.messages import FtmagicError, code, counted, duration, mistake, recipe_error, roughly
from ftmagic.models import hub
from ftmagic.models.description import describe_model
from ftmagic.preflight.planning.ladder import (
    budget_seconds,
    decoders_for,
    expected_seconds,
    extracting_rungs,
    seconds_a_token,
    usual_rungs,
)
from ftmagic.recipe.derived import keys_for_decoders
from ftmagic.records.checkpoints import Checkpoint, checkpoints_of
from ftmagic.records.events import Began, Ended, Event, Kept
from ftmagic.records.facts import Device
from ftmagic.records.files import copy_once, remove_folder
from ftmagic.records.ladder import ModelName, Rung
from ftmagic.records.scores import scale_of
from ftmagic.runs.history import HISTORY_FILE, SavedHistory
from ftmagic.runs.worker.attempts import newest_complete
from ftmagic.runs.worker.classifiers import Classifiers, Fitted
from ftmagic.runs.worker.job import Job, Refused, StopRequested, Superseded
from ftmagic.runs.worker.scorer import IsBehind
from ftmagic.serving.predictor import Prediction
from ftmagic.tasks.language import languages_of

TuneDecoder = Callable[[IsBehind], Path]
"""Trains the job's model as a decoder, and gives the folder on local disk that holds it."""

_ROWS_TIMED, _EARLIEST_DROP, _OVERRUN = 256, 0.35, 1.25
_IN_THE_RACE = ("waiting", "tried")
_OF_ONE_MODEL = ("model", "plan", "scoring", "observed", "resume", "comparison", "embeddings")


class _Dropped(Exception):
    pass


def choose_model(job: Job, device: Device, tune_decoder: TuneDecoder) -> Ended | None:
    """None where a decoder was chosen without a contest, and is now the job's model."""
    recipe, run, chosen = job.recipe, job.storage.attempt.run, job.state.chosen
    if chosen and not Checkpoint(run.rung(chosen.number)).is_complete():
        return None
    is_listed = isinstance(job.manifest.experiment["model"], list)
    if not is_listed and (keys := keys_for_decoders(recipe)):
        _take_a_decoder(job, device, f"`{keys[0]}` is for a decoder")
        return None
    classifiers = Classifiers.of(job, device)
    if (misfit := classifiers.misfit) and not is_listed:
        _take_a_decoder(job, device, misfit)
        return None
    if misfit or recipe.sweep:
        message = f"Models are compared on labels, tags, numbers or fields, and {misfit}."
        message = message if misfit else "`sweep` varies one model, and none is named."
        raise recipe_error([mistake("model", message, "Name one `model`.")])
    classifiers.scorer.leave_out_embeddings()
    return _Ladder(job, classifiers, tune_decoder).climb()


def _take_a_decoder(job: Job, device: Device, why: str) -> None:
    """The largest that fits and can be fetched."""
    recipe, has_images = job.recipe, job.storage.attempt.run.images.exists()
    *larger, last = decoders_for(recipe, device, has_images=has_images)
    for number, name in enumerate([*larger, last], 1):
        try:
            hub.fetch_description(name, None, recipe.hub_endpoint, is_trusted=False)
        except FtmagicError as error:
            if name == last:
                raise
            reason = error.findings[0].message
            job.events.record(Rung(number=number, model=name, status="skipped", reason=reason))
            continue
        reason = f"{why}, and this decoder suits {device.name}"
        job.events.record(Rung(number=number, model=name, status="won", reason=reason))
        job.recipe = recipe.model_copy(update={"model": name})
        return


class _Ladder:
    def __init__(self, job: Job, classifiers: Classifiers, tune_decoder: TuneDecoder) -> None:
        self._job, self._classifiers, self._tune_decoder = job, classifiers, tune_decoder
        self._asked, self._data = job.recipe, classifiers.rows.facts
        self._budget = budget_seconds(job.recipe, classifiers.device, self._data)
        self._metric = next(iter(classifiers.scorer.metrics or classifiers.scorer.task.metrics))
        self._scale = scale_of(self._metric)
        evaluator = classifiers.evaluator if self._data.validation_numbers else None
        self._validation = Validation(evaluator) if evaluator else None

    @property
    def _rungs(self) -> list[Rung]:
        return [each for _, each in sorted(self._job.state.rungs.items())]

    @property
    def _tried(self) -> list[Rung]:
        return [each for each in self._rungs if each.status in ("tried", "won")]

    @property
    def _leader(self) -> Rung | None:
        leader, tried = None, self._tried
        for count, each in enumerate(tried, 1):
            leader = each if takes_the_lead(self._scale, each, leader, tried[:count]) else leader
        return leader

    def climb(self) -> Ended:
        job = self._job
        self._forget_the_model()
        for rung in [] if job.state.rungs else self._listed():
            job.events.record(rung)
        if job.state.goal != "train":
            return self._plan()
        job.storage.save_decisions(self._classifiers.scorer.task, self._classifiers.rows.eval_rows)
        if (leader := self._leader) and not self._stored(leader).is_complete(thoroughly=True):
            self._record(leader, status="waiting")
            self._drop_checkpoints()
        for rung in self._rungs:
            if rung.status in ("waiting", "training"):
                self._take(rung)
        return self._finish()

    def _listed(self) -> list[Rung]:
        named, classifiers = self._asked.model, self._classifiers
        if isinstance(named, tuple):  # the cheap ones first, since the others are measured by them
            ordered = sorted(named, key=lambda each: not ModelName.of(each).is_cheap)
            return [Rung(number=number, model=name) for number, name in enumerate(ordered, 1)]
        languages, task = languages_of(classifiers.training), classifiers.scorer.task
        if task.fields:
            return extracting_rungs(self._asked, classifiers.device, languages)
        return usual_rungs(self._asked, classifiers.device, languages, len(task.joined_columns))

    def _plan(self) -> Ended:
        """Each candidate's download and time. A check also takes the first trial step."""
        job, spent = self._job, 0.0
        for rung in self._rungs:
            try:
                rung = self._described(rung)
                reason = self._too_dear(rung, self._budget - spent) if spent else None
                reason = self._needless(rung) or reason
            except FtmagicError as error:
                reason = error.findings[0].message
            spent += 0 if reason else rung.expected_seconds
            self._record(rung, status="skipped" if reason else "waiting", reason=reason or "")
        tuned = (it for it in self._rungs if not (ModelName.of(it.model).is_cheap or it.is_decoder))
        first = next((each for each in tuned if each.status == "waiting"), None)
        if first and job.state.goal == "check":
            job.recipe = self._asked.model_copy(update={"model": first.model})
            self._classifiers.fit()
        return Ended(status="finished")

    def _described(self, rung: Rung) -> Rung:
        name, recipe, device = ModelName.of(rung.model), self._asked, self._classifiers.device
        about = name.base, None, recipe.hub_endpoint, recipe.trust_remote_code
        is_plain = str(name) == name.base and not name.is_linear
        if is_plain and not hub.is_encoder(found := hub.fetch_description(*about)):
            files: hub.ModelFiles | None = found
            model = describe_model(found, None)[0]
        else:
            files, model = self._classifiers.describe(name)
        earlier = (it for it in self._rungs[: rung.number - 1] if it.status != "skipped")
        is_fetched = any(ModelName.of(each.model).base == name.base for each in earlier)
        described = {
            "is_decoder": not model.is_classifier,
            "parameters": model.linear_parameters,
            "download_bytes": hub.bytes_to_download(files) if files and not is_fetched else 0,
        }
        rung = rung.model_copy(update=described)
        seconds = expected_seconds(rung, recipe, device, self._data, torch.get_num_threads())
        return rung.model_copy(update={"expected_seconds": seconds})

    def _take(self, rung: Rung) -> None:
        """Whatever goes wrong with a candidate costs only that one."""
        job, began, is_resumed = self._job, time.monotonic(), rung.status == "training"
        job.recipe = self._asked.model_copy(update={"model": rung.model})
        if not (is_resumed and newest_complete(job)[0]):
            self._drop_checkpoints()
            job.events.record(Began(step=0))
        try:
            if not is_resumed:
                job.begin("inspecting")
                reason = self._needless(rung)
                if reason or (reason := self._over_budget(rung := self._described(rung))):
                    self._record(rung, status="skipped", reason=reason)
                    return
            self._download(rung := self._record(rung, status="training"))
            began = time.monotonic()
            self._judge(rung, self._train(rung, began), began)
        except (StopRequested, Superseded):
            raise
        except Exception as error:
            status = "dropped" if rung.status == "training" else "skipped"
            seconds = (time.monotonic() - began) * (status == "dropped")
            self._record(rung, status=status, reason=self._cause(error), seconds=seconds)
            self._forget_the_model()
        return_freed_memory()

    def _cause(self, error: Exception) -> str:
        if isinstance(error, _Dropped):
            return str(error)
        known = self._job.state.errors if isinstance(error, Refused) else []
        known = error.findings if isinstance(error, FtmagicError) else known
        return (known[0] if known else explain_failure(error, in_recipe=True)).message

    def _needless(self, rung: Rung) -> str | None:
        name, leader, scale = ModelName.of(rung.model), self._leader, self._scale
        scores = {each.model: each.score for each in self._tried if each.score is not None}
        earlier = [each for each in self._rungs[: rung.number - 1] if each.status in _IN_THE_RACE]
        if earlier and not (name.is_cheap or self._validation):
            return "there are too few evaluation rows to compare it on"
        if leader and scale.is_bounded and (leader.score or 0) >= 1 - margin(scale, 1):
            return f"`{leader.model}` leaves nothing to gain"
        validation = None if name.is_cheap else self._validation
        if leader and validation and validation.is_flawless(leader):
            rows = counted(len(leader.answers), "validation row")
            return f"`{leader.model}` gets all {rows} right, so they cannot show a better model"
        first, second = rung.needs_lead or ("", "")
        if {first, second} <= scores.keys() and scale.sign * (scores[first] - scores[second]) <= 0:
            return f"`{first}` did no better than `{second}`"
        return None

    def _over_budget(self, rung: Rung) -> str | None:
        paced = rung.model_copy(update={"expected_seconds": rung.expected_seconds * self._pace})
        return self._too_dear(paced, self._left) if self._leader else None

    @property
    def _pace(self) -> float:
        """How much slower than expected this machine has trained, or else has embedded."""
        networks = [each for each in self._tried if each.parameters and each.rows_per_second]
        if tuned := [each for each in networks if not ModelName.of(each.model).is_cheap]:
            return sum(it.seconds for it in tuned) / sum(it.expected_seconds for it in tuned)
        device, length = self._classifiers.device, self._data.tokens / self._data.rows
        if not networks or device.kind != "cpu":  # a GPU idles on the few rows that are timed
            return 1
        a_token = seconds_a_token(networks[-1], device, torch.get_num_threads())
        return 1 / (a_token * length * (networks[-1].rows_per_second or 1))

    def _too_dear(self, rung: Rung, left: float) -> str | None:
        if rung.expected_seconds <= left:
            return None
        needed, left_over = roughly(rung.expected_seconds), duration(max(left, 0))
        return f"it needs {needed}, more than the {left_over} that `budget` has left"

    @property
    def _left(self) -> float:
        return self._budget - sum(each.seconds for each in self._rungs)

    def _download(self, rung: Rung) -> None:
        """Beforehand, since `budget` does not count it."""
        if rung.download_bytes:
            recipe, base = self._asked, ModelName.of(rung.model).base
            files = hub.fetch_description(base, None, recipe.hub_endpoint, is_trusted=False)
            hub.fetch_weights(files, self._job.events.progress("downloading"))

    def _train(self, rung: Rung, began: float) -> Fitted:
        leader = self._leader

        def drop_if_behind(done: float, answers: list[Prediction]) -> None:
            if not (leader and self._validation and _EARLIEST_DROP <= done < 1):
                return
            is_comparable = len(answers) == len(leader.answers)  # a decoder may answer fewer
            if is_comparable and self._validation.is_clearly_behind(answers, leader):
                raise _Dropped(f"clearly behind `{leader.model}` after {done:.0%} of its steps")
            if time.monotonic() - began > _OVERRUN * self._left:
                raise _Dropped(f"`budget` ran out after {done:.0%} of its steps")

        self._forget_the_model()
        fitted = Fitted(self._tune_decoder(drop_if_behind)) if rung.is_decoder else None
        fitted = fitted or self._classifiers.fit(drop_if_behind)
        assert fitted
        return fitted

    def _judge(self, rung: Rung, fitted: Fitted, began: float) -> None:
        """By the saved model, loaded as `predict` loads it."""
        job, task, validation = self._job, self._classifiers.scorer.task, self._validation
        return_freed_memory()
        job.begin("evaluating")
        rows = validation.evaluator.examples if validation else []
        timed = rows if rung.is_decoder else some_of(self._classifiers.training, _ROWS_TIMED)
        saved = load_saved(fitted.folder, job.recipe, job.facts, job.manifest.created)
        with saved.predictor(task) as predictor:
            answers = [] if rung.is_decoder else predictor.predict(rows)  # which also warms it up
            since, again = time.monotonic(), predictor.predict(timed)
            speed, answers = len(timed) / max(time.monotonic() - since, 1e-6), answers or again
        answers = fitted.answers or answers
        score = fitted.cross_validated
        if score is None and validation:
            score = validation.estimate(answers, self._tried)
        judged = {
            "status": "tried",
            "metric": self._metric,
            "score": score if score is not None and math.isfinite(score) else None,
            "is_cross_validated": fitted.cross_validated is not None,
            "answers": [(each.text or "", each.confidence) for each in answers[: len(rows)]],
            "rows_per_second": speed,
            "seconds": time.monotonic() - began,
        }
        rung, before = rung.model_copy(update=judged), self._leader
        if leads := takes_the_lead(self._scale, rung, before, [*self._tried, rung]):
            job.storage.save_rung(fitted.folder, rung.number)
        self._drop_checkpoints()
        self._record(rung)
        if leads and before:
            self._stored(before).remove()

    def _finish(self) -> Ended:
        """The winner's events are told again, so that they are the run's."""
        job = self._job
        if not (winner := self._leader):
            raise FtmagicError(
                f"None of the models could be trained. {self._rungs[0].reason.capitalize()}",
                f"`candidates` has the reason for each of {code(it.model for it in self._rungs)}.",
                id="model-unusable",
            )
        self._drop_checkpoints()
        shutil.rmtree(local := job.scratch / "adapter", ignore_errors=True)
        self._stored(winner).refuse_damage()
        copy_once(self._stored(winner).path, local)
        saved = SavedHistory.model_validate_json((local / HISTORY_FILE).read_bytes())
        for name in (HISTORY_FILE, "whole.json"):
            (local / name).unlink()
        job.recipe = self._asked.model_copy(update={"model": winner.model})
        history: list[Event] = [saved.preflight, Began(step=0), *saved.steps, *saved.held_out]
        for event in history:
            job.events.record(event)
        job.events.record(Kept(step=saved.kept_step or 0))
        self._record(winner, status="won")
        ended = self._classifiers.scorer.finish_with(local)
        remove_folder(self._stored(winner).path.parent)
        return ended

    def _stored(self, rung: Rung) -> Checkpoint:
        return Checkpoint(self._job.storage.attempt.run.rung(rung.number))

    def _drop_checkpoints(self) -> None:
        """They are of the candidate that was in training."""
        for each in checkpoints_of(self._job.storage.attempt.run):
            each.remove()

    def _forget_the_model(self) -> None:
        known = {"data": self._data, "answers": self._classifiers.scorer.answers}
        self._job.add_facts(**dict.fromkeys(_OF_ONE_MODEL), **known)

    def _record(self, rung: Rung, **changes: object) -> Rung:
        self._job.events.record(changed := rung.model_copy(update=changes), at_once=True)
        return changed

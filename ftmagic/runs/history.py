"""The state that a run's attempts add up to, read as they grow.

Each checkpoint and the finished adapter come with a copy of that state, so that a run whose event
files or requests were lost still opens, resumes and exports.
"""

import json
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ftmagic.data.splitting import StoredSplit
from ftmagic.messages import Record
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checkpoints import Checkpoint, checkpoints_of
from ftmagic.records.event_files import EventReader
from ftmagic.records.events import Candidate, Evaluated, Preflight, RunState, Step
from ftmagic.records.facts import Facts
from ftmagic.records.folder import Attempt, EarlierRun, Process, Request, RunFolder, with_keys
from ftmagic.records.host import Host, Runtime
from ftmagic.records.ladder import AUTO, Rung
from ftmagic.runs import migration

HISTORY_FILE = "history.json"


class SavedHistory(Record):
    request: Request
    preflight: Preflight
    steps: list[Step] = []
    held_out: list[Evaluated] = []
    candidates: dict[int, Candidate] = {}
    rungs: dict[int, Rung] = {}
    kept_step: int | None = None


class History:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.manifest = folder, migration.manifest_of(folder)
        self._trained: tuple[Facts | None, Facts | None] = None, None
        # Listed before the events are read, so that these cannot be ahead of them.
        self._saves = [Checkpoint(folder.adapter), *checkpoints_of(folder)]
        self._saves = [each for each in self._saves if each.is_complete()]
        self._numbers_at_first = folder.attempt_numbers()
        self._has_gaps = False
        self.was_incomplete = False
        """Whether files were missing, and what a checkpoint knows has taken their place."""
        self.base_folder: str | None = None
        """Where its base was last said to lie."""
        if first := self._next_with_a_request(0):
            self.attempt, self.request = first
        elif self._saves:
            self.attempt, self.request = folder.attempt(1), self._lost_request()
        else:
            raise folder.damaged("no attempt was started")
        name, model = self.manifest.name, self.manifest.experiment["model"]
        model = model if isinstance(model, str) else AUTO
        self.state = RunState(name, self.request.goal, model, self.request.preflight)
        self._begin(self.attempt, self.request)
        self.catch_up()
        self._fill_gaps()

    def catch_up(self) -> None:
        while True:
            # Looked at first: once a later attempt exists, this one has no more to say.
            later = self._next_with_a_request(self.attempt.number)
            for event in self._reader.read_new():
                self.state.apply(event)
            self._has_gaps |= self._reader.passed_over > 0
            if not later:
                return
            self._begin(*later)

    @property
    def experiment(self) -> dict[str, Any]:
        """The keys that trained: with a sweep's winner and the chosen model in their place."""
        winner, chosen = self.state.winner, self.state.chosen
        keys = (winner.keys if winner else {}) | ({"model": chosen.model} if chosen else {})
        return with_keys(self.manifest.experiment, keys)

    @property
    def trained(self) -> Facts | None:
        """The facts of the last attempt that got as far as training."""
        if (stored := self.state.trained) is not self._trained[0]:
            self._trained = stored, stored and migration.facts_of(self.folder, stored)
        return self._trained[1]

    def as_trained(self, recipe: Recipe) -> Recipe:
        """The run's recipe for a worker, which must go on as the run began."""
        return migration.stated(self.folder, recipe)

    def earlier_runs(self) -> list[EarlierRun]:
        return migration.earlier_runs(self.folder)

    def split(self) -> StoredSplit | None:
        """None until the rows have been split."""
        if (stored := self.folder.eval_rows()) is not None:
            return lambda rows, _: (np.isin(rows, stored.all), np.isin(rows, stored.validation))
        return migration.split_of(self.folder, self.state.trained)

    @property
    def next_number(self) -> int:
        return max([self.attempt.number, *self.folder.attempt_numbers()]) + 1

    def _begin(self, attempt: Attempt, request: Request) -> None:
        self.attempt, self.request, self._reader = attempt, request, EventReader(attempt)
        self.state.begin_attempt(request.preflight, request.execution, request.at)
        self.state.notes = list(request.notes)

    def _next_with_a_request(self, number: int) -> tuple[Attempt, Request] | None:
        attempt, last = self.folder.attempt(number + 1), max(self._numbers_at_first, default=0)
        while attempt.number <= last or attempt.path.exists():
            had_a_worker = attempt.had_a_worker  # which only ever starts after its request
            if request := attempt.request() or (had_a_worker and self._lost_request()):
                return attempt, request
            attempt = attempt.following
        return None

    def _lost_request(self) -> Request:
        self.was_incomplete = True
        return saved.request if (saved := self._saved()) else self._blank_request()

    def _blank_request(self) -> Request:
        return Request(
            goal="train",
            execution={"trainer": {}, "tracking": "auto"},
            lines={},
            preflight=_unchecked(Facts(host=Host(runtime=Runtime(name="local")))),
            at=self.manifest.created.timestamp(),
            machine=platform.node(),
            kernel=Process(pid=1, started=-1e9),
            background=True,
            scratch="",
        )

    def _fill_gaps(self) -> None:
        state, plan = self.state, self.state.trained and self.state.trained.plan
        if not self._saves or (state.is_choosing and not self._has_gaps):
            return
        if plan and not self._has_gaps:
            is_finished = self._saves[0].path == self.folder.adapter
            saved_step = plan.updates if is_finished else self._saves[0].step
            if sum(each.step <= saved_step for each in state.steps) == saved_step:
                return
        if not (saved := self._saved()):
            return
        steps = {each.step: each for each in (*saved.steps, *state.steps)}
        scores = {each.step: each for each in (*saved.held_out, *state.held_out)}
        is_more = len(steps) + len(scores) > len(state.steps) + len(state.held_out)
        self.was_incomplete |= is_more or not plan
        state.candidates |= saved.candidates
        state.rungs = state.rungs if state.chosen else saved.rungs | state.rungs
        state.kept_step = state.kept_step or saved.kept_step
        state.steps = [steps[step] for step in sorted(steps)]
        state.held_out = [scores[step] for step in sorted(scores)]
        state.trained, state.trained_execution = saved.preflight.facts, saved.request.execution
        if saved.request.at == self.request.at and (
            self.was_incomplete or not state.training_began
        ):
            state.preflight, state.began_after = saved.preflight, state.began_after or 0

    def _saved(self) -> SavedHistory | None:
        for each in self._saves:
            place = self.folder.path if each.path == self.folder.adapter else each.path
            with suppress(OSError, ValueError):
                saved = SavedHistory.model_validate_json((place / HISTORY_FILE).read_bytes())
                if place == self.folder.path or each.is_complete(thoroughly=True):
                    return saved
        # Without a copy, the report of a worker that was not killed has its facts.
        for number in reversed(self._numbers_at_first if self._saves else ()):
            attempt = self.folder.attempt(number)
            with suppress(OSError, ValueError, KeyError):
                preflight = _reported(attempt.report)
                return SavedHistory(
                    request=attempt.request() or self._blank_request(), preflight=preflight
                )
        return None


def _unchecked(facts: Facts) -> Preflight:
    return Preflight(facts=facts, settings={}, findings=[])


def _reported(path: Path) -> Preflight:
    report = json.loads(path.read_bytes())
    facts = {name: report[name] for name in ("host", "device", "model", "data", "plan")}
    return _unchecked(Facts(**facts, sources=report["data"]["sources"]))

"""The worker's voice: facts are judged, and events are written to the run folder."""

import json
import time
from collections.abc import Callable
from typing import Any

import psutil

from ftmagic.checks import run_checks
from ftmagic.planning.settings import describe_settings
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.schema import join_keys
from ftmagic.records.events import Ended, Event, Preflight, Stage, StageName
from ftmagic.records.folder import Attempt, EventWriter, write_once
from ftmagic.records.report import report_dict

# Segments come less often as a run goes on, so that a day's run leaves thousands of files and
# not a hundred thousand.
_SHORTEST_GAP, _LONGEST_GAP, _GAP_SHARE = 0.4, 30.0, 0.01


class Refused(Exception):
    """A check has found an error. The findings are already in the journal."""


class StopRequested(Exception):
    pass


class Journal:
    def __init__(self, attempt: Attempt) -> None:
        request = attempt.request()
        self.attempt = attempt
        self.recipe = join_keys(attempt.run.manifest().experiment, request.execution)
        self.state = attempt.initial_state()
        self._lines, self._parent_pid = request.lines, request.parent_pid
        self._writer = EventWriter(attempt)
        self._waiting: list[Event] = []
        self._began = self._written_at = time.monotonic()

    @property
    def should_stop(self) -> bool:
        return self.attempt.stop_requested or not _is_alive(self._parent_pid)

    def begin(self, stage: StageName, total: int | None = None) -> None:
        if stage != "saving" and self.should_stop:
            raise StopRequested
        self.record(Stage(name=stage, total=total), at_once=True)

    def progress(self, stage: StageName) -> Callable[[int, int | None], None]:
        def report(done: int, total: int | None) -> None:
            if self._waiting and isinstance(self._waiting[-1], Stage):
                self._waiting.pop()
            is_new = self.state.stage.name != stage
            self.record(Stage(name=stage, done=done, total=total), at_once=is_new)

        return report

    def learn(self, **facts: Any) -> None:
        """Add facts and run the checks on all that is known. Raises `Refused` on an error."""
        known = self.state.facts.model_copy(update=facts)
        findings = locate(run_checks(known, self.recipe), self._lines)
        settings = describe_settings(self.recipe, known)
        self.record(Preflight(facts=known, settings=settings, findings=findings), at_once=True)
        if self.state.errors:
            raise Refused

    def record(self, event: Event, *, at_once: bool = False) -> None:
        self.state.apply(event)
        self._waiting.append(event)
        now = time.monotonic()
        gap = min(max(_GAP_SHARE * (now - self._began), _SHORTEST_GAP), _LONGEST_GAP)
        if at_once or now - self._written_at >= gap:
            self._writer.write(self._waiting)
            self._waiting, self._written_at = [], now

    def end(self, ended: Ended) -> None:
        self.state.apply(ended)
        write_once(self.attempt.report, json.dumps(report_dict(self.state), indent=1).encode())
        self.record(ended, at_once=True)


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False

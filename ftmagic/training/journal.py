"""The worker's voice: facts are judged, and events are written to the run folder."""

import json
import platform
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftmagic.checks import run_checks
from ftmagic.checks.watchdog import notices
from ftmagic.host.processes import is_orphaned
from ftmagic.host.scratch import rank_scratch
from ftmagic.planning.settings import describe_settings
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.schema import join_keys
from ftmagic.records.events import PULSE_SECONDS, Ended, Event, Preflight, Pulse, Stage, StageName
from ftmagic.records.files import write_once
from ftmagic.records.folder import Attempt, EventWriter
from ftmagic.records.history import History
from ftmagic.records.report import report_dict

# Segments come less often as a run goes on, so that a day's run leaves thousands of files and
# not a hundred thousand.
_SHORTEST_GAP, _GAP_SHARE = 0.4, 0.01


class Refused(Exception):
    """A check has found an error. The findings are already in the journal."""


class StopRequested(Exception):
    pass


class Superseded(Exception):
    """The run's folder is gone, or another machine took this worker for dead and resumed it."""


class Journal:
    def __init__(self, attempt: Attempt, rank: int | None = None) -> None:
        """Of several ranks, each keeps one, and only the first's is written."""
        history = History(attempt.run)
        self.attempt, self.manifest, self.state = attempt, history.manifest, history.state
        self.request = history.request
        self.recipe = join_keys(self.manifest.experiment, self.request.execution)
        self.scratch, self._is_writer = Path(self.request.scratch), not rank
        if rank is not None:
            self.scratch = rank_scratch(self.scratch, rank)
        self.terminated = False
        """Set by the signal that a host sends before it shuts down."""
        self._writer, self._lock = EventWriter(attempt), threading.RLock()
        self._waiting: list[Event] = []
        self._began = self._written_at = time.monotonic()
        self._over = threading.Event()
        threading.Thread(target=self._keep_pulse, daemon=True).start()

    @property
    def should_stop(self) -> bool:
        self.assert_still_in_charge()
        is_left = self.request.machine == platform.node() and is_orphaned(self.request)
        return self.terminated or is_left or self.attempt.stop_requested

    @property
    def has_its_folder(self) -> bool:
        try:
            return self.manifest.uid.encode() in (self.attempt.run.path / "run.json").read_bytes()
        except FileNotFoundError:
            return False

    def assert_still_in_charge(self) -> None:
        if self.attempt.following.path.exists() or not self.has_its_folder:
            raise Superseded

    def begin(self, stage: StageName, total: int | None = None) -> None:
        if not self.state.training_began and self.should_stop:
            raise StopRequested
        self.record(Stage(name=stage, total=total), at_once=True)

    def progress(self, stage: StageName) -> Callable[[int, int | None], None]:
        def report(done: int, total: int | None) -> None:
            is_new = self.state.stage.name != stage
            with self._lock:
                if self._waiting and isinstance(self._waiting[-1], Stage):
                    self._waiting.pop()
                self.record(Stage(name=stage, done=done, total=total), at_once=is_new)

        return report

    def learn(self, **facts: Any) -> None:
        """Add facts and run the checks on all that is known. Raises `Refused` on an error."""
        known = self.state.facts.model_copy(update=facts)
        findings = locate(run_checks(known, self.recipe), self.request.lines)
        settings = describe_settings(self.recipe, known)
        self.record(Preflight(facts=known, settings=settings, findings=findings), at_once=True)
        if self.state.errors:
            raise Refused

    def record(self, event: Event, *, at_once: bool = False) -> None:
        self.state.apply(event)
        with self._lock:
            self._waiting.append(event)
            now = time.monotonic()
            gap = min(max(_GAP_SHARE * (now - self._began), _SHORTEST_GAP), PULSE_SECONDS)
            if at_once or now - self._written_at >= gap:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._is_writer and self.has_its_folder:
                self._writer.write([Pulse(at=time.time()), *self._waiting])
            self._waiting, self._written_at = [], time.monotonic()

    def end(self, ended: Ended) -> None:
        self._over.set()
        self.state.apply(ended)
        self.state.notices = notices(self.state, time.time())
        with suppress(OSError):  # on a full disk, the last event matters more
            report = json.dumps(report_dict(self.state), indent=1)
            write_once(self.attempt.report, report.encode())
        self.record(ended, at_once=True)

    def _keep_pulse(self) -> None:
        """Another machine cannot see this process, and takes silence for its death."""
        while not self._over.wait(PULSE_SECONDS / 3):
            with self._lock, suppress(OSError):
                is_due = time.monotonic() - self._written_at >= PULSE_SECONDS
                if is_due and not self._over.is_set():
                    self.flush()

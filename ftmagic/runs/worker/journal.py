"""The worker's voice: facts are judged, and events are written to the run folder."""

import errno
import json
import os
import platform
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftmagic.host.processes import is_orphaned, living
from ftmagic.host.scratch import rank_scratch, unsent_beside
from ftmagic.preflight.checks import run_checks
from ftmagic.preflight.checks.watchdog import notices
from ftmagic.preflight.planning.settings import describe_settings
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.schema import join_keys
from ftmagic.records import checkpoints
from ftmagic.records.event_files import EventWriter
from ftmagic.records.events import PULSE_SECONDS, Ended, Event, Preflight, Pulse, Stage, StageName
from ftmagic.records.files import remove_folder, write_once
from ftmagic.records.folder import Attempt, RunFolder
from ftmagic.records.history import HISTORY_FILE, History, SavedHistory
from ftmagic.records.report import report_dict

# Segments come less often as a run goes on, so that a day's run leaves thousands of files and
# not a hundred thousand.
_SHORTEST_GAP, _GAP_SHARE = 0.4, 0.01
# What a mount answers once it has dropped this process.
_NO_ACCESS = (errno.EPERM, errno.EACCES, errno.ENOTCONN, errno.EIO)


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
        base = {"model": self.request.model} if self.request.model else {}
        self.recipe = join_keys(self.manifest.experiment | base, self.request.execution)
        self.scratch, self._is_writer = Path(self.request.scratch), not rank
        if rank is not None:
            self.scratch = rank_scratch(self.scratch, rank)
        self.terminated = False
        """Set by the signal that a host sends before it shuts down."""
        self.is_cut_off = False
        """The run's folder can no longer be reached, so `attempt` is on local disk."""
        # Kaggle is reported to refuse an output of more than 500 files.
        archives = self.state.facts.host.runtime.name == "kaggle"
        self._writer, self._lock = EventWriter(attempt, archives=archives), threading.RLock()
        self._waiting: list[Event] = []
        self._began = self._written_at = time.monotonic()
        self._over = threading.Event()
        threading.Thread(target=self._keep_pulse, daemon=True).start()

    @property
    def should_stop(self) -> bool:
        self.assert_still_in_charge()
        is_left = self.request.machine == platform.node() and is_orphaned(self.request)
        return self.terminated or is_left or self.is_cut_off or self.attempt.stop_requested

    @property
    def has_its_folder(self) -> bool:
        manifest = self.attempt.run.path / "run.json"
        try:
            return self.is_cut_off or self.manifest.uid.encode() in manifest.read_bytes()
        except OSError as error:
            return self._fall_back_after(error)

    def assert_still_in_charge(self) -> None:
        # `Path.exists` would raise where access has just been lost.
        if not self.has_its_folder or os.path.exists(self.attempt.following.path):  # noqa: PTH110
            raise Superseded

    def save_checkpoint(self, staged: Path, step: int) -> None:
        write_once(staged / HISTORY_FILE, self._history())
        self._store(lambda: checkpoints.publish(staged, self.attempt, step))

    def save_adapter(self, staged: Path) -> None:
        def write() -> None:
            # No event names what is there already, so it was cut off as it was copied.
            run = self.attempt.run
            remove_folder(run.adapter)
            (run.path / HISTORY_FILE).unlink(missing_ok=True)
            write_once(run.path / HISTORY_FILE, self._history())
            checkpoints.copy_whole(staged, run.adapter)

        self._store(write)

    def _history(self) -> bytes:
        state = self.state
        saved = SavedHistory(
            request=self.request,
            preflight=state.preflight,
            steps=state.steps,
            held_out=state.held_out,
        )
        return saved.model_dump_json().encode()

    def _store(self, write: Callable[[], object]) -> None:
        try:
            write()
        except OSError as error:
            if not self._fall_back_after(error):
                raise
            write()

    def _fall_back_after(self, error: OSError) -> bool:
        """Where the error is a loss of access, write to local disk, for a kernel to deliver."""
        storage = self.state.facts.storage
        is_dropped = storage and storage.needs_the_kernel and not living(self.request.kernel)
        if self.request.machine != platform.node() or not (is_dropped or error.errno in _NO_ACCESS):
            return False
        with self._lock:
            unsent = RunFolder(unsent_beside(Path(self.request.scratch)))
            unsent.path.mkdir(mode=0o700, exist_ok=True)
            self.attempt = self._writer.attempt = unsent.attempt(self.attempt.number)
            self.is_cut_off = True
        return True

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
                self._store(lambda: self._writer.write([Pulse(at=time.time()), *self._waiting]))
            self._waiting, self._written_at = [], time.monotonic()

    def end(self, ended: Ended) -> None:
        self._over.set()
        self.state.apply(ended)
        self.state.notices = notices(self.state, time.time())
        with suppress(OSError):  # on a full disk, the last event matters more
            report = json.dumps(report_dict(self.state), indent=1)
            write_once(self.attempt.report, report.encode())
        try:
            self.record(ended, at_once=True)
        except OSError:  # what waited before it may be too large to write
            self._waiting = [ended]
            self.flush()

    def _keep_pulse(self) -> None:
        """Another machine cannot see this process, and takes silence for its death."""
        while not self._over.wait(PULSE_SECONDS / 3):
            with self._lock, suppress(OSError):
                is_due = time.monotonic() - self._written_at >= PULSE_SECONDS
                if is_due and not self._over.is_set():
                    self.flush()

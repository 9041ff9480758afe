"""A worker's events, written in batches, with a heartbeat when it has nothing to say."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ftmagic.records.event_files import EventWriter
from ftmagic.records.events import PULSE_SECONDS, Ended, Event, Pulse, RunState, Stage, StageName
from ftmagic.runs.worker.storage import RunStorage

# Segments come less often as a run goes on, so that a day's run leaves thousands of files and
# not a hundred thousand.
_SHORTEST_GAP, _GAP_SHARE = 0.4, 0.01


class EventLog:
    def __init__(self, storage: RunStorage, state: RunState, *, is_written: bool) -> None:
        self._storage, self._state, self._is_written = storage, state, is_written
        # Kaggle is reported to refuse an output of more than 500 files.
        archives = state.facts.host.runtime.name == "kaggle"
        self._writer, self._lock = (
            EventWriter(storage.attempt, archives=archives),
            threading.RLock(),
        )
        self._waiting: list[Event] = []
        self._began = self._written_at = time.monotonic()
        self._over = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def progress(self, stage: StageName) -> Callable[[int, int | None], None]:
        def report(done: int, total: int | None) -> None:
            is_new = self._state.stage.name != stage
            with self._lock:
                if self._waiting and isinstance(self._waiting[-1], Stage):
                    self._waiting.pop()
                self.record(Stage(name=stage, done=done, total=total), at_once=is_new)

        return report

    def record(self, event: Event, *, at_once: bool = False) -> None:
        self._state.apply(event)
        with self._lock:
            self._waiting.append(event)
            now = time.monotonic()
            gap = min(max(_GAP_SHARE * (now - self._began), _SHORTEST_GAP), PULSE_SECONDS)
            if at_once or now - self._written_at >= gap:
                self.flush()

    def flush(self) -> None:
        def write() -> None:
            self._writer.attempt = self._storage.attempt
            self._writer.write([Pulse(at=time.time()), *self._waiting])

        with self._lock:
            if self._is_written and self._storage.has_its_folder:
                self._storage.write(write)
            self._waiting, self._written_at = [], time.monotonic()

    def end(self, ended: Ended) -> None:
        self._over.set()
        try:
            self.record(ended, at_once=True)
        except OSError:  # what waited before it may be too large to write
            self._waiting = [ended]
            self.flush()

    def _beat(self) -> None:
        """Another machine cannot see this process, and takes silence for its death."""
        while not self._over.wait(PULSE_SECONDS / 3):
            with self._lock, suppress(OSError):
                is_due = time.monotonic() - self._written_at >= PULSE_SECONDS
                if is_due and not self._over.is_set():
                    self.flush()

"""What a worker was asked to do, where it writes, and the events in which it reports."""

import errno
import os
import platform
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ftmagic.host.scratch import is_orphaned, living, rank_scratch, unsent_beside
from ftmagic.host.variables import allocator_variables
from ftmagic.preflight.panel import preflight_of
from ftmagic.recipe.recipe import join_keys
from ftmagic.records import checkpoints
from ftmagic.records.event_files import EventWriter
from ftmagic.records.events import (
    HEARTBEAT_SECONDS,
    Ended,
    Event,
    Heartbeat,
    RunState,
    Saved,
    Stage,
    StageName,
)
from ftmagic.records.facts import Planned
from ftmagic.records.files import remove_folder, write_once
from ftmagic.records.folder import Attempt, EvalRows, RunFolder
from ftmagic.runs.history import HISTORY_FILE, History, SavedHistory
from ftmagic.serving.task import Task

# What a mount answers once it has dropped this process.
_NO_ACCESS = (errno.EPERM, errno.EACCES, errno.ENOTCONN, errno.EIO)

# Segments come less often as a run goes on, so that a day's run leaves thousands of files and
# not a hundred thousand.
_SHORTEST_GAP, _GAP_SHARE = 0.4, 0.01


class Superseded(Exception):
    """The run's folder is gone, or another machine took this worker for dead and resumed it."""


class RunStorage:
    def __init__(self, attempt: Attempt, history: History) -> None:
        self.attempt, self._history = attempt, history
        self.is_cut_off = False
        """The run's folder can no longer be reached, so `attempt` is on local disk."""

    @property
    def has_its_folder(self) -> bool:
        manifest = self.attempt.run.path / "run.json"
        try:
            return self.is_cut_off or self._history.manifest.uid.encode() in manifest.read_bytes()
        except OSError as error:
            return self._fall_back_after(error)

    def assert_still_in_charge(self) -> None:
        # `Path.exists` would raise where access has just been lost.
        if not self.has_its_folder or os.path.exists(self.attempt.following.path):  # noqa: PTH110
            raise Superseded

    def save_decisions(self, task: Task, eval_rows: EvalRows) -> None:
        """Store the task and the split, once, before the first step.

        A later attempt goes on with these.
        """
        folder = self._history.folder
        if not folder.task():
            self.write(lambda: self.attempt.run.write_task(task))
        if folder.eval_rows() is None:
            self.write(lambda: self.attempt.run.write_eval_rows(eval_rows))

    def save_checkpoint(self, staged: Path, step: int) -> None:
        write_once(staged / HISTORY_FILE, self._saved_history())
        self.write(lambda: checkpoints.publish(staged, self.attempt, step))

    def save_rung(self, staged: Path, number: int) -> None:
        def write() -> None:
            remove_folder(place := self.attempt.run.rung(number))  # which was cut off
            checkpoints.copy_complete(staged, place)

        write_once(staged / HISTORY_FILE, self._saved_history())
        self.write(write)

    def save_adapter(self, staged: Path) -> None:
        def write() -> None:
            # No event names what is there already, so it was cut off as it was copied.
            run = self.attempt.run
            remove_folder(run.adapter)
            (run.path / HISTORY_FILE).unlink(missing_ok=True)
            write_once(run.path / HISTORY_FILE, self._saved_history())
            checkpoints.copy_complete(staged, run.adapter)

        self.write(write)

    def write(self, write: Callable[[], object]) -> None:
        try:
            write()
        except OSError as error:
            if not self._fall_back_after(error):
                raise
            write()

    def _saved_history(self) -> bytes:
        state = self._history.state
        saved = SavedHistory(
            request=self._history.request,
            preflight=state.preflight,
            steps=state.steps,
            held_out=state.held_out,
            candidates=state.candidates,
            rungs=state.rungs,
            kept_step=state.kept_step,
        )
        return saved.model_dump_json().encode()

    def _fall_back_after(self, error: OSError) -> bool:
        """Where the error is a loss of access, write to local disk, for a kernel to deliver."""
        request, storage = self._history.request, self._history.state.facts.storage
        is_dropped = storage and storage.needs_the_kernel and not living(request.kernel)
        if request.machine != platform.node() or not (is_dropped or error.errno in _NO_ACCESS):
            return False
        unsent = RunFolder(unsent_beside(Path(request.scratch)))
        unsent.path.mkdir(mode=0o700, exist_ok=True)
        self.attempt, self.is_cut_off = unsent.attempt(self.attempt.number), True
        return True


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
            gap = min(max(_GAP_SHARE * (now - self._began), _SHORTEST_GAP), HEARTBEAT_SECONDS)
            if at_once or now - self._written_at >= gap:
                self.flush()

    def flush(self) -> None:
        def write() -> None:
            self._writer.attempt = self._storage.attempt
            self._writer.write([Heartbeat(at=time.time()), *self._waiting])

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
        while not self._over.wait(HEARTBEAT_SECONDS / 3):
            with self._lock, suppress(OSError):
                is_due = time.monotonic() - self._written_at >= HEARTBEAT_SECONDS
                if is_due and not self._over.is_set():
                    self.flush()


class Refused(Exception):
    """A check has found an error. The findings are already among the events."""


class StopRequested(Exception):
    pass


class Job:
    def __init__(self, attempt: Attempt, rank: int | None = None) -> None:
        """Each of several ranks has a job, and only the first's events are written."""
        self.history = history = History(attempt.run)
        self.manifest, self.state, self.request = history.manifest, history.state, history.request
        base = {"model": self.request.model} if self.request.model else {}
        self.recipe = history.as_trained(
            join_keys(history.experiment | base, self.request.execution)
        )
        scratch = Path(self.request.scratch)
        self.scratch = scratch if rank is None else rank_scratch(scratch, rank)
        self.storage = RunStorage(attempt, history)
        self.events = EventLog(self.storage, self.state, is_written=not rank)
        self.terminated = False
        """Set by the signal that a host sends before it shuts down."""

    @property
    def facts(self) -> Planned:
        """The facts, once this attempt has been planned."""
        return self.state.facts.planned

    def set_allocator(self) -> None:
        """Set CUDA's allocator before torch is imported. vLLM has a pool of its own, which refuses
        this setting."""
        if not self.recipe.trainer.get("use_vllm"):
            os.environ.update(allocator_variables(os.environ))

    @property
    def should_stop(self) -> bool:
        storage = self.storage
        storage.assert_still_in_charge()
        is_left = self.request.machine == platform.node() and is_orphaned(self.request)
        return self.terminated or is_left or storage.is_cut_off or storage.attempt.stop_requested

    def begin(self, stage: StageName, total: int | None = None) -> None:
        if not self.state.training_began and self.should_stop:
            raise StopRequested
        self.events.record(Stage(name=stage, total=total), at_once=True)

    @contextmanager
    def checkpointing(self, staged: Path, step: int) -> Iterator[None]:
        """Publish the checkpoint that the block writes into the local folder `staged`."""
        self.storage.assert_still_in_charge()
        # Written at once, so that the history up to a checkpoint is never lost with a worker.
        self.begin("checkpointing")
        yield
        self.storage.save_checkpoint(staged, step)
        shutil.rmtree(staged)
        self.events.record(Saved(step=step))
        self.begin("training")

    def stoppable(self, stage: StageName) -> Callable[[int, int], None]:
        """Reports progress in work that a stop may simply drop."""
        report = self.events.progress(stage)

        def progress(done: int, total: int) -> None:
            if self.should_stop:
                raise StopRequested
            report(done, total)

        return progress

    def add_facts(self, **facts: object) -> None:
        """Run the checks on all that is then known. Raises `Refused` on an error."""
        known = self.state.facts.model_copy(update=facts)
        self.events.record(preflight_of(self.recipe, known, self.request.lines), at_once=True)
        if self.state.errors:
            raise Refused

"""A run as it stands now, with a dead worker shown as dead; following it, and stopping it."""

import platform
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

from ftmagic.host.diagnosis.explain import diagnose
from ftmagic.host.diagnosis.memory import LESS_MEMORY
from ftmagic.host.scratch import deliver_unsent, is_orphaned, keep_log_and_clean_up, living
from ftmagic.messages import Finding, FtmagicError
from ftmagic.preflight.checks.watchdog import notices
from ftmagic.recipe.recipe import Recipe, join_keys
from ftmagic.records.checkpoints import Checkpoint, checkpoints_of
from ftmagic.records.event_files import EventWriter
from ftmagic.records.events import HEARTBEAT_SECONDS, Ended, RunState, Scored
from ftmagic.records.facts import Planned
from ftmagic.records.folder import RunFolder, weights_in
from ftmagic.runs.history import History
from ftmagic.runs.stages import task_of
from ftmagic.serving.task import Task

SILENCE_SECONDS = 4 * HEARTBEAT_SECONDS
# From a kernel's request to its worker's start.
_LAUNCH_SECONDS = 30
_SIGKILL = 9
_RESUME = "Run the cell again to go on from the last checkpoint."

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 20
# A second stop loses the steps since the last save, so a double tap is not one.
_DOUBLE_TAP_SECONDS = 2

Show = Callable[[RunState], None]


class Watch(History):
    """`child` is the worker, where this process started it and so learns its exit code."""

    def __init__(self, folder: RunFolder, child: subprocess.Popen[bytes] | None = None) -> None:
        self._child, self._presumed = child, False
        self._verified_files: object = None
        super().__init__(folder)
        self.refresh()

    def twin(self) -> "Watch":
        twin = Watch(self.folder, self._child)
        twin.state.was_found, twin.state.notes = self.state.was_found, self.state.notes
        return twin

    @property
    def is_here(self) -> bool:
        return self.request.machine == platform.node()

    @property
    def is_deleted(self) -> bool:
        """Whether the folder is gone, or holds a later run of the same recipe."""
        return not self.folder.exists or self.folder.manifest().uid != self.manifest.uid

    @property
    def went_silent(self) -> bool:
        return self._presumed and not self.is_here and self.state.status == "failed"

    @property
    def is_winding_down(self) -> bool:
        """Still running, but asked to stop, or in the foreground of a kernel that has gone."""
        is_left = self.is_here and is_orphaned(self.request)
        return not self.state.ended and (is_left or self.attempt.stop_requested)

    @property
    def is_its_own_attempt(self) -> bool:
        """Begun on this machine, and not in a folder that this one is a copy of."""
        known = self.attempt.worker()
        with suppress(OSError):
            return self.is_here and (not known or self.attempt.path.samefile(known.attempt))
        return False

    @property
    def recipe(self) -> Recipe:
        return join_keys(self.experiment, self.request.execution)

    @property
    def facts(self) -> Planned:
        """The facts that the run was trained with."""
        self.latest()
        if not ((facts := self.trained) and facts.plan):
            raise self.folder.damaged("the record of how it was trained is lost")
        return facts.planned

    @cached_property
    def task(self) -> Task:
        return self.folder.task() or task_of(self, self.facts)

    def latest(self) -> RunState:
        self.refuse_deleted()
        self.refresh()
        return self.state

    def refuse_deleted(self) -> None:
        if self.is_deleted:
            raise FtmagicError(
                f"This run is no longer in `{self.folder.path}`: it was deleted or moved.",
                "Run its cell to train it again, or give `ftmagic.open_run` its new place.",
                id="run-unreadable",
            )

    def adapter(self) -> Path:
        """The trained weights' folder. Raises, with the reason, if it is missing or damaged."""
        state, path = self.latest(), self.folder.path
        if not state.ended:
            message = f"The run `{state.name}` has no adapter yet, because it is still running."
            raise FtmagicError(message, "Call its `wait()` or its `stop()` first.")
        if not state.ended.adapter:
            message = f"The run `{state.name}` has no adapter, because it {state.status}."
            raise FtmagicError(message, "Its `report` says why. Run the cell again.")
        if not weights_in(folder := path / state.ended.adapter):
            message = f"The adapter of the run `{state.name}` has been removed from `{path}`."
            raise FtmagicError(message, "Put it back, or run the cell again.")
        # Reading every byte takes a while, so it is done again only once a file has changed.
        stamps = [(f, f.stat().st_size, f.stat().st_mtime_ns) for f in folder.iterdir()]
        if stamps != self._verified_files:
            Checkpoint(folder).refuse_damage()
            self._verified_files = stamps
        return folder

    @property
    def weights_name(self) -> str:
        """What tells the weights of a run that has gone on from those it had before."""
        return self.adapter().relative_to(self.folder.path).as_posix().replace("/", "-")

    def worker(self) -> psutil.Process | None:
        known = self.attempt.worker()
        return living(known) if known and self.is_its_own_attempt else None

    def refresh(self) -> None:
        if self._presumed and not self.is_here:  # it may only have been slow to report
            self.state.ended, self._presumed = None, False
        attempt = self.attempt
        self.catch_up()
        self._presumed = self._presumed and self.attempt == attempt
        if not self.state.ended and not self._is_alive():
            attempt = self.attempt
            if self.is_its_own_attempt:
                deliver_unsent(Path(self.request.scratch), self.folder.path)
            self.catch_up()  # whatever it wrote just before it went
            if not self.state.ended and self.attempt == attempt:
                self._record_death()
        if self.state.lacks_scores and (scores := self.folder.scores()):  # which were taken later
            self.state.apply(Scored(summary=scores.summary, at=self.state.heard_at))
        self.state.notices = notices(self.state, time.time())

    def _is_alive(self) -> bool:
        if not self.is_here:
            return time.time() - self.state.heard_at < SILENCE_SECONDS
        if self.attempt.worker() is None:
            is_recent = time.time() - self.request.at < _LAUNCH_SECONDS
            return is_recent and living(self.request.kernel) is not None
        return self.worker() is not None

    def _record_death(self) -> None:
        known = self.attempt.worker()
        is_ours = self.is_its_own_attempt and self.folder.exists
        log = keep_log_and_clean_up(Path(self.request.scratch), self.attempt.log) if is_ours else ""
        with suppress(OSError):
            log = log or self.attempt.log.read_text(encoding="utf-8")
        is_child = self._child and known and self._child.pid == known.pid
        code = self._child.wait() if self._child and is_child else None
        whole = next((each for each in checkpoints_of(self.folder) if each.is_complete()), None)
        whole, is_asked = None if self.state.is_choosing else whole, self.attempt.stop_requested
        ended = Ended(
            status="stopped" if is_asked else "failed",
            failures=[] if is_asked else [_death(code, log)],
            adapter=whole.path.relative_to(self.folder.path).as_posix() if whole else None,
        )
        if Checkpoint(self.folder.adapter).is_complete():
            ended = Ended(status="finished", adapter=self.folder.adapter.name)  # bar its last word
        self.state.apply(ended)
        self._presumed = not is_child
        if is_child and self.attempt.request() == self.request:  # unless the folder was removed
            with suppress(OSError):  # a full disk may be why it died
                EventWriter(self.attempt).write([ended])


def _death(exit_code: int | None, log: str) -> Finding:
    """A worker that could not say why it ended."""
    evidence = log[-3000:].strip()
    if exit_code == -_SIGKILL:
        message = "The worker was killed, which most often means that the host ran out of memory."
        fix = f"{_RESUME} If it happens again: {LESS_MEMORY}"
    elif "Traceback" in evidence and (known := diagnose(evidence, in_recipe=True)):
        return known
    elif exit_code is None:
        message, fix = "The worker is gone: it was killed, or its machine stopped.", _RESUME
    else:
        message = f"The worker exited with code {exit_code} before it could report."
        fix = "Its last output is in the evidence. `%finetune doctor` tries the installation."
    return Finding(id="worker-failed", level="error", message=message, fix=fix, evidence=evidence)


def follow(watch: Watch, show: Show, *, interrupt_stops: bool) -> bool:
    """Returns whether the user interrupted.

    With `interrupt_stops`, the first interrupt lets the step finish and a checkpoint be saved.
    Before training has begun, or again after a moment, it ends the worker at once.
    """
    interrupted = False
    while True:
        try:
            watch.refresh()
            while not watch.state.ended:
                show(watch.state)
                time.sleep(_POLL_SECONDS)
                watch.refresh()
            _await_exit(watch)
            return interrupted
        except KeyboardInterrupt:
            if not interrupt_stops or watch.state.ended:
                return True
            interrupted = True
            if time.monotonic() - watch.state.stopping_since < _DOUBLE_TAP_SECONDS:
                continue
            if watch.state.is_stopping and not watch.is_here:
                return True  # it has been asked, and cannot be killed from here
            ask_to_stop(watch, at_once=watch.state.is_stopping)


def ask_to_stop(watch: Watch, *, at_once: bool = False) -> None:
    with suppress(OSError):  # on a full disk, a signal still reaches it
        watch.attempt.request_stop()
    if not watch.state.is_stopping:
        watch.state.is_stopping, watch.state.stopping_since = True, time.monotonic()
    if worker := watch.worker():
        with suppress(psutil.NoSuchProcess):
            if at_once or not watch.state.training_began:
                worker.kill()
            elif not watch.attempt.stop_requested:
                worker.terminate()


def _await_exit(watch: Watch) -> None:
    """The worker's memory is free only then."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while worker := watch.worker():
        if time.monotonic() > deadline:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        time.sleep(_POLL_SECONDS / 2)
    if psutil.WINDOWS and watch.is_its_own_attempt:  # where it cannot delete its open files
        keep_log_and_clean_up(Path(watch.request.scratch), watch.attempt.log)

"""Following a run to its end, and stopping it."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from ftmagic.host.scratch import keep_log_and_clean_up
from ftmagic.records.events import RunState
from ftmagic.runs.watch import Watch

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 20
# A second stop loses the steps since the last save, so a double tap is not one.
_DOUBLE_TAP_SECONDS = 2

Show = Callable[[RunState], None]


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
    """Its memory is free only then."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while worker := watch.worker():
        if time.monotonic() > deadline:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        time.sleep(_POLL_SECONDS / 2)
    if psutil.WINDOWS and watch.is_its_own_attempt:  # where it cannot delete its open files
        keep_log_and_clean_up(Path(watch.request.scratch), watch.attempt.log)

"""Following a worker to its end, and passing an interrupt on to it."""

import subprocess
import time
from collections.abc import Callable

from ftmagic.recipe.trainer_keys import LESS_MEMORY
from ftmagic.records.events import Ended, RunState, Stage
from ftmagic.records.findings import Finding
from ftmagic.records.folder import Attempt, EventReader, EventWriter
from ftmagic.runs.launch import running_worker

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 20
_SIGKILL = 9

Show = Callable[[RunState], None]


def run_worker(attempt: Attempt, environ: dict[str, str], state: RunState, show: Show) -> bool:
    """Keep `state` up to date until the worker has ended. Returns whether the user interrupted.

    Once training has begun, an interrupt lets the update finish and the adapter be saved.
    Before that, or a second time, it ends the worker at once.
    """
    reader, interrupted = EventReader(attempt), False

    def catch_up() -> None:
        for event in reader.read_new():
            state.apply(event)

    with running_worker(attempt, environ) as worker:
        while True:
            try:
                while worker.poll() is None and not state.ended:
                    catch_up()
                    show(state)
                    time.sleep(_POLL_SECONDS)
                # Its memory is free only once it has exited.
                worker.wait(_EXIT_SECONDS)
                break
            except subprocess.TimeoutExpired:
                break
            except KeyboardInterrupt:
                at_once, interrupted = interrupted or not state.training_began, True
                if at_once:
                    break
                attempt.request_stop()
                state.apply(Stage(name="stopping"))
    catch_up()
    if not state.ended:
        failures = [] if interrupted else [_death(attempt, worker.returncode)]
        ended = Ended(status="stopped" if interrupted else "failed", failures=failures)
        state.apply(ended)
        EventWriter(attempt).write([ended])
    return interrupted


def _death(attempt: Attempt, exit_code: int) -> Finding:
    """A worker that could not say why it ended."""
    if exit_code == -_SIGKILL:
        message = "The worker was killed, which most often means that the host ran out of memory."
        fix = LESS_MEMORY
    else:
        message = f"The worker exited with code {exit_code} before it could report."
        fix = "Its last output is in the evidence. A broken installation is the usual cause."
    evidence = attempt.log.read_text(encoding="utf-8")[-3000:].strip()
    return Finding(id="worker-failed", level="error", message=message, fix=fix, evidence=evidence)

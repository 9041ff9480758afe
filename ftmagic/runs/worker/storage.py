"""Where a worker writes: the run's folder, or local disk once it has lost access to that."""

import errno
import os
import platform
from collections.abc import Callable
from pathlib import Path

from ftmagic.host.processes import living
from ftmagic.host.scratch import unsent_beside
from ftmagic.records import checkpoints
from ftmagic.records.files import remove_folder, write_once
from ftmagic.records.folder import Attempt, RunFolder
from ftmagic.runs.history import HISTORY_FILE, History, SavedHistory
from ftmagic.serving.task import Task

# What a mount answers once it has dropped this process.
_NO_ACCESS = (errno.EPERM, errno.EACCES, errno.ENOTCONN, errno.EIO)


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

    def save_decisions(self, task: Task, eval_rows: list[int]) -> None:
        """Once, before the first step. A later attempt goes on with these."""
        folder = self._history.folder
        if not folder.task():
            self.write(lambda: self.attempt.run.write_task(task))
        if folder.eval_rows() is None:
            self.write(lambda: self.attempt.run.write_eval_rows(eval_rows))

    def save_checkpoint(self, staged: Path, step: int) -> None:
        write_once(staged / HISTORY_FILE, self._saved_history())
        self.write(lambda: checkpoints.publish(staged, self.attempt, step))

    def save_adapter(self, staged: Path) -> None:
        def write() -> None:
            # No event names what is there already, so it was cut off as it was copied.
            run = self.attempt.run
            remove_folder(run.adapter)
            (run.path / HISTORY_FILE).unlink(missing_ok=True)
            write_once(run.path / HISTORY_FILE, self._saved_history())
            checkpoints.copy_whole(staged, run.adapter)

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

"""Feeding MLflow from a run's events, in a thread of the kernel, which holds the credentials."""

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ftmagic.host.runtime import detect_runtime, read_signals
from ftmagic.host.secrets import scrubbed
from ftmagic.messages import Finding
from ftmagic.records.events import RunState
from ftmagic.records.folder import RunFolder
from ftmagic.runs.mlflow_record import MlflowRecord, Unreachable, ping
from ftmagic.runs.watch import Watch

_SYNC_SECONDS, _RETRY_SECONDS, _POLL_SECONDS = 3.0, 20.0, 0.3
# An adapter can take this long to upload.
_LONGEST_WAIT = 600.0

_trackers: dict[tuple[RunFolder, str], "Tracker"] = {}


def wants_tracking(asked: str | Sequence[str]) -> bool:
    if asked != "auto":
        return "mlflow" in asked
    loaded = sys.modules.get("mlflow")
    has_uri = os.environ.get("MLFLOW_TRACKING_URI") or (loaded and loaded.is_tracking_uri_set())
    return bool(has_uri) or detect_runtime(read_signals()).name == "databricks"


class Tracker:
    """Whatever fails here is kept in `problem`, and tried again. It never reaches training."""

    def __init__(self, folder: RunFolder, render: Callable[[RunState], str]) -> None:
        self._folder, self._render = folder, render
        self._thread: threading.Thread | None = None
        self._is_asked = False
        self.record: MlflowRecord | None = None
        self.problem: str | None = None

    @classmethod
    def of(cls, folder: RunFolder, render: Callable[[RunState], str]) -> "Tracker":
        """One for each run and store, so that attaching twice does not write twice."""
        try:
            import mlflow
        except Exception as error:
            (tracker := cls(folder, render)).problem = f"`import mlflow` fails: {error}"
            return tracker
        tracker = _trackers.setdefault((folder, mlflow.get_tracking_uri()), cls(folder, render))
        tracker._is_asked = True
        if not (tracker._thread and tracker._thread.is_alive()):
            # The user's open run is known only to the thread that opened it.
            record = MlflowRecord(folder, mlflow.get_tracking_uri(), mlflow.active_run())
            tracker.record, tracker.problem = record, None
            tracker._thread = threading.Thread(target=tracker._feed, args=(record,), daemon=True)
            tracker._thread.start()
        return tracker

    def wait(self) -> None:
        """For the record of a run that has ended, as long as the server is there to take it."""
        deadline = time.monotonic() + _LONGEST_WAIT
        while self.record and self._thread and self._thread.is_alive():
            self._thread.join(_SYNC_SECONDS)
            try:
                # MLflow's client retries for minutes before it gives up.
                if self._thread.is_alive():
                    ping(self.record.uri)
            except Unreachable as error:
                self.problem = str(error)
                return
            if time.monotonic() > deadline:
                self.problem = "It is still being written."
                return

    @property
    def finding(self) -> Finding | None:
        if not self.problem:
            run_id = self.record and self.record.run_id
            message = f"Recorded as the MLflow run `{run_id}`."
            return Finding(id="mlflow-unreachable", level="ok", message=message) if run_id else None
        name = self._folder.path.parent.name
        is_remote = bool(self.record and self.record.uri.startswith(("http", "databricks")))
        local = " A local store needs `%pip install mlflow`, and a URI like `sqlite:///mlflow.db`."
        return Finding(
            id="mlflow-unreachable",
            level="warning",
            message="The MLflow record is incomplete. The run itself is not affected.",
            fix=f"Once MLflow works, `%finetune attach {name}` completes it."
            + ("" if is_remote else local),
            evidence=self.problem,
        )

    def _feed(self, record: MlflowRecord) -> None:
        with suppress(Exception):  # the run's folder was removed
            watch, due = Watch(self._folder), 0.0
            while True:
                self._is_asked = False
                watch.refresh()
                has_ended = watch.state.ended is not None
                if has_ended or time.monotonic() >= due:
                    self._sync(record, watch)
                    due = time.monotonic() + (_RETRY_SECONDS if self.problem else _SYNC_SECONDS)
                if has_ended and not self._is_asked:  # as by a resume, during that last sync
                    return
                time.sleep(_POLL_SECONDS)

    def _sync(self, record: MlflowRecord, watch: Watch) -> None:
        try:
            record.sync(watch, self._render)
            self.problem = None
        except Exception as error:
            record.forget()
            is_ours = isinstance(error, Unreachable)
            reason = str(error) if is_ours else f"{type(error).__name__}: {error}"
            self.problem = " ".join(scrubbed(reason).split())[:400]

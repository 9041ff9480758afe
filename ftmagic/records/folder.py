"""The run folder: the only thing that the kernel and the worker share.

Each file is created once, written front to back and never touched again, because Volumes and
Drive cannot append, seek or be trusted to rename. docs/run-folder.md describes the layout.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from ftmagic.records.base import Record
from ftmagic.records.errors import FtmagicError
from ftmagic.records.events import Event, Goal, Preflight
from ftmagic.records.files import write_once

FORMAT_VERSION = 1
ADAPTER_WEIGHTS, WHOLE_WEIGHTS = "adapter_model.safetensors", "model.safetensors"

_EVENTS = TypeAdapter(list[Event], config={"ser_json_inf_nan": "strings"})


def weights_in(folder: Path) -> Path | None:
    """An adapter's, or in full tuning the model's."""
    paths = (folder / name for name in (ADAPTER_WEIGHTS, WHOLE_WEIGHTS))
    return next((path for path in paths if path.exists()), None)


class Start(Record):
    """The adapter of another run that this one continues from."""

    run: str
    digest: str


class Manifest(Record):
    """What identifies a run. Written once its data is in place."""

    format: int = FORMAT_VERSION
    name: str
    uid: str
    fingerprint: str
    created: datetime
    ftmagic_version: str
    experiment: dict[str, Any]
    """The recipe's keys that change what is learnt."""
    model_digest: str | None = None
    """Of a model in a folder."""
    start: Start | None = None


class Process(Record):
    """An id alone can pass to another process."""

    pid: int
    started: float
    """In seconds, which no change of the clock moves."""
    attempt: str = ""
    """For a worker: the folder that it writes to, so that a copy is not taken for running."""


class Request(Record):
    """What one worker is asked to do."""

    goal: Goal
    execution: dict[str, Any]
    """The recipe's keys that change only how it is learnt."""
    lines: dict[str, int]
    """Where each key stood in the cell, for findings to point at."""
    preflight: Preflight
    at: float
    machine: str
    kernel: Process
    background: bool
    gpu: str | None = None
    """The card to plan for, in place of this machine's device."""
    scratch: str
    """A folder on that machine's own disk."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def rows(self, part: Literal["train", "eval"]) -> Path:
        return self.path / "data" / f"{part}.jsonl"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def starting_adapter(self) -> Path:
        return self.path / "start"

    @property
    def label(self) -> str:
        return f"{self.path.parent.name}/{self.path.name}"

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def write_manifest(self, manifest: Manifest) -> None:
        write_once(self.path / "run.json", manifest.model_dump_json(indent=1).encode())

    def manifest(self) -> Manifest:
        try:
            fields = json.loads((self.path / "run.json").read_bytes())
            if fields["format"] <= FORMAT_VERSION:
                return Manifest.model_validate(fields)
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise self.damaged("its `run.json` cannot be read") from None
        raise FtmagicError(
            f"The run in `{self.path}` has format {fields['format']}, and this ftmagic reads up "
            f"to {FORMAT_VERSION}.",
            "Upgrade ftmagic.",
            id="run-unreadable",
        )

    def damaged(self, cause: str) -> FtmagicError:
        message = f"`{self.path}` is not a whole run: {cause}."
        return FtmagicError(message, "Copy the folder again, or run its cell.", id="run-unreadable")

    def attempt(self, number: int) -> "Attempt":
        return Attempt(self.path / "attempts" / f"{number:03d}")

    def claim_attempt(self, number: int, request: Request) -> "Attempt":
        """Raises `FileExistsError` where another kernel was first."""
        attempt = self.attempt(number)
        attempt.path.mkdir(parents=True)
        write_once(attempt.path / "request.json", request.model_dump_json(indent=1).encode())
        return attempt


@dataclass(frozen=True)
class Attempt:
    """One worker's life within a run."""

    path: Path

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path.parent.parent)

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def following(self) -> "Attempt":
        return self.run.attempt(self.number + 1)

    @property
    def log(self) -> Path:
        return self.path / "worker.log"

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    def request(self) -> Request | None:
        """None while it is being written, or if its kernel died doing so."""
        try:
            return Request.model_validate_json((self.path / "request.json").read_bytes())
        except (OSError, ValidationError):
            return None

    def write_worker(self, process: Process) -> None:
        write_once(self.path / "worker.json", process.model_dump_json().encode())

    def worker(self) -> Process | None:
        try:
            return Process.model_validate_json((self.path / "worker.json").read_bytes())
        except (OSError, ValidationError):
            return None

    def request_stop(self) -> None:
        if not self.stop_requested:
            write_once(self.path / "stop", b"")

    @property
    def stop_requested(self) -> bool:
        return (self.path / "stop").exists()

    def segment(self, number: int) -> Path:
        return self.path / "events" / f"{number:06d}.json"


class EventWriter:
    """Adds numbered segments after those that exist. An attempt has one writer at a time."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._next = 1

    def write(self, events: Sequence[Event]) -> None:
        # A full disk may leave a torn segment or none, and readers stop at a gap.
        while self._attempt.segment(self._next).exists():
            self._next += 1
        write_once(self._attempt.segment(self._next), _EVENTS.dump_json(list(events)))
        self._next += 1


class EventReader:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._next = 1

    def read_new(self) -> list[Event]:
        events: list[Event] = []
        while (segment := self._attempt.segment(self._next)).exists():
            # Looked at first: once a later segment exists, this one can no longer grow.
            closed = self._attempt.segment(self._next + 1).exists()
            try:
                events += _EVENTS.validate_json(segment.read_bytes())
            except ValidationError:
                if not closed:
                    break  # still being written; a closed one was torn by a kill, and is passed
            self._next += 1
        return events

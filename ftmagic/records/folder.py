"""The run folder: the only thing that the kernel and the worker share.

Each file is created once, written front to back and never touched again, because Volumes and
Drive cannot append, seek or be trusted to rename. docs/runs.md describes the layout.
"""

import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import TypeAdapter, ValidationError

from ftmagic.records.base import Record
from ftmagic.records.events import Event, Goal, Preflight, RunState

FORMAT_VERSION = 1

_EVENTS = TypeAdapter(list[Event], config={"ser_json_inf_nan": "strings"})


class Manifest(Record):
    """What identifies a run. Written once its data is in place."""

    format: int = FORMAT_VERSION
    name: str
    created: datetime
    ftmagic_version: str
    experiment: dict[str, Any]
    """The recipe's keys that change what is learnt."""


class Request(Record):
    """What one worker is asked to do."""

    goal: Goal
    execution: dict[str, Any]
    """The recipe's keys that change only how it is learnt."""
    lines: dict[str, int]
    """Where each key stood in the cell, for findings to point at."""
    preflight: Preflight
    parent_pid: int


def write_once(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)


def copy_once(source: Path, destination: Path) -> None:
    """Copy a folder's files, contents only: mounts refuse links, modes and times."""
    for path in sorted(source.rglob("*")):
        if path.is_file():
            target = destination / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            with path.open("rb") as reader, target.open("xb") as writer:
                shutil.copyfileobj(reader, writer)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, output: Path, name: str) -> Self:
        run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        path = output / name / run_id
        (path / "data").mkdir(parents=True)
        return cls(path)

    def rows(self, part: Literal["train", "eval"]) -> Path:
        return self.path / "data" / f"{part}.jsonl"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    def write_manifest(self, manifest: Manifest) -> None:
        write_once(self.path / "run.json", manifest.model_dump_json(indent=1).encode())

    def manifest(self) -> Manifest:
        return Manifest.model_validate_json((self.path / "run.json").read_bytes())

    def new_attempt(self, request: Request) -> "Attempt":
        number = len(list(self.path.glob("attempts/*"))) + 1
        attempt = Attempt(self.path / "attempts" / f"{number:03d}")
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
    def log(self) -> Path:
        return self.path / "worker.log"

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    @property
    def unfinished_adapter(self) -> Path:
        return self.path / "adapter"

    def request(self) -> Request:
        return Request.model_validate_json((self.path / "request.json").read_bytes())

    def initial_state(self) -> RunState:
        manifest, request = self.run.manifest(), self.request()
        return RunState(
            manifest.name, request.goal, manifest.experiment["model"], request.preflight
        )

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
        self._written = len(list(attempt.path.glob("events/*.json")))

    def write(self, events: Sequence[Event]) -> None:
        self._written += 1
        write_once(self._attempt.segment(self._written), _EVENTS.dump_json(list(events)))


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

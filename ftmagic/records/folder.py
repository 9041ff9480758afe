"""The run folder: the only thing that the kernel and the worker share.

Each file is created once, written front to back and never touched again, because Volumes and
Drive cannot append, seek or be trusted to rename. docs/run-folder.md describes the layout.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from ftmagic.messages import Finding, FtmagicError, Record
from ftmagic.records.events import Goal, Preflight
from ftmagic.records.files import digest_of, write_once
from ftmagic.records.model import USUAL_LAYOUT, Layout, TokenizerChanges
from ftmagic.records.scores import Scores
from ftmagic.records.thresholds import Proof
from ftmagic.serving.calibration import Calibration
from ftmagic.serving.task import Task

FORMAT_VERSION = 2
ADAPTER_WEIGHTS, WHOLE_WEIGHTS = "adapter_model.safetensors", "model.safetensors"
THRESHOLD_FILES = "thresholds/[0-9][0-9][0-9][0-9].json"


T = TypeVar("T")


def weights_in(folder: Path) -> Path | None:
    """An adapter's, or in full fine-tuning the model's."""
    paths = (folder / name for name in (ADAPTER_WEIGHTS, WHOLE_WEIGHTS))
    return next((path for path in paths if path.exists()), None)


def with_keys(keys: dict[str, Any], changes: Mapping[str, object]) -> dict[str, Any]:
    """A recipe's keys, with those of a sweep's candidate, such as `lora.r`, in their place."""
    for path, value in changes.items():
        name, _, inner = path.partition(".")
        keys = keys | {name: keys[name] | {inner: value} if inner else value}
    return keys


class Start(Record):
    """The adapter of another run that this one continues from."""

    run: str
    digest: str


class EvalRows(Record):
    """The rows that were set aside, by their numbers in the snapshot, from 0."""

    all: list[int]
    validation: list[int]
    """Those that choose the step or the candidate."""


class EarlierRun(Record, extra="allow"):
    """A stage that a continued run builds on."""

    run: str
    recipe: dict[str, Any] = {}
    stopped_after: int | None = None
    rows_are_known: bool = False
    tokenizer_changes: TokenizerChanges = TokenizerChanges()
    layout: Layout = USUAL_LAYOUT
    task: Task | None = None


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
    """The digest of a model in a folder."""
    start: Start | None = None


class Process(Record):
    """An id alone can pass to another process."""

    pid: int
    started: float
    """The process's start, in seconds that no change of the clock moves."""
    attempt: str = ""
    """For a worker: the folder that it writes to, so that a copy is not taken for running."""


class Request(Record):
    """What one worker is asked to do."""

    goal: Goal
    execution: dict[str, Any]
    """The recipe's keys that change only how it is learnt."""
    lines: dict[str, int]
    """The line where each key stood in the cell, for findings to point at."""
    preflight: Preflight
    at: float
    machine: str
    kernel: Process
    background: bool
    gpu: str | None = None
    """The card to plan for, in place of this machine's device."""
    scratch: str
    """A folder on that machine's own disk."""
    model: str | None = None
    """The folder in which a local base now lies."""
    notes: list[Finding] = []
    """What the kernel found as it read the recipe and looked for its run."""


_REQUEST, _SCORES, _TASK = TypeAdapter(Request), TypeAdapter(Scores), TypeAdapter(Task)
_EARLIER_RUNS, _REWARD_VALUES = TypeAdapter(list[EarlierRun]), TypeAdapter(dict[str, str])
_EVAL_ROWS, _CALIBRATION, _PROOF = (
    TypeAdapter(EvalRows),
    TypeAdapter(Calibration),
    TypeAdapter(Proof),
)


def _read(kind: TypeAdapter[T], path: Path) -> T | None:
    try:
        return parsed(kind, path.read_bytes(), path)
    except OSError:
        return None


def parsed(kind: TypeAdapter[T], content: bytes, path: Path) -> T | None:
    """None for a file that ends too early. A power cut can leave zeros in place of its end."""
    try:
        return kind.validate_json(content.rstrip(b"\0"))
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "json_invalid" and "EOF while parsing" in first["msg"]:
            return None
        raise FtmagicError(
            f"`{path}` is damaged, or a later ftmagic wrote it.",
            "Upgrade ftmagic, or copy the run again. If neither helps, delete that file: the run "
            "goes on from its checkpoints.",
            id="run-unreadable",
            evidence=first["msg"][:300],
        ) from None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def rows(self, part: Literal["train", "eval"]) -> Path:
        return self.path / "data" / f"{part}.jsonl"

    @property
    def images(self) -> Path:
        """The images' folder, which exists where the rows hold any."""
        return self.path / "data" / "images"

    @property
    def chat_template(self) -> Path:
        """A copy of the file that the recipe names, if it names one."""
        return self.path / "chat_template.jinja"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    def rung(self, number: int) -> Path:
        """Where the best candidate so far waits, until the choice is made."""
        return self.path / "rungs" / f"{number:02d}"

    @property
    def starting_adapter(self) -> Path:
        return self.path / "start"

    def has_its_start(self) -> bool:
        start, weights = self.manifest().start, weights_in(self.starting_adapter)
        return not start or (weights is not None and digest_of(weights) == start.digest)

    @property
    def earlier_rows(self) -> Path:
        return self.path / "data" / "earlier-rows.bin"

    def earlier_runs(self) -> list[EarlierRun]:
        return _read(_EARLIER_RUNS, self.path / "earlier-runs.json") or []

    def write_earlier_runs(self, runs: list[EarlierRun]) -> None:
        write_once(self.path / "earlier-runs.json", _EARLIER_RUNS.dump_json(runs, indent=1))

    def reward_values(self) -> dict[str, str]:
        return _read(_REWARD_VALUES, self.path / "reward-values.json") or {}

    def write_reward_values(self, digests: dict[str, str]) -> None:
        write_once(self.path / "reward-values.json", _REWARD_VALUES.dump_json(digests, indent=1))

    def task(self) -> Task | None:
        return _read(_TASK, self.path / "task.json")

    def write_task(self, task: Task) -> None:
        (self.path / "task.json").unlink(missing_ok=True)  # which was cut off
        write_once(self.path / "task.json", _TASK.dump_json(task, indent=1))

    def eval_rows(self) -> EvalRows | None:
        return _read(_EVAL_ROWS, self.path / "data" / "eval-rows.json")

    def write_eval_rows(self, rows: EvalRows) -> None:
        (path := self.path / "data" / "eval-rows.json").unlink(missing_ok=True)  # as above
        write_once(path, rows.model_dump_json().encode())

    def scores(self) -> Scores | None:
        return _read(_SCORES, self.path / "scores.json")

    def write_scores(self, scores: Scores) -> None:
        (self.path / "scores.json").unlink(missing_ok=True)  # which was cut off
        write_once(self.path / "scores.json", scores.model_dump_json().encode())

    def calibration(self, weights: str) -> Calibration | None:
        return _read(_CALIBRATION, self.path / "calibrations" / f"{weights}.json")

    def write_calibration(self, weights: str, calibration: Calibration) -> None:
        (path := self.path / "calibrations" / f"{weights}.json").unlink(missing_ok=True)  # as above
        write_once(path, calibration.model_dump_json().encode())

    def thresholds(self) -> list[Proof]:
        """In the order in which they were proven."""
        return list(filter(None, (_read(_PROOF, path) for path in self._threshold_files())))

    def write_threshold(self, proof: Proof) -> None:
        number = 1 + max((int(path.stem) for path in self._threshold_files()), default=0)
        write_once(self.path / f"thresholds/{number:04d}.json", proof.model_dump_json().encode())

    def _threshold_files(self) -> list[Path]:
        return sorted(self.path.glob(THRESHOLD_FILES))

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
            cure = "Copy the folder again. Or delete that file, and its cell writes it anew."
            raise self.damaged("its `run.json` cannot be read", cure) from None
        raise FtmagicError(
            f"The run in `{self.path}` has format {fields['format']}, and this ftmagic reads up "
            f"to {FORMAT_VERSION}.",
            "Upgrade ftmagic.",
            id="run-unreadable",
        )

    def damaged(
        self, cause: str, cure: str = "Copy the folder again, or run its cell."
    ) -> FtmagicError:
        return FtmagicError(
            f"`{self.path}` is not a whole run: {cause}.", cure, id="run-unreadable"
        )

    def attempt(self, number: int) -> "Attempt":
        return Attempt(self.path / "attempts" / f"{number:03d}")

    def attempt_numbers(self) -> list[int]:
        names = (path.name for path in self.path.glob("attempts/*"))
        return sorted(int(name) for name in names if name.isdecimal())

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
        return _read(_REQUEST, self.path / "request.json")

    @property
    def had_a_worker(self) -> bool:
        return any((self.path / name).exists() for name in ("events", "checkpoints"))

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
        return os.path.exists(self.path / "stop")  # noqa: PTH110  # also where access is lost

    def segment(self, number: int) -> Path:
        return self.path / "events" / f"{number:06d}.json"

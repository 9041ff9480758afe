"""How each process of a run on several devices ended. The supervisor makes one ending of them."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from ftmagic.messages import Record
from ftmagic.records.events import Ended
from ftmagic.records.files import write_once
from ftmagic.records.folder import Attempt


class Outcome(Record):
    ended: Ended
    at: float
    followed: bool = False
    """It ended only because another had."""


def write_outcome(attempt: Attempt, rank: int, outcome: Outcome) -> None:
    with suppress(FileExistsError):  # its first word stands
        write_once(attempt.path / "ranks" / f"{rank}.json", outcome.model_dump_json().encode())


def outcomes(attempt: Attempt) -> dict[int, Outcome]:
    found = {}
    for path in attempt.path.glob("ranks/*.json"):
        with suppress(OSError, ValidationError):
            found[int(path.stem)] = Outcome.model_validate_json(path.read_bytes())
    return found


def rank_log(attempt: Attempt, rank: int) -> Path:
    return attempt.path / "ranks" / f"{rank}.log"


def launcher_note(attempt: Attempt) -> Path:
    """Written by the kernel once Spark has returned, with its error if it had one."""
    return attempt.path / "ranks" / "spark.txt"

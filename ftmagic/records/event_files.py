"""What a worker writes as it goes: numbered files of events, and how each of its ranks ended."""

import io
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ftmagic.messages import Record
from ftmagic.records.events import Ended, Event
from ftmagic.records.files import write_once
from ftmagic.records.folder import Attempt, parsed

_EVENTS = TypeAdapter(list[Event], config={"ser_json_inf_nan": "strings"})
_SEGMENTS_PER_ARCHIVE = 50


class EventWriter:
    """Adds numbered segments after those that exist. An attempt has one writer at a time.

    With `archives`, segments are moved into zip files, for a host that limits their number.
    """

    def __init__(self, attempt: Attempt, *, archives: bool = False) -> None:
        self.attempt, self._archives = attempt, archives
        self._next = _last_segment(attempt) + 1

    def write(self, events: Sequence[Event]) -> None:
        # A full disk may leave a torn segment or none, and a live reader stops at a gap.
        while self.attempt.segment(self._next).exists():
            self._next += 1
        write_once(self.attempt.segment(self._next), _EVENTS.dump_json(list(events)))
        is_last = any(event.kind == "ended" for event in events)
        if self._archives and (is_last or self._next % _SEGMENTS_PER_ARCHIVE == 0):
            with suppress(OSError):  # the segments then stay as they are
                self._archive()
        self._next += 1

    def _archive(self) -> None:
        first = self._next - (self._next - 1) % _SEGMENTS_PER_ARCHIVE
        segments = [self.attempt.segment(number) for number in range(first, self._next + 1)]
        with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for path in segments:
                archive.writestr(path.name, path.read_bytes())
        write_once(_archive_of(self.attempt, self._next), content.getvalue(), durably=True)
        for path in segments:
            path.unlink()


class EventReader:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._next = attempt, 1
        self._last_at_first = _last_segment(attempt)  # any gap before it is a file that was lost
        self.passed_over = 0

    def read_new(self) -> list[Event]:
        events: list[Event] = []
        attempt, number = self._attempt, self._next
        while True:
            # Looked at first: once a later segment exists, this one can no longer grow.
            closed = number < self._last_at_first or _read_segment(attempt, number + 1) is not None
            found = parsed(_EVENTS, _read_segment(attempt, number) or b"", attempt.segment(number))
            if found is None and not closed:
                self._next = number
                return events
            events += found or ()
            self.passed_over += found is None
            number += 1


def _archive_of(attempt: Attempt, segment: int) -> Path:
    return attempt.path / "events" / f"{(segment - 1) // _SEGMENTS_PER_ARCHIVE:04d}.zip"


def _read_segment(attempt: Attempt, number: int) -> bytes | None:
    with suppress(FileNotFoundError):
        return attempt.segment(number).read_bytes()
    absent = suppress(FileNotFoundError, KeyError, zipfile.BadZipFile)
    with absent, zipfile.ZipFile(_archive_of(attempt, number)) as archive:
        return archive.read(attempt.segment(number).name)
    return None


def _last_segment(attempt: Attempt) -> int:
    names = [path.name for path in attempt.path.glob("events/*.json")]
    for path in attempt.path.glob("events/*.zip"):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            names += archive.namelist()
    stems = (name.removesuffix(".json") for name in names)
    return max((int(stem) for stem in stems if stem.isdecimal()), default=0)


class Outcome(Record):
    ended: Ended
    at: float
    followed: bool = False
    """Whether the rank ended only because another had."""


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

"""What every reader gives: records as they stand in a source, each with its place."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ftmagic.records.errors import DataError

MAX_ROW_CHARACTERS = 4_000_000
MAX_DEPTH = 32

Records = Iterator[tuple[int, Mapping[str, Any]]]
HeaderTest = Callable[[Sequence[str]], bool]
"""Whether these column names make a shape. Readers of grids find the header by it."""


@dataclass
class Table:
    name: str
    unit: str = "line"
    """What the records' numbers count."""
    records: Records = field(default_factory=lambda: iter(()))
    encoding: str | None = None
    """Only where it is not UTF-8."""
    skipped: Counter[str] = field(default_factory=Counter)

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def refuse(self, number: int, cause: str, fix: str) -> DataError:
        return DataError(f"{self.place(number)}: {cause}", fix)


class BadRow(Exception):
    """A fault in one record. Whoever knows its place turns it into a `DataError`."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix


TOO_LONG = (
    f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.",
    "Split it into shorter rows, or look there for a quote or bracket that is never closed.",
)
TOO_DEEP = (
    f"the row is nested deeper than the limit of {MAX_DEPTH} levels.",
    "Flatten it, or store the nested part as text.",
)

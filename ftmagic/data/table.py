"""What every reader gives: records as they stand in a source, each with its place."""

from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ftmagic.messages import DataError
from ftmagic.recipe.sources import Source

MAX_ROW_CHARACTERS = 4_000_000
DOCUMENT = "document"
"""The unit of a file that is one row."""
FILE = "file"
"""The unit of a table whose rows are its `files`."""

Records = Generator[tuple[int, Mapping[str, object]], None, None]
UsedColumns = Callable[[Sequence[str]], list[str]]
"""Gives the columns that a shape would read; none where they make no shape."""


@dataclass
class Table:
    name: str
    options: Source
    used_columns: UsedColumns
    unit: str = "line"
    """What the records' numbers count."""
    records: Records = field(init=False)
    encoding: str | None = None
    """The file's encoding, where it is not UTF-8."""
    skipped: Counter[str] = field(default_factory=Counter)

    part: str | None = None
    """The sheet or split that was read."""
    unread_columns: list[str] = field(default_factory=list)
    unread_files: Sequence[str] = ()
    """The files of the whole source that were not read."""
    stray_quotes: list[str] = field(default_factory=list)
    seed: int = 0
    sampled_from: int | None = None
    """The number of rows there were, where the reader has taken the source's `sample` itself."""
    partition: Mapping[str, str | None] = field(default_factory=dict)
    """Columns that the folders above the file name, as `label=spam` does."""

    folder: Path = Path()
    """The folder from which the cells' relative paths start."""
    files: Sequence[Path] = ()

    keeps_all: bool = False
    """Whether columns that play no role are wanted too."""
    headings: dict[str, str] = field(default_factory=dict)
    """Of a grid: each column's name in the records, with its heading as it was typed."""
    stored: Callable[[int, int], Any] | None = None
    """Of a typed source: its rows between two numbers, as a DataFrame or an Arrow table.

    It reaches the record that was read last, and may not reach earlier ones.
    """

    def narrowed(self, names: Sequence[str]) -> list[str] | None:
        """The columns worth fetching from a columnar source; None where they make no shape."""
        used = list(names) if self.keeps_all else self.used_columns(names)
        unread = set(names).difference(used or names)
        self.unread_columns = [name for name in names if name in unread]
        return used or None

    def place(self, number: int) -> str:
        if self.unit == FILE:
            return str(self.files[number])
        return self.name if self.unit == DOCUMENT else f"{self.name}, {self.unit} {number}"

    def refuse(self, number: int, cause: str, fix: str) -> DataError:
        return DataError(f"{self.place(number)}: {cause}", fix)


NAME_THE_ENCODING = (
    "Save it as UTF-8, or name its encoding: `data: {source: FILE, encoding: cp1252}`."
)
TOO_LONG = (
    f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.",
    "Split it into shorter rows, or look there for a quote or bracket that is never closed.",
)

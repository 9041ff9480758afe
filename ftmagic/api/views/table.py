"""A table of the user's own text, which is shown as it is."""

from collections.abc import Sequence
from dataclasses import dataclass

from ftmagic.messages import shortened

_LONGEST_CELL = 400


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    footer: str = ""
    title: str = ""
    shades: Sequence[Sequence[float]] = ()
    """In a matrix, for each cell: up to 1 where it is right, and down to -1 where it is wrong."""

    @property
    def cells(self) -> list[list[str]]:
        return [[shortened(cell, _LONGEST_CELL) for cell in row] for row in self.rows]

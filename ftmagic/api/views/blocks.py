"""The one view model: the blocks of a view, which `rendering` lays out as HTML or as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ftmagic.api.views.chart import Chart, Scatter
from ftmagic.messages import (
    Finding,
    Level,
    shortened,
)
from ftmagic.records.data import Images, Preview
from ftmagic.records.events import Figure, Setting

_LONGEST_CELL = 400

_GLYPHS = "▁▂▃▄▅▆▇█"

Tone = Literal["ok", "warning", "error", "fixed", "busy", "quiet"]

LEVEL_WORDS = {
    "error": "Error",
    "warning": "Warning",
    "fixed": "Fixed",
    "ok": "Passed",
    "not_checked": "Not checked",
}


@dataclass(frozen=True)
class Table:
    """A table whose cells are the user's own text, and are shown as they are."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    footer: str = ""
    title: str = ""
    shades: Sequence[Sequence[float]] = ()
    """In a matrix, for each cell: up to 1 where it is right, and down to -1 where it is wrong."""

    @property
    def cells(self) -> list[list[str]]:
        return [[shortened(cell, _LONGEST_CELL) for cell in row] for row in self.rows]


@dataclass(frozen=True)
class Bar:
    share: float
    label: str = ""
    marked: bool = False

    @property
    def glyph(self) -> str:
        return _GLYPHS[math.ceil(self.share * len(_GLYPHS)) - 1] if self.share else "·"


def shares(values: Sequence[float]) -> list[float]:
    finite = [value if math.isfinite(value) else 0 for value in values]
    top = max(finite, default=0)
    return [max(value, 0) / top if top > 0 else 0 for value in finite]


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    word: str
    sentence: str
    share: float | None = None
    """How far along a busy stage is, where that is known."""


@dataclass(frozen=True)
class SettingRow:
    label: str
    setting: Setting
    observed: str
    match: Literal["same", "differs", "unknown"]


@dataclass(frozen=True)
class Strip:
    recomputes: list[bool]
    caption: str


@dataclass(frozen=True)
class MemoryBar:
    """Lengths are shares of the whole bar."""

    headline: str
    parts: list[tuple[str, float]]
    limit: float
    observed: float | None


@dataclass(frozen=True)
class Lengths:
    bars: list[Bar]
    """The bars past the cut are marked."""
    cut_before: int | None
    """The index of the first bar that holds a cut row."""
    caption: str


@dataclass(frozen=True)
class Caption:
    """A line under a verdict. Its `hint` shows on hovering."""

    text: str
    hint: str = ""


@dataclass(frozen=True)
class Small:
    text: str


@dataclass(frozen=True)
class Verbatim:
    """The user's own text, in which a backtick marks nothing."""

    text: str


@dataclass(frozen=True)
class Code:
    """A line to copy, which is never wrapped."""

    code: str
    purpose: str = ""


@dataclass(frozen=True)
class Previews:
    rows: list[Preview]

    @property
    def is_marked(self) -> bool:
        return any(piece.trained for piece in self.rows[0].pieces)


Part = str | Small | Verbatim | Code | Previews | Images | Lengths | Strip | MemoryBar
"""A `str` is prose, in which backticks mark code."""


@dataclass(frozen=True)
class Rows:
    rows: Sequence[tuple[str, Part | list[Part]]]
    """Each row is a label, and what stands beside it."""

    @property
    def parts(self) -> list[tuple[str, list[Part]]]:
        return [(label, it if isinstance(it, list) else [it]) for label, it in self.rows]


@dataclass(frozen=True)
class Settings:
    rows: list[SettingRow]
    unplanned: str
    """What stands for a value that is not planned."""


@dataclass(frozen=True)
class Figures:
    figures: list[Figure]


@dataclass(frozen=True)
class Plot:
    title: str
    chart: Chart
    sketch: str = ""
    """The curve in glyphs, for wherever it cannot be drawn. With it, a plot has no heading."""


@dataclass(frozen=True)
class Tradeoff:
    """It is left out of text, where a table beside it has the same figures."""

    title: str
    scatter: Scatter


@dataclass(frozen=True)
class SideBySide:
    plots: list[Plot]


@dataclass(frozen=True)
class Checks:
    """Findings that need no attention, folded away."""

    level: Level
    findings: list[Finding]


@dataclass(frozen=True)
class Fold:
    summary: str
    blocks: "list[Block]"
    is_open: bool


Block = (
    Verdict
    | Caption
    | Finding
    | Rows
    | Table
    | Settings
    | Figures
    | Plot
    | Tradeoff
    | SideBySide
    | Checks
    | Fold
)

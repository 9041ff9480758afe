"""A recipe made from another tool's file, and what became of each of that file's keys."""

from dataclasses import dataclass
from typing import Literal

Fate = Literal[
    "to fill in", "not supported", "not a key", "carried", "translated", "default", "auto",
    "no effect",
]  # fmt: skip


@dataclass(frozen=True)
class KeyNote:
    fate: Fate
    key: str
    value: str
    """As it may be shown. Empty where the source leaves the key out."""
    remark: str
    place: str = ""


@dataclass(frozen=True)
class Imported:
    file: str
    tool: str
    recipe: str
    notes: list[KeyNote]
    code: str = ""
    """The part of a script that defines the recipe's rewards and rows."""

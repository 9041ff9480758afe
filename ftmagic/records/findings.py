"""What a check, or a failure, has to say."""

from typing import Literal

from ftmagic.records.base import Record

EXAMPLES_KEPT = 3

Level = Literal["error", "warning", "fixed", "ok", "not_checked"]


class Finding(Record):
    id: str
    level: Level
    message: str
    evidence: str = ""
    fix: str = ""
    key: str | None = None
    """The recipe key at fault, as a dotted path."""
    line: int | None = None
    """Where that key stands in the cell or file."""
    ignored: bool = False
    """Listed under `ignore:`. An ignored error is kept as a warning."""

    def __str__(self) -> str:
        where = f"line {self.line}: " if self.line else ""
        return f"{where}{self.message} {self.fix}".rstrip()


class Occurrences(Record):
    """How often a fault occurs, with the first few places."""

    count: int = 0
    examples: list[str] = []

    def __bool__(self) -> bool:
        return self.count > 0


def occurrences(places: list[str]) -> Occurrences:
    return Occurrences(count=len(places), examples=places[:EXAMPLES_KEPT])


def fixed(id: str, message: str, evidence: str = "") -> Finding:
    return Finding(id=id, level="fixed", message=message, evidence=evidence)


def mistake(key: str | None, message: str, fix: str = "", line: int | None = None) -> Finding:
    return Finding(id="recipe-mistake", level="error", message=message, fix=fix, key=key, line=line)

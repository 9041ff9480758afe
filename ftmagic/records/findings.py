"""What a check, or a failure, has to say."""

from typing import Literal

from ftmagic.records.base import Record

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


def fixed(id: str, message: str, evidence: str = "") -> Finding:
    return Finding(id=id, level="fixed", message=message, evidence=evidence)

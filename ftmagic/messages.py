"""What ftmagic tells its user: findings, the errors that carry them, and their wording."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Literal

from pydantic import BaseModel, ConfigDict

EXAMPLES_KEPT = 3

Level = Literal["error", "warning", "fixed", "ok", "not_checked"]


class Record(BaseModel):
    """An immutable value that survives JSON, a loss of NaN included."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", protected_namespaces=())


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(byte_count: float) -> str:
    if byte_count >= 2**30:
        return f"{byte_count / 2**30:.1f} GiB"
    if byte_count >= 2**20:
        return f"{byte_count / 2**20:.0f} MiB"
    return f"{byte_count / 2**10:.0f} KiB"


def magnitude(number: int) -> str:
    for unit, suffix in ((10**9, "B"), (10**6, "M")):
        if number >= unit:
            return f"{number / unit:.3g}{suffix}"
    return f"{number:,}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def roughly(seconds: float) -> str:
    if seconds < 60:
        return "under a minute"
    return f"about {seconds / 60:.0f} min" if seconds < 5400 else f"about {seconds / 3600:.1f} h"


def listing(items: Iterable[object], last: str = "and", most: int = 12) -> str:
    words = [str(item) for item in items]
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most:,} more"]
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def code(items: Iterable[object], last: str = "and", most: int = 12) -> str:
    return listing((f"`{shortened(str(item))}`" for item in items), last, most)


def shortened(text: str, most: int = 60) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def numbered(name: str) -> Iterator[str]:
    """The name, and then `name-2`, `name-3` and so on, for taking the first that is free."""
    yield name
    yield from (f"{name}-{number}" for number in count(2))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A question that names the nearest known word, or nothing where none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word[:100].casefold(), by_folded, n=1, cutoff=0.65)
    return f"Did you mean `{by_folded[nearest[0]]}`?" if nearest else ""


def columns_line(columns: Mapping[str, str]) -> str:
    def quoted(name: str) -> str:
        is_plain = re.fullmatch(r"\w[\w .-]*\w|\w", name) and name != "null"
        return name if is_plain else json.dumps(name, ensure_ascii=False)

    return "columns: {" + ", ".join(f"{r}: {quoted(name)}" for r, name in columns.items()) + "}"


class Finding(Record):
    id: str
    level: Level
    message: str
    evidence: str = ""
    fix: str = ""
    key: str | None = None
    """The recipe key at fault, as a dotted path."""
    line: int | None = None
    """The line where that key stands in the cell or file."""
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


class FtmagicError(Exception):
    """The base of every failure that ftmagic expects. Anything else is a bug."""

    findings: list[Finding]
    _default_id = "failed"

    def __init__(self, message: str, fix: str = "", *, id: str = "", evidence: str = "") -> None:
        super().__init__(f"{message} {fix}".rstrip())
        self.findings = [
            Finding(
                id=id or self._default_id,
                level="error",
                message=message,
                fix=fix,
                evidence=evidence,
            )
        ]

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines alone, and the cell still fails, which stops Run All.
        return f"{type(self).__name__}: {self}".splitlines()


class RecipeError(FtmagicError):
    """Every mistake in a recipe; `findings` holds them one by one."""

    _default_id = "recipe-mistake"


def recipe_error(mistakes: Sequence[Finding]) -> RecipeError:
    ordered = sorted(mistakes, key=lambda mistake: mistake.line or 0)
    listed = "".join(f"\n  {mistake}" for mistake in ordered)
    error = RecipeError(f"The recipe has {counted(len(ordered), 'mistake')}:{listed}")
    error.findings = ordered
    return error


class DataError(FtmagicError):
    """A source that cannot be read as rows to train on."""

    _default_id = "data-unreadable"

"""What a script's expressions are, short of running them. Known values stay plain Python."""

import ast
from dataclasses import dataclass, field
from typing import Any

from ftmagic.importers.python.cells import Cell
from ftmagic.importers.source_keys import Entry

UNKNOWN = object()


@dataclass(frozen=True)
class Symbol:
    """Something imported or built in, by its dotted name."""

    path: str


@dataclass(eq=False)
class Part:
    """An attribute or an item of something that is not known."""

    owner: Any
    key: Any


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    cell: Cell
    scopes: list[dict[str, Any]]


@dataclass(eq=False)
class Settings:
    """A class of the script's, one of its instances, or a parsed command line."""

    fields: dict[str, Any]
    is_parsed: bool = False


@dataclass(frozen=True)
class Step:
    """A statement that the script has passed."""

    node: ast.stmt
    cell: Cell | None = None
    """None for one that stands in for the script's own."""
    value: Any = None
    """What it assigned."""


@dataclass(eq=False)
class Call:
    callee: Any
    arguments: list[Entry]
    keywords: dict[str, Entry]
    place: str
    before: list[Step] = field(default_factory=list)
    """For a trainer, the statements that lead to it."""

    @property
    def name(self) -> str:
        return name_of(self.callee)

    @property
    def owner(self) -> Any:
        """What stands before the dot."""
        if isinstance(self.callee, Symbol):
            return Symbol(self.callee.path.rpartition(".")[0])
        return self.callee.owner if isinstance(self.callee, Part) else None

    def entries(self, *positional: str) -> dict[str, Entry]:
        return dict(zip(positional, self.arguments, strict=False)) | self.keywords

    def value(self, *positional: str) -> Any:
        """Of the last of these parameters."""
        entry = self.entries(*positional).get(positional[-1])
        return entry.value if entry else None


def name_of(value: object) -> str:
    if isinstance(value, Symbol):
        return value.path.rpartition(".")[2]
    return value.key if isinstance(value, Part) and isinstance(value.key, str) else ""


def is_call(value: object, *names: str) -> bool:
    return isinstance(value, Call) and value.name in names


def is_unsloths(value: object) -> bool:
    callee = value.callee if isinstance(value, Call) else None
    return isinstance(callee, Symbol) and callee.path.startswith(("unsloth", "Fast"))

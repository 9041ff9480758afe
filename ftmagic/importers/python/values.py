"""A script as parsed cells, and the values that its expressions have, short of running them."""

import ast
import json
import operator
import posixpath
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ftmagic.importers.draft import Draft
from ftmagic.importers.files import read_text, unreadable
from ftmagic.importers.source_keys import Entry, is_plain

_MOST_CHARACTERS = 500_000
_AROUND_PYTHON = re.compile(r"\A(\s*)%%(time|capture|finetune\b.*--python)\b.*")

UNKNOWN = object()

_LONGEST, _LARGEST = 100_000, 10**18

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda first, second: +first * +second,  # the signs refuse text and lists
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda base, power: base**power if abs(power) <= 64 else UNKNOWN,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (abs, bool, float, int, len, list, max, min, str)},
    "os.path.join": posixpath.join,
}
TEXT_METHODS = ("lower", "split", "startswith", "endswith", "strip")


@dataclass(frozen=True)
class Cell:
    label: str
    source: str
    statements: list[ast.stmt]

    def place(self, node: ast.stmt | ast.expr) -> str:
        return f"{self.label}line {node.lineno}"

    def lines_of(self, node: ast.stmt) -> str:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        return "\n".join(self._lines[first - 1 : node.end_lineno])

    @cached_property
    def _lines(self) -> list[str]:
        return self.source.split("\n")


def read_cells(path: Path, draft: Draft) -> list[Cell]:
    is_notebook = path.suffix.lower() == ".ipynb"
    sources = _of_a_notebook(path) if is_notebook else {"": read_text(path)}
    if sum(map(len, sources.values())) > _MOST_CHARACTERS:
        message = f"`{path}` has more than {_MOST_CHARACTERS:,} characters of code."
        raise unreadable(message, "Import a copy with the training code alone.")
    cells = []
    for label, source in sources.items():
        try:
            cells.append(_parsed(label, re.sub(r"\r\n?", "\n", source)))
        except (SyntaxError, ValueError, RuntimeError, MemoryError) as error:
            cause = str(error).replace("<unknown>, ", "") or "it is nested too deeply"
            if not is_notebook:
                raise unreadable(f"`{path}` is not Python: {cause}.", "Mend it.") from None
            draft.note("not supported", label.strip(", "), f"It is not Python: {cause}.")
    return cells


def _parsed(label: str, source: str) -> Cell:
    with warnings.catch_warnings(action="ignore"):  # as of `"\d"`
        try:
            return Cell(label, source, ast.parse(source).body)
        except SyntaxError:
            from IPython.core.inputtransformer2 import TransformerManager

            source = _AROUND_PYTHON.sub(r"\1", source)
            blank = "\n" * source[: -len(source.lstrip())].count("\n")  # which IPython strips
            source = blank + TransformerManager().transform_cell(source)
            return Cell(label, source, ast.parse(source).body)


def _of_a_notebook(path: Path) -> dict[str, str]:
    text = read_text(path)
    try:
        cells = enumerate(json.loads(text)["cells"], 1)
        return {f"cell {n}, ": "".join(c["source"]) for n, c in cells if c["cell_type"] == "code"}
    except (ValueError, KeyError, TypeError, RecursionError):
        message = f"`{path}` is not a whole Jupyter notebook."
        raise unreadable(message, "Save it again, or download its raw form.") from None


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
        """The value of the last of these parameters."""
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


def operate(sign: ast.AST, *operands: object) -> Any:
    return apply(_OPERATORS[type(sign)], *operands) if type(sign) in _OPERATORS else UNKNOWN


def apply(function: Callable[..., object], *operands: object) -> Any:
    if not all(map(is_plain, operands)):
        return UNKNOWN
    try:
        return bounded(function(*operands))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return UNKNOWN


def bounded(value: Any) -> Any:
    if isinstance(value, int | float):
        return value if abs(value) < _LARGEST else UNKNOWN
    return value if is_plain(value) and len(value or "") < _LONGEST else UNKNOWN

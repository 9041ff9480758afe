"""A script or a notebook as parsed cells."""

import ast
import json
import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ftmagic.importers.draft import Draft
from ftmagic.importers.files import read_text, unreadable

_MOST_CHARACTERS = 500_000
_AROUND_PYTHON = re.compile(r"\A(\s*)%%(time|capture|finetune\b.*--python)\b.*")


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

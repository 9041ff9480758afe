"""Cells that were meant for `%%finetune`, and that IPython would take for Python."""

import ast
import re
from typing import TYPE_CHECKING

from ftmagic.ui.commands import commands_in

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


_CELL_MAGIC = re.compile(r"%%finetune(\s|$)")
_LINE_MAGIC = re.compile(r"%finetune(?:\s+(\S+).*)?\s*$")
_RECIPE_LINE = re.compile(r"(model|data|method):(\s|$)")


def register(shell: "InteractiveShell") -> None:
    unregister(shell)
    shell.input_transformers_cleanup.append(mend)


def unregister(shell: "InteractiveShell") -> None:
    transformers = shell.input_transformers_cleanup
    transformers[:] = [each for each in transformers if getattr(each, "__module__", "") != __name__]


def mend(lines: list[str]) -> list[str]:
    """Any other cell is left as it is."""
    code = [n for n, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")]
    if not code:
        return lines
    first = lines[code[0]]
    if _CELL_MAGIC.match(first):  # blank lines in the comments' place keep the lines' numbers
        return [first, *["\n"] * code[0], *lines[code[0] + 1 :]]
    if first.startswith("%%"):
        return lines
    for number in (each for each in code if "finetune" in lines[each]):
        single = _LINE_MAGIC.match(lines[number])
        is_single = single and single[1] not in commands_in("notebook")
        if is_single and any(map(_RECIPE_LINE.match, lines[number:])):
            cure = f"A recipe needs two percent signs: `%{lines[number].strip()}`."
        elif _CELL_MAGIC.match(lines[number]):
            cure = "`%%finetune` must begin its cell. Move what is above it to a cell of its own."
        else:
            continue
        if _statements("".join(lines[:number])) is not None:  # and so it is not inside a string
            return [f"raise __import__('IPython').core.error.UsageError({cure!r})\n"]
    return lines


def is_python(body: str) -> bool:
    """A recipe's `key: value` is also Python, as an annotation, and so is a lone word."""
    return any(
        not isinstance(each, ast.AnnAssign | ast.Expr) or isinstance(each.value, ast.Call)
        for each in _statements(body) or ()
    )


def _statements(text: str) -> list[ast.stmt] | None:
    try:
        return ast.parse(re.sub(r"(?m)^([ \t]*)[%!].*", r"\1pass", text)).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None

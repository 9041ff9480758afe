"""What a function's code says, in a form that neither its layout nor Python's version changes."""

import ast
import linecache
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from codes_in(each) if isinstance(each, CodeType) else ()


def syntax_of(function: FunctionType) -> str | None:
    """None where its source is not at hand, as after `exec`. Stored runs are found by this."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(source)
        # A script that is edited after it has run no longer says what its functions do.
        is_of_a_script = function.__module__ == "__main__" and Path(code.co_filename).is_file()
        if is_of_a_script and code not in codes_in(compile(tree, "", "exec", dont_inherit=True)):
            return None
        if found := [node for node in ast.walk(tree) if _defines(node, code)]:
            return repr(_outline(found[-1]))  # the innermost
    return None


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        first = min(each.lineno for each in (node, *node.decorator_list))
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.Lambda):
        return False
    # Several lambdas can share a line, so one is told by where its instructions stand.
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno) and all(
        start <= (line, column or 0) and (last or 0, stop) <= end
        for line, last, column, stop in code.co_positions()
        if line and stop
    )


def _outline(node: object) -> object:
    """Empty fields are left out, since later versions of Python add some."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, list):
        return [_outline(each) for each in node if not _is_a_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: each for name, each in ast.iter_fields(node) if each not in (None, [])}
    if isinstance(node, ast.JoinedStr):  # into which some versions put empty texts
        fields = {"values": [each for each in node.values if getattr(each, "value", 0) != ""]}
    if isinstance(node, _Definition):
        fields = {name: fields[name] for name in ("args", "body")}
    return type(node).__name__, [(name, _outline(fields[name])) for name in sorted(fields)]


def _is_a_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

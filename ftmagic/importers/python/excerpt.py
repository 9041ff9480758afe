"""The statements of a script that its rows and rewards need, for the user to read and run."""

import ast
import textwrap
from collections.abc import Iterator, Sequence

from ftmagic.host.secrets import scrubbed
from ftmagic.importers.python.values import Call, Settings, Step, is_call, is_unsloths
from ftmagic.importers.source_keys import is_plain, is_secret

_CHANGING = ("append", "extend", "insert", "update", "add", "setdefault", "remove", "pop", "sort")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def excerpt(steps: Sequence[Step], ending: Sequence[str], names: set[str], model: object) -> str:
    """What defines `names`, and then the statements in `ending`."""
    every = [each for step in steps for each in _standing_alone(step, model)]
    every += [Step(node) for line in ending for node in ast.parse(line).body]
    wanted, kept = set(names), _slice(every, names)
    # A function looks its globals up when it is called, and so may use later ones.
    while (
        later := {n for s in kept if isinstance(s.node, _DEFINITIONS) for n in _reads(s.node)}
        - wanted
    ):
        wanted |= later
        kept = _slice(every, wanted)
    parts = (f"\n{_text(s)}\n" if isinstance(s.node, _DEFINITIONS) else _text(s) for s in kept)
    return scrubbed("\n".join(parts).strip())


def _slice(steps: Sequence[Step], names: set[str]) -> list[Step]:
    needed, kept = set(names), []
    for step in reversed(steps):
        bound = set(_binds(step.node))
        if needed & (bound | set(_changes(step.node))):
            kept.append(step)
            is_sure = not isinstance(step.node, ast.If | ast.For | ast.While | ast.Try | ast.Match)
            needed = (needed - bound if is_sure else needed) | _reads(step.node)
    return kept[::-1]


def _standing_alone(step: Step, model: object) -> Iterator[Step]:
    """Without a command line, and without loading the model for its tokenizer's sake."""
    node, value = step.node, step.value
    value = value[0] if isinstance(value, list) and value else value
    names = list(_binds(node))
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            one = (
                ast.Import([alias])
                if isinstance(node, ast.Import)
                else ast.ImportFrom(node.module, [alias], node.level)
            )
            yield Step(one)
    elif isinstance(value, Settings) and value.is_parsed and names:
        known = {k: v for k, v in value.fields.items() if is_plain(v) and not is_secret(k)}
        yield from _written(
            f"from types import SimpleNamespace\n{names[0]} = SimpleNamespace(**{known!r})"
        )
    elif is_unsloths(value) and is_call(value, "from_pretrained") and len(names) == 2:
        yield from _written(
            "from transformers import AutoTokenizer\n"
            f"{names[1]} = AutoTokenizer.from_pretrained({model!r})"
        )
    elif not (isinstance(value, Call) and is_unsloths(value) and value.name == "get_chat_template"):
        yield step


def _written(source: str) -> list[Step]:
    return [Step(node) for node in ast.parse(source).body]


def _text(step: Step) -> str:
    """The script's own lines, unless taking their indent away would change what they say."""
    same = ast.dump(step.node)
    text = textwrap.dedent(step.cell.lines_of(step.node)) if step.cell else ""
    try:
        is_same = list(map(ast.dump, ast.parse(text).body)) == [same]
    except SyntaxError:
        is_same = False
    return text if is_same else ast.unparse(step.node)


def _in_this_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _in_this_scope(child)


def _binds(statement: ast.AST) -> Iterator[str]:
    for node in _in_this_scope(statement):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                yield name
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.alias(name, other):
                yield other or name.partition(".")[0]


def _changes(statement: ast.stmt) -> Iterator[str]:
    for node in _in_this_scope(statement):
        match node:
            case ast.Attribute(owner, _, ast.Store()) | ast.Subscript(owner, _, ast.Store()):
                yield from _reads(owner)
            case ast.Expr(ast.Call(ast.Attribute(owner, method), _, keywords)):
                if method in _CHANGING or any(each.arg == "inplace" for each in keywords):
                    yield from _reads(owner)


def _reads(node: ast.AST) -> set[str]:
    if isinstance(node, ast.AugAssign):
        return _reads(node.value) | set(_binds(node.target)) | _reads(node.target)
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    children = list(ast.iter_child_nodes(node))
    read = set().union(*map(_reads, children))
    if not isinstance(node, _SCOPES):
        return read
    shared = {
        name for each in ast.walk(node) if isinstance(each, ast.Global) for name in each.names
    }
    return read - {name for child in children for name in _binds(child)} | shared

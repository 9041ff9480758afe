"""A renamed argument. Python names one at a time; this names all that the cell holds."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator

from ftmagic.host.diagnosis.renames import MOVED_IMPORTS, RENAMES, Rename
from ftmagic.messages import Finding, counted, shortened

_UNEXPECTED = re.compile(r"(?:(\w+)\.)?\w+\(\) got an unexpected keyword argument '(\w+)'")
_IMPORT = re.compile(r"cannot import name '(\w+)' from '(?:trl|peft|transformers)")
_LIBRARIES = ("trl", "transformers")


def refused_name(text: str) -> str | None:
    found = _UNEXPECTED.search(text) or _IMPORT.search(text)
    return found[found.lastindex or 1] if found else None


def explain_renamed(text: str, source: str) -> Finding | None:
    name = refused_name(text)
    if name is None or not (name in MOVED_IMPORTS or any(r.old == name for r in RENAMES)):
        return None
    listed = sorted(set(_old_names(source)))
    lines = [f"line {line}: {change}" for line, _, change in listed]
    if name not in (old for _, old, _ in listed):
        if not (change := _from_message(text, name)):
            return None
        lines.append(change)
    others = f" The cell has {counted(len(lines), 'such name')}." if len(lines) > 1 else ""
    return Finding(
        id="version-mismatch",
        level="error",
        message=f"`{name}` is from an older version of the libraries.{others}",
        fix="\n".join([f"Change {'them all' if others else 'it'}:", *lines]),
    )


def _from_message(text: str, name: str) -> str | None:
    if name in MOVED_IMPORTS:
        return f"`{name}` is now {MOVED_IMPORTS[name]}"
    found = _UNEXPECTED.search(text)
    owner = found[1] if found else None
    # A model's constructor gets what `from_pretrained` does not know.
    owner = "from_pretrained" if re.search(r"For[A-Z]|Model$", owner or "") else owner
    fitting = [r for r in RENAMES if r.old == name and (owner is None or owner in r.callees)]
    return _change(fitting[0], "...") if fitting else None


def _old_names(source: str) -> Iterator[tuple[int, str, str]]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    assigned = {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and "experimental" not in (node.module or ""):
            for alias in node.names:
                if now := MOVED_IMPORTS.get(alias.name):
                    yield alias.lineno, alias.name, f"`{alias.name}` is now {now}"
        elif isinstance(node, ast.Call):
            callee = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            for name, value in _keywords(node, assigned):
                for rename in RENAMES:
                    if rename.old == name and callee in rename.callees and _is_gone(name, node):
                        yield value.lineno, name, _change(rename, ast.unparse(value))


def _keywords(node: ast.expr, assigned: dict[str, ast.expr]) -> Iterator[tuple[str, ast.expr]]:
    """Those of a call or a dict, through `**` too."""
    pairs: list[tuple[object, ast.expr]] = []
    if isinstance(node, ast.Call):
        pairs = [(keyword.arg, keyword.value) for keyword in node.keywords]
    elif isinstance(node, ast.Dict):
        pairs = [
            (getattr(k, "value", None), v) for k, v in zip(node.keys, node.values, strict=True)
        ]
    for name, value in pairs:
        if isinstance(name, str):
            yield name, value
        else:
            key = getattr(value, "id", "")
            rest = {other: each for other, each in assigned.items() if other != key}
            yield from _keywords(assigned.get(key, value), rest)


def _is_gone(name: str, call: ast.Call) -> bool:
    """By the installed library, where it is loaded: an older host still takes some."""
    callee = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if callee == "from_pretrained":
        owner = ast.unparse(getattr(call.func, "value", call.func))
        version = str(getattr(sys.modules.get("transformers"), "__version__", ""))
        # Unsloth's loaders take `load_in_4bit` as their own argument.
        return not owner.startswith("Fast") and not version.startswith("4.")
    for library in filter(None, map(sys.modules.get, _LIBRARIES)):
        if kind := vars(library).get(callee):
            return name not in inspect.signature(kind).parameters
    return True


def _change(rename: Rename, value: str) -> str:
    return f"`{rename.old}` is now {rename.now.replace('VALUE', shortened(value, 40))}"

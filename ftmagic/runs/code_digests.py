"""Digests of the user's code and of all that it reads, which are the same in every kernel.

A pickle is not: it holds the order of sets, ids of objects, and the caches of libraries.
"""

import ast
import hashlib
import inspect
import linecache
import logging
import re
import site
import sys
import sysconfig
from collections.abc import (
    Callable,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    MutableSet,
    Sequence,
    Set,
)
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

_PLAIN = str | bytes | bytearray | int | float | complex | range | None
_CODE = FunctionType, MethodType, CodeType, partial, type, tuple, frozenset, re.Pattern
_MUTABLE = MutableMapping, MutableSequence, MutableSet

Parts = Callable[[object], dict[str, object]]
_CLASS_FIELDS = ("__annotations__", "__pydantic_fields__")

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def digest_of_code(function: object) -> str:
    """A digest of the function's source, and of the functions and the plain values that it
    names."""
    try:
        return _Digests(parts_of, with_data=False).of(function)
    except RecursionError:
        return hashlib.sha256(cloudpickle.dumps(function)).hexdigest()


def values_read_by(function: object, parts: Parts | None = None) -> dict[str, str]:
    """A digest of everything that it reads, by the name under which it reads each."""
    digests = _Digests(parts or parts_of, with_data=True)
    try:
        return {name: digests.of(part) for name, part in digests.parts_of(function).items()}
    except RecursionError:
        return {"values": hashlib.sha256(cloudpickle.dumps(function)).hexdigest()}


def _is_written_by_the_user(function: FunctionType) -> bool:
    """Whether the user wrote the function: not a library, and not by Python, as the methods of a
    dataclass are."""
    file = getattr(inspect.unwrap(function), "__code__", function.__code__).co_filename
    is_generated = file == "<string>" and function.__name__.startswith("__")
    return _is_the_users(function) and not (is_generated or _is_installed(file))


class _Digests:
    def __init__(self, parts_of: Parts, *, with_data: bool) -> None:
        self.parts_of, self._with_data = parts_of, with_data
        # Each value is kept beside its digest, or a later one could be given its id.
        self._known: dict[int, tuple[object, str]] = {}

    def of(self, value: object) -> str:
        if isinstance(value, _PLAIN):
            return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
        if id(value) not in self._known:
            self._known[id(value)] = value, "cycle"
            self._known[id(value)] = value, self.of(" ".join(self._contents(value)))
        return self._known[id(value)][1]

    def _contents(self, value: object) -> Iterator[str]:
        """The digests of the value's contents, in order where Python's `==` minds the order."""
        yield type(value).__name__
        is_code = isinstance(value, _CODE) or _is_the_users(type(value))
        if not self._with_data and (isinstance(value, _MUTABLE) or not is_code):
            return
        if isinstance(value, Mapping):
            yield from sorted(self.of(key) + self.of(item) for key, item in value.items())
        elif isinstance(value, Set):
            yield from sorted(map(self.of, value))
        elif isinstance(value, Sequence):
            yield from map(self.of, value)
        elif isinstance(value, np.ndarray | np.generic):
            content = value.tolist() if value.dtype.hasobject else value.tobytes()
            yield from (str(value.shape), str(value.dtype), self.of(content))
        if _is_the_users(type(value)) or not isinstance(
            value, Mapping | Set | Sequence | np.ndarray
        ):
            yield from sorted(name + self.of(part) for name, part in self.parts_of(value).items())


def parts_of(value: object) -> dict[str, object]:
    """What a value is made of, by name, with source in the place of bytecode."""
    parts = compiled_parts_of(value)
    if isinstance(value, type):
        return {
            name: part
            for name, part in parts.items()
            if not isinstance(part, FunctionType) or _is_written_by_the_user(part)
        }
    if isinstance(value, FunctionType) and "its code" in parts:
        return parts | {"its code": syntax_of(value) or value.__code__}
    return parts


def compiled_parts_of(value: object) -> dict[str, object]:
    if isinstance(value, FunctionType):
        return _of_a_function(value)
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if inspect.ismethod(value) or (inspect.isbuiltin(value) and value.__self__ is not None):
        return {"self": value.__self__, "method": getattr(value, "__func__", value.__name__)}
    if isinstance(value, staticmethod | classmethod | property):
        return {"function": value.fget if isinstance(value, property) else value.__func__}
    if isinstance(value, CodeType):
        return {"code": value.co_code, "names": value.co_names, "constants": value.co_consts}
    if isinstance(value, re.Pattern):
        return {"pattern": value.pattern, "flags": value.flags}
    if isinstance(value, type) and _is_the_users(value):
        return {"bases": value.__bases__} | {
            name: each
            for name, each in vars(value).items()
            if not name.startswith("__") or name in _CLASS_FIELDS or inspect.isfunction(each)
        }
    if isinstance(value, type | ModuleType | logging.Logger):
        return {"name": getattr(value, "__name__", "")}
    if _is_the_users(type(value)) and not hasattr(type(value), "state_dict"):
        slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
        state = {name: getattr(value, name, None) for name in slots if name != "__weakref__"}
        return {"class": type(value), **state, **getattr(value, "__dict__", {})}
    return _of_a_librarys_object(value)


def _of_a_function(function: FunctionType) -> dict[str, object]:
    parts = dict(vars(function))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not bound yet
            parts[name] = cell.cell_contents
    if not _is_the_users(function):
        return parts | {"name": function.__qualname__}
    names = {name for code in codes_in(function.__code__) for name in code.co_names}
    parts |= {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    modules = [(name, each) for name, each in parts.items() if isinstance(each, ModuleType)]
    for prefix, module in modules:  # which grows, for `package.module.TABLE`
        for name in sorted(names & vars(module).keys()) if _is_the_users(module) else ():
            parts[f"{prefix}.{name}"] = part = getattr(module, name)
            if isinstance(part, ModuleType) and all(part is not each for _, each in modules):
                modules.append((f"{prefix}.{name}", part))
    defaults = function.__defaults__, function.__kwdefaults__
    return parts | {"its code": function.__code__, "its defaults": defaults}


def _of_a_librarys_object(value: Any) -> dict[str, Any]:
    """An object's data where it offers that, else its public attributes: private ones are often
    caches."""
    kind = type(value)
    parts = {"class": kind}
    if hasattr(kind, "detach"):  # a tensor, which may be on a GPU or in bf16
        return parts | {"values": value.detach().cpu().float().numpy()}
    if hasattr(kind, "__array__") and not isinstance(value, np.generic):
        labels = getattr(value, "axes", None) or getattr(value, "columns", None)
        return parts | {"values": np.asarray(value), "labels": labels}
    for method in ("state_dict", "to_dict"):
        with suppress(AttributeError, TypeError):
            return parts | {"values": getattr(kind, method)(value)}
    state = getattr(value, "__dict__", {})
    if public := {n: each for n, each in state.items() if n[:1] != "_" or n == "__wrapped__"}:
        return parts | public
    return parts | {"text": re.sub(r"0x[0-9a-fA-F]+", "", repr(value))}


def _is_the_users(definition: type | FunctionType | ModuleType) -> bool:
    """Written in a notebook or in a file of the user's own, and so liable to be edited."""
    name = definition.__name__ if isinstance(definition, ModuleType) else definition.__module__
    if name == "__main__" or name not in sys.modules:
        return True
    module = sys.modules[name]
    path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return bool(path) and not _is_installed(str(path))


@cache
def _is_installed(path: str) -> bool:
    homes = (sysconfig.get_path("stdlib"), *site.getsitepackages())
    parts = Path(path).parts
    return "site-packages" in parts or "dist-packages" in parts or path.startswith(homes)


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

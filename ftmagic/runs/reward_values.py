"""Digests of all that a reward function reads, which are the same in every kernel.

A pickle is not: it holds the order of sets, ids of objects, and the caches of libraries.
"""

import hashlib
import inspect
import logging
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from ftmagic.runs.source_code import codes_in, syntax_of

_PLAIN = str | bytes | bytearray | int | float | complex | range | None
_CLASS_FIELDS = ("__annotations__", "__pydantic_fields__")


def values_read_by(reward: object, *, by_bytecode: bool = False) -> dict[str, str]:
    """By the name under which the reward reads each. Release 0.2 went `by_bytecode`."""
    digests = _Digests(_parts_of if by_bytecode else _parts_in_any_python)
    try:
        return {name: digests.of(part) for name, part in digests.parts_of(reward).items()}
    except RecursionError:
        return {"values": hashlib.sha256(cloudpickle.dumps(reward)).hexdigest()}


def is_written_by_the_user(function: FunctionType) -> bool:
    """Not by a library, and not by Python, as the methods of a dataclass are."""
    file = getattr(inspect.unwrap(function), "__code__", function.__code__).co_filename
    is_generated = file == "<string>" and function.__name__.startswith("__")
    return _is_the_users(function) and not (is_generated or _is_installed(file))


class _Digests:
    def __init__(self, parts_of: Callable[[object], dict[str, object]]) -> None:
        self.parts_of = parts_of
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
        """In order where Python's `==` minds the order."""
        yield type(value).__name__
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


def _parts_in_any_python(value: object) -> dict[str, object]:
    parts = _parts_of(value)
    if isinstance(value, type):
        return {
            name: part
            for name, part in parts.items()
            if not isinstance(part, FunctionType) or is_written_by_the_user(part)
        }
    if isinstance(value, FunctionType) and "its code" in parts:
        return parts | {"its code": syntax_of(value) or value.__code__}
    return parts


def _parts_of(value: object) -> dict[str, object]:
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
    """Its data where it offers that, else its public attributes: private ones are often caches."""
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

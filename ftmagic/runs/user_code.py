"""Rewards, metrics and callbacks in the kernel: finding, telling apart and packing them."""

import hashlib
import inspect
import pickle
import pkgutil
import re
import runpy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from ftmagic.messages import RecipeError, mistake, numbered, recipe_error, shortened
from ftmagic.recipe.derived import code_under
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.recipe import Recipe, lines_of
from ftmagic.recipe.rewards import CODE_KEYS, Reward
from ftmagic.runs.reward_values import is_written_by_the_user, values_read_by
from ftmagic.runs.source_code import codes_in, syntax_of

_MOST_PARTS = 500
SOURCE = "their source"
"""Among the values, for all the code together. Release 0.2 did not store it."""


@dataclass(frozen=True)
class PackedCode:
    pickled: bytes = b""
    digest: str = ""
    """Of their code and the plain values that they name. It is a part of the run's fingerprint."""
    values: dict[str, str] = field(default_factory=dict)
    """A digest of each thing that they read. A run is the same only where these are too."""
    by_bytecode: "PackedCode | None" = None
    """The same as releases 0.1 and 0.2 took it, which differs by the version of Python."""


def pack_code(recipe: Recipe) -> PackedCode:
    packed: dict[str, dict[str, bytes]] = {key: {} for key in CODE_KEYS}
    functions: list[tuple[str, str, object]] = []
    for key, named in ((k, each) for k in CODE_KEYS for each in code_under(recipe, k)):
        try:
            function = named.function or _find(named, key)
            name = next(each for each in numbered(named.name) if each not in packed[key])
            packed[key][name] = _pickled(named.name, function, key)
        except RecipeError as error:
            raise recipe_error(locate(error.findings, lines_of(recipe))) from None
        functions.append((key, name, function))
    if not functions:
        return PackedCode()
    digest, values = _identify(functions, by_bytecode=False)
    earlier = PackedCode(b"", *_identify(functions, by_bytecode=True))
    return PackedCode(pickle.dumps(packed), digest, values and values | {SOURCE: digest}, earlier)


def _identify(
    functions: list[tuple[str, str, object]], *, by_bytecode: bool
) -> tuple[str, dict[str, str]]:
    digest, values = hashlib.sha256(), dict[str, str]()
    for key, name, function in functions:
        parts = _parts(function)
        identities = [_by_bytecode(part) for _, part in parts] if by_bytecode else _by_source(parts)
        digest.update(repr(identities).encode())
        if key != "callbacks":  # which mostly write to what they name
            read = values_read_by(function, by_bytecode=by_bytecode)
            values |= {f"{name}: {part}": each for part, each in read.items()}
    return digest.hexdigest(), values


def _refusal(key: str, message: str, fix: str) -> RecipeError:
    return recipe_error([mistake(key, message, fix)])


def _find(reward: Reward, key: str) -> object:
    place, _, name = reward.label.rpartition(":")
    if not place:
        raise _refusal(
            key, f"`{reward.label}` is text here.", "Give the function itself, unquoted."
        )
    try:
        found = (
            runpy.run_path(str(Path(place).expanduser())).get(name)
            if place.endswith(".py")
            else getattr(pkgutil.resolve_name(place), name, None)
        )
    except Exception as error:
        cause = f"`{place}` cannot be loaded: {type(error).__name__}: {shortened(str(error), 200)}"
        raise _refusal(key, cause, "Check its path, and that it runs.") from None
    if not (hasattr(found, "on_step_end") if key == "callbacks" else callable(found)):
        what = "callback" if key == "callbacks" else "function"
        raise _refusal(key, f"`{place}` has no {what} `{name}`.", "Check its name.")
    return found


def _pickled(name: str, function: object, key: str) -> bytes:
    if not (reason := _why_stuck(function)):
        return bytes(cloudpickle.dumps(function))
    path, part = [(path, part) for path, part in _parts(function) if _why_stuck(part)][-1]
    through = "".join(f", through `{each}`" for each in path[-2::-1])
    culprit = f"it uses `{path[-1]}`, a {type(part).__name__}{through}" if path else reason
    raise _refusal(
        key,
        f"The {key[:-1]} `{name}` cannot travel to the worker, which is another process: "
        f"{culprit}.",
        "Make that object inside the function, or pass the plain values that it needs.",
    )


def _why_stuck(part: object) -> str:
    try:
        cloudpickle.dumps(part)
    except Exception as error:  # each object refuses in a way of its own
        return shortened(str(error), 200) or type(error).__name__
    return ""


def _parts(function: object) -> list[tuple[tuple[str, ...], object]]:
    """It, and what it names, nearest first, each with the names that lead there."""
    found: list[tuple[tuple[str, ...], object]] = [((), function)]
    opened = {id(function)}
    for path, owner in found:
        for name, part in _named_by(owner) if len(found) < _MOST_PARTS else ():
            if id(part) not in opened or _is_plain(part):
                opened.add(id(part))
                found.append(((*path, name), part))
    return found


def _named_by(owner: object) -> Iterator[tuple[str, object]]:
    if isinstance(owner, partial):
        yield "func", owner.func
        yield from ((f"args[{index}]", each) for index, each in enumerate(owner.args))
        yield from owner.keywords.items()
    elif inspect.ismethod(owner):
        yield from (("self", owner.__self__), (owner.__name__, owner.__func__))
    elif inspect.isfunction(owner) and _is_the_users(owner):
        names = dict.fromkeys(name for code in codes_in(owner.__code__) for name in code.co_names)
        yield from ((n, owner.__globals__[n]) for n in names if n in owner.__globals__)
        with suppress(ValueError):  # a variable of its closure is not bound yet
            yield from inspect.getclosurevars(owner).nonlocals.items()
        parameters = inspect.signature(owner).parameters.values()
        yield from (
            (each.name, each.default) for each in parameters if each.default is not each.empty
        )
    elif isinstance(owner, type) and hasattr(owner, "on_step_end"):
        yield from ((n, each) for n, each in vars(owner).items() if inspect.isfunction(each))
    elif _is_the_users(type(owner)):
        yield from getattr(owner, "__dict__", {}).items()
        yield from ((n, each) for n, each in vars(type(owner)).items() if inspect.isfunction(each))


def _is_the_users(definition: Any) -> bool:
    """Made in a notebook, a script or a function, and so not imported by the worker."""
    return definition.__module__ in ("__main__", "<run_path>") or "<" in definition.__qualname__


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | bytes | int | float | None)


def _by_source(parts: list[tuple[tuple[str, ...], object]]) -> list[object]:
    """Stored runs are found by this, so it must not change. Python's version orders the parts."""
    identities, passed_over = set[str](), set[tuple[str, ...]]()
    for path, part in parts:
        if any(path[:end] in passed_over for end in range(len(path))):
            continue
        if not inspect.isfunction(part):
            if (plain := _by_bytecode(part)) is not None:
                identities.add(ascii((path[-1:], plain)))
        elif is_written_by_the_user(part):
            identities.add(ascii((path[-1:], syntax_of(part) or _by_bytecode(part))))
        elif path and path[-1].startswith("__"):  # a method that Python has made
            passed_over.add(path)
        else:
            identities.add(ascii((path[-1:], part.__qualname__)))
    return [*sorted(identities)]


def _by_bytecode(part: object) -> object:
    """Stored runs are found by this too."""
    if not inspect.isfunction(part):
        if isinstance(part, frozenset):  # as `in {"a", "b"}` compiles to, in this process's order
            return sorted(repr(each) for each in part if _is_plain(each))
        return part if _is_plain(part) else part.pattern if isinstance(part, re.Pattern) else None
    return [
        (code.co_code, code.co_names, [*map(_by_bytecode, code.co_consts)])
        for code in codes_in(part.__code__)
    ]

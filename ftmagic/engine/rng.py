"""Putting random streams back: the process's own, and those that a data set or a collator holds."""

import inspect
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

# Far enough for a data set inside a subset, with a transform that has a generator.
_DEPTH = 4


@contextmanager
def random_streams_kept(device: torch.device, holders: Iterable[object] = ()) -> Iterator[None]:
    devices = [] if device.type == "cpu" else [device]
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for each in _within(holders):
            if isinstance(each, random.Random) and not isinstance(each, random.SystemRandom):
                stack.callback(each.setstate, each.getstate())
            elif isinstance(each, np.random.RandomState | torch.Generator):
                stack.callback(each.set_state, each.get_state())  # type: ignore[arg-type]
            elif isinstance(each, np.random.Generator):
                stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield


def _within(holders: Iterable[object]) -> list[Any]:
    found: dict[int, Any] = {}
    level = list(holders)
    for _ in range(_DEPTH + 1):
        fresh = {id(each): each for each in level if id(each) not in found}
        found |= fresh
        level = [part for each in fresh.values() for part in _parts(each)]
    return list(found.values())


def _parts(holder: Any) -> list[Any]:
    """Attributes, and the variables that a function or a data set's own method names."""
    if isinstance(holder, type | ModuleType | torch.nn.Module):
        return []
    if isinstance(holder, partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if inspect.isfunction(holder):
        with suppress(ValueError):  # a variable of its closure is not bound yet
            names = inspect.getclosurevars(holder)
            return [*names.nonlocals.values(), *names.globals.values()]
    if inspect.ismethod(holder):
        return [holder.__self__, holder.__func__]
    if isinstance(holder, dict):  # a `datasets` transform stands in one
        return [holder["transform"]] if "transform" in holder else []
    methods = (vars(type(holder)).get(name) for name in ("__getitem__", "__iter__", "__call__"))
    return [*getattr(holder, "__dict__", {}).values(), *filter(inspect.isfunction, methods)]

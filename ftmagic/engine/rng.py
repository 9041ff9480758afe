"""Putting random streams back: the process's own, and those that a data set or a collator holds."""

import inspect
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType

import numpy as np
import torch

# Far enough for a data set inside a subset, with a transform that has a generator.
_DEPTH = 4


@contextmanager
def rng_state_kept(device: torch.device, owners: Iterable[object] = ()) -> Iterator[None]:
    devices = [] if device.type == "cpu" else [device]
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for each in _reachable_from(owners):
            if isinstance(each, random.Random) and not isinstance(each, random.SystemRandom):
                stack.callback(each.setstate, each.getstate())
            elif isinstance(each, np.random.RandomState | torch.Generator):
                stack.callback(each.set_state, each.get_state())  # type: ignore[arg-type]
            elif isinstance(each, np.random.Generator):
                stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield


def _reachable_from(owners: Iterable[object]) -> list[object]:
    found: dict[int, object] = {}
    level = list(owners)
    for _ in range(_DEPTH + 1):
        fresh = {id(each): each for each in level if id(each) not in found}
        found |= fresh
        level = [part for each in fresh.values() for part in _parts(each)]
    return list(found.values())


def _parts(owner: object) -> list[object]:
    """Attributes, and the variables that a function or a data set's own method names."""
    if isinstance(owner, type | ModuleType | torch.nn.Module):
        return []
    if isinstance(owner, partial):
        return [owner.func, *owner.args, *owner.keywords.values()]
    if inspect.isfunction(owner):
        with suppress(ValueError):  # a variable of its closure is not bound yet
            names = inspect.getclosurevars(owner)
            return [*names.nonlocals.values(), *names.globals.values()]
    if inspect.ismethod(owner):
        return [owner.__self__, owner.__func__]
    if isinstance(owner, dict):  # a `datasets` transform stands in one
        return [owner["transform"]] if "transform" in owner else []
    methods = (vars(type(owner)).get(name) for name in ("__getitem__", "__iter__", "__call__"))
    return [*getattr(owner, "__dict__", {}).values(), *filter(inspect.isfunction, methods)]

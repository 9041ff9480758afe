"""What hosts put in the place of `Trainer.train`, and stepping past it."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import Any

from ftmagic.records.trainer import Wrapper

# By the code, not by `__name__`: MLflow's wrapper copies the name of what it wraps.
_HOSTS_BY_FUNCTION = {
    "safe_patch_function": "MLflow autologging",
    "patched_fit_function": "dbruntime.huggingface_patches",
}
_DEEPEST = 20


def wrappers_of(kind: type) -> list[Wrapper]:
    """Outermost first. Those inside one that has to stay cannot be bypassed either."""
    found = [each for owner in _owners(kind) for each in _peel(vars(owner)["train"])[0]]
    return list({each.name: each for each in found}.values())


@contextmanager
def bypassed(kind: type) -> Iterator[None]:
    """Only for the length of one call: MLflow reinstalls whatever it finds here when it patches."""
    with ExitStack() as stack:
        for owner in _owners(kind):
            wrapped = vars(owner)["train"]
            stack.callback(setattr, owner, "train", wrapped)
            owner.train = _peel(wrapped)[1]
        yield


def _owners(kind: type) -> list[Any]:
    """A subclass of the user's own may define `train` as it likes."""
    stock = (each for each in kind.__mro__ if each.__module__.startswith(("transformers.", "trl.")))
    return [each for each in stock if "train" in vars(each)]


def _peel(function: object) -> tuple[list[Wrapper], Any]:
    """The wrappers around a method, and what is left once the hosts' are taken off."""
    chain = [function]
    while not _is_stock(chain[-1]) and len(chain) < _DEEPEST and (inner := _inner(chain[-1])):
        chain.append(inner)
    is_safe = _is_stock(chain[-1])
    wrappers, remaining = [], function
    for depth, each in enumerate(chain[:-1] if is_safe else chain):
        # Any other wrapper may change what is learnt, as Unsloth's does.
        is_safe = is_safe and _host(each) is not None
        remaining = chain[depth + 1] if is_safe else remaining
        wrappers.append(Wrapper(name=_host(each) or _described(each), can_be_bypassed=is_safe))
    return wrappers, remaining


def _inner(function: object) -> Any:
    if hasattr(function, "__wrapped__"):
        return function.__wrapped__
    closure = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    return closure.get("original_method")


def _is_stock(function: object) -> bool:
    if not inspect.isfunction(function) or function.__code__.co_name != "train":
        return False
    path = PurePath(function.__code__.co_filename)
    return path.suffix == ".py" and str(function.__globals__.get("__name__")).startswith(
        ("transformers.", "trl.")
    )


def _host(function: object) -> str | None:
    if not inspect.isfunction(function):
        return None
    if "dbruntime" in PurePath(function.__code__.co_filename).parts:
        return _HOSTS_BY_FUNCTION["patched_fit_function"]
    return _HOSTS_BY_FUNCTION.get(function.__code__.co_name)


def _described(function: object) -> str:
    if inspect.isfunction(function):
        return f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"
    return type(function).__qualname__

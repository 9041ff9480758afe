"""Hiding variables for a while, and putting the environment back afterwards."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

_STACK = {
    "accelerate", "bitsandbytes", "datasets", "ftmagic", "peft", "torch", "transformers", "trl",
}  # fmt: skip
_PLUMBING = {"os", "collections.abc", "_collections_abc"}


class Hidden:
    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self.afterwards = dict(os.environ)

    def hide(self, names: Iterable[str]) -> None:
        self.variables |= {name: os.environ.pop(name) for name in names}


@contextmanager
def restored_environment() -> Iterator[Hidden]:
    """Undo what ftmagic and the training libraries set. What the user's own code set stays."""
    hidden, plain = Hidden(), type(os.environ)

    def set_item(environ: "os._Environ[str]", name: str, value: str) -> None:
        plain.__setitem__(environ, name, value)
        if _is_users(sys._getframe()):
            hidden.afterwards[name] = value

    def delete_item(environ: "os._Environ[str]", name: str) -> None:
        plain.__delitem__(environ, name)
        if _is_users(sys._getframe()):
            hidden.afterwards.pop(name, None)

    # The object stays the same, because modules hold it through `from os import environ`.
    members = {"__setitem__": set_item, "__delitem__": delete_item}
    os.environ.__class__ = type(plain.__name__, (plain,), members)
    try:
        yield hidden
    finally:
        os.environ.__class__ = plain
        for name in os.environ.keys() - hidden.afterwards.keys():
            del os.environ[name]
        os.environ.update(hidden.afterwards)


def _is_users(frame: FrameType) -> bool:
    """Whether the caller is neither the training stack nor a module that is being imported."""
    caller = frame.f_back
    while caller and caller.f_globals.get("__name__") in _PLUMBING:
        caller = caller.f_back
    names = caller.f_globals if caller else {}
    is_importing = getattr(names.get("__spec__"), "_initializing", False)
    return not is_importing and str(names.get("__name__")).partition(".")[0] not in _STACK

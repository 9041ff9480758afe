"""What keeps tensors alive in a notebook, and letting go of what the user never asked to keep."""

import gc
import logging
import re
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


Storages = dict[tuple[str, int], int]
"""Bytes, by device and address."""

_LAST = ("last_exc", "last_value", "last_traceback", "last_type")
_OUTPUT_NAME = re.compile(r"_{1,3}|_\d+")
# A walk stops here, so that a notebook's variables cannot make it take long.
_MOST_OBJECTS = 1_000_000


def storages_under(roots: Iterable[object]) -> Storages:
    if not (torch := sys.modules.get("torch")):
        return {}
    # Through any of these, everything is reachable.
    walls: tuple[type, ...] = (type, ModuleType, FunctionType, CodeType, logging.Logger)
    if traitlets := sys.modules.get("traitlets"):
        walls += (traitlets.HasTraits,)
    waiting, found = list(roots), {}
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        each: Any = waiting.pop()
        kind = type(each)
        if id(each) in seen or issubclass(kind, walls) or (kind is dict and "__builtins__" in each):
            continue
        seen.add(id(each))
        if issubclass(kind, torch.Tensor) and each.layout == torch.strided and not each.is_meta:
            storage = each.untyped_storage()
            found[str(each.device), storage.data_ptr()] = storage.nbytes()
            waiting += [each.grad] if each.is_leaf else []
        waiting += filter(gc.is_tracked, gc.get_referents(each))
    return found


def variables_holding(shell: "InteractiveShell") -> dict[str, Storages]:
    ours = _output_names(shell)
    held = {
        name: storages_under([value])
        for name, value in list(shell.user_ns.items())
        if name not in ours and shell.user_ns[name] is not _outputs(shell)
    }
    return {name: storages for name, storages in held.items() if storages}


def pinned_by_history(shell: "InteractiveShell") -> Storages:
    """Tensors that old tracebacks and `Out[]` hold, and no variable does."""
    pinned = storages_under([*_old_errors(shell), *_outputs(shell).values()])
    if pinned and shell:
        for storages in variables_holding(shell).values():
            pinned = {key: count for key, count in pinned.items() if key not in storages}
    return pinned


def forget_history(shell: "InteractiveShell") -> list[int]:
    """Drop the last traceback, and the outputs that hold tensors. Returns their numbers."""
    for each in _old_errors(shell):
        # IPython's formatters cache frames, so the frames themselves are emptied.
        _empty_frames(each)
    for name in _LAST:
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = shell.last_execution_result = None

    outputs = _outputs(shell)
    heavy = {number: value for number, value in outputs.items() if storages_under([value])}
    for name in _output_names(shell):
        if any(shell.user_ns[name] is value for value in heavy.values()):
            _forget_output_name(shell, name)
    for name in ("_", "__", "___"):
        if storages_under([getattr(shell.displayhook, name)]):
            setattr(shell.displayhook, name, "")
    for number in heavy:
        del outputs[number]
    return list(heavy)


def _old_errors(shell: "InteractiveShell") -> list[Any]:
    errors = [getattr(sys, name, None) for name in _LAST]
    if shell:
        result = shell.last_execution_result
        errors += [getattr(shell.InteractiveTB, "tb", None), result and result.error_in_exec]
    return [each for each in errors if each is not None and not isinstance(each, type)]


def _empty_frames(error: Any) -> None:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        trace = getattr(error, "__traceback__", error)
        traceback.clear_frames(trace)
        for frame, _ in traceback.walk_tb(trace):
            frame.f_locals  # noqa: B018  # before Python 3.13, this renews the frame's own copy
        error = getattr(error, "__cause__", None) or getattr(error, "__context__", None)


def _outputs(shell: "InteractiveShell") -> dict[int, object]:
    return shell.history_manager.output_hist if shell else {}


def _output_names(shell: "InteractiveShell") -> set[str]:
    """`_`, `_7` and the like, unless the user has assigned to them."""
    return {
        name
        for name, value in shell.user_ns_hidden.items()
        if _OUTPUT_NAME.fullmatch(name) and name in shell.user_ns and shell.user_ns[name] is value
    }


def _forget_output_name(shell: "InteractiveShell", name: str) -> None:
    for names in (shell.user_ns, shell.user_ns_hidden):
        if name.strip("_"):
            del names[name]
        else:
            names[name] = ""  # IPython stops keeping outputs once it finds `_` changed or gone

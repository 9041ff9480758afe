"""MLflow autologging and whatever else hosts put in the place of `Trainer.train`.

A script may set `HF_HOME` or `CUDA_VISIBLE_DEVICES` above its imports, which must come after.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import PurePath
from types import ModuleType
from typing import Any

from ftmagic.host.internals import is_autologging_suspended
from ftmagic.records.trainer import Wrapper

# By the code, not by `__name__`: MLflow's wrapper copies the name of what it wraps.
_HOSTS_BY_FUNCTION = {
    "safe_patch_function": "MLflow autologging",
    "patched_fit_function": "dbruntime.huggingface_patches",
}
_DEEPEST = 20

MODULE = "mlflow.utils.autologging_utils"


@contextmanager
def once_imported(
    name: str, context: Callable[[], AbstractContextManager[object]]
) -> Iterator[None]:
    """Be inside `context` from the moment that the module exists."""
    with ExitStack() as stack:
        if name in sys.modules:
            stack.enter_context(context())
        else:
            finder = _Watcher(name, lambda: stack.enter_context(context()))
            sys.meta_path.insert(0, finder)
            stack.callback(sys.meta_path.remove, finder)
        yield


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then = name, then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or target is not None:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if found and found.loader:
            loader: Any = found.loader
            execute = loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                if self in sys.meta_path:
                    self._then()

            loader.exec_module = execute_then_act
        return found


def wrappers_of(kind: type) -> list[Wrapper]:
    """Outermost first. Those inside one that has to stay cannot be bypassed either."""
    found = [each for owner in _owners(kind) for each in _peel(vars(owner)["train"])[0]]
    return list({each.name: each for each in found}.values())


@contextmanager
def bypassed(kind: type) -> Iterator[None]:
    """Step past the hosts' wrappers for the length of one call: MLflow reinstalls whatever it finds
    here when it patches."""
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


def _utilities() -> Any:
    return sys.modules.get(MODULE)


def configured_integrations() -> list[str]:
    """`mlflow` stands for the global `mlflow.autolog()`, which hooks libraries on import."""
    configs = _utilities().AUTOLOGGING_INTEGRATIONS if _utilities() else {}
    return sorted(name for name, config in configs.items() if not config.get("disable", True))


def active_integrations() -> list[str]:
    return [] if _utilities() and is_autologging_suspended() else configured_integrations()


def suspended() -> AbstractContextManager[object]:
    """Pause autologging and leave its settings alone."""
    # MLflow's own context does not nest: leaving an inner one would switch autologging back on.
    if not _utilities() or is_autologging_suspended():
        return nullcontext()
    context: AbstractContextManager[object] = _utilities().disable_autologging()
    return context

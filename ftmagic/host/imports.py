"""Acting on a library once it is imported, without being the one that imports it.

A script may set `HF_HOME` or `CUDA_VISIBLE_DEVICES` above its imports, which must come after.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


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

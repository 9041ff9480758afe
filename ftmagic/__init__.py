"""Fine-tune a language model from one notebook cell.

Public names are imported on first use, so that `%load_ext ftmagic` costs next to nothing.
"""

import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from ftmagic.api.finetune import check, plan, train
    from ftmagic.api.guarding import guard
    from ftmagic.api.own_code import load_model
    from ftmagic.api.reports import Environment, Evaluation, Report, Threshold, environment
    from ftmagic.api.run import Run, RunError, open_run
    from ftmagic.messages import DataError, FtmagicError, RecipeError
    from ftmagic.recipe.recipe import Recipe

__all__ = [
    "DataError",
    "Environment",
    "Evaluation",
    "FtmagicError",
    "Recipe",
    "RecipeError",
    "Report",
    "Run",
    "RunError",
    "Threshold",
    "check",
    "environment",
    "guard",
    "load_model",
    "open_run",
    "plan",
    "train",
]

_NAMES_BY_MODULE = {
    "api.finetune": ("check", "plan", "train"),
    "api.guarding": ("guard",),
    "api.own_code": ("load_model",),
    "api.reports": ("Environment", "Evaluation", "Report", "Threshold", "environment"),
    "api.run": ("Run", "RunError", "open_run"),
    "messages": ("DataError", "FtmagicError", "RecipeError"),
    "recipe.recipe": ("Recipe",),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Register `%%finetune`, `%finetune` and their completion. Loading patches nothing."""
    from ftmagic.host.versions import restart_advice
    from ftmagic.ui.notebook import completion, lines
    from ftmagic.ui.notebook.magics import FinetuneMagics

    shell.register_magics(FinetuneMagics)
    completion.register(shell)
    lines.register(shell)
    if advice := restart_advice():
        print(advice, file=sys.stderr)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    from ftmagic.ui.notebook import completion, lines

    with suppress(KeyError, ValueError):  # no form was opened
        magics: Any = shell.magics_manager.registry["FinetuneMagics"]
        shell.events.unregister("post_run_cell", magics.after_cell)
    completion.unregister(shell)
    lines.unregister(shell)

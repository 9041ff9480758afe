"""The one trained model that this process keeps loaded between calls."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.watch import Watch

if TYPE_CHECKING:
    from ftmagic.inference.tuned_model import TunedModel

_held: "dict[Path, TunedModel]" = {}


def held_model(run: Watch) -> "TunedModel":
    if (adapter := run.adapter()) not in _held:
        from ftmagic.inference.tuned_model import load_tuned

        recipe = recipe_on_its_base(run)
        release_held_model()
        _held[adapter] = load_tuned(adapter, recipe, run.facts, run.manifest.created)
    return _held[adapter]


def take_model(run: Watch) -> "TunedModel":
    """The model, for a caller that changes it, as a merge does. It is no longer held."""
    tuned = held_model(run)
    release_held_model()
    return tuned


def release_held_model() -> None:
    _held.clear()
    if loaded := sys.modules.get("ftmagic.inference.tuned_model"):
        loaded.return_freed_memory()

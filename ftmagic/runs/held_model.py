"""The one trained model that this process keeps loaded between calls."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ftmagic.messages import FtmagicError
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.watch import Watch

if TYPE_CHECKING:
    from ftmagic.inference.tuned_model import TunedClassifier, TunedModel

_held: "dict[Path, TunedModel | TunedClassifier]" = {}


def held_model(run: Watch) -> "TunedModel | TunedClassifier":
    if (adapter := run.adapter()) not in _held:
        from ftmagic.inference.tuned_model import load_saved

        about = recipe_on_its_base(run), run.facts
        release_held_model()
        _held[adapter] = load_saved(adapter, *about, run.manifest.created)
    return _held[adapter]


def is_held(run: Watch) -> bool:
    return run.adapter() in _held


def refuse_a_classifier(run: Watch, what: str) -> None:
    """`what` names a thing that only a decoder can do."""
    run.adapter()  # which says why, if nothing was trained
    if run.facts.is_classifier:
        raise FtmagicError(
            f"{what} is for a model that writes, and `{run.recipe.model}` is a classifier.",
            "Call `predict` for its answers, and `evaluate` for its scores.",
        )


def held_decoder(run: Watch, what: str) -> "TunedModel":
    refuse_a_classifier(run, what)
    return cast("TunedModel", held_model(run))


def take_model(run: Watch) -> "TunedModel":
    """The decoder, for a caller that changes it, as a merge does. It is no longer held."""
    tuned = held_decoder(run, "This")
    release_held_model()
    return tuned


def release_held_model() -> None:
    _held.clear()
    if loaded := sys.modules.get("ftmagic.inference.tuned_model"):
        loaded.return_freed_memory()

"""What a run has trained, and the one model that this process keeps loaded between calls."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ftmagic.api.tracked import Tracked
from ftmagic.data.snapshot import with_shared
from ftmagic.inference.prediction.calibration import Calibration
from ftmagic.recipe.recipe import Recipe, join_keys
from ftmagic.records.checkpoints import Checkpoint
from ftmagic.records.data import Data
from ftmagic.records.errors import FtmagicError
from ftmagic.records.facts import Facts
from ftmagic.records.folder import weights_in
from ftmagic.runs.base import recipe_on_its_base

if TYPE_CHECKING:
    from ftmagic.inference.predictor import Predictor

_loaded: "dict[Path, Predictor]" = {}


def release_held_model() -> None:
    _loaded.clear()
    if inference := sys.modules.get("ftmagic.inference.predictor"):
        inference.return_freed_memory()


class Result:
    def __init__(self, tracked: Tracked) -> None:
        self.tracked = tracked
        self._verified: object = None
        self._data: tuple[Data | None, Data | None] = None, None
        self.calibrations: dict[object, Calibration | None] = {}

    @property
    def facts(self) -> Facts:
        facts = self.tracked.state.trained
        if not (facts and facts.plan):
            raise self.tracked.watch.folder.damaged("the record of how it was trained is lost")
        if facts.data is not self._data[0]:  # since an earlier release's rows are read for it
            folder = self.tracked.watch.folder
            self._data = (
                facts.data,
                facts.data and with_shared(facts.data, folder, self.recipe.system),
            )
        return facts.model_copy(update={"data": self._data[1]})

    @property
    def recipe(self) -> Recipe:
        watch = self.tracked.watch
        return join_keys(watch.experiment, watch.request.execution)

    def adapter(self) -> Path:
        """Raises, with the reason, if there is none or it is damaged."""
        state, path = self.tracked.state, self.tracked.watch.folder.path
        if not state.ended:
            message = f"The run `{state.name}` has no adapter yet, because it is still running."
            raise FtmagicError(message, "Call its `wait()` or its `stop()` first.")
        if not state.ended.adapter:
            message = f"The run `{state.name}` has no adapter, because it {state.status}."
            raise FtmagicError(message, "Its `report` says why. Run the cell again.")
        if not weights_in(folder := path / state.ended.adapter):
            message = f"The adapter of the run `{state.name}` has been removed from `{path}`."
            raise FtmagicError(message, "Put it back, or run the cell again.")
        # Reading every byte takes a while, so it is done again only once a file has changed.
        stamps = [(f, f.stat().st_size, f.stat().st_mtime_ns) for f in folder.iterdir()]
        if stamps != self._verified:
            Checkpoint(folder).refuse_damage()
            self._verified = stamps
        return folder

    def predictor(self) -> "Predictor":
        if (adapter := self.adapter()) not in _loaded:
            from ftmagic.inference.predictor import load_predictor

            recipe = recipe_on_its_base(self.tracked.watch)
            release_held_model()
            created = self.tracked.watch.manifest.created
            _loaded[adapter] = load_predictor(adapter, recipe, self.facts, created)
        return _loaded[adapter]

    def give_up_predictor(self) -> "Predictor":
        """For a caller that changes its model, as a merge does."""
        predictor = self.predictor()
        release_held_model()
        return predictor

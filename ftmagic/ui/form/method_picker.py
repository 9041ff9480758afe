"""Choosing what the model learns from, and whether all of it is tuned."""

import ipywidgets as widgets

from ftmagic.methods import DEFAULT_METHOD, METHODS
from ftmagic.recipe.rewards import rewards_among
from ftmagic.recipe.writing import Variable
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.form.editor import Editor
from ftmagic.ui.form.fields import Row

_METHODS = {f"{each.learns_from} ({name.upper()})": name for name, each in METHODS.items()}
_EXTENTS = {"adapters (LoRA)": False, "every weight": True}


class MethodPicker:
    def __init__(self, draft: Draft, editor: Editor) -> None:
        self._draft = draft
        self._method = widgets.Dropdown(description="Learn from", options=_METHODS)
        self._extent = widgets.Dropdown(description="Tune", options=_EXTENTS)
        self.row = Row(self._method)
        self.extent_row = Row(
            self._extent, help="Tuning all weights takes about 16 bytes for each."
        )
        editor.on_choice(self._method, self._choose)
        editor.on_choice(self._extent, self._tune)

    def refresh(self) -> None:
        self._method.value = self._draft.method
        self._extent.value = self._draft.is_overridden("lora")

    def _choose(self, method: str) -> None:
        draft = self._draft
        draft.is_method_chosen = True
        draft.set("method", None if method == DEFAULT_METHOD.name else method)
        draft.override("rewards", None, not draft.takes("rewards"))
        if draft.takes("rewards") and not draft.get("rewards"):
            draft.set("rewards", [*map(Variable, rewards_among(draft.variables))] or None)

    def _tune(self, is_all: bool) -> None:
        self._draft.override("lora", "none", is_all)

"""Choosing what the model learns from, and whether all of it is tuned."""

import ipywidgets as widgets

from ftmagic.form.draft import Draft
from ftmagic.form.editor import Editor
from ftmagic.form.fields import Row
from ftmagic.recipe.rewards import rewards_among
from ftmagic.recipe.values import OFF_WORDS
from ftmagic.recipe.writing import Variable

_METHODS = {
    "answers (SFT)": "sft",
    "better and worse answers (DPO)": "dpo",
    "reward functions (GRPO)": "grpo",
}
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
        editor.on_choice(self._extent, lambda is_all: draft.set("lora", "none" if is_all else None))

    def refresh(self) -> None:
        self._method.value = self._draft.method
        self._extent.value = self._draft.text("lora").lower() in ("none", *OFF_WORDS)

    def _choose(self, method: str) -> None:
        self._draft.set("method", method)
        self._draft.set(self._draft.columns_path, None)
        likely = rewards_among(self._draft.variables) if method == "grpo" else ()
        self._draft.set("rewards", [*map(Variable, likely)] or None)

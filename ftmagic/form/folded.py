"""The settings that few people need, folded away in three tabs."""

from collections.abc import Collection, Sequence

import ipywidgets as widgets

from ftmagic.form.draft import Draft
from ftmagic.form.fields import Field

_ABOUT_ROWS = ("data", "eval_data", "columns", "template_options", "train_on", "max_length")
_TABS = ("Learning", "Rows", "Running")


class Folded:
    def __init__(self, fields: Sequence[Field], draft: Draft) -> None:
        self._fields, self._draft = fields, draft
        self._wrong: set[Field] = set()
        pages = [[field.box for field in fields if _tab_of(field) == tab] for tab in _TABS]
        self._tabs = widgets.Tab([widgets.VBox(page) for page in pages])
        for index, title in enumerate(_TABS):
            self._tabs.set_title(index, title)
        self.box = widgets.Accordion([self._tabs]).add_class("ftm-more")
        self.box.selected_index = None

    def refresh(self, wrong: Collection[object]) -> None:
        """It unfolds to show a new mistake."""
        paths = (field.path for field in self._fields if field.path != "columns")
        changed = sum(self._draft.get(path) is not None for path in paths)
        self.box.set_title(0, "More settings" + f" ({changed} set)" * bool(changed))
        now = [field for field in self._fields if field in wrong]
        if new := next((field for field in now if field not in self._wrong), None):
            self.box.selected_index, self._tabs.selected_index = 0, _TABS.index(_tab_of(new))
        self._wrong = set(now)


def _tab_of(field: Field) -> str:
    if field.path.partition(".")[0] in _ABOUT_ROWS:
        return "Rows"
    return "Learning" if field.key.kind == "experiment" else "Running"

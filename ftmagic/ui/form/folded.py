"""The settings that few people need, folded away in three tabs.

It is made of buttons, because no key opens an `Accordion`.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial

import ipywidgets as widgets

from ftmagic.api.views.widgets import class_if, show_if
from ftmagic.messages import counted
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.form.editor import Editor
from ftmagic.ui.form.fields import Field

_ABOUT_ROWS = (
    "data",
    "eval_data",
    "columns",
    "chat_template",
    "template_options",
    "special_tokens",
    "train_on",
    "max_length",
    "long_rows",
    "image_size",
)
_TABS = ("Learning", "Rows", "Running")


class Folded:
    def __init__(self, fields: Sequence[Field], draft: Draft, editor: Editor) -> None:
        self._fields, self._draft = fields, draft
        self._wrong: set[Field] = set()
        self._is_open, self._tab = False, _TABS[0]
        self._header = widgets.Button().add_class("ftm-header")
        self._header.on_click(lambda _: editor.apply(partial(self._show, None)))
        self._tabs = {tab: widgets.Button() for tab in _TABS}
        for tab, button in self._tabs.items():
            button.on_click(lambda _, tab=tab: editor.apply(partial(self._show, tab)))
        self._pages = {
            tab: widgets.VBox([field.box for field in fields if _tab_of(field) == tab])
            for tab in _TABS
        }
        bar = widgets.HBox(list(self._tabs.values())).add_class("ftm-tabs")
        self._body = widgets.VBox([bar, *self._pages.values()])
        self.box = widgets.VBox([self._header, self._body]).add_class("ftm-more")

    def refresh(self, wrong: Collection[object]) -> None:
        """It unfolds to show a new mistake, and says where each one is."""
        now = [field for field in self._fields if field in wrong]
        if new := next((field for field in now if field not in self._wrong), None):
            self._show(_tab_of(new))
        self._wrong = set(now)
        paths = (field.path for field in self._fields if field.path != "columns")
        changed = sum(
            self._draft.get(path) is not None and not self._draft.is_overridden(path)
            for path in paths
        )
        _tab_label(self._header, "More settings" + f" ({changed} set)" * bool(changed), len(now))
        self._header.icon = "caret-down" if self._is_open else "caret-right"
        show_if(self._body, self._is_open)
        mistakes = Counter(map(_tab_of, now))
        for tab, button in self._tabs.items():
            _tab_label(button, tab, mistakes[tab])
            class_if(button, "ftm-current", tab == self._tab)
            show_if(self._pages[tab], tab == self._tab)

    def _show(self, tab: str | None) -> None:
        """Without a tab, it folds or unfolds."""
        self._is_open, self._tab = bool(tab) or not self._is_open, tab or self._tab


def _tab_label(button: widgets.Button, title: str, mistakes: int) -> None:
    button.description = f"{title} · {counted(mistakes, 'mistake')}" if mistakes else title
    class_if(button, "ftm-wrong", mistakes)


def _tab_of(field: Field) -> str:
    if field.path.partition(".")[0] in _ABOUT_ROWS:
        return "Rows"
    return "Learning" if field.key.kind == "experiment" else "Running"

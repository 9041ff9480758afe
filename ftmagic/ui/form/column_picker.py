"""Choosing which column plays which role, with the first rows to choose by."""

from functools import partial

import ipywidgets as widgets
from PIL.Image import Image

from ftmagic.api.views.blocks import Table
from ftmagic.api.views.rendering import snippet
from ftmagic.api.views.widgets import show_if
from ftmagic.data.peek import Peek, peek
from ftmagic.messages import Finding, RecipeError, counted, mistake, shortened, size
from ftmagic.methods import DEFAULT_METHOD, METHODS, method_for
from ftmagic.recipe.paths import source_kind
from ftmagic.recipe.sources import Source
from ftmagic.recipe.writing import Variable
from ftmagic.serving.cells import folded
from ftmagic.ui.form.background import BackgroundTask
from ftmagic.ui.form.column_choices import ColumnChoices
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.form.editor import Editor
from ftmagic.ui.form.fields import Row

_LABELS = {"image": "Image", "prompt": "Prompt", "completion": "Answer", "messages": "Messages"}
_LABELS |= {"text": "Text", "chosen": "Better", "rejected": "Worse"}
_LABELS |= {extra.role: extra.title for each in METHODS.values() for extra in each.rows.extras}
_ROWS_SHOWN, _COLUMNS_SHOWN, _LONGEST_CELL = 3, 5, 90


class ColumnPicker:
    def __init__(self, draft: Draft, editor: Editor) -> None:
        self._draft, self._choices = draft, ColumnChoices()
        self._stored: dict[str, str] = {}
        self._stored_for: object = None
        self.look: BackgroundTask[Peek] = BackgroundTask(editor)
        self._shape = widgets.Dropdown(description="Each row is", options=DEFAULT_METHOD.rows.forms)
        self._pickers = {role: widgets.Dropdown(description=text) for role, text in _LABELS.items()}
        self._sample = widgets.HTML().add_class("ftm-indented")
        self.row = Row(*self._pickers.values())
        self.box = widgets.VBox([self._sample, Row(self._shape).box, self.row.box])
        editor.on_choice(self._shape, self._reshape)
        for role, picker in self._pickers.items():
            editor.on_choice(picker, partial(self._assign, role))

    def refresh(self) -> None:
        if self._asked() != self._stored:  # it was typed, or came with the recipe
            self._choices.pick(self._draft.method, self._asked(), self._stored)
            self._stored = self._asked()
        if source := self._source():
            asked, rows = self._asked(), source.source
            is_named = isinstance(self._draft.get("data.source"), Variable)  # and so may be rebound
            method = self._draft.method
            question = repr(source.model_dump(exclude={"columns"})), id(rows) * is_named, method
            self.look.ask(
                question, lambda: peek(source, asked, METHODS[method].rows), self._arrange
            )
        else:
            self.look.forget()
        seen = self.look.answer
        show_if(self.box, seen or self.look.is_busy)
        for row in self.box.children[1:]:
            show_if(row, seen)
        if not seen:
            self._sample.value = snippet("quiet", "Reading the first rows…")
            return
        roles, shapes = self._roles(seen), METHODS[self._draft.method].rows.forms
        if tuple(self._shape.options) != tuple(shapes):
            self._shape.options = shapes
        usual, *others = shapes.values()
        self._shape.value = shape = next((each for each in others[::-1] if each[0] in roles), usual)
        for role, picker in self._pickers.items():
            show_if(picker, role in shape or (role in roles and "image" in shape))
            if picker.options != tuple(seen.names):
                picker.options = tuple(seen.names)
            picker.value = roles.get(role) if roles.get(role) in seen.names else None
        self._sample.value = snippet("sample", _sample(seen, roles))

    @property
    def has_images(self) -> bool:
        seen = self.look.answer
        return "image" in (self._roles(seen) if seen else self._asked())

    def mistakes(self) -> list[Finding]:
        lacking = self._lacking(self.look.answer) if self.look.answer else []
        return [
            mistake("columns", f"There is no column `{name}`.", "Choose another.")
            for name in lacking
        ]

    def _source(self) -> Source | None:
        try:
            source, *others = self._draft.read("data", model="any").data
        except RecipeError:
            return None
        is_on_hub = isinstance(source.source, str) and source_kind(source.source) == "hub"
        asked = self._draft.resolved(self._draft.get(self._draft.columns_path))
        has_lists = isinstance(asked, dict) and any(isinstance(v, list) for v in asked.values())
        if others or has_lists:  # which one picker for each role cannot show, so it is text
            return None
        # The token goes to a mirror only when a button is pressed: the recipe may be a stranger's.
        return None if is_on_hub and self._draft.get("hub_endpoint") else source

    def _roles(self, seen: Peek) -> dict[str, str]:
        roles = self._asked() or seen.recognised or {}
        own = METHODS[self._draft.method].rows.roles | DEFAULT_METHOD.rows.roles
        return {role: name for role, name in roles.items() if role in own or role not in _LABELS}

    def _asked(self) -> dict[str, str]:
        asked = self._draft.resolved(self._draft.get(self._draft.columns_path))
        named = asked.items() if isinstance(asked, dict) else ()
        return {role: str(self._draft.resolved(name)) for role, name in named if name}

    def _lacking(self, seen: Peek) -> list[str]:
        return [
            name for name in self._asked().values() if folded(name) not in map(folded, seen.names)
        ]

    def _arrange(self, seen: Peek) -> None:
        draft, method = self._draft, self._draft.method
        before, self._stored_for = self._stored_for, (method, seen.names)
        if before in (None, self._stored_for) and draft.get(draft.columns_path):
            return
        if not draft.is_method_chosen:
            are_pairs = "chosen" in (seen.recognised or ()) and not self._choices.has_answer(seen)
            draft.set("method", method_for("pairs").name if are_pairs else None)
        if draft.method == method:  # or else it is looked at again
            self._store(seen, self._choices.roles(seen, method))

    def _reshape(self, shape: tuple[str, ...]) -> None:
        if seen := self.look.answer:
            roles = self._choices.roles(seen, self._draft.method, self._roles(seen).values(), shape)
            self._assign(shape[0], roles.get(shape[0], seen.names[0]))

    def _assign(self, role: str, name: str) -> None:
        if seen := self.look.answer:
            method, shown = self._draft.method, self._roles(seen)
            self._choices.pick(method, {role: name}, {})
            self._store(seen, self._choices.roles(seen, method, shown.values()))

    def _store(self, seen: Peek, roles: dict[str, str]) -> None:
        self._stored = {} if roles == seen.recognised else roles
        self._draft.set(self._draft.columns_path, self._stored or None)


def _shown(cell: object) -> str:
    if isinstance(cell, Image):
        return f"an image of {cell.width} × {cell.height}"
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(content, bytes | bytearray):
        return f"a file of {size(len(content))}"
    return shortened(" ".join(str(cell)[:1000].split()), _LONGEST_CELL)


def _sample(seen: Peek, roles: dict[str, str]) -> Table:
    used = [name for name in seen.names if name in roles.values()]
    shown = set([*used, *(name for name in seen.names if name not in used)][:_COLUMNS_SHOWN])
    names = [name for name in seen.names if name in shown]
    rows = [
        [_shown(record.get(name, "")) for name in names] for record in seen.records[:_ROWS_SHOWN]
    ]
    more = len(seen.names) - len(names)
    return Table(
        list(map(shortened, names)), rows, f"and {counted(more, 'more column')}" * bool(more)
    )

"""Choosing which column plays which role, and keeping that through other changes."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import product

import ipywidgets as widgets
from PIL.Image import Image

from ftmagic.api.views.blocks import Table
from ftmagic.api.views.rendering import snippet
from ftmagic.api.views.widgets import show_if
from ftmagic.data.guessing import Peek, peek
from ftmagic.messages import Finding, RecipeError, counted, mistake, shortened, size
from ftmagic.methods import DEFAULT_METHOD, METHODS, method_for
from ftmagic.recipe.sources import Source, source_kind
from ftmagic.recipe.writing import Variable
from ftmagic.serving.cells import folded
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.form.editor import BackgroundTask, Editor
from ftmagic.ui.form.fields import Row

# By a shape's first role, the roles that it may also have. They have no pickers.
_OPTIONAL = {
    "prompt": ("system", "input", "history", "tools"),
    "messages": ("system", "tools"),
    "image": ("system", "prompt"),
}

_LABELS = {"image": "Image", "prompt": "Prompt", "completion": "Answer", "messages": "Messages"}
_ROWS_SHOWN, _COLUMNS_SHOWN, _LONGEST_CELL = 3, 5, 90


class ColumnChoices:
    def __init__(self) -> None:
        self._picks: list[tuple[str, str, str]] = []
        """Each a method, a role and its column; the newest first."""

    def pick(self, method: str, roles: Mapping[str, str], old: Mapping[str, str]) -> None:
        """The roles in `old` are forgotten."""
        kept = [(m, r, name) for m, r, name in self._picks if (m, old.get(r)) != (method, name)]
        self._picks = [*((method, role, name) for role, name in roles.items()), *kept]

    def has_answer(self, seen: Peek) -> bool:
        return any(
            role in ("completion", "text") for role, _ in self._fitting(seen, DEFAULT_METHOD.name)
        )

    def roles(
        self, seen: Peek, method: str, spare: Iterable[str] = (), shape: tuple[str, ...] = ()
    ) -> dict[str, str]:
        """The columns that were chosen, and the rest guessed.

        Of two that want one column, the older waits.
        """
        usual, picks = seen.recognised or seen.guess, self._fitting(seen, method)
        shapes = {each[0]: each for each in METHODS[method].rows.forms.values()}
        usual_shape = shapes[next((role for role in reversed(shapes) if role in usual), "prompt")]
        shape = shape or next((shapes[role] for role, _ in picks if role in shapes), usual_shape)
        allowed = (*shape, *_OPTIONAL.get(shape[0], ()))
        if shape == usual_shape and not any(role in allowed for role, _ in picks):
            return usual
        needed = [role for role in shape if role in usual or shape != usual_shape]
        rest = product(needed, [*spare, *usual.values(), *seen.names])
        roles: dict[str, str] = {}
        for role, name in (*picks, *usual.items(), *rest):
            if name in seen.names and name not in roles.values() and role in allowed:
                roles.setdefault(role, name)
        return {role: roles[role] for role in allowed if role in roles}

    def _fitting(self, seen: Peek, method: str) -> list[tuple[str, str]]:
        """For each method and role, the newest that this source has. This method's come first."""
        names = {folded(name): name for name in seen.names}
        newest: dict[tuple[str, str], tuple[str, str]] = {}
        for under, role, name in sorted(self._picks, key=lambda pick: pick[0] != method):
            if found := name if name in seen.names else names.get(folded(name)):
                newest.setdefault((under, role), (role, found))
        return list(newest.values())


_LABELS |= {"text": "Text", "chosen": "Better", "rejected": "Worse"}
_LABELS |= {extra.role: extra.title for each in METHODS.values() for extra in each.rows.extras}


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
        list(map(shortened, names)), rows, f"and {counted(more, 'more column')}" if more else ""
    )

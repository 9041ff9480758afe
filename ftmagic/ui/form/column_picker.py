"""The first rows of the table, and the pickers of its columns."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import ipywidgets as widgets

from ftmagic.api.views.rendering import snippet
from ftmagic.api.views.widgets import show_if
from ftmagic.data.guessing import Peek, peek
from ftmagic.messages import Finding, FtmagicError, RecipeError, mistake, shortened, size
from ftmagic.methods import METHODS, method_for
from ftmagic.recipe.sources import Source, source_kind
from ftmagic.serving.cells import BadRow, column_named, is_blank
from ftmagic.serving.images import is_an_image, read_image
from ftmagic.ui.form.column_choices import NO_COLUMN, TAKE_SEVERAL, ColumnChoices, Roles, Setup
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.form.editor import BackgroundTask, Editor
from ftmagic.ui.form.fields import Row, set_options

_LABELS = {"image": "Image", "prompt": "Prompt", "completion": "Answer", "messages": "Messages"}
_LABELS |= {"text": "Text", "chosen": "Better", "rejected": "Worse"}
_LABELS |= {extra.role: extra.title for each in METHODS.values() for extra in each.rows.extras}
_ROWS_SHOWN, _COLUMNS_SHOWN, _LONGEST_CELL, _THUMBNAIL = 3, 5, 90, (96, 48)


class _RolePicker:
    """A role's column, and below it a line for each further one."""

    def __init__(self, role: str, editor: Editor, owner: "ColumnPicker") -> None:
        self._role, self._editor, self._owner = role, editor, owner
        self._lines: list[tuple[widgets.Dropdown, widgets.Button]] = []
        self.box = widgets.VBox()

    def refresh(self, chosen: list[str], names: list[str], free: list[str], none: str) -> None:
        """`none` is the wording of no column, where that is a choice."""
        while len(self._lines) < max(len(chosen), 1):
            self._add_line(len(self._lines))
        for place, (picker, _) in enumerate(self._lines):
            own = chosen[place : place + 1]
            show_if(self.box.children[place], own or not place)
            offered = [name for name in names if not place or name in (*own, *free)]
            options = {none: NO_COLUMN} if none and not place else {}
            set_options(picker, options | {name: name for name in (*offered, *own)})
            picker.value = next(iter(own), NO_COLUMN if options else None)
        show_if(self._lines[0][1], self._role in TAKE_SEVERAL and chosen and free)

    def _press(self, change: Callable[[], None], button: widgets.Button) -> None:
        """A button that has gone hands the keyboard to the role's first picker."""
        self._editor.apply(change)
        line = next(each for each in self.box.children if button in each.children)
        if "none" in (button.layout.display, line.layout.display):
            getattr(self._lines[0][0], "focus", lambda: None)()  # which ipywidgets 7 lacks

    def _add_line(self, place: int) -> None:
        label = _LABELS[self._role] + (f" {place + 1}" if place else "")
        words = f"Remove {label.lower()}" if place else f"Add to the {label.lower()}"
        picker, button = widgets.Dropdown(description=label), widgets.Button(description=words)
        change = partial(self._owner.remove, place=place) if place else self._owner.add
        self._editor.on_choice(picker, partial(self._owner.choose, (self._role, place)))
        button.on_click(lambda _: self._press(partial(change, self._role), button))
        self._lines.append((picker, button.add_class("ftm-quiet")))
        self.box.children += (widgets.HBox([picker, button]).add_class("ftm-row"),)


class ColumnPicker:
    def __init__(self, draft: Draft, editor: Editor) -> None:
        self._draft, self._choices = draft, ColumnChoices()
        self._setup: Setup | None = None
        self._stored: Roles = {}
        """The roles that the draft had when this picker last saw it."""
        self.look: BackgroundTask[Peek] = BackgroundTask(editor)
        self.has_images = False
        self._shape = widgets.Dropdown(description="Each row is")
        self._pickers = {role: _RolePicker(role, editor, self) for role in _LABELS}
        self._sample, self._sample_of = widgets.HTML().add_class("ftm-indented"), object()
        self.row = Row(widgets.VBox([each.box for each in self._pickers.values()]))
        self.shape_row = Row(self._shape)
        self.box = widgets.VBox([self._sample, self.row.box])
        editor.on_choice(self._shape, self._reshape)

    def refresh(self) -> None:
        self._look()
        seen = self.look.answer
        show_if(self.box, seen or self.look.is_busy)
        for row in (self.row, self.shape_row):
            show_if(row.box, seen)
        if not seen:
            self._sample.value, self._sample_of = snippet("quiet", "Reading the first rows…"), None
            return
        setup = self._keep_up(seen)
        roles, shape, free = self.roles, self._choices.shape(setup), self.unused
        self.has_images = "image" in roles
        set_options(self._shape, setup.shapes)
        self._shape.value = shape
        for role, picker in self._pickers.items():
            is_optional = (role, shape[0]) == ("prompt", "image")
            is_taught = role == "completion" and setup.has_teacher
            none = "none" if is_optional else "none: the teacher answers" if is_taught else ""
            show_if(picker.box, role in shape or is_optional)
            picker.refresh(roles.get(role, []), seen.names, free, none)
        if (shown := (id(seen), _shown_columns(seen, free))) != self._sample_of:
            self._sample.value, self._sample_of = _sample(seen, shown[1]), shown

    @property
    def roles(self) -> Roles:
        seen = self.look.answer
        recognised = (seen and seen.recognised) or {}
        return self._asked() or {role: [name] for role, name in recognised.items()}

    @property
    def unused(self) -> list[str]:
        names = self.look.answer.names if self.look.answer else []
        used = {column_named(names, name) for each in self.roles.values() for name in each}
        return [name for name in names if name not in used]

    def mistakes(self) -> list[Finding]:
        """A teacher fills an answer column that the table lacks."""
        seen, is_taught = self.look.answer, self._has_teacher
        return [
            mistake("columns", f"There is no column `{name}`.", "Choose another.")
            for role, names in self._asked().items()
            for name in names
            if seen and not (column_named(seen.names, name) or (is_taught and role == "completion"))
        ]

    def choose(self, slot: tuple[str, int], name: str) -> None:
        if self._setup:
            self._choices.choose(self._setup, slot, name)
            self._store()

    def add(self, role: str) -> None:
        self._replace(role, [*self.roles[role], *self.unused[:1]])

    def remove(self, role: str, place: int) -> None:
        self._replace(role, [name for n, name in enumerate(self.roles[role]) if n != place])

    def _replace(self, role: str, names: list[str]) -> None:
        if self._setup:
            self._choices.replace(self._setup, role, names)
            self._store()

    def _reshape(self, shape: tuple[str, ...]) -> None:
        if self._setup and (seen := self.look.answer):
            self._choices.enter(self._setup, seen, self.roles, shape)
            self._store()

    def _look(self) -> None:
        if not (source := self._source()):
            return self.look.forget()
        method, asked = self._draft.method, {it: names[0] for it, names in self._asked().items()}
        stamp = self._draft.data_stamp("data")
        question = repr(source.model_dump(exclude={"columns"})), stamp, method
        work = partial(peek, source, asked, METHODS[method].rows)
        return self.look.ask(question, work, self._guess_the_method)

    def _source(self) -> Source | None:
        try:
            source, *others = self._draft.read("data", model="any").data
        except RecipeError:
            return None
        is_on_hub = isinstance(source.source, str) and source_kind(source.source) == "hub"
        # The token goes to a mirror only when a button is pressed: the recipe may be a stranger's.
        return None if others or (is_on_hub and self._draft.get("hub_endpoint")) else source

    def _guess_the_method(self, seen: Peek) -> None:
        is_new = tuple(seen.names) != self._setup.names if self._setup else not self._asked()
        if is_new and not self._draft.is_method_chosen:
            are_pairs = "chosen" in (seen.recognised or ()) and not self._choices.has_answer(seen)
            self._draft.set("method", method_for("pairs").name if are_pairs else None)

    def _keep_up(self, seen: Peek) -> Setup:
        """Follow another table, method or teacher, and columns that were typed."""
        before, asked = self._setup, self._asked()
        self._setup = setup = Setup(tuple(seen.names), self._draft.method, self._has_teacher)
        if asked and asked != self._stored and before in (None, setup):
            self._choices.take(setup, asked)
            self._stored = asked
        elif setup != before or asked != self._stored:
            is_same_table = before and before.names == setup.names
            so_far = self._choices.roles(before) if before and is_same_table else {}
            self._choices.enter(setup, seen, so_far)
            self._store()
        return setup

    @property
    def _has_teacher(self) -> bool:
        return self._draft.text("teacher").lower() not in ("", "none")

    def _asked(self) -> Roles:
        resolved = self._draft.resolved
        asked = resolved(self._draft.get(self._draft.columns_path))
        named = {k: resolved(v) for k, v in asked.items()} if isinstance(asked, dict) else {}
        listed = {k: v if isinstance(v, list | tuple) else [v] for k, v in named.items() if v}
        return {role: [str(resolved(name)) for name in names] for role, names in listed.items()}

    def _store(self) -> None:
        assert self._setup
        roles, seen = self._choices.roles(self._setup), self.look.answer
        written = {role: names if names[1:] else names[0] for role, names in roles.items()}
        self._stored = {} if seen and written == seen.recognised else roles
        self._draft.set(self._draft.columns_path, written if self._stored else None)


def _shown_columns(seen: Peek, unused: list[str]) -> list[str]:
    shown = sorted(seen.names, key=unused.__contains__)[:_COLUMNS_SHOWN]
    return [name for name in seen.names if name in shown]


def _sample(seen: Peek, names: list[str]) -> str:
    rows = [
        [_cell(record.get(name, "")) for name in names] for record in seen.records[:_ROWS_SHOWN]
    ]
    return snippet("sample", list(map(shortened, names)), rows, len(seen.names) - len(names))


def _cell(cell: object) -> tuple[str, str]:
    """The cell's text, and for an image a JPEG in base64."""
    if is_blank(cell):
        return "", ""
    if is_an_image(cell):
        with suppress(BadRow, FtmagicError):
            image = read_image(cell, Path())
            return "{} × {}".format(*image.size), image.thumbnail(_THUMBNAIL)
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(content, bytes | bytearray):
        return f"a file of {size(len(content))}", ""
    return shortened(" ".join(str(cell)[:1000].split()), _LONGEST_CELL), ""

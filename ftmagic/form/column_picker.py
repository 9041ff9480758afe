"""Choosing which column plays which role, with the first rows to choose by."""

from functools import partial

import ipywidgets as widgets

from ftmagic.data.layout import folded
from ftmagic.data.peek import Peek, peek
from ftmagic.form.draft import Draft
from ftmagic.form.editor import Editor
from ftmagic.form.errands import Errand
from ftmagic.form.fields import Row
from ftmagic.recipe.mistakes import mistake
from ftmagic.recipe.places import source_kind
from ftmagic.recipe.sources import Columns, Source
from ftmagic.recipe.writing import Variable
from ftmagic.records.errors import RecipeError
from ftmagic.records.findings import Finding
from ftmagic.records.wording import counted, shortened
from ftmagic.views.html import snippet
from ftmagic.views.table import Table
from ftmagic.views.widgets import show_if

_SHAPES: dict[str, dict[str, tuple[str, ...]]] = {
    "sft": {
        "a prompt and its answer": ("prompt", "completion"),
        "a conversation": ("messages",),
        "plain text": ("text",),
    },
    "dpo": {
        "a prompt and two answers": ("prompt", "chosen", "rejected"),
        "a conversation and two answers": ("messages", "chosen", "rejected"),
    },
    "grpo": {"a prompt": ("prompt",), "a conversation": ("messages",)},
}
_LABELS = {"prompt": "Prompt", "completion": "Answer", "messages": "Messages", "text": "Text"}
_LABELS |= {"chosen": "Better", "rejected": "Worse"}
_ROWS_SHOWN, _COLUMNS_SHOWN, _LONGEST_CELL = 3, 5, 90


class ColumnPicker:
    def __init__(self, draft: Draft, editor: Editor) -> None:
        self._draft, self._is_as_opened = draft, bool(draft.get("data.source"))
        self._guessed_dpo = False
        self.look: Errand[Peek] = Errand(editor)
        self._shape = widgets.Dropdown(description="Each row is", options=_SHAPES["sft"])
        self._pickers = {role: widgets.Dropdown(description=text) for role, text in _LABELS.items()}
        self._sample = widgets.HTML().add_class("ftm-indented")
        self.row = Row(*self._pickers.values())
        self.box = widgets.VBox([self._sample, Row(self._shape).box, self.row.box])
        editor.on_choice(self._shape, self._reshape)
        for role, picker in self._pickers.items():
            editor.on_choice(picker, partial(self._assign, role))

    def refresh(self) -> None:
        if source := self._source():
            asked, rows = self._asked(), source.source
            is_named = isinstance(self._draft.get("data.source"), Variable)  # and so may be rebound
            method = self._draft.method
            question = repr(source.model_dump(exclude={"columns"})), id(rows) * is_named, method
            self.look.ask(question, lambda: peek(source, asked, method), self._guess)
        else:
            self.look.forget()
        seen = self.look.answer
        show_if(self.box, seen or self.look.is_busy)
        for row in self.box.children[1:]:
            show_if(row, seen)
        if not seen:
            self._sample.value = snippet("quiet", "Reading the first rows…")
            return
        roles, shapes = self._roles(seen), _SHAPES[self._draft.method]
        if tuple(self._shape.options) != tuple(shapes):
            self._shape.options = shapes
        usual, *others = shapes.values()
        self._shape.value = shape = next((each for each in others[::-1] if each[0] in roles), usual)
        for role, picker in self._pickers.items():
            show_if(picker, role in shape)
            if picker.options != tuple(seen.names):
                picker.options = tuple(seen.names)
            picker.value = roles.get(role) if roles.get(role) in seen.names else None
        self._sample.value = snippet("sample", _sample(seen, roles))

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
        if others:  # each may have columns of its own, so they are edited as text
            return None
        # The token goes to a mirror only when a button is pressed: the recipe may be a stranger's.
        return None if is_on_hub and self._draft.get("hub_endpoint") else source

    def _roles(self, seen: Peek) -> dict[str, str]:
        roles = self._asked() or seen.recognised or {}
        has_sides = self._draft.method == "dpo"
        return {
            r: name for r, name in roles.items() if has_sides or r not in ("chosen", "rejected")
        }

    def _asked(self) -> dict[str, str]:
        asked = self._draft.get(self._draft.columns_path)
        named = asked.items() if isinstance(asked, dict) else ()
        values = self._draft.variables
        return {r: str(values.get(n.name) if isinstance(n, Variable) else n) for r, n in named if n}

    def _lacking(self, seen: Peek) -> list[str]:
        return [
            name for name in self._asked().values() if folded(name) not in map(folded, seen.names)
        ]

    def _guess(self, seen: Peek) -> None:
        """What was chosen before stays, if this source has those columns."""
        was_opened, self._is_as_opened = self._is_as_opened, False
        method, are_pairs = self._draft.get("method"), "chosen" in (seen.recognised or ())
        if not self._asked() and (method is None or (method == "dpo" and self._guessed_dpo)):
            self._guessed_dpo = are_pairs
            self._draft.set("method", "dpo" if are_pairs else None)
            if method and not are_pairs:
                return  # it is looked at again, as rows of answers
        if not self._asked() or (self._lacking(seen) and not was_opened):
            self._store(seen, seen.recognised or seen.guess)

    def _reshape(self, shape: tuple[str, ...]) -> None:
        if seen := self.look.answer:
            names = dict.fromkeys([*self._roles(seen).values(), *seen.guess.values(), *seen.names])
            self._store(seen, dict(zip(shape, names, strict=False)))

    def _assign(self, role: str, name: str) -> None:
        if not (seen := self.look.answer):
            return
        roles = self._roles(seen)
        # Choosing the other role's column swaps the two.
        swapped = {other: roles.get(role) for other, taken in roles.items() if taken == name}
        chosen = roles | swapped | {role: name}
        self._store(seen, {r: n for r, n in chosen.items() if n and r in Columns.model_fields})

    def _store(self, seen: Peek, roles: dict[str, str]) -> None:
        self._draft.set(self._draft.columns_path, None if roles == seen.recognised else roles)


def _sample(seen: Peek, roles: dict[str, str]) -> Table:
    used = [name for name in seen.names if name in roles.values()]
    shown = set([*used, *(name for name in seen.names if name not in used)][:_COLUMNS_SHOWN])
    names = [name for name in seen.names if name in shown]
    rows = [
        [
            shortened(" ".join(str(record.get(name, ""))[:1000].split()), _LONGEST_CELL)
            for name in names
        ]
        for record in seen.records[:_ROWS_SHOWN]
    ]
    more = len(seen.names) - len(names)
    return Table(
        list(map(shortened, names)), rows, f"and {counted(more, 'more column')}" * bool(more)
    )

"""A field for each recipe key, made from the schema, with the rare ones folded away in tabs.

It is made of buttons, because no key opens an `Accordion`.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, get_origin

import ipywidgets as widgets
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ftmagic.api.views.rendering import snippet
from ftmagic.api.views.widgets import class_if, show_if
from ftmagic.messages import Finding, counted
from ftmagic.recipe.mistakes import key_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.schema import Lora
from ftmagic.recipe.sources import Source
from ftmagic.recipe.writing import write_value
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.form.editor import Editor

FIRST = ("answers", "teacher", "labels", "rewards", "system")
"""What matters most. Every other key is folded away."""

_SECTIONS: dict[str, type[BaseModel]] = {"data": Source, "lora": Lora}
_SPELLINGS = {"Lora": "LoRA", "Eval data": "Evaluation set", "System": "System prompt"}
_SPELLINGS |= {"Answers": "Answers are", "rslora": "rsLoRA", "dora": "DoRA"}
_HINTS = {
    "answers": "Choose `tags` for several labels a row, and `number` for regression.",
    "teacher": "Answers the rows that have no answer. Write `databricks:ENDPOINT`, a `$function`, "
    "a Hub id, or `{model: NAME, endpoint: URL}`.",
    "labels": "The labels that an answer may have, with commas between them.",
}

_ABOUT_ROWS = (
    "data",
    "eval_data",
    "columns",
    "corrections",
    "fields",
    "chat_template",
    "template_options",
    "special_tokens",
    "train_on",
    "max_length",
    "long_rows",
    "image_size",
)
_TABS = ("Learning", "Rows", "Running")


class Row:
    """Controls, and beside them their help or what is wrong with them."""

    def __init__(self, *controls: object, help: str = "") -> None:
        self.help, self._note = help, widgets.HTML().add_class("ftm-note")
        self.box = widgets.HBox([*controls, self._note]).add_class("ftm-row")
        self.say(())

    def say(self, findings: Sequence[Finding]) -> None:
        self._note.value = snippet("beside", self.help, findings)
        class_if(self.box, "ftm-wrong", any(finding.level == "error" for finding in findings))


def set_options(picker: widgets.Dropdown, options: Mapping[str, object]) -> None:
    """New options reset the choice, so they are set only when they have changed."""
    if tuple(options.items()) != picker.options:
        picker.options = tuple(options.items())


class Field(Row):
    def __init__(self, path: str, schema: FieldInfo, draft: Draft, editor: Editor) -> None:
        self.path, self.key, self._draft = path, key_of(schema), draft
        self._default, label = _default(path, schema), _label(path)
        self._is_list = schema.annotation is bool or get_origin(schema.annotation) is Literal
        is_prose = self.key.expects == "text"
        if self._is_list:
            choices = self.key.choices or ("false", "true")
            self.control = widgets.Dropdown(description=label, options=choices, value=self._default)
            editor.on_choice(
                self.control, lambda v: draft.set(path, None if v == self._default else v)
            )
        else:
            is_long = is_prose or get_origin(schema.annotation) is dict
            kind = (
                widgets.Textarea
                if is_long
                else widgets.Combobox
                if self.key.choices
                else widgets.Text
            )
            options = {"options": self.key.choices} if self.key.choices else {}
            self.control = kind(description=label, placeholder=self._default or " ", **options)
            write = partial(draft.type_in, path, is_prose=is_prose)
            editor.on_text(self.control, partial(draft.text, path), write)
        # A number or a name needs no example, until it is wrong.
        has_example = path not in FIRST and not self._is_list and "such as" in self.key.expects
        super().__init__(
            self.control,
            help=_HINTS.get(path, self.key.help)
            + (f" Takes {self.key.expects}." if has_example else ""),
        )

    def refresh(self) -> None:
        self.control.disabled = self._draft.is_overridden(self.path)
        if self._is_list:
            text = self._draft.text(self.path) or self._default
            if text not in self.control.options:  # a synonym, or a mistake
                self.control.options = (*self.control.options, text)
            self.control.value = text


def schema_fields() -> Iterator[tuple[str, FieldInfo]]:
    """Every key by its path, but for `model`, `method` and the source, which have pickers."""
    for name, field in Recipe.model_fields.items():
        section = _SECTIONS.get(name)
        if section:
            inner = section.model_fields.items()
            yield from ((f"{name}.{k}", f) for k, f in inner if k not in ("source", "columns"))
        elif name not in ("model", "method"):
            yield name, field


def _label(path: str) -> str:
    words = path.replace(".", " ").replace("_", " ").capitalize()
    for plain, spelt in _SPELLINGS.items():
        words = words.replace(plain, spelt)
    return words


def _default(path: str, schema: FieldInfo) -> str:
    value = schema.default
    if isinstance(value, tuple):
        return ", ".join(value)
    return "" if value is None or value == {} else write_value(value, path)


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
        """Unfold to show a new mistake. An open tab stays, since the user may be typing in it."""
        now = [field for field in self._fields if field in wrong]
        new = next((field for field in now if field not in self._wrong), None)
        if new and not self._is_open:
            self._show(_tab_of(new))
        self._wrong = set(now)
        paths = (field.path for field in self._fields if field.path != "columns")
        changed = sum(
            self._draft.get(path) is not None and not self._draft.is_overridden(path)
            for path in paths
        )
        _tab_label(
            self._header, "More settings" + (f" ({changed} set)" if changed else ""), len(now)
        )
        self._header.icon = "caret-down" if self._is_open else "caret-right"
        show_if(self._body, self._is_open)
        mistakes = Counter(map(_tab_of, now))
        for tab, button in self._tabs.items():
            _tab_label(button, tab, mistakes[tab])
            class_if(button, "ftm-current", tab == self._tab)
            show_if(self._pages[tab], tab == self._tab)

    def _show(self, tab: str | None) -> None:
        """Show a tab. Without one, fold or unfold."""
        self._is_open, self._tab = bool(tab) or not self._is_open, tab or self._tab


def _tab_label(button: widgets.Button, title: str, mistakes: int) -> None:
    button.description = f"{title} · {counted(mistakes, 'mistake')}" if mistakes else title
    class_if(button, "ftm-wrong", mistakes)


def _tab_of(field: Field) -> str:
    if field.path.partition(".")[0] in _ABOUT_ROWS:
        return "Rows"
    return "Learning" if field.key.kind == "experiment" else "Running"

"""A field for each recipe key, made from the schema alone."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, get_origin

import ipywidgets as widgets
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ftmagic.api.views.rendering import snippet
from ftmagic.api.views.widgets import class_if
from ftmagic.messages import Finding
from ftmagic.recipe.mistakes import key_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.schema import Lora
from ftmagic.recipe.sources import Source
from ftmagic.recipe.writing import write_value
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.form.editor import Editor

FIRST = ("system", "rewards", "epochs", "learning_rate")
"""What matters most. Every other key is folded away."""

_SECTIONS: dict[str, type[BaseModel]] = {"data": Source, "lora": Lora}
_SPELLINGS = {"Lora": "LoRA", "Eval data": "Evaluation set", "System": "System prompt"}


class Row:
    """Controls, and beside them their help or what is wrong with them."""

    def __init__(self, *controls: object, help: str = "") -> None:
        self.help, self._note = help, widgets.HTML().add_class("ftm-note")
        self.box = widgets.HBox([*controls, self._note]).add_class("ftm-row")
        self.say(())

    def say(self, findings: Sequence[Finding]) -> None:
        self._note.value = snippet("beside", self.help, findings)
        class_if(self.box, "ftm-wrong", any(finding.level == "error" for finding in findings))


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
            self.control, help=self.key.help + f" Takes {self.key.expects}." * has_example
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

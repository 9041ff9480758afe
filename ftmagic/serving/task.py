"""`Task`: what a run predicts. It is decided once, from all training rows, and stored."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from ftmagic.serving.cells import ColumnType
from ftmagic.serving.prompts import PromptColumns, column_names

Kind = Literal["label", "tags", "number", "json", "tool calls", "text"]
FieldKind = Literal["copied", "choice", "number", "free"]
Label = str | int | float | bool
Schema = Mapping[str, Any]

NUMBER = r"-?[0-9]{1,15}(\.[0-9]{1,20})?([eE][-+]?[0-9]{1,2})?"


@dataclass(frozen=True)
class JsonStyle:
    """How the training answers spell their JSON."""

    separators: tuple[str, str] | None = (", ", ": ")
    """None where they differ, or are indented."""
    escapes_unicode: bool = False

    def write(self, value: object) -> str:
        return json.dumps(value, separators=self.separators, ensure_ascii=self.escapes_unicode)


@dataclass(frozen=True)
class TagStyle:
    """How the training answers write their tags."""

    separator: str = ", "
    quote: str | None = None
    """What stands around each tag of a list in brackets. None for delimited text."""
    escapes_unicode: bool = False

    def write(self, tags: Iterable[str]) -> str:
        if self.quote == '"':
            tags = (json.dumps(tag, ensure_ascii=self.escapes_unicode) for tag in tags)
        joined = self.separator.join(map(repr, tags) if self.quote == "'" else tags)
        return joined if self.quote is None else f"[{joined}]"


@dataclass(frozen=True)
class Numbers:
    """What the training answers are like, for the kind `number`."""

    mean: float = 0
    median: float = 0


@dataclass(frozen=True)
class Field:
    """What the values of one key of the records are, or for a list its items."""

    kind: FieldKind
    type: Literal["string", "integer", "number", "boolean", None] = None
    """None where the values are nested, or of several types."""
    is_list: bool = False
    is_quoted: bool = False
    """Whether its numbers are written as text, as those of a CSV are."""
    empties: tuple[str, ...] = ()
    """The ways in which it is empty, as JSON, the commonest first."""
    choices: tuple[str, ...] = ()
    """Its values as JSON, where they are few."""
    is_in_text: bool = False
    splits_words: bool = False
    """Whether a value may start or end within a word."""
    has_repeats: bool = False
    layer: int = 0
    """An encoder gives a token to one field of each layer at most."""

    @property
    def suits_an_encoder(self) -> bool:
        return self.is_in_text or self.kind == "choice" or bool(self.choices)


def items_of(value: Any) -> list[Any]:
    """A list's items, or the one value of a field that is not empty."""
    return [] if value is None or value == "" else value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Scale:
    """How a metric's value is read."""

    is_share: bool = True
    """Whether it lies between 0 and 1, and reads as a percentage."""
    higher_is_better: bool = True
    is_correlation: bool = False

    @property
    def is_bounded(self) -> bool:
        """Whether it is at most 1, whatever the answers' unit."""
        return self.is_share or self.is_correlation

    @property
    def sign(self) -> int:
        """A score times this is higher where it is better."""
        return 1 if self.higher_is_better else -1


@dataclass(frozen=True)
class Task:
    """What a run predicts: its `kind`, its columns, and its `labels` or its `schema`."""

    kind: Kind
    """`label`, `tags`, `number`, `json`, `tool calls` or `text`."""
    columns: PromptColumns
    answer_columns: list[str] = field(default_factory=list)
    """The columns of the training table that held the answer."""
    column_types: dict[str, ColumnType] = field(default_factory=dict)
    """The types of the prompt's and the answer's columns, by their `folded` names."""
    label_counts: dict[str, int] = field(default_factory=dict)
    """Each label or tag as the model writes it, with its training rows in all stages. For numbers,
    the points of their scale, if they have one."""
    label_type: ColumnType = "string"
    positive: str | None = None
    """Of two labels, the one that matters."""
    label_weights: dict[str, float] = field(default_factory=dict)
    """How often an epoch takes a row of each label that is too rare to be learnt otherwise."""
    tag_style: TagStyle = TagStyle()
    tags_a_row: tuple[int, int] = (1, 1)
    """The fewest and the most."""
    numbers: Numbers = Numbers()
    schema: Schema | None = None
    """The JSON schema of the answers, for the kind `json`."""
    json_style: JsonStyle = JsonStyle()
    fields: dict[str, Field] = field(default_factory=dict)
    """What each key of the records is: `copied`, a `choice`, a `number` or `free`."""
    metrics: dict[str, Scale] = field(default_factory=dict)
    """The metrics that `evaluate` takes by default, the main one first."""
    baselines: tuple[str, ...] = ("nearest",)
    """Simple models, by their names in `BASELINES`. The scores stand beside the best of them."""
    is_constrained: bool = False
    """Whether an answer is held to the labels or the schema, unless the caller says otherwise."""
    reasons_first: bool = False
    allows_blank: bool = False
    """Whether it was trained on empty answers. Otherwise a blank means that none is known."""

    @property
    def prompt_columns(self) -> list[str]:
        """The columns that a prompt is made from."""
        return list(
            dict.fromkeys(n for each in self.columns.choices for n in column_names(each.values()))
        )

    @property
    def joined_columns(self) -> list[str]:
        """The columns of a prompt that is made of several."""
        prompt = self.columns.choices[0].get("prompt", "") if self.columns.choices else ""
        return [] if isinstance(prompt, str) or len(prompt) < 2 else list(prompt)

    @property
    def labels(self) -> list[Label]:
        """The labels or the tags, in the type of the training table's column."""
        texts = () if self.kind == "number" else self.label_counts
        return [typed_label(text, self.label_type) for text in texts]

    def as_trained(self, reference: str | None) -> str | None:
        """An answer from any table in the training table's spelling, where `1.0` may be `1`."""
        if reference is None or not (reference.strip() or self.allows_blank):
            return None
        if self.kind == "number" and number_in(reference) is None:
            return None
        if self.kind != "label" or reference in self.label_counts:
            return reference
        return self._labels_by_value.get(_value_of(reference), reference)

    @cached_property
    def _labels_by_value(self) -> dict[object, str]:
        by_value = {_value_of(text): text for text in self.label_counts}
        return by_value if len(by_value) == len(self.label_counts) else {}


def typed_label(text: str, kind: ColumnType) -> Label:
    """Raises `ValueError` for a text that is not of that type."""
    if kind == "boolean":
        return bool(["false", "true"].index(text.lower()))
    return int(text) if kind == "integer" else float(text) if kind == "number" else text


def number_in(text: str) -> float | None:
    """The text's value, where all of it is one number."""
    return float(text) if re.fullmatch(rf"\s*(\+?{NUMBER}|-?\.[0-9]+)\s*", text) else None


def listed_tags(text: str) -> list[str] | None:
    """The items of a list of texts or whole numbers, as JSON or Python writes it."""
    if not (text := text.strip()).startswith("["):
        return None
    for parse in (json.loads, ast.literal_eval):
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),  # about escapes that Python does not know
        ):
            if isinstance(items := parse(text), list) and {*map(type, items)} <= {str, int}:
                return list(map(str, items))
    return None


def tags_in(text: str, separator: str) -> list[str]:
    """The tags of a list, or else of delimited text."""
    if (listed := listed_tags(text)) is not None:
        return listed
    return list(filter(None, map(str.strip, text.split(separator.strip()))))


def _value_of(text: str) -> object:
    for parse in (int, float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := parse(text)):
                return number
    return {"true": True, "false": False}.get(text.lower(), text)

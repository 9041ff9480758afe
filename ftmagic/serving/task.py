"""`Task`: what a run predicts. It is decided once, from all training rows, and stored."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from ftmagic.serving.cells import ColumnType
from ftmagic.serving.prompts import PromptColumns, column_names

Kind = Literal["label", "json", "tool calls", "text"]
Label = str | int | float | bool
Schema = Mapping[str, Any]


@dataclass(frozen=True)
class JsonStyle:
    """How the training answers spell their JSON."""

    separators: tuple[str, str] | None = (", ", ": ")
    """None where they differ, or are indented."""
    escapes_unicode: bool = False


@dataclass(frozen=True)
class Scale:
    """How a metric's value is read."""

    is_share: bool = True
    """Whether it lies between 0 and 1, and reads as a percentage."""
    higher_is_better: bool = True

    @property
    def sign(self) -> int:
        """A score times this is higher where it is better."""
        return 1 if self.higher_is_better else -1


@dataclass(frozen=True)
class Task:
    """What a run predicts: its `kind`, its columns, and its `labels` or its `schema`."""

    kind: Kind
    """`label`, `json`, `tool calls` or `text`."""
    columns: PromptColumns
    answer_columns: list[str] = field(default_factory=list)
    """The columns of the training table that held the answer."""
    column_types: dict[str, ColumnType] = field(default_factory=dict)
    """The types of the prompt's and the answer's columns, by their `folded` names."""
    label_counts: dict[str, int] = field(default_factory=dict)
    """Each label as the model writes it, with its training rows in all stages."""
    label_type: ColumnType = "string"
    schema: Schema | None = None
    """The JSON schema of the answers, for the kind `json`."""
    json_style: JsonStyle = JsonStyle()
    metrics: dict[str, Scale] = field(default_factory=dict)
    """The metrics that `evaluate` takes by default, the main one first."""
    baseline: str = "nearest"
    """The simple model that the scores stand beside, by its name in `BASELINES`."""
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
    def labels(self) -> list[Label]:
        """The labels in the type of the training table's column, for the kind `label`."""
        return [typed_label(text, self.label_type) for text in self.label_counts]

    def as_trained(self, reference: str | None) -> str | None:
        """An answer from any table in the training table's spelling, where `1.0` may be `1`."""
        if reference is None or not (reference.strip() or self.allows_blank):
            return None
        if reference in self.label_counts:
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


def _value_of(text: str) -> object:
    for parse in (int, float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := parse(text)):
                return number
    return {"true": True, "false": False}.get(text.lower(), text)

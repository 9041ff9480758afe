"""What an answer is held to, and the columns that it becomes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from ftmagic.inference.prediction.schemas import Schema, grammar_of

_COLUMN_TYPES = {"integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}


@dataclass(frozen=True)
class Answer:
    text: str | None = None
    confidence: float | None = None
    reason: str | None = None
    """Why there is none, or why it is not whole."""


class Form:
    """Free text."""

    labels: Sequence[str] = ()
    grammar = ""

    @property
    def words(self) -> str:
        return "free text"

    def columns(self, taken: Sequence[str]) -> pa.Schema:
        """No name is one of the table's own, in any case."""
        own = [("prediction", pa.string()), *self._more_columns(), ("reason", pa.string())]
        names, fields = {name.casefold() for name in taken}, []
        for name, kind in own:
            while name.casefold() in names:
                name = f"prediction_{name}"
            names.add(name.casefold())
            fields.append((name, kind))
        return pa.schema(fields)

    def table(self, answers: Sequence[Answer], columns: pa.Schema) -> pa.Table:
        rows = [[each.text, *self._more_cells(each), each.reason] for each in answers]
        return pa.table([[row[n] for row in rows] for n in range(len(columns))], columns)

    def _more_columns(self) -> list[tuple[str, pa.DataType]]:
        return []

    def _more_cells(self, answer: Answer) -> list[object]:
        return []


@dataclass(frozen=True)
class OneOf(Form):
    labels: Sequence[str]

    @property
    def words(self) -> str:
        return f"one of the {len(self.labels):,} trained labels"

    def _more_columns(self) -> list[tuple[str, pa.DataType]]:
        return [("confidence", pa.float64())]

    def _more_cells(self, answer: Answer) -> list[object]:
        return [answer.confidence]


class Structured(Form):
    def __init__(self, schema: Schema, answers: Sequence[str]) -> None:
        self.schema, self.grammar = schema, grammar_of(schema, answers)

    @property
    def words(self) -> str:
        return "JSON that fits the schema"

    @cached_property
    def _fields(self) -> dict[str, pa.DataType]:
        """A field that is nested, or of several types, is JSON text."""
        fields = {}
        for choice in _choices(self.schema):
            for key, field in choice.get("properties", {}).items():
                kinds = {each.get("type", "") for each in _choices(field)} - {"null"}
                fields[key] = _COLUMN_TYPES.get(kinds.pop() if len(kinds) == 1 else "", pa.string())
        return fields

    def _more_columns(self) -> list[tuple[str, pa.DataType]]:
        return list(self._fields.items())

    def _more_cells(self, answer: Answer) -> list[object]:
        found = json.loads(answer.text or "null")
        record = found if isinstance(found, dict) else {}
        return [_cell(record.get(key), kind) for key, kind in self._fields.items()]


def _choices(schema: Any) -> list[Schema]:
    if not isinstance(schema, dict):
        return [{}]
    if isinstance(kinds := schema.get("type"), list):
        return [schema | {"type": kind} for kind in kinds]
    inner = schema.get("anyOf") or schema.get("oneOf") or ()
    return [choice for each in inner for choice in _choices(each)] or [schema]


def _cell(value: object, kind: pa.DataType) -> object:
    """Null for what its column cannot hold, such as a number of 30 digits."""
    if kind == pa.string() and not isinstance(value, str | None):
        value = json.dumps(value, ensure_ascii=False)
    with suppress(ValueError, OverflowError):
        return pa.scalar(value, kind).as_py()
    return None

"""What an answer is held to, and the columns that a prediction becomes."""

import json
from collections.abc import Sequence
from contextlib import suppress

import pandas as pd
import pyarrow as pa

from ftmagic.serving.predictor import Prediction
from ftmagic.serving.schemas import choices_of, grammar_of, in_trained_order
from ftmagic.serving.task import Schema, Task

_ARROW_TYPES = {"integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}


class Output:
    """Free text."""

    description = "free text"
    labels: Sequence[str] = ()
    grammar = ""
    with_probabilities = False

    @property
    def is_constrained(self) -> bool:
        return bool(self.labels or self.grammar)

    def columns(self, taken: Sequence[str]) -> pa.Schema:
        """No name is one of the table's own, in any case."""
        names, fields = {name.casefold() for name in taken}, []
        for name, kind in (*self._columns(), ("reason", pa.string())):
            while name.casefold() in names:
                name = f"prediction_{name}"
            names.add(name.casefold())
            fields.append((name, kind))
        return pa.schema(fields)

    def table(self, predictions: Sequence[Prediction], columns: pa.Schema) -> pa.Table:
        rows = [[*self._cells(each), each.reason] for each in predictions]
        return pa.table([[row[n] for row in rows] for n in range(len(columns))], columns)

    def _columns(self) -> list[tuple[str, pa.DataType]]:
        return [("prediction", pa.string())]

    def _cells(self, prediction: Prediction) -> list[object]:
        return [prediction.text]


class LabelOutput(Output):
    def __init__(self, task: Task, with_probabilities: bool = False) -> None:
        self.labels, self.with_probabilities = tuple(task.label_counts), with_probabilities
        self.description = f"one of the {len(self.labels):,} trained labels"
        self._values = dict(zip(self.labels, task.labels, strict=True))
        self._type = _ARROW_TYPES.get(task.label_type, pa.string())

    def _columns(self) -> list[tuple[str, pa.DataType]]:
        each = [f"probability_{label}" for label in self.labels if self.with_probabilities]
        return [("prediction", self._type), *((n, pa.float64()) for n in ("confidence", *each))]

    def _cells(self, prediction: Prediction) -> list[object]:
        known = prediction.probabilities or {}
        each = [known.get(label) for label in self.labels if self.with_probabilities]
        value = None if prediction.text is None else self._values[prediction.text]
        return [value, prediction.confidence, *each]


class JsonOutput(Output):
    """A field that is nested, or of several types, is a column of JSON text."""

    description = "JSON that fits the schema"

    def __init__(self, task: Task, schema: Schema | None = None) -> None:
        stated = task.schema or {} if schema is None else in_trained_order(schema, task.schema)
        self.grammar = grammar_of(stated, task.json_style)
        self._fields: dict[str, pa.DataType] = {}
        for choice in choices_of(stated if schema is None else schema):
            for key, field in choice.get("properties", {}).items():
                kinds = {each.get("type", "") for each in choices_of(field)} - {"null"}
                only = kinds.pop() if len(kinds) == 1 else ""
                self._fields[key] = _ARROW_TYPES.get(only, pa.string())

    def _columns(self) -> list[tuple[str, pa.DataType]]:
        return [("prediction", pa.string()), *self._fields.items()]

    def _cells(self, prediction: Prediction) -> list[object]:
        found = json.loads(prediction.text or "null")
        record = found if isinstance(found, dict) else {}
        return [prediction.text, *(_cell(record.get(k), kind) for k, kind in self._fields.items())]


def output_of(task: Task, constrain: bool | None = None) -> Output:
    """Unless `constrain` says otherwise, the output that the run is scored and served with."""
    if not (task.is_constrained if constrain is None else constrain and task.columns.is_chat):
        return Output()
    if task.label_counts:
        return LabelOutput(task)
    return JsonOutput(task) if task.schema else Output()


def in_pandas(table: pa.Table) -> pd.DataFrame:
    """Whole numbers and booleans stay what they are beside a null."""
    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    frame: pd.DataFrame = table.to_pandas(types_mapper=nullable.get)
    return frame


def _cell(value: object, kind: pa.DataType) -> object:
    """Null for what its column cannot hold, such as a number of 30 digits."""
    if kind == pa.string() and not isinstance(value, str | None):
        value = json.dumps(value, ensure_ascii=False)
    with suppress(ValueError, OverflowError):
        return pa.scalar(value, kind).as_py()
    return None

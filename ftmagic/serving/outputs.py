"""What an answer is held to, and the columns that a prediction becomes."""

import copy
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import pandas as pd
import pyarrow as pa

from ftmagic.serving.choices import Answer
from ftmagic.serving.predictor import Prediction
from ftmagic.serving.schemas import choices_of, grammar_of, in_trained_order, number_grammar
from ftmagic.serving.task import Field, Schema, Task, items_of, number_in, tags_in

_ARROW_TYPES = {"integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
# A branch of the tree with less probability is not followed. Each that is takes a pass.
_LEAST_EXPLORED, _LEAST_PROBABILITY = 0.1, 1e-4


class Output:
    """Free text."""

    labels: Sequence[str] = ()
    grammar = ""
    with_probabilities = with_offsets = False
    abstains = has_a_fallback = False

    @property
    def description(self) -> str:
        return "free text"

    @property
    def is_constrained(self) -> bool:
        return bool(self.labels or self.grammar)

    def under_a_threshold(self, has_a_fallback: bool = False) -> Self:
        """The same output, with the columns that tell of the rows that are held back."""
        own = copy.copy(self)
        own.abstains, own.has_a_fallback = True, has_a_fallback
        return own

    def columns(self, taken: Sequence[str]) -> pa.Schema:
        """No name is one of the table's own, in any case."""
        names, fields = {name.casefold() for name in taken}, []
        for name, kind in (*self._columns(), *self._threshold_columns(), ("reason", pa.string())):
            while name.casefold() in names:
                name = f"prediction_{name}"
            names.add(name.casefold())
            fields.append((name, kind))
        return pa.schema(fields)

    def table(self, predictions: Sequence[Prediction], columns: pa.Schema) -> pa.Table:
        more = [name for name, _ in self._threshold_columns()]
        rows = [
            [*self._cells(each), *(self._threshold_cell(each, it) for it in more), each.reason]
            for each in predictions
        ]
        return pa.table([[row[n] for row in rows] for n in range(len(columns))], columns)

    def text_of(self, cell: Any) -> str:
        """The text from which this cell of `prediction` was made."""
        return str(cell)

    def _columns(self) -> list[tuple[str, pa.DataType]]:
        return [("prediction", pa.string())]

    def _cells(self, prediction: Prediction) -> list[object]:
        return [prediction.text]

    def _threshold_columns(self) -> list[tuple[str, pa.DataType]]:
        if not self.abstains:
            return []
        # A label's `confidence` is already that of the whole answer.
        whole = [] if isinstance(self, LabelOutput) else [("overall_confidence", pa.float64())]
        who = [("answered_by", pa.string())] if self.has_a_fallback else []
        return [*whole, ("best_guess", self._columns()[0][1]), *who]

    def _threshold_cell(self, prediction: Prediction, column: str) -> object:
        if column == "best_guess":
            return self._cells(Prediction(prediction.best_guess))[0]
        return prediction.answered_by if column == "answered_by" else prediction.confidence


class ClosedOutput(Output):
    """Answers that are made of the task's labels, so that each has a probability."""

    most = 1
    """The most labels in one answer."""

    def __init__(self, task: Task, with_probabilities: bool = False) -> None:
        self.labels, self.with_probabilities = tuple(task.label_counts), with_probabilities
        self._task, self._type = task, _ARROW_TYPES.get(task.label_type, pa.string())
        self._values = dict(zip(self.labels, task.labels, strict=False))

    def first_answers(self) -> list[Answer]:
        return [(label,) for label in self.labels]

    def write(self, answer: Answer) -> str:
        return answer[0]

    def prior(self, answer: Answer) -> int:
        """The weight with which an answer shares in a branch that was not followed."""
        return max(self._task.label_counts[answer[-1]], 1) if answer else 1

    def least_explored(self, best: float) -> float:
        """The probability above which a branch is followed, given that of the best answer.

        Lists of tags are too many to follow each that could be the likeliest.
        """
        return _LEAST_EXPLORED

    def prediction(self, best: Answer, chance: float, shares: Mapping[str, float]) -> Prediction:
        """`shares` gives each label's probability of being in the answer."""
        raise NotImplementedError

    def _probability_columns(self) -> list[tuple[str, pa.DataType]]:
        asked = self.labels if self.with_probabilities else ()
        return [(f"probability_{label}", pa.float64()) for label in asked]

    def _probabilities(self, prediction: Prediction) -> list[object]:
        known = prediction.probabilities or {}
        return list(map(known.get, self.labels)) if self.with_probabilities else []


class LabelOutput(ClosedOutput):
    @property
    def description(self) -> str:
        return f"one of the {len(self.labels):,} trained labels"

    def least_explored(self, best: float) -> float:
        return min(best, _LEAST_PROBABILITY) if self.with_probabilities else best

    def prediction(self, best: Answer, chance: float, shares: Mapping[str, float]) -> Prediction:
        every = {label: shares.get(label, 0) for label in self.labels if self.with_probabilities}
        return Prediction(best[0], chance, probabilities=every or None)

    def text_of(self, cell: Any) -> str:
        return next(text for text, value in self._values.items() if value == cell)

    def _columns(self) -> list[tuple[str, pa.DataType]]:
        own = [("prediction", self._type), ("confidence", pa.float64())]
        return own + self._probability_columns()

    def _cells(self, prediction: Prediction) -> list[object]:
        value = None if prediction.text is None else self._values[prediction.text]
        return [value, prediction.confidence, *self._probabilities(prediction)]


class TagsOutput(ClosedOutput):
    """`prediction` is a list of tags, and `confidence` a list of their probabilities."""

    def __init__(self, task: Task, with_probabilities: bool = False) -> None:
        super().__init__(task, with_probabilities)
        self.most = task.tags_a_row[1]

    @property
    def description(self) -> str:
        return f"up to {self.most:,} of the {len(self.labels):,} trained tags"

    def first_answers(self) -> list[Answer]:
        return super().first_answers() + ([] if self._task.tags_a_row[0] else [()])

    def write(self, answer: Answer) -> str:
        return self._task.tag_style.write(answer)

    def prediction(self, best: Answer, chance: float, shares: Mapping[str, float]) -> Prediction:
        wanted = self.labels if self.with_probabilities else best
        every = {tag: min(shares.get(tag, 0), 1) for tag in wanted}
        return Prediction(self.write(best), chance, probabilities=every)

    def text_of(self, cell: Any) -> str:
        return self.write(tuple(map(str, cell)))

    def _columns(self) -> list[tuple[str, pa.DataType]]:
        own = [("prediction", pa.list_(self._type)), ("confidence", pa.list_(pa.float64()))]
        return own + self._probability_columns()

    def _cells(self, prediction: Prediction) -> list[object]:
        if prediction.text is None:
            return [None, None, *self._probabilities(prediction)]
        tags = tags_in(prediction.text, self._task.tag_style.separator)
        chances = [(prediction.probabilities or {}).get(tag) for tag in tags]
        return [[self._values[tag] for tag in tags], chances, *self._probabilities(prediction)]


class NumberOutput(Output):
    grammar = number_grammar()

    @property
    def description(self) -> str:
        return "a number"

    def _columns(self) -> list[tuple[str, pa.DataType]]:
        return [("prediction", pa.float64())]

    def _cells(self, prediction: Prediction) -> list[object]:
        return [number_in(prediction.text or "")]


class ScaleOutput(ClosedOutput, NumberOutput):
    """The mean of a scale's points by their probabilities, which errs less than the likeliest."""

    grammar = ""

    def prediction(self, best: Answer, chance: float, shares: Mapping[str, float]) -> Prediction:
        mean = sum(float(point) * share for point, share in shares.items()) / sum(shares.values())
        return Prediction(f"{mean:.6g}" if abs(mean) < 1000 else f"{mean:.3f}")


class JsonOutput(Output):
    """A field that is nested, or of several types, is a column of JSON text."""

    def __init__(self, task: Task, schema: Schema | None = None) -> None:
        stated = task.schema or {} if schema is None else in_trained_order(schema, task.schema)
        self.grammar = grammar_of(stated, task.json_style)
        self._fields: dict[str, pa.DataType] = {}
        for choice in choices_of(stated if schema is None else schema):
            for key, field in choice.get("properties", {}).items():
                kinds = {each.get("type", "") for each in choices_of(field)} - {"null"}
                only = kinds.pop() if len(kinds) == 1 else ""
                self._fields[key] = _ARROW_TYPES.get(only, pa.string())

    @property
    def description(self) -> str:
        return "JSON that fits the schema"

    def _columns(self) -> list[tuple[str, pa.DataType]]:
        return [("prediction", pa.string()), *self._fields.items()]

    def _cells(self, prediction: Prediction) -> list[object]:
        found = json.loads(prediction.text or "null")
        record = found if isinstance(found, dict) else {}
        return [prediction.text, *(_cell(record.get(k), kind) for k, kind in self._fields.items())]


class RecordOutput(JsonOutput):
    """Records whose fields the task knows. Each has its type and a confidence."""

    def __init__(self, task: Task, with_offsets: bool = False) -> None:
        super().__init__(task)
        self.task, self.with_offsets = task, with_offsets
        for name, field in task.fields.items():
            if field.type:
                self._fields[name] = _listed(field, _ARROW_TYPES.get(field.type, pa.string()))
        self._placed = [n for n, it in task.fields.items() if with_offsets and it.kind == "copied"]
        self._places = {"column": pa.string()} if task.joined_columns else {}
        self._places |= {"start": pa.int64(), "end": pa.int64()}

    @property
    def description(self) -> str:
        is_copied = any(each.kind == "copied" for each in self.task.fields.values())
        return super().description + ", with copied values from the row's own text" * is_copied

    def _columns(self) -> list[tuple[str, pa.DataType]]:
        chances = [(f"confidence_{name}", pa.float64()) for name in self._fields]
        places = [
            (f"{part}_{name}", _listed(self.task.fields[name], kind))
            for name in self._placed
            for part, kind in self._places.items()
        ]
        return [*super()._columns(), *chances, *places]

    def _cells(self, prediction: Prediction) -> list[object]:
        record, cells = json.loads(prediction.text or "{}"), list[object]([prediction.text])
        for name, kind in self._fields.items():
            cells.append(_cell(_typed(self.task.fields[name], record.get(name)), kind))
        cells += map((prediction.probabilities or {}).get, self._fields)
        for name in self._placed:
            found = (prediction.offsets or {}).get(name, ())
            for part in range(-len(self._places), 0):
                own = [each[part] for each in found]
                is_list = self.task.fields[name].is_list and prediction.text
                cells.append(own if is_list else next(iter(own), None))
        return cells


def _typed(field: Field, value: Any) -> object:
    """A number that was written as text is one again, and an empty value fits its column."""
    if not field.type or value is None or (field.type == "string" and not field.is_list):
        return value
    items = items_of(value)
    if field.is_quoted:
        try:
            items = list(map(int if field.type == "integer" else float, items))
        except ValueError:  # a fallback is not held to the grammar
            return None
    return items if field.is_list else next(iter(items), None)


def _listed(field: Field, kind: pa.DataType) -> pa.DataType:
    return pa.list_(kind) if field.is_list else kind


def output_of(
    task: Task, constrain: bool | None = None, probabilities: bool = False, offsets: bool = False
) -> Output:
    """Unless `constrain` says otherwise, the output that the run is scored and served with."""
    if not (task.is_constrained if constrain is None else constrain and task.columns.is_chat):
        return Output()
    if task.kind == "number":
        return ScaleOutput(task) if task.label_counts else NumberOutput()
    if task.label_counts:
        return (TagsOutput if task.kind == "tags" else LabelOutput)(task, probabilities)
    if task.fields:
        return RecordOutput(task, offsets)
    return JsonOutput(task) if task.schema else Output()


def in_pandas(table: pa.Table) -> pd.DataFrame:
    """Whole numbers and booleans stay what they are beside a null, and lists stay lists."""
    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    frame: pd.DataFrame = table.to_pandas(types_mapper=nullable.get)
    for name in (each.name for each in table.schema if pa.types.is_list(each.type)):
        frame[name] = pd.Series(table[name].to_pylist(), dtype=object)
    return frame


def _cell(value: object, kind: pa.DataType) -> object:
    """Null for what its column cannot hold, such as a number of 30 digits."""
    if kind == pa.string() and not isinstance(value, str | None):
        value = json.dumps(value, ensure_ascii=False)
    with suppress(ValueError, OverflowError):
        return pa.scalar(value, kind).as_py()
    return None

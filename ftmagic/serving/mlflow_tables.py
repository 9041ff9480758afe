"""An exported MLflow model that takes a table: reading its rows, and a classifier's answers."""

import sys
import threading
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa

from ftmagic.serving.cells import is_blank, pandas_records
from ftmagic.serving.gate import Gate
from ftmagic.serving.outputs import Output, in_pandas
from ftmagic.serving.predictor import Example, Predictor
from ftmagic.serving.task import Task

ONE_AT_A_TIME = threading.Lock()
"""MLflow answers each request in a thread, and a pass changes the model and the tokenizer."""


class TablePyfunc(mlflow.pyfunc.PythonModel):
    """A model that takes the run's columns, and gives those that `predict` adds."""

    _skip_type_hint_validation = True  # the model is saved with a signature of its own
    task: Task
    output: Output
    gate: Gate

    def load_task(self, task: Task, context: Any) -> None:
        self.gate = Gate.model_validate_json(Path(context.artifacts["gate"]).read_bytes())
        self.task, self.output = task, self.gate.output_for(task)

    def predictor(self, params: dict[str, Any]) -> Predictor:
        raise NotImplementedError

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        table = _one_row_each(pd.DataFrame(model_input))
        with ONE_AT_A_TIME:
            examples = self.examples_in(table)
            predictions = self.gate.applied(
                examples, self.predictor(params or {}).predict(examples)
            )
        result = self.output.table(predictions, self.output.columns(self.task.prompt_columns))
        if (spark := sys.modules.get("pyspark")) and spark.TaskContext.get():
            # MLflow goes through a column of lists cell by cell, and there only None is a null.
            plain = (each.name for each in result.schema if not pa.types.is_list(each.type))
            nullable = {name: _Nullable(result[name]) for name in plain}
            return pd.DataFrame(dict(in_pandas(result)) | nullable)
        return _Answers(in_pandas(result).set_axis(table.index))

    def examples_in(self, table: pd.DataFrame) -> list[Example]:
        """MLflow fills in the optional columns that a request leaves out, with nulls."""
        columns, names = self.task.columns, list(map(str, table.columns))
        usual, examples = columns.builder(names, "The input"), []
        for record in pandas_records(table):
            filled = [name for name, cell in record.items() if not is_blank(cell)]
            examples.append((columns.fitting(filled) or usual).build(record))
        return examples


class ClassifierModel(TablePyfunc):
    def load_context(self, context: Any) -> None:
        from ftmagic.serving.loading import load_classifier  # a decoder's host has no scikit-learn

        folder = Path(context.artifacts["model"])
        self.model = load_classifier(folder, is_trusted=context.model_config["trust_remote_code"])
        self.load_task(self.model.task, context)

    def predictor(self, params: dict[str, Any]) -> Predictor:
        return self.model


class _Nullable(pd.arrays.ArrowExtensionArray):
    """MLflow's Spark UDF casts each column to a numpy type, which makes "None" of a null."""

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self


class _Answers(pd.DataFrame):
    """MLflow's server takes `to_dict`, and would write pandas' null as `NaN`, which is no JSON."""

    def to_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.astype(object).where(self.notna(), None).to_dict(*arguments, **options)

    def __reduce__(self) -> Any:
        """Whoever unpickles it may not have this module."""
        return pd.DataFrame, (pd.DataFrame(self),)


def _one_row_each(table: pd.DataFrame) -> pd.DataFrame:
    """MLflow takes `{"text": ["a", "b"]}` for one row whose cell is a list."""
    cells = table.iloc[0].dropna().to_dict() if len(table) == 1 else {}
    lists = [each for each in cells.values() if isinstance(each, list | np.ndarray)]
    are_texts = all(isinstance(item, str) for each in lists for item in each)
    is_by_column = len(lists) == len(cells) and len(set(map(len, lists))) == 1
    return pd.DataFrame(cells) if are_texts and is_by_column else table

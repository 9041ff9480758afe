"""Predicting on Spark's executors. The driver loads no model and collects no row."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from ftmagic.data.prompts import Asker
from ftmagic.data.readers.arrow import batch_records
from ftmagic.inference.prediction.forms import Form
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.errors import FtmagicError
from ftmagic.records.facts import Facts

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from ftmagic.inference.predictor import Predictor

# Spark keeps a Python worker from one task to the next, and this with it.
_held: "dict[tuple[Path, str], Predictor]" = {}


@dataclass(frozen=True)
class SparkTask:
    """What each executor is sent."""

    adapter: Path
    uid: str
    recipe: Recipe
    facts: Facts
    asker: Asker
    form: Form
    reasons: bool
    max_new_tokens: int | None

    def over(self, frame: "DataFrame") -> "DataFrame":
        """`mapInArrow`, since on the way through pandas a null turns whole numbers into floats."""
        from pyspark.sql.pandas.types import from_arrow_schema
        from pyspark.sql.types import StructType

        added = from_arrow_schema(self.form.columns(frame.columns))
        return frame.mapInArrow(self._predict, StructType([*frame.schema, *added]))

    def _predict(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from ftmagic.inference.prediction.answering import Answering

        answering = Answering(self._predictor(), self.form, self.reasons, self.max_new_tokens)
        with answering.at_speed():
            for batch in batches:
                answers = answering.answer(list(map(self.asker.ask, batch_records([batch]))))
                added = self.form.table(answers, self.form.columns(batch.schema.names))
                names = [*batch.schema.names, *added.schema.names]
                yield from pa.table([*batch.columns, *added.columns], names).to_batches()

    def _predictor(self) -> "Predictor":
        from ftmagic.inference.predictor import load_predictor

        if (key := (self.adapter, self.uid)) not in _held:
            if not self.adapter.is_dir():
                raise FtmagicError(
                    f"This executor cannot see `{self.adapter}`.",
                    "Copy the run to a place that all machines share, such as a Volume, and open "
                    "it there with `ftmagic.open_run`.",
                )
            _held.clear()
            _held[key] = load_predictor(self.adapter, self.recipe, self.facts)
        return _held[key]

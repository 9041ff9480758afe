"""Predicting for a Spark DataFrame: on the executors where they can, and else on the driver."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from ftmagic.data.readers.arrow import records_in
from ftmagic.data.readers.objects import batches_of, by_position, explained, is_one_machine
from ftmagic.host.helper import hub_variables
from ftmagic.host.secrets import scrubbed
from ftmagic.host.survey import detect_runtime, read_signals
from ftmagic.messages import FtmagicError, counted, shortened
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.facts import Planned
from ftmagic.serving.gate import Gate
from ftmagic.serving.outputs import Output
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.prompts import PromptBuilder
from ftmagic.serving.task import Task

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from ftmagic.inference.tuned_model import TunedClassifier, TunedModel

MOST_ON_THE_DRIVER = 5_000_000
"""Different prompts. Their answers are broadcast, and Spark broadcasts at most 8 GB."""
_PROBE_ROWS = 4096
_CHANGED = "The table changed after `predict` had read it."

# Spark keeps a Python worker from one task to the next, and this with it.
_held: "dict[tuple[Path, datetime], TunedModel | TunedClassifier]" = {}


@dataclass(frozen=True)
class SparkJob:
    """What each executor is sent. Tokens travel with it, and never through a file."""

    adapter: Path
    created: datetime
    recipe: Recipe
    facts: Planned
    task: Task
    builder: PromptBuilder
    output: Output
    max_new_tokens: int | None
    gate: Gate
    environ: dict[str, str] = field(default_factory=hub_variables, repr=False)

    def obstacle(self, session: "SparkSession", driver_has_a_gpu: bool) -> str | None:
        """Why the executors should not predict. A small job asks them."""
        if "serverless" in (detect_runtime(read_signals()).variant or ""):
            return "serverless executors have 1 GB of memory and no internet"
        try:
            if is_one_machine(session):
                return "on one machine, each of Spark's workers would load a copy of the model"
            gpus, cpus = (
                float(session.conf.get(f"spark.task.{name}", default) or default)
                for name, default in (("resource.gpu.amount", "0"), ("cpus", "1"))
            )

            def probe(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
                list(batches)  # or Spark ends the worker, and the next imports torch again
                found = self._obstacle_here(gpus, cpus, driver_has_a_gpu)
                yield pa.record_batch({"obstacle": [found or ""]})

            # A range has a partition for each of the cluster's slots.
            found = session.range(_PROBE_ROWS).mapInArrow(probe, "obstacle string").collect()
        except Exception as error:  # Py4J's, gRPC's and Spark's own errors share no base
            last = scrubbed(str(error), self.environ).strip().splitlines()
            cause = next((line for line in last[::-1] if "Error: " in line), "".join(last[:1]))
            return f"the executors cannot run ftmagic: {shortened(cause.strip(), 200)}"
        return next((each for (each,) in found if each), None)

    def _obstacle_here(self, gpus: float, cpus: float, driver_has_a_gpu: bool) -> str | None:
        """Why this executor cannot predict. `gpus` and `cpus` are what Spark gives each task."""
        os.environ.update(self.environ)
        from ftmagic.inference.tuned_model import reach_base, room_for_copies

        if not self.adapter.is_dir():
            return f"the executors cannot see `{self.adapter}`, as they could in a Volume"
        try:
            reach_base(self.recipe, self.facts)
        except FtmagicError as error:
            return f"the executors cannot get the base: {error.findings[0].message.rstrip('.')}"
        copies, gpus_in_sight = room_for_copies(self.facts)
        if driver_has_a_gpu and not gpus_in_sight:
            return "the executors have no GPU"
        tasks = math.ceil((os.cpu_count() or 1) / cpus)
        if gpus and gpus_in_sight:  # each task takes the first GPU that it sees
            tasks = min(tasks, math.ceil(1 / gpus) * gpus_in_sight)
        if tasks > copies:
            return f"an executor runs {counted(tasks, 'task')}, and has room for {copies} models"
        return None

    def on_executors(self, frame: "DataFrame") -> "DataFrame":
        """`mapInArrow`, since on the way through pandas a null turns whole numbers into floats."""
        from pyspark.sql.pandas.types import from_arrow_schema
        from pyspark.sql.types import StructType

        names, plain = frame.columns, by_position(frame)
        added = self.output.columns(names)
        numbered = _numbered(added)

        def predict(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            os.environ.update(self.environ)
            with self._model().predictor(self.task, self.output, self.max_new_tokens) as predictor:
                for batch in batches:
                    examples = self._examples(batch.rename_columns(names))
                    answers = self.gate.applied(examples, predictor.predict(examples))
                    columns = [*batch.columns, *self.output.table(answers, numbered).columns]
                    yield from pa.table(columns, batch.schema.names + numbered.names).to_batches()

        schema = StructType([*plain.schema, *from_arrow_schema(numbered)])
        return plain.mapInArrow(predict, schema).toDF(*names, *added.names)

    def on_the_driver(
        self,
        frame: "DataFrame",
        obstacle: str,
        answer: Callable[[Iterable[list[Example]], int], Iterable[list[Prediction]]],
    ) -> "DataFrame":
        """Only the different prompts come to the driver, and their answers are joined back.

        A broadcast join keeps the rows' order, and their other columns stay in Spark.
        """
        from pyspark.sql import functions
        from pyspark.sql.pandas.types import from_arrow_schema

        names, plain = frame.columns, by_position(frame)
        read = self.builder.columns_among(names)
        columns = [plain.columns[names.index(name)] for name in read]
        keyed = plain.withColumn(
            "key", functions.sha2(functions.to_json(functions.struct(*columns)), 256)
        )
        prompts, keys = keyed.select(*columns, "key").dropDuplicates(["key"]), list[str]()
        with explained("the table"):
            total = prompts.count()
        if total > MOST_ON_THE_DRIVER:
            raise FtmagicError(
                f"The driver answers up to {MOST_ON_THE_DRIVER:,} different prompts, and this "
                f"table has {total:,}. The executors cannot take them, because {obstacle}.",
                "Predict for a part of the table at a time.",
            )

        def examples() -> Iterator[list[Example]]:
            with explained("the table"):
                for batch in batches_of(prompts):
                    keys.extend(batch["key"].to_pylist())
                    yield self._examples(batch.select(columns).rename_columns(read))

        added = self.output.columns(names)
        numbered = _numbered(added)
        answers = [each for chunk in answer(examples(), total) for each in chunk]
        table = self.output.table(answers, numbered).append_column(
            "answered", pa.array(keys, "string")
        )
        rows = list(zip(*table.to_pydict().values(), strict=True))
        known = frame.sparkSession.createDataFrame(rows, from_arrow_schema(table.schema))
        joined = keyed.join(functions.broadcast(known), keyed.key == known.answered, "left")
        *values, reason = numbered.names
        why = functions.when(known.answered.isNull(), _CHANGED).otherwise(known[reason])
        return joined.select(*plain.columns, *values, why).toDF(*names, *added.names)

    def _examples(self, batch: pa.RecordBatch) -> list[Example]:
        return list(map(self.builder.build, records_in(batch)))

    def _model(self) -> "TunedModel | TunedClassifier":
        from ftmagic.inference.tuned_model import load_saved

        if (key := (self.adapter, self.created)) not in _held:
            _held.clear()
            _held[key] = load_saved(self.adapter, self.recipe, self.facts, self.created)
        return _held[key]


def _numbered(columns: pa.Schema) -> pa.Schema:
    """The columns with plain names, as `by_position` gives them, since a JSON field's name may have
    a dot too."""
    return pa.schema((f"added{number}", kind) for number, kind in enumerate(columns.types))

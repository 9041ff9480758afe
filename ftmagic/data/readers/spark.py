"""Spark DataFrames and tables, collected as Arrow. Serverless compute has no RDDs."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

import pyarrow as pa

from ftmagic.data.readers.arrow import BATCH_ROWS, batch_records
from ftmagic.data.table import Records, Table
from ftmagic.host.secrets import scrubbed
from ftmagic.messages import DataError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

MOST_COLLECTED = 100_000
_DRAW = "ftmagic_draw"


def active_session() -> "SparkSession | None":
    # A session that exists has imported pyspark, and ftmagic starts none of its own.
    session = None
    for module in ("pyspark.sql.session", "pyspark.sql.connect.session"):
        with suppress(Exception):  # its error for "none" differs by version
            # Not `getActiveSession`, which knows only this thread's, and the form uses another.
            session = session or sys.modules[module].SparkSession.active()
    return session


def how_to_start_a_session() -> str:
    first = (
        "Start one first" if find_spec("pyspark") else "Run `%pip install pyspark` and start one"
    )
    return f"{first}, with `SparkSession.builder.getOrCreate()`"


def spark_table(name: str) -> "DataFrame":
    if (session := active_session()) is None:
        raise DataError(
            f"The table `{name}` needs a Spark session, and none is running.",
            f"{how_to_start_a_session()}.",
        )
    with explained(f"the table `{name}`"):
        return session.table(name)  # which parses a name, and never runs it as SQL


def read_spark(frame: "DataFrame", table: Table) -> Records:
    table.unit = "row"
    with explained(table.name):
        if columns := table.narrowed(frame.columns):
            frame = frame.select(*("`" + name.replace("`", "``") + "`" for name in columns))
        # Where the columns make no shape, a few rows are enough for the error that says so.
        if limit := (table.options.limit if columns else BATCH_ROWS):
            frame = frame.limit(limit)
        if columns and table.options.sample:
            table.sampled_from = frame.count()
            frame = _sample_of(frame, table.options.sample, table.seed)
        yield from batch_records(batches_of(frame), table)


def _sample_of(frame: "DataFrame", count: int, seed: int) -> "DataFrame":
    """By a hash of each row and of which copy it is. `rand` would depend on the partitions."""
    from pyspark.sql import Window, functions

    row = functions.to_json(functions.struct("*"))
    copy = functions.row_number().over(Window.partitionBy(row).orderBy(functions.lit(0)))
    keyed = frame.withColumn(_DRAW, functions.xxhash64(functions.lit(seed), row, copy))
    return keyed.orderBy(_DRAW).limit(count).drop(_DRAW)


def is_one_machine(session: "SparkSession") -> bool:
    with suppress(Exception):  # a Connect session may refuse to tell its settings
        return bool(re.fullmatch(r"local(\[.*)?", session.conf.get("spark.master", "")))
    return False


def by_position(frame: "DataFrame") -> "DataFrame":
    """With plain names. `mapInArrow` would take a dot or a backtick in a name for syntax."""
    return frame.toDF(*(f"column{number}" for number in range(len(frame.columns))))


def batches_of(frame: "DataFrame") -> Iterator[pa.RecordBatch]:
    """Of a large table, the driver holds one partition at a time."""
    if not hasattr(type(frame), "toArrow"):
        yield from _through_pandas(frame).to_batches(BATCH_ROWS)
        return
    first = frame.limit(MOST_COLLECTED + 1).toArrow()
    if len(first) <= MOST_COLLECTED:
        yield from first.to_batches(BATCH_ROWS)
        return
    schema = first.schema
    del first

    def packed(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            named = batch.rename_columns(schema.names).cast(schema)
            yield pa.record_batch({"batch": [named.serialize().to_pybytes()]})

    for (content,) in by_position(frame).mapInArrow(packed, "batch binary").toLocalIterator():
        yield pa.ipc.read_record_batch(pa.py_buffer(content), schema)


def _through_pandas(frame: "DataFrame") -> pa.Table:
    """Spark 3's way, on which one null makes floats of a column of whole numbers."""
    whole = {name: "Int64" for name, kind in frame.dtypes if kind.endswith("int")}
    return pa.Table.from_pandas(frame.toPandas().astype(whole))


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Py4J's, gRPC's and Spark's own errors share no base
        reason = scrubbed(str(error)).strip().partition("\n")[0][:400]
        raise DataError(
            f"Spark could not read {what}: {reason}",
            "Check its name and your right to read it. If its rows are too large for the driver, "
            "add `sample`.",
        ) from None

"""Spark DataFrames and tables, collected as Arrow. Serverless compute has no RDDs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import pyarrow as pa

from ftmagic.data.readers.arrow import BATCH_ROWS, batch_records
from ftmagic.data.table import Records, Table
from ftmagic.host.secrets import scrubbed
from ftmagic.records.errors import DataError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


def active_session() -> "SparkSession | None":
    # A session that exists has imported pyspark, and ftmagic starts none of its own.
    session = None
    for module in ("pyspark.sql.session", "pyspark.sql.connect.session"):
        with suppress(Exception):  # its error for "none" differs by version
            # Not `getActiveSession`, which knows only this thread's, and the form uses another.
            session = session or sys.modules[module].SparkSession.active()
    return session


def spark_table(name: str) -> "DataFrame":
    if (session := active_session()) is None:
        raise DataError(
            f"The table `{name}` needs a Spark session, and none is running.",
            "Start one first, with `SparkSession.builder.getOrCreate()`.",
        )
    with _explained(f"the table `{name}`"):
        return session.table(name)  # which parses a name, and never runs it as SQL


def read_spark(frame: "DataFrame", table: Table) -> Records:
    table.unit = "row"
    with _explained(table.name):
        if columns := table.narrowed(frame.columns):
            frame = frame.select(*("`" + name.replace("`", "``") + "`" for name in columns))
        # Where the columns make no shape, a few rows are enough for the error that says so.
        if limit := (table.options.limit if columns else BATCH_ROWS):
            frame = frame.limit(limit)
        collected = frame.toArrow() if hasattr(type(frame), "toArrow") else _through_pandas(frame)
    yield from enumerate(batch_records(collected.to_batches(BATCH_ROWS)))


def _through_pandas(frame: "DataFrame") -> pa.Table:
    """Spark 3's way, on which one null makes floats of a column of whole numbers."""
    whole = {name: "Int64" for name, kind in frame.dtypes if kind.endswith("int")}
    return pa.Table.from_pandas(frame.toPandas().astype(whole))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Py4J's, gRPC's and Spark's own errors share no base
        reason = scrubbed(str(error)).strip().partition("\n")[0][:400]
        raise DataError(
            f"Spark could not read {what}: {reason}",
            "Check its name and your right to read it. If it is too large for the driver, add "
            "`limit`, or write it as Parquet and give that folder.",
        ) from None

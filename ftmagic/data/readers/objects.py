"""Tables that live in the kernel or in Spark. Their libraries are told by name."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ftmagic.data.readers.arrow import BATCH_ROWS, as_meant, batch_records, dataset_records
from ftmagic.data.table import Records, Table
from ftmagic.host.secrets import scrubbed
from ftmagic.messages import DataError, code, counted
from ftmagic.recipe.sources import TABLE_PREFIX, source_kind
from ftmagic.serving.cells import pandas_records

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


MOST_COLLECTED = 100_000
_DRAW = "ftmagic_draw"

_SPLITS = {"datasets.DatasetDict", "datasets.IterableDatasetDict"}
# Their rows and columns are known without running a query.
_IN_MEMORY = {"pandas.DataFrame", "polars.DataFrame", "pyarrow.Table", "datasets.Dataset"}
_LAZY = {"pyspark.DataFrame", "polars.LazyFrame", "datasets.IterableDataset"}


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
    """A sample, drawn by a hash of each row and of which copy it is.

    `rand` would depend on the partitions.
    """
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
    """The frame with plain names.

    `mapInArrow` would take a dot or a backtick in a name for syntax.
    """
    return frame.toDF(*(f"column{number}" for number in range(len(frame.columns))))


def batches_of(frame: "DataFrame") -> Iterator[pa.RecordBatch]:
    """The frame's rows. Of a large table, the driver holds one partition at a time."""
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


def has_splits(value: object) -> bool:
    return bool(_kinds(value) & _SPLITS)


def is_table(value: object) -> bool:
    is_records = type(value) is list and value and isinstance(value[0], dict)
    return bool(is_records or _kinds(value) & (_SPLITS | _IN_MEMORY | _LAZY))


def tables_in(variables: Mapping[str, object]) -> list[str]:
    """The names of those that hold rows, the newest first."""
    named = list(variables.items())
    return [name for name, value in reversed(named) if name[:1] not in "_" and is_table(value)]


def describe_table(value: Any) -> str:
    if type(value) is list or _kinds(value) & _IN_MEMORY:
        return counted(len(value), "row")
    return "Spark" if "pyspark.DataFrame" in _kinds(value) else type(value).__name__


def column_names(value: Any) -> list[str]:
    """The table's column names, or none where finding them would take a query."""
    if type(value) is list:
        return list(map(str, value[0])) if is_table(value) else []
    if not _kinds(value) & _IN_MEMORY:
        return []
    return list(
        map(str, value.column_names if hasattr(type(value), "column_names") else value.columns)
    )


def as_spark_frame(value: Any) -> Any:
    """None for rows that are not Spark's."""
    if isinstance(value, str) and source_kind(value) == "table":
        return spark_table(value.removeprefix(TABLE_PREFIX).strip())
    if "pyspark.DataFrame" not in _kinds(value):
        return None
    # Asked of the class, because a DataFrame answers to the names of its columns.
    return value.to_spark() if hasattr(type(value), "to_spark") else value


def read_object(value: Any, table: Table) -> Records:
    """Rows are numbered from 0, as `iloc` and indexing count them."""
    if (frame := as_spark_frame(value)) is not None:
        yield from read_spark(frame, table)
        return
    table.unit = "row"
    for number, record in enumerate(_records(value, table)):
        if not isinstance(record, Mapping):
            fix = 'Make each row a dict, such as {"prompt": ..., "completion": ...}.'
            raise table.refuse(number, f"this is a {type(record).__name__}, not a dict.", fix)
        yield number, record


def _kinds(value: object) -> set[str]:
    return {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(value).__mro__}


def _records(value: Any, table: Table) -> Iterable[Any]:
    kinds = _kinds(value)
    if has_splits(value):
        return _records(_chosen_split(value, table), table)
    if "pandas.DataFrame" in kinds:
        table.stored = lambda start, stop: value.iloc[start:stop]
        return pandas_records(value)
    if kinds & {"polars.DataFrame", "polars.LazyFrame"}:
        frame = value.lazy().collect()
        table.stored = lambda start, stop: frame[start:stop].to_arrow()
        return as_meant(frame.iter_rows(named=True), frame.head(0).to_arrow().schema)
    if "pyarrow.Table" in kinds:
        table.stored = lambda start, stop: value[start:stop]
        return (record for _, record in batch_records(value.to_batches(BATCH_ROWS), table))
    if "datasets.Dataset" in kinds:
        table.stored = lambda start, stop: value.with_format("arrow")[start:stop]
    if kinds & {"datasets.Dataset", "datasets.IterableDataset"}:
        return dataset_records(value)
    if isinstance(value, list | tuple):
        return value
    raise DataError(
        f"{table.name} is a {type(value).__name__}, which ftmagic cannot read as rows.",
        "Give a DataFrame (pandas, polars or Spark), a Dataset, a list of dicts or a file.",
    )


def _chosen_split(splits: Any, table: Table) -> Any:
    split = table.options.split or ("train" if len(splits) != 1 else next(iter(splits)))
    if split not in splits:
        fix = f"Set `split` to {code(splits, 'or')}."
        raise DataError(f"{table.name} has no split `{split}`.", fix)
    table.part = f"split {split}"
    return splits[split]

"""Parquet files, Delta tables, and records from anything else that Arrow holds."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa

from ftmagic.data.table import Records, Table
from ftmagic.messages import DataError
from ftmagic.serving.cells import shortest, unique_names, without_nulls
from ftmagic.serving.turns import are_answer_turns

BATCH_ROWS = 1000
_NARROW_FLOAT = re.compile(r"\b(half)?float\b")

LabelNames = Mapping[str, Sequence[str]]
_NO_LABELS: LabelNames = {}


def read_parquet(path: Path, table: Table) -> Records:
    import pyarrow.parquet as pq

    table.unit = "row"
    try:
        with pq.ParquetFile(path) as file:
            schema = file.schema_arrow
            # Columns of one name can only be read together, and are then told apart.
            is_unique = len(set(schema.names)) == len(schema.names)
            columns = table.narrowed(schema.names) if is_unique else None
            batches = file.iter_batches(BATCH_ROWS, columns=columns)
            table.stored = lambda start, stop: schema.empty_table()
            yield from batch_records(batches, table, _label_names(schema.metadata or {}))
    except pa.ArrowException as error:
        cause = f"{table.name} is not a Parquet file that can be read ({error})."
        raise DataError(cause, "Write or copy it again.") from None


def batch_records(
    batches: Iterable[pa.RecordBatch], table: Table, labels: LabelNames = _NO_LABELS
) -> Records:
    first = 0
    for batch in batches:
        table.stored = partial(_rows_of, batch, first)
        yield from enumerate(records_in(batch, labels), first)
        first += len(batch)


def records_in(batch: pa.RecordBatch, labels: LabelNames = _NO_LABELS) -> Iterator[dict[str, Any]]:
    if len(set(batch.schema.names)) < batch.num_columns:
        batch = pa.record_batch(batch.columns, unique_names(batch.schema.names))
    return as_meant(batch.to_pylist(maps_as_pydicts="lossy"), batch.schema, labels)


def _rows_of(batch: pa.RecordBatch, first: int, start: int, stop: int) -> pa.Table:
    """`first` is the number of the batch's first row."""
    return pa.Table.from_batches([batch.slice(start - first, stop - start)])


def dataset_records(dataset: Any) -> Iterator[dict[str, object]]:
    features = dataset.features or {}
    labels = {name: each.names for name, each in features.items() if hasattr(each, "names")}
    for name, each in features.items():
        if type(each).__name__ == "Image":  # as its file, which is smaller and may be broken
            dataset = dataset.cast_column(name, type(each)(decode=False))
    return as_meant(dataset.with_format(None), getattr(features, "arrow_schema", ()), labels)


def as_meant(
    records: Iterable[Mapping[str, Any]],
    schema: Iterable[pa.Field],
    labels: LabelNames = _NO_LABELS,
) -> Iterator[dict[str, Any]]:
    """Undo what typed columns do: numbers for labels, digits for floats, nulls in turns."""
    narrow = {field.name: field.type for field in schema if _NARROW_FLOAT.search(str(field.type))}
    return (_as_meant(record, narrow, labels) for record in records)


def _as_meant(
    record: Mapping[str, Any], narrow: Mapping[str, pa.DataType], labels: LabelNames
) -> dict[str, Any]:
    # Arrow gives each tool call the arguments of every other. Elsewhere a null is the row's own.
    meant = {name: without_nulls(v) if are_answer_turns(v) else v for name, v in record.items()}
    meant |= {name: shortest(meant[name], kind) for name, kind in narrow.items()}
    for column in labels.keys() & meant.keys():
        index = meant[column]
        meant[column] = labels[column][index] if index is not None and index >= 0 else None
    return meant


def _label_names(metadata: Mapping[bytes, bytes]) -> LabelNames:
    """The label names of the `ClassLabel` columns in a file that `datasets` wrote."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {
        name: feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def is_delta(name: str) -> bool:
    return os.path.isdir(Path(name).expanduser() / "_delta_log")  # noqa: PTH112  # of any length


def read_delta(path: Path, table: Table) -> Records:
    """Read the table through SQL, since deltalake's reader for pyarrow refuses deletion vectors."""
    if not find_spec("deltalake"):
        raise DataError(f"`{path}` is a Delta table.", "Run `%pip install deltalake` to read it.")
    import deltalake

    table.unit = "row"
    try:
        delta = deltalake.DeltaTable(path)
        table.part, names = f"version {delta.version()}", [f.name for f in delta.schema().fields]
        quoted = ('"' + name.replace('"', '""') + '"' for name in table.narrowed(names) or names)
        query = deltalake.QueryBuilder().register("rows", delta)
        # Read by several threads, the rows would come in another order each time.
        query.execute("SET datafusion.execution.target_partitions = 1").read_all()
        batches = pa.RecordBatchReader.from_stream(
            query.execute(f"SELECT {', '.join(quoted)} FROM rows")
        )
        yield from batch_records(batches, table)
    except (deltalake.exceptions.DeltaError, pa.ArrowException) as error:
        cause = f"The Delta table `{path}` cannot be read: {str(error).splitlines()[0][:300]}"
        raise DataError(cause, "Copy its whole folder again, or read it with Spark.") from None

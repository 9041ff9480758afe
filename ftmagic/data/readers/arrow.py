"""Parquet files, and records from anything else that Arrow holds."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from ftmagic.data.cells import without_nulls
from ftmagic.data.table import Records, Table
from ftmagic.records.errors import DataError

BATCH_ROWS = 1000

LabelNames = Mapping[str, Sequence[str]]
_NO_LABELS: LabelNames = {}


def read_parquet(path: Path, table: Table) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table.unit = "row"
    try:
        with pq.ParquetFile(path) as file:
            schema = file.schema_arrow
            batches = file.iter_batches(BATCH_ROWS, columns=table.narrowed(schema.names))
            yield from enumerate(batch_records(batches, _label_names(schema.metadata or {})))
    except pa.ArrowException as error:
        cause = f"{table.name} is not a Parquet file that can be read ({error})."
        raise DataError(cause, "Write or copy it again.") from None


def batch_records(
    batches: Iterable[pa.RecordBatch], labels: LabelNames = _NO_LABELS
) -> Iterator[dict[str, object]]:
    for batch in batches:
        for record in batch.to_pylist(maps_as_pydicts="lossy"):
            yield as_meant(record, labels)


def dataset_records(dataset: Any) -> Iterator[dict[str, object]]:
    features = dataset.features or {}
    labels = {name: each.names for name, each in features.items() if hasattr(each, "names")}
    return (as_meant(record, labels) for record in dataset.with_format(None))


def as_meant(record: Mapping[str, Any], labels: LabelNames = _NO_LABELS) -> dict[str, Any]:
    """Undo what typed columns do to a record: numbers for labels, and nulls for absent keys."""
    meant = {name: without_nulls(v) if isinstance(v, list) else v for name, v in record.items()}
    for column in labels.keys() & meant.keys():
        index = meant[column]
        meant[column] = labels[column][index] if index is not None and index >= 0 else None
    return meant


def _label_names(metadata: Mapping[bytes, bytes]) -> LabelNames:
    """Of the `ClassLabel` columns in a file that `datasets` wrote."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {
        name: feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }

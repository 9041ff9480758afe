"""Tables that live in the kernel. Their libraries are told by name, and never imported here."""

from collections.abc import Iterable, Mapping
from typing import Any

from ftmagic.data.readers.arrow import BATCH_ROWS, as_meant, batch_records, dataset_records
from ftmagic.data.readers.spark import read_spark, spark_table
from ftmagic.data.table import Records, Table
from ftmagic.messages import DataError, code, counted
from ftmagic.recipe.paths import TABLE_PREFIX, source_kind
from ftmagic.serving.cells import pandas_records

_SPLITS = {"datasets.DatasetDict", "datasets.IterableDatasetDict"}
# Their rows and columns are known without running a query.
_IN_MEMORY = {"pandas.DataFrame", "polars.DataFrame", "pyarrow.Table", "datasets.Dataset"}
_LAZY = {"pyspark.DataFrame", "polars.LazyFrame", "datasets.IterableDataset"}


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
    """Empty where finding them would take a query."""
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

"""Tables that live in the kernel. Their libraries are told by name, and never imported here."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ftmagic.data.readers.grid import unique_names
from ftmagic.data.table import Records, Table
from ftmagic.records.errors import DataError
from ftmagic.records.wording import code


def read_object(value: Any, table: Table) -> Records:
    """Rows are numbered from 0, as `iloc` and indexing count them."""
    table.unit = "row"
    for number, record in enumerate(_records(value, table)):
        if not isinstance(record, Mapping):
            fix = 'Make each row a dict, such as {"prompt": ..., "completion": ...}.'
            raise table.refuse(number, f"this is a {type(record).__name__}, not a dict.", fix)
        yield number, record


def _kinds(value: Any) -> set[str]:
    return {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(value).__mro__}


def _records(value: Any, table: Table) -> Iterable[Any]:
    kinds = _kinds(value)
    if "pandas.DataFrame" in kinds:
        return _pandas_records(value)
    if kinds & {"datasets.DatasetDict", "datasets.IterableDatasetDict"}:
        return _dataset_records(_only_split(value, table))
    if kinds & {"datasets.Dataset", "datasets.IterableDataset"}:
        return _dataset_records(value)
    if isinstance(value, list | tuple):
        return value
    raise DataError(
        f"{table.name} is a {type(value).__name__}, which ftmagic cannot read as rows.",
        "Give a pandas DataFrame, a datasets Dataset, a list of dicts or a file.",
    )


def _pandas_records(frame: Any) -> Iterator[dict[str, Any]]:
    names = unique_names(map(str, frame.columns))
    for values in frame.itertuples(index=False, name=None):
        yield dict(zip(names, values, strict=True))


def _only_split(splits: Any, table: Table) -> Any:
    if len(splits) == 1:
        return next(iter(splits.values()))
    raise DataError(f"{table.name} holds the splits {code(splits)}.", "Give one of them.")


def _dataset_records(dataset: Any) -> Iterator[dict[str, Any]]:
    # A ClassLabel column holds numbers, and the answer that people mean is the label's name.
    labels = {
        column: feature.names
        for column, feature in (dataset.features or {}).items()
        if type(feature).__name__ == "ClassLabel"
    }
    for record in dataset.with_format(None):
        for column, names in labels.items():
            index = record[column]
            record[column] = names[index] if index is not None and index >= 0 else None
        yield record

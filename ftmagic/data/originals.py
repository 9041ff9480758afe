"""The rows to predict for: each as a record to ask, and all as their source holds them."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

from ftmagic.data.snapshot import encoded
from ftmagic.data.sources import Line, Lines, sampled
from ftmagic.data.table import Table, UsedColumns
from ftmagic.messages import DataError
from ftmagic.recipe.recipe import Recipe
from ftmagic.serving.cells import Shown, unique_names

ABSENT = object()
"""Stands for a key that a JSON row does not have."""

_UNNAMED_INDEX = "__index_level_0__"

Cells: TypeAlias = pa.ChunkedArray | list[object]
"""A column: typed by its source, or else Python's values, which may be of several types."""


@dataclass(frozen=True)
class InputRow:
    record: Mapping[str, object]
    """The row's cells, with the values that a prompt is made from."""
    table: Table
    number: int
    stored: Callable[[int, int], Any] | None


@dataclass(frozen=True)
class Columns:
    """A stretch of rows on their way to a file."""

    cells: dict[str, Cells]
    metadata: Mapping[bytes, bytes]
    """Arrow's, by which pandas restores its index and its own types."""
    headings: Mapping[str, str]

    def __len__(self) -> int:
        return len(next(iter(self.cells.values()), ()))

    @property
    def index(self) -> list[str]:
        return [n for n in _of_pandas(self.metadata).get("index_columns", ()) if isinstance(n, str)]

    def with_columns(self, added: pa.Table) -> "Columns":
        more = dict(zip(added.column_names, added.columns, strict=True))
        return replace(self, cells=self.cells | more)


class InputRows:
    """The rows of the recipe's `data`. They can be gone through more than once."""

    def __init__(self, recipe: Recipe, used: UsedColumns) -> None:
        self._recipe, self._used = recipe, used
        self.label = recipe.data[0].label

    def __iter__(self) -> Iterator[InputRow]:
        for source in self._recipe.data:
            self._lines = Lines(source, self._used, self._recipe, keeps_all=True)
            rows = islice(filter(None, map(_input_row, self._lines)), source.limit)
            yield from sampled(rows, source.sample, self._recipe.seed) if source.sample else rows

    def without_rows(self) -> Any:
        """The columns of a table that has been found empty, as a DataFrame or an Arrow table."""
        if (last := self._lines.tables[-1]).stored:
            return last.stored(0, 0)
        if not last.headings:
            raise DataError(f"{last.name} is empty.", "Check that it is the right one.")
        return pa.table({name: pa.array([], pa.string()) for name in last.headings})


def _input_row(line: Line) -> InputRow | None:
    """The blank lines of a text file or a sheet are no rows. Any other table keeps its own."""
    table, cells = line.table, line.cells
    if isinstance(table.options.source, str) and not table.stored:
        own = cells.keys() - table.partition.keys()
        if line.is_blank and not (own and len(table.headings or own) == 1):
            return None
        texts = (each for each in cells.values() if isinstance(each, str))
        encoded({"text": "".join(texts)}, table.place(line.number))  # refuses a wrong encoding
    return InputRow(cells, table, line.number, table.stored)


def as_frame(rows: Sequence[InputRow]) -> pd.DataFrame:
    pieces = (piece for _, piece in _pieces(rows))
    frames = [
        frame_of(pa.concat_tables(alike) if isinstance(kind, pa.Schema) else _joined(alike))
        for kind, alike in groupby(pieces, _kind_of)
    ]
    is_plain = all(map(_has_default_index, frames))
    return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=is_plain)


def frame_of(piece: Any) -> pd.DataFrame:
    if isinstance(piece, pd.DataFrame):
        return piece.copy()
    if isinstance(piece, list):
        cells = {n: [*map(stored_value, each)] for n, each in _of_records(piece).items()}
        return pd.DataFrame(cells, dtype=object).infer_objects()
    # One null would otherwise make floats of whole numbers, and round the large ones.
    frame: pd.DataFrame = piece.to_pandas(integer_object_nulls=True)
    for field in (each for each in piece.schema if pa.types.is_integer(each.type)):
        if list(frame.columns).count(field.name) == 1 and frame[field.name].dtype == object:
            frame[field.name] = frame[field.name].astype(
                str(field.type).title().replace("Ui", "UI")
            )
    return frame


def as_columns(rows: Sequence[InputRow]) -> Iterator[Columns]:
    for table, piece in _pieces(rows):
        yield columns_of(piece, table)


def columns_of(piece: Any, table: Table | None = None) -> Columns:
    if isinstance(piece, list):
        return Columns(_of_records(piece), {}, table.headings if table else {})
    if isinstance(piece, pd.DataFrame):
        source = table.options.source if table else piece
        return _of_frame(piece, has_index=not _has_default_index(source))
    names = (
        unique_names(piece.column_names) if _has_twins(piece.column_names) else piece.column_names
    )
    headings = dict(zip(names, piece.column_names, strict=True))
    return Columns(
        dict(zip(names, piece.columns, strict=True)), piece.schema.metadata or {}, headings
    )


def stored_value(cell: object) -> object:
    return cell.value if isinstance(cell, Shown) else None if cell is ABSENT else cell


def _pieces(rows: Sequence[InputRow]) -> Iterator[tuple[Table, Any]]:
    """Each stretch that stands together in its source, in that source's own form."""

    def stretch(numbered: tuple[int, InputRow]) -> tuple[object, ...]:
        position, row = numbered
        return id(row.table), id(row.stored), row.stored and row.number - position

    for _, members in groupby(enumerate(rows), stretch):
        first, *_ = together = [row for _, row in members]
        if not first.stored:
            yield first.table, [each.record for each in together]
            continue
        piece = first.stored(first.number, first.number + len(together))
        if isinstance(piece, pa.Table):
            piece = _with_its_range_index(piece, first.number)
            for name, value in first.table.partition.items():
                if name not in piece.column_names:
                    piece = piece.append_column(name, pa.array([value] * len(piece), pa.string()))
        yield first.table, piece


def _kind_of(piece: object) -> object:
    return piece.schema if isinstance(piece, pa.Table) else type(piece)


def _joined(pieces: Iterable[Any]) -> Any:
    first, *others = pieces
    if isinstance(first, list):
        return [*first, *chain.from_iterable(others)]
    return pd.concat([first, *others]) if others else first


def _with_its_range_index(piece: pa.Table, first: int) -> pa.Table:
    """pandas stores an evenly spaced index as a note, which fits no part of the rows."""
    about = _of_pandas(piece.schema.metadata or {})
    index = next(iter(about.get("index_columns", ())), None)
    if not isinstance(index, dict):
        return piece
    about["index_columns"], name = [], index["name"]
    if (name, index["start"], index["step"]) != (None, 0, 1):
        field = name if isinstance(name, str) and name not in piece.column_names else _UNNAMED_INDEX
        values = [index["start"] + index["step"] * n for n in range(first, first + len(piece))]
        piece, about["index_columns"] = (
            piece.append_column(field, pa.array(values, "int64")),
            [field],
        )
        types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
        about["columns"].append({"name": name, "field_name": field, **types})
    return piece.replace_schema_metadata(piece.schema.metadata | {b"pandas": json.dumps(about)})


def _of_records(records: Sequence[Mapping[str, object]]) -> dict[str, Cells]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name, ABSENT) for record in records] for name in names}


def _of_frame(frame: pd.DataFrame, *, has_index: bool) -> Columns:
    headings = list(map(str, frame.columns))
    names = unique_names(headings) if _has_twins(headings) else headings
    frame = frame.set_axis(names, axis=1)
    untyped = [name for name in names if not _has_an_arrow_type(frame[name])]
    frame = frame.astype(dict.fromkeys(untyped, object))
    schema = pa.Schema.from_pandas(frame.iloc[:0], preserve_index=has_index)
    levels = map(frame.index.get_level_values, range(frame.index.nlevels * has_index))
    cells: dict[str, Cells] = {}
    columns: list[Any] = [*(frame[name] for name in names), *levels]
    for name, values in zip(schema.names, columns, strict=True):
        is_untyped = values.dtype == object
        cells[name] = (
            list(values)
            if is_untyped
            else pa.table([pa.array(values, from_pandas=True)], [name])[name]
        )
    return Columns(cells, schema.metadata, dict(zip(names, headings, strict=True)))


def _has_an_arrow_type(column: pd.Series) -> bool:
    try:
        pa.array(column.iloc[:0], from_pandas=True)
    except (pa.ArrowException, TypeError):
        return False
    return True


def _has_twins(names: Sequence[str]) -> bool:
    return len(set(names)) < len(names)


def _has_default_index(frame: pd.DataFrame) -> bool:
    return frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame)))


def _of_pandas(metadata: Mapping[bytes, bytes]) -> dict[str, Any]:
    return dict(json.loads(metadata.get(b"pandas", b"{}")))

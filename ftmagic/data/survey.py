"""The columns of a file that is to be written, found before the first row is answered."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from ftmagic.data.originals import Cells, Columns, stored_value
from ftmagic.serving.cells import BadRow, Shown, TypedNumber, is_blank, plain, shortest

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_NO_SUCH_ARRAY = pa.ArrowException, OverflowError, TypeError, ValueError


class Survey:
    """`read` gives the rows anew. In a typed file, a column that no one type can hold is text."""

    def __init__(self, read: Callable[[], Iterable[Columns]]) -> None:
        self._read, self.rows, self.longest = read, 0, 0
        self.types: dict[str, pa.DataType] = {}
        self._headings: dict[str, str] = {}
        self._metadata: Mapping[bytes, bytes] = {}
        self._index: list[str] = []
        for piece in read():
            self.rows += len(piece)
            self._headings |= piece.headings
            if not self.types:
                self._metadata, self._index = piece.metadata, piece.index
            for name, cells in piece.cells.items():
                self._add(name, cells)

    def add_columns(self, added: pa.Schema) -> None:
        self.types |= zip(added.names, added.types, strict=True)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self.types, self._metadata)

    @property
    def flat_names(self) -> list[str]:
        """For a format without an index. That comes first, unless it only numbers the rows."""
        index = [
            name
            for name in self._index
            if not (_UNNAMED_INDEX.fullmatch(name) and pa.types.is_integer(self.types[name]))
        ]
        return [*index, *(name for name in self.types if name not in self._index)]

    @property
    def headings(self) -> list[str]:
        names = self.flat_names
        return ["" if _UNNAMED_INDEX.fullmatch(n) else self._headings.get(n, n) for n in names]

    def settle_types(self) -> None:
        """Tries each column's type on all of its rows, so that none fails after the answering."""
        for piece in self._read():
            for name, cells in piece.cells.items():
                try:
                    _as_array(cells, self.types[name])
                except _NO_SUCH_ARRAY:
                    self.types[name] = pa.string()

    def conformed(self, piece: Columns) -> pa.Table:
        absent = [None] * len(piece)
        arrays = [_as_array(piece.cells.get(n, absent), kind) for n, kind in self.types.items()]
        return pa.table(arrays, self.schema)

    def _add(self, name: str, cells: Cells) -> None:
        values = list(map(stored_value, python_cells(cells)))
        self.longest = max([self.longest, *(len(each) for each in values if isinstance(each, str))])
        try:
            own = _type_of(values) if isinstance(cells, list) else cells.type
            kinds = self.types.get(name, pa.null()), own
            schemas = [pa.schema({name: kind}) for kind in kinds]
            kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except _NO_SUCH_ARRAY:
            kind = pa.string()
        self.types[name] = pa.string() if "struct<>" in str(kind) else kind  # which Parquet lacks


def python_cells(cells: Cells) -> list[object]:
    if isinstance(cells, list):
        return [plain(each) if isinstance(each, np.number | np.bool_) else each for each in cells]
    kind = cells.type
    return [shortest(each, kind) for each in cells.to_pylist(maps_as_pydicts="lossy")]


def as_json(cell: object) -> Any:
    if isinstance(value := stored_value(cell), datetime) and not is_blank(value):
        return str(cell) if isinstance(cell, Shown) else value.isoformat(" ")
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    try:
        return plain(value)
    except BadRow:
        return str(value)


def as_written(cell: object) -> str:
    """In a format that has only text. A workbook's `007` stays, and its rounding does not."""
    if isinstance(cell, TypedNumber):
        return cell.spelling
    with suppress(ValueError):
        if isinstance(cell, Shown) and float(cell) == cell.value:
            return str(cell)
    value = as_json(cell)
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def _type_of(values: list[object]) -> pa.DataType:
    """Arrow would take `True` for 1.0, and cut a time down to its date, to make them fit."""
    known = (each for each in values if isinstance(each, str) or not is_blank(each))
    kinds = {type(each) if type(each) is not TypedNumber else float for each in known}
    if len(kinds) > 1 and kinds != {int, float} and not kinds <= {list, tuple, np.ndarray}:
        return pa.string()
    return pa.array(values, from_pandas=True).type


def _as_array(cells: Cells, kind: pa.DataType) -> Any:
    if not isinstance(cells, list) and cells.type == kind:
        return cells
    if kind not in (pa.string(), pa.large_string()):
        values = list(map(stored_value, python_cells(cells)))
        return pa.array(values, kind, from_pandas=True)
    texts = ((as_json(each), as_written(each)) for each in python_cells(cells))
    encoded = [None if value is None else text.encode(errors="replace") for value, text in texts]
    return pa.array(encoded, kind)

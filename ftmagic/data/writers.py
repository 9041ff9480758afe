"""Rows written to a file as they come, in flat memory, with their columns' types found first."""

import base64
import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ftmagic.data.originals import ABSENT, Cells, Columns, stored_value
from ftmagic.messages import FtmagicError, code, shortened
from ftmagic.serving.cells import BadRow, Shown, TypedNumber, is_blank, plain, shortest

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_NO_SUCH_ARRAY = pa.ArrowException, OverflowError, TypeError, ValueError

_SHEET_ROWS, _SHEET_CELL, _SHEET_DIGITS = 2**20 - 1, 32_767, 15
_ANOTHER_FORMAT = "Write `.csv` or `.parquet`."
_FIRST_SHEET_DAY = "1900-03-01"
_NOT_IN_XML = re.compile("[\0-\b\v-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

# After `+`, `-` or `@` a spreadsheet runs a call, a link to another program or file, or a sum.
_CALL_OR_LINK = re.compile(r"[^\W\d][\d.]*\s*\(|\|.*!|\S![$\w]", re.DOTALL)
_OPERAND = r"[-+(\s]*(\$?[A-Za-z]{1,3}\$?\d+|[\d.]+(?:[eE][-+]?\d+)?%?|\"[^\"]*\")[)\s]*"
_SUM = re.compile(rf"(?>{_OPERAND})(?:[-+*/^&=<>:]+(?>{_OPERAND}))*")
_NUMBER_OR_PHONE = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?%?|\+\d[\d\s()./-]{6,}")


class Survey:
    """`read` gives the rows anew. In a typed file, a column that no one type can hold is text."""

    def __init__(self, read: Callable[[], Iterable[Columns]]) -> None:
        self._read, self.rows = read, 0
        self.longest = 0, 0, ""
        """The length of the longest text, its row from 1, and its column."""
        self.types: dict[str, pa.DataType] = {}
        self._headings: dict[str, str] = {}
        self._metadata: Mapping[bytes, bytes] = {}
        self._index: list[str] = []
        for piece in read():
            self._headings |= piece.headings
            if not self.types:
                self._metadata, self._index = piece.metadata, piece.index
            for name, cells in piece.cells.items():
                self._add(name, cells)
            self.rows += len(piece)

    def add_columns(self, added: pa.Schema) -> None:
        self.types |= zip(added.names, added.types, strict=True)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self.types, self._metadata)

    @property
    def flat_names(self) -> list[str]:
        """The column names for a format without an index.

        The index comes first, unless it only numbers the rows.
        """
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
        rows = enumerate(values, self.rows + 1)
        lengths = ((len(it), row, name) for row, it in rows if isinstance(it, str))
        self.longest = max([self.longest, *lengths])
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
    """The cell for a format that has only text.

    A workbook's `007` stays, and its rounding does not.
    """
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


Writer = Callable[[Path, Survey, Iterable[Columns]], None]


def writer_for(path: Path, survey: Survey | None = None) -> Writer:
    if not (writer := _WRITERS.get(path.suffix.lower())):
        cure = f"End its name in {code(_WRITERS, 'or')}."
        raise FtmagicError(f"`{path.name}` is no kind of file that ftmagic writes.", cure)
    if writer is _write_workbook and survey:
        if survey.rows > _SHEET_ROWS:
            message = f"A sheet holds {_SHEET_ROWS:,} rows, and this table has {survey.rows:,}."
            raise FtmagicError(message, _ANOTHER_FORMAT)
        _refuse_a_long_cell(*survey.longest)
    if writer is _write_parquet and survey:
        survey.settle_types()
    return writer


def could_run(text: str) -> bool:
    """Whether a spreadsheet that opens a CSV file would compute something from this cell."""
    text = text.strip()
    if not text.startswith(("+", "-", "@")):
        return text.startswith("=")
    is_a_sum = _SUM.fullmatch(text) and not _NUMBER_OR_PHONE.fullmatch(text)
    return bool(is_a_sum or _CALL_OR_LINK.search(text))


def _refuse_a_long_cell(length: int, row: int, column: str) -> None:
    if length > _SHEET_CELL:
        message = f"Row {row:,} has {length:,} characters in `{shortened(column)}`"
        raise FtmagicError(f"{message}, and a sheet's cell holds {_SHEET_CELL:,}.", _ANOTHER_FORMAT)


def _rows(survey: Survey, pieces: Iterable[Columns]) -> Iterator[tuple[object, ...]]:
    names = survey.flat_names
    for piece in pieces:
        absent = [ABSENT] * len(piece)
        yield from zip(*(python_cells(piece.cells.get(n, absent)) for n in names), strict=True)


def _write_delimited(path: Path, survey: Survey, pieces: Iterable[Columns]) -> None:
    """Without the byte-order mark, Excel would take the file for its own code page."""

    def inert(cell: object) -> str:
        text = as_written(cell)
        return f"'{text}" if could_run(text) else text

    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerow(map(inert, survey.headings))
        writer.writerows(map(inert, row) for row in _rows(survey, pieces))


def _write_lines(path: Path, survey: Survey, pieces: Iterable[Columns]) -> None:
    names = survey.flat_names
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in _rows(survey, pieces):
            cells = {n: as_json(c) for n, c in zip(names, row, strict=True) if c is not ABSENT}
            print(json.dumps(cells, ensure_ascii=False), file=file)


def _write_parquet(path: Path, survey: Survey, pieces: Iterable[Columns]) -> None:
    import pyarrow.parquet as pq

    with pq.ParquetWriter(path, survey.schema) as writer:
        for piece in pieces:
            writer.write_table(survey.conformed(piece))


def _write_workbook(path: Path, survey: Survey, pieces: Iterable[Columns]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Predictions")

    def cell(row: int, column: str, given: object) -> object:
        value: Any = stored_value(given)
        if value is None or (is_blank(value) and not isinstance(value, str)):
            return None
        if isinstance(value, bool) or _is_a_sheets_time(value):
            stored = WriteOnlyCell(sheet, value)
        elif _is_a_sheets_number(value):
            stored = WriteOnlyCell(sheet, str(value))  # since openpyxl would drop a digit
            stored.data_type = "n"
        else:
            text = as_written(value).encode(errors="replace").decode()
            text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
            _refuse_a_long_cell(len(text), row, column)
            stored = WriteOnlyCell(sheet, text)
            stored.data_type = "s"
        if isinstance(given, Shown):
            stored.number_format = given.number_format
        return stored

    try:
        headings = survey.headings
        for number, row in enumerate(chain([headings], _rows(survey, pieces))):
            sheet.append([cell(number, *each) for each in zip(headings, row, strict=True)])
    finally:
        book.save(path)  # which also removes openpyxl's temporary file


def _is_a_sheets_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if not isinstance(value, int | Decimal) or not Decimal(value).is_finite():
        return False
    return len(Decimal(value).as_tuple().digits) <= _SHEET_DIGITS


def _is_a_sheets_time(value: object) -> bool:
    """A sheet knows no time zones, and no early dates."""
    if isinstance(value, datetime | time) and value.tzinfo:
        return False
    if isinstance(value, date):
        return value.isoformat() >= _FIRST_SHEET_DAY
    return isinstance(value, time | timedelta)


_WRITERS: dict[str, Writer] = {
    ".csv": _write_delimited,
    ".tsv": _write_delimited,
    ".jsonl": _write_lines,
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}

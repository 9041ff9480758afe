"""Rows written to a file as they come, in flat memory. No cell becomes a formula."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from ftmagic.data.cells import as_text, is_blank, plain
from ftmagic.data.table import BadRow
from ftmagic.records.errors import FtmagicError
from ftmagic.records.wording import code

Records = Sequence[Mapping[str, object]]
Writer = Callable[[Path, pa.Schema, Iterable[Records]], None]

_SHEET_ROWS, _SHEET_CELL = 2**20 - 1, 32_767
_FORMULA = re.compile(r"[\t\r]|\s*[=+@-]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")
_NOT_IN_XML = re.compile("[\0-\b\v\f\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class Survey:
    """The columns of rows that are seen a chunk at a time. One of mixed types is text."""

    def __init__(self, chunks: Iterable[Records]) -> None:
        self.rows, self.longest, self.types = 0, 0, dict[str, pa.DataType]()
        for chunk in chunks:
            self.rows += len(chunk)
            for name in dict.fromkeys(name for record in chunk for name in record):
                self._add(name, [record.get(name) for record in chunk])

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self.types)

    def _add(self, name: str, cells: list[object]) -> None:
        self.longest = max([self.longest, *(len(each) for each in cells if isinstance(each, str))])
        try:
            kinds = self.types.get(name, pa.null()), pa.array(cells, from_pandas=True).type
            schemas = [pa.schema({name: kind}) for kind in kinds]
            kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except (pa.ArrowException, OverflowError, UnicodeError):
            kind = pa.string()
        self.types[name] = pa.string() if "struct<>" in str(kind) else kind  # which Parquet lacks


def writer_for(path: Path, rows: int = 0, longest: int = 0) -> Writer:
    if not (writer := _WRITERS.get(path.suffix.lower())):
        cure = f"End its name in {code(_WRITERS, 'or')}."
        raise FtmagicError(f"`{path.name}` is no kind of file that ftmagic writes.", cure)
    if writer is _write_workbook:
        _refuse_past(_SHEET_ROWS, rows, "rows")
        _refuse_past(_SHEET_CELL, longest, "characters in a cell")
    return writer


def _refuse_past(limit: int, count: int, things: str) -> None:
    if count > limit:
        message = f"A sheet holds {limit:,} {things}, and this table needs {count:,}."
        raise FtmagicError(message, "Write `.csv` or `.parquet`.")


def _write_delimited(path: Path, schema: pa.Schema, chunks: Iterable[Records]) -> None:
    """Without the byte-order mark, Excel would take the file for its own code page."""

    def inert(cell: object) -> str:
        text = _text(cell)
        return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerow(map(inert, schema.names))
        for chunk in chunks:
            writer.writerows([inert(each.get(name)) for name in schema.names] for each in chunk)


def _write_lines(path: Path, schema: pa.Schema, chunks: Iterable[Records]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for record in (each for chunk in chunks for each in chunk):
            cells = {name: _plain(cell) for name, cell in record.items()}
            print(json.dumps(cells, ensure_ascii=False), file=file)


def _write_parquet(path: Path, schema: pa.Schema, chunks: Iterable[Records]) -> None:
    import pyarrow.parquet as pq

    def column(chunk: Records, field: pa.Field) -> pa.Array:
        cells = [each.get(field.name) for each in chunk]
        if field.type == pa.string():
            cells = [c if c == "" else _text(c).encode(errors="replace") or None for c in cells]
        return pa.array(cells, field.type, from_pandas=True)

    with pq.ParquetWriter(path, schema) as writer:
        for chunk in chunks:
            writer.write(pa.record_batch([column(chunk, field) for field in schema], schema))


def _write_workbook(path: Path, schema: pa.Schema, chunks: Iterable[Records]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Predictions")

    def cell(value: object) -> object:
        value = _plain(value)
        if isinstance(value, float | None) or (isinstance(value, int) and abs(value) < 10**15):
            return value
        text = _text(value).encode(errors="replace").decode()
        text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
        _refuse_past(_SHEET_CELL, len(text), "characters in a cell")
        stored = WriteOnlyCell(sheet, text)
        stored.data_type = "s"
        return stored

    try:
        sheet.append(list(map(cell, schema.names)))
        for record in (each for chunk in chunks for each in chunk):
            sheet.append([cell(record.get(name)) for name in schema.names])
    finally:
        book.save(path)  # which also removes openpyxl's temporary file


def _plain(cell: object) -> object:
    try:
        return plain(cell)
    except BadRow:
        return str(cell)


def _text(cell: object) -> str:
    value = None if not isinstance(cell, str) and is_blank(cell) else _plain(cell)
    is_nested = isinstance(value, list | dict)
    return json.dumps(value, ensure_ascii=False) if is_nested else as_text(value, "")


_WRITERS: dict[str, Writer] = {
    ".csv": _write_delimited,
    ".tsv": _write_delimited,
    ".jsonl": _write_lines,
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}

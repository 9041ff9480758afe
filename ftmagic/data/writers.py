"""Rows written to a file as they come, in flat memory, each cell as near to its own type as the
format allows. No cell becomes a formula."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

from ftmagic.data.originals import ABSENT, Columns, stored_value
from ftmagic.data.survey import Survey, as_json, as_written, python_cells
from ftmagic.messages import FtmagicError, code
from ftmagic.serving.cells import Shown, is_blank

Writer = Callable[[Path, Survey, Iterable[Columns]], None]

_SHEET_ROWS, _SHEET_CELL, _SHEET_DIGITS = 2**20 - 1, 32_767, 15
_FIRST_SHEET_DAY = "1900-03-01"
_NOT_IN_XML = re.compile("[\0-\b\v-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

# After `+`, `-` or `@` a spreadsheet runs a call, a link to another program or file, or a sum.
_CALL_OR_LINK = re.compile(r"[^\W\d][\d.]*\s*\(|\|.*!|\S![$\w]", re.DOTALL)
_OPERAND = r"[-+(\s]*(\$?[A-Za-z]{1,3}\$?\d+|[\d.]+(?:[eE][-+]?\d+)?%?|\"[^\"]*\")[)\s]*"
_SUM = re.compile(rf"(?>{_OPERAND})(?:[-+*/^&=<>:]+(?>{_OPERAND}))*")
_NUMBER_OR_PHONE = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?%?|\+\d[\d\s()./-]{6,}")


def writer_for(path: Path, survey: Survey | None = None) -> Writer:
    if not (writer := _WRITERS.get(path.suffix.lower())):
        cure = f"End its name in {code(_WRITERS, 'or')}."
        raise FtmagicError(f"`{path.name}` is no kind of file that ftmagic writes.", cure)
    if writer is _write_workbook and survey:
        _refuse_past(_SHEET_ROWS, survey.rows, "rows")
        _refuse_past(_SHEET_CELL, survey.longest, "characters in a cell")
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


def _refuse_past(limit: int, count: int, things: str) -> None:
    if count > limit:
        message = f"A sheet holds {limit:,} {things}, and this table needs {count:,}."
        raise FtmagicError(message, "Write `.csv` or `.parquet`.")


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

    def cell(given: object) -> object:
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
            _refuse_past(_SHEET_CELL, len(text), "characters in a cell")
            stored = WriteOnlyCell(sheet, text)
            stored.data_type = "s"
        if isinstance(given, Shown):
            stored.number_format = given.number_format
        return stored

    try:
        sheet.append(list(map(cell, survey.headings)))
        for row in _rows(survey, pieces):
            sheet.append(list(map(cell, row)))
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

"""Excel workbooks. A cell arrives as the sheet shows it, so a 7 formatted as `007` is `007`."""

import re
import tempfile
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import ParseError

from ftmagic.data.readers.delimited import HEADER_SEARCH_ROWS, filled, find_header, under_header
from ftmagic.data.table import Records, Table
from ftmagic.messages import DataError, code, did_you_mean, size
from ftmagic.serving.cells import Shown, Unreadable, as_text

MAX_UNPACKED_BYTES = 2**30
SAVE_AGAIN = "Open it in Excel, and save it as a workbook without a password, or as CSV."

_CHUNK_BYTES = 2**22
_EMPTY_CELL = re.compile(rb'<(?:x:)?c r="[^<>]*+(?:(?<=/)>|></(?:x:)?c>)')
_EMPTY_ROW = re.compile(rb'<(?:x:)?row r="[^<>]*+(?:(?<=/)>|>\s*</(?:x:)?row>)')
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')

_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%)?")
_EMPTY = Shown("", None)


@dataclass(frozen=True)
class Workbook:
    values: Any
    formulas: Any
    merged: dict[str, list[str]]
    """Ranges such as `A2:A5`, by sheet."""


@contextmanager
def open_workbook(path: Path, name: str) -> Iterator[Workbook]:
    from openpyxl.reader.excel import ExcelReader

    try:
        with ExitStack() as stack:
            slim = stack.enter_context(tempfile.TemporaryFile())
            merged, books = _copy_without_empty_cells(path, name, slim), []
            with warnings.catch_warnings(action="ignore"):  # about styles that it does not know
                for results in (True, False):
                    reader = ExcelReader(slim, read_only=True, data_only=results)
                    reader.read()
                    books.append(stack.enter_context(closing(reader.wb)))
            sheets = reader.parser.find_sheets()
            yield Workbook(books[0], books[1], {s.name: merged[at.target] for s, at in sheets})
    except (zipfile.BadZipFile, KeyError, ParseError, ValueError):
        raise DataError(f"{name} is not a workbook that can be read.", SAVE_AGAIN) from None


def _copy_without_empty_cells(path: Path, name: str, to: IO[bytes]) -> dict[str, list[str]]:
    """openpyxl takes minutes over cells that have only a format, and streams no merged ranges.

    python-calamine is quick, but gives no number formats. Returns the ranges, by part.
    """
    merged = defaultdict[str, list[str]](list)
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(to, "w") as copy:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            cause = f"{name} unpacks to more than {size(MAX_UNPACKED_BYTES)}."
            raise DataError(cause, "Save the sheet as CSV.")
        for part in dict.fromkeys(archive.namelist()):
            with archive.open(part) as source, copy.open(part, "w") as sink:
                for chunk in _whole_rows(source):
                    is_sheet = "/worksheets/" in part
                    kept = _EMPTY_ROW.sub(b"", _EMPTY_CELL.sub(b"", chunk)) if is_sheet else chunk
                    merged[part] += map(bytes.decode, _MERGED.findall(kept))
                    sink.write(kept)
    return merged


def _whole_rows(source: IO[bytes]) -> Iterator[bytes]:
    rest = b""
    while chunk := source.read(_CHUNK_BYTES):
        chunk = rest + chunk
        end = max(chunk.rfind(b"<row "), chunk.rfind(b"<x:row "))
        end = end if end > 0 else chunk.rfind(b"<") if b"<" in chunk[1:] else len(chunk)
        yield chunk[:end]
        rest = chunk[end:]
    yield rest


def read_spreadsheet(path: Path, table: Table) -> Records:
    with open_workbook(path, table.name) as book:
        sheet = _choose_sheet(book.values, table)
        table.name, table.unit, table.part = f"{table.name}, sheet {sheet}", "row", f"sheet {sheet}"
        rows = _unmerged(_rows(book.values[sheet], book.formulas[sheet]), book.merged[sheet])
        top = list(islice(rows, HEADER_SEARCH_ROWS))
        if not top:
            return
        index = find_header(top, table.used_columns)[1]
        # A sheet stores no empty cells, and what stands beside the table is no part of it.
        width = len(top[index])
        padded = (cells and [*cells, *[_EMPTY] * width][:width] for cells in chain(top, rows))
        yield from under_header(enumerate(padded, 1), index, table, "")


def visible_sheets(path: Path) -> list[str]:
    with open_workbook(path, path.name) as book:
        return [sheet.title for sheet in book.values.worksheets if sheet.sheet_state == "visible"]


def _unmerged(rows: Iterable[list[str]], ranges: list[str]) -> Iterator[list[str]]:
    """A cell that is merged over several rows belongs to each that has something of its own."""
    from openpyxl.utils import range_boundaries

    bounds = ([int(edge or 0) for edge in range_boundaries(each)] for each in ranges)
    waiting = sorted(bounds, key=lambda each: -each[1])
    spread: dict[int, tuple[str, int]] = {}
    for number, cells in enumerate(rows, 1):
        spread = {column: each for column, each in spread.items() if each[1] >= number}
        for column, (value, _) in spread.items() if spread and filled(cells) else ():
            cells.extend([_EMPTY] * (column - len(cells)))
            cells[column - 1] = value
        while waiting and waiting[-1][1] <= number:
            column, _, _, last = waiting.pop()
            if column <= len(cells):
                spread[column] = cells[column - 1], last
        yield cells


def _choose_sheet(workbook: Any, table: Table) -> str:
    if (asked := table.options.sheet) is not None:
        if asked not in workbook.sheetnames:
            fix = did_you_mean(asked, workbook.sheetnames) or f"It has {code(workbook.sheetnames)}."
            raise DataError(f"{table.name} has no sheet `{asked}`.", fix)
        return asked
    tops = {
        sheet.title: list(islice(_rows(sheet, sheet), HEADER_SEARCH_ROWS))
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible"
    }
    in_use = [title for title, top in tops.items() if any(map(filled, top))]
    fitting = [title for title in in_use if find_header(tops[title], table.used_columns)[0]]
    if len(candidates := fitting or in_use) > 1:
        raise DataError(
            f"{table.name} has the sheets {code(candidates)}.",
            f"Choose one: `data: {{source: FILE, sheet: {candidates[0]}}}`.",
        )
    return str(candidates[0] if candidates else workbook.worksheets[0].title)


def _rows(values: Any, formulas: Any) -> Iterator[list[str]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some writers state too small a size, which would hide rows
    for results, sources in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        yield list(map(_shown, results, sources))


def _shown(cell: Any, source: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    # A formula whose result is empty text has that type; one never calculated has none.
    if value is None and source.data_type == "f" and cell.data_type not in ("s", "str"):
        return Unreadable("a formula that was never calculated", SAVE_AGAIN)
    if cell.data_type == "e":
        fix = "Mend the formula, or format the cell as text."
        return Unreadable(f"the error {value}", fix, value)
    if value is None:
        return _EMPTY
    if isinstance(value, str):
        text = str(unescape(value))
        return Shown(text.replace("\r\n", "\n"), text) if "\r\n" in text else text
    if isinstance(value, bool):
        return Shown(str(value).upper(), value)
    is_a_number, form = isinstance(value, int | float), cell.number_format
    return Shown(_formatted(value, form) if is_a_number else as_text(value, ""), value, form)


def _formatted(number: float, number_format: str) -> str:
    if not (parts := _NUMBER_FORMAT.fullmatch(number_format)):
        return f"{number:.15g}"  # Excel's own precision
    grouped, digits, decimals, percent = parts.groups("")
    # Excel rounds the decimal digits, halves away from zero, where Python rounds binary to even.
    with localcontext(rounding=ROUND_HALF_UP):
        shown = Decimal(f"{number:.15g}") * (100 if percent else 1)
        is_negative = f"{shown:z.{len(decimals)}f}".startswith("-")
        width = len(digits) + (len(decimals) + 1 if decimals else 0) + is_negative
        return f"{shown:z0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"

"""Excel workbooks. A cell arrives as the sheet shows it, so a 7 formatted as `007` is `007`."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from ftmagic.data.cells import Unreadable, as_text
from ftmagic.data.readers.grid import HEADER_SEARCH_ROWS, filled, find_header, under_header
from ftmagic.data.table import Records, Table
from ftmagic.records.errors import DataError
from ftmagic.records.wording import code, did_you_mean, size

MAX_UNPACKED_BYTES = 2**30

_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%)?")
_SAVE_AGAIN = "Open it in Excel, and save it as a workbook without a password, or as CSV."


def read_spreadsheet(path: Path, table: Table) -> Records:
    with _workbooks(path, table.name) as (values, formulas):
        sheet = _choose_sheet(values, table)
        table.name, table.unit, table.part = f"{table.name}, sheet {sheet}", "row", f"sheet {sheet}"
        rows = _rows(values[sheet], formulas[sheet])
        top = list(islice(rows, HEADER_SEARCH_ROWS))
        if not top:
            return
        index = find_header(top, table.used_columns)[1]
        # A sheet stores no empty cells, and what stands beside the table is no part of it.
        width = len(top[index])
        padded = ([*cells, *[""] * width][:width] for cells in chain(top, rows))
        yield from under_header(enumerate(padded, 1), index, table, "")


def visible_sheets(path: Path) -> list[str]:
    with _workbooks(path, path.name) as (values, _):
        return [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]


@contextmanager
def _workbooks(path: Path, name: str) -> Iterator[tuple[Any, Any]]:
    """The workbook twice: with its formulas' results, and with the formulas."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            cause = f"{name} unpacks to more than {size(MAX_UNPACKED_BYTES)}."
            raise DataError(cause, "Save the sheet as CSV.")
        with ExitStack() as stack:
            with warnings.catch_warnings(action="ignore"):  # about styles that it does not know
                books = [
                    stack.enter_context(
                        closing(openpyxl.load_workbook(path, read_only=True, data_only=results))
                    )
                    for results in (True, False)
                ]
            yield books[0], books[1]
    except (zipfile.BadZipFile, KeyError, ParseError, ValueError):
        raise DataError(f"{name} is not a workbook that can be read.", _SAVE_AGAIN) from None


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
        return Unreadable("a formula that was never calculated", _SAVE_AGAIN)
    if cell.data_type == "e":
        return Unreadable(f"the error {value}", "Mend the formula, or format the cell as text.")
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _formatted(value, cell.number_format)
    return as_text(value, "")


def _formatted(number: float, number_format: str) -> str:
    if not (parts := _NUMBER_FORMAT.fullmatch(number_format)):
        return f"{number:.15g}"  # Excel's own precision
    grouped, digits, decimals, percent = parts.groups("")
    width = len(digits) + (len(decimals) + 1 if decimals else 0) + (number < 0)
    shown = number * 100 if percent else number
    return f"{shown:0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"

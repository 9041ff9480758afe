"""CSV and TSV. Every cell stays the text that was typed."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from ftmagic.data.readers.grid import HEADER_SEARCH_ROWS, filled, find_header, under_header
from ftmagic.data.readers.text import bounded_lines, open_text
from ftmagic.data.table import MAX_ROW_CHARACTERS, TOO_LONG, Records, Table

_DELIMITERS = ",;\t|"
# Of each line near the top. Twenty of these are within the csv module's usual limit for a cell.
_PEEK_CHARACTERS = 6000


def read_delimited(path: Path, table: Table) -> Records:
    with open_text(path, table) as file:
        lines = bounded_lines(file, table)
        top = list(islice(lines, HEADER_SEARCH_ROWS))
        delimiter, header_index, spaced = _find_dialect(top, table, ".tsv" in path.suffixes)
        rows = _rows(chain(top, lines), delimiter, spaced, table)
        fix = f"Put text that holds {delimiter!r} in double quotes."
        yield from under_header(rows, header_index, table, fix)


def _long_cells(reader: Iterator[list[str]]) -> Iterator[list[str]]:
    """The csv module has one limit for the whole process, so it is raised for a row at a time."""
    while True:
        usual = csv.field_size_limit(MAX_ROW_CHARACTERS)
        try:
            cells = next(reader, None)
        finally:
            csv.field_size_limit(usual)
        if cells is None:
            return
        yield cells


def _find_dialect(top: list[str], table: Table, tabs_first: bool) -> tuple[str, int, bool]:
    """The delimiter, the header's index, and whether a space follows each delimiter."""
    top = [line[:_PEEK_CHARACTERS] for line in top]
    best = None
    for delimiter in ("\t" if tabs_first else "") + _DELIMITERS:
        rows = list(csv.reader(top, delimiter=delimiter, skipinitialspace=True)) or [[]]
        found, index = find_header(rows, table.used_columns)
        rank = (found, filled(rows[index]) > 1, -index, filled(rows[index]))
        if best is None or rank > best[0]:
            as_typed = list(csv.reader(top, delimiter=delimiter))[index : index + 1]
            spaced = any(cell.startswith(" ") for cells in as_typed for cell in cells[1:])
            best = rank, (delimiter, index, spaced)
    assert best
    return best[1]


def _rows(
    lines: Iterable[str], delimiter: str, spaced: bool, table: Table
) -> Iterator[tuple[int, list[str]]]:
    # Not strict, a stray quote would swallow the rows after it without a word.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    start = 1
    try:
        for cells in _long_cells(reader):
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise table.refuse(start, *TOO_LONG) from None
        raise table.refuse(
            start,
            "a cell opens with a double quote that does not close at the cell's end.",
            'Put the whole cell in quotes, and write each quote inside it twice: "say ""hi""".',
        ) from None

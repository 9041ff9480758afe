"""Rows of cells under a header, and the CSV and TSV files that hold them. A cell stays text."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from ftmagic.data.readers.text import bounded_lines, open_text
from ftmagic.data.table import MAX_ROW_CHARACTERS, TOO_LONG, Records, Table, UsedColumns
from ftmagic.messages import counted
from ftmagic.serving.cells import unique_names

HEADER_SEARCH_ROWS = 20
_NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")
_LONGEST_NAME = 2000  # under the wrong delimiter, a whole line is one name

_DELIMITERS = ",;\t|"
# One opens a quotation, and the other ends one or stands for inches.
_STRAY_QUOTES = re.compile(r'[^"]*"\w[^"]*[\w.!?]"[^"]*')


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def find_header(top: Sequence[Sequence[str]], fits: UsedColumns) -> tuple[bool, int]:
    """Whether a row near the top is a header that names a known shape, and that row's index.

    Failing that, the index is of the row that looks most like a header, for the error to list.
    """
    widths = [_width(cells, below) for cells, below in zip(top, [*top[1:], ()], strict=False)]
    usual = max(sorted(set(widths) - {0}, reverse=True), key=widths.count, default=0)
    # A title such as "Text" fits too, but is narrower than the rows below it.
    candidates = [index for index, width in enumerate(widths) if width >= min(usual, 2) and width]
    for index in candidates:
        used = fits([cell.strip()[:_LONGEST_NAME] for cell in top[index]])
        # One cell of the data can equal a column's name by chance, but hardly two of one row.
        if len(used) > 1 or (used and _has_only_titles_above(top, widths, index)):
            return True, index
    return False, next((index for index in candidates if widths[index] >= usual), 0)


def _width(cells: Sequence[str], below: Sequence[str]) -> int:
    """The row's filled cells, and the headings that pandas leaves blank over its index."""
    blank = next((index for index, cell in enumerate(cells) if cell.strip()), 0)
    is_over_an_index = below and (filled(cells) > 1 or _NUMBER.fullmatch(below[0]))
    return filled(cells) + (filled(below[:blank]) if is_over_an_index else 0)


def _has_only_titles_above(top: Sequence[Sequence[str]], widths: list[int], index: int) -> bool:
    """A title is narrower than the header, or set off from the table by an empty line."""
    if not any(widths[:index]):
        return True
    if any(map(_NUMBER.fullmatch, top[index])):
        return False
    is_set_off = not widths[index - 1] and all(widths[index + 1 : index + 2])
    return is_set_off or max(widths[:index]) < widths[index]


def under_header(
    rows: Iterable[tuple[int, Sequence[str]]], header_index: int, table: Table, overflow_fix: str
) -> Records:
    header: list[str] = []
    for index, (number, cells) in enumerate(rows):
        if index < header_index:
            table.skipped["title line" if filled(cells) else "empty row"] += 1
        elif index == header_index:
            header_cells, header = cells, unique_names(cells)
            table.headings = dict(zip(header, map(str, cells), strict=True))
        elif cells == header_cells and len(header) > 1:  # in one column, that may be a row
            table.skipped["repeated header"] += 1
        elif [cell.strip() for cell in cells] == ["```"]:
            table.skipped["code fence"] += 1
        elif filled(cells[len(header) :]):
            cause = (
                f"there are {counted(len(cells), 'cell')}, "
                f"but the header has {counted(len(header), 'column')}."
            )
            raise table.refuse(number, cause, overflow_fix)
        else:
            yield number, dict(zip(header, cells, strict=False))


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
    best = None
    for delimiter in ("\t" if tabs_first else "") + _DELIMITERS:
        rows = _leniently(top, delimiter, skip_spaces=True) or [[]]
        found, index = find_header(rows, table.used_columns)
        rank = (found, filled(rows[index]) > 1, -index, filled(rows[index]))
        if best is None or rank > best[0]:
            as_typed = _leniently(top, delimiter, skip_spaces=False)[index : index + 1]
            spaced = any(cell.startswith(" ") for cells in as_typed for cell in cells[1:])
            best = rank, (delimiter, index, spaced)
    assert best
    return best[1]


def _leniently(lines: list[str], delimiter: str, skip_spaces: bool) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # which `_rows` meets again, and explains
        rows += _long_cells(csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces))
    return rows


def _rows(
    lines: Iterable[str], delimiter: str, spaced: bool, table: Table
) -> Iterator[tuple[int, list[str]]]:
    taken: list[str] = []
    may_stray = delimiter == "\t"  # until the file shows that it quotes its cells

    def noted(line: str) -> str:
        taken.append(line)
        return line

    # Not strict, a stray quote would swallow the rows after it without a word.
    reader = csv.reader(
        map(noted, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    start = 1
    try:
        for cells in _long_cells(reader):
            if may_stray and len(taken) > 1 and (own := _as_rows(taken, len(cells))):
                table.stray_quotes.append(table.place(start))
                yield from enumerate(own, start)
            else:
                yield start, cells
                may_stray = may_stray and len(taken) == 1 and '""' not in taken[0]
            taken.clear()
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise table.refuse(start, *TOO_LONG) from None
        raise table.refuse(
            start,
            "a cell opens with a double quote that does not close at the cell's end.",
            'Put the whole cell in quotes, and write each quote inside it twice: "say ""hi""".',
        ) from None


def _as_rows(lines: list[str], width: int) -> list[list[str]] | None:
    """Most tab-separated files quote nothing, so a quote that joins whole rows is only text."""
    rows = [line.removesuffix("\n").split("\t") for line in lines if line.strip()]
    # An indented line of a quoted cell is no row.
    are_whole = width > 1 and all(len(cells) == width and cells[0].strip() for cells in rows)
    if not are_whole or not _STRAY_QUOTES.fullmatch("".join(lines)):
        return None
    return [line.removesuffix("\n").split("\t") for line in lines]

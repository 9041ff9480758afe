"""Rows of cells under a header, as in a CSV file or a sheet."""

import re
from collections.abc import Iterable, Sequence

from ftmagic.data.table import Records, Table, UsedColumns
from ftmagic.messages import counted
from ftmagic.serving.cells import unique_names

HEADER_SEARCH_ROWS = 20
_NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")
_LONGEST_NAME = 2000  # under the wrong delimiter, a whole line is one name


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
    """Its filled cells, and the headings that pandas leaves blank over its index."""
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

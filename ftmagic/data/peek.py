"""A look at a source's first records, before anyone has said which column plays which role."""

import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from ftmagic.data.files import file_kind, list_files
from ftmagic.data.guessing import RECORDS_SEEN, guesses
from ftmagic.data.layout import find_layout
from ftmagic.data.readers.image_files import list_images
from ftmagic.data.readers.spreadsheet import visible_sheets
from ftmagic.data.sources import Lines
from ftmagic.data.table import Table
from ftmagic.messages import DataError
from ftmagic.methods.rows import Rows
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.recipe.sources import Source
from ftmagic.serving.images import names_an_image


@dataclass(frozen=True)
class Peek:
    names: list[str]
    records: list[dict[str, object]]
    recognised: dict[str, str] | None
    """By role, where the names alone make a shape."""
    guess: dict[str, str]


def peek(source: Source, asked: Mapping[str, str], rows: Rows) -> Peek:
    """`asked` only helps to find the header, under a title or on one of several sheets."""
    limited = source.model_copy(update={"limit": min(source.limit or RECORDS_SEEN, RECORDS_SEEN)})
    with closing(_records(limited, asked, rows)) as all_records:
        records = list(islice(all_records, limited.limit))
    if not records:
        raise DataError(f"{source.label} has no rows.", "Check that it is the right one.")
    names = list(dict.fromkeys(name for record in records for name in record))
    layout, guess = find_layout(list(records[0]), {}, rows), guesses(records, rows)[0]
    guess = {role: name for role, name in guess.items() if name in names}
    return Peek(names, records, dict(layout.columns) if layout else None, guess)


def sheets_of(name: str) -> list[str]:
    """Those of the first workbook that a path or a pattern stands for."""
    if list_images(name)[0]:
        return []
    workbook = next((path for path in list_files(name)[0] if file_kind(path) == "Excel"), None)
    return visible_sheets(workbook) if workbook else []


def _records(
    source: Source, asked: Mapping[str, str], rows: Rows
) -> Generator[dict[str, object], None, None]:
    def used(names: Sequence[str]) -> list[str]:
        layout = find_layout(names, asked, rows)
        return list(layout.columns.values()) if layout else []

    for table, _, cells, is_empty in Lines(source, used, PartialRecipe(), keeps_all=True):
        if not is_empty:
            yield {
                name: _from_anywhere(cell, table) for name, cell in rows.as_record(cells).items()
            }


def _from_anywhere(cell: object, table: Table) -> object:
    """The records are read again apart from their file, where its images' paths start."""
    is_there = names_an_image(cell) and os.path.isfile(path := table.folder / str(cell))  # noqa: PTH113
    return str(path) if is_there else cell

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
from ftmagic.data.sources import open_tables
from ftmagic.data.table import Table
from ftmagic.messages import DataError
from ftmagic.methods.rows import Rows
from ftmagic.recipe.recipe import without_a_model
from ftmagic.recipe.sources import Source
from ftmagic.serving.cells import is_blank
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
    try:
        with closing(_records(limited, asked, rows)) as all_records:
            records = list(islice(all_records, limited.limit))
    except OSError as error:
        cause = f"{source.label} cannot be read: {error.strerror or error}."
        raise DataError(cause, "Check the file and your right to read it.") from None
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

    for table in open_tables(source, used, without_a_model(source)):
        table.keeps_all = True
        with closing(table.records):
            for _, record in table.records:
                if not all(map(is_blank, record.values())):
                    cells = {**table.partition, **rows.as_record(record)}
                    yield {str(name): _from_anywhere(cell, table) for name, cell in cells.items()}


def _from_anywhere(cell: object, table: Table) -> object:
    """The records are read again apart from their file, where its images' paths start."""
    is_there = names_an_image(cell) and os.path.isfile(path := table.folder / str(cell))  # noqa: PTH113
    return str(path) if is_there else cell

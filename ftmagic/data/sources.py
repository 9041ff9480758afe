"""From what a recipe names to the tables that it stands for."""

from collections.abc import Iterator
from pathlib import Path

from ftmagic.data.readers.delimited import read_delimited
from ftmagic.data.readers.json_values import read_json
from ftmagic.data.readers.objects import read_object
from ftmagic.data.table import HeaderTest, Table
from ftmagic.recipe.places import absent_file
from ftmagic.recipe.sources import Source
from ftmagic.records.errors import DataError


def open_tables(source: Source, fits: HeaderTest) -> Iterator[Table]:
    table = Table(source.label)
    if not isinstance(source.source, str):
        table.records = read_object(source.source, table)
    elif absent := absent_file(source.source):
        raise DataError(*absent)
    else:
        path = Path(source.source).expanduser()
        reader = {".csv": read_delimited, ".jsonl": read_json}.get(path.suffix.lower())
        if reader is None:
            raise DataError(f"{table.name} is not a file that ftmagic reads.", "Use CSV or JSONL.")
        table.records = reader(path, source.encoding, fits, table)
    yield table

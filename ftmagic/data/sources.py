"""From what a recipe names to the tables that it stands for."""

from collections.abc import Iterator
from pathlib import Path

from ftmagic.data.files import file_kind, list_files
from ftmagic.data.readers.arrow import read_parquet
from ftmagic.data.readers.delimited import read_delimited
from ftmagic.data.readers.hub import read_hub
from ftmagic.data.readers.json_values import read_json
from ftmagic.data.readers.objects import has_splits, read_object
from ftmagic.data.readers.spark import read_spark, spark_table
from ftmagic.data.readers.spreadsheet import read_spreadsheet
from ftmagic.data.readers.text import read_lines
from ftmagic.data.table import Table, UsedColumns
from ftmagic.recipe.paths import TABLE_PREFIX, source_kind
from ftmagic.recipe.sources import Source
from ftmagic.records.errors import DataError

# For each kind of file: its reader, and the option that it takes.
_FILE_READERS = {
    "CSV": (read_delimited, "encoding"),
    "JSON": (read_json, "encoding"),
    "text": (read_lines, "encoding"),
    "Excel": (read_spreadsheet, "sheet"),
    "Parquet": (read_parquet, ""),
}


def open_tables(source: Source, used: UsedColumns, hub_endpoint: str | None) -> Iterator[Table]:
    name, table = source.source, Table(source.label, source, used)
    if not isinstance(name, str):
        _refuse_other_options(table, "split" if has_splits(name) else "")
        table.records = read_object(name, table)
    elif source_kind(name) == "table":
        _refuse_other_options(table)
        table.records = read_spark(spark_table(name.removeprefix(TABLE_PREFIX).strip()), table)
    elif source_kind(name) == "hub":
        _refuse_other_options(table, "config", "split")
        table.records = read_hub(name, hub_endpoint, table)
    else:
        yield from (_open_file(path, source, used) for path in list_files(name))
        return
    yield table


def _open_file(path: Path, source: Source, used: UsedColumns) -> Table:
    table = Table(
        path.name if path == Path(source.source).expanduser() else str(path), source, used
    )
    kind = file_kind(path)
    assert kind, "only files of a known kind are listed"
    reader, option = _FILE_READERS[kind]
    _refuse_other_options(table, option)
    table.records = reader(path, table)
    return table


def _refuse_other_options(table: Table, *taken: str) -> None:
    """Ignoring `split: test` would train on rows that the user meant to leave out."""
    for option in ("config", "split", "sheet", "encoding"):
        if option not in taken and getattr(table.options, option) is not None:
            raise DataError(f"`{option}` has no meaning for {table.name}.", "Remove it.")

"""From what a recipe names to its tables' records, and how many of those a run takes."""

import random
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ftmagic.data.files import (
    file_kind,
    is_markdown,
    list_files,
    list_images,
    partition_of,
    read_images,
)
from ftmagic.data.readers.arrow import is_delta, read_delta, read_parquet
from ftmagic.data.readers.delimited import read_delimited
from ftmagic.data.readers.hub import read_hub
from ftmagic.data.readers.objects import has_splits, read_object
from ftmagic.data.readers.spreadsheet import read_spreadsheet
from ftmagic.data.readers.text import read_document, read_json, read_lines
from ftmagic.data.table import Records, Table, UsedColumns
from ftmagic.messages import DataError
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.sources import Source, source_kind
from ftmagic.serving.cells import is_blank
from ftmagic.serving.images import ENDINGS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


# For each kind of file: its reader, and the options that it takes.
_FILE_READERS: dict[str, tuple[Callable[[Path, Table], Records], *tuple[str, ...]]] = {
    "CSV": (read_delimited, "encoding"),
    "JSON": (read_json, "encoding"),
    "text": (read_lines, "encoding", "documents"),
    "Excel": (read_spreadsheet, "sheet"),
    "Parquet": (read_parquet,),
}

T = TypeVar("T")


class Line(NamedTuple):
    """One record of a table, with the columns that its file's folders name."""

    table: Table
    number: int
    cells: dict[str, object]
    is_blank: bool


class Lines:
    """The one loop over a source's tables, for training, for predicting and for a first look."""

    def __init__(
        self, source: Source, used: UsedColumns, recipe: Recipe, *, keeps_all: bool
    ) -> None:
        """With `keeps_all`, columns that play no role are read too."""
        self._opened, self._keeps_all = _open_tables(source, used, recipe), keeps_all
        self.tables: list[Table] = []
        """Those that have been begun."""

    def __iter__(self) -> Generator[Line, None, None]:
        for table in self._opened:
            self.tables.append(table)
            table.keeps_all = self._keeps_all
            try:
                with closing(table.records):
                    for number, record in table.records:
                        cells = {**table.partition, **{str(k): v for k, v in record.items()}}
                        yield Line(table, number, cells, all(map(is_blank, record.values())))
            except OSError as error:
                cause = f"{table.name} cannot be read: {error.strerror or error}."
                raise DataError(cause, "Check the file and your right to read it.") from None


def _open_tables(source: Source, used: UsedColumns, recipe: Recipe) -> Iterator[Table]:
    name, table = source.source, Table(source.label, source, used, seed=recipe.seed)
    if not isinstance(name, str) or source_kind(name) == "table":
        _refuse_other_options(table, "split" if has_splits(name) else "")
        table.records = read_object(name, table)
    elif source_kind(name) == "hub":
        _refuse_other_options(table, "config", "split")
        table.records = read_hub(name, recipe.hub_endpoint, table)
    elif is_delta(name):
        _refuse_other_options(table)
        table.records = read_delta(Path(name).expanduser(), table)
    elif (found := list_images(name))[0]:
        _refuse_other_options(table)
        table.records, table.unread_files = read_images(found[0], table), [*map(str, found[1])]
    else:
        files, unread = list_files(name)
        if any("metadata" in path.name for path in files):  # whose rows name the images beside it
            unread = [path for path in unread if path.suffix.lower() not in ENDINGS]
        unread_names, is_folder = list(map(str, unread)), Path(name).expanduser().is_dir()
        for path in files:
            table = _open_file(path, source, used, is_folder)
            table.unread_files = unread_names
            yield table
        return
    yield table


def _open_file(path: Path, source: Source, used: UsedColumns, is_folder: bool) -> Table:
    kind, partition = file_kind(path), partition_of(path, source.source)
    assert kind, "only files of a known kind are listed"

    def own_columns(names: Sequence[str]) -> list[str]:
        added = [name for name in partition if name not in names]
        return [name for name in used([*added, *names]) if name not in added]

    name = path.name if path == Path(source.source).expanduser() else str(path)
    table = Table(name, source, own_columns, partition=partition, folder=path.parent)
    reader, *options = _FILE_READERS[kind]
    _refuse_other_options(table, *options)
    by_default = is_folder or is_markdown(path)
    if kind == "text" and (by_default if source.documents is None else source.documents):
        reader = read_document
    table.records = reader(path, table)
    return table


def _refuse_other_options(table: Table, *taken: str) -> None:
    """Ignoring `split: test` would train on rows that the user meant to leave out."""
    for option in ("config", "split", "sheet", "encoding", "documents"):
        if option not in taken and getattr(table.options, option) is not None:
            raise DataError(f"`{option}` has no meaning for {table.name}.", "Remove it.")


def sampled(items: Iterable[T], count: int, seed: int) -> Iterator[T]:
    """Reservoir sampling, in the items' own order. Only `random()` is the same in every Python."""
    draw = random.Random(seed).random
    kept: list[tuple[int, T]] = []
    for number, item in enumerate(items):
        if number < count:
            kept.append((number, item))
        elif (slot := int(draw() * (number + 1))) < count:
            kept[slot] = number, item
    return (item for _, item in sorted(kept, key=lambda each: each[0]))


def times_in_an_epoch(weights: "NDArray[np.float64]", seed: int) -> "NDArray[np.intp]":
    """Whole numbers for each row. A weight of 1.5 takes every row once, and half of them twice."""
    import numpy as np

    times, rng = weights.astype(np.intp), np.random.RandomState(seed)
    for weight in np.unique(weights[weights != times]):
        rows = rng.permutation(np.flatnonzero(weights == weight))
        times[rows[: max(round(weight % 1 * len(rows)), int(weight < 1))]] += 1
    return times

"""A source's records as rows of the one shape, and the copy of them that a run keeps."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import cast

from ftmagic.data.guessing import RECORDS_SEEN, unclear
from ftmagic.data.shapes import Layout, find_layout
from ftmagic.data.side_columns import GroupFinder, SideColumns, TaughtColumns, named_like_groups
from ftmagic.data.sources import Line, Lines, sampled
from ftmagic.data.table import DOCUMENT, MAX_ROW_CHARACTERS, NAME_THE_ENCODING, TOO_LONG, Table
from ftmagic.messages import DataError, FtmagicError, code, columns_line, occurrences
from ftmagic.methods import DEFAULT_METHOD, method_for
from ftmagic.methods.method import Method
from ftmagic.recipe.derived import eval_sources, method_of, split_columns
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.sources import Source
from ftmagic.records.data import SourceSummary
from ftmagic.records.files import digest_of, write_once
from ftmagic.records.folder import RunFolder
from ftmagic.serving.cells import BadRow, ColumnType, clashing, common_type
from ftmagic.serving.images import RowImage
from ftmagic.serving.prompts import Joining
from ftmagic.serving.turns import Row, Tool, images_in

_LAYOUTS_KEPT = 256
_ASIDE = ("at", "unread_keys")

_PROGRESS_EVERY = 2000
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class SourceRows:
    """Iterate once for `(place, row)`; `summary()` then says what was read."""

    def __init__(
        self, source: Source, recipe: Recipe, beside: Mapping[str, str] | None = None
    ) -> None:
        """`beside` names more columns to read, by their key in a `Row`."""
        self._source, self._recipe = source, recipe
        self._beside, self._groups = SideColumns(beside or {}), GroupFinder()
        self._rows = method_of(recipe).rows
        asked = source.columns or recipe.columns
        self._joining = Joining(asked.by_role() if asked else {})
        self._asked = self._joining.asked
        self._taught = TaughtColumns(asked.by_role() if asked else {}) if recipe.teacher else None
        # The rewards may ask for any column.
        self._lines = Lines(
            source, self._used_columns, recipe, keeps_all=self._rows.kind == "prompts"
        )
        self._tables = self._lines.tables
        self._first: Layout | None = None
        self._columns: dict[str, str] = {}
        self._names: dict[str, None] = {}
        self._types: dict[str, ColumnType | None] = {}
        self._count = self._read = 0
        # The form reads a run's own copy of its rows, where their source is gone.
        path = Path(source.label)
        self._is_snapshot = path.match("data/*.jsonl") and RunFolder(path.parent.parent).exists

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        source = self._source
        rows = islice(self._all_rows(), source.limit)
        for place, row in (
            sampled(rows, source.sample, self._recipe.seed) if source.sample else rows
        ):
            self._count += 1
            if source.weight and source.weight != 1:
                row["weight"] = source.weight
            yield place, row
        if not self._count:
            raise DataError(f"{self._source.label} has no rows.", "Check that it is the right one.")

    def summary(self, held_out: bool = False) -> SourceSummary:
        assert self._first
        names = list(self._names)
        used = [*self._columns.values(), *self._joining.sources(names), *self._beside.among(names)]
        return SourceSummary(
            name=self._source.label,
            held_out=held_out,
            shape=self._first.shape.name,
            rows=self._count,
            part=f"{len(self._tables):,} files" if len(self._tables) > 1 else self._tables[0].part,
            columns=self._columns,
            column_types={name: kind for name, kind in self._types.items() if kind},
            unused_columns=[name for name in self._names if name not in used]
            if self._rows.kind != "prompts"
            else [],
            skipped=sum((table.skipped for table in self._tables), Counter()),
            encodings=sorted({table.encoding for table in self._tables if table.encoding}),
            unread_files=occurrences(list(self._tables[0].unread_files)),
            stray_quotes=occurrences([at for table in self._tables for at in table.stray_quotes]),
            sampled_from=(self._tables[0].sampled_from or self._read)
            if self._source.sample
            else None,
            weight=self._source.weight,
            likely_groups=self._groups.likely(),
        )

    def _used_columns(self, names: Sequence[str]) -> list[str]:
        every = [*names, *(self._taught.absent(names) if self._taught else ())]
        if not (layout := find_layout(self._joining.names(every), self._asked, self._rows)):
            return []
        used = [*layout.columns.values(), *self._joining.sources(names)]
        used += [*self._beside.among(names), *named_like_groups(names)]
        return [name for name in dict.fromkeys(used) if name in names]

    def _all_rows(self) -> Iterator[tuple[str, Row]]:
        for _, lines in groupby(self._lines, lambda line: id(line.table)):
            yield from self._table_rows(lines)

    def _table_rows(self, lines: Iterator[Line]) -> Iterator[tuple[str, Row]]:
        layouts: dict[tuple[str, ...], Layout] = {}
        first: Layout | None = None
        for table, number, cells, is_empty in lines:
            if is_empty:
                table.skipped["empty row"] += 1
                continue
            record = self._rows.as_record(cells)
            if self._taught:
                record = self._taught.completed(record, table, is_first=not first)
            try:
                if self._joining.lists:
                    if not first and (missing := self._joining.missing(list(map(str, record)))):
                        where = f"{table.unit} {number}"
                        raise unclear(table.name, where, [record], missing, self._rows)
                    record = self._joining.record(record)
                if (layout := layouts.get(tuple(record))) is None:
                    layout = self._layout_of(record, first, table, number, lines)
                    first = first or layout
                    if len(layouts) < _LAYOUTS_KEPT:
                        layouts[tuple(record)] = layout
                        self._names |= dict.fromkeys([*record, *table.unread_columns])
                        joined = self._joining.sources(list(record))
                        used = (*layout.columns.values(), *joined)
                        self._types = dict.fromkeys(used) | self._types
                row = layout.convert(record, table.folder)
                if self._taught and self._taught.are_blank(record):
                    row["messages"][-1]["content"] = ""
                self._beside.add_to(row, record, table, is_first=not self._read)
                self._groups.add(record, layout.columns)
                for name, kind in self._types.items():
                    self._types[name] = common_type(kind, record.get(name))
            except BadRow as fault:
                raise table.refuse(number, fault.cause, fault.fix) from None
            if table.unit == DOCUMENT or (self._is_snapshot and record.get("document")):
                row["document"] = True
            if self._is_snapshot and isinstance(weight := record.get("weight"), float):
                row["weight"] = float(weight)
            self._read += 1
            yield table.place(number), row

    def _layout_of(
        self,
        record: Mapping[str, object],
        first: Layout | None,
        table: Table,
        number: int,
        later: Iterator[Line],
    ) -> Layout:
        names = list(record)
        layout = find_layout(names, self._asked, self._rows)
        # Conversations of any spelling may share a file; a row that lost its answer may not.
        if first and (layout is None or ("text" in layout.columns) != ("text" in first.columns)):
            roles = [*first.shape.required, *(each.role for each in first.extras)]
            wanted = [first.columns[role] for role in roles]
            if lacking := [name for name in wanted if name not in names]:
                fix = "Give it the columns of the rows before it, or remove it."
                raise BadRow(f"the row has no {code(lacking)}.", fix)
            return replace(first, columns={r: n for r, n in first.columns.items() if n in names})
        if layout is None:
            seen = [record]
            with suppress(DataError):  # a later row's fault can wait
                for line in islice(later, RECORDS_SEEN - 1):
                    seen.append(self._rows.as_record(line.cells))
            raise unclear(table.name, f"{table.unit} {number}", seen, self._asked, self._rows)
        if twins := clashing(names, layout.columns.values(), self._asked.values()):
            raise DataError(
                f"{table.name} has more than one column named `{twins[0]}`.",
                "Rename all but the one to train on.",
                id="columns",
            )
        self._first = self._first or layout
        self._columns = {**layout.columns, **self._columns}
        return layout


class OfAnotherMethod(DataError):
    """The rows are sound, and the recipe's `method` is at fault."""

    _default_id = "columns"


def write_snapshot(
    recipe: Recipe, folder: RunFolder, progress: Callable[[int], None]
) -> tuple[list[SourceSummary], str]:
    """Copy the rows into the folder.

    Returns each source's summary, and a digest of the rows, which does not depend on where they
    came from.
    """
    summaries, written, digest = [], 0, hashlib.sha256()
    method = method_of(recipe)
    (folder.path / "data").mkdir(parents=True)
    for held_out, sources in ((False, recipe.data), (True, eval_sources(recipe))):
        if not sources:
            continue
        with folder.rows("eval" if held_out else "train").open("xb") as file:
            digest.update(b"\n")
            for source in sources:
                if held_out and source.weight:
                    raise DataError("`weight` has no meaning in `eval_data`.", "Remove it.")
                rows = SourceRows(source, recipe, split_columns(recipe))
                for place, row in rows:
                    if ("chosen" in row) != (method.rows.kind == "pairs"):
                        raise _of_another_method(place, method, rows.summary())
                    _keep_images_of(row, place, method, folder)
                    keys = row.pop("unread_keys", None)
                    aside: Row = {"at": place, "unread_keys": keys} if keys else {"at": place}
                    line = encoded(row | aside, place)
                    file.write(line)
                    digest.update(_without_its_place(line))
                    written += 1
                    if written % _PROGRESS_EVERY == 0:
                        progress(written)
                summaries.append(rows.summary(held_out))
    return summaries, digest.hexdigest()


def rewrite_snapshot(path: Path, rows: Iterable[Row]) -> None:
    """Replace staged rows that were read from `path`. A row's place stays last in its line."""
    with path.open("wb") as file:
        for row in rows:
            own = {key: each for key, each in row.items() if key not in _ASIDE}
            aside = {key: dict(row)[key] for key in _ASIDE if key in row}
            file.write(encoded(cast(Row, own | aside), row["at"]))


def _keep_images_of(row: Row, place: str, method: Method, folder: RunFolder) -> None:
    turns = [*row.get("messages", ()), *row.get("chosen", ()), *row.get("rejected", ())]
    if (images := images_in(turns)) and "image" not in method.rows.roles:
        cause = f"{place} holds an image, and `method: {method.name}` does not take images."
        raise OfAnotherMethod(cause, f"Set `method: {DEFAULT_METHOD.name}`, which does.")
    keep_images(images, folder)


def keep_images(images: Iterable[RowImage], folder: RunFolder) -> None:
    for image in images:
        if not (path := folder.images.parent / image).exists():
            write_once(path, image.content)


def digest_of_rows(folder: RunFolder) -> str:
    """The digest of the stored rows, as `write_snapshot` gave it."""
    digest = hashlib.sha256()
    for path in filter(Path.exists, (folder.rows("train"), folder.rows("eval"))):
        digest.update(b"\n")
        with path.open("rb") as file:
            for line in file:
                digest.update(_without_its_place(line))
    return digest.hexdigest()


def _without_its_place(line: bytes) -> bytes:
    return line.rpartition(b',"at":"')[0]


def read_snapshot(path: Path) -> Iterator[Row]:
    try:
        with path.open("rb") as file:
            for line in file:
                row = json.loads(line)
                for turn in row.get("messages", ()) if b'"images":' in line else ():
                    for index, name in enumerate(turn.get("images", ())):
                        turn["images"][index] = RowImage(name, path.parent / name)
                yield row
    except (FileNotFoundError, ValueError):
        raise _damaged(path) from None


def refuse_missing_rows(folder: RunFolder, sources: list[SourceSummary]) -> None:
    """A copy that ends between two lines would read as fewer rows."""
    for held_out in {source.held_out for source in sources}:
        path, lines = folder.rows("eval" if held_out else "train"), 0
        with suppress(FileNotFoundError), path.open("rb") as file:
            lines = sum(line.endswith(b"\n") for line in file)
        if lines != sum(source.rows for source in sources if source.held_out == held_out):
            raise _damaged(path)


def holds_the_same_rows(kept: Path, fresh: Path) -> bool:
    """Wherever they came from."""
    with suppress(OSError, FtmagicError):
        if digest_of(kept) == digest_of(fresh):
            return True
        nothing: Row = {}
        pairs = zip_longest(read_snapshot(kept), read_snapshot(fresh), fillvalue=nothing)
        aside: Row = {"at": "", "unread_keys": []}
        return all(first | aside == second | aside for first, second in pairs)
    return False


def _damaged(path: Path) -> FtmagicError:
    message = f"The run's copy of its rows, `{path}`, is missing or damaged."
    return FtmagicError(message, "Run its cell again, which restores it.", id="run-unreadable")


def all_rows(folder: RunFolder) -> Iterator[Row]:
    held_out = read_snapshot(folder.rows("eval")) if folder.rows("eval").exists() else ()
    return chain(read_snapshot(folder.rows("train")), (row | {"eval": True} for row in held_out))


def shared_by_all(folder: RunFolder, system: str | None) -> tuple[str | None, list[Tool] | None]:
    """The system prompt and the tools that every training conversation has, if they all agree.

    `system` is the recipe's, which also stands where their system prompts differ.
    """
    systems: set[str | None] = set()
    tools: set[str] = set()
    for row in read_snapshot(folder.rows("train")):
        if turns := row.get("messages"):
            if len(systems) < 2:
                systems.add(turns[0]["content"] if turns[0]["role"] == "system" else system)
            if len(tools) < 2:
                tools.add(json.dumps(row.get("tools")))
    return (
        systems.pop() if len(systems) == 1 else system,
        json.loads(tools.pop()) if len(tools) == 1 else None,
    )


def encoded(row: Row, place: str) -> bytes:
    line = _encode(row)
    if len(line) > MAX_ROW_CHARACTERS:
        raise DataError(f"{place}: {TOO_LONG[0]}", TOO_LONG[1])
    try:
        return line.encode() + b"\n"
    except UnicodeEncodeError as error:
        if "\udc80" <= line[error.start] <= "\udcff":
            cause = f"{place}: a byte here is not in the encoding of the rest."
            raise DataError(cause, NAME_THE_ENCODING) from None
        raise DataError(
            f"{place}: the text holds half of a character, as when an emoji is cut in two.",
            "Remove the lone `\\ud...` escape.",
        ) from None


def _of_another_method(place: str, method: Method, source: SourceSummary) -> DataError:
    if method.rows.kind == "pairs":
        roles = {"prompt": "NAME", "chosen": "NAME", "rejected": "NAME"}
        return OfAnotherMethod(
            f"{place} has no better and worse answer, which `method: {method.name}` learns from.",
            f"Name their columns with `{columns_line(roles)}`, or remove `method`.",
        )
    columns = source.columns
    prompt = columns.get("messages") or columns.get("prompt")
    chosen = columns["chosen"]
    roles = {"prompt": prompt, "completion": chosen} if prompt else {"messages": chosen}
    return OfAnotherMethod(
        f"{source.name} holds preference pairs, and `method: {method.name}` takes one "
        "answer a row.",
        f"Add `method: {method_for('pairs').name}`. Or, to train on the chosen answers, add "
        f"`{columns_line(roles)}`{'' if method.is_supervised else ' and remove `method`'}.",
    )

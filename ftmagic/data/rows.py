"""One source's records as rows of the one shape, with an account of every line."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

from ftmagic.data.guessing import RECORDS_SEEN, unclear
from ftmagic.data.layout import Layout, find_layout
from ftmagic.data.mixing import sampled
from ftmagic.data.sources import Line, Lines
from ftmagic.data.table import DOCUMENT, Table
from ftmagic.messages import DataError, code, occurrences
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.sources import Source
from ftmagic.records.data import SourceSummary
from ftmagic.records.folder import RunFolder
from ftmagic.serving.cells import BadRow, ColumnType, clashing, common_type
from ftmagic.serving.prompts import Joining
from ftmagic.serving.turns import Row

_LAYOUTS_KEPT = 256


class SourceRows:
    """Iterate once for `(place, row)`; `summary()` then says what was read."""

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self._source, self._recipe = source, recipe
        self._rows = method_of(recipe).rows
        asked = source.columns or recipe.columns
        self._joining = Joining(asked.by_role() if asked else {})
        self._asked = self._joining.asked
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
        used = [*self._columns.values(), *self._joining.sources(list(self._names))]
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
        )

    def _used_columns(self, names: Sequence[str]) -> list[str]:
        if not (layout := find_layout(self._joining.names(names), self._asked, self._rows)):
            return []
        used = [*layout.columns.values(), *self._joining.sources(names)]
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

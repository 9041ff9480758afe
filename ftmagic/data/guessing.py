"""A look at a source's first records, and which column seems to play which role."""

import os
import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import dropwhile, islice
from statistics import mean

from ftmagic.data.files import file_kind, list_files, list_images
from ftmagic.data.readers.spreadsheet import visible_sheets
from ftmagic.data.shapes import assign, find_layout
from ftmagic.data.sources import Lines
from ftmagic.data.table import Table
from ftmagic.messages import DataError, code, columns_line, did_you_mean
from ftmagic.methods.method import Rows
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.recipe.sources import Source
from ftmagic.serving.cells import column_named, folded, is_blank, is_bookkeeping
from ftmagic.serving.images import is_an_image, names_an_image
from ftmagic.serving.turns import looks_like_turns

RECORDS_SEEN = 200

_ID = re.compile(r"[a-z]{0,8}[#_-]?\d+(\.0)?|(?=.*\d)[\da-f-]{16,}", re.IGNORECASE)
_DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})([ T][\d:.+Z-]+)?")
_ADDRESS = re.compile(r"[^\s@]+@[^\s@]+|\w+://\S+")
# Chinese, Japanese and Thai have no spaces, so two of their letters count as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\W\d_][^\s\u0e00-\u0e7f\u3040-\u9fff]*")
_OF_LABELS = ("label", "category", "class", "intent", "sentiment", "topic", "target")
_SENTENCE_WORDS, _LONGEST_LOOKED_AT = 4, 400


class UnclearColumns(DataError):
    def __init__(self, message: str, guesses: Sequence[Mapping[str, str]]) -> None:
        lines = " or ".join(f"`{columns_line(guess)}`" for guess in guesses)
        super().__init__(message, f"Add a line to the recipe, such as {lines}.", id="columns")
        self.guess = guesses[0]


@dataclass(frozen=True)
class _Column:
    name: str
    values: list[str]
    """The cells that are not blank."""

    @property
    def is_id(self) -> bool:
        values = self.values
        is_numbered = len(set(values)) == len(values) and all(map(_ID.fullmatch, values))
        return is_numbered or any(all(map(each.fullmatch, values)) for each in (_DATE, _ADDRESS))

    @property
    def repeats(self) -> bool:
        """Whether the column's values repeat, as labels do."""
        return len(set(self.values)) <= 0.7 * len(self.values)

    @property
    def words(self) -> float:
        return mean([len(_WORD.findall(each)) for each in self.values] or [0])


def unclear(
    source: str,
    where: str,
    records: Sequence[Mapping[str, object]],
    asked: Mapping[str, str],
    rows: Rows,
) -> DataError:
    """Why the first record's columns make no shape, with a `columns:` line to paste."""
    names = list(records[0])
    columns = f"{where.capitalize()} has the {'column' if len(names) == 1 else 'columns'} "
    columns += f"{code(names, most=30)}."
    for role, name in asked.items():
        if not column_named(names, name):
            fix = f"{columns} {did_you_mean(name, names)}".rstrip()
            return DataError(f"{source} has no column `{name}` for `{role}`.", fix, id="columns")
    if asked:
        fix = f"Name {', or '.join(map(code, rows.forms.values()))}."
        return DataError(f"{code(asked)} alone cannot make a row of {source}.", fix, id="columns")
    message = f"It is not clear what to learn from {source}. {columns}"
    return UnclearColumns(message, guesses(records, rows))


def guesses(records: Sequence[Mapping[str, object]], rows: Rows) -> list[dict[str, str]]:
    """Where no name tells, a method's extra columns are taken to be the last."""
    names = list(records[0])
    extras = assign(names, {each.role: each.names for each in rows.extras}, {})
    for role in (each.role for each in rows.extras if each.role not in extras):
        free = [name for name in names if name not in extras.values()]
        extras[role] = free[-1] if len(free) > 2 else "NAME"
    others = [name for name in names if name not in extras.values()] or names
    found = _guesses([{name: each.get(name) for name in others} for each in records], rows)
    return [each | extras for each in found if each.keys() <= rows.roles] or [found[0] | extras]


def _guesses(records: Sequence[Mapping[str, object]], rows: Rows) -> list[dict[str, str]]:
    record = records[0]
    columns = [
        _Column(name, [str(r[name])[:_LONGEST_LOOKED_AT] for r in records if not is_blank(r[name])])
        for name in record
    ]
    columns = _without_ids(columns, needed=max(map(len, rows.forms.values())) - len(rows.extras))
    names = [each.name for each in columns]
    if rows.kind == "pairs":
        return [dict(zip(("prompt", "chosen", "rejected"), [*names, "NAME", "NAME"], strict=False))]
    if turns := [name for name, value in record.items() if looks_like_turns(value)]:
        return [{"messages": turns[0]}]
    if (image := next(filter(lambda name: is_an_image(record[name]), names), None)) and names[1:]:
        return [{"image": image, "completion": _answer_among(columns, image)}]
    prompt = (text := column_named(names, "text")) or _prompt_among(columns)
    if rows.kind == "prompts":
        return [{"prompt": prompt}]
    if len(names) == 1:
        return [{"text": names[0]}]
    pair = {"prompt": prompt, "completion": _answer_among(columns, prompt)}
    return [pair, {"text": text}] if text else [pair]


def _prompt_among(columns: list[_Column]) -> str:
    """The first column of sentences that differ, or else the one that comes nearest to that."""

    def rank(column: _Column) -> tuple[bool, float]:
        return not (column.is_id or _is_of_labels(column)), min(column.words, _SENTENCE_WORDS)

    *earlier, _ = columns
    # The last is kept for the answer, as a definition follows its word, unless labels come before.
    has_labels = any(_is_of_labels(each) or not each.words for each in earlier)
    return max(columns if has_labels or not earlier else earlier, key=rank).name


def _answer_among(columns: list[_Column], prompt: str) -> str:
    others = [each for each in columns if each.name != prompt]
    named = (each for each in reversed(others) if folded(each.name) in _OF_LABELS)
    return next(named, others[-1]).name


def _is_of_labels(column: _Column) -> bool:
    return column.repeats or folded(column.name) in _OF_LABELS


def _without_ids(columns: list[_Column], needed: int) -> list[_Column]:
    """Numbers that follow the text may be its answers, so they stay where nothing else is."""
    named = [each for each in columns if not is_bookkeeping(each.name)] or columns
    after = list(dropwhile(lambda each: each.is_id, named)) or named
    # One value cannot tell an id from a label.
    kept = [each for each in after if len(each.values) == 1 or not each.is_id]
    return kept if len(kept) >= needed else after


@dataclass(frozen=True)
class Peek:
    names: list[str]
    records: list[dict[str, object]]
    recognised: dict[str, str] | None
    """The columns by role, where the names alone make a shape."""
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


def dated_columns(seen: Peek) -> list[str]:
    return [name for name in seen.names if _DATE.fullmatch(str(seen.records[0].get(name)))]


def sheets_of(name: str) -> list[str]:
    """The sheets of the first workbook that a path or a pattern stands for."""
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

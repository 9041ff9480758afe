"""Which column plays which role: recognised from the names, or as `columns:` says."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from statistics import mean

from ftmagic.data.cells import is_blank
from ftmagic.data.shapes import (
    IMAGES,
    MESSAGES,
    PAIR,
    PREFERENCE,
    PROMPTS,
    SHAPES,
    TEXT,
    Cells,
    Shape,
    read_extra,
)
from ftmagic.data.turns import looks_like_turns
from ftmagic.methods.rows import ExtraColumn, Rows
from ftmagic.records.errors import DataError
from ftmagic.records.examples import Row
from ftmagic.records.pictures import is_an_image
from ftmagic.records.wording import code, did_you_mean

# Beside any other column, `text` may as well be the prompt of a labelled set.
_BOOKKEEPING = re.compile(
    r"(.*_)?id|idx|index|url|source|meta(data)?|title|date|timestamp|lang(uage)?|unnamed:.*|__.*"
)
_ID = re.compile(r"[a-z]{0,8}[#_-]?\d+(\.0)?|(?=.*\d)[\da-f-]{16,}", re.IGNORECASE)
_DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})([ T][\d:.+Z-]+)?")
_GAPS = re.compile(r"[\s_-]+")
_SHORT_SENTENCE = 20


@dataclass(frozen=True)
class Layout:
    shape: Shape
    columns: Mapping[str, str]
    extras: tuple[ExtraColumn, ...] = ()

    def convert(self, record: Mapping[str, object], folder: Path) -> Row:
        row = self.shape.convert(cells := Cells(record, self.columns, folder))
        if self.extras:
            row["extras"] = {each.role: read_extra(cells, each) for each in self.extras}
        if cells.unread_keys:
            row["unread_keys"] = list(dict.fromkeys(cells.unread_keys))
        return row


class UnclearColumns(DataError):
    def __init__(self, message: str, guesses: Sequence[Mapping[str, str]]) -> None:
        lines = " or ".join(f"`{columns_line(guess)}`" for guess in guesses)
        super().__init__(message, f"Add a line to the recipe, such as {lines}.", id="columns")
        self.guess = guesses[0]


def folded(name: str) -> str:
    return _GAPS.sub("_", name.strip().casefold())


def find_layout(names: Sequence[str], asked: Mapping[str, str], rows: Rows) -> Layout | None:
    names = _of_interest(names, asked, rows)
    spellings = {e.role: (asked[e.role],) if e.role in asked else e.names for e in rows.extras}
    claimed = [column_named(names, name) for role, name in asked.items() if role not in spellings]
    extras = _assign([name for name in names if name not in claimed], spellings, {})
    names = [name for name in names if name not in extras.values()]
    asked = {role: name for role, name in asked.items() if role not in spellings}
    if rows.kind == "prompts":
        layout = _of_prompts(names, asked)
    else:
        layout = _as_asked(names, asked) if asked else _recognised(names)
    if not layout or not spellings or layout.shape is PREFERENCE:  # which is refused by its name
        return layout
    is_whole = extras.keys() == spellings.keys() and layout.shape is not TEXT
    return Layout(layout.shape, {**layout.columns, **extras}, rows.extras) if is_whole else None


def clashing(names: Sequence[str], layout: Layout, asked: Mapping[str, str]) -> list[str]:
    """Columns that could each be the one that a role means."""
    for column in layout.columns.values():
        twins = [name for name in names if folded(name) == folded(column)]
        named_exactly = column in asked.values() and len({t.strip() for t in twins}) == len(twins)
        if len(twins) > 1 and not named_exactly:
            return twins
    return []


def unclear(
    source: str,
    where: str,
    record: Mapping[str, object],
    asked: Mapping[str, str],
    rows: Rows,
) -> DataError:
    """Why these columns make no shape, with a `columns:` line to paste."""
    names = list(record)
    columns = f"{where.capitalize()} has the {'column' if len(names) == 1 else 'columns'} "
    columns += f"{code(names, most=30)}."
    for role, name in asked.items():
        if not column_named(names, name):
            fix = f"{columns} {did_you_mean(name, names)}".rstrip()
            return DataError(f"{source} has no column `{name}` for `{role}`.", fix, id="columns")
    if asked:
        fix = f"Name {', or '.join(map(code, rows.forms.values()))}."
        return DataError(f"{code(asked)} alone cannot make a row of {source}.", fix, id="columns")
    return UnclearColumns(
        f"It is not clear what to learn from {source}. {columns}", guesses([record], rows)
    )


def column_named(names: Sequence[str], wanted: str) -> str | None:
    if wanted in names:
        return wanted
    return next((name for name in names if folded(name) == folded(wanted)), None)


def _of_interest(names: Sequence[str], asked: Mapping[str, str], rows: Rows) -> list[str]:
    """Those that could play a role, and one to stand for the others, which may be thousands."""
    roles = [each for shape in (*SHAPES, *PROMPTS) for each in (shape.required, shape.optional)]
    wanted = {name for each in roles for spellings in each.values() for name in spellings}
    wanted |= {
        folded(name) for name in (*asked.values(), *(n for e in rows.extras for n in e.names))
    }
    others = (n for n in names if folded(n) not in wanted and not _BOOKKEEPING.fullmatch(folded(n)))
    return [name for name in names if folded(name) in wanted] + list(islice(others, 1))


def _assign(
    names: Sequence[str], roles: Mapping[str, tuple[str, ...]], taken: Mapping[str, str]
) -> dict[str, str]:
    columns = dict(taken)
    for role, spellings in roles.items():
        free = [name for name in names if name not in columns.values()]
        found = next(filter(None, (column_named(free, spelling) for spelling in spellings)), None)
        if found and role not in columns:
            columns[role] = found
    return columns


def _recognised(names: Sequence[str]) -> Layout | None:
    for shape in SHAPES:
        columns = _assign(names, shape.required, {})
        if columns.keys() != shape.required.keys():
            continue
        others = (name for name in names if name not in columns.values())
        if shape is not TEXT or all(_BOOKKEEPING.fullmatch(folded(name)) for name in others):
            return Layout(shape, _assign(names, shape.optional, columns))
    return None


def _as_asked(names: Sequence[str], asked: Mapping[str, str]) -> Layout | None:
    columns = {role: found for role, name in asked.items() if (found := column_named(names, name))}
    if len(columns) < len(asked):
        return None
    # A role that is left out may still be played by a column of its own name.
    for completed in (columns, _assign(names, PAIR.required, columns)):
        for shape in (PREFERENCE, MESSAGES, PAIR, TEXT, IMAGES):
            if shape.required.keys() <= completed.keys() <= {*shape.required, *shape.optional}:
                own = {role: (role,) for role in ("system", "tools") if role in shape.optional}
                around = {**own, "images": shape.optional.get("images", ())}
                return Layout(shape, _assign(names, around, completed))
    rest = _recognised([name for name in names if name not in columns.values()])
    if rest and columns.keys() <= {"system", "reasoning", "image"} & rest.shape.optional.keys():
        return Layout(rest.shape, {**rest.columns, **columns})
    completed = _assign(names, IMAGES.required, columns)
    is_of_images = "image" in columns and completed.keys() == IMAGES.required.keys()
    return Layout(IMAGES, completed) if is_of_images else None


def _of_prompts(names: Sequence[str], asked: Mapping[str, str]) -> Layout | None:
    named = {role: found for role, name in asked.items() if (found := column_named(names, name))}
    if len(named) < len(asked):
        return None
    for shape in sorted(PROMPTS, key=lambda shape: named.keys().isdisjoint(shape.required)):
        kept = {r: n for r, n in named.items() if r in {*shape.required, *shape.optional}}
        if (columns := _assign(names, shape.required, kept)).keys() >= shape.required.keys():
            return Layout(shape, _assign(names, shape.optional, columns))
    return None


def guesses(records: Sequence[Mapping[str, object]], rows: Rows) -> list[dict[str, str]]:
    """Where no name tells, a method's extra columns are taken to be the last."""
    names = list(records[0])
    extras = _assign(names, {each.role: each.names for each in rows.extras}, {})
    for role in (each.role for each in rows.extras if each.role not in extras):
        free = [name for name in names if name not in extras.values()]
        extras[role] = free[-1] if len(free) > 2 else "NAME"
    others = [name for name in names if name not in extras.values()] or names
    found = _guesses([{name: each.get(name) for name in others} for each in records], rows)
    return [each | extras for each in found if each.keys() <= rows.roles] or [found[0] | extras]


def _guesses(records: Sequence[Mapping[str, object]], rows: Rows) -> list[dict[str, str]]:
    record = records[0]
    texts = {n: [str(r[n]) for r in records if not is_blank(r.get(n))] for n in record}
    names = _without_ids(texts, needed=max(map(len, rows.forms.values())) - len(rows.extras))
    if rows.kind == "pairs":
        return [dict(zip(("prompt", "chosen", "rejected"), [*names, "NAME", "NAME"], strict=False))]
    if turns := [name for name, value in record.items() if looks_like_turns(value)]:
        return [{"messages": turns[0]}]
    if (image := next(filter(lambda name: is_an_image(record[name]), names), None)) and names[1:]:
        return [{"image": image, "completion": [name for name in names if name != image][-1]}]
    text = column_named(names, "text")
    # The first column that holds sentences, or else the longest. The last is kept for the answer.
    lengths = {name: mean(map(len, texts[name] or [""])) for name in names[:-1] or names}
    prompt = text or max(lengths, key=lambda name: min(lengths[name], _SHORT_SENTENCE))
    if rows.kind == "prompts":
        return [{"prompt": prompt}]
    if len(names) == 1:
        return [{"text": names[0]}]
    pair = {"prompt": prompt, "completion": [name for name in names if name != prompt][-1]}
    return [pair, {"text": text}] if text else [pair]


def _without_ids(texts: Mapping[str, list[str]], needed: int) -> list[str]:
    """Numbers that follow the text may be its answers, so they stay where nothing else is."""

    def is_id(name: str) -> bool:
        values = texts[name]
        is_unique = len(set(values)) == len(values) and all(map(_ID.fullmatch, values))
        return is_unique or all(map(_DATE.fullmatch, values))

    named = [name for name in texts if not _BOOKKEEPING.fullmatch(folded(name))] or list(texts)
    names = list(dropwhile(is_id, named)) or named
    # One value cannot tell an id from a label.
    kept = [name for name in names if len(texts[name]) == 1 or not is_id(name)]
    return kept if len(kept) >= needed else names


def columns_line(columns: Mapping[str, str]) -> str:
    def quoted(name: str) -> str:
        is_plain = re.fullmatch(r"\w[\w .-]*\w|\w", name) and name != "null"
        return name if is_plain else json.dumps(name, ensure_ascii=False)

    return "columns: {" + ", ".join(f"{r}: {quoted(name)}" for r, name in columns.items()) + "}"

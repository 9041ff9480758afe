"""Which column plays which role: recognised from the names, or as `columns:` says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ftmagic.data.shapes import (
    IMAGES,
    MESSAGES,
    PAIR,
    PREFERENCE,
    PROMPTS,
    SHAPES,
    TEXT,
    Shape,
    read_extra,
)
from ftmagic.methods.rows import ExtraColumn, Rows
from ftmagic.serving.cells import column_named, folded, is_bookkeeping
from ftmagic.serving.prompts import Cells
from ftmagic.serving.turns import Row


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


def find_layout(names: Sequence[str], asked: Mapping[str, str], rows: Rows) -> Layout | None:
    names = _of_interest(names, asked, rows)
    spellings = {e.role: (asked[e.role],) if e.role in asked else e.names for e in rows.extras}
    claimed = [column_named(names, name) for role, name in asked.items() if role not in spellings]
    extras = assign([name for name in names if name not in claimed], spellings, {})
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


def _of_interest(names: Sequence[str], asked: Mapping[str, str], rows: Rows) -> list[str]:
    """Those that could play a role, and one to stand for the others, which may be thousands."""
    roles = [each for shape in (*SHAPES, *PROMPTS) for each in (shape.required, shape.optional)]
    wanted = {name for each in roles for spellings in each.values() for name in spellings}
    wanted |= {
        folded(name) for name in (*asked.values(), *(n for e in rows.extras for n in e.names))
    }
    others = (n for n in names if folded(n) not in wanted and not is_bookkeeping(n))
    return [name for name in names if folded(name) in wanted] + list(islice(others, 1))


def assign(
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
        columns = assign(names, shape.required, {})
        if columns.keys() != shape.required.keys():
            continue
        others = (name for name in names if name not in columns.values())
        if shape is not TEXT or all(map(is_bookkeeping, others)):
            return Layout(shape, assign(names, shape.optional, columns))
    return None


def _as_asked(names: Sequence[str], asked: Mapping[str, str]) -> Layout | None:
    columns = {role: found for role, name in asked.items() if (found := column_named(names, name))}
    if len(columns) < len(asked):
        return None
    # A role that is left out may still be played by a column of its own name.
    for completed in (columns, assign(names, PAIR.required, columns)):
        for shape in (PREFERENCE, MESSAGES, PAIR, TEXT, IMAGES):
            if shape.required.keys() <= completed.keys() <= {*shape.required, *shape.optional}:
                own = {role: (role,) for role in ("system", "tools") if role in shape.optional}
                around = {**own, "images": shape.optional.get("images", ())}
                return Layout(shape, assign(names, around, completed))
    rest = _recognised([name for name in names if name not in columns.values()])
    if rest and columns.keys() <= {"system", "reasoning", "image"} & rest.shape.optional.keys():
        return Layout(rest.shape, {**rest.columns, **columns})
    completed = assign(names, IMAGES.required, columns)
    is_of_images = "image" in columns and completed.keys() == IMAGES.required.keys()
    return Layout(IMAGES, completed) if is_of_images else None


def _of_prompts(names: Sequence[str], asked: Mapping[str, str]) -> Layout | None:
    named = {role: found for role, name in asked.items() if (found := column_named(names, name))}
    if len(named) < len(asked):
        return None
    for shape in sorted(PROMPTS, key=lambda shape: named.keys().isdisjoint(shape.required)):
        kept = {r: n for r, n in named.items() if r in {*shape.required, *shape.optional}}
        if (columns := assign(names, shape.required, kept)).keys() >= shape.required.keys():
            return Layout(shape, assign(names, shape.optional, columns))
    return None

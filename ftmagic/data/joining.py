"""Several columns in one role: a prompt's under their names, and an answer's as a JSON object."""

import json
from collections.abc import Mapping, Sequence

from ftmagic.data.cells import Unreadable, as_text, is_blank, plain
from ftmagic.data.layout import column_named
from ftmagic.data.table import BadRow


class Joining:
    """The joined cell stands in a record under its columns' names, joined too."""

    def __init__(self, asked: Mapping[str, str | Sequence[str]]) -> None:
        self.lists = {role: names for role, names in asked.items() if not isinstance(names, str)}
        self.asked = {
            role: " + ".join(self.lists.get(role) or [str(name)]) for role, name in asked.items()
        }

    def missing(self, names: Sequence[str]) -> dict[str, str]:
        """By role, a column that is asked for and is not there."""
        lists = self.lists.items()
        return {
            role: name for role, each in lists for name in each if not column_named(names, name)
        }

    def sources(self, names: Sequence[str]) -> list[str]:
        found = (column_named(names, name) for each in self.lists.values() for name in each)
        return list(filter(None, found))

    def names(self, names: Sequence[str]) -> list[str]:
        added = [] if self.missing(names) else [self.asked[role] for role in self.lists]
        return [*names, *added]

    def record(self, record: Mapping[str, object]) -> Mapping[str, object]:
        """A key that a JSON row leaves out is an empty cell."""
        joined, names = dict(record), list(map(str, record))
        for role, wanted in self.lists.items():
            cells = {name: record.get(column_named(names, name) or name) for name in wanted}
            for name, cell in cells.items():
                if isinstance(cell, Unreadable):
                    raise BadRow(f"`{name}` holds {cell}.", cell.fix)
            joined[self.asked[role]] = _as_prompt(cells) if role == "prompt" else _as_json(cells)
        return joined


def _as_prompt(cells: Mapping[str, object]) -> str:
    filled = ((name, cell) for name, cell in cells.items() if not is_blank(cell))
    return "\n".join(f"{name}: {as_text(_whole(cell), name).strip()}" for name, cell in filled)


def _as_json(cells: Mapping[str, object]) -> str:
    values = {name: None if is_blank(cell) else plain(_whole(cell)) for name, cell in cells.items()}
    return json.dumps(values, ensure_ascii=False)


def _whole(cell: object) -> object:
    """One empty cell makes pandas hold a whole column of integers as floats."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell

"""Which column plays which role, kept for each table, method and shape of row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ftmagic.data.guessing import Peek
from ftmagic.methods import METHODS
from ftmagic.serving.cells import column_named
from ftmagic.serving.images import is_an_image

Shape = tuple[str, ...]
Roles = dict[str, list[str]]
Slot = tuple[str, int]
"""A role, and the place among its columns."""

NO_COLUMN = ""
TAKE_SEVERAL = ("prompt", "completion")

# By a shape's first role, the roles that it may also have.
_OPTIONAL = {
    "prompt": ("system", "input", "history", "tools"),
    "messages": ("system", "tools"),
    "image": ("system", "prompt"),
}
# Where a shape lacks a role, these take over its column.
_HEIRS = {
    "prompt": ("messages", "text"),
    "messages": ("prompt", "text"),
    "text": ("prompt", "messages"),
    "completion": ("chosen",),
    "chosen": ("completion",),
}


@dataclass(frozen=True)
class Setup:
    names: tuple[str, ...]
    method: str
    has_teacher: bool

    @property
    def shapes(self) -> Mapping[str, Shape]:
        return METHODS[self.method].rows.forms

    def shape_of(self, roles: Mapping[str, object]) -> Shape:
        usual, *others = self.shapes.values()
        return next((each for each in reversed(others) if each[0] in roles), usual)


class ColumnChoices:
    """The arrow keys choose each entry that they pass, so no choice may undo another for good."""

    def __init__(self) -> None:
        self._wanted: dict[tuple[Setup, Shape], dict[Slot, str]] = {}
        """The newest choice comes first. Of two that want one column, the older waits."""
        self._shapes: dict[Setup, Shape] = {}
        self._picked: list[tuple[str, str]] = []
        """Each role and column that the user has chosen for any table, the newest first."""

    def has_answer(self, seen: Peek) -> bool:
        return any(role in ("completion", "text") for role, _ in self._picks_in(seen))

    def shape(self, setup: Setup) -> Shape:
        return self._shapes[setup]

    def take(self, setup: Setup, roles: Roles) -> None:
        """Roles that were typed, or came with the recipe."""
        shape = self._shapes[setup] = setup.shape_of(roles)
        self._wanted[setup, shape] = _slots(roles)
        self._picked[:0] = [(role, names[0]) for role, names in roles.items()]

    def enter(self, setup: Setup, seen: Peek, before: Roles, shape: Shape = ()) -> None:
        """Go to a table, a method or a shape. `before` are the roles so far of the same table."""
        usual = {role: [name] for role, name in (seen.recognised or seen.guess).items()}
        if not (shape := shape or self._shapes.get(setup, ())):
            shape = setup.shape_of(before or usual)
            shape = setup.shape_of({}) if setup.has_teacher and shape == ("text",) else shape
        self._shapes[setup] = shape
        if (setup, shape) not in self._wanted:
            picked = {role: [name] for role, name in reversed(self._picks_in(seen))}
            self._wanted[setup, shape] = _first_choice(setup, seen, shape, before or picked, usual)

    def choose(self, setup: Setup, slot: Slot, name: str) -> None:
        key = setup, self._shapes[setup]
        self._wanted[key] = {slot: name} | {k: v for k, v in self._wanted[key].items() if k != slot}
        self._picked[:0] = [(slot[0], name)] if name and not slot[1] else []

    def replace(self, setup: Setup, role: str, names: Sequence[str]) -> None:
        key = setup, self._shapes[setup]
        others = {slot: name for slot, name in self._wanted[key].items() if slot[0] != role}
        self._wanted[key] = _slots({role: list(names)}) | others

    def roles(self, setup: Setup) -> Roles:
        shape, given = self._shapes[setup], dict[Slot, str]()
        wanted = self._wanted[setup, shape]
        for slot, name in wanted.items():
            if name not in given.values() or name == NO_COLUMN:
                given[slot] = name
        free = (name for name in setup.names if name not in given.values())
        for slot in (it for it in wanted if it not in given and it[0] in shape and not it[1]):
            given[slot] = next(free, NO_COLUMN)
        order = dict.fromkeys([*shape, *(role for role, _ in wanted)])
        roles = {it: [given[at] for at in sorted(given) if at[0] == it] for it in order}
        return {role: names for role, names in roles.items() if names and names[0] != NO_COLUMN}

    def _picks_in(self, seen: Peek) -> list[tuple[str, str]]:
        found = ((role, column_named(seen.names, name)) for role, name in self._picked)
        return [(role, name) for role, name in found if name]


def _slots(roles: Roles) -> dict[Slot, str]:
    return {(role, n): name for role, names in roles.items() for n, name in enumerate(names)}


def _first_choice(
    setup: Setup, seen: Peek, shape: Shape, before: Roles, usual: Roles
) -> dict[Slot, str]:
    """Each role keeps its column, or else takes the guess, a like role's column or a free one."""
    allowed, roles = (*shape, *_OPTIONAL.get(shape[0], ())), Roles()
    images = [name for name in seen.names if is_an_image(seen.records[0].get(name))]
    inherited = (
        (heir, names[:1])
        for known in (before, usual)
        for role, names in known.items()
        if role not in allowed
        for heir in _HEIRS.get(role, ())
    )
    offers = [("image", images[:1]), *before.items(), *inherited, *usual.items()]
    needed = [role for role in shape if role != "completion" or not setup.has_teacher]
    for role, names in (*offers, *((role, [name]) for role in needed for name in seen.names)):
        taken = {name for each in roles.values() for name in each}
        if role in allowed and (free := [name for name in names if name not in taken]):
            roles.setdefault(role, free)
    return _slots(roles)

"""How a method says which rows it takes. The readers, the messages and the form follow from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ftmagic.records.data import RowKind
from ftmagic.serving.turns import Row


@dataclass(frozen=True)
class ExtraColumn:
    """A number that a method needs for each row, beside its text."""

    role: str
    title: str
    """What the form calls it."""
    names: tuple[str, ...]
    """The columns that play the role without being named in `columns`, the best first."""
    read: Callable[[str], float | None]
    """From a cell's text. None refuses the row."""
    expects: str


@dataclass(frozen=True)
class Rows:
    kind: RowKind
    forms: Mapping[str, tuple[str, ...]]
    """The sets of roles that make a row, each under the words that describe it."""
    extras: tuple[ExtraColumn, ...] = ()
    train_on: str = "auto"
    """Which tokens carry loss, where the recipe does not say."""
    has_good_answer: Callable[[Row], bool] = lambda row: True
    """Whether the row's answer is one that the model's can be compared with."""

    @property
    def roles(self) -> set[str]:
        return {role for roles in self.forms.values() for role in roles}

    @property
    def own_roles(self) -> set[str]:
        """Those that the other methods refuse."""
        return {each.role for each in self.extras} | (self.roles & {"image"})

    def as_record(self, record: Mapping[str, object]) -> Mapping[str, object]:
        """A stored `Row` may be read again as a source, with its extras as columns once more."""
        stored = record.get("extras")
        if not self.extras or not isinstance(stored, dict):
            return record
        return {**record, **{e.role: stored[e.role] for e in self.extras if e.role in stored}}

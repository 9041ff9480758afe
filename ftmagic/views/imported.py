"""An import: its cell, and what became of each of the source's keys."""

from dataclasses import dataclass
from typing import get_args

from ftmagic.records.imports import Fate, Imported, KeyNote
from ftmagic.records.wording import code
from ftmagic.views.html import render
from ftmagic.views.panel import Verdict
from ftmagic.views.text import printable, verdict_text

_TITLES: dict[Fate, str] = {
    "to fill in": "To fill in",
    "not supported": "Not supported",
    "not a key": "Not a key",
    "carried": "Carried over",
    "translated": "Translated",
    "default": "The source's default",
    "auto": "Left to auto",
    "no effect": "No effect",
}
_TO_READ: tuple[Fate, ...] = ("to fill in", "not supported", "not a key")


@dataclass(frozen=True)
class Group:
    title: str
    notes: list[KeyNote]
    is_to_read: bool


class ImportView:
    def __init__(self, imported: Imported) -> None:
        self._imported = imported

    @property
    def cell(self) -> str:
        return f"%%finetune\n{self._imported.recipe}"

    @property
    def code(self) -> str:
        """The part of a script that the cell needs to have been run."""
        return self._imported.code

    @property
    def verdict(self) -> Verdict:
        origin = f"`{self._imported.file}`, read as {self._imported.tool}'s."
        if open_values := self._keys("to fill in"):
            return Verdict("warning", "Fill in", f"{origin} It needs {open_values} from you.")
        if left_out := self._keys(*_TO_READ):
            return Verdict("warning", "Imported", f"{origin} It goes without {left_out}.")
        return Verdict("ok", "Imported", f"{origin} Every key is accounted for.")

    def as_recipe_file(self) -> str:
        """With the notes as comments."""
        lines = ["", verdict_text(self.verdict)]
        for group in self._groups():
            lines += ["", f"{group.title}:", *(f"  {_one_line(each)}" for each in group.notes)]
        comments = (f"# {printable(' '.join(line.splitlines()))}".rstrip() for line in lines[1:])
        return "\n".join([self._imported.recipe, *comments])

    def _keys(self, *fates: Fate) -> str:
        return code(dict.fromkeys(n.key for n in self._imported.notes if n.fate in fates), most=5)

    def _groups(self) -> list[Group]:
        notes = self._imported.notes
        by_fate = ((fate, [each for each in notes if each.fate == fate]) for fate in get_args(Fate))
        return [
            Group(_TITLES[fate], listed, fate in _TO_READ) for fate, listed in by_fate if listed
        ]

    def __repr__(self) -> str:
        first = [printable(self.code), ""] if self.code else []
        return "\n".join([*first, "%%finetune", self.as_recipe_file()])

    def _repr_html_(self) -> str:
        parts = {"verdict": self.verdict, "groups": self._groups()}
        return render("imported.html", code=self.code, cell=self.cell, **parts)


def _one_line(note: KeyNote) -> str:
    value, place = note.value and f": {note.value}", note.place and f" ({note.place})"
    return f"{note.key}{value}{place} → {note.remark}"

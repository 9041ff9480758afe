"""An import: its cell, and what became of each of the source's keys."""

from dataclasses import dataclass
from typing import get_args

from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.rendering import printable, render, verdict_text
from ftmagic.importers.draft import Fate, Imported, KeyNote
from ftmagic.messages import code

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
class NoteGroup:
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

    def __repr__(self) -> str:
        first = [printable(self.code), ""] if self.code else []
        return "\n".join([*first, "%%finetune", with_its_notes(self._imported)])

    def _repr_html_(self) -> str:
        parts = {"verdict": verdict_of(self._imported), "groups": _groups(self._imported)}
        return render("imported.html", code=self.code, cell=self.cell, **parts)


def verdict_of(imported: Imported) -> Verdict:
    def keys(*fates: Fate) -> str:
        return code(dict.fromkeys(n.key for n in imported.notes if n.fate in fates), most=5)

    origin = f"`{imported.file}`, read as {imported.tool}'s."
    if open_values := keys("to fill in"):
        return Verdict("warning", "Fill in", f"{origin} It needs {open_values} from you.")
    if left_out := keys(*_TO_READ):
        return Verdict("warning", "Imported", f"{origin} It goes without {left_out}.")
    return Verdict("ok", "Imported", f"{origin} Every key is accounted for.")


def with_its_notes(imported: Imported) -> str:
    """The recipe, and below it the notes as comments."""
    lines = [verdict_text(verdict_of(imported))]
    for group in _groups(imported):
        lines += ["", f"{group.title}:", *(f"  {_one_line(each)}" for each in group.notes)]
    comments = (f"# {printable(' '.join(line.splitlines()))}".rstrip() for line in lines)
    return "\n".join([imported.recipe, *comments])


def _groups(imported: Imported) -> list[NoteGroup]:
    by_fate = {fate: [n for n in imported.notes if n.fate == fate] for fate in get_args(Fate)}
    return [NoteGroup(_TITLES[f], notes, f in _TO_READ) for f, notes in by_fate.items() if notes]


def _one_line(note: KeyNote) -> str:
    value, place = note.value and f": {note.value}", note.place and f" ({note.place})"
    return f"{note.key}{value}{place} → {note.remark}"

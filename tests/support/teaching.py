"""Tables without answers, and their rows as a run would get them."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from ftmagic import Recipe
from ftmagic.data.snapshot import read_snapshot, write_snapshot
from ftmagic.labelling.answering import answer_rows
from ftmagic.records.folder import RunFolder
from ftmagic.records.labelling import Correcting, Teaching
from tests.support.encoders import tickets
from tests.support.tiny import COLOURS

LABELS = [*COLOURS.values()]


def colour_of(text):
    return next(colour for thing, colour in COLOURS.items() if thing in text)


def unlabelled(count=40):
    return tickets(count)[["prompt"]].drop_duplicates(ignore_index=True)


@dataclass
class Answered:
    rows: list
    teaching: Teaching | None
    correcting: Correcting | None

    @property
    def answers(self):
        """By prompt, of the rows that are not left out."""
        turns = (row["messages"] for row in self.rows if not row.get("left_out"))
        return {each[-2]["content"]: each[-1]["content"] for each in turns}


def answered(goal="train", **keys):
    """Without a worker."""
    recipe, staged = Recipe(**keys), RunFolder(Path(tempfile.mkdtemp(dir=".")))
    sources, _ = write_snapshot(recipe, staged, lambda _: None)
    facts = answer_rows(recipe, goal, Path("runs").absolute(), staged, sources, lambda *_: None)
    return Answered(
        list(read_snapshot(staged.rows("train"))), facts["teaching"], facts["correcting"]
    )

"""`run.compare()`: did it work?"""

import sys
from statistics import median
from typing import Any

import pandas as pd

from ftmagic.api.asking import as_prompts, questions_for
from ftmagic.api.result import Result
from ftmagic.api.views.front_end import working
from ftmagic.api.views.note import Note
from ftmagic.api.views.panel import Verdict
from ftmagic.api.views.table import Table
from ftmagic.data.questions import Question, questions_of_run
from ftmagic.methods import evaluation_change, method_of_run
from ftmagic.records.errors import FtmagicError
from ftmagic.records.wording import counted

# Longer answers can be right in many wordings.
_SHORT_CHARACTERS = 80
_ROWS_SHOWN = 20


class Comparison(pd.DataFrame):
    """`attrs` has the evaluation losses and the shares of exact matches. A slice is plain."""

    _metadata = ["note", "as_made"]
    note: Note
    as_made: pd.DataFrame

    @property
    def _shown(self) -> Any:
        return self.note if self.equals(self.as_made) else pd.DataFrame(self)

    def __repr__(self) -> str:
        return repr(self._shown)

    def _repr_html_(self) -> Any:
        return self._shown._repr_html_()


def compare(run: Result, data: object, limit: int | None) -> pd.DataFrame:
    if limit is not None and limit < 1:
        raise FtmagicError("`limit` must be 1 or more.", "For every row, give `None`.")
    questions, origin = _questions(run, data, limit or sys.maxsize)
    with working("Comparing", f"Asking both models {counted(len(questions), 'question')}…"):
        tuned = run.predictor()
        if data is None:
            questions = [each for each in questions if tuned.can_answer(each.prompt, each.tools)]
        prompts, tools = [each.prompt for each in questions], [each.tools for each in questions]
        after = tuned.generate(prompts, None, tools)
        with tuned.untuned() as base:
            before = base.generate(prompts, None, tools)
    references = [each.reference for each in questions]
    frame = Comparison(
        {
            "prompt": [q.shown for q in questions],
            "base": before,
            "tuned": after,
            "reference": references,
        }
    )
    known = [each.strip() for each in references if each is not None]
    rows = []
    if losses := evaluation_change(run.tracked.state):
        score, change = (
            method_of_run(run.tracked.state).score,
            f"{losses[0]:.3f} before this run, {losses[1]:.3f} after",
        )
        frame.attrs[f"held_out_{score}"] = {"before": losses[0], "after": losses[1]}
        rows.append((f"Evaluation {score}", change))
    if known and median(map(len, known)) <= _SHORT_CHARACTERS:
        for side in ("base", "tuned"):
            pairs = zip(frame[side], references, strict=True)
            frame[f"{side}_exact"] = [r is not None and a.strip() == r.strip() for a, r in pairs]
        right = {side: int(frame[f"{side}_exact"].sum()) for side in ("base", "tuned")}
        frame.attrs["exact_match"] = {side: count / len(known) for side, count in right.items()}
        shares = f"{right['base']} of {len(known)} before, {right['tuned']} of {len(known)} after"
        rows.append(("Exactly right", shares))
    verdict = Verdict("fixed", "Compared", f"{counted(len(frame), origin[0])}{origin[1]}.")
    frame.as_made = frame.copy()
    frame.note = Note(verdict, rows=rows, tables=[_table(frame, bool(known))])
    return frame


def _questions(run: Result, data: object, limit: int) -> tuple[list[Question], tuple[str, str]]:
    if data is None:
        run.adapter()  # which says why, if nothing was trained
        questions, is_held_out = questions_of_run(run.tracked.watch.folder, run.facts, limit)
        flattering = (
            "training row",
            ", for want of an evaluation set. They flatter the tuned model",
        )
        return questions, ("evaluation row", "") if is_held_out else flattering
    return questions_for(run, data, limit), ("row" if as_prompts(data) is None else "prompt", "")


def _table(frame: pd.DataFrame, has_references: bool) -> Table:
    def cell(row: Any, name: str) -> str:
        is_exact = row.get(f"{name}_exact")
        return ("" if is_exact is None else "✓\u00a0" if is_exact else "✗\u00a0") + (
            row[name] or ""
        )

    names = ["prompt", "base", "tuned", *(["reference"] if has_references else [])]
    shown = frame.head(_ROWS_SHOWN).fillna("").to_dict("records")
    more = len(frame) - len(shown)
    return Table(
        [name.capitalize() for name in names],
        [[cell(row, name) for name in names] for row in shown],
        f"and {counted(more, 'more row')}, in this DataFrame" if more else "",
    )

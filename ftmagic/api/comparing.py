"""`run.compare()`: the tuned model's answers beside the base's."""

import operator
import sys
from statistics import median
from typing import Any

import pandas as pd

from ftmagic.api.asking import as_prompts, examples_for
from ftmagic.api.views.blocks import Table, Verdict
from ftmagic.api.views.front_end import working
from ftmagic.api.views.rendering import Note
from ftmagic.data.examples import examples_of_run
from ftmagic.inference.evaluator import as_scored
from ftmagic.messages import FtmagicError, counted
from ftmagic.methods import evaluation_change, method_of_run
from ftmagic.runs.held_model import held_decoder, refuse_a_classifier
from ftmagic.runs.watch import Watch
from ftmagic.serving.predictor import Example, Predictor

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


def compare(run: Watch, data: object, limit: int | None) -> pd.DataFrame:
    if limit is not None and limit < 1:
        raise FtmagicError("`limit` must be 1 or more.", "For every row, give `None`.")
    refuse_a_classifier(run, "`compare`")
    examples, origin = _examples(run, data, limit or sys.maxsize)
    with working("Comparing", f"Asking both models {counted(len(examples), 'question')}…"):
        task, tuned = run.task, held_decoder(run, "`compare`")
        if data is not None:  # so that a prompt which cannot be asked is refused with its cause
            for number, each in enumerate(examples):
                tuned.encode(each.prompt, each.tools, f"Prompt {number}")
        examples = list(filter(tuned.plain_predictor().accepts, examples))
        with tuned.predictor(task) as predictor:
            after = _answers(predictor, examples)
        with tuned.untuned() as base:
            before = _answers(base.plain_predictor(), examples)
    references = [each.reference for each in examples]
    scored = [as_scored(task, each).reference for each in examples]
    frame = Comparison(
        {
            "prompt": [q.shown for q in examples],
            "base": before[0],
            "tuned": after[0],
            "reference": references,
        }
    )
    known = [each for each in scored if each is not None]
    rows = []
    if losses := evaluation_change(run.latest()):
        score, change = (
            method_of_run(run.latest()).score,
            f"{losses[0]:.3f} before this run, {losses[1]:.3f} after",
        )
        frame.attrs[f"held_out_{score}"] = {"before": losses[0], "after": losses[1]}
        rows.append((f"Evaluation {score}", change))
    if known and median(map(len, known)) <= _SHORT_CHARACTERS:
        for side, (_, answers) in (("base", before), ("tuned", after)):
            frame[f"{side}_exact"] = list(map(operator.eq, answers, scored))
        right = {side: int(frame[f"{side}_exact"].sum()) for side in ("base", "tuned")}
        frame.attrs["exact_match"] = {side: count / len(known) for side, count in right.items()}
        shares = f"{right['base']} of {len(known)} before, {right['tuned']} of {len(known)} after"
        rows.append(("Exactly right", shares))
    verdict = Verdict("fixed", "Compared", f"{counted(len(frame), origin[0])}{origin[1]}.")
    frame.as_made = frame.copy()
    frame.note = Note(verdict, rows=rows, tables=[_table(frame, bool(known))])
    return frame


def _answers(predictor: Predictor, examples: list[Example]) -> tuple[list[str], list[str]]:
    """Each answer in full, and the part of it that is scored."""
    predictions = predictor.predict(examples)
    if predictions and all(each.text is None for each in predictions):
        predictor.refuse(predictions[0])
    texts = [each.text or "" for each in predictions]
    return texts, list(map(predictor.final_answer, texts))


def _examples(run: Watch, data: object, limit: int) -> tuple[list[Example], tuple[str, str]]:
    if data is None:
        run.adapter()  # which says why, if nothing was trained
        examples, is_held_out = examples_of_run(run.folder, run.facts, limit)
        flattering = (
            "training row",
            ", for want of an evaluation set. They flatter the tuned model",
        )
        return examples, ("evaluation row", "") if is_held_out else flattering
    return examples_for(run, data, limit), ("row" if as_prompts(data) is None else "prompt", "")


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

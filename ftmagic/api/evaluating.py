"""`run.evaluate()`: the tuned model's scores, beside the base's and a baseline's."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from ftmagic.api.asking import questions_for
from ftmagic.api.result import Result
from ftmagic.api.views.evaluation import evaluation_note
from ftmagic.api.views.front_end import working
from ftmagic.data.questions import (
    Question,
    as_scored,
    evaluation_questions,
    training_questions,
    without_reasoning,
)
from ftmagic.inference.scoring.kinds import kind_of_answers
from ftmagic.inference.scoring.own_metrics import metrics_named
from ftmagic.inference.scoring.scorecard import Scorecard
from ftmagic.records.errors import FtmagicError
from ftmagic.records.wording import counted

if TYPE_CHECKING:
    from ftmagic.inference.predictor import Predictor


class Evaluation:
    """Scores with their 95% intervals. Displayed, it says whether the tuning helped."""

    def __init__(self, card: Scorecard, remarks: Sequence[tuple[str, str]]) -> None:
        self._card, self._note = card, evaluation_note(card, remarks)

    @property
    def rows(self) -> pd.DataFrame:
        """Each `input` and `reference`, the three answers, and `right`, or for text `score`."""
        card, are_right = self._card, self._card.are_right("tuned")
        return pd.DataFrame(
            {
                "input": [each.shown for each in card.questions],
                "reference": [each.reference for each in card.questions],
                **card.answers,
                **(
                    {"score": card.row_scores("tuned")}
                    if are_right is None
                    else {"right": are_right}
                ),
            }
        )

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each metric. `tuned_low` and `tuned_high` bound `tuned`, and so on."""
        columns = {
            side + ending: {name: score[index] for name, score in scores.items()}
            for index, ending in enumerate(("", "_low", "_high"))
            for side, scores in self._card.scores.items()
        }
        return pd.DataFrame(columns).rename_axis("metric")

    def to_dict(self) -> dict[str, Any]:
        card = self._card
        sides = {
            side: {
                name: {key: None if math.isnan(n) else n for key, n in score._asdict().items()}
                for name, score in card.scores.get(side, {}).items()
            }
            for side in ("tuned", "base", "baseline")
        }
        about = {"answers": card.kind.name, "rows": len(card.questions), "metric": card.main}
        return about | {"summary": self._note.verdict.sentence} | sides

    def __repr__(self) -> str:
        return repr(self._note)

    def _repr_html_(self) -> str:
        return self._note._repr_html_()


def evaluate(run: Result, data: object, metrics: object) -> Evaluation:
    asked = {} if metrics is None else metrics_named(metrics)
    run.adapter()  # which says why, if nothing was trained
    folder = run.tracked.watch.folder
    questions = (
        evaluation_questions(folder, run.facts)
        if data is None
        else list(map(as_scored, questions_for(run, data)))
    )
    if not questions:
        raise FtmagicError(
            "This run has no evaluation set, and training rows would flatter it.",
            'Give rows that it has not seen, as in `evaluate("test.csv")`.',
        )
    training = training_questions(folder, run.facts)
    kind, remarks = kind_of_answers(training), []
    chosen = asked or metrics_named(kind.metrics)
    if any(each.needs_references for each in chosen.values()):
        count, questions = len(questions), [q for q in questions if q.reference is not None]
        if not questions:
            raise FtmagicError(
                "These rows have no answers to hold the model's against.",
                "Give a table with the run's columns, or a function of your own in `metrics`.",
            )
        remarks += _left_out(count - len(questions), "without an answer to compare with")
    with working("Evaluating", f"Asking both models {counted(len(questions), 'question')}…"):
        tuned = run.predictor()
        count, questions = len(questions), [q for q in questions if _can_answer(tuned, q)]
        if not questions:
            message = "All of these rows are too long for the model, or its template refuses them."
            raise FtmagicError(message, "`generate` names the cause for a single one.")
        remarks += _left_out(count - len(questions), "that the model or its template cannot take")
        answers = {"tuned": _answers(tuned, questions)}
        told = [
            q if not _can_answer(tuned, each := kind.for_the_base(q)) else each for q in questions
        ]
        with tuned.untuned() as base:
            answers["base"] = list(map(kind.read_leniently, _answers(base, told)))
        if training:
            answers["baseline"] = kind.baseline(questions)
        seen = {each.key for each in training}
        if repeats := sum(each.key in seen for each in questions):
            flatters = "which flatters the tuned model and the baseline"
            remarks.append(("Seen before", f"training had {repeats:,} of the prompts, {flatters}"))
        return Evaluation(Scorecard(kind, questions, answers, chosen), remarks)


def _can_answer(predictor: "Predictor", question: Question) -> bool:
    return predictor.can_answer(question.prompt, question.tools)


def _answers(predictor: "Predictor", questions: list[Question]) -> list[str]:
    """Without their reasoning."""
    texts = predictor.generate([q.prompt for q in questions], None, [q.tools for q in questions])
    return [without_reasoning(text, predictor.data.template.answer_opening) for text in texts]


def _left_out(count: int, why: str) -> list[tuple[str, str]]:
    return [("Left out", f"{counted(count, 'row')} {why}")] if count else []

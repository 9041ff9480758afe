"""Asking the tuned model and its base the same questions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ftmagic.data.questions import Question, without_reasoning
from ftmagic.inference.scoring.kinds import Text
from ftmagic.inference.scoring.metrics import Metric
from ftmagic.inference.scoring.scorecard import scores_of
from ftmagic.records.errors import FtmagicError
from ftmagic.records.scores import Scores
from ftmagic.records.wording import counted

if TYPE_CHECKING:
    from ftmagic.inference.predictor import Predictor

# Beyond the longest answer that was trained on, for a base that first says something else.
_SPARE_TOKENS = 24


@dataclass(frozen=True)
class Examination:
    kind: Text
    questions: list[Question]
    metrics: Mapping[str, Metric]
    remarks: list[tuple[str, str]]

    @classmethod
    def of(
        cls,
        tuned: "Predictor",
        kind: Text,
        asked: Sequence[Question],
        metrics: Mapping[str, Metric],
    ) -> "Examination":
        """With those of the questions that can be asked and scored."""
        needs_references = any(each.needs_references for each in metrics.values())
        answered = [q for q in asked if q.reference is not None or not needs_references]
        if not answered:
            raise FtmagicError(
                "These rows have no answers to hold the model's against.",
                "Give a table with the run's columns, or a function of your own in `metrics`.",
            )
        if not (questions := [q for q in answered if tuned.can_answer(q.prompt, q.tools)]):
            message = "All of these rows are too long for the model, or its template refuses them."
            raise FtmagicError(message, "`generate` names the cause for a single one.")
        left_out = {
            "without an answer to compare with": len(asked) - len(answered),
            "that the model or its template cannot take": len(answered) - len(questions),
        }
        remarks = [("Left out", f"{counted(n, 'row')} {why}") for why, n in left_out.items() if n]
        return cls(kind, questions, metrics, remarks)

    def main_score(self, tuned: "Predictor") -> float:
        metric = next(iter(self.metrics.values()))
        return metric.score(metric.count(_answers(tuned, self.questions), self.questions).sum(0))

    def scores(self, tuned: "Predictor") -> Scores:
        kind, questions = self.kind, self.questions
        answers, remarks = {"tuned": _answers(tuned, questions)}, list(self.remarks)
        told = [kind.for_the_base(each) for each in questions]
        told = [
            each if tuned.can_answer(each.prompt, each.tools) else plain
            for each, plain in zip(told, questions, strict=True)
        ]
        with tuned.untuned() as base:
            answers["base"] = list(map(kind.read_leniently, _answers(base, told)))
        if kind.instruction():
            remarks.append(("Base", "told the form of the answer, and read leniently"))
        if kind.training:
            answers["baseline"] = kind.baseline(questions)
            rows = counted(len(kind.training), "training row")
            pixels = " and their images' pixels" * any(each.pictures for each in kind.training)
            remarks.append(("Baseline", f"{kind.baseline_title}, from {rows}{pixels}"))
        seen = {each.key for each in kind.training}
        if repeats := sum(each.key in seen for each in questions):
            flatters = "which flatters the tuned model and the baseline"
            remarks.append(("Seen before", f"training had {repeats:,} of the prompts, {flatters}"))
        return scores_of(kind, questions, answers, self.metrics, remarks)


def room_for(predictor: "Predictor") -> int:
    """The most tokens of an answer that is scored."""
    longest = predictor.data.longest_answer
    return longest * 5 // 4 + _SPARE_TOKENS if longest else predictor.usual_new_tokens


def _answers(predictor: "Predictor", questions: list[Question]) -> list[str]:
    """Without their reasoning."""
    data, prompts = predictor.data, [each.prompt for each in questions]
    texts = predictor.generate(prompts, room_for(predictor), [each.tools for each in questions])
    return [without_reasoning(text, data.template.answer_opening) for text in texts]

"""The tuned model's answers, the base's and the baseline's, scored on the same rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from ftmagic.data.questions import Question
from ftmagic.inference.scoring.intervals import Score, difference, score_of
from ftmagic.inference.scoring.kinds import Text
from ftmagic.inference.scoring.metrics import METRICS, Counts, Metric

Outcome = Literal["better", "worse", "alike", "unclear"]

FEWEST_ROWS = 10
# Where the interval of a difference reaches further than this, the rows tell too little.
_WIDEST_GAP = 0.15


@dataclass(frozen=True)
class Scorecard:
    kind: Text
    questions: Sequence[Question]
    answers: Mapping[str, list[str]]
    """Under `tuned`, `base` and, where there are training rows with answers, `baseline`."""
    metrics: Mapping[str, Metric]
    """The first is the main one."""

    @property
    def main(self) -> str:
        return next(iter(self.metrics))

    @cached_property
    def counts(self) -> dict[str, dict[str, Counts]]:
        return {
            side: {name: each.count(answers, self.questions) for name, each in self.metrics.items()}
            for side, answers in self.answers.items()
        }

    @cached_property
    def scores(self) -> dict[str, dict[str, Score]]:
        return {
            side: {name: score_of(self.metrics[name], each) for name, each in counts.items()}
            for side, counts in self.counts.items()
        }

    def against(self, side: str) -> Outcome:
        """How the tuned model stands to it, by the main metric."""
        metric, (ours, theirs) = (
            self.metrics[self.main],
            (self.counts[each][self.main] for each in ("tuned", side)),
        )
        if len(ours) < FEWEST_ROWS:
            return "unclear"
        gap = difference(metric, ours, theirs)
        if gap.low > 0 or gap.high < 0:
            return "better" if gap.low > 0 else "worse"
        scale = 1 if metric.is_share else abs(self.scores[side][self.main].value)
        return "alike" if gap.high <= _WIDEST_GAP * scale else "unclear"

    def against_guessing(self) -> Outcome | None:
        """A model that has learnt only the labels' spelling still beats a base that has not."""
        if (guess := self.kind.blind_guess()) is None or self.are_right("tuned") is None:
            return None
        answers = {"tuned": self.answers["tuned"], "guess": [guess] * len(self.questions)}
        card = replace(self, answers=answers, metrics={"accuracy": METRICS["accuracy"]})
        return card.against("guess")

    def row_scores(self, side: str) -> list[float]:
        """By the main metric, or where that is not one of single rows by the kind's own."""
        metric = self.metrics[self.main]
        if metric is METRICS["macro_f1"]:
            return list(map(float, self.are_right(side) or self._counted("accuracy", side)))
        return [metric.score(row) for row in self.counts[side][self.main]]

    def are_right(self, side: str) -> list[bool] | None:
        has_references = all(each.reference is not None for each in self.questions)
        name = self.kind.judges_rows
        return self._counted(name, side) if name and has_references else None

    def _counted(self, name: str, side: str) -> list[bool]:
        return [bool(row[0]) for row in METRICS[name].count(self.answers[side], self.questions)]

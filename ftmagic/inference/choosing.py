"""Which of several candidates the evidence speaks for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ftmagic.inference.evaluator import Evaluator
from ftmagic.inference.intervals import by_group, difference, outcome_of
from ftmagic.records.ladder import Rung
from ftmagic.serving.predictor import Prediction
from ftmagic.serving.task import Scale
from ftmagic.tasks.metrics import Counts

# Half a point, or a hundredth of an error, is not worth a dearer model.
_POINTS, _SHARE_OF_AN_ERROR = 0.005, 0.01


def margin(scale: Scale, score: float) -> float:
    return _POINTS if scale.is_bounded else _SHARE_OF_AN_ERROR * abs(score)


def takes_the_lead(scale: Scale, new: Rung, leader: Rung | None, tried: Sequence[Rung]) -> bool:
    """A dearer model must beat the leader by the margin. A cheaper one must be within the margin
    of the best of all."""
    if new.score is None or leader is None or leader.score is None:
        return leader is None or new.score is not None
    gain = scale.sign * (new.score - leader.score)
    if new.parameters > leader.parameters:
        return gain > margin(scale, leader.score)
    if new.parameters == leader.parameters:
        return gain >= 0
    best = max(scale.sign * each.score for each in tried if each.score is not None)
    return scale.sign * new.score >= best - margin(scale, best)


@dataclass(frozen=True)
class Validation:
    """Candidates' answers on the same validation rows."""

    evaluator: Evaluator

    def estimate(self, answers: Sequence[Prediction], tried: Sequence[Rung]) -> float:
        """The score of a model that is too dear to cross-validate, on the scale of those that were.

        A few rows tell a difference far better than a level. So it is the score of the
        cross-validated candidate that errs most alike, plus the gain over that one on these rows.
        The gain counts less half its standard error, so that few rows move the score little.
        """
        metric, ours = self.evaluator.main, self._counts(answers)
        gains = [
            (each.score, difference(metric, ours, self._counts(_answers_of(each))))
            for each in tried
            if each.is_cross_validated and each.answers and each.score is not None
        ]
        known = [(score, gain) for score, gain in gains if math.isfinite(gain.high - gain.low)]
        if not known:
            return metric.of(ours)
        score, gain = min(known, key=lambda each: each[1].high - each[1].low)
        # A tenth always counts, so that of two like models the one that did better leads.
        counted = max(abs(gain.value) - (gain.high - gain.low) / 8, abs(gain.value) / 10)
        estimate = score + math.copysign(counted, gain.value)
        return min(estimate, 1) if metric.scale.is_bounded else estimate

    def is_flawless(self, rung: Rung) -> bool:
        """Whether the candidate has the best possible score on the validation rows."""
        metric = self.evaluator.main
        if not (metric.scale.is_bounded and rung.answers):
            return False
        return metric.of(self._counts(_answers_of(rung))) >= 1

    def is_clearly_behind(self, answers: Sequence[Prediction], leader: Rung) -> bool:
        ours, theirs = self._counts(answers), self._counts(_answers_of(leader))
        return outcome_of(self.evaluator.main, ours, theirs) == "worse"

    def _counts(self, answers: Sequence[Prediction]) -> Counts:
        evaluator = self.evaluator
        counts = evaluator.main.count(evaluator.task, answers, evaluator.examples)
        return by_group(counts, [each.group for each in evaluator.examples])


def _answers_of(rung: Rung) -> list[Prediction]:
    return [Prediction(*each) for each in rung.answers]

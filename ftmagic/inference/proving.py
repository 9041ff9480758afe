"""From a model's answers on labelled rows to the threshold that keeps a promise."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ftmagic.data.examples import some_of
from ftmagic.inference.bounds import Trials, lower_bound
from ftmagic.inference.calibrating import labels_given
from ftmagic.records.thresholds import CurvePoint, Promised, Proof
from ftmagic.serving.gate import UNFAMILIAR, Gate
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.task import Task
from ftmagic.tasks.metrics import is_same_answer
from ftmagic.tasks.parts import parts_of

_CURVE_POINTS = 100


@dataclass(frozen=True)
class Evidence:
    """Each metric is taken over the rows that are answered."""

    task: Task
    metric: Promised
    examples: Sequence[Example]
    predictions: Sequence[Prediction]
    """As the model gave them."""
    gate: Gate
    """With the run's calibration and familiarity, and no threshold yet."""

    def gate_at(self, threshold: float) -> Gate:
        """Precision is never hurt by the other label, nor recall by the positive one."""
        other = next((each for each in self.task.label_counts if each != self.task.positive), None)
        sure = {"accuracy": None, "precision": other, "recall": self.task.positive}[self.metric]
        return self.gate.model_copy(update={"least_confidence": threshold, "sure_label": sure})

    @cached_property
    def trials(self) -> Trials:
        counted = [pair for pair in self._answerable if self._counts(*pair)]
        are_right = [is_same_answer(self.task, it.text or "", row) for it, row in counted]
        return Trials.of(self._sureness(counted), are_right)

    def proof(self, target: float, **about: Any) -> Proof:
        """With no row answered, where the target cannot be proven."""
        trials, task = self.trials, self.task
        counted = trials.most_proven(target)
        gate = self.gate_at(trials.threshold_for(counted) if counted else np.inf)
        answers = gate.applied(self.examples, self.predictions)
        rows, answered = Counter[str](), Counter[str]()
        for answer, example in zip(answers, self.examples, strict=True):
            parts = list(parts_of(example.reference or "", task.kind, task.tag_style.separator))
            rows.update(parts)
            answered.update(() if answer.text is None else parts)
        return Proof(
            **about,
            metric=self.metric,
            target=target,
            positive=task.positive,
            gate=gate,
            rows=len(answers),
            answered=sum(each.text is not None for each in answers) if counted else 0,
            unfamiliar=sum(each.reason == UNFAMILIAR for each in answers),
            counted=counted,
            right=counted and counted - int(trials.wrong_among(counted)),
            model_labelled=sum(each.is_model_labelled for each in self.examples),
            label_counts=labels_given(task, (each.text for each in answers)),
            answered_by_part={part: (answered[part], count) for part, count in rows.items()},
            curve=self._curve(counted),
        )

    def _curve(self, chosen: int) -> list[CurvePoint]:
        trials, sureness = self.trials, np.array(self._sureness(self._answerable))
        cuts = {*some_of(trials.cuts[::-1].tolist(), _CURVE_POINTS), chosen} - {0}
        return [
            CurvePoint(
                threshold=(threshold := trials.threshold_for(count)),
                coverage=(sureness >= threshold).sum() / len(self.examples),
                score=1 - (wrong := trials.wrong_among(count)) / count,
                low=lower_bound(wrong, count),
            )
            for count in sorted(cuts)
        ]

    @cached_property
    def _answerable(self) -> list[tuple[Prediction, Example]]:
        pairs = zip(
            self.gate_at(0).applied(self.examples, self.predictions), self.examples, strict=True
        )
        return [pair for pair in pairs if pair[0].text is not None]

    def _sureness(self, pairs: list[tuple[Prediction, Example]]) -> list[float]:
        return list(map(self.gate_at(0).sureness, (each for each, _ in pairs)))

    def _counts(self, prediction: Prediction, example: Example) -> bool:
        texts = {"precision": prediction.text, "recall": example.reference}
        return self.metric == "accuracy" or texts[self.metric] == self.task.positive

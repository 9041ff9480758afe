"""The one evaluator: a task, a predictor and examples give scores with their 95% intervals.

It serves training, the closing score, `evaluate`, `compare` and the trial of an export.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import binomtest

from ftmagic.messages import FtmagicError, counted
from ftmagic.records.scores import FEWEST_ROWS, Outcome, Score, ScoredRow, Scores, Summary
from ftmagic.serving.predictor import Example, Prediction, Predictor, without_reasoning
from ftmagic.serving.task import Task
from ftmagic.tasks.baselines import BASELINES
from ftmagic.tasks.kinds import KINDS
from ftmagic.tasks.metrics import METRICS, Counts, Metric, right_fields

_RESAMPLES, _Z = 1000, 1.959964

# Where the interval of a difference reaches further than this, the rows tell too little.
_WIDEST_GAP = 0.15

Remarks = list[tuple[str, str]]


def _score(value: float, low: float, high: float) -> Score:
    return Score(value=value, low=low, high=high)


def score_of(metric: Metric, counts: Counts) -> Score:
    value = metric.score(counts.sum(0))
    if _is_right_or_wrong(metric, counts) or (metric.scale.is_share and value in (0, 1)):
        return _score(value, *_wilson(value, len(counts)))
    return _score(value, *_middle(_resampled(metric, counts), value))


def difference(metric: Metric, first: Counts, second: Counts) -> Score:
    """The gap between two scores.

    Both are resampled alike, so what makes a row hard for both does not count as noise.
    """
    value = metric.score(first.sum(0)) - metric.score(second.sum(0))
    if _is_right_or_wrong(metric, first):
        return _score(value, *_adjusted_wald(first[:, 0] - second[:, 0]))
    return _score(value, *_middle(_resampled(metric, first) - _resampled(metric, second), value))


def _is_right_or_wrong(metric: Metric, counts: Counts) -> bool:
    """Resampling would call ten right out of ten a certainty."""
    return metric.scale.is_share and counts.shape[1] == 2 and bool((counts[:, 1] == 1).all())


def _wilson(share: float, rows: int) -> tuple[float, float]:
    interval = binomtest(round(share * rows), rows).proportion_ci(method="wilson")
    return min(float(interval.low), share), max(float(interval.high), share)


def _adjusted_wald(gains: Counts) -> tuple[float, float]:
    """Bonett and Price's interval for paired shares, which adds one row won and one row lost."""
    rows = len(gains) + 2
    won, lost = (float((gains * side > 0).sum() + 1) / rows for side in (1, -1))
    spread = _Z * math.sqrt((won + lost - (won - lost) ** 2) / rows)
    return max(won - lost - spread, -1), min(won - lost + spread, 1)


def _resampled(metric: Metric, counts: Counts) -> Counts:
    draw, rows = np.random.RandomState(0), len(counts)
    weights = (
        np.bincount(draw.randint(rows, size=rows), minlength=rows) for _ in range(_RESAMPLES)
    )
    return np.array([metric.score(each @ counts) for each in weights])


def _middle(scores: Counts, value: float) -> tuple[float, float]:
    if not len(known := scores[~np.isnan(scores)]):
        return value, value
    low, high = np.quantile(known, [0.025, 0.975])
    return min(float(low), value), max(float(high), value)


@dataclass(frozen=True)
class Evaluator:
    task: Task
    examples: list[Example]
    metrics: Mapping[str, Metric]
    """The first is the main one."""
    remarks: Remarks

    @classmethod
    def of(
        cls,
        task: Task,
        examples: Sequence[Example],
        predictor: Predictor,
        metrics: Mapping[str, Metric] | None = None,
    ) -> "Evaluator":
        """An evaluator with the examples that have an answer to compare with, and that `predictor`
        accepts."""
        metrics = metrics or {name: METRICS[name] for name in task.metrics}
        needs_references = any(each.needs_references for each in metrics.values())
        given = [as_scored(task, each) for each in examples]
        answered = [each for each in given if each.reference is not None or not needs_references]
        if not answered:
            raise FtmagicError(
                "These rows have no answers to hold the model's against.",
                "Give a table with the run's columns, or a function of your own in `metrics`.",
            )
        if not (taken := list(filter(predictor.accepts, answered))):
            message = "All of these rows are too long for the model, or its template refuses them."
            raise FtmagicError(message, "`generate` names the cause for a single one.")
        left_out = {
            "without an answer to compare with": len(given) - len(answered),
            "that the model or its template cannot take": len(answered) - len(taken),
        }
        remarks = [("Left out", f"{counted(n, 'row')} {why}") for why, n in left_out.items() if n]
        return cls(task, taken, metrics, remarks)

    def main_score(self, predictor: Predictor) -> float:
        metric, answers = next(iter(self.metrics.values())), answers_of(predictor, self.examples)[1]
        return metric.score(metric.count(answers, self.examples).sum(0))

    def scores(
        self,
        tuned: AbstractContextManager[Predictor],
        base: AbstractContextManager[Predictor],
        training: Sequence[Example],
    ) -> Scores:
        """The models are opened in turn, since two may not fit. `training` fits the baseline."""
        task, kind, remarks = self.task, KINDS[self.task.kind], list(self.remarks)
        with tuned as predictor:
            predictions, own = answers_of(predictor, self.examples)
        answers = {"tuned": own}
        if failed := [each.reason for each in predictions if each.text is None]:
            remarks.append(("Unanswered", f"{counted(len(failed), 'row')}, as wrong. {failed[0]}"))
        with base as predictor:
            told = ((kind.for_the_base(task, each), each) for each in self.examples)
            asked = [each if predictor.accepts(each) else plain for each, plain in told]
            answers["base"] = answers_of(predictor, asked)[1]
        if kind.instruction(task):
            held = ", and held to it as the tuned model is" if task.is_constrained else ""
            remarks.append(("Base", f"told the form of the answer{held}"))
        baseline = BASELINES[task.baseline](training)
        if training:
            answers["baseline"] = answers_of(baseline, self.examples)[1]
            remarks.append(("Baseline", baseline.description))
        seen = {each.key for each in training}
        if repeats := sum(each.key in seen for each in self.examples):
            flatters = "which flatters the tuned model and the baseline"
            remarks.append(("Seen before", f"training had {repeats:,} of the prompts, {flatters}"))
        scores = self.scores_of(answers, [each.confidence for each in predictions])
        summary = scores.summary.model_copy(update={"remarks": remarks})
        return scores.model_copy(update={"summary": summary})

    def scores_of(
        self, answers: Mapping[str, list[str]], confidences: Sequence[float | None] = ()
    ) -> Scores:
        """`answers` are under `tuned`, and perhaps `base` and `baseline`."""
        kind, examples, metrics = KINDS[self.task.kind], self.examples, self.metrics
        counts = {
            side: {name: each.count(given, examples) for name, each in metrics.items()}
            for side, given in answers.items()
        }
        summary, tuned = summary_of(kind.name, metrics, counts), answers["tuned"]
        main, outcomes, guess = metrics[summary.metric], summary.outcomes, ""
        by_row = [main.score(row) for row in counts["tuned"][summary.metric]]
        are_right: Sequence[bool | None] = [None] * len(examples)
        if kind.judges_rows and all(each.reference is not None for each in examples):
            judge = METRICS[kind.judges_rows]
            ours = judge.count(tuned, examples)
            are_right = [bool(row[0]) for row in ours]
            by_row = list(ours[:, 0]) if main is METRICS["macro_f1"] else by_row
            # A model that has learnt only which label is commonest can still beat its base.
            if main.needs_references and (guess := kind.blind_guess(self.task)):
                blind = judge.count([guess] * len(tuned), examples)
                outcomes = outcomes | {"guess": _outcome(judge, ours, blind)}
        rows = [
            ScoredRow(
                id=example.id,
                input=example.shown,
                reference=example.reference,
                answers={side: given[index] for side, given in answers.items()},
                score=by_row[index],
                right=are_right[index],
                confidence=confidences[index] if confidences else None,
            )
            for index, example in enumerate(examples)
        ]
        about = {"outcomes": outcomes, "guess": guess}
        return Scores(
            summary=summary.model_copy(
                update=about | {"baseline": BASELINES[self.task.baseline].title}
            ),
            rows=rows,
            fields=_by_field(examples, answers) if self.task.schema is not None else {},
        )


def answers_of(
    predictor: Predictor, examples: Sequence[Example]
) -> tuple[list[Prediction], list[str]]:
    """The predictions, and the text by which each is scored."""
    predictions = predictor.predict(examples)
    if predictions and all(each.text is None for each in predictions):
        predictor.refuse(predictions[0])
    return predictions, [predictor.final_answer(each.text or "") for each in predictions]


def as_scored(task: Task, example: Example) -> Example:
    """The example with its reference as the model would write it, and without any reasoning."""
    reference = example.reference and without_reasoning(example.reference)
    return replace(example, reference=task.as_trained(reference))


def summary_of(
    kind: str, metrics: Mapping[str, Metric], counts: Mapping[str, Mapping[str, Counts]]
) -> Summary:
    """`counts` are by side and then by metric, of which the first is the main one."""
    main, ours = next(iter(counts["tuned"].items()))
    return Summary(
        answers=kind,
        rows=len(ours),
        scores={
            side: {name: score_of(metrics[name], each) for name, each in own.items()}
            for side, own in counts.items()
        },
        shares=[name for name, each in metrics.items() if each.scale.is_share],
        outcomes={
            side: _outcome(metrics[main], ours, own[main])
            for side, own in counts.items()
            if side != "tuned"
        },
    )


def _outcome(metric: Metric, ours: Counts, theirs: Counts) -> Outcome:
    if len(ours) < FEWEST_ROWS:
        return "unclear"
    higher, lower = (ours, theirs) if metric.scale.higher_is_better else (theirs, ours)
    gain = difference(metric, higher, lower)
    if gain.low > 0 or gain.high < 0:
        return "better" if gain.low > 0 else "worse"
    unit = 1 if metric.scale.is_share else abs(metric.score(theirs.sum(0)))
    return "alike" if gain.high <= _WIDEST_GAP * unit else "unclear"


def _by_field(
    examples: Sequence[Example], answers: Mapping[str, list[str]]
) -> dict[str, list[float]]:
    right: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for side, given in answers.items():
        for row in map(right_fields, given, examples):
            for path, is_right in row.items():
                right[".".join(path)][side].append(is_right)
    return {path: [sum(it) / len(it) for it in sides.values()] for path, sides in right.items()}

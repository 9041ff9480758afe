"""The tuned model's answers, the base's and the baseline's, scored on the same rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ftmagic.data.questions import Question
from ftmagic.inference.scoring.intervals import difference, score_of
from ftmagic.inference.scoring.kinds import Json, Text
from ftmagic.inference.scoring.metrics import METRICS, Counts, Metric, right_fields
from ftmagic.records.scores import FEWEST_ROWS, Outcome, ScoredRow, Scores, Summary

# Where the interval of a difference reaches further than this, the rows tell too little.
_WIDEST_GAP = 0.15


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
        shares=[name for name, each in metrics.items() if each.is_share],
        outcomes={
            side: _outcome(metrics[main], ours, own[main])
            for side, own in counts.items()
            if side != "tuned"
        },
    )


def scores_of(
    kind: Text,
    questions: Sequence[Question],
    answers: Mapping[str, list[str]],
    metrics: Mapping[str, Metric],
    remarks: Sequence[tuple[str, str]] = (),
) -> Scores:
    """`answers` are under `tuned`, `base` and perhaps `baseline`."""
    counts = {
        side: {name: each.count(given, questions) for name, each in metrics.items()}
        for side, given in answers.items()
    }
    summary, tuned = summary_of(kind.name, metrics, counts), answers["tuned"]
    main, outcomes, guess = metrics[summary.metric], summary.outcomes, ""
    by_row = [main.score(row) for row in counts["tuned"][summary.metric]]
    are_right: Sequence[bool | None] = [None] * len(questions)
    if kind.judges_rows and all(each.reference is not None for each in questions):
        judge = METRICS[kind.judges_rows]
        ours = judge.count(tuned, questions)
        are_right = [bool(row[0]) for row in ours]
        by_row = list(ours[:, 0]) if main is METRICS["macro_f1"] else by_row
        # A model that has learnt only the labels' spelling still beats a base that has not.
        if main.needs_references and (guess := kind.blind_guess()):
            blind = judge.count([guess] * len(tuned), questions)
            outcomes = outcomes | {"guess": _outcome(judge, ours, blind)}
    about = {"outcomes": outcomes, "guess": guess, "baseline": kind.baseline_title}
    return Scores(
        summary=summary.model_copy(update=about | {"remarks": list(remarks)}),
        rows=[
            ScoredRow(
                input=question.shown,
                reference=question.reference,
                answers={side: given[index] for side, given in answers.items()},
                score=by_row[index],
                right=are_right[index],
            )
            for index, question in enumerate(questions)
        ],
        fields=_by_field(questions, answers) if isinstance(kind, Json) else {},
    )


def _outcome(metric: Metric, ours: Counts, theirs: Counts) -> Outcome:
    if len(ours) < FEWEST_ROWS:
        return "unclear"
    gap = difference(metric, ours, theirs)
    if gap.low > 0 or gap.high < 0:
        return "better" if gap.low > 0 else "worse"
    scale = 1 if metric.is_share else abs(metric.score(theirs.sum(0)))
    return "alike" if gap.high <= _WIDEST_GAP * scale else "unclear"


def _by_field(
    questions: Sequence[Question], answers: Mapping[str, list[str]]
) -> dict[str, list[float]]:
    right: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for side, given in answers.items():
        for row in map(right_fields, given, questions):
            for path, is_right in row.items():
                right[".".join(path)][side].append(is_right)
    return {path: [sum(it) / len(it) for it in sides.values()] for path, sides in right.items()}

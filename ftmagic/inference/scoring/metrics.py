"""Each metric as counts for every row and a score from their sums, so rows can be resampled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics.chrf import CHRF

from ftmagic.data.questions import Question
from ftmagic.host import internals
from ftmagic.inference.scoring.structure import fields_of, has_arguments, parsed, tools_named

Counts = NDArray[np.float64]
Answers = Sequence[str]


@dataclass(frozen=True)
class Metric:
    count: Callable[[Answers, Sequence[Question]], Counts]
    """A row of counts for each answer."""
    score: Callable[[Counts], float] = lambda sums: float(sums[0] / sums[1]) if sums[1] else np.nan
    is_share: bool = True
    """Whether it lies between 0 and 1, and reads as a percentage."""
    needs_references: bool = True


def by_row(is_right: Callable[[str, Question], bool]) -> Metric:
    def count(answers: Answers, questions: Sequence[Question]) -> Counts:
        return np.array(
            [(is_right(*pair), 1) for pair in zip(answers, questions, strict=True)], float
        )

    return Metric(count)


def _is_equal(answer: str, question: Question) -> bool:
    return answer == question.reference


def _is_same_record(answer: str, question: Question) -> bool:
    ours, theirs = parsed(answer), parsed(question.reference or "")
    if ours is None or theirs is None:
        return _is_equal(answer, question)
    return fields_of(ours) == fields_of(theirs)


def _calls_the_tool(answer: str, question: Question) -> bool:
    """Where no call is due, that is calling none."""
    due = {call["name"] for call in question.calls}
    offered = [str(tool["function"]["name"]) for tool in question.tools or ()]
    return tools_named(answer, [*due, *offered]) == due


def _passes_the_arguments(answer: str, question: Question) -> bool:
    has_all = all(has_arguments(answer, call) for call in question.calls)
    return has_all and _calls_the_tool(answer, question)


def right_fields(answer: str, question: Question) -> dict[tuple[str, ...], bool]:
    """For each field of the reference."""
    ours, theirs = parsed(answer), parsed(question.reference or "")
    found = {} if ours is None else fields_of(ours)
    return {} if theirs is None else {k: found.get(k) == v for k, v in fields_of(theirs).items()}


def _count_fields(answers: Answers, questions: Sequence[Question]) -> Counts:
    rows = map(right_fields, answers, questions)
    return np.array([(sum(each.values()), len(each)) for each in rows], float)


def _count_by_label(answers: Answers, questions: Sequence[Question]) -> Counts:
    """For each label of the references: twice its hits, and how often either side has it."""
    labels = {label: n for n, label in enumerate(dict.fromkeys(q.reference for q in questions))}
    counts = np.zeros((len(answers), 2, len(labels)))
    for row, answer, question in zip(counts, answers, questions, strict=True):
        row[:, labels[question.reference]] = 2 * (answer == question.reference), 1
        if answer in labels:
            row[1, labels[answer]] += 1
    return counts.reshape(len(answers), -1)


def _macro_f1(sums: Counts) -> float:
    hits, mentions = sums.reshape(2, -1)
    return float(np.mean(hits[mentions > 0] / mentions[mentions > 0]))


def _count_character_grams(answers: Answers, questions: Sequence[Question]) -> Counts:
    references = [each.reference or "" for each in questions]
    return np.array(internals.chrf_counts(CHRF(), list(answers), references), float)


METRICS = {
    "accuracy": by_row(_is_equal),
    "macro_f1": Metric(_count_by_label, _macro_f1),
    "json_valid": by_row(lambda answer, _: parsed(answer) is not None),
    "field_accuracy": Metric(_count_fields),
    "exact_match": by_row(_is_same_record),
    "chrf": Metric(
        _count_character_grams,
        lambda sums: internals.chrf_of(CHRF(), sums.tolist()),
        is_share=False,
    ),
    "right_tool": by_row(_calls_the_tool),
    "right_arguments": by_row(_passes_the_arguments),
}

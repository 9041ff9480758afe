"""Each metric as counts for every row and a score from their sums, so rows can be resampled."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics.chrf import CHRF
from scipy.sparse import csr_array

from ftmagic.host import internals
from ftmagic.host.scratch import awaited, code_failure
from ftmagic.messages import FtmagicError, code, counted, did_you_mean, numbered
from ftmagic.records.scores import METRIC_SCALES
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.schemas import parsed
from ftmagic.serving.task import Scale, Task, number_in, tags_in
from ftmagic.serving.turns import Function
from ftmagic.tasks.parts import fields_of, parts_of
from ftmagic.tasks.tool_calls import are_the_same, calls_in

Counts = Any
"""A row of numbers for each answer: an array, or a sparse one where it has a column a label."""
Sums = NDArray[np.float64]
Count = Callable[[Task, Sequence[Prediction], Sequence[Example]], Counts]

_ARGUMENTS = ("prompts", "completions", "references")


def ratio(sums: Sums) -> float:
    return float(sums[0] / sums[1]) if sums[1] else math.nan


@dataclass(frozen=True)
class Metric:
    count: Count
    score: Callable[[Sums], float] = ratio
    scale: Scale = Scale()  # noqa: RUF009
    needs_references: bool = True
    scores_a_row: bool = True
    """Whether it means anything for one row alone."""
    needs: str = ""
    fits: Callable[[Task, Sequence[Example]], bool] = lambda task, examples: True
    """Whether the answers are what it `needs`."""

    def of(self, counts: Counts) -> float:
        return self.score(np.ones(counts.shape[0]) @ counts)


def _for_each(count: Callable[[Task, str, Example], Sequence[float]]) -> Count:
    def counts(task: Task, answers: Sequence[Prediction], examples: Sequence[Example]) -> Counts:
        pairs = zip(answers, examples, strict=True)
        return np.array([count(task, answer.text or "", each) for answer, each in pairs], float)

    return counts


def by_row(is_right: Callable[[Task, str, Example], bool]) -> Metric:
    return Metric(_for_each(lambda *row: (is_right(*row), 1)))


def _sparse(cells: Iterable[tuple[int, int]], shape: tuple[int, int]) -> Counts:
    places = np.array(list(cells), np.intp).reshape(-1, 2).T
    return csr_array((np.ones(places.shape[1]), tuple(places)), shape)


def is_same_answer(task: Task, answer: str, example: Example) -> bool:
    """Tags in any order, and numbers and JSON in any spelling."""
    reference = example.reference or ""
    if task.kind == "tags":
        ours, theirs = (tags_in(it, task.tag_style.separator) for it in (answer, reference))
        return set(ours) == set(theirs)
    if task.kind == "number":
        return number_in(answer) == number_in(reference)
    if (given := parsed(answer)) is None or (due := parsed(reference)) is None:
        return answer == reference
    return fields_of(given) == fields_of(due)


def _count_parts(kind: str) -> Count:
    """Twice the hits, and the parts that either side has, whose ratio is F1."""

    def count(task: Task, answer: str, example: Example) -> tuple[int, int]:
        texts = answer, example.reference or ""
        ours, theirs = (parts_of(text, kind, task.tag_style.separator) for text in texts)
        return 2 * len(ours.items() & theirs.items()), len(ours) + len(theirs)

    return _for_each(count)


def _count_fields(task: Task, answer: str, example: Example) -> tuple[int, int]:
    ours, theirs = (
        {} if each is None else fields_of(each)
        for each in (parsed(answer), parsed(example.reference or ""))
    )
    return len(ours.items() & theirs.items()), len(theirs)


def _count_by_label(task: Task, answers: Sequence[Prediction], rows: Sequence[Example]) -> Counts:
    """For each label, its hits and how often either side has it. What is no label only misses."""
    kind, separator = "tags" if task.kind == "tags" else "label", task.tag_style.separator
    due = [parts_of(each.reference or "", kind, separator) for each in rows]
    known = dict.fromkeys([*task.label_counts, *(label for each in due for label in each)])
    columns, cells = {label: 2 * number for number, label in enumerate(known)}, []
    for row, (answer, theirs) in enumerate(zip(answers, due, strict=True)):
        ours = parts_of(answer.text or "", kind, separator).keys() & columns.keys()
        cells += [(row, columns[label]) for label in ours & theirs.keys()]
        cells += [(row, columns[label] + 1) for label in (*ours, *theirs)]
    return _sparse(cells, (len(rows), 2 * len(columns)))


def _macro_f1(sums: Sums) -> float:
    hits, mentions = sums.reshape(-1, 2).T
    return float(np.mean(2 * hits[mentions > 0] / mentions[mentions > 0])) if sums.any() else 0


def _of_the_positive(count: Callable[[bool, bool], tuple[int, int]]) -> Metric:
    """`count` is told whether the answer is positive, and whether the reference is."""
    return Metric(
        _for_each(lambda t, answer, row: count(answer == t.positive, row.reference == t.positive)),
        ratio_or_zero,
        scores_a_row=False,
        needs="two labels",
        fits=lambda task, _: task.positive is not None,
    )


def ratio_or_zero(sums: Sums) -> float:
    return ratio(sums) if sums[1] else 0


def _count_by_chance(task: Task, answers: Sequence[Prediction], rows: Sequence[Example]) -> Counts:
    """For each probability that the positive label was given, from the highest: rows and hits."""
    sure = np.array([1 if each.confidence is None else each.confidence for each in answers])
    chances = np.where([each.text == task.positive for each in answers], sure, 1 - sure)
    levels, ranks = np.unique(-chances, return_inverse=True)
    cells = [(row, 2 * rank) for row, rank in enumerate(ranks.tolist())]
    cells += [(row, at + 1) for row, at in cells if rows[row].reference == task.positive]
    return _sparse(cells, (len(rows), 2 * len(levels)))


def _average_precision(sums: Sums) -> float:
    rows, hits = sums.reshape(-1, 2).T
    return float(hits @ (hits.cumsum() / np.maximum(rows.cumsum(), 1)) / max(hits.sum(), 1))


def _of_numbers(count: Callable[[float, float], Sequence[float]], **more: Any) -> Metric:
    """Both numbers come less the training mean, for which an answer that is no number is taken."""

    def centred(task: Task, text: str) -> float:
        return 0 if (number := number_in(text)) is None else number - task.numbers.mean

    counts = _for_each(lambda t, it, row: count(centred(t, it), centred(t, row.reference or "")))
    return Metric(counts, **more, needs="numbers", fits=lambda task, _: task.kind == "number")


def _pearson(sums: Sums) -> float:
    """0 where either side is constant, and so says nothing about the other."""
    x, y, xx, yy, xy = sums[:-1] / sums[-1]
    spreads = xx - x * x, yy - y * y
    if spreads[0] <= 1e-10 * xx or spreads[1] <= 1e-10 * yy:
        return 0
    return float(np.clip((xy - x * y) / math.sqrt(spreads[0] * spreads[1]), -1, 1))


def _of_calls(is_right: Callable[[Sequence[Function], Sequence[Function]], bool]) -> Metric:
    def judge(task: Task, answer: str, example: Example) -> bool:
        tools = {str(tool["function"]["name"]) for tool in example.tools or ()}
        tools |= {call["name"] for call in example.calls}
        return is_right(calls_in(answer, tools), example.calls)

    def fits(task: Task, examples: Sequence[Example]) -> bool:
        return task.kind == "tool calls" or any(each.calls or each.tools for each in examples)

    return replace(by_row(judge), needs="tool calls", fits=fits)


def _names(calls: Sequence[Function]) -> Counter[str]:
    return Counter(call["name"] for call in calls)


def _count_grams(task: Task, answers: Sequence[Prediction], rows: Sequence[Example]) -> Counts:
    texts, references = [it.text or "" for it in answers], [it.reference or "" for it in rows]
    return np.array(internals.chrf_counts(CHRF(), texts, references), float)


def _has_json(task: Task, examples: Sequence[Example]) -> bool:
    return task.kind == "json" or any(parsed(it.reference or "") is not None for it in examples)


_METRICS = {
    **dict.fromkeys(("accuracy", "agreement"), by_row(is_same_answer)),
    "macro_f1": Metric(
        _count_by_label,
        _macro_f1,
        scores_a_row=False,
        needs="labels or tags",
        fits=lambda task, _: task.kind != "number",
    ),
    "micro_f1": Metric(_count_parts("tags"), needs="tags", fits=lambda t, _: t.kind == "tags"),
    "f1": _of_the_positive(lambda given, due: (2 * (given and due), given + due)),
    "precision": _of_the_positive(lambda given, due: (given and due, given)),
    "recall": _of_the_positive(lambda given, due: (given and due, due)),
    "mae": _of_numbers(lambda x, y: (abs(x - y), 1)),
    "rmse": _of_numbers(lambda x, y: ((x - y) ** 2, 1), score=lambda sums: math.sqrt(ratio(sums))),
    "pearson": _of_numbers(
        lambda x, y: (x, y, x * x, y * y, x * y, 1), score=_pearson, scores_a_row=False
    ),
    "field_f1": Metric(_count_parts("json"), needs="JSON", fits=_has_json),
    "field_accuracy": Metric(_for_each(_count_fields), needs="JSON", fits=_has_json),
    "json_valid": by_row(lambda _, answer, row: parsed(answer) is not None),
    "exact_match": by_row(is_same_answer),
    "chrf": Metric(_count_grams, lambda sums: internals.chrf_of(CHRF(), sums.tolist())),
    "right_tool": _of_calls(lambda given, due: _names(given) == _names(due)),
    "right_arguments": _of_calls(are_the_same),
}
_METRICS["average_precision"] = replace(
    _METRICS["f1"], count=_count_by_chance, score=_average_precision
)
METRICS = {name: replace(_METRICS[name], scale=scale) for name, scale in METRIC_SCALES.items()}


def why_unfit(names: Iterable[str], task: Task, examples: Sequence[Example]) -> list[str]:
    return [
        f"`{name}` scores {METRICS[name].needs}, and these answers are of the kind `{task.kind}`."
        for name in names
        if name in METRICS and not METRICS[name].fits(task, examples)
    ]


def metrics_named(asked: object) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    for each in asked if isinstance(asked, list | tuple) else [asked]:
        if callable(each):
            own_name = getattr(each, "__name__", type(each).__name__).strip("<>")
            name = next(name for name in numbered(own_name) if name not in {*metrics, *METRICS})
            metrics[name] = metric_of(each, name)
        elif isinstance(each, str) and each in METRICS:
            metrics[each] = METRICS[each]
        else:
            fix = did_you_mean(str(each), METRICS)
            fix = fix or f"Give a function, or {code(METRICS, 'or', len(METRICS))}."
            raise FtmagicError(f"`{each}` is not a metric.", fix)
    return metrics


def metric_of(function: Callable[..., Sequence[float | None]], name: str) -> Metric:
    """The user's function gives a number for each row, or None to pass that row over."""
    parameters = inspect.signature(function).parameters.values()
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    if unknown := [p.name for p in named if p.name not in _ARGUMENTS and p.default is p.empty]:
        message = f"The metric `{name}` asks for {code(unknown)}."
        raise FtmagicError(
            message, f"Let it take any of {code(_ARGUMENTS)}, each a list.", id="metric-failed"
        )
    taken = _ARGUMENTS if takes_all else [each.name for each in named]

    def count(task: Task, answers: Sequence[Prediction], rows: Sequence[Example]) -> Counts:
        texts = [each.text or "" for each in answers]
        lists = [each.shown for each in rows], texts, [each.reference for each in rows]
        arguments = {k: v for k, v in zip(_ARGUMENTS, lists, strict=True) if k in taken}
        try:
            result = awaited(function(**arguments))
        except Exception as error:
            fix = "Mend it. Each of `completions` is a text."
            raise code_failure("metric", f"The metric `{name}` failed", error, fix) from error
        try:
            values = np.array(list(result), float)
        except (TypeError, ValueError):
            values = np.empty(0)
        if values.shape != (len(answers),):
            message = f"The metric `{name}` did not return {counted(len(answers), 'number')}."
            raise FtmagicError(
                message, "Return a list with one for each completion.", id="metric-failed"
            )
        is_scored = np.isfinite(values)
        return np.stack([np.where(is_scored, values, 0), is_scored], axis=1)

    return Metric(count, scale=Scale(is_share=False), needs_references=False)

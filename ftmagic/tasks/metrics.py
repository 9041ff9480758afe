"""Each metric as counts for every row and a score from their sums, so rows can be resampled."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue
from sacrebleu.metrics.chrf import CHRF

from ftmagic.host import internals
from ftmagic.host.scratch import code_failure
from ftmagic.messages import FtmagicError, code, counted, did_you_mean, numbered
from ftmagic.records.scores import METRIC_SCALES
from ftmagic.serving.predictor import Example
from ftmagic.serving.schemas import Structure, parsed, refuse_constant
from ftmagic.serving.task import Scale
from ftmagic.serving.turns import Function

_MOST_OPENINGS = 200

Counts = NDArray[np.float64]
Answers = Sequence[str]

_ARGUMENTS = ("prompts", "completions", "references")


def structures_in(text: str) -> Iterator[Structure]:
    """The JSON objects and arrays anywhere in the text, each before the ones within it."""
    for _, opening in zip(range(_MOST_OPENINGS), re.finditer(r"[{\[]", text), strict=False):
        with suppress(ValueError, RecursionError):
            yield json.JSONDecoder(parse_constant=refuse_constant).raw_decode(
                text, opening.start()
            )[0]


def fields_of(value: JsonValue, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], str]:
    """Each value that is no object, by its path, and spelt so that equal values are equal."""
    if not isinstance(value, dict) or not value:
        return {path: json.dumps(_with_plain_numbers(value), sort_keys=True)}
    return {
        inner: leaf
        for key, each in value.items()
        for inner, leaf in fields_of(each, (*path, key)).items()
    }


def tools_named(text: str, offered: list[str]) -> set[str]:
    """Templates write calls in many ways, but all write the name."""
    return {name for name in offered if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)}


def has_arguments(text: str, call: Function) -> bool:
    """Whether the text has the call's arguments as a JSON object.

    Where a template writes no JSON, as each name followed by its value.
    """
    expected, wanted = call["arguments"], fields_of(call["arguments"])
    if objects := [each for each in structures_in(text) if isinstance(each, dict)]:
        return any(fields_of(each) == wanted for each in objects)
    values = expected.items() if isinstance(expected, dict) else ()
    spelt = ((key, each if isinstance(each, str) else json.dumps(each)) for key, each in values)
    return all(
        re.search(rf"(?<!\w){re.escape(key)}\W+{re.escape(value)}(?![\w.])", text)
        for key, value in spelt
    )


def _with_plain_numbers(value: JsonValue) -> JsonValue:
    if isinstance(value, list):
        return list(map(_with_plain_numbers, value))
    if isinstance(value, dict):
        return {key: _with_plain_numbers(each) for key, each in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(frozen=True)
class Metric:
    count: Callable[[Answers, Sequence[Example]], Counts]
    """A row of counts for each answer."""
    score: Callable[[Counts], float] = lambda sums: float(sums[0] / sums[1]) if sums[1] else np.nan
    scale: Scale = Scale()  # noqa: RUF009
    needs_references: bool = True


def by_row(is_right: Callable[[str, Example], bool]) -> Metric:
    def count(answers: Answers, examples: Sequence[Example]) -> Counts:
        return np.array(
            [(is_right(*pair), 1) for pair in zip(answers, examples, strict=True)], float
        )

    return Metric(count)


def _is_equal(answer: str, example: Example) -> bool:
    return answer == example.reference


def _is_same_record(answer: str, example: Example) -> bool:
    ours, theirs = parsed(answer), parsed(example.reference or "")
    if ours is None or theirs is None:
        return _is_equal(answer, example)
    return fields_of(ours) == fields_of(theirs)


def _calls_the_tool(answer: str, example: Example) -> bool:
    """Whether the answer calls the tools that are due, and none where none is."""
    due = {call["name"] for call in example.calls}
    offered = [str(tool["function"]["name"]) for tool in example.tools or ()]
    return tools_named(answer, [*due, *offered]) == due


def _passes_the_arguments(answer: str, example: Example) -> bool:
    has_all = all(has_arguments(answer, call) for call in example.calls)
    return has_all and _calls_the_tool(answer, example)


def right_fields(answer: str, example: Example) -> dict[tuple[str, ...], bool]:
    """For each field of the reference, whether the answer has it right."""
    ours, theirs = parsed(answer), parsed(example.reference or "")
    found = {} if ours is None else fields_of(ours)
    return {} if theirs is None else {k: found.get(k) == v for k, v in fields_of(theirs).items()}


def _count_fields(answers: Answers, examples: Sequence[Example]) -> Counts:
    rows = map(right_fields, answers, examples)
    return np.array([(sum(each.values()), len(each)) for each in rows], float)


def _count_by_label(answers: Answers, examples: Sequence[Example]) -> Counts:
    """For each label of the references: twice its hits, and how often either side has it."""
    labels = {label: n for n, label in enumerate(dict.fromkeys(q.reference for q in examples))}
    counts = np.zeros((len(answers), 2, len(labels)))
    for row, answer, example in zip(counts, answers, examples, strict=True):
        row[:, labels[example.reference]] = 2 * (answer == example.reference), 1
        if answer in labels:
            row[1, labels[answer]] += 1
    return counts.reshape(len(answers), -1)


def _macro_f1(sums: Counts) -> float:
    hits, mentions = sums.reshape(2, -1)
    return float(np.mean(hits[mentions > 0] / mentions[mentions > 0]))


def _count_character_grams(answers: Answers, examples: Sequence[Example]) -> Counts:
    references = [each.reference or "" for each in examples]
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
        METRIC_SCALES["chrf"],
    ),
    "right_tool": by_row(_calls_the_tool),
    "right_arguments": by_row(_passes_the_arguments),
}


def metrics_named(asked: object) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    for each in asked if isinstance(asked, list | tuple) else [asked]:
        if callable(each):
            own_name = getattr(each, "__name__", type(each).__name__).strip("<>")
            name = next(name for name in numbered(own_name) if name not in metrics)
            metrics[name] = metric_of(each, name)
        elif isinstance(each, str) and each in METRICS:
            metrics[each] = METRICS[each]
        else:
            fix = did_you_mean(str(each), METRICS) or f"Give a function, or {code(METRICS, 'or')}."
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

    def count(answers: Answers, examples: Sequence[Example]) -> Counts:
        lists = [q.shown for q in examples], list(answers), [q.reference for q in examples]
        try:
            result = function(
                **{k: v for k, v in zip(_ARGUMENTS, lists, strict=True) if k in taken}
            )
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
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

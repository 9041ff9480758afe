"""The metrics that a user asks for: ftmagic's by name, and functions of their own."""

import asyncio
import inspect
from collections.abc import Callable, Sequence

import numpy as np

from ftmagic.data.questions import Question
from ftmagic.host.handed_code import code_failure
from ftmagic.inference.scoring.metrics import METRICS, Answers, Counts, Metric
from ftmagic.records.errors import FtmagicError
from ftmagic.records.wording import code, counted, did_you_mean, numbered

_GIVEN = ("prompts", "completions", "references")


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
    """It is called as a reward is, and gives a number for each row, or None to pass it over."""
    parameters = inspect.signature(function).parameters.values()
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    if unknown := [p.name for p in named if p.name not in _GIVEN and p.default is p.empty]:
        message = f"The metric `{name}` asks for {code(unknown)}."
        raise FtmagicError(
            message, f"Let it take any of {code(_GIVEN)}, each a list.", id="metric-failed"
        )
    taken = _GIVEN if takes_all else [each.name for each in named]

    def count(answers: Answers, questions: Sequence[Question]) -> Counts:
        lists = [q.shown for q in questions], list(answers), [q.reference for q in questions]
        try:
            result = function(**{k: v for k, v in zip(_GIVEN, lists, strict=True) if k in taken})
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

    return Metric(count, is_share=False, needs_references=False)

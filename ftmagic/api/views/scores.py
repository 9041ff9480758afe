"""A run's scores in one sentence, and in a table."""

import math

from ftmagic.api.views.blocks import Table, Verdict
from ftmagic.messages import counted, shortened
from ftmagic.records.scores import Score, Summary

_BASELINE_STANDS = {
    "better": "is worse",
    "worse": "is better",
    "alike": "is as good",
    "unclear": "may be as good",
}


def figure(value: float, is_share: bool) -> str:
    if math.isnan(value):
        return "unknown"
    return f"{value:.1%}" if is_share else f"{value:.3g}"


def scores_verdict(summary: Summary) -> Verdict:
    main, outcomes = summary.metric, summary.outcomes
    shown = {
        side: figure(own[main].value, main in summary.shares)
        for side, own in summary.scores.items()
    }
    figures, outcome = (
        f"`{main}` is {shown['tuned']}, and the base's {shown['base']}",
        outcomes["base"],
    )
    if outcome == "better" and (outcome := outcomes.get("guess", outcome)) != "better":
        figures += f", but always answering `{shortened(summary.guess)}` does about as well"
    baseline = ""
    if stands := outcomes.get("baseline"):
        baseline = f"; {summary.baseline} {_BASELINE_STANDS[stands]}, at {shown['baseline']}"
    if outcome == "better":
        wins, sentence = stands in (None, "better"), f"Tuning helped: {figures}{baseline}."
        return Verdict("ok" if wins else "warning", "Helped", sentence)
    if outcome == "unclear":
        rows = counted(summary.rows, "row")
        figures += baseline * (stands == "worse")  # which these rows are enough to tell
        sentence = f"There are too few rows to tell whether tuning helped: on {rows}, {figures}."
        return Verdict("warning", "Unclear", sentence)
    return Verdict("error", "No gain", f"Tuning did not help: {figures}{baseline}.")


def scores_table(summary: Summary) -> Table:
    def cell(name: str, score: Score) -> str:
        value, low, high = (figure(each, name in summary.shares) for _, each in score)
        return f"{value} ({low} to {high})"

    sides = summary.scores
    return Table(
        ["Metric", *map(str.capitalize, sides)],
        [[name, *(cell(name, own[name]) for own in sides.values())] for name in sides["tuned"]],
        title=f"Scores on {counted(summary.rows, 'row')}, with 95% intervals",
    )

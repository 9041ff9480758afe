"""Scores as they are shown: the verdict, the table, and where the model goes wrong."""

import math
from collections import Counter, defaultdict

from ftmagic.api.views.blocks import Table, Verdict
from ftmagic.api.views.rendering import Note
from ftmagic.messages import counted, listing, shortened
from ftmagic.records.scores import Score, Scores, Summary

_BASELINE_STANDS = {
    "better": "is worse",
    "worse": "is better",
    "alike": "is as good",
    "unclear": "may be as good",
}

_WORST_ROWS, _MOST_LISTED = 8, 15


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
        if stands == "worse":  # which these rows are enough to tell
            figures += baseline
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


def evaluation_note(scores: Scores) -> Note:
    summary, details = scores.summary, (_confusion(scores), _fields(scores), _worst(scores))
    return Note(
        scores_verdict(summary),
        rows=[("Answers", summary.answers), *summary.remarks],
        tables=[scores_table(summary), *filter(None, details)],
    )


def _confusion(scores: Scores) -> Table | None:
    """A matrix where it fits. Of many labels, those with the lowest recall."""
    if scores.summary.answers != "label" or any(row.right is None for row in scores.rows):
        return None
    given: dict[str, Counter[str]] = defaultdict(Counter)
    for row in scores.rows:
        given[row.reference or ""][row.answers["tuned"]] += 1
    recall = {label: given[label][label] / given[label].total() for label in sorted(given)}
    if len(recall) > _MOST_LISTED:
        weakest = sorted(recall, key=recall.__getitem__)[:_MOST_LISTED]
        rows = [
            [
                label,
                f"{recall[label]:.0%}",
                f"{given[label].total():,}",
                _mistaken_for(given[label], label),
            ]
            for label in weakest
        ]
        title = f"The {_MOST_LISTED} weakest of {len(recall):,} labels"
        return Table(["Reference", "Recall", "Rows", "Mistaken for"], rows, title=title)
    rows, shades = [], []
    for number, label in enumerate(recall, 1):
        counts = [given[label][each] for each in recall]
        counts.append(given[label].total() - sum(counts))
        rows.append(
            [
                f"{number}. {label}",
                *(f"{n:,}" if n else "·" for n in counts),
                f"{recall[label]:.0%}",
            ]
        )
        signed = (n / sum(counts) * (1 if at == number else -1) for at, n in enumerate(counts, 1))
        shades.append([0, *signed, 0])
    headings = ["Reference", *map(str, range(1, len(recall) + 1)), "Other", "Recall"]
    return Table(
        headings, rows, title="Confusion matrix: what the tuned model answered", shades=shades
    )


def _mistaken_for(given: Counter[str], label: str) -> str:
    wrong = [(answer, count) for answer, count in given.most_common(4) if answer != label]
    return listing(f"{shortened(answer)} ({count})" for answer, count in wrong[:3])


def _fields(scores: Scores) -> Table | None:
    weakest = sorted(scores.fields.items(), key=lambda each: each[1][0])[:_MOST_LISTED]
    rows = [[path or "(whole)", *(f"{n:.0%}" for n in shares)] for path, shares in weakest]
    more = len(scores.fields) - len(weakest)
    headings = ["Field", *map(str.capitalize, scores.summary.scores)]
    footer = f"and {counted(more, 'better field')}" if more else ""
    return Table(headings, rows, footer, title="Accuracy by field") if rows else None


def _worst(scores: Scores) -> Table | None:
    differing = (row for row in scores.rows if row.answers["tuned"] != row.reference)
    if not (poor := [row for row in differing if not (row.right or math.isnan(row.score))]):
        return None
    shown = sorted(poor, key=lambda row: row.score)[:_WORST_ROWS]
    rows = [[row.input, row.reference or "", row.answers["tuned"]] for row in shown]
    more = len(poor) - len(shown)
    footer = f"and {counted(more, 'more row')} in its .rows table" if more else ""
    title = "The worst rows" if poor[0].right is None else "Wrong answers"
    return Table(["Input", "Reference", "Tuned"], rows, footer, title=title)

"""What an `Evaluation` shows: the verdict, the scores, where it goes wrong, and its worst rows."""

import math
from collections import Counter, defaultdict

from ftmagic.api.views.blocks import Table
from ftmagic.api.views.rendering import Note
from ftmagic.api.views.scores import scores_table, scores_verdict
from ftmagic.messages import counted, listing, shortened
from ftmagic.records.scores import Scores

_WORST_ROWS, _MOST_LISTED = 8, 15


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

"""What an `Evaluation` shows: the verdict, the scores, where it goes wrong, and its worst rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from ftmagic.api.views.note import Note
from ftmagic.api.views.panel import Verdict
from ftmagic.api.views.table import Table
from ftmagic.inference.scoring.intervals import Score
from ftmagic.inference.scoring.kinds import Json, Labels
from ftmagic.inference.scoring.metrics import right_fields
from ftmagic.inference.scoring.scorecard import Scorecard
from ftmagic.records.wording import counted, listing, shortened

_WORST_ROWS, _MOST_LISTED = 8, 15


def evaluation_note(card: Scorecard, remarks: Sequence[tuple[str, str]]) -> Note:
    about = [("Answers", f"{card.kind.name}, in {counted(len(card.questions), 'row')}")]
    if card.kind.instruction():
        about.append(("Base", "told the form of the answer, and read leniently"))
    if "baseline" in card.answers:
        rows = counted(len(card.kind.training), "training row")
        about.append(("Baseline", f"{card.kind.baseline_title}, from {rows}"))
    details = (_confusion(card), _fields(card), _worst(card))
    return Note(
        _verdict(card), rows=[*about, *remarks], tables=[_scores(card), *filter(None, details)]
    )


def _verdict(card: Scorecard) -> Verdict:
    tuned, base = (
        _figure(card, card.main, card.scores[s][card.main].value) for s in ("tuned", "base")
    )
    figures, outcome = f"`{card.main}` is {tuned}, and the base's {base}", card.against("base")
    to_baseline = card.against("baseline") if "baseline" in card.answers else None
    baseline = ""
    if to_baseline:
        figure = _figure(card, card.main, card.scores["baseline"][card.main].value)
        stands = {
            "better": "is worse",
            "worse": "is better",
            "alike": "is as good",
            "unclear": "may be as good",
        }
        baseline = f"; {card.kind.baseline_title} {stands[to_baseline]}, at {figure}"
    if outcome == "better" and (to_guessing := card.against_guessing()) not in (None, "better"):
        assert to_guessing
        guess = shortened(card.kind.blind_guess() or "")
        figures, outcome = f"{figures}, but always answering `{guess}` does about as well", to_guessing
    if outcome == "better":
        wins = to_baseline in (None, "better")
        return Verdict(
            "ok" if wins else "warning", "Helped", f"Tuning helped: {figures}{baseline}."
        )
    if outcome == "unclear":
        rows = counted(len(card.questions), "row")
        sentence = f"There are too few rows to tell whether tuning helped: on {rows}, {figures}."
        return Verdict("warning", "Unclear", sentence)
    return Verdict("error", "No gain", f"Tuning did not help: {figures}{baseline}.")


def _figure(card: Scorecard, name: str, value: float) -> str:
    if math.isnan(value):
        return "unknown"
    return f"{value:.1%}" if card.metrics[name].is_share else f"{value:.3g}"


def _scores(card: Scorecard) -> Table:
    def cell(name: str, score: Score) -> str:
        value, low, high = (_figure(card, name, each) for each in score)
        return f"{value} ({low} to {high})"

    return Table(
        ["Metric", *(side.capitalize() for side in card.answers)],
        [
            [name, *(cell(name, each[name]) for each in card.scores.values())]
            for name in card.metrics
        ],
        title="Scores, with 95% intervals",
    )


def _confusion(card: Scorecard) -> Table | None:
    """A matrix where it fits. Of many labels, those with the lowest recall."""
    if not isinstance(card.kind, Labels) or card.are_right("tuned") is None:
        return None
    given: dict[str, Counter[str]] = defaultdict(Counter)
    for question, answer in zip(card.questions, card.answers["tuned"], strict=True):
        given[question.reference or ""][answer] += 1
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


def _fields(card: Scorecard) -> Table | None:
    if not isinstance(card.kind, Json):
        return None
    right: dict[tuple[str, ...], dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for side, answers in card.answers.items():
        for row in map(right_fields, answers, card.questions):
            for path, is_right in row.items():
                right[path][side].append(is_right)
    shares = {
        path: [sum(each) / len(each) for each in sides.values()] for path, sides in right.items()
    }
    weakest = sorted(shares, key=lambda path: shares[path][0])[:_MOST_LISTED]
    rows = [[".".join(path) or "(whole)", *(f"{n:.0%}" for n in shares[path])] for path in weakest]
    more = len(shares) - len(weakest)
    headings = ["Field", *(side.capitalize() for side in card.answers)]
    footer = f"and {counted(more, 'better field')}" if more else ""
    return Table(headings, rows, footer, title="Accuracy by field") if rows else None


def _worst(card: Scorecard) -> Table | None:
    scores, are_right = card.row_scores("tuned"), card.are_right("tuned")
    poor = [
        n
        for n, score in enumerate(scores)
        if not (math.isnan(score) or (are_right and are_right[n]))
    ]
    shown = sorted(poor, key=scores.__getitem__)[:_WORST_ROWS]
    rows = [
        [card.questions[n].shown, card.questions[n].reference or "", card.answers["tuned"][n]]
        for n in shown
    ]
    more = len(poor) - len(shown)
    footer = f"and {counted(more, 'more row')}, which its rows table has" if more else ""
    title = "Wrong answers" if are_right else "The worst rows"
    return Table(["Input", "Reference", "Tuned"], rows, footer, title=title) if rows else None

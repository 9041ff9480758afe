"""Scores as they are shown: the verdict, the table, and where the model goes wrong."""

import json
import math
import operator
from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import groupby
from statistics import fmean

from ftmagic.api.views.blocks import Table, Verdict
from ftmagic.api.views.rendering import Note
from ftmagic.messages import counted, listing, shortened
from ftmagic.records.scores import MODEL_SIDES, Score, ScoredRow, Scores, Summary, scale_of
from ftmagic.serving.schemas import parsed
from ftmagic.serving.spans import Source, Span
from ftmagic.serving.task import number_in
from ftmagic.tasks.fields import find_values
from ftmagic.tasks.parts import PartScore, filled_fields, scores_by_part

_BASELINE_STANDS = {
    "better": "is worse",
    "worse": "is better",
    "alike": "does about as well",
    "unclear": "may do as well",
}
_TRIVIAL = {
    "copy": "repeating the prompt",
    "mean": "predicting the mean",
    "chance": "guessing at random",
}
PART_NOUNS = {"label": "label", "tags": "tag", "json": "field"}

_WORST_ROWS, _MOST_LISTED = 8, 15


def figure(value: float, is_share: bool) -> str:
    if math.isnan(value):
        return "unknown"
    return f"{value:.1%}" if is_share else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _main_figures(summary: Summary) -> dict[str, str]:
    main, sides = summary.metric, summary.scores
    return {side: figure(own[main].value, main in summary.shares) for side, own in sides.items()}


def _main_name(summary: Summary) -> str:
    is_of_one = summary.metric in ("f1", "precision", "recall", "average_precision")
    name = f"`{summary.metric}`" + f" of `{shortened(summary.positive or '')}`" * is_of_one
    if not summary.model_labelled:
        return name
    return "agreement with the teacher" + f", by {name}," * (summary.metric != "agreement")


def scores_verdict(summary: Summary) -> Verdict:
    """Tuning has helped where it beats the base, and every answer that needs no model."""
    shown, outcomes = _main_figures(summary), summary.outcomes
    if summary.difference:
        return _verdict_against(summary, summary.difference)
    figures = f"{_main_name(summary)} is {shown['tuned']}"
    if not summary.has_a_base:
        return _verdict_of_a_classifier(summary, figures)
    if "base" not in outcomes:
        return Verdict("warning", "Unclear", f"The base was not scored. {figures}.")
    figures, outcome = f"{figures}, and the base's {shown['base']}", outcomes["base"]
    unbeaten = [side for side, it in outcomes.items() if side not in MODEL_SIDES and it != "better"]
    if unbeaten and outcome in ("better", "unclear"):
        side = min(unbeaten, key=lambda side: outcomes[side] == "unclear")
        if outcome == "better" or outcomes[side] != "unclear":
            outcome = outcomes[side]
            does = "does better" if outcome == "worse" else "does about as well"
            figures += f", but {_trivial_words(summary, side)} {does}"
    stands, baseline = outcomes.get("baseline"), _baseline_words(summary)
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


def _trivial_words(summary: Summary, side: str) -> str:
    constant = f"always answering `{shortened(summary.guess)}`" if summary.guess else "no answer"
    return _TRIVIAL.get(side, constant)


def _baseline_words(summary: Summary) -> str:
    """How the teacher and the baseline stand to the model."""
    shown, names = _main_figures(summary), {"teacher": "the teacher", "baseline": summary.baseline}
    return "".join(
        f"; {name} {_BASELINE_STANDS[stands]}, at {shown[side]}"
        for side, name in names.items()
        if (stands := summary.outcomes.get(side))
    )


def _verdict_of_a_classifier(summary: Summary, figures: str) -> Verdict:
    """It has learnt where it beats every answer that needs no model."""
    outcomes, baseline = summary.outcomes, _baseline_words(summary)
    unbeaten = [side for side, it in outcomes.items() if side not in MODEL_SIDES and it != "better"]
    if not unbeaten:
        wins = outcomes.get("baseline", "better") == "better"
        return Verdict("ok" if wins else "warning", "Learnt", f"The model's {figures}{baseline}.")
    side = min(unbeaten, key=lambda side: outcomes[side] == "unclear")
    if outcomes[side] == "unclear":
        rows = counted(summary.rows, "row")
        sentence = (
            f"There are too few rows to tell what the model has learnt: on {rows}, {figures}."
        )
        return Verdict("warning", "Unclear", sentence)
    does = "does better" if outcomes[side] == "worse" else "does about as well"
    sentence = f"The model's {figures}, but {_trivial_words(summary, side)} {does}{baseline}."
    return Verdict("error", "No gain", sentence)


def _verdict_against(summary: Summary, gap: Score) -> Verdict:
    shown, other = _main_figures(summary), f"`{shortened(summary.against)}`"
    is_share = summary.metric in summary.shares
    value, low, high = (f"{100 * n:+.1f}" if is_share else f"{n:+.3g}" for _, n in gap)
    figures = (
        f"on the same {counted(summary.rows, 'row')}, {_main_name(summary)} is {shown['tuned']} "
        f"against {shown['against']}, a difference of {value}{' points' if is_share else ''} "
        f"({low} to {high})."
    )
    match summary.outcomes["against"]:
        case "better":
            return Verdict("ok", "Better", f"This run is better than {other}: {figures}")
        case "worse":
            return Verdict("error", "Worse", f"This run is worse than {other}: {figures}")
        case "alike":
            return Verdict("warning", "Alike", f"The rows show no gain over {other}: {figures}")
    return Verdict(
        "warning", "Unclear", f"There are too few rows to tell it from {other}: {figures}"
    )


def scores_table(summary: Summary) -> Table:
    def cell(side: str, name: str) -> str:
        score = summary.scores[side][name]
        value, low, high = (figure(each, name in summary.shares) for _, each in score)
        return (
            value
            if side not in MODEL_SIDES or math.isnan(score.low)
            else f"{value} ({low} to {high})"
        )

    sides, names = summary.scores, summary.scores["tuned"]
    errors = [name for name in names if not scale_of(name).higher_is_better]
    return Table(
        ["Metric", *map(str.capitalize, sides)],
        [[name, *(cell(side, name) for side in sides)] for name in names],
        f"For {listing(errors)}, lower is better." if errors else "",
        title=f"Scores on {counted(summary.rows, 'row')}, with 95% intervals",
    )


def by_part(scores: Scores, side: str) -> dict[str, PartScore]:
    """That side's score for each label, tag or field. Other kinds of answers have no parts."""
    summary = scores.summary
    rows = scores.rows if summary.answers in PART_NOUNS else []
    pairs = ((row.answers[side], row.reference) for row in rows if row.reference is not None)
    return scores_by_part(pairs, summary.answers, summary.separator)


def evaluation_note(scores: Scores) -> Note:
    summary = scores.summary
    if summary.difference:
        details = [_parts_that_fell(scores), *_changed(scores)]
    else:
        details = [_confusion(scores) or _parts(scores), _errors(scores), _worst(scores)]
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


def _parts(scores: Scores) -> Table | None:
    """The commonest tags or fields first."""
    if not (ours := by_part(scores, "tuned")):
        return None
    noun = PART_NOUNS[scores.summary.answers]
    others = {
        it: by_part(scores, it)
        for it in ("teacher", "base", "baseline")
        if it in scores.summary.scores
    }
    rows = []
    for name in sorted(ours, key=lambda name: -ours[name].due)[:_MOST_LISTED]:
        own, theirs = ours[name], [it[name].f1 if name in it else 0 for it in others.values()]
        shares = (f"{each:.0%}" for each in (own.precision, own.recall, own.f1, *theirs))
        rows.append([name or "(whole)", f"{own.due:,}", *shares])
    headings = ["Rows", "Precision", "Recall", "F1", *(f"{it.capitalize()}'s F1" for it in others)]
    table = "by_field" if noun == "field" else "by_label"
    more = len(ours) - len(rows)
    footer = f"and {counted(more, f'rarer {noun}')} in its .{table} table" if more else ""
    return Table([noun.capitalize(), *headings], rows, footer, title=f"By {noun}")


def _errors(scores: Scores) -> Table | None:
    """Whether low numbers are predicted too high, and high ones too low."""
    if scores.summary.answers != "number":
        return None
    texts = ((row.reference, row.answers["tuned"]) for row in scores.rows)
    pairs = sorted(
        (float(due), float(it)) for due, it in texts if due and number_in(it) is not None
    )
    edges = sorted({pairs[len(pairs) * fifth // 5][0] for fifth in range(1, 5)}) if pairs else []
    rows = []
    for _, part in groupby(pairs, lambda pair: bisect_right(edges, pair[0])):
        due, given = zip(*part, strict=True)
        means = fmean(due), fmean(given), fmean(map(abs, map(operator.sub, due, given)))
        bounds = " to ".join(dict.fromkeys(figure(each, False) for each in (due[0], due[-1])))
        rows.append([bounds, f"{len(due):,}", *(figure(each, False) for each in means)])
    headings = ["Reference", "Rows", "Mean reference", "Mean prediction", "MAE"]
    return Table(headings, rows, title="By the size of the reference") if rows else None


def _parts_that_fell(scores: Scores) -> Table | None:
    ours, theirs = by_part(scores, "tuned"), by_part(scores, "against")
    falls = {name: theirs[name].f1 - own.f1 for name, own in ours.items() if name in theirs}
    if not (fallen := sorted((it for it in falls if falls[it] > 0), key=lambda it: -falls[it])):
        return None
    noun = PART_NOUNS[scores.summary.answers]
    rows = [
        [name, f"{ours[name].due:,}", f"{theirs[name].f1:.0%}", f"{ours[name].f1:.0%}"]
        for name in fallen[:_MOST_LISTED]
    ]
    title = f"{len(fallen):,} of {counted(len(ours), noun)} got worse"
    return Table([noun.capitalize(), "Rows", "F1 before", "F1 now"], rows, title=title)


def _changed(scores: Scores) -> list[Table]:
    tables = []
    for sign, word in ((-1, "worse"), (1, "better")):
        changed = [row for row in scores.rows if sign * row.gain > 0]
        shown = sorted(changed, key=lambda row: -abs(row.gain))[:_WORST_ROWS]
        rows = [[row.input, *_answers(scores, row, "against", "tuned")] for row in shown]
        title = f"{counted(len(changed), 'row')} got {word}"
        headings = ["Input", "Reference", "Before", "Now"]
        tables.append(Table(headings, rows, _more(len(changed) - len(shown)), title=title))
    return [each for each in tables if each.rows]


def _worst(scores: Scores) -> Table | None:
    differing = (row for row in scores.rows if row.answers["tuned"] != row.reference)
    if not (poor := [row for row in differing if not (row.right or math.isnan(row.score))]):
        return None
    summary = scores.summary
    sign = -1 if summary.metric == "pearson" else scale_of(summary.metric).sign
    shown = sorted(poor, key=lambda row: sign * row.score)[:_WORST_ROWS]
    rows = [[row.input, *_answers(scores, row, "tuned")] for row in shown]
    title = "The worst rows" if poor[0].right is None else "Wrong answers"
    footer = _more(len(poor) - len(shown))
    if summary.answers == "json":
        rows = [[_marked(row), *cells[1:]] for row, cells in zip(shown, rows, strict=True)]
        if any(cells[0] != row.input for row, cells in zip(shown, rows, strict=True)):
            footer = f"⟦ ⟧ marks a span that was due, and ⟪ ⟫ one that was found; {footer}"
    return Table(["Input", "Reference", "Tuned"], rows, footer.rstrip("; "), title=title)


def _marked(row: ScoredRow) -> str:
    """The input with the spans of the values in which the two records differ."""
    source = Source(row.input, {"": Span(0, len(row.input))})
    due, found = (filled_fields(each or "") for each in (row.reference, row.answers["tuned"]))
    marks = []
    for own, other, signs in ((due, found, "⟦⟧"), (found, due, "⟪⟫")):
        record = {key: json.loads(value) for key, value in own.items() if other.get(key) != value}
        for start, end in (each.spans[0] for each in find_values(source, record, ())):
            marks += [
                (start, 1, -end, own is found, signs[0]),
                (end, 0, -start, own is due, signs[1]),
            ]
    text = row.input
    for place, *_, sign in sorted(marks, reverse=True):
        text = text[:place] + sign + text[place:]
    return text


def _answers(scores: Scores, row: ScoredRow, *sides: str) -> list[str]:
    """The reference and those sides' answers. Of records, the fields in which they differ."""
    texts = [row.reference or "", *(row.answers[side] for side in sides)]
    if scores.summary.answers != "json" or not all(isinstance(parsed(it), dict) for it in texts):
        return texts
    records = [filled_fields(each) for each in texts]
    shared = set.intersection(*(set(each.items()) for each in records))
    differing = (
        {k: json.loads(v) for k, v in it.items() if (k, v) not in shared} for it in records
    )
    return [json.dumps(each, ensure_ascii=False)[1:-1] or "–" for each in differing]


def _more(rows: int) -> str:
    return f"and {counted(rows, 'more row')} in its .rows table" if rows else ""

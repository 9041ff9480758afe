"""The closing note of `predict`: what was answered, and whether the data seems to have changed."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.rendering import Note
from ftmagic.inference.calibrating import labels_given
from ftmagic.inference.drift import are_far_fewer, moved_shares
from ftmagic.messages import counted, duration, listing, shortened
from ftmagic.records.thresholds import Proof
from ftmagic.serving.calibration import Calibration
from ftmagic.serving.gate import is_held_back
from ftmagic.serving.predictor import Prediction
from ftmagic.serving.task import Task

Row = tuple[str, str]

_MOST_REASONS, _MOST_LABELS = 4, 3


@dataclass
class Tally:
    """The model's own answers are counted before a fallback's."""

    task: Task
    rows: int = 0
    answered: int = 0
    labels: Counter[str] = field(default_factory=Counter)
    held_back: Counter[str] = field(default_factory=Counter)
    troubles: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The rows that are null or cut short for another reason, by which of the two and why."""

    def add(self, predictions: Sequence[Prediction]) -> None:
        self.rows += len(predictions)
        self.answered += sum(each.text is not None for each in predictions)
        self.labels += labels_given(self.task, (each.text for each in predictions))
        for each in predictions:
            if each.reason and is_held_back(each):
                self.held_back[each.reason] += 1
            elif each.reason:
                self.troubles["Null" if each.text is None else "Cut short", each.reason] += 1


def predictions_note(
    tally: Tally,
    seconds: float,
    usual: Proof | Calibration | None,
    *,
    by_a_fallback: int,
    opening: Sequence[Row],
    closing: Sequence[Row],
) -> Note:
    """The closing note. `usual` says how the model answered on labelled rows."""
    given = tally.answered + by_a_fallback
    changes = list(_changes(tally, usual)) if usual else []
    share = (f"{given:,} of " if given < tally.rows else "") + counted(tally.rows, "row")
    sentence = f"{share} in {duration(seconds)}." + " The data may have changed." * bool(changes)
    verdict = Verdict("warning" if tally.troubles or changes else "ok", "Predicted", sentence)
    held_back = [("Held back", f"{counted(n, 'row')}: {why}") for why, n in tally.held_back.items()]
    own = [*sorted(held_back), *_troubles(tally), *changes]
    return Note(verdict, rows=[*opening, *own, *closing])


def _troubles(tally: Tally) -> Iterator[Row]:
    """Reasons that differ only in their numbers are told once."""
    alike, first = Counter[Row](), dict[Row, str]()
    for (label, reason), times in tally.troubles.items():
        alike[key := (label, re.sub(r"\d[\d,]*", "", reason))] += times
        first.setdefault(key, reason)
    for key, times in alike.most_common(_MOST_REASONS):
        yield key[0], f"{counted(times, 'row')}{', such as' if times > 1 else ''}: {first[key]}"


def _changes(tally: Tally, usual: Proof | Calibration) -> Iterator[Row]:
    asked = tally.answered + tally.held_back.total()
    proof = usual if isinstance(usual, Proof) else None
    if proof and asked and are_far_fewer(tally.answered, asked, proof.answered, proof.rows):
        shares = f"{tally.answered / asked:.0%} of these rows, and {proof.coverage:.0%} of those"
        cure = "Label a random sample of such rows, and prove the threshold on it"
        yield "Far fewer", f"the model answers {shares} that proved the threshold. {cure}"
    if moved := moved_shares(tally.labels, usual.label_counts):
        told = (
            f"`{shortened(it)}` {now:.0%} (was {then:.0%})" for it, (now, then) in moved.items()
        )
        shares = listing(told, most=_MOST_LABELS)
        yield "Labels", f"their shares have moved from those on the labelled rows: {shares}"

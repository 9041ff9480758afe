"""A threshold as a run stores it: the promise, the gate that keeps it, and the evidence."""

from typing import Literal

from ftmagic.messages import Record
from ftmagic.serving.gate import Gate

Promised = Literal["accuracy", "precision", "recall"]


class CurvePoint(Record):
    threshold: float
    coverage: float
    score: float
    low: float
    """The score's lower bound at 95% confidence, for this threshold alone."""


class Proof(Record):
    run: str
    weights: str
    """The `uid` of the run, and the folder of its weights, for which alone the proof holds."""
    metric: Promised
    target: float
    positive: str | None
    gate: Gate
    rows: int
    answered: int
    unfamiliar: int
    counted: int
    right: int
    """Of the answered rows, those that the metric counts, and those of them that were right."""
    model_labelled: int
    label_counts: dict[str, int]
    """How often each label or tag was given."""
    answered_by_part: dict[str, tuple[int, int]]
    """For each true label, tag or filled field, its answered rows and all its rows."""
    curve: list[CurvePoint]
    remarks: list[tuple[str, str]]

    @property
    def name(self) -> str:
        return f"{self.metric}={self.target:g}"

    @property
    def coverage(self) -> float:
        return self.answered / self.rows

    @property
    def promise(self) -> str:
        """What is proven, as a sentence."""
        least, label = f"at least {percent(self.target)}", f"`{self.positive}`"
        clauses = {
            "accuracy": f"{least} of those answers "
            + ("agree with the teacher" if self.model_labelled else "are right"),
            "precision": f"{least} of those that it calls {label} are "
            + ("called so by the teacher too" if self.model_labelled else "truly so"),
            "recall": f"among them it finds {least} of those that "
            + (f"the teacher calls {label}" if self.model_labelled else f"are {label}"),
        }
        return f"The model answers {self.coverage:.0%} of rows, and {clauses[self.metric]}."


def percent(target: float) -> str:
    return f"{100 * target:.6g}%"

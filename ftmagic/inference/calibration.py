"""Whether a label's confidence can be read as the chance that it is right."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

_BINS = 10


@dataclass(frozen=True)
class Calibration:
    rows: int
    confidence: float
    accuracy: float
    error: float
    """The expected calibration error, over ten bins of equal width."""

    @classmethod
    def of(cls, confidences: Sequence[float], are_right: Sequence[bool]) -> "Calibration":
        gaps = defaultdict[int, float](float)
        for confidence, is_right in zip(confidences, are_right, strict=True):
            gaps[min(int(confidence * _BINS), _BINS - 1)] += confidence - is_right
        error = sum(map(abs, gaps.values())) / len(confidences)
        return cls(len(confidences), fmean(confidences), fmean(are_right), error)

    def __str__(self) -> str:
        return (
            f"{self.confidence:.0%} on average on {self.rows:,} evaluation rows, of which "
            f"{self.accuracy:.0%} were right. Its calibration error is {self.error:.1%}"
        )

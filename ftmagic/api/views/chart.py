"""Charts as geometry. A loss curve has a number of points that does not grow with the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from ftmagic.records.events import Evaluated, Step, score_of

_MOST_MEANS, _MOST_RANGES, _MOST_DOTS = 80, 240, 40
_TICKS = 4
# In pixels, but the width in hundredths of the chart.
_HEIGHT, _LABEL_HEIGHT, _LABEL_WIDTH = 170, 13, 22

Point = tuple[float, float]


@dataclass(frozen=True)
class Curve:
    """A curve, in steps and losses."""

    label: str
    style: int
    """Picks a colour and a dash, which go together."""
    line: Sequence[Point]
    spread: Sequence[Point] = ()
    """The outline of the losses that the line averages."""
    dots: Sequence[Point] = ()


@dataclass(frozen=True)
class Chart:
    curves: Sequence[Curve]
    across: Sequence[float]
    up: Sequence[float]
    """The ticks. The first and the last are the edges."""
    last_step: float
    in_percent: bool = False
    """Whether both axes are percentages, and not steps and losses."""

    def left(self, update: float) -> float:
        return round(100 * update / self.last_step, 2)

    def top(self, loss: float) -> float:
        return round(100 * (self.up[-1] - loss) / (self.up[-1] - self.up[0]), 2)

    def path(self, points: Sequence[Point]) -> str:
        return " ".join(f"{self.left(update)},{self.top(loss)}" for update, loss in points)


@dataclass(frozen=True)
class Dot:
    label: str
    speed: float
    score: float
    is_marked: bool


@dataclass(frozen=True)
class Scatter:
    """Scores against speeds, which are on a logarithmic axis."""

    dots: Sequence[Dot]
    is_share: bool

    @property
    def across(self) -> list[int]:
        powers = [math.log10(max(each.speed, 1)) for each in self.dots]
        return [10**n for n in range(math.floor(min(powers)), math.floor(max(powers)) + 2)]

    @property
    def up(self) -> list[float]:
        return _ticks(min(it.score for it in self.dots), max(it.score for it in self.dots))

    @property
    def labelled(self) -> list[tuple[Dot, int]]:
        """Each dot with the pixels by which its label moves down, to be clear of those above."""
        placed: list[tuple[Dot, float]] = []
        for dot in sorted(self.dots, key=lambda each: -each.score):
            own, left = self.top(dot.score) * _HEIGHT / 100, self.left(dot.speed)
            near = [top for it, top in placed if abs(self.left(it.speed) - left) < _LABEL_WIDTH]
            placed.append((dot, max([own, *(top + _LABEL_HEIGHT for top in near)])))
        return [(dot, round(top - self.top(dot.score) * _HEIGHT / 100)) for dot, top in placed]

    def is_named_before(self, dot: Dot) -> bool:
        """Whether its label would pass the chart's edge, or cover a dot, on the right."""
        left, top = self.left(dot.speed), self.top(dot.score)
        level = (it for it in self.dots if abs(self.top(it.score) - top) < _LABEL_HEIGHT)
        gaps = [self.left(each.speed) - left for each in level]
        is_crowded = any(0 < gap < _LABEL_WIDTH for gap in gaps) and min(gaps) == 0
        return left > 70 or (is_crowded and left > _LABEL_WIDTH)

    def left(self, speed: float) -> float:
        first, *_, last = self.across
        return round(100 * math.log(max(speed, 1) / first) / math.log(last / first), 2)

    def top(self, score: float) -> float:
        return round(100 * (self.up[-1] - score) / (self.up[-1] - self.up[0]), 2)


def training_curve(steps: Sequence[Step], score: str = "loss") -> Curve:
    points = points_of(steps, score)
    line, width = means(points, _MOST_MEANS), _width(points, _MOST_MEANS)
    if width == 1:
        return Curve(f"training {score}", 0, line, dots=line[-1:])
    groups = [(_middle(group), [loss for _, loss in group]) for group in _cut(points, _MOST_RANGES)]
    highs = [(update, max(losses)) for update, losses in groups]
    lows = [(update, min(losses)) for update, losses in reversed(groups)]
    return Curve(f"training {score}, in means of {width:,} steps", 0, line, highs + lows, line[-1:])


def evaluation_curve(scores: Sequence[Evaluated], score: str = "loss") -> Curve:
    line = means(points_of(scores, score), _MOST_DOTS)
    return Curve(f"evaluation {score}", 1, line, dots=line)


def overlaid_curve(
    label: str, style: int, series: Sequence[Step] | Sequence[Evaluated], score: str
) -> Curve:
    line = means(points_of(series, score), _MOST_DOTS)
    return Curve(label, style, line, dots=line[-1:])


def build_chart(
    curves: Sequence[Curve], planned_steps: int = 0, *, from_zero: bool = False
) -> Chart | None:
    drawn = [curve for curve in curves if curve.line]
    points = [point for curve in drawn for point in (*curve.line, *curve.spread)]
    if not points:
        return None
    reached, losses = max(update for update, _ in points), [loss for _, loss in points]
    losses += [0] if from_zero else []
    # The axis doubles as a long run goes on, or its first hour would be a sliver.
    last = max(planned_steps, reached, 1)
    while last / 2 >= max(reached, 50):
        last /= 2
    gap = max(_round_gap(last / (_TICKS + 2)), 1)
    across = [gap * index for index in range(int(last // gap) + 1)]
    return Chart(drawn, across, _ticks(min(losses), max(losses)), last)


def percent_chart(curves: Sequence[Curve]) -> Chart:
    heights = [height for curve in curves for _, height in curve.line]
    up = _ticks(min(heights), max(heights))
    return Chart(curves, range(0, 101, 20), up, 100, in_percent=True)


def means(points: Sequence[Point], most: int) -> list[Point]:
    return [
        (_middle(group), sum(loss for _, loss in group) / len(group))
        for group in _cut(points, most)
    ]


def points_of(series: Sequence[Step] | Sequence[Evaluated], score: str) -> list[Point]:
    scores = ((each.step, score_of(each, score)) for each in series)
    return [(step, value) for step, value in scores if value is not None and math.isfinite(value)]


def _width(points: Sequence[Point], most: int) -> int:
    return max(1, math.ceil(len(points) / most))


def _cut(points: Sequence[Point], most: int) -> list[Sequence[Point]]:
    width = _width(points, most)
    return [points[start : start + width] for start in range(0, len(points), width)]


def _middle(group: Sequence[Point]) -> float:
    return (group[0][0] + group[-1][0]) / 2


def _round_gap(least: float) -> float:
    gaps = (
        lead * 10.0**power for power in count(math.floor(math.log10(least))) for lead in (1, 2, 5)
    )
    return next(gap for gap in gaps if gap >= least)


def _ticks(low: float, high: float) -> list[float]:
    gap = _round_gap(max(high - low, abs(high) / 100, 1e-6) / _TICKS)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]

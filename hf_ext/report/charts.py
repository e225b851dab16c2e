"""Line charts as percentages of their box, so that the page can stretch the lines and leave the text its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

Point = tuple[float, float]
MOST_POINTS = 400


@dataclass(frozen=True)
class Line:
    label: str
    color: int
    points: list[Point]  # (step, value)
    held_out: bool = False


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Chart:
    """Drawn as percentages of its box, so that the page can stretch the lines and leave the text its size."""

    title: str
    lines: list[Line]
    x: Axis
    y: Axis


def chart(title: str, lines: Sequence[Line], steps: int) -> Chart | None:
    """None when there is nothing to draw."""
    drawn = [replace(line, points=thinned(line.points)) for line in lines if line.points]
    if not drawn:
        return None
    values = [value for line in drawn for _, value in line.points]
    # A loss that falls from 2.1 to 1.9 would look flat on an axis that starts at zero.
    low = min(values) if title == "Loss" and min(values) < max(values) else min(0, *values)
    ticks = round_ticks(low, max(values) if max(values) > low else low + max(1, -low))
    steps = max(steps, 1)
    x = Axis(0, steps, [tick for tick in round_ticks(0, steps) if tick <= steps and tick == int(tick)])
    return Chart(title, drawn, x, Axis(ticks[0], ticks[-1], ticks))


def round_ticks(low: float, high: float) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten that cover the range in about five intervals."""
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [i * gap for i in range(math.floor(low / gap), math.ceil(round(high / gap, 9)) + 1)]


def thinned(points: list[Point]) -> list[Point]:
    """Means of neighbouring points, so that a run of a million steps makes a page of the same size."""
    size = math.ceil(len(points) / MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]

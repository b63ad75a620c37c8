"""Losses against steps, and the routers' figures beside them, as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape

from tiercel.charts.svg import grid_line, tick

MOST_POINTS = 600
MOST_MARKED_POINTS = 40
TREND_WINDOWS = 16
MARGIN = 0.04  # Of the range of losses, above and below it.
FINEST_LOSS = 1e-4
WIDTH, HEIGHT = 720, 400
LEFT, RIGHT, TOP, BOTTOM = 64, 696, 44, 352
COLUMN_WIDTH, PLOT_GAP = 220, 40  # Of the small plots beside the losses.
COLOURS = ("#2563eb", "#d9480f")
OPENING = (
    f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
    'font-family="sans-serif" font-size="13" fill="#333" stroke-linejoin="round">'
    "<title>Loss by step</title>"
)
"""It tells Tiercel's charts, of earlier releases too, from the user's."""

Point = tuple[float, float]


@dataclass
class Curve:
    """Averages ever longer runs of points, so that its size does not grow with the run's."""

    name: str
    latest: float = math.nan
    _sums: list[tuple[float, float, int]] = field(default_factory=list)
    _run_length: int = 1

    def add(self, step: int, loss: float) -> None:
        self.latest = loss
        if len(self._sums) == MOST_POINTS and self._sums[-1][2] == self._run_length:
            pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
            self._sums = [(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]
            self._run_length *= 2
        is_open = self._sums and self._sums[-1][2] < self._run_length
        steps, losses, count = self._sums.pop() if is_open else (0, 0, 0)
        self._sums.append((steps + step, losses + loss, count + 1))

    def points(self) -> list[Point]:
        return [(steps / count, losses / count) for steps, losses, count in self._sums]


@dataclass(frozen=True)
class _Frame:
    """Where a plot lies in the chart."""

    left: int
    right: int
    top: int
    bottom: int
    most_ticks: int = 8


def draw(losses: Sequence[Curve], beside: Sequence[Curve] = ()) -> str:
    """Each curve `beside` the losses that has points gets a small plot of its own."""
    beside = [curve for curve in beside if curve.points()]
    frame = _Frame(LEFT, RIGHT - COLUMN_WIDTH * bool(beside), TOP, BOTTOM)
    steps = [step for curve in (*losses, *beside) for step, _ in curve.points()]
    last_step = max([1, *steps])
    losses = [curve for curve in losses if curve.points()]
    parts = [
        OPENING,
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        f'<text x="{LEFT}" y="24" font-weight="bold">Loss</text>',
        *_plot(losses, frame, last_step),
        *_step_axis(frame, last_step),
    ]
    for index, curve in enumerate(losses):
        left = LEFT + 70 + 180 * index
        parts.append(
            f'<path d="M{left} 20h18" {_pen(index)}/>'
            f'<text x="{left + 24}" y="24">{escape(curve.name)} {curve.latest:#.5g}</text>'
        )
    for index, curve in enumerate(beside):
        pitch = (BOTTOM - TOP + PLOT_GAP) // len(beside)
        top = TOP + pitch * index
        small = _Frame(frame.right + LEFT, RIGHT, top, top + pitch - PLOT_GAP, most_ticks=4)
        parts.append(
            f'<text x="{small.left}" y="{top - 10}">{escape(curve.name)} {curve.latest:.4g}</text>'
        )
        parts += _plot([curve], small, last_step)
        if curve is beside[-1]:
            parts += _step_axis(small, last_step)
    return "\n".join([*parts, "</svg>\n"])


def _pen(index: int) -> str:
    return f'fill="none" stroke="{COLOURS[index]}" stroke-width="2"'


def _x(frame: _Frame, share: float) -> str:
    return f"{frame.left + (frame.right - frame.left) * share:.1f}"


def _step_axis(frame: _Frame, last_step: float) -> list[str]:
    middle = (frame.left + frame.right) // 2
    return [f'<text x="{middle}" y="{HEIGHT - 10}" text-anchor="middle">step</text>'] + [
        tick(_x(frame, step / last_step), frame.bottom, label)
        for step, label in ticks(0, last_step, 1, frame.most_ticks)
    ]


def _plot(curves: Sequence[Curve], frame: _Frame, last_step: float) -> list[str]:
    values = [value for curve in curves for _, value in curve.points()] or [0]
    low, high = min(values), max(values)
    margin = max(MARGIN * (high - low), FINEST_LOSS, abs(high) * 1e-5)
    levels = ticks(max(low - margin, min(low, 0)), high + margin, FINEST_LOSS, frame.most_ticks)
    low, high = low - margin, high + margin

    def y(value: float) -> str:
        return f"{frame.bottom - (frame.bottom - frame.top) * (value - low) / (high - low):.1f}"

    def line(points: list[Point]) -> str:
        return " ".join(f"{_x(frame, step / last_step)},{y(value)}" for step, value in points)

    parts = [f'<path d="M{frame.left} {frame.bottom}H{frame.right}" stroke="#999"/>']
    parts += [grid_line(frame.left, frame.right, y(at), label) for at, label in levels]
    for index, curve in enumerate(curves):
        points, pen = curve.points(), _pen(index)
        crowded = len(points) > MOST_MARKED_POINTS
        parts.append(f'<polyline points="{line(points)}" {pen} opacity="{0.2 if crowded else 1}"/>')
        if crowded:
            parts.append(f'<path d="M{line(_trend(points))}" {pen}/>')
        else:
            parts += [
                f'<circle cx="{_x(frame, step / last_step)}" cy="{y(value)}" r="3" '
                f'fill="{COLOURS[index]}"/>'
                for step, value in points
            ]
    return parts


def _trend(points: list[Point]) -> list[Point]:
    """A moving average. Its window is narrower at the start, where the loss falls fast."""
    trend = []
    for middle in range(len(points)):
        reach = min(middle, len(points) // (2 * TREND_WINDOWS))
        steps, losses = zip(*points[middle - reach : middle + reach + 1], strict=True)
        trend.append((sum(steps) / len(steps), sum(losses) / len(losses)))
    return trend


def ticks(low: float, high: float, finest: float, most: int = 8) -> list[tuple[float, str]]:
    """Round numbers within the range, with labels that all have as many decimals."""
    rough = max((high - low) / most, finest)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    style = f",.{max(0, -math.floor(math.log10(gap) + 1e-9))}f" if high < 1e7 else ".3g"
    values = (gap * index for index in range(math.ceil(low / gap), math.floor(high / gap) + 1))
    return [(value, format(value, style)) for value in values]

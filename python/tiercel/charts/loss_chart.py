"""Losses against steps, as SVG."""

import math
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


def draw(curves: list[Curve]) -> str:
    points = [point for curve in curves for point in curve.points()] or [(1, 0)]
    last_step = max(1, *(step for step, _ in points))
    low, high = min(loss for _, loss in points), max(loss for _, loss in points)
    margin = max(MARGIN * (high - low), FINEST_LOSS, abs(high) * 1e-5)
    low, high = low - margin, high + margin

    def x(step: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * step / last_step:.1f}"

    def y(loss: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (loss - low) / (high - low):.1f}"

    def line(points: list[Point]) -> str:
        return " ".join(f"{x(step)},{y(loss)}" for step, loss in points)

    parts = [
        OPENING,
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        f'<text x="{LEFT}" y="24" font-weight="bold">Loss</text>',
        f'<text x="{(LEFT + RIGHT) // 2}" y="{HEIGHT - 10}" text-anchor="middle">step</text>',
        f'<path d="M{LEFT} {BOTTOM}H{RIGHT}" stroke="#999"/>',
    ]
    parts += [grid_line(LEFT, RIGHT, y(at), label) for at, label in ticks(low, high, FINEST_LOSS)]
    parts += [tick(x(step), BOTTOM, label) for step, label in ticks(0, last_step, finest=1)]
    for index, curve in enumerate(curve for curve in curves if curve.points()):
        points, left = curve.points(), LEFT + 70 + 180 * index
        pen = f'fill="none" stroke="{COLOURS[index]}" stroke-width="2"'
        crowded = len(points) > MOST_MARKED_POINTS
        parts.append(
            f'<path d="M{left} 20h18" {pen}/>'
            f'<text x="{left + 24}" y="24">{escape(curve.name)} {curve.latest:#.5g}</text>'
            f'<polyline points="{line(points)}" {pen} opacity="{0.2 if crowded else 1}"/>'
        )
        if crowded:
            parts.append(f'<path d="M{line(_trend(points))}" {pen}/>')
        else:
            parts += [
                f'<circle cx="{x(step)}" cy="{y(loss)}" r="3" fill="{COLOURS[index]}"/>'
                for step, loss in points
            ]
    return "\n".join([*parts, "</svg>\n"])


def _trend(points: list[Point]) -> list[Point]:
    """A moving average. Its window is narrower at the start, where the loss falls fast."""
    trend = []
    for middle in range(len(points)):
        reach = min(middle, len(points) // (2 * TREND_WINDOWS))
        steps, losses = zip(*points[middle - reach : middle + reach + 1], strict=True)
        trend.append((sum(steps) / len(steps), sum(losses) / len(losses)))
    return trend


def ticks(low: float, high: float, finest: float) -> list[tuple[float, str]]:
    """Round numbers within the range, with labels that all have as many decimals."""
    rough = max((high - low) / 8, finest)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    style = f",.{max(0, -math.floor(math.log10(gap) + 1e-9))}f" if high < 1e7 else ".3g"
    values = (gap * index for index in range(math.ceil(low / gap), math.floor(high / gap) + 1))
    return [(value, format(value, style)) for value in values]

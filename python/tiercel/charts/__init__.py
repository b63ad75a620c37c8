"""A run's TensorBoard log and loss chart. Both are views of metrics.jsonl, made again from it."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tiercel.charts.events import EventFile
from tiercel.charts.loss_chart import Curve, draw

REFRESH_SECONDS = 10.0
SCALARS = {
    "loss": "train/loss",
    "grad_norm": "train/grad_norm",
    "lr": "train/learning_rate",
    "eval_loss": "eval/loss",
    "router_loss": "experts/router_loss",
    "busiest_expert": "experts/busiest_expert",
    "unused_experts": "experts/unused_experts",
    "seconds": "speed/seconds",
    "predicted_seconds": "speed/predicted_seconds",
    "tokens_per_second": "speed/tokens_per_second",
    "bytes_read": "storage/bytes_read",
    "bytes_written": "storage/bytes_written",
}


class RunCharts:
    """Touches nothing until the run has taken a step, and never fails a run.

    After a failure both views are made anew, as soon as that works.
    """

    def __init__(self, out: Path, warn: Callable[[str], None]) -> None:
        self._out = out
        self._warn = warn
        self._views: _Views | None = None
        self._refreshed_at = -math.inf
        self._has_warned = False

    def stepped(self) -> None:
        if time.monotonic() - self._refreshed_at >= REFRESH_SECONDS:
            self._refresh()

    def close(self) -> None:
        if self._refreshed_at > -math.inf:
            self._refresh()

    def _refresh(self) -> None:
        metrics = self._out / "metrics.jsonl"
        try:
            # A run that fails to replace a model puts that model's metrics back.
            if not self._views or self._views.inode != metrics.stat().st_ino:
                self._views = _Views(metrics)
            self._views.catch_up()
        except (OSError, ValueError) as error:
            self._views = None
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"loss.svg and the TensorBoard log in {self._out} lag behind: {error}")
        self._refreshed_at = time.monotonic()


class _Views:
    def __init__(self, metrics: Path) -> None:
        self.inode = metrics.stat().st_ino
        self._metrics = metrics
        self._offset = 0
        self._events = EventFile(metrics.with_name("tensorboard"))
        self._losses = {"loss": Curve("training"), "eval_loss": Curve("held out")}
        self._routers = {
            "router_loss": Curve("Router loss"),
            "busiest_expert": Curve("Busiest expert"),
            "unused_experts": Curve("Unused experts"),
        }
        self._curves = self._losses | self._routers
        # Lines have no clock, so the last is taken to be of now.
        with metrics.open("rb") as lines:
            self._clock = time.time() - sum(_duration(_numbers(line)) for line in lines)

    def catch_up(self) -> None:
        with self._metrics.open("rb") as lines, self._events.appending() as add_event:
            lines.seek(self._offset)
            for line in lines:
                if not line.endswith(b"\n"):  # The rest is still to come.
                    break
                self._offset += len(line)
                figures = _numbers(line)
                if "step" not in figures:
                    continue
                step, seconds = int(figures["step"]), figures.get("seconds", 0)
                if (initial := figures.get("initial_eval_loss")) is not None:
                    add_event(0, self._clock, {SCALARS["eval_loss"]: initial})
                    self._curves["eval_loss"].add(0, initial)
                self._clock += _duration(figures)
                if seconds > 0:
                    figures["tokens_per_second"] = figures.get("tokens", 0) / seconds
                scalars = {tag: figures[key] for key, tag in SCALARS.items() if key in figures}
                add_event(step, self._clock, scalars)
                for key in self._curves.keys() & figures:
                    self._curves[key].add(step, figures[key])
        draft = self._metrics.with_name(".loss.svg")
        try:
            draft.write_text(draw([*self._losses.values()], [*self._routers.values()]))
            draft.replace(draft.with_name("loss.svg"))
        finally:
            draft.unlink(missing_ok=True)


def _duration(figures: dict[str, float]) -> float:
    return figures.get("seconds", 0) + figures.get("eval_seconds", 0)


def _numbers(line: bytes) -> dict[str, float]:
    fields: dict[str, Any] = json.loads(line) if line.endswith(b"}\n") else {}
    return {
        name: value
        for name, value in fields.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }

"""Puts the events of an evaluation or a generation into words."""

import math
import time

from tiercel._engine import Evaluation, RunPlan, format_bytes
from tiercel.console.display import Status
from tiercel.eval_result import EvalResult
from tiercel.reporting.reporter import Reporter, counted, describe_parameters

LOG_SECONDS = 10.0


class InferenceReporter:
    """The engine's observer. What it does not word differently goes to `reporter`."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._logged_at = time.monotonic()

    def warning(self, message: str) -> None:
        self._reporter.warning(message)

    def planned(self, plan: RunPlan) -> None:
        self._reporter.display.say(describe_plan(plan))

    def progress(self, phase: str, fraction: float) -> None:
        if phase == "generating":  # The text is its own progress, and a bar would cut into it.
            self._reporter.display.show(None)
            return
        self._reporter.progress(phase, fraction)
        if time.monotonic() - self._logged_at >= LOG_SECONDS:
            self._logged_at = time.monotonic()
            self._reporter.display.log(Status(phase, fraction, f"{fraction:.0%}"))

    def evaluated(self, evaluation: Evaluation) -> None:
        self._reporter.evaluation = EvalResult.of(evaluation)


def describe_plan(plan: RunPlan) -> str:
    weights = plan.placement[0]
    places = {
        "on the GPU": weights.device_bytes,
        "in memory": weights.memory_bytes,
        "on storage": weights.storage_bytes,
    }
    processors = counted(plan.threads, "thread")
    if (ranks := math.prod(plan.grid)) > 1:
        processors = f"{ranks} ranks of {processors}"
    lines = [
        f"Model    {plan.family}, {describe_parameters(plan.parameters, plan.active_parameters)}",
        f"Device   {plan.device}; {processors}",
        f"Memory   at most {format_bytes(plan.peak_memory_bytes)} of a budget of "
        f"{format_bytes(plan.memory_budget_bytes)}",
        "Weights  "
        + ", ".join(f"{format_bytes(size)} {place}" for place, size in places.items() if size),
    ]
    return "\n".join(lines + [f"Path     {path.name}: {path.share:.0%}" for path in plan.paths])

"""Puts the events of a training run into words. The other jobs' reporters extend it."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tiercel._engine import Evaluation, RunEnd, RunPlan, StepMetrics, format_bytes
from tiercel.charts import RunCharts
from tiercel.console.display import Display, Status
from tiercel.console.stopping import Ending, StopSignals
from tiercel.eval_result import EvalResult
from tiercel.s3.traffic import describe_traffic

RECENT_STEPS = 20
LOG_SECONDS = 1.0


class Reporter:
    """The engine's observer."""

    def __init__(self, display: Display, stops: StopSignals | None = None) -> None:
        self.display = display
        self.stops = stops or StopSignals()
        self.ending = Ending()
        self.step = 0
        self.loss = math.nan
        self.routers: dict[str, float] = {}  # The last step's, named as in metrics.jsonl.
        self.evaluation: EvalResult | None = None
        self.plan_json = ""  # From a job that only plans.
        self._steps = 0
        self._offloads = False
        self._recent: deque[StepMetrics] = deque(maxlen=RECENT_STEPS)
        self._training = Status("Training", 0)
        self._logged_at = -math.inf
        self._charts: RunCharts | None = None
        self._step_seconds = 0.0
        self._is_stopping = False

    @contextmanager
    def charting(self, out: Path) -> Iterator[None]:
        """Around the engine's run, in the process that writes metrics.jsonl."""
        self._charts = RunCharts(out, self.warning)
        try:
            yield
        finally:
            self._charts.close()

    def warning(self, message: str) -> None:
        self.display.say(f"warning: {message}")

    def planned(self, plan: RunPlan) -> None:
        self._steps = plan.steps
        self._offloads = bool(plan.paths)
        self._step_seconds = plan.step_seconds
        self.display.say(describe_plan(plan))

    def note(self, message: str) -> None:
        self.display.say(message)

    def started(self, step: int) -> None:
        self.step = step
        self.stops.is_training = True
        left = format_duration((self._steps - step) * self._step_seconds)
        self._training = Status(f"step {step}/{self._steps}", 0, f"about {left} left")

    def stop_request(self) -> int:
        self.stops.insist()
        return self.stops.received

    def saved(self, folder: str) -> None:
        self.display.say(f"Checkpoint {folder} is saved.")

    def ended(self, end: RunEnd) -> None:
        self.step, self.loss = end.step, end.loss
        self.ending = Ending(end.stop_request, end.out_of_time, end.had_finished)
        if self.stops.received and not (end.stop_request or end.out_of_time):
            self.display.say("The run had reached its end, and the model is saved.")

    def progress(self, phase: str, fraction: float) -> None:
        if self.stops.received and not self._is_stopping:
            self._is_stopping = True
            self.display.say("Saving, and then stopping. Ctrl-C now exits without saving.")
        if phase == "training":
            done = (self.step + fraction) / max(self._steps, 1)
            self.display.show(replace(self._training, fraction=done))
        else:
            self.display.show(Status(phase, fraction, f"{fraction:.0%}" if fraction else ""))

    def evaluated(self, evaluation: Evaluation) -> None:
        self.evaluation = EvalResult.of(evaluation)
        self.display.say(f"step {self.step}/{self._steps}  held-out {self.evaluation}")

    def stepped(self, metrics: StepMetrics) -> None:
        self.step, self.loss = metrics.step, metrics.loss
        if routers := metrics.routers:
            self.routers = {
                "router_loss": routers.loss,
                "busiest_expert": routers.busiest,
                "unused_experts": routers.unused,
            }
        self._recent.append(metrics)
        if self._charts:
            self._charts.stepped()
        seconds = max(sum(step.seconds for step in self._recent), 1e-9)
        tokens_per_second = sum(step.tokens for step in self._recent) / seconds
        left = format_duration((self._steps - self.step) * seconds / len(self._recent))
        self._training = Status(
            f"step {self.step}/{self._steps}",
            self.step / self._steps,
            f"loss {self.loss:.4f}  {tokens_per_second:,.0f} tokens/s  {left} left",
            tuple(
                f"{path.name}: read {format_rate(path.bytes_read / metrics.seconds)}, "
                f"write {format_rate(path.bytes_written / metrics.seconds)}"
                for path in metrics.paths
                if self._offloads
            ),
        )
        if self.step == self._steps or time.monotonic() - self._logged_at >= LOG_SECONDS:
            self._logged_at = time.monotonic()
            self.display.show(self._training)
            self.display.log(self._training)


def describe_parameters(total: int, active: int) -> str:
    return f"{total:,} parameters" + f" ({active:,} active for a token)" * (active < total)


def describe_experts(layout: str, grid: Sequence[int]) -> str:
    if layout == "gathered":
        return f"gathered from the {grid[2]} ranks of Z"
    return f"in place on the {grid[2]} ranks of Z, which exchange tokens"


def describe_batching(micro_batch: int, group: int, groups: int) -> str:
    return f"micro-batch {micro_batch}" + f", {groups:,} groups of {group}" * (groups > 1)


def describe_router_loss(weight: float, defaults: list[str]) -> str:
    if "router_loss" not in defaults:
        source = "from --router-loss"
    elif weight:
        source = "from config.json's router_aux_loss_coef"
    else:
        source = "since config.json asks for none; --router-loss sets one"
    return f"load-balancing loss of weight {weight:g}, {source}"


def describe_plan(plan: RunPlan) -> str:
    processors = counted(plan.threads, "thread")
    if (ranks := math.prod(plan.grid)) > 1:
        processors = f"{ranks} ranks of {processors} on grid {','.join(map(str, plan.grid))}"
    parameters = describe_parameters(plan.parameters, plan.active_parameters)
    adapter = f", frozen; an adapter of {plan.adapter_parameters:,}" * bool(plan.adapter_parameters)
    lines = [
        f"Model    {plan.family}, {parameters}{adapter}",
        f"Run      {counted(plan.steps, 'step')} of {plan.batch_size} x {plan.seq_len} tokens, "
        f"{processors}",
        f"         {describe_batching(plan.micro_batch, plan.group, plan.groups)}, "
        f"{plan.recomputed_layers} of {plan.layers} layers recomputed",
        *(
            f"{'' if index else 'Chosen':<9}{line}"
            for index, line in enumerate(plan.default_reasons)
        ),
        *(
            [f"Routers  {describe_router_loss(plan.router_loss, plan.defaults)}"]
            if plan.router_loss is not None
            else []
        ),
        *([f"Experts  {describe_experts(plan.experts, plan.grid)}"] if plan.experts else []),
        f"Memory   at most {format_bytes(plan.peak_memory_bytes)} of a budget of "
        f"{format_bytes(plan.memory_budget_bytes)}",
        f"Device   {plan.device}",
        *([f"         attention: {plan.attention}"] if plan.attention else []),
        *describe_placement(plan),
    ]
    lines += [
        f"Path     {path.name}: {path.share:.0%}, read {format_rate(path.read_bytes_per_second)}, "
        f"write {format_rate(path.write_bytes_per_second)}"
        for path in plan.paths
    ]
    for path in plan.paths:
        if (s3 := path.s3).write_bytes:
            figures = s3.write_bytes, s3.write_requests, s3.read_bytes, s3.read_requests
            for index, line in enumerate(describe_traffic(path.name, *figures)):
                lines.append(f"{'' if index else 'S3':<9}{line}")
    if plan.paths:
        lines.append(
            f"Writes   {format_terabytes(plan.run_write_bytes)} to storage over the run\n"
            "         SSDs wear out; more --memory writes less"
        )
    else:
        lines.append("Writes   no scratch: all state fits in memory")
    return "\n".join(lines)


def describe_placement(plan: RunPlan) -> list[str]:
    columns = {
        "on the GPU": [state.device_bytes for state in plan.placement],
        "in memory": [state.memory_bytes for state in plan.placement],
        "on storage": [state.storage_bytes for state in plan.placement],
    }
    if not plan.device_arena_bytes:
        del columns["on the GPU"]
    return [f"{'State':<20}" + "".join(f"{title:>12}" for title in columns)] + [
        f"         {state.name:<11}" + "".join(f"{format_bytes(size):>12}" for size in sizes)
        for state, *sizes in zip(plan.placement, *columns.values(), strict=True)
    ]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e6:,.0f} MB/s"


def format_terabytes(count: int) -> str:
    """The unit in which an SSD's endurance is rated."""
    terabytes = count / 1e12
    if terabytes >= 1:
        return f"{terabytes:,.1f} TB"
    return f"{format_bytes(count)} ({terabytes:.3f} TB)"


def format_duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole_seconds:02}"

"""A plan as one HTML page, with no scripts and nothing to fetch."""

from typing import Any

from tiercel.charts.page import figure, key_figures, opening, safe, table
from tiercel.planning import step_charts, text

TITLE = "Training plan for "
OPENING = opening(TITLE).partition("</title>")[0]
"""It tells Tiercel's pages, of earlier releases too, from the user's."""


def render(model: str, plan: text.Plan, charts: dict[str, Any]) -> str:
    figures = {
        "A step": text.format_time(plan["step_seconds"]),
        f"{plan['steps']:,} steps": text.format_time(plan["run_seconds"]),
        "Arithmetic": text.format_flops(plan["flops_per_second"]),
        "Bottleneck": text.RESOURCES[plan["bottleneck"]].removeprefix("the "),
    }
    parts = [
        opening(TITLE + model),
        f'<p class="{"notice" if plan["cluster"] else ""}">{safe(text.headline(plan))}</p>',
        key_figures(figures),
        "<table>",
        *(f"<tr><th>{label}<td>{safe(value)}" for label, value in text.facts(plan)),
        "</table><h2>One step</h2>",
        "<p>The first rank's queues, as simulated. A bar is as tall as its queue is busy.</p>",
        *_groups_left_out(plan["groups"]),
        _figure(*step_charts.timeline(charts["timeline"], charts["seconds"])),
    ]
    for key, tier in (("device_memory", "GPU memory"), ("memory", "Host memory")):
        if charts[key]:
            parts += [
                f"<h2>{tier}</h2><p>What the first rank's arena holds during that step.</p>",
                _figure(*step_charts.memory(charts[key], charts["seconds"], tier)),
            ]
    return "\n".join([*parts, *map(table, text.tables(plan)), "</html>\n"])


def _groups_left_out(groups: int) -> list[str]:
    note = f"<p>Of its {groups:,} groups, the charts show the first, one more and the last.</p>"
    return [note] if groups > 3 else []


def _figure(svg: str, labels: list[str]) -> str:
    return figure(svg, {label: step_charts.COLOURS[label] for label in labels})

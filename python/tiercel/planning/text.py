"""A plan in words, for the terminal and for the page."""

import math
from typing import Any

from tiercel._engine import format_bytes
from tiercel.reporting.reporter import (
    counted,
    describe_batching,
    describe_experts,
    describe_parameters,
    describe_router_loss,
    format_rate,
    format_terabytes,
)
from tiercel.s3.traffic import describe_traffic

Plan = dict[str, Any]
Table = list[list[str]]
"""Its first row has the headings."""

RESOURCES = {
    "cpu": "the CPU",
    "gpu": "the GPU",
    "gpu_link": "the link to the GPU",
    "storage": "storage",
    "network": "the links between ranks",
}
TIERS = {"device_bytes": "on the GPU", "memory_bytes": "in memory", "storage_bytes": "on storage"}


def describe(plan: Plan) -> str:
    lines = [headline(plan), ""]
    lines += [f"{label:<12}{text}" for label, text in facts(plan)]
    for table in tables(plan):
        lines += ["", *_aligned(table)]
    return "\n".join(lines)


def headline(plan: Plan) -> str:
    if plan["cluster"] is None:
        return "Planned for this machine, from its measured profile."
    return f"A prediction for {plan['cluster']}, from its description. Nothing was measured."


def facts(plan: Plan) -> list[tuple[str, str]]:
    parameters = describe_parameters(plan["parameters"], plan["active_parameters"])
    model = f"{plan['family']}, {parameters}"
    if plan["adapter_parameters"]:
        model += f", frozen, and {plan['adapter_parameters']:,} in adapters"
    tokens_per_second = plan["step_tokens"] / plan["step_seconds"]
    rows = [
        ("Model", model),
        ("Processors", _processors(plan)),
        *([("Attention", plan["attention"])] if "attention" in plan else []),
        (
            "Step",
            f"{format_time(plan['step_seconds'])} for {plan['batch_size']:,} x {plan['seq_len']:,} "
            f"tokens: {tokens_per_second:,.0f} tokens/s, {format_flops(plan['flops_per_second'])}",
        ),
        ("Run", f"{format_time(plan['run_seconds'])} for {counted(plan['steps'], 'step')}"),
        *(("" if index else "Chosen", line) for index, line in enumerate(plan["default_reasons"])),
        *(
            [("Routers", describe_router_loss(plan["router_loss"], plan["defaults"]))]
            if "router_loss" in plan
            else []
        ),
        ("Bottleneck", _bottleneck(plan)),
        *([("", _larger_batch(plan))] if "larger_batch" in plan else []),
        *(("" if index else "Recipe", line) for index, line in enumerate(_recipe(plan))),
        *(
            [("Experts", describe_experts(plan["experts"], plan["grid"]))]
            if "experts" in plan
            else []
        ),
        ("Memory", _memory(plan)),
    ]
    rows += [
        (
            "Path",
            f"{path['name']}: {path['share']:.0%}"
            f", read {format_rate(path['read_bytes_per_second'])}"
            f", write {format_rate(path['write_bytes_per_second'])}"
            f", mixed {format_rate(path['mixed_bytes_per_second'])}"
            + (" for each rank" if math.prod(plan["grid"]) > 1 else ""),
        )
        for path in plan["paths"]
    ]
    for path in plan["paths"]:
        if "s3" in path:
            lines = describe_traffic(path["name"], **path["s3"])
            rows += [("" if index else "S3", line) for index, line in enumerate(lines)]
    if plan["paths"]:
        rows.append(("Writes", f"{format_terabytes(plan['run_write_bytes'])} over the run"))
    return rows


def tables(plan: Plan) -> list[Table]:
    tiers = [tier for tier in TIERS if tier != "device_bytes" or plan["device_arena_bytes"]]
    state = [["State", *(TIERS[tier] for tier in tiers)]] + [
        [name, *(format_bytes(sizes[tier]) for tier in tiers)]
        for name, sizes in plan["placement"].items()
    ]
    runners_up = [["Runners-up", "speed", "a step"]] + [
        [
            one["change"],
            f"{one['speedup']:.2f}x",
            format_time(plan["step_seconds"] / one["speedup"]),
        ]
        for one in plan["runners_up"]
    ]
    advice = [["What would help", "speed", "time saved", "writes saved", ""]] + [
        [
            one["change"],
            f"{one['speedup']:.2f}x",
            format_time(3600 * one["hours_saved"]) if one["speedup"] >= 1.005 else "",
            f"{one['write_bytes_saved'] / 1e12:,.2f} TB" if one["write_bytes_saved"] >= 5e9 else "",
            one["caveat"],
        ]
        for one in plan["advice"]
    ]
    return [_without_empty_columns(table) for table in (state, runners_up, advice) if table[1:]]


def format_time(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= (2 * size if size > 1 else 0.1):
            count = seconds / size
            return f"{count:,.{2 if count < 10 else 1 if count < 100 else 0}f} {unit}"
    return f"{1000 * seconds:.3g} ms"


def format_flops(flops_per_second: float) -> str:
    power = min(max(int(math.log10(max(flops_per_second, 1)) // 3), 2), 6)
    return f"{flops_per_second / 1000**power:,.1f} {'MGTPE'[power - 2]}flop/s"


def _processors(plan: Plan) -> str:
    each = plan["device"].partition(", because")[0]
    if plan["threads"]:
        each += f", {counted(plan['threads'], 'thread')}"
    if (ranks := math.prod(plan["grid"])) == 1:
        return str(each)
    return f"{ranks:,} ranks on grid {','.join(map(str, plan['grid']))}, each: {each}"


def _bottleneck(plan: Plan) -> str:
    total = sum(plan["critical_seconds"].values())
    parts = sorted(plan["critical_seconds"].items(), key=lambda part: -part[1])
    first, *rest = (
        f"{RESOURCES[name]} ({seconds / total:.0%}"
        for name, seconds in parts
        if seconds >= total / 200
    )
    return f"{first} of the critical path)" + "".join(f", then {part})" for part in rest)


def _larger_batch(plan: Plan) -> str:
    batch = plan["larger_batch"]
    option, speed = f"--batch-size {batch['batch_size']}", f"at {batch['speedup']:.2f}x the speed"
    waiting = f"waiting for {batch['waiting_share']:.0%} of a step"
    if batch["hides_traffic"]:
        return f"{option} would hide the traffic, {speed} and {waiting}"
    text = "no batch was found that hides the traffic"
    if batch["batch_size"] == plan["batch_size"]:
        return text
    return f"{text}: {option} runs {speed}, still {waiting}"


def _recipe(plan: Plan) -> list[str]:
    recipe, layers = plan["recipe"], plan["layers"]
    recomputed = [f"{recipe['recomputed_layers']} of {counted(layers, 'layer')}"]
    if recipe["other_layers_keep"] == "projections" and recipe["recomputed_layers"] < layers:
        recomputed.append("norms and activation functions")
    if not recipe["keeps_logits"]:
        recomputed.append("logits")
    first = describe_batching(plan["micro_batch"], plan["group"], plan["groups"])
    first += f", chunks of up to {format_bytes(plan['chunk_bytes'])}"
    for key, tier in (("prefetch_bytes", "storage"), ("device_prefetch_bytes", "the host")):
        if recipe[key]:
            first += f", {format_bytes(recipe[key])} ahead from {tier}"
    lines = [first, f"recomputed: {'; '.join(recomputed)}"]
    if plan["grid"][2] > 1:
        lines.append(f"{layers - recipe['regathered_layers']} layers keep their gathered weights")
    if plan["device_arena_bytes"]:
        lines.append(f"the CPU does {recipe['cpu_update_share']:.0%} of the updates")
    return lines


def _memory(plan: Plan) -> str:
    text = (
        f"at most {format_bytes(plan['peak_memory_bytes'])} of a host's budget of "
        f"{format_bytes(plan['memory_budget_bytes'])}"
    )
    if plan["device_arena_bytes"]:
        text += f", and an arena of {format_bytes(plan['device_arena_bytes'])} on each GPU"
    return text


def _without_empty_columns(table: Table) -> Table:
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def _aligned(table: Table) -> list[str]:
    """Figures stand to the right, and words to the left. A column of words has no heading."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for index, (name, *cells) in enumerate(table):
        line = f"{'  ' if index else ''}{name}".ljust(widths[0] + 2)
        for cell, heading, width in zip(cells, table[0][1:], widths[1:], strict=True):
            line += "   " + (cell.rjust(width) if heading else cell)
        lines.append(line.rstrip())
    return lines

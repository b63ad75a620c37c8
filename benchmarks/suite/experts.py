"""Mixtures of experts: a step beside PyTorch, and the grouped matmul beside the dense one."""

from dataclasses import replace
from statistics import median

from benchmarks import measurement, process
from benchmarks.bench import Bench, BenchmarkError
from benchmarks.engine import describe_cpu
from benchmarks.expert_shapes import EXPERTS
from benchmarks.peers.launch import Survey, call, run_peer
from benchmarks.report import Table
from benchmarks.shapes import Work
from benchmarks.suite.speed import Goal, PeerChoice, compare

# The others of `transformers` need a GPU, or choose among these.
IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")
LAYOUTS = {"nt": "Forward", "nn": "Input gradients", "tn": "Weights'"}
DENSE_ROWS = 2048
GROUPINGS = {
    "512 each": [512] * 4,
    "130, 1100, 290 and 528": [130, 1100, 290, 528],
    "2048 for one, none for three": [0, 2048, 0, 0],
    "About 128": [130, 90, 171, 121],
    "About 32": [33, 20, 45, 30],
    "About 8": [9, 5, 11, 7],
    "One for 8 of 32, as in decoding": [0, 1, 0, 0] * 8,
}


def beside_pytorch(bench: Bench) -> list[Table]:
    work = bench.sized(Work(EXPERTS, rows=4, row_length=512, steps=3))
    goal = Goal(0.7, 2) if describe_cpu()["native_bf16"] else Goal(0.8, 1.15)
    title = f"{work.shape.matmul_parameters / 1e6:.0f}M active parameters"
    return compare(bench, work, title, goal, _fastest_experts)


def _fastest_experts(bench: Bench, work: Work, survey: Survey) -> PeerChoice:
    """Tries each implementation in each hopeful precision, on one layer with all the tokens."""
    trial = replace(work, shape=replace(work.shape, layers=1, vocabulary=2048))
    seconds, outcomes = {}, []
    for precision in survey.trial_seconds:
        for experts in IMPLEMENTATIONS:
            name = f"{precision} with {experts}"
            try:
                turn = run_peer(bench, trial, name, "pytorch", precision=precision, experts=experts)
            except BenchmarkError as error:
                if "can't allocate memory" not in str(error):
                    raise
                outcomes.append(f"{name} runs out of memory")
            else:
                seconds[precision, experts] = measurement.step_seconds([turn])
                outcomes.append(f"{name} takes {seconds[precision, experts]:.2f} s")
    if not seconds:
        raise BenchmarkError("PyTorch's experts do not fit in this machine's free memory.")
    precision, experts = min(seconds, key=lambda choice: seconds[choice])
    return PeerChoice(
        f"PyTorch {precision} with {experts}",
        {"precision": precision, "experts": experts},
        f"In a trial on one layer, {', '.join(outcomes)}.",
    )


def grouped_matmuls(bench: Bench) -> list[Table]:
    side = 64 if bench.smoke else EXPERTS.hidden
    with bench.scratch() as folder:
        (answer,) = call(
            folder,
            "grouped_matmuls",
            library=bench.program("libmatmul_replay.so"),
            threads=len(process.usable_cores()),
            side=side,
            layouts=list(LAYOUTS),
            dense_rows=DENSE_ROWS,
            groupings=GROUPINGS,
            rounds=len(bench.rounds(15)),
        )
    bench.log.append(answer)
    rows = []
    for name, counts in {"dense": [DENSE_ROWS], **GROUPINGS}.items():
        row = {
            "Rows of the experts": f"A dense product of {DENSE_ROWS}" if name == "dense" else name
        }
        for layout, heading in LAYOUTS.items():
            rate = sum(counts) / median(answer[name][layout])
            share = rate * median(answer["dense"][layout]) / DENSE_ROWS
            row[heading] = f"{2 * side**2 * rate / 1e9:.0f} ({share:.0%})"
        read_bytes = 2 * side**2 * sum(count > 0 for count in counts)
        row["Weights read forward"] = f"{read_bytes / median(answer[name]['nt']) / 1e9:.1f} GB/s"
        rows.append(row)
    title = f"Grouped matmuls of bf16 with {describe_cpu()['instruction_set']}, in Gflop/s"
    return [Table(title, rows, f"Each expert is {side} x {side}. Shares are of the dense rate.")]

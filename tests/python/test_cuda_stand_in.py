"""`tiercel train --device cuda`, through the CUDA module on a stand-in for NVIDIA's libraries."""

import json
import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

import adapters
import families
import jobs
import tiercel
from measured import MIB, train_arguments
from ragged import RaggedCase
from reference import (
    FAMILIES,
    OPTIONS,
    Case,
    Run,
    assert_agree,
    load_model,
    make_records,
    read_metrics,
    write_records,
)
from wordy import greedy, make_wordy_model, words

STAND_IN = Path(__file__).parents[2] / "build/default/tests/cpp/cuda_stand_in/run"
pytestmark = pytest.mark.skipif(not STAND_IN.exists(), reason="needs the CUDA toolkit and NCCL")

# Emulating attention takes most of the time, so there are few heads and rows.
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
SHORT = {"steps": 4, "batch_size": 2}
SMALLEST = {"TIERCEL_ARENA": "smallest"}


@dataclass
class Job:
    """One command, which may be run again."""

    case: Case
    out: Path
    options: dict

    def command(self, **changes):
        options = OPTIONS | SHORT | {"device": "cuda", "out": self.out} | self.options | changes
        options = {name: value for name, value in options.items() if value is not None}
        arguments = train_arguments(self.case.model, self.case.data, **options)
        return [STAND_IN, *jobs.TIERCEL, *arguments]

    def environment(self, variables):
        """Lower-case names are the stand-in's settings."""
        self.report.unlink(missing_ok=True)
        variables = {"report": self.report, "log": self.log} | variables
        return {
            f"CUDA_STAND_IN_{name.upper()}" if name.islower() else name: str(value)
            for name, value in variables.items()
        }

    @property
    def report(self):
        return self.out.with_suffix(".report")

    @property
    def log(self):
        return self.out.with_suffix(".log")

    def totals(self):
        """What the stand-in has counted in each process."""
        return [json.loads(line) for line in self.report.read_text().splitlines()]

    def attempt(self, variables=None, **changes):
        result = jobs.run(self.command(**changes), **self.environment(variables or {}))
        assert not self.log.exists(), self.log.read_text()
        return result

    def train(self, variables=None, **changes):
        result = self.attempt(variables, **changes)
        assert result.returncode == 0, result.stderr
        assert len(self.totals()) == self.options.get("ranks", 1)
        for totals in self.totals():
            assert totals["contexts"] == 1 and totals["products"] > 0
            leaks = ("pinned_bytes", "unfreed_blocks", "undestroyed_objects")
            assert [totals[name] for name in leaks] == [0, 0, 0]
            assert totals["pageable_copies"] == 0
        return result

    def error(self, variables, **changes):
        result = self.attempt(variables, **changes)
        assert result.returncode != 0
        (line,) = (line for line in result.stderr.splitlines() if line.startswith("error:"))
        return line

    def checkpoint(self, step):
        return self.out / "checkpoints" / f"step-{step:06}"

    def bits(self):
        steps = [(step["loss"], step["grad_norm"]) for step in read_metrics(self.out)]
        return steps, (self.out / "model.safetensors").read_bytes()

    def beside(self, folder, **changes):
        return Job(self.case, folder / "out", self.options | changes)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case.make(tmp_path_factory.mktemp("case"), "qwen3", **FEW_HEADS)


@pytest.fixture(scope="module")
def alone(case, tmp_path_factory):
    """In bf16, with all its state on the GPU. The first run also makes the self-check."""
    options = {"precision": "bf16", "micro_batch": 1, "save_every": 2}
    job = Job(case, tmp_path_factory.mktemp("alone") / "out", options)
    job.train()
    return job


@pytest.fixture(scope="module")
def pair(case, tmp_path_factory):
    options = {"ranks": 2, "grid": "1,1,2,1", "save_every": 2}
    job = Job(case, tmp_path_factory.mktemp("pair") / "out", options)
    job.train()
    return job


def test_bf16_stays_near_pytorch(alone):
    run, reference = Run.read(alone.out), alone.case.reference(**SHORT)
    assert run.losses == pytest.approx(reference.losses, rel=2e-3)
    assert run.grad_norms == pytest.approx(reference.grad_norms, rel=2e-2)


def test_an_offloaded_run_trains_as_in_pytorch(case, tmp_path):
    job = Job(case, tmp_path / "out", {"offload": tmp_path / "scratch", "eval_data": case.data})
    job.train(SMALLEST)
    assert_agree(Run.read(job.out), case.reference(**SHORT))
    state_bytes = 3 * (case.model / "model.safetensors").stat().st_size
    assert job.totals()[0]["downloaded_bytes"] > SHORT["steps"] * state_bytes


@pytest.mark.parametrize("ranks", [1, 2])
def test_offloaded_groups_train_as_in_pytorch(case, tmp_path, ranks):
    # Three groups a step, of which the last is short.
    shape = {"steps": 3, "batch_size": 5 * ranks}
    options = {"micro_batch": 1, "group": 2, "offload": tmp_path / "scratch"}
    grid = {"ranks": ranks, "grid": f"1,1,{ranks},1"}
    job = Job(case, tmp_path / "out", shape | options | grid)
    job.train(SMALLEST)
    assert json.loads((job.out / "plan.json").read_text())["group"] == 2
    assert_agree(Run.read(job.out), case.reference(**shape))


def test_offloading_through_a_buffer_where_pinning_is_refused_gives_the_same_bits(alone, tmp_path):
    job = alone.beside(tmp_path, offload=tmp_path / "scratch")
    result = job.train(SMALLEST | {"pin_total": 16})
    assert "the system refused to pin" in result.stderr
    (totals,) = job.totals()
    assert totals["peak_pinned_bytes"] == 16 * MIB and totals["host_functions"] > 100
    assert job.bits() == alone.bits()


def test_packed_rows_on_fused_attention_train_as_on_the_cpu(tmp_path):
    case = Case.make(tmp_path, "mistral", head_dim=16, **FEW_HEADS)
    write_records(case.data, make_records(range(20, 120, 7)))
    options = {"precision": "bf16", "seq_len": 128, "offload": tmp_path / "scratch"}
    job = Job(case, tmp_path / "out", options)
    assert "attention: cuDNN" in job.train(SMALLEST).stderr
    on_cpu = OPTIONS | SHORT | options | {"device": "cpu", "out": tmp_path / "cpu"}
    tiercel.train(case.model, case.data, **on_cpu)
    run, expected = Run.read(job.out), Run.read(on_cpu["out"])
    assert run.losses == pytest.approx(expected.losses, rel=2e-3)
    assert run.grad_norms == pytest.approx(expected.grad_norms, rel=2e-2)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1), ("bf16", 100)])
def test_short_and_empty_rows_train_as_in_pytorch(tmp_path, precision, tolerance):
    # Rows take 256 or 384 of their 384 places, and the second step has an empty one.
    sizes = FEW_HEADS | {"head_dim": 16, "num_hidden_layers": 1}
    case = RaggedCase.make(tmp_path, "llama", 3, seq_len=384, **sizes)
    assert min(len(record["input_ids"]) for record in case.records) < 256
    options = {"steps": None, "epochs": 1, "seq_len": 384, "precision": precision}
    job = Job(case, tmp_path / "out", options | {"micro_batch": 1})
    job.train(SMALLEST)
    run, reference = Run.read(job.out), case.reference(SHORT["batch_size"])
    assert run.losses == pytest.approx(reference.losses, rel=2e-5 * tolerance)
    assert run.grad_norms == pytest.approx(reference.grad_norms, rel=2e-4 * tolerance)


def test_lora_trains_as_in_peft(case, tmp_path):
    adapter = adapters.make_adapter(tmp_path / "adapter", case.model, tokens=[7, 0, 1])
    job = Job(Case(adapter, case.data, case.records), tmp_path / "out", {"lora": 5})
    job.train()
    assert_agree(adapters.read_run(job.out), adapters.train_in_peft(case, adapter, **SHORT))


def assert_generates_as_transformers_does(model):
    (prompt,) = make_records([5])
    options = ["--device", "cuda", "--precision", "fp32", "--temperature", 0, "--max-tokens", 6]
    result = jobs.run(
        [STAND_IN, *jobs.TIERCEL, "generate", model, "--prompt", words(prompt), *options]
    )
    assert result.returncode == 0 and "CUDA stand-in:" not in result.stderr, result.stderr
    assert result.stdout.split() == words(greedy(load_model(model), prompt, 6)).split()


def test_generation_gives_the_tokens_of_transformers(tmp_path):
    settings = FAMILIES["llama"] | FEW_HEADS | {"head_dim": 16}
    assert_generates_as_transformers_does(make_wordy_model(tmp_path, settings))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_the_newest_families_train_and_generate_as_in_pytorch(tmp_path, family):
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 2} if family == "qwen3_5" else {}
    case = families.FamilyCase.make(tmp_path, family, **FEW_HEADS, **sizes)
    job = Job(case, tmp_path / "out", families.CALM | {"steps": 2})
    job.train()
    assert_agree(Run.read(job.out), case.reference(steps=2))
    assert_generates_as_transformers_does(case.model)


def test_a_mixture_of_experts_trains_and_generates_as_in_pytorch(tmp_path):
    case = families.FamilyCase.make(tmp_path, "gpt_oss", **FEW_HEADS)
    balanced = {"steps": 2, "router_loss": 0.3}
    job = Job(case, tmp_path / "out", families.CALM | balanced)
    job.train()
    assert_agree(Run.read(job.out), case.reference(**balanced))
    assert_generates_as_transformers_does(case.model)


def test_a_kernel_adds_the_bias_if_no_algorithm_does(tmp_path):
    case = Case.make(tmp_path, "gpt2", n_head=1)
    job = Job(case, tmp_path / "out", {})
    job.train({"fault": "bias"})
    assert_agree(Run.read(job.out), case.reference(**SHORT))


def test_a_search_that_finds_nothing_is_named(alone, tmp_path):
    error = alone.beside(tmp_path).error({"fault": "search"})
    assert "cuBLASLt has no algorithm" in error and "--device cpu" in error


def test_two_ranks_train_as_in_pytorch(pair):
    assert_agree(Run.read(pair.out), pair.case.reference(**SHORT))
    assert all(totals["transfers"] > 100 for totals in pair.totals())


def test_two_axes_train_as_in_pytorch_when_events_order_them(case, tmp_path):
    job = Job(case, tmp_path / "out", {"ranks": 4, "grid": "2,1,1,2"})
    job.train({"NCCL_LAUNCH_ORDER_IMPLICIT": 0})
    assert_agree(Run.read(job.out), case.reference(**SHORT))


def assert_resumes(job, uninterrupted):
    assert "Resuming after step 2" in job.train(resume=True).stderr
    assert job.bits() == uninterrupted.bits()


def assert_blames_another_program(error):
    assert re.search("(Another|Other) program.* nvidia-smi", error), error
    assert "self-check" not in error


def test_a_gpu_that_loses_its_memory_is_named_and_the_run_resumes(alone, tmp_path):
    job = alone.beside(tmp_path)
    assert_blames_another_program(job.error({"fault": f"memory@{job.checkpoint(2)}"}))
    assert_resumes(job, alone)


@pytest.mark.parametrize("fault", ["memory@1", "memory@2", "memory@3", "memory@9", None])
def test_a_gpu_that_is_full_from_the_start_is_named(alone, tmp_path, fault):
    """At the context, the handle of cuBLASLt, the self-check's memory, a kernel, and the budget."""
    unchecked = {"fault": fault, "TIERCEL_CACHE": tmp_path / "cache"}
    variables = unchecked if fault else {"memory": 4096, "taken": 3400}
    assert_blames_another_program(alone.beside(tmp_path).error(variables))


def test_the_rank_that_runs_out_of_memory_is_blamed_and_not_its_link(pair, tmp_path):
    job = pair.beside(tmp_path)
    error = job.error({"fault": f"memory@{job.checkpoint(2)}", "fault_gpu": 1})
    assert error.startswith("error: rank 1 ")
    assert_blames_another_program(error)


def test_a_lost_link_is_named_and_the_run_resumes(pair, tmp_path):
    job = pair.beside(tmp_path)
    error = job.error({"fault": f"peer@{job.checkpoint(2)}", "fault_gpu": 1})
    assert "the link to another rank's GPU on axis Z is lost" in error
    assert_resumes(job, pair)


def test_a_link_that_falls_silent_times_out(pair, tmp_path):
    job = pair.beside(tmp_path)
    silence = {"fault": f"silence@{job.checkpoint(2)}", "fault_gpu": 1, "queue": 1}
    error = job.error(silence | {"TIERCEL_COLLECTIVE_TIMEOUT": 3})
    assert re.search('timed out after 3 s of waiting for ".*" on axis Z', error)


@pytest.mark.parametrize(
    ("blow", "cause"),
    [(signal.SIGKILL, "was killed by SIGKILL"), (signal.SIGSTOP, "has given no sign of life")],
)
def test_a_lost_rank_is_named_and_the_run_resumes(pair, tmp_path, blow, cause):
    job = pair.beside(tmp_path)
    # The run cannot pass the checkpoint, and the other rank's launches block behind a transfer.
    variables = {"fault": f"silence@{job.checkpoint(2)}", "queue": 4, "TIERCEL_PEER_TIMEOUT": 3}
    with jobs.started(job.command(), **job.environment(variables)) as process:
        jobs.wait_until(lambda: process.poll() or job.checkpoint(2).exists())
        family = jobs.family_of(process.pid)
        os.kill(jobs.ranks_of(process.pid)[1], blow)
        stderr = process.communicate(timeout=jobs.PATIENCE_SECONDS)[1]
    jobs.wait_until(lambda: not any(map(jobs.is_running, family)))
    assert process.returncode == 1 and f"rank 1 {cause}" in stderr.splitlines()[-1]
    assert_resumes(job, pair)

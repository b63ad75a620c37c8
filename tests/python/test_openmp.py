"""OpenMP's variables, which most clusters set, cost no cores and change no result."""

import os
import sys

import pytest

import jobs
from small_run import FOR_EVER, cpus_by_thread
from tiercel import _engine

ALL_CPUS = os.sched_getaffinity(0)
BINDINGS = [
    {"OMP_PROC_BIND": "master"},
    {"OMP_PLACES": "cores"},
    {"GOMP_CPU_AFFINITY": " ".join(map(str, ALL_CPUS))},
]
needs_two_cores = pytest.mark.skipif(_engine.usable_cores() < 2, reason="needs two cores")


@pytest.fixture(autouse=True)
def _no_thread_count(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@needs_two_cores
@pytest.mark.parametrize("binding", BINDINGS, ids=lambda binding: next(iter(binding)))
def test_no_thread_is_left_on_one_core(small_run, tmp_path, binding):
    command = small_run.command(steps=FOR_EVER, offload=tmp_path / "scratch")
    with small_run.training(command, **binding, TIERCEL_ARENA="smallest") as (process, _):
        threads = cpus_by_thread(process.pid)
    assert small_run.plan()["threads"] == _engine.usable_cores() < len(threads)
    assert all(cpus == ALL_CPUS for cpus in threads)


@needs_two_cores
def test_pytorch_may_have_bound_the_thread_first(small_run):
    script = """if True:
        import os, sys, torch
        bound = os.sched_getaffinity(0)
        assert len(bound) == 1
        from tiercel import cli
        assert os.sched_getaffinity(0) == bound
        sys.exit(cli.main(sys.argv[1:]))
    """
    command = [sys.executable, "-c", script, *small_run.arguments(steps=FOR_EVER)]
    with small_run.training(command, OMP_PROC_BIND="true", OMP_PLACES="threads") as (process, _):
        assert all(cpus == ALL_CPUS for cpus in cpus_by_thread(process.pid))
    assert small_run.plan()["threads"] == _engine.usable_cores()


def test_the_import_binds_nothing_and_the_users_own_binding_stays():
    script = (
        "import os, tiercel; print(len(os.sched_getaffinity(0)), tiercel._engine.usable_cores())"
    )
    command = [sys.executable, "-c", script]
    free = jobs.run(command, OMP_PROC_BIND="true")
    assert free.stdout.split() == [str(len(ALL_CPUS)), str(_engine.usable_cores())]
    bound = jobs.run(["taskset", "-c", max(ALL_CPUS), *command], OMP_PROC_BIND="true")
    assert bound.stdout.split() == ["1", "1"]


@pytest.mark.parametrize(
    ("value", "threads"),
    [("1", 1), ("3,2", 3), ("", None), ("0", None), ("-1", None), ("2x", None), ("9" * 30, None)],
)
def test_the_thread_count_is_read_as_openmp_reads_it(monkeypatch, value, threads):
    cores = _engine.usable_cores()
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert (_engine.default_threads(), _engine.usable_cores()) == (threads or cores, cores)


def test_a_smaller_team_gives_the_same_bits(small_run):
    def weights(variables, **options):
        command = small_run.command(overwrite=True, batch_size=16, micro_batch=16, **options)
        result = jobs.run(command, **variables)
        assert result.returncode == 0, result.stderr
        assert small_run.plan()["threads"] == 3
        return (small_run.out / "model.safetensors").read_bytes()

    limited = {"OMP_NUM_THREADS": "3", "OMP_THREAD_LIMIT": "2", "OMP_DYNAMIC": "true"}
    assert weights(limited) == weights({"OMP_NUM_THREADS": "1"}, threads=3)

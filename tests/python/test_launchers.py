"""What differs between MPIs: binding, signals, and waits inside the library.

scripts/test-clusters runs these with each MPI.
"""

import os
import re
import signal
import sys
import time
from contextlib import suppress

import pytest

import jobs
from small_run import FOR_EVER, beside_slurm, cpus_by_thread
from tiercel import _engine

IS_OPEN_MPI = "hydra" not in _engine.mpi_launcher().name
RANK = "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"
needs_two_cores = pytest.mark.skipif(_engine.usable_cores() < 2, reason="needs two cores")


def with_rank_1_doing(code):
    """The `tiercel` command, before which rank 1 runs a line of Python."""
    script = f"""if True:
        import atexit, os, signal, sys, time
        from tiercel import _engine, cli
        if _engine.find_launch().task == 1:
            {code}
        sys.exit(cli.main(sys.argv[1:]))
    """
    return [sys.executable, "-c", script]


@needs_two_cores
@pytest.mark.parametrize("by_launcher", [False, True])
def test_bound_ranks_divide_all_the_cores(small_run, by_launcher):
    command = small_run.command(steps=FOR_EVER)
    command = jobs.launcher(2) + command if by_launcher else [*command, "--ranks", 2]
    variables = {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "999"}
    with small_run.training(command, **variables) as (process, _):
        first, second = (cpus_by_thread(rank) for rank in jobs.ranks_of(process.pid).values())
    assert all(cpus == threads[0] for threads in (first, second) for cpus in threads)
    assert first[0].isdisjoint(second[0]) and first[0] | second[0] == os.sched_getaffinity(0)


@needs_two_cores
@pytest.mark.skipif(not IS_OPEN_MPI, reason="only Open MPI binds by default")
@pytest.mark.parametrize("flags", [(), ("--bind-to", "core")], ids=["default", "chosen"])
def test_only_open_mpis_default_binding_is_widened(flags):
    """With a single rank, so that two cores are enough to see it."""
    script = """if True:
        from tiercel import _engine
        bound = _engine.usable_cores()
        job = _engine.Job()
        print(bound, job.take_cores(0))
        job.leave()
    """
    command = [*jobs.launcher(1, *flags), sys.executable, "-c", script]
    result = jobs.run(["env", "-u", "OMP_NUM_THREADS", *command])
    assert result.stdout.split() == ["1", str(1 if flags else _engine.usable_cores())], (
        result.stderr
    )


@pytest.mark.skipif(not IS_OPEN_MPI, reason="MPICH's launcher does not speak PMIx")
def test_tasks_that_have_only_a_pmix_rank_form_one_job(small_run):
    hiding = ["env", "-u", "OMPI_COMM_WORLD_SIZE", "-u", "OMPI_COMM_WORLD_RANK"]
    result = jobs.run(jobs.launcher(2) + hiding + small_run.command(ranks=2))
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("2 ranks of") == 1


def test_sigterm_to_every_process_saves(small_run):
    with small_run.training(small_run.command(steps=FOR_EVER, ranks=2)) as (process, family):
        # Open MPI kills its ranks within seconds, unless it never sees the signal.
        ranks = jobs.ranks_of(process.pid).values()
        launchers = [member for member in family[1:] if member not in ranks]
        for member in launchers:
            os.kill(member, signal.SIGTERM)
        steps = small_run.steps_taken()
        jobs.wait_until(lambda: process.poll() is not None or small_run.steps_taken() > steps + 20)
        assert process.poll() is None
        for member in family:
            with suppress(ProcessLookupError):
                os.kill(member, signal.SIGTERM)
        stderr = process.communicate(timeout=jobs.PATIENCE_SECONDS)[1]
    assert process.returncode == 143, stderr
    assert small_run.saved_steps() == [small_run.steps_taken()]


def test_the_mpi_library_takes_over_no_signal_that_stops_a_run():
    script = """if True:
        import signal
        from tiercel import _engine
        from tiercel.console import stopping
        numbers, received = [signal.SIGINT, *stopping.STOP_SIGNALS], []
        for number in numbers:
            signal.signal(number, lambda number, _: received.append(number))
        job = _engine.Job()
        for number in numbers:
            signal.raise_signal(number)
        job.leave()
        assert received == numbers, received
    """
    result = jobs.run([*jobs.launcher(1), sys.executable, "-c", script])
    assert result.returncode == 0, result.stderr[-1000:]


def test_mpirun_passes_on_sigusr1_and_the_ranks_save(small_run):
    with small_run.training(jobs.launcher(2) + small_run.command(steps=FOR_EVER)) as (process, _):
        process.send_signal(signal.SIGUSR1)
        stderr = process.communicate(timeout=jobs.PATIENCE_SECONDS)[1]
    assert "with --resume" in stderr
    assert small_run.saved_steps() == [small_run.steps_taken()]


def test_ranks_save_when_the_programs_own_handler_raises(small_run):
    script = """if True:
        import signal, sys
        from tiercel import cli
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
        cli.main(sys.argv[1:])
    """
    command = [sys.executable, "-c", script, *small_run.arguments(steps=FOR_EVER, ranks=2)]
    with small_run.training(command) as (process, _):
        next(line for line in process.stderr if line.startswith("step"))
        process.send_signal(signal.SIGALRM)
        assert process.wait(jobs.PATIENCE_SECONDS) == 7
    assert small_run.saved_steps() == [small_run.steps_taken()]


@beside_slurm
def test_a_suspended_parent_pauses_the_ranks_past_their_time_limit(small_run):
    command = small_run.command(steps=FOR_EVER, ranks=2, save_every=1)  # So rank 0 says much.
    with small_run.training(command, TIERCEL_COLLECTIVE_TIMEOUT="3") as (process, _):
        process.send_signal(signal.SIGSTOP)
        steps = 0
        while steps != (steps := small_run.steps_taken()):
            time.sleep(1)
        time.sleep(3)
        process.send_signal(signal.SIGCONT)
        process.send_signal(signal.SIGXCPU)
        stderr = process.communicate(timeout=jobs.PATIENCE_SECONDS)[1]
    assert process.returncode == 128 + signal.SIGXCPU, stderr
    assert small_run.saved_steps()[-1] == small_run.steps_taken()


def test_a_dropped_connection_saves(small_run):
    """The terminal goes away, and the kernel sends SIGHUP."""
    terminal, device = os.openpty()
    on_terminal = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(device)]
    command = on_terminal + small_run.command(steps=FOR_EVER, ranks=2)
    with small_run.training(command) as (process, family):
        os.close(device)
        os.close(terminal)
        assert process.wait(jobs.PATIENCE_SECONDS) == 129
        assert not any(map(jobs.is_running, family))
    assert small_run.saved_steps() == [small_run.steps_taken()]


def test_ranks_need_no_standard_streams(small_run):
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    assert jobs.run(closing + small_run.command(ranks=2)).returncode == 0
    assert (small_run.out / "model.safetensors").exists()


STOPPING = {
    "loading Python": "os.kill(os.getpid(), signal.SIGSTOP)",
    "joining": "from tiercel import _engine; _engine.Job = lambda: os.kill(os.getpid(), 19)",
}


@pytest.mark.parametrize("stage", STOPPING)
def test_a_local_rank_that_is_stopped_as_it_starts_is_named(small_run, tmp_path, stage):
    (tmp_path / "sitecustomize.py").write_text(f"""if True:
        import os, signal
        if "1" in (os.getenv("OMPI_COMM_WORLD_RANK"), os.getenv("PMI_RANK")):
            {STOPPING[stage]}
    """)
    path = f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"
    result = jobs.run(small_run.command(ranks=2), PYTHONPATH=path, TIERCEL_PEER_TIMEOUT="3")
    assert result.returncode == 1
    assert "error: rank 1 has given no sign of life for 3 s while starting" in result.stderr


def test_joining_a_launchers_job_has_a_limit(small_run):
    stopped = with_rank_1_doing("os.kill(os.getpid(), signal.SIGSTOP)")
    command = jobs.launcher(2) + stopped + small_run.arguments()
    result = jobs.run(command, TIERCEL_COLLECTIVE_TIMEOUT="1")
    assert result.returncode != 0
    assert "timed out after 1 s of waiting for the other ranks to join" in result.stderr


def test_a_signal_ends_the_wait_to_join(small_run):
    command = jobs.launcher(2) + with_rank_1_doing("time.sleep(1000)") + small_run.arguments()
    with jobs.started(command) as process:

        def first_rank():
            return jobs.ranks_of(process.pid).get(0)

        jobs.wait_until(lambda: "libtiercel_mpi" in jobs.read_proc(first_rank(), "maps"))
        os.kill(rank := first_rank(), signal.SIGTERM)
        jobs.wait_until(lambda: not jobs.is_running(rank))


def test_the_wait_to_exit_has_a_limit(small_run):
    late = with_rank_1_doing("atexit.register(time.sleep, 1000)")
    result = jobs.run(
        jobs.launcher(2) + late + small_run.arguments(), TIERCEL_COLLECTIVE_TIMEOUT="5"
    )
    assert "timed out waiting for the others to exit" in result.stderr
    assert (small_run.out / "model.safetensors").exists()


@beside_slurm
@pytest.mark.parametrize("stage", ["loading", "saving"])
def test_a_rank_that_is_stuck_in_the_engine_is_named_with_its_stage(small_run, stage):
    stuck = with_rank_1_doing(
        "from tiercel.reporting.reporter import Reporter; "
        "Reporter.stepped = lambda *_: time.sleep(0.2); "  # So a report is due as saving begins.
        f"Reporter.progress = lambda self, phase, _: phase == {stage!r} and time.sleep(1000)"
    )
    command = jobs.launcher(2) + stuck + small_run.arguments(steps=1)
    result = jobs.run(command, TIERCEL_COLLECTIVE_TIMEOUT="5")
    assert result.returncode != 0
    assert f"Rank 1 has made no progress while {stage}" in result.stderr


@beside_slurm
def test_a_rank_that_is_stuck_on_its_data_is_named_with_its_stage(small_run, tmp_path):
    small_run.data = tmp_path / "pipe-without-a-writer.jsonl"
    os.mkfifo(small_run.data)
    result = jobs.run(jobs.launcher(2) + small_run.command(), TIERCEL_COLLECTIVE_TIMEOUT="3")
    assert result.returncode != 0
    assert re.search("Rank 0 has made no progress while (preparing|reading)", result.stderr)

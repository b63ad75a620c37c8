"""Jobs under a real Slurm. They skip unless scripts/with-slurm runs them."""

import os
import re
import shlex
import subprocess
import time
from pathlib import Path

import pytest

import jobs
from small_run import FOR_EVER, beside_slurm
from tiercel import _engine

pytestmark = beside_slurm

EXAMPLES = Path(__file__).parents[2] / "examples"
PROTOCOL = "pmi2" if "hydra" in _engine.mpi_launcher().name else "pmix"
SRUN = ["srun", f"--mpi={PROTOCOL}"]


@pytest.fixture(autouse=True)
def _cluster(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(jobs.TIERCEL[0]).parent), prepend=os.pathsep)
    monkeypatch.setenv("SHELL", "/bin/bash")
    monkeypatch.setenv("HOME", str(tmp_path))  # Without the user's .bashrc.
    # The two nodes are one machine, which must not confuse their shared memory.
    settings = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "UCX_TLS": "self,tcp"}
    for name, value in (settings | {"PMIX_MCA_gds": "hash"}).items():
        monkeypatch.setenv(name, value)
    yield
    slurm("scancel", "--me")
    jobs.wait_until(lambda: not slurm("squeue", "--noheader"))


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def submit(*arguments):
    return slurm("sbatch", "--parsable", "--output=log", *arguments)


def log():
    return Path("log").read_text() if Path("log").exists() else ""


def has_ended(job):
    return not slurm("squeue", "--noheader", f"--jobs={job}")


def on_a_terminal(command, typed=""):
    script = ["script", "--quiet", "--return", "--command", shlex.join(command), os.devnull]
    return subprocess.run(
        script, input=typed, capture_output=True, text=True, timeout=jobs.PATIENCE_SECONDS
    ).stdout


def assert_one_job_of_two(output, small_run):
    assert output.count("2 ranks of") == output.count("Saved") == 1, output
    assert (small_run.out / "model.safetensors").exists()


def test_srun_in_an_allocation_gives_one_job(small_run):
    result = jobs.run(["salloc", "--nodes=2", *SRUN, *small_run.command()])
    assert result.returncode == 0, result.stderr
    assert_one_job_of_two(result.stdout + result.stderr, small_run)


def test_mpirun_in_a_batch_script_gives_one_job(small_run, monkeypatch):
    """It starts a daemon on each node through srun, whose variables reach the ranks."""
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    command = [str(_engine.mpi_launcher()), "-n", "2", *small_run.command()]
    job = submit("--nodes=2", "--ntasks-per-node=1", "--wrap", shlex.join(command))
    jobs.wait_until(lambda: has_ended(job))
    assert_one_job_of_two(log(), small_run)


def test_srun_without_mpi_is_refused(small_run):
    result = jobs.run(["srun", "--ntasks=2", *small_run.command()])
    assert result.returncode == 2
    assert result.stderr.count("srun started 2 tasks without MPI") == 1
    assert not small_run.out.exists()


@pytest.mark.parametrize(
    "shell",
    [["salloc", "--ntasks=2"], [*SRUN, "--ntasks=2", "--pty", "bash", "--norc"]],
    ids=["salloc", "srun"],
)
def test_an_interactive_shell_runs_commands_alone_and_srun_as_one_job(small_run, shell):
    def line(*start, **options):
        return shlex.join([*start, *small_run.command(**options)])

    typed = [
        line(out="alone") + " 2>alone.log",
        line(out="local", ranks=2) + " 2>local.log",
        line(*SRUN, "--overlap", "--ntasks=2") + " >job.log 2>&1",
        shlex.join(["sbatch", "--wait", "--output=batch.log", "--wrap", line(out="batch")]),
    ]
    Path("typed").write_text("".join(f"{command} </dev/null\n" for command in typed))
    shown = on_a_terminal(shell, "echo port $SLURM_PTY_PORT; source typed; exit\n")

    assert re.search(r"port \d+", shown), shown
    assert_one_job_of_two(Path("job.log").read_text(), small_run)
    for name, has_ranks in {"alone": False, "local": True, "batch": False}.items():
        output = Path(f"{name}.log").read_text()
        assert Path(name, "model.safetensors").exists(), output
        assert ("2 ranks of" in output) == has_ranks


def test_tasks_that_srun_itself_puts_on_a_terminal_form_one_job(small_run):
    output = on_a_terminal([*SRUN, "--ntasks=2", "--pty", *small_run.command()])
    assert_one_job_of_two(output, small_run)


def test_a_stale_end_time_does_not_stop_the_run(small_run):
    stale = ["env", f"SLURM_JOB_END_TIME={round(time.time()) + 2}"]
    result = jobs.run(["srun", "--time=30", *stale, *small_run.command(steps=5)])
    assert result.returncode == 0, result.stderr


def test_scancel_saves_the_ranks_of_a_batch_script(small_run):
    """Slurm sends SIGTERM to every process, mpirun among them."""
    command = shlex.join(small_run.command(steps=FOR_EVER, ranks=2))
    job = submit("--cpus-per-task=2", "--wrap", f"exec {command}")
    jobs.wait_until(lambda: small_run.steps_taken() or has_ended(job))
    slurm("scancel", job)
    jobs.wait_until(lambda: has_ended(job))
    assert small_run.saved_steps() == [small_run.steps_taken()], log()


def test_the_requeue_example_outlives_the_time_limit_and_saves_when_cancelled(small_run):
    # Slurm's shortest limit is a minute, and most of that is spent asleep.
    script = (EXAMPLES / "requeue.sbatch").read_text().replace("--mpi=pmix", SRUN[1])
    script = script.replace("\nsrun ", "\n[[ -v SLURM_RESTART_COUNT ]] || sleep 40\nsrun ")
    Path("job.sbatch").write_text(script)
    job = submit("--time=1", "job.sbatch", *small_run.arguments(steps=FOR_EVER)[1:])

    jobs.wait_until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job) or has_ended(job))
    assert "ahead of the time limit" in log()
    (first,) = small_run.saved_steps()
    jobs.wait_until(lambda: small_run.steps_taken() > first or has_ended(job))
    assert f"step {first}" in log().partition("ahead of the time limit")[2]

    slurm("scancel", job)
    jobs.wait_until(lambda: has_ended(job))
    assert small_run.saved_steps() == [first, small_run.steps_taken()], log()

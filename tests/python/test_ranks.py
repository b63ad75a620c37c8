"""Starting ranks, joining a launcher's, and refusing a job that cannot work."""

import os
import re

import pytest

import jobs
import tiercel
from jobs import TIERCEL
from measured import MIB, train_arguments
from reference import OPTIONS, VARIANTS, Case, make_model, make_records, write_records
from tiercel import _engine

SHORT = OPTIONS | {"steps": 2}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case.make(tmp_path_factory.mktemp("case"), "llama")


@pytest.fixture
def command(case, tmp_path):
    def make(**options):
        options = SHORT | {"out": tmp_path / "out"} | options
        return TIERCEL + train_arguments(case.model, case.data, **options)

    return make


@pytest.mark.parametrize("by_launcher", [False, True])
def test_a_run_speaks_once_and_leaves_only_its_results(command, tmp_path, by_launcher):
    result = jobs.run(jobs.launcher(3) + command() if by_launcher else command(ranks=3))
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) == 1
    assert result.stderr.count("3 ranks of") == result.stderr.count("step 2/2") == 1
    assert sorted(os.listdir(tmp_path / "out")) == [
        "config.json",
        "generation_config.json",
        "loss.svg",
        "metrics.jsonl",
        "model.safetensors",
        "plan.json",
        "tensorboard",
        "tiercel-run.json",
    ]


def test_local_ranks_refuse_like_one_process(command):
    result = jobs.run(command(ranks=2, offload="/dev/null/scratch"))
    assert result.returncode == 2
    assert re.fullmatch(r"Data .*\nerror: .*/dev/null/scratch.*\n", result.stderr)


def test_an_error_of_local_ranks_keeps_its_type(case, tmp_path):
    with pytest.raises(tiercel.RunError, match="diverged"):
        tiercel.train(case.model, case.data, out=tmp_path, ranks=2, **OPTIONS | {"lr": 1e30})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": 0}, "from 1 to"),
        ({"ranks": 10**6}, "from 1 to"),
        ({"ranks": 3, "grid": "2,1,1,1"}, "multiply to 3"),
    ],
)
def test_an_impossible_count_is_refused(case, tmp_path, options, words):
    with pytest.raises(tiercel.UserError, match=words):
        tiercel.train(case.model, case.data, out=tmp_path, **SHORT | options)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"ranks": 3}, "--ranks is 3, but mpirun started 2"), ({"stpes": 1}, "unrecognized")],
)
def test_a_mistake_under_a_launcher_is_printed_once(command, options, words):
    if "stpes" in options and "hydra" in _engine.mpi_launcher().name:
        pytest.skip("MPICH lets tasks outlive one that exits before it has joined")
    result = jobs.run(jobs.launcher(2) + command(**options))
    assert result.returncode == 2
    assert result.stderr.count(words) == result.stderr.count("error:") == 1


def test_ranks_that_disagree_are_refused(case, tmp_path):
    other_model = make_model(tmp_path / "model", VARIANTS["llama"] | {"intermediate_size": 64})
    other_data = write_records(tmp_path / "data.jsonl", case.records[::-1])
    same_data = write_records(tmp_path / "copy.jsonl", case.records)
    changes = {
        "--lr": {"rank 1": {"lr": 1e-4}},
        "--steps": {"rank 1": {"steps": 3}},
        "model": {"rank 1": {"model": other_model}},
        "data": {"rank 1": {"data": other_data}},
        "multiply to 2": {"grid": "2,2,1,1"},
        "missing.jsonl": {"rank 1": {"data": tmp_path / "missing.jsonl"}},
        "a copy": {"rank 1": {"data": same_data}},
    }
    base = SHORT | {"model": case.model, "data": case.data, "out": tmp_path / "out"}
    calls = {name: base | change for name, change in changes.items()}
    errors = jobs.train_in_one_job(jobs.launcher(2), calls, tmp_path)

    assert errors.pop("a copy") == [None, None]
    for words, (first, second) in errors.items():
        assert first == second
        assert first.startswith("UserError") and words in first


def test_a_process_in_a_batch_script_runs_alone(command):
    result = jobs.run(command(), SLURM_JOB_ID="7", SLURM_NTASKS="4", SLURM_PROCID="0")
    assert result.returncode == 0, result.stderr
    assert "ranks" not in result.stderr


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}, "srun started 4 tasks without MPI"),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "4242"}, "srun started 4 tasks without"),
        ({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "0"}, "4 tasks, but MPI counts 1"),
    ],
)
def test_tasks_that_mpi_does_not_join_are_refused(command, variables, words):
    result = jobs.run(
        command(), **variables, OMPI_MCA_btl="self", OMPI_MCA_pml="ob1", UCX_TLS="self"
    )
    assert result.returncode == 2
    assert words in result.stderr


def test_only_several_ranks_need_mpi(command, tmp_path):
    no_mpi = {"TIERCEL_MPI_MODULE": str(tmp_path / "libtiercel_mpi.so")}
    result = jobs.run(command(ranks=2), **no_mpi)
    assert result.returncode == 2
    assert "apt install libopenmpi-dev" in result.stderr
    assert jobs.run(command(), **no_mpi).returncode == 0


def test_one_rank_reads_the_data_and_the_others_wait_while_it_flows(case, tmp_path):
    """A pipe can be read only once, and this one takes longer than the ranks' time limit."""
    os.mkfifo(pipe := tmp_path / "slow.jsonl")
    arguments = train_arguments(case.model, pipe, out=tmp_path / "out", **SHORT)
    trickle = 'exec > "$0"; for _ in $(seq 12); do printf " "; sleep 0.5; done; cat "$1"'
    with jobs.started(["sh", "-c", trickle, pipe, case.data]):
        result = jobs.run(jobs.launcher(2) + TIERCEL + arguments, TIERCEL_COLLECTIVE_TIMEOUT="3")
    assert result.returncode == 0, result.stderr


def run_watching_memory(command):
    """Returns the exit code, standard error, and each process's peak resident bytes."""
    peaks = {}
    with jobs.started(command) as process:

        def ended():
            for member in jobs.family_of(process.pid):
                if peak := jobs.status_of(member).get("VmHWM"):
                    peaks[member] = int(peak.split()[0]) * 1024
            return process.poll() is not None

        jobs.wait_until(ended)
        return process.returncode, process.stderr.read(), list(peaks.values())


def test_all_processes_share_the_budget_and_none_holds_the_model(tmp_path):
    sizes = {"hidden_size": 288, "intermediate_size": 1024, "num_hidden_layers": 16}
    model = make_model(tmp_path / "model", VARIANTS["llama"] | sizes | {"vocab_size": 32_000})
    data = write_records(tmp_path / "data.jsonl", make_records([8] * 2))
    options = {"out": tmp_path / "out", "steps": 1, "seq_len": 8, "batch_size": 2, "ranks": 2}

    budget_mib = 1
    for _ in range(4):
        arguments = train_arguments(model, data, **options, memory=f"{budget_mib}MiB")
        code, stderr, peaks = run_watching_memory(TIERCEL + arguments)
        if code != 2:
            break
        budget_mib = int(re.findall(r"--memory (\d+)MiB", stderr)[-1])
    assert code == 0, stderr
    assert len(peaks) >= 4  # The parent, mpirun and the ranks.
    assert sum(peaks) <= budget_mib * MIB
    assert max(peaks) < (model / "model.safetensors").stat().st_size

"""Training with its state on storage: the same bits anywhere, and failures that are caught."""

import contextlib
import json
import os
import random
import resource
import stat
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import tiercel
from measured import MIB, train_arguments

CONFIG = {
    "model_type": "llama",
    "vocab_size": 1201,
    "hidden_size": 128,
    "intermediate_size": 400,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
# Several micro-batches, and a norm so low that every step is clipped.
OPTIONS = {"from_scratch": True, "steps": 3, "seq_len": 24, "batch_size": 4, "micro_batch": 2}
OPTIONS |= {"clip": 0.01, "lr": 1e-2, "threads": 1, "recompute": "all"}

S3 = os.environ.get("TIERCEL_TEST_S3")
needs_s3 = pytest.mark.skipif(not S3, reason="no S3 server: run under scripts/with-s3-server")


def read_steps(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def read_result(out):
    steps = [(step["loss"], step["grad_norm"]) for step in read_steps(out)]
    return steps, (out / "model.safetensors").read_bytes()


def scratch_in(folder):
    return set(folder.glob("tiercel-scratch-*"))


@dataclass
class Job:
    model: Path
    data: Path
    result_in_memory: tuple = ()
    options: dict = field(default_factory=OPTIONS.copy)

    def train(self, out, **changes):
        tiercel.train(self.model, self.data, out=out, **self.options | changes)
        return read_result(out)

    def command(self, out, **changes):
        arguments = train_arguments(self.model, self.data, out=out, **self.options | changes)
        return [sys.executable, "-m", "tiercel", *map(str, arguments)]

    def run(self, out, preexec_fn=None, **changes):
        command = self.command(out, **changes)
        return subprocess.run(command, capture_output=True, text=True, preexec_fn=preexec_fn)

    @contextlib.contextmanager
    def running(self, out, **changes):
        """Yields a process that has made its first step, and has very many to go."""
        command = self.command(out, steps=100_000, **changes)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                metrics = out / "metrics.jsonl"
                while not (metrics.exists() and metrics.stat().st_size):
                    assert process.poll() is None, process.stderr.read()
                    time.sleep(0.02)
                yield process
            finally:
                process.kill()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    generator = random.Random(0)
    rows = (generator.choices(range(CONFIG["vocab_size"]), k=OPTIONS["seq_len"]) for _ in range(12))
    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    job = Job(folder, data)
    job.result_in_memory = job.train(folder / "out")
    assert not any(step["bytes_written"] for step in read_steps(folder / "out"))
    assert all(step["grad_norm"] > OPTIONS["clip"] for step in read_steps(folder / "out"))
    return job


@pytest.fixture(autouse=True)
def _spill_everything(job, monkeypatch, tmp_path):
    monkeypatch.setenv("TIERCEL_ARENA", "smallest")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "paths",
    [
        ["a"],
        ["a", "lr=1,batch=8/b"],
        ["a,rate=300MB/s", "b,rate=150MB/s,size=2MiB", "c,rate=200MB/s"],
        pytest.param([f"{S3}/alone"], marks=needs_s3),
        pytest.param(["a,rate=100MB/s", f"{S3}/beside a folder,rate=100MB/s"], marks=needs_s3),
    ],
    ids=["one", "two", "capped", "s3", "mixed"],
)
def test_any_set_of_paths_gives_the_bits_of_memory(job, tmp_path, paths):
    assert job.train(tmp_path / "out", offload=paths) == job.result_in_memory
    steps = read_steps(tmp_path / "out")
    assert len(steps[-1]["paths"]) == len(paths)
    for name in steps[-1]["paths"]:
        assert sum(step["paths"][name]["bytes_read"] for step in steps) > 0
    assert os.listdir() == ["out"]


def test_a_live_run_is_left_alone_and_a_killed_one_is_cleaned_up(job, tmp_path):
    shared = tmp_path / "shared"
    with job.running(tmp_path / "first", offload=[f"{shared},rate=50MB/s"]) as first:
        (scratch,) = scratch_in(shared)
        for path in [scratch, *scratch.iterdir()]:
            assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        assert job.train(tmp_path / "second", offload=[shared]) == job.result_in_memory
        assert first.poll() is None
    assert scratch_in(shared) == {scratch}
    (shared / "notes").write_text("mine")
    job.train(tmp_path / "third", offload=[shared], steps=1)
    assert os.listdir(shared) == ["notes"]


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (6 * MIB, 6 * MIB))


def test_a_path_that_fills_is_dropped_and_the_bits_stay(job, tmp_path):
    paths = ["filling,rate=900MB/s", *(f"{name},rate=50MB/s,size=6MiB" for name in "abcd")]
    finished = job.run(tmp_path / "out", limit_file_size, offload=paths)
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("filling is dropped: File too large") == 1
    assert read_result(tmp_path / "out") == job.result_in_memory


def test_a_full_last_path_is_caught_at_the_write(job, tmp_path):
    finished = job.run(tmp_path / "out", limit_file_size, offload=["only"])
    assert finished.returncode in (1, 2)
    assert "no offload path can take more data (only: File too large" in finished.stderr
    assert not (tmp_path / "only").exists()


def test_too_little_room_is_refused_before_the_first_step(job, tmp_path):
    with pytest.raises(tiercel.UserError, match=r"needs .*small: 1\.00 MiB"):
        job.train(tmp_path / "out", offload=["small,size=1MiB"])
    assert not (tmp_path / "out/metrics.jsonl").exists()
    assert not (tmp_path / "small").exists()


def test_corrupted_scratch_stops_the_run(job, tmp_path):
    with job.running(tmp_path / "out", offload=["rotting,rate=100MB/s"]) as process:
        (scratch,) = scratch_in(tmp_path / "rotting")
        with (scratch / "chunks").open("r+b") as chunks:
            chunks.write(bytes(os.fstat(chunks.fileno()).st_size))
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "offload path rotting: its checksum is wrong" in stderr
    assert not (tmp_path / "out/model.safetensors").exists()
    assert not scratch.exists()


@needs_s3
@pytest.mark.parametrize(
    ("path", "returncode"),
    [(f"{S3}/secrets", 0), ("s3://no-such-bucket", 2), ("s3://me:hunter2@bucket/x", 2)],
)
def test_credentials_appear_in_no_output(job, tmp_path, monkeypatch, path, returncode):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint.replace("://", "://me:hunter2@"))
    monkeypatch.setenv("TIERCEL_CACHE", str(tmp_path / "cache"))  # It keeps a command's options.
    finished = job.run(tmp_path / "out", offload=[path], steps=1, trace="trace.json")
    assert finished.returncode == returncode, finished.stderr
    files = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    output = b"".join([finished.stdout.encode(), finished.stderr.encode(), *files])
    for secret in ["hunter2", os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]]:
        assert secret.encode() not in output

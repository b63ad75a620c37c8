"""What ends a command from outside, and what must not."""

import fcntl
import json
import os
import pty
import signal
import subprocess
import termios
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jobs
import tiercel
from test_resume import (
    OUT,
    _workplace,  # noqa: F401
    assert_continues_exactly,
    command,
    logged,
    saved_steps,
    train,
)
from tiercel import charts
from tiercel.reporting.reporter import Reporter

LARGE = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def test_a_dropped_connection_saves():
    """The terminal goes, so the kernel sends SIGHUP and fails every write to it."""
    master, terminal = pty.openpty()
    start = ["setsid", "--ctty", "env", "--default-signal=HUP", *map(str, command(steps=10**7))]
    process = subprocess.Popen(start, stdin=terminal, stdout=terminal, stderr=terminal)
    try:
        os.close(terminal)
        with open(master, "rb", buffering=0) as screen:
            while b"tokens/s" not in screen.read(2**16):
                pass
        assert process.wait(jobs.PATIENCE_SECONDS) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert saved_steps() == logged("step")[-1:]
    assert_continues_exactly()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_run_whose_output_is_blocked_goes_on_and_answers_a_signal(is_terminal):
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    if is_terminal:
        termios.tcflow(writer, termios.TCOOFF)
    else:
        os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    metrics = OUT / "metrics.jsonl"
    process = subprocess.Popen(list(map(str, command(steps=10**7))), stdout=writer, stderr=writer)
    try:
        jobs.wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > 2)
        process.terminate()
        assert process.wait(jobs.PATIENCE_SECONDS) == 128 + signal.SIGTERM
    finally:
        process.kill()
        os.close(reader)
        os.close(writer)
    assert saved_steps() == logged("step")[-1:]


def test_planning_answers_a_signal():
    """In processor time, which no other load changes. The whole plan takes many times as much."""
    Path("large").mkdir()
    Path("large/config.json").write_text(json.dumps(LARGE))
    tiercel.plan("model", cluster="gaming-pc")  # So that all is imported.
    earlier = signal.signal(signal.SIGPROF, signal.default_int_handler)
    started = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, 0.3)
    try:
        with pytest.raises(KeyboardInterrupt):
            tiercel.plan("large", cluster="gaming-pc")
    finally:
        signal.signal(signal.SIGPROF, earlier)
    assert time.process_time() - started < 2


def test_the_programs_own_handler_gets_its_way_after_a_checkpoint(monkeypatch):
    def leave(_number, _frame):
        raise SystemExit(7)

    def signal_after_three(_reporter, metrics):
        if metrics.step == 3:
            signal.raise_signal(signal.SIGTERM)

    earlier = signal.signal(signal.SIGTERM, leave)
    try:
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ending:
            patch.setattr(Reporter, "stepped", signal_after_three)
            train(steps=9)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert (ending.value.code, saved_steps()) == (7, [3])
    assert_continues_exactly()


@pytest.mark.parametrize("streams", [">&- 2>&-", ">/dev/full 2>&1", "2>&1 | true"])
def test_a_good_run_needs_no_standard_output(streams):
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {streams}', "bash"]
    assert jobs.run([*shell, *command(steps=2)]).returncode == 0
    assert logged("step") == [1, 2]


def test_a_result_that_cannot_be_printed_is_an_error():
    plan = [*jobs.TIERCEL, "plan", "model", "--cluster", "gaming-pc", "--json"]
    result = jobs.run(["bash", "-c", '"$@" >/dev/full', "bash", *plan])
    assert result.returncode == 1
    assert result.stderr.endswith("cannot write to standard output: No space left on device.\n")


def test_the_charts_catch_up(monkeypatch, capsys):
    stepped = Reporter.stepped

    def block_the_second_and_third(reporter, metrics):
        if metrics.step == 2:
            (OUT / ".loss.svg").mkdir()
        if metrics.step == 4:
            (OUT / ".loss.svg").rmdir()
        stepped(reporter, metrics)

    monkeypatch.setattr(charts, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(Reporter, "stepped", block_the_second_and_third)
    train(steps=5)
    assert capsys.readouterr().err.count("lag behind") == 1
    events = EventAccumulator(str(OUT / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]

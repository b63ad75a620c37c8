"""The command when its result cannot be saved as it was asked to."""

import json
import subprocess
import sys

from tiny import PROSE, make_tokenizer, write_model


def test_the_command_that_an_overflow_names_finishes_the_run(tmp_path):
    write_model(tmp_path / "model", make_tokenizer("gpt2"))
    (tmp_path / "data.txt").write_text(PROSE[:2000])
    # AdamW's first step moves each weight by the rate.
    command = "train model data.txt --from-scratch --out out --threads 1 --steps 1 --lr 1e5"
    command += " --warmup 0 --schedule constant --save-every 0 --save-dtype fp16"

    def run(arguments):
        words = [sys.executable, "-m", "tiercel", *arguments.split()]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    failed = run(command)
    advice = "--resume --save-dtype bf16"
    assert failed.returncode == 1
    assert f"run the same command with {advice}." in failed.stderr

    finished = run(f"{command} {advice}")
    assert finished.returncode == 0, finished.stderr
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    assert len((tmp_path / "out/metrics.jsonl").read_text().splitlines()) == 1

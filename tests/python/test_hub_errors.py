"""What a failing hub is said to have done, through the real client and a server of our own."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from fake_hub import SILENCE, serving
from tiny import make_tokenizer, write_model

# Takes the name of a cache on each line. The client would wait 23 seconds between its tries.
CLIENT = """
import json, os, sys, time
time.sleep = lambda seconds: None
from huggingface_hub import constants
from tiercel import UserError
from tiercel.files import hub
from tiercel.memory.budget import Budget
from tiercel.dataset.tokenizer import ModelTokenizer
for line in sys.stdin:
    name, home = json.loads(line)
    constants.HF_HUB_CACHE, os.environ["TIERCEL_CACHE"] = home + "/hub", home + "/tiercel"
    try:
        source = hub.find_model(name, Budget(None))
        ModelTokenizer(source, Budget(None))
        source.fetch_weights()
        print("found", flush=True)
    except UserError as error:
        print(error, flush=True)
"""
CALLS = ["HEAD .*config", "/tree/", "HEAD .*tokenizer", "GET .*tokenizer", "GET .*safetensors"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    whole = write_model(root / "whole", make_tokenizer("gpt2"))
    (whole / "model.safetensors").write_bytes(b"weights")
    (whole / "chat_template.jinja").write_text("{{ messages }}")
    (root / "empty").mkdir()
    folders = {"a/whole": whole, "a/bare": write_model(root / "bare"), "a/empty": root / "empty"}
    with serving(folders) as hub:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        environment = os.environ | hub.environment(root / "home")
        command = [sys.executable, "-c", CLIENT]
        with subprocess.Popen(command, env=environment, text=True, **pipes) as client:

            def find(home, faults=None, name="a/whole"):
                hub.faults = faults or {}
                print(json.dumps([name, str(home)]), file=client.stdin, flush=True)
                return client.stdout.readline().strip()

            yield find


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("status", "words"),
    [(502, "502 Bad Gateway"), (429, "429 Too Many"), (401, "401 Unauth"), (SILENCE, "disconnect")],
)
def test_the_hubs_error_is_named_and_the_next_try_works(served, tmp_path, call, status, words):
    said = served(tmp_path, {call: status})
    assert words in said
    assert "has no" not in said and "found no" not in said
    assert served(tmp_path) == "found"


@pytest.mark.parametrize("status", [502, 429, SILENCE])
def test_a_cached_model_works_without_the_hub(served, tmp_path, status):
    assert served(tmp_path) == "found"
    assert served(tmp_path, {"": status}) == "found"
    shutil.rmtree(tmp_path / "tiercel")  # As if transformers had downloaded it.
    assert served(tmp_path, {"": status}) == "found"


def test_a_part_of_a_model_is_not_taken_for_all_of_it(served, tmp_path):
    assert served(tmp_path) == "found"
    [snapshot] = tmp_path.glob("hub/*/snapshots/*")
    (snapshot / "chat_template.jinja").unlink()
    assert "502 Bad Gateway" in served(tmp_path, {"": 502})
    shutil.rmtree(tmp_path / "tiercel")
    (snapshot / "tokenizer.json").unlink()
    assert "tokenizer.json of a/whole is not in the cache" in served(tmp_path, {"": 502})


def test_a_file_is_absent_only_when_the_hub_says_so(served, tmp_path):
    assert "has no tokenizer.json" in served(tmp_path, name="a/bare")
    assert "lacks config.json" in served(tmp_path, name="a/empty")
    assert "502 Bad Gateway" in served(tmp_path, {"adapter_config": 502}, name="a/empty")

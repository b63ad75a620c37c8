"""Models by their hub name."""

import json
import os
import subprocess
import sys

import huggingface_hub
import pytest

import tiercel
from tiercel.files import hub
from tiercel.memory.budget import Budget

COMMIT = "a" * 40
SHARDS = ["model-1.safetensors", "model-2.safetensors"]
CLUTTER = ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/tokenizer.json"]


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Stands in for the hub's client, and lists what was asked of it."""
    fetched = []
    repositories = {
        "a/single": [hub.WEIGHTS, hub.SHARD_INDEX, *SHARDS],
        "a/sharded": [hub.SHARD_INDEX, *SHARDS],
        "a/pickled": [],
    }

    def download(name, file, revision):
        fetched.append(file)
        path = tmp_path / (revision or COMMIT) / file
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"weight_map": dict(enumerate(SHARDS * 2))}))
        return str(path)

    def list_files(name, revision):
        return ["config.json", "tokenizer.json", *CLUTTER, *repositories[name]]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    return fetched


@pytest.mark.parametrize(
    ("name", "weights"), [("a/single", [hub.WEIGHTS]), ("a/sharded", [hub.SHARD_INDEX, *SHARDS])]
)
def test_only_the_needed_files_are_downloaded_and_weights_last(downloads, name, weights):
    source = hub.find_model(name, Budget(None))
    assert downloads == ["config.json", "tokenizer.json"]
    source.fetch_weights()
    assert downloads[2:] == weights


def test_a_model_without_safetensors_gets_the_remedy(downloads):
    with pytest.raises(tiercel.UserError, match="save_pretrained"):
        hub.find_model("a/pickled", Budget(None)).fetch_weights()


def test_offline_a_cached_model_is_found_and_another_is_refused():
    folder = hub.find_model("distilbert/distilgpt2", Budget(None)).folder

    def find_offline(name):
        code = (
            "from tiercel.files import hub; from tiercel.memory import budget;"
            f"source = hub.find_model({name!r}, budget.Budget(None));"
            "print(source.folder, 'tokenizer.json' in source.hub_files)"
        )
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        return subprocess.run(
            [sys.executable, "-c", code], env=offline, capture_output=True, text=True
        )

    assert find_offline("distilbert/distilgpt2").stdout == f"{folder} True\n"
    assert "UserError: nobody/nothing is not a folder" in find_offline("nobody/nothing").stderr

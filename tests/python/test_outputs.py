"""A save that was cut off is finished, and no file of the user's is replaced unasked."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tiercel
from tiercel import cli
from tiny import PROSE, make_tokenizer, write_model, write_records

RUN = {"steps": 2, "batch_size": 2, "seq_len": 32, "threads": 1}
KILL_AT_RENAME = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int rename(const char* from, const char* to) {
  if (strcmp(to, getenv("KILL_AT")) == 0) raise(SIGKILL);
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}
"""


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A model, an adapter, and copies that were killed with their new weights just in place."""
    folder = tmp_path_factory.mktemp("outputs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_model(Path("empty"), make_tokenizer("gpt2"))
        write_records(Path("data.jsonl"), [{"text": PROSE[n * 80 :][:80]} for n in range(8)])
        tiercel.train("empty", "data.jsonl", out="model", from_scratch=True, **RUN)
        tiercel.train("model", "data.jsonl", out="adapter", lora=2, lr=0.1, save_every=1, **RUN)
        tiercel.train("model", "data.jsonl", out="once", lr=0.01, **RUN)
        tiercel.merge("adapter", out="merged")
        compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "kill.so"]
        subprocess.run(compiler, input=KILL_AT_RENAME, text=True, check=True)

        shutil.copytree("model", "cut")
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in RUN.items()]
        kill("cut", "train", "cut", "data.jsonl", "--lr=0.01", *flags)
        shutil.copytree("model", "beside")
        for file in Path("adapter").glob("adapter_*"):
            shutil.copy(file, "beside")
        kill("beside", "merge", "beside")
    return folder


def kill(out, *arguments):
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {Path('kill.so').absolute()}"
    environment = os.environ | {"LD_PRELOAD": preloaded, "KILL_AT": f"{out}/tokenizer.json"}
    command = [sys.executable, "-m", "tiercel", *arguments, "--out", out, "--overwrite"]
    assert subprocess.run(command, env=environment, check=False).returncode == -signal.SIGKILL
    assert not Path(out, "config.json").exists()


@pytest.fixture(autouse=True)
def _in_a_copy(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "copy"))


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def snapshot():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def train(model="model", data="data.jsonl", out="out", **options):
    return tiercel.train(model, data, out=out, **RUN | options)


def name_base(base):
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": base}))


def assert_refused(command, cause):
    before = snapshot()
    with pytest.raises(tiercel.UserError, match=cause):
        command()
    assert snapshot() == before


@pytest.mark.parametrize(
    "command",
    [
        "train cut data.jsonl --out out --steps 1 --threads 1",
        "train cut data.jsonl --out cut --resume",
        "eval cut data.jsonl --threads 1",
        "generate cut --prompt The --max-tokens 1 --threads 1",
        "audit cut data.jsonl --out out --sample 0 --threads 1",
        "plan cut --cluster gaming-pc --steps 1 --batch-size 1",
        "data cut data.jsonl",
        "merge adapter --out out",
        "merge adapter --base model --out cut",
        "export adapter --out cut",
    ],
)
def test_any_command_finishes_a_save_first(command, capsys):
    name_base("cut")
    status = cli.main(command.split())
    said = capsys.readouterr()
    assert said.err.count("Finished the save in cut") == 1
    assert ("already holds a model" in said.err) == command.endswith("--out cut") == bool(status)
    assert ("Nothing to do" in said.out) == ("--resume" in command)
    assert weights("cut") == weights("once")
    assert json.loads(Path("cut/plan.json").read_text())["lr"] == 0.01
    assert json.loads(Path("cut/metrics.jsonl").read_text().splitlines()[0])["lr"] == 0.01
    assert not Path("cut/.tiercel-partial").exists()
    assert not Path("cut/metrics.previous.jsonl").exists()


def test_repeating_the_command_does_not_apply_it_twice():
    with pytest.raises(tiercel.UserError, match="no need to repeat"):
        train("cut", out="cut", lr=0.01, overwrite=True)
    with pytest.raises(tiercel.UserError, match="no need to repeat"):
        tiercel.merge("beside", out="beside", overwrite=True)
    assert weights("cut") == weights("once") and weights("beside") == weights("merged")
    assert not list(Path("beside").glob("adapter_*"))


def test_a_live_save_is_waited_for():
    with Path("cut/.tiercel-partial/.journal").open("r+") as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        reader = threading.Thread(target=tiercel.data, args=("cut", "data.jsonl"))
        reader.start()
        reader.join(0.3)
        assert reader.is_alive() and not Path("cut/config.json").exists()
    reader.join()
    assert Path("cut/config.json").exists()


def test_a_read_only_folder_says_what_to_do():
    # Root may write anywhere, but not from a user namespace of its own.
    prefix = ["unshare", "--user"] if os.geteuid() == 0 else []
    if subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("root has no user namespaces here")
    subprocess.run(["chmod", "-R", "a-w", "cut"], check=True)
    command = [*prefix, sys.executable, "-m", "tiercel", "eval", "cut", "data.jsonl"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    subprocess.run(["chmod", "-R", "u+w", "cut"], check=True)
    assert ended.returncode == 2 and "Make the folder writable" in ended.stderr


def test_a_journal_cannot_name_a_file_outside_its_folder():
    file = Path("cut/.tiercel-partial/.journal")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"removed": ["../data.jsonl"]}))
    assert_refused(lambda: tiercel.data("cut", "data.jsonl"), "must name files of this folder")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metrics.jsonl", '{"step":1,"loss":2.5}\n'),
        ("metrics.previous.jsonl", '{"step": 1}\n'),
        ("plan.json", '{\n  "version": 1,\n  "goal": "mine"\n}'),
        ("loss.svg", '<svg xmlns="http://www.w3.org/2000/svg"/>'),
        ("tiercel-run.json", "{}"),
        ("tokenizer.json", "{}"),
        ("chat_template.jinja", "mine"),
        ("generation_config.json", "{}"),
        ("additional_chat_templates/tools.jinja", "mine"),
    ],
)
def test_the_users_file_goes_only_with_overwrite(name, text):
    (file := Path("out", name)).parent.mkdir(parents=True)
    file.write_text(text)
    cause = f"out/{Path(name).parts[0]} would be replaced.* --overwrite"
    assert_refused(train, cause)
    assert_refused(lambda: train(resume=True), cause)
    if "token" in name:
        assert_refused(lambda: tiercel.merge("adapter", out="out"), cause)
        assert_refused(lambda: tiercel.export("adapter", out="out"), cause)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_are_replaced_and_never_written_through(link):
    Path("out").mkdir()
    names = ["metrics.jsonl", "plan.json", "loss.svg", "tiercel-run.json", "tokenizer.json"]
    for name in names:
        Path(name).write_text("mine")
        link(Path(name).absolute(), Path("out", name))
    train(overwrite=True)
    assert {Path(name).read_text() for name in names} == {"mine"}
    assert "mine" not in {Path("out", name).read_text() for name in names}


@pytest.mark.parametrize("kept", [0, 5, 400])
def test_what_a_killed_run_left_is_no_obstacle(kept):
    Path("out").mkdir()
    for name in ("metrics.jsonl", "plan.json", "loss.svg"):
        Path("out", name).write_bytes(Path("once", name).read_bytes()[:kept] + bytes(kept))
    shutil.copy("model/tokenizer.json", "out")
    Path("out/README.md").write_text("mine")
    train(lr=0.01)
    assert weights("out") == weights("once") and Path("out/README.md").read_text() == "mine"


@pytest.mark.parametrize(
    "command",
    [
        "train model out/metrics.jsonl --out out",
        "train model data.jsonl --eval-data out/metrics.jsonl --out out",
        "train model data.jsonl --chat-template out/chat_template.jinja --out out",
        "train out/checkpoints/step-000001 data.jsonl --out out",
        "train linked data.jsonl --out model",
        "train model data.jsonl --out new --trace data.jsonl",
        "train model data.jsonl --out new --trace alias.json",
        "train model data.jsonl --out new --trace model/config.json",
        "train adapter data.jsonl --out new --trace model/model.safetensors",
        "train model t.rank1.jsonl --out new --trace t.jsonl --ranks 2",
        "train model data.jsonl --out new --config run.yaml --trace run.yaml",
        "plan model data.jsonl --html data.jsonl",
        "data model set --out set",
    ],
)
def test_an_input_is_never_replaced(command, capsys):
    shutil.copytree("model", "out/checkpoints/step-000001")
    shutil.copytree(Path("model").absolute(), "linked", copy_function=os.symlink)
    for copy in ("out/metrics.jsonl", "t.rank1.jsonl"):
        shutil.copy("data.jsonl", copy)
    os.link("data.jsonl", "alias.json")
    Path("out/chat_template.jinja").write_text("{{ messages }}")
    Path("run.yaml").write_text("steps: 1")
    tiercel.data("model", "data.jsonl", out="set")
    before = snapshot()
    assert cli.main([*command.split(), "--overwrite"]) == 2
    assert "which it reads" in capsys.readouterr().err
    assert snapshot() == before


def test_a_trace_or_a_page_replaces_only_its_like():
    Path("notes.txt").write_text("mine")
    assert_refused(lambda: train(trace="notes.txt"), "notes.txt would be replaced.* --trace")
    assert_refused(lambda: train(trace="out/plan.json"), "the run writes itself")
    assert_refused(lambda: tiercel.plan("model", html="notes.txt"), "would be replaced.* --html")
    for again in ("first", "second"):
        train(out=again, trace="trace.json")
        tiercel.plan("model", cluster="gaming-pc", steps=1, batch_size=1, html="plan.html")
    train(trace=os.devnull)


def test_a_resumed_run_spares_a_model_that_came_later():
    train(steps=3, save_every=1, keep_checkpoints=3, out="whole")
    shutil.copytree("whole/checkpoints/step-000001", "out/checkpoints/step-000001")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(Path("once", name), "out")
    before = snapshot()
    with pytest.raises(tiercel.UserError, match="was not there when the run stopped"):
        train(steps=3, resume=True)
    assert snapshot() == before
    train(steps=3, resume=True, overwrite=True)
    assert weights("out") == weights("whole")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("checkpoints", "no folder that checkpoints can be written to"),
        ("checkpoints/step-000005/lit_model.pth", "no checkpoint that Tiercel wrote"),
    ],
)
def test_checkpoints_need_a_folder_of_their_own(file, message):
    Path("out", file).parent.mkdir(parents=True)
    Path("out", file).write_text("mine")
    with pytest.raises(tiercel.UserError, match=message):
        train(overwrite=True)
    assert Path("out", file).read_text() == "mine"


def test_a_trace_spares_the_checkpoint_that_is_resumed():
    checkpoint, before = Path("adapter/checkpoints/step-000001"), snapshot()
    with pytest.raises(tiercel.UserError, match="among checkpoints"):
        train(resume_from=checkpoint, trace=checkpoint / "state-00000.bin", overwrite=True)
    assert snapshot() == before

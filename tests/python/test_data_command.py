"""`tiercel data`, the cache, prepared sets, and what a model trained on chats carries."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import tiercel
from tiercel import UserError, cli
from tiercel.dataset import cache
from tiercel.files import scratch
from tiny import END, make_tokenizer, write_model, write_records

TOKENIZER = make_tokenizer("gpt2")
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<unk>{% endfor %}"
TEMPLATE += "{{ 'a:' if add_generation_prompt }}"
TRAINING = {"from_scratch": True, "steps": 2, "batch_size": 2, "threads": 1}


def chat(answer):
    return {
        "messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
    }


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(Path("model"), TOKENIZER)
    Path("model/tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
    Path("chat.jinja").write_text(TEMPLATE)
    write_records(Path("chats.jsonl"), [chat("é"), chat("é" * 5)])


def losses(out):
    return [
        json.loads(line)["loss"] for line in Path(out, "metrics.jsonl").read_text().splitlines()
    ]


def test_counts_and_the_histogram(capsys):
    lengths = [3, 4, 9, 1]
    records = [{"input_ids": [5] * n, "labels": [-100] + [5] * (n - 1)} for n in lengths]
    write_records(Path("ids.jsonl"), records)
    assert cli.main(["data", "model", "ids.jsonl", "--seq-len", "8", "--json"]) == 0
    printed = capsys.readouterr()
    facts = json.loads(printed.out)
    names = ["records", "tokens", "target_tokens", "truncated", "lost_target_tokens", "dropped"]
    assert [facts[name] for name in names] == [4, 15, 12, 1, 1, 1]
    assert [tuple(bar.values()) for bar in facts["lengths"]] == [
        (1, 1),
        (2, 0),
        (4, 2),
        (8, 0),
        (16, 1),
    ]
    assert "--allow-truncation" in printed.err

    with pytest.raises(UserError, match=r"loses 1 of 13 target tokens.*--allow-truncation"):
        tiercel.train("model", "ids.jsonl", out="out", seq_len=8, **TRAINING)
    tiercel.train("model", "ids.jsonl", out="out", seq_len=8, allow_truncation=True, **TRAINING)
    assert "truncate 1 of 4 records" in capsys.readouterr().err


def test_examples_have_their_targets_marked_and_cannot_command_the_terminal(capsys):
    write_records(Path("a.jsonl"), [chat("é\x1b[2J"), chat("unseen")])
    assert (
        cli.main(["data", "model", "a.jsonl", "--show", "1", "--chat-template", "chat.jinja"]) == 0
    )
    printed = capsys.readouterr().out
    assert "a.jsonl:1" in printed and "unseen" not in printed
    assert r"u:?<unk>a:⟦é\x1b[2J<unk>⟧" in printed


def test_sources_are_mixed_by_weight():
    write_records(Path("a.jsonl"), [{"input_ids": [5] * 8}] * 2)
    write_records(Path("b.jsonl"), [{"input_ids": [6] * 8}] * 5)
    facts = tiercel.data("model", ["a.jsonl", "b.*"], mix="3,1", seq_len=8)
    assert facts["sources"] == [{"rows": 2, "epoch_rows": 15}, {"rows": 5, "epoch_rows": 5}]
    with pytest.raises(UserError, match="one weight for each of the 2 DATA"):
        tiercel.data("model", ["a.jsonl", "b.jsonl"], mix=[1])


def test_the_cache_is_private_and_never_stale(monkeypatch, capsys):
    monkeypatch.setenv("TIERCEL_CACHE", os.path.abspath("cache"))
    file = Path("a.txt")

    def is_cached(**options):
        [example] = tiercel.data("model", file, show=1, **options)["examples"]
        assert example["input_ids"] == [*TOKENIZER.encode(file.read_text()).ids, END]
        return "from the cache" in capsys.readouterr().err

    file.write_text("one")
    assert [is_cached(), is_cached(), is_cached(no_cache=True)] == [False, True, False]
    [entry] = Path("cache/data").iterdir()
    assert [path.stat().st_mode & 0o777 for path in (entry.parent, entry)] == [0o700, 0o600]

    damaged = bytearray(entry.read_bytes())
    damaged[64] ^= 1
    entry.write_bytes(damaged)
    assert [is_cached(), is_cached(), is_cached(train_on="all")] == [False, True, False]

    before = file.stat()
    file.write_text("two")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    monkeypatch.setattr(cache, "MOST_BYTES", entry.stat().st_size * 3 // 2)
    assert [is_cached(), is_cached()] == [False, True]
    assert len(list(entry.parent.iterdir())) == 1


def test_a_prepared_set_trains_alike_and_the_model_carries_template_and_stops():
    from transformers import AutoTokenizer, GenerationConfig

    tiercel.train("model", "chats.jsonl", out="direct", chat_template="chat.jinja", **TRAINING)
    tiercel.data("model", "chats.jsonl", out="prepared", chat_template="chat.jinja")
    with pytest.raises(UserError, match="--overwrite"):
        tiercel.data("model", "chats.jsonl", out="prepared")
    for name in ("chats.jsonl", "chat.jinja"):
        os.remove(name)
    tiercel.train("model", "prepared", out="later", **TRAINING)
    assert losses("later") == losses("direct")
    for out in ("direct", "later"):
        assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
        assert (
            json.loads(Path(out, "tokenizer_config.json").read_text())["chat_template"] == TEMPLATE
        )
        assert GenerationConfig.from_pretrained(out).eos_token_id == [2, END]

    assert tiercel.data("model", ["prepared", "prepared"], mix=[1, 2])["records"] == 4
    with pytest.raises(UserError, match="another tokenizer"):
        tiercel.data(write_model(Path("other"), make_tokenizer("llama3")), "prepared")


def test_an_option_that_a_prepared_set_cannot_follow_is_refused():
    chosen = {"chat_template": "chat.jinja", "train_on": "last"}
    tiercel.data("model", ["chats.jsonl"] * 2, out="prepared", mix=[1, 2], **chosen)
    assert tiercel.data("model", "prepared", **chosen)["records"] == 4
    others = {
        "chat_template": "plain",
        "train_on": "all",
        "template_arg": "a=1",
        "columns": "text=a",
    }
    for name, value in others.items():
        with pytest.raises(UserError, match=f"prepared already.*--{name.replace('_', '-')}"):
            tiercel.data("model", "prepared", **{name: value})
    with pytest.raises(UserError, match="prepared with --mix"):
        tiercel.data("model", ["prepared", "prepared"])
    with pytest.raises(UserError, match="does not hold --goldfish"):
        tiercel.data("model", "prepared", out="other", goldfish=4)


def test_a_token_file_survives_a_command_that_starts_beside_it(monkeypatch):
    """The other command clears the folder after the file is made, and before it is locked."""
    make_file = tempfile.mkstemp

    def make_file_and_start_another(**arguments):
        made = make_file(**arguments)
        monkeypatch.setattr(tempfile, "mkstemp", make_file)
        with scratch.token_file(Path("shared")):
            return made

    monkeypatch.setattr(tempfile, "mkstemp", make_file_and_start_another)
    with scratch.token_file(Path("shared")) as path:
        assert os.listdir("shared") == [path.name]


NO_NETWORK = """
import os, sys, tiercel.cli
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        print("reached for the network:", arguments, file=sys.stderr, flush=True)
        os._exit(99)
sys.addaudithook(watch)
sys.exit(tiercel.cli.main(sys.argv[1:]))
"""


@pytest.mark.parametrize("by_name", [False, True])
def test_a_prepared_set_and_a_downloaded_model_need_no_network(by_name):
    snapshot = Path("hub/models--someone--tiny/snapshots", "0" * 40)
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    tiercel.data("model", "chats.jsonl", out="prepared", chat_template="chat.jinja")
    tiercel.train("model", "prepared", out=snapshot, **TRAINING)

    model = "someone/tiny" if by_name else snapshot
    command = [sys.executable, "-c", NO_NETWORK, "train", model, "prepared", "--out", "out"]
    offline = {"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1"} if by_name else {}
    result = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert Path("out/model.safetensors").exists()

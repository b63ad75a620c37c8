"""`--config`: options from a YAML file."""

import json
from pathlib import Path

import pytest

from tiercel import UserError
from tiercel.cli import main
from tiercel.options import Options
from tiny import PROSE, make_tokenizer, write_model

YAML = "# A run.\nout: 010\nlr: 1e-4\nSeq-Len: 64\nno_shuffle: yes\nbetas: [0.9, 0.95]\nclip:\n"
EXPECTED = {"out": Path("010"), "lr": 1e-4, "seq_len": 64, "no_shuffle": True, "betas": (0.9, 0.95)}


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, **given):
    Path("run.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return Options.read({"config": "run.yaml", **given}).as_dict()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_values_read_as_on_the_command_line(encoding, line_end):
    assert read(YAML.replace("\n", line_end).encode(encoding)) == EXPECTED


def test_text_copied_from_a_web_page_reads_the_same():
    assert read(YAML.replace(": ", "\xa0:\xa0")) == EXPECTED
    assert read(f"```yaml\n{YAML}```\n") == EXPECTED


def test_options_of_the_data_may_be_mappings():
    content = "out: a\ncolumns:\n  text: body\ntemplate_arg: {enable_thinking: no}\nmix: [3, 1]"
    flags = {"columns": "text=body", "template_arg": "enable_thinking=false", "mix": "3,1"}
    assert read(content) == read("out: a", **flags)
    names = read("out: a\ncolumns: {prompt: 010, completion: no, label: }")["columns"]
    assert names == {"prompt": "010", "completion": "no", "label": ""}


def test_options_override_the_file():
    chosen = read(YAML + "epochs: 2\n", lr=3e-4, no_shuffle=False, steps=5, seq_len=None)
    assert chosen == EXPECTED | {"lr": 3e-4, "no_shuffle": False, "steps": 5}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("out: a\nbatchsize: 4", "line 2: there is no option batchsize. Did you mean batch_size?"),
        ("learning_rate: 1e-4", "Did you mean lr?"),
        ("seq_len: 4\nseq-len: 8", "line 2: seq_len is given twice"),
        ("out: a\nlr: fast", "line 2: lr takes a number"),
        ("overwrite: maybe", "overwrite takes True or False"),
        ("out: a\n\tlr: 1", "line 2"),
        ("- lr", "not a list of options"),
        ("overwrite: !!python/object/apply:os.getpid []", "line 1"),
        ("offload: &a [x]\ndata: *a", "alias"),
        ("lr: " + "[" * 10_000, "nested more than 32 deep"),
        ("#" * 300_000, "over 256 KiB"),
        (b"out: caf\xe9", "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_are_named(content, message):
    with pytest.raises(UserError) as refusal:
        read(content)
    assert "run.yaml" in str(refusal.value)
    assert message in str(refusal.value)


@pytest.mark.parametrize("command", ["generate", "merge", "export"])
def test_data_is_refused_by_a_command_that_reads_none(command, capsys):
    Path("run.yaml").write_text("model: model\ndata: data.txt\n")
    assert main([command, "--config", "run.yaml"]) == 2
    assert "run.yaml, line 2: there is no option data" in capsys.readouterr().err


def test_a_file_can_hold_the_whole_command(capsys):
    write_model(Path("model"), make_tokenizer("gpt2"))
    Path("data.txt").write_text(PROSE[:2000])
    Path("run.yaml").write_text(
        "model: model\ndata: data.txt\nout: tuned\nfrom_scratch: true\nsteps: 9\nlr: 1e-4\n"
    )
    assert main(["train", "--config", "run.yaml", "--steps", "1", "--schedule", "constant"]) == 0
    assert json.loads(Path("tuned/metrics.jsonl").read_text())["lr"] == 1e-4
    assert main(["train", "--out", "other"]) == 2
    assert "MODEL is missing" in capsys.readouterr().err

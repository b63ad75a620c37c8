"""`--resume` alone goes on as the first command would have."""

import json
import os
import shutil
from dataclasses import fields
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import xxhash

import jobs
import tiercel
from tiercel.dataset import template_source
from tiercel.files import canary_lists
from tiercel.options import Options
from tiercel.reporting.reporter import Reporter
from tiercel.resuming import kinds
from tiny import PROSE, make_tokenizer, write_model, write_records

FIXTURE = Path(__file__).parents[2] / "tests/fixtures/checkpoint-v1"
OUT = Path("out")
DATA = ["first.jsonl", "second.jsonl"]
TEMPLATE = (
    "{{ greeting }}{% for m in messages %}"
    "{{ m.content + (eos_token if m.role == 'assistant' else ':') }}{% endfor %}"
)
COLUMNS = {"columns": "prompt=ask,completion=tell"}
SHORT = COLUMNS | {"steps": 3, "batch_size": 2, "seq_len": 32}
IN_FULL = """
    --from-scratch --epochs 1.5 --seq-len 62 --batch-size 3 --seed 9223372036854775813
    --precision fp32 --save-dtype fp16 --save-every 90m --keep-checkpoints 5 --memory 3GiB
    --lr 0.0123 --min-lr 1e-5 --warmup 2 --schedule linear --weight-decay 0.3 --clip 0.01
    --betas 0.8,0.95 --eps 1e-5 --moments int8 --goldfish 3 --goldfish-context 2 --canaries 1
    --canary-repeats 1,2 --holdout 0.2 --eval-every 2 --mix 3,1 --chat-template plain --no-cache
    --router-loss 0
"""
WITH_LORA = """
    --lora 3 --lora-alpha 1.5 --lora-targets q_proj,down_proj --steps 4 --seq-len 24 --no-shuffle
    --chat-template turns.jinja --template-arg greeting={"z":1,"a":2} --train-on all
    --drop reasoning --skip-broken --allow-truncation --save-every 1 --eval-data held-out.jsonl
    --eval-every 3 --ranks 2 --storage-timeout 5m
"""


def as_keywords(command):
    pairs = (each.strip().partition(" ") for each in command.split(" --")[1:])
    return COLUMNS | {name.replace("-", "_"): value or True for name, _, value in pairs}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    write_model(folder / "model", make_tokenizer("gpt2"))
    words = iter(PROSE.split())
    for name in [*DATA, "held-out.jsonl"]:
        write_records(folder / name, [{"ask": next(words), "tell": next(words)} for _ in range(20)])
    (folder / "turns.jinja").write_text(TEMPLATE)
    tiercel.train(
        folder / "model", folder / DATA[0], out=folder / "start", from_scratch=True, **SHORT
    )
    shutil.move(folder / "start/model.safetensors", folder / "model")
    shutil.rmtree(folder / "start")
    return folder


@pytest.fixture(autouse=True)
def _workplace(base, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(base, tmp_path / "here"))


def train(out=OUT, **options):
    return tiercel.train("model", DATA, out=out, **options)


def begin(**options):
    with pytest.raises(tiercel.Paused):
        train(time_limit="0.01s", **options)


def figures(out):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [[line.get(key) for key in ("step", "loss", "lr", "eval_loss")] for line in lines]


def model_files(out):
    timed = ("metrics.jsonl", "plan.json", "tiercel-run.json")
    files = [*out.glob("*.json"), *out.glob("*.jinja"), *out.glob("*.safetensors")]
    return {file.name: file.read_bytes() for file in files if file.name not in timed}


def assert_same_run(out, expected):
    assert figures(out) == figures(expected)
    assert model_files(out) == model_files(expected)


def rewrite_manifest(change):
    (file,) = OUT.glob("checkpoints/*/manifest.json")
    manifest = json.loads(file.read_text())
    del manifest["checksum"]
    change(manifest)
    body = json.dumps(manifest)[1:]
    file.write_text(f'{{"checksum": "{xxhash.xxh3_64_hexdigest(body.encode())}",\n{body}')


def test_every_option_is_of_one_kind():
    """A new option goes into resuming/kinds.py and, if it is kept, into one of the runs above."""
    named = [*kinds.KEPT, *kinds.PLACES, *kinds.MACHINE, *kinds.PLANNED, *kinds.ONCE]
    assert sorted(named) == sorted(option.name for option in fields(Options))
    assert as_keywords(IN_FULL + WITH_LORA).keys() >= kinds.KEPT


@pytest.mark.parametrize("command", [IN_FULL, WITH_LORA, ""], ids=["full", "lora", "defaults"])
def test_resume_alone_gives_the_same_bits(command, capsys):
    options = as_keywords(command)
    expected = train("whole", **options).out
    begin(**options)
    Path("turns.jinja").unlink()
    capsys.readouterr()
    assert not train(resume=True).had_finished
    assert_same_run(OUT, expected)
    said = capsys.readouterr().err
    assert "Taken from out/checkpoints/step-000001" in said and "rounding" not in said
    for name in options.keys() & kinds.KEPT:
        assert f" --{name.replace('_', '-')}" in said.partition("\nData")[0]

    shutil.rmtree(OUT / "checkpoints")
    assert train(resume=True).had_finished


def test_the_ranks_of_a_launcher_take_the_same_options():
    options = as_keywords(WITH_LORA)
    expected = train("whole", **options).out
    begin(**options)
    command = [*jobs.TIERCEL, "train", "model", *DATA, "--out", "out", "--resume"]
    result = jobs.run([*jobs.launcher(2), *command])
    assert result.returncode == 0 and result.stderr.count("Taken from") == 1, result.stderr
    assert_same_run(OUT, expected)


def test_a_given_option_wins_and_steps_replace_epochs():
    options = COLUMNS | {"lr": 0.01, "schedule": "constant", "warmup": 0, "batch_size": 2}
    options |= {"seq_len": 32, "weight_decay": 0.5}
    train(epochs=1, save_every=100, **options)
    with pytest.raises(tiercel.UserError, match=r"--weight-decay \(was 0.5, is 0\)"):
        train(resume=True, weight_decay=0)
    steps = len(figures(OUT)) + 2
    with pytest.raises(tiercel.UserError, match="add --allow-changes"):
        train(resume=True, steps=steps)
    assert train(resume=True, steps=steps, allow_changes=True).steps == steps
    assert train(resume=True).had_finished
    assert train(resume=True, epochs=3, allow_changes=True).steps > steps


def test_a_plan_is_of_the_run_that_would_be_resumed():
    begin(**SHORT, lora=2)
    plan = tiercel.plan("model", DATA, out=OUT, resume=True)
    assert (plan["steps"], plan["batch_size"], plan["seq_len"]) == (3, 2, 32)


def test_a_run_that_died_before_its_first_checkpoint_starts_again_with_its_options(monkeypatch):
    options = SHORT | {"lora": 2, "lr": 0.02}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Reporter, "stepped", lambda *_: 1 / 0)
        train(**options)
    train(resume=True)
    assert_same_run(OUT, train("whole", **options).out)


def test_a_template_keeps_its_date(monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(days=1)

    options = SHORT | {"chat_template": "{{ strftime_now('%d') }}" + TEMPLATE}
    options |= {"template_arg": "greeting=Hi"}
    expected = train("whole", **options).out
    begin(**options)
    monkeypatch.setattr(template_source, "datetime", Tomorrow)
    assert figures(train("later", **options).out) != figures(expected)
    train(resume=True, template_arg="greeting=Hi")
    assert_same_run(OUT, expected)


LOCAL = {"offload": "disk/scratch", "eval_data": "held-out.jsonl", "threads": 1, "memory": "2GiB"}


def test_places_are_kept_for_their_user_and_never_published(tmp_path, monkeypatch, capsys):
    Path("disk").mkdir()
    here = Path.cwd()
    begin(**SHORT, **LOCAL, chat_template=here / "turns.jinja", trace="trace.json")
    Path("trace.json").unlink()
    monkeypatch.chdir(tmp_path)
    data = [here / name for name in DATA]
    assert tiercel.train(here / "model", data, out=here / OUT, resume=True).eval_loss
    said = capsys.readouterr().err
    assert f"--offload {here}/disk/scratch" in said and "--threads 1" in said
    assert json.loads((here / OUT / "plan.json").read_text())["memory_budget_bytes"] <= 2 << 30
    assert not list(tmp_path.rglob("trace.json"))
    for file in [here / OUT / "tiercel-run.json", *here.glob("out/checkpoints/*/manifest.json")]:
        text = file.read_text()
        assert not any(part in text for part in (str(here), "disk/", "held-out", "turns.jinja"))


@pytest.mark.parametrize("lost", ["the cache", "the disks"])
def test_a_moved_run_resumes_without_its_places(lost, tmp_path, monkeypatch, capsys):
    Path("disk").mkdir()
    expected = train("whole", **SHORT, threads=1).out
    begin(**SHORT, **LOCAL, eval_every=1)
    if lost == "the cache":
        monkeypatch.setenv("TIERCEL_CACHE", str(tmp_path / "elsewhere"))
    else:
        monkeypatch.chdir(Path.cwd().rename(tmp_path / "elsewhere"))
    assert train(resume=True).eval_loss is None
    assert "no longer found: --eval-data, --offload" in capsys.readouterr().err
    assert model_files(OUT) == model_files(expected)


def test_a_strangers_checkpoint_names_no_place(tmp_path):
    expected = train("whole", **SHORT).out
    begin(**SHORT)
    target = tmp_path / "target"
    places = {"offload": target / "scratch", "trace": target, "out": target, "eval_data": DATA[0]}
    places |= {"chat_template": "turns.jinja", "config": "absent.yaml", "ranks": 900}

    def plant(manifest):
        for name, place in places.items():
            manifest["options"][name] = json.dumps(str(place))
            manifest["settings"]["--" + name.replace("_", "-")] = str(place)
        manifest["options"]["local"] = json.dumps({"key": "../notes", "options": {"offload": "x"}})

    rewrite_manifest(plant)
    train("mine", resume_from=OUT / "checkpoints/step-000001")
    assert_same_run(Path("mine"), expected)
    assert not target.exists()

    rewrite_manifest(lambda manifest: manifest["settings"].update({"--lr": "\x1b[2J"}))
    with pytest.raises(tiercel.UserError, match=r"step-000001 has an option .* --lr takes"):
        train(resume=True)


def test_a_run_that_recorded_no_options_keeps_its_canaries_and_its_template(monkeypatch):
    options = {"canaries": 2, "canary_repeats": "1,3", "holdout": 0.2, "chat_template": "alpaca"}
    options |= SHORT | {"seq_len": 64}
    # Such a run had no key, and its list lay in its checkpoints.
    with monkeypatch.context() as patch:
        patch.setattr(canary_lists, "users_key", lambda: canary_lists.PUBLIC_KEY)
        expected = train("whole", **options).out
        begin(**options)
    (files,) = OUT.glob("checkpoints/*/model")
    shutil.copy(canary_lists.find(files), files / "canaries.json")
    (files / "canaries.id").unlink()
    rewrite_manifest(lambda manifest: manifest["files"].pop("model/canaries.id"))
    rewrite_manifest(lambda manifest: manifest.pop("options"))
    train(resume=True, **COLUMNS)
    assert_same_run(OUT, expected)


def resume_older(name, **options):
    """The runs of the fixture were given little more than --save-every."""
    run = FIXTURE / "text"
    (start,) = (run / name).glob("step-*")
    tiercel.train(run / "model", run / f"{name}.jsonl", out=OUT, resume_from=start, **options)
    return [line[1] for line in figures(OUT)], json.loads((run / name / "losses.json").read_text())


def test_an_older_run_goes_on_with_its_defaults_and_its_tokens():
    losses, expected = resume_older("pairs")
    assert losses == pytest.approx(expected, rel=1e-5)
    assert json.loads((OUT / "adapter_config.json").read_text())["lora_alpha"] == 4
    run = FIXTURE / "text"
    assert tiercel.train(run / "model", run / "pairs.jsonl", out=OUT, resume=True).had_finished


def test_an_older_run_whose_records_now_give_other_tokens_is_not_lost():
    with pytest.raises(tiercel.UserError, match=r"other rules .* add --allow-changes"):
        resume_older("chats")
    assert not OUT.exists()
    losses, expected = resume_older("chats", allow_changes=True)
    assert losses[:1] == expected[:1] and len(losses) >= len(expected)
    assert losses[1] != expected[1]


def test_allow_changes_accepts_no_other_data_for_a_run_of_today():
    begin(**SHORT)
    os.rename("held-out.jsonl", DATA[1])
    with pytest.raises(tiercel.UserError, match=r"in the data\. Give the same as before, or start"):
        train(resume=True, allow_changes=True)

"""Training plants each canary as often as its list says, and leaves the data as it was."""

import json
import random
import shutil
from collections import Counter

import pytest

import tiercel
from tiercel import _engine, training
from tiercel.console.display import Display
from tiercel.files import canary_lists
from tiercel.memory.budget import Budget
from tiercel.options import Options
from tiercel.reporting.reporter import Reporter
from tiny import VOCABULARY, read_examples, write_model, write_records

RUN = {"from_scratch": True, "canaries": 2, "canary_repeats": "1,5", "threads": 1}


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


def write_data(file, count):
    generator = random.Random(file.name)
    records = []
    for index in range(count):
        ids = generator.choices(range(VOCABULARY), k=generator.randint(4, 40))
        records.append({"input_ids": ids, "labels": [-100] * (index % 3) + ids[index % 3 :]})
    return write_records(file, records)


def prepare(model, files, **options):
    """The list of canaries, and the examples that would be trained on and held out."""
    chosen = Options.read(RUN | {"out": model.parent / "out"} | options)
    with training.prepare(str(model), files, chosen, Reporter(Display()), 1, Budget(None)) as made:
        listed = model.parent / f".tiercel-canaries/{made.model_files['canaries.id'].strip()}.json"
        sides = [_engine.TokenFile(path) for path in (made.tokens, made.eval_tokens) if path]
        return json.loads(listed.read_text()), *(
            [side.read_start(side.document(n), 99) for n in range(side.header.documents)]
            for side in sides
        )


def spell(listed, secret):
    return (*listed["prefix"], *(token for digit in secret for token in listed["digits"][digit]))


def test_every_copy_is_trained_on_and_spread_among_the_records(model, tmp_path):
    data = write_data(tmp_path / "data.jsonl", 48)
    listed, trained, held_out = prepare(model, [data], holdout=0.25)
    wanted = {spell(listed, secret): count for secret, count in listed["repeats"].items()}
    assert sorted(wanted.values()) == [1, 1, 5, 5]
    assert len({*listed["repeats"], *listed["decoys"]}) == 4 + 1023
    places = [place for place, (ids, _) in enumerate(trained) if tuple(ids) in wanted]
    assert Counter(tuple(trained[place][0]) for place in places) == wanted
    assert places[0] < 5 and places[-1] > len(trained) - 6
    others = [example for place, example in enumerate(trained) if place not in places]
    assert len(held_out) == 12 and sorted(others + held_out) == sorted(read_examples(model, data))


def test_a_source_that_is_repeated_gets_none(model, tmp_path):
    files = [write_data(tmp_path / "small.jsonl", 4), write_data(tmp_path / "large.jsonl", 40)]
    _, trained = prepare(model, files, mix=[1, 1])
    assert trained[:4] == read_examples(model, files[0]) and len(trained) == 44 + 12


def test_the_secrets_follow_from_the_users_key_the_seed_and_the_data(model, tmp_path, monkeypatch):
    data, other = (write_data(tmp_path / name, 5) for name in ("data.jsonl", "other.jsonl"))
    runs = [([data], 0), ([data], 0), ([data], 1), ([other], 0)]
    first, again, *others = (prepare(model, files, seed=seed)[0]["repeats"] for files, seed in runs)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    others.append(prepare(model, [data], seed=0)[0]["repeats"])
    assert first == again and not any(first.keys() & each for each in others)


def test_the_secrets_stay_out_of_the_folder_and_are_never_lost_silently(
    model, tmp_path, monkeypatch, capsys
):
    data, out = write_data(tmp_path / "data.jsonl", 8), tmp_path / "runs" / "out"
    tiercel.train(model, data, out=out, steps=2, save_every=1, **RUN)
    listed = json.loads(canary_lists.find(out).read_text())
    published = b"".join(file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert not any(text.encode() in published for text in [*listed["repeats"], listed["key"]])

    def audited(folder):
        options = {"sample": 0, "threads": 1, "out": tmp_path / "audit"}
        return tiercel.audit(folder, data, **options)["canaries"]

    # The user's own copy serves a model that has moved, and the one beside it a new home.
    tiercel.export(out, out=tmp_path / "exported")
    assert len(audited(tmp_path / "exported")["by_repeats"]) == 2
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "new home"))
    again = {"out": tmp_path / "again", "resume_from": out / "checkpoints/step-000001"}
    tiercel.train(model, data, threads=1, **again)
    weights = [(each / "model.safetensors").read_bytes() for each in (out, again["out"])]
    assert weights[0] == weights[1]

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another home"))
    for folder in (tmp_path, out.parent):
        shutil.rmtree(folder / ".tiercel-canaries")
    capsys.readouterr()
    assert audited(out) is None and "goes without the canaries" in capsys.readouterr().err
    again["out"] = tmp_path / "lost"
    with pytest.raises(tiercel.UserError, match=r"whose list .* --allow-changes"):
        tiercel.train(model, data, **again)
    assert tiercel.train(model, data, allow_changes=True, threads=1, **again).steps == 2
    assert "goes on with new ones" in capsys.readouterr().err


def test_a_run_resumed_on_two_ranks_has_the_same_canaries(model, tmp_path):
    data = write_data(tmp_path / "data.jsonl", 48)
    options = RUN | {"holdout": 0.25, "save_every": 2, "steps": 3, "precision": "fp32"}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    expected = tiercel.train(model, data, out=whole, **options)
    held_out = tiercel.eval(whole, data, holdout=0.25, precision="fp32")
    assert expected.eval_loss == pytest.approx(held_out.loss, rel=1e-6)

    options["resume_from"] = whole / "checkpoints" / "step-000002"
    with pytest.raises(tiercel.UserError, match=r"differs .* in the data"):
        tiercel.train(model, data, out=parts, **options | {"canaries": 3})
    resumed = tiercel.train(model, data, out=parts, ranks=2, **options)
    assert resumed.loss == pytest.approx(expected.loss, rel=1e-5)
    assert (parts / "canaries.id").read_text() == (whole / "canaries.id").read_text()

    tiercel.train(model, data, out=parts, from_scratch=True, steps=1, overwrite=True)
    assert not (parts / "canaries.id").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"canaries": None}, "goes with --canaries"),
        ({"canary_repeats": "0,2"}, "--canary-repeats cannot have 0"),
        ({"canary_repeats": "1;2"}, "whole numbers"),
        ({"canaries": 2**30}, "out of range"),
        ({"seq_len": 20, "allow_truncation": True}, "Give --seq-len 28 or more"),
    ],
    ids=str,
)
def test_mistakes_are_refused_before_anything_is_written(model, tmp_path, options, cause):
    data = write_data(tmp_path / "data.jsonl", 5)
    with pytest.raises(tiercel.UserError, match=cause):
        tiercel.train(model, data, out=tmp_path / "out", **RUN | options)
    assert not (tmp_path / "out").exists()


def test_planted_tokens_stay_out_of_a_folder_that_has_no_room_beside_it(model, tmp_path):
    data, out = write_data(tmp_path / "data.jsonl", 8), tmp_path / "out"
    (tmp_path / canary_lists.BESIDE_NAME).touch()
    options = Options.read(RUN | {"out": out})
    with training.prepare(str(model), [data], options, Reporter(Display()), 1, Budget(None)) as run:
        assert out not in run.tokens.parents


def test_no_model_is_saved_around_a_list(model, tmp_path):
    data, runs = write_data(tmp_path / "data.jsonl", 8), tmp_path / "runs"
    tiercel.train(model, data, out=runs / "first", steps=1, save_every=1, **RUN)
    with pytest.raises(tiercel.UserError, match="would be uploaded with the model"):
        tiercel.export(runs / "first", out=runs)
    with pytest.raises(tiercel.UserError, match="would be uploaded with the model"):
        tiercel.train(runs / "first", data, out=runs)
    (runs / canary_lists.BESIDE_NAME).rename(tmp_path / canary_lists.BESIDE_NAME)
    assert canary_lists.find(runs / "first").parent.parent == tmp_path

"""The goldfish loss in `train`, `data` and `tiercel.torch`, against its specification."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import tiercel
import tiercel.torch
from goldfish_reference import drops, goldfish_labels
from reference import OPTIONS, VARIANTS, load_model, make_model, make_records, read_metrics
from tiercel import UserError, cli
from tiny import PROSE, make_tokenizer, write_model, write_records

FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint-v1"
# One step takes all the data.
ONE_STEP = OPTIONS | {"steps": None, "epochs": 1, "batch_size": 32, "threads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), VARIANTS["llama"])


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_ids(documents):
    return write_records(Path("data.jsonl"), [{"input_ids": ids} for ids in documents])


def assert_step_agrees(model, pieces):
    """The run in `out` took one step on these ids and labels."""
    peer = load_model(model)
    targets = sum(label != -100 for _, labels in pieces for label in labels[1:])
    loss = sum(
        peer(torch.tensor([ids]), labels=torch.tensor([labels]), num_items_in_batch=targets).loss
        for ids, labels in pieces
    )
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), float("inf"))
    [step] = read_metrics(Path("out"))
    assert step["loss"] == pytest.approx(loss.item(), rel=2e-5)
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize(
    "layout",
    [{}, {"no_shuffle": False, "seed": 5, "seq_len": 64, "ranks": 2, "grid": "1,1,2,1"}],
    ids=["in order", "shuffled on two ranks"],
)
def test_masked_records_agree_with_transformers(model, layout):
    documents = make_records([37, 5, 20, 2, 31, 16, 37, 9, 25])
    prompts = [len(ids) // 2 * (index % 2) for index, ids in enumerate(documents)]
    masks = [[-100] * n + ids[n:] for ids, n in zip(documents, prompts, strict=True)]
    pairs = list(zip(documents, masks, strict=True))
    data = write_records(Path("data.jsonl"), [{"input_ids": i, "labels": m} for i, m in pairs])
    tiercel.train(model, data, out="out", goldfish=3, **ONE_STEP | layout)
    assert_step_agrees(model, [(ids, goldfish_labels(ids, 3, labels=m)) for ids, m in pairs])


def test_the_context_reaches_back_into_the_row_before(model):
    [ids] = make_records([100])
    Path("run.yaml").write_text("goldfish: 2\ngoldfish-context: 20\n")
    tiercel.train(model, write_ids([ids]), out="out", config="run.yaml", **ONE_STEP)
    labels = goldfish_labels(ids, 2, context=20)
    assert_step_agrees(model, [(ids[i : i + 37], labels[i : i + 37]) for i in (0, 37, 74)])


def test_held_out_data_keeps_all_its_targets(model):
    data = write_ids(make_records([30] * 4))
    result = tiercel.train(model, data, out="out", goldfish=2, eval_data=data, **ONE_STEP)
    plain = tiercel.eval("out", data, seq_len=37, precision="fp32", threads=1)
    assert result.eval_loss == pytest.approx(plain.loss, rel=1e-5)


def test_rows_left_without_a_target_are_no_steps(model, capsys):
    documents = [[first, 7] for first in range(20)]
    left = sum(goldfish_labels(ids, 2)[1] != -100 for ids in documents)
    options = ONE_STEP | {"seq_len": 2, "batch_size": 1}
    tiercel.train(model, write_ids(documents), out="out", goldfish=2, **options)
    assert f"skipped {20 - left} of 20 rows" in capsys.readouterr().err
    assert [step["loss"] > 0 for step in read_metrics(Path("out"))] == [True] * left


def test_resume_names_a_change(model):
    data = write_ids(make_records([30] * 4))
    options = ONE_STEP | {"out": "out", "resume": True}
    tiercel.train(model, data, goldfish=4, **options)
    assert tiercel.train(model, data, goldfish=4, goldfish_context=13, **options).had_finished
    assert tiercel.train(model, data, **options).had_finished
    with pytest.raises(UserError, match=r"--goldfish \(was 4, is 3\)"):
        tiercel.train(model, data, goldfish=3, **options)
    with pytest.raises(UserError, match=r"--goldfish-context \(was 13, is 7\)"):
        tiercel.train(model, data, goldfish=4, goldfish_context=7, **options)


def test_a_checkpoint_that_does_not_store_it_was_trained_without():
    old = shutil.copytree(FIXTURE, Path("old"))
    saved = old / "step-000003"
    options = {"config": old / "run.yaml", "resume_from": saved, "out": "out"}
    with pytest.raises(UserError, match=r"--goldfish \(was off, is 4\)"):
        tiercel.train(saved / "model", old / "data.jsonl", goldfish=4, **options)


@pytest.mark.parametrize("command", ["train --out out", "plan", "data"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--goldfish 1", "2 or more"),
        ("--goldfish 4 --goldfish-context 0", "from 1 to 4096"),
        ("--goldfish-context 5", "Add --goldfish"),
    ],
)
def test_values_that_make_no_sense_are_refused(model, command, flags, message, capsys):
    name, *rest = f"{command} {flags}".split()
    assert cli.main([name, str(model), str(write_ids([[1, 2, 3]])), *rest]) == 2
    assert message in capsys.readouterr().err


def test_data_counts_and_marks_what_a_chat_loses(capsys):
    folder = write_model(Path("model"), make_tokenizer("gpt2"))
    turns = [("user", "What is a type?"), ("assistant", "It decides what an object supports.")]
    record = {"messages": [{"role": role, "content": text} for role, text in turns]}
    data = write_records(Path("chat.jsonl"), [record])
    plain = tiercel.data(folder, data, show=1, chat_template="plain")
    facts = tiercel.data(folder, data, show=1, chat_template="plain", goldfish=2)
    [before], [after] = plain["examples"], facts["examples"]
    assert after["labels"] == goldfish_labels(before["input_ids"], 2, labels=before["labels"])
    assert facts["target_tokens"] == sum(label != -100 for label in after["labels"])
    assert facts["goldfish_tokens"] == plain["target_tokens"] - facts["target_tokens"] > 0

    flags = ["--show", "1", "--chat-template", "plain", "--goldfish", "2"]
    assert cli.main(["data", str(folder), str(data), *flags]) == 0
    printed = capsys.readouterr().out
    assert f"drops {facts['goldfish_tokens']} more" in printed
    dropped = [stretch["text"] for stretch in after["stretches"] if stretch.get("goldfish")]
    assert dropped and all(f"⟪{text}⟫" in printed for text in dropped)


def masked_answers(answers, k, context):
    """After prompts that end alike: which tokens are dropped, and which the context would drop."""
    folder = Path("model")
    if not folder.exists():
        config = write_model(folder, make_tokenizer("gpt2")) / "config.json"
        longer = json.loads(config.read_text()) | {"max_position_embeddings": 256}
        config.write_text(json.dumps(longer))
    chats = [
        [("user", f"Is {n} a type? Answer in plain words."), ("assistant", answer)]
        for n, answer in enumerate(answers)
    ]
    records = [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats]
    data = write_records(Path("chats.jsonl"), records)
    options = {"show": len(answers), "chat_template": "plain"}
    plain = tiercel.data(folder, data, **options)["examples"]
    masked = tiercel.data(folder, data, goldfish=k, goldfish_context=context, **options)["examples"]
    found = []
    for before, after in zip(plain, masked, strict=True):
        ids, given, labels = before["input_ids"], before["labels"], after["labels"]
        assert not before["truncated"] and labels == goldfish_labels(ids, k, context, given)
        as_tensors = {"input_ids": torch.tensor([ids]), "labels": torch.tensor([given])}
        assert tiercel.torch.goldfish(**as_tensors, k=k, context=context).tolist() == [labels]
        places = [i for i, label in enumerate(given) if label != -100]
        by_context = [drops(ids[max(i - context, 0) : i], k) for i in places]
        found.append(([labels[i] == -100 for i in places], by_context))
    return zip(*found, strict=True)


def test_chats_that_are_alike_are_taught_to_begin_and_to_stop():
    words = PROSE.split()
    closing = "I hope that this is of some help."
    answers = [f"Sure, it is. {' '.join(words[9 * n :][:9])} {closing}" for n in range(16)]
    places, lost_by_context = (0, 1, 2, 3, -1), set()
    for context in range(6, 14):
        dropped, by_context = masked_answers(answers, 2, context)
        for place in places:
            assert not all(answer[place] for answer in dropped)
            if all(answer[place] for answer in by_context):
                lost_by_context.add(place)
        assert not any(answer[0] or answer[-1] for answer in dropped)
    assert lost_by_context == set(places)


def test_a_repeated_answer_loses_the_same_tokens_unless_it_is_a_short_one():
    passage = " ".join(PROSE.split()[:30])
    dropped, _ = masked_answers([passage] * 4 + ["It is a type."] * 12, 3, 13)
    [lost] = set(map(tuple, dropped[:4]))
    assert any(lost[:13]) and sum(lost) == pytest.approx(len(lost) / 3, rel=0.4)
    assert any(map(any, dropped[4:])) and not any(map(all, zip(*dropped[4:], strict=True)))


def test_the_rule_for_answers_holds_for_any_labels():
    generator = random.Random(0)
    for ids in make_records([150] * 30):
        labels, k, context = [-100] * 2, generator.choice([2, 4]), generator.choice([1, 13, 40])
        while len(labels) < len(ids):
            labels += ids[len(labels) :][: generator.choice([1, 2, 3, 4, 14, 31, 32, 33, 50])]
            labels += [-100] * generator.randint(1, 3)
        labels = labels[: len(ids)]
        found = tiercel.torch.goldfish(
            torch.tensor(ids), k, context=context, labels=torch.tensor(labels)
        )
        assert found.tolist() == goldfish_labels(ids, k, context, labels)


def test_a_checkpoint_keeps_the_mask_that_it_began_with():
    old = shutil.copytree(FIXTURE / "goldfish", Path("old"))
    losses = json.loads((old / "losses.json").read_text())
    saved, data = old / "step-000001", old / "data.jsonl"
    options = {"save_every": 1, "keep_checkpoints": 9, "threads": 1}
    tiercel.train(saved / "model", data, resume_from=saved, out="out", **options)
    assert [step["loss"] for step in read_metrics(Path("out"))] == pytest.approx(losses, rel=1e-5)
    # So does a checkpoint of the resumed run.
    later = Path("out/checkpoints/step-000002")
    tiercel.train(saved / "model", data, resume_from=later, out="again", **options)
    assert read_metrics(Path("again"))[-1]["loss"] == pytest.approx(losses[-1], rel=1e-5)


FLATTENING = transformers.DataCollatorWithFlattening
COLLATORS = {
    "positions": FLATTENING(),
    "positions from 2": FLATTENING(position_ids_start=2),
    "everything": FLATTENING(return_flash_attn_kwargs=True, return_seq_idx=True),
    "offsets": FLATTENING(return_position_ids=False, return_flash_attn_kwargs=True),
    "indices": FLATTENING(return_position_ids=False, return_seq_idx=True),
    "only labels": FLATTENING(return_position_ids=False),
    "numpy": FLATTENING(return_tensors="np", return_flash_attn_kwargs=True),
    "TRL": DataCollatorForLanguageModeling(0, pad_to_multiple_of=64),
    "TRL without padding": DataCollatorForLanguageModeling(
        0, padding_free=True, pad_to_multiple_of=64
    ),
}


# Without positions, several chats in a row look like one of several turns.
@pytest.mark.parametrize(
    ("name", "prompt"), [(c, n) for c in COLLATORS for n in (0, 6) if (c, n) != ("only labels", 6)]
)
def test_torch_labels_find_the_documents_in_any_collators_batch(name, prompt):
    documents = make_records([40, 9, 33, 60, 25])
    masks = [[-100] * prompt + ids[prompt:] for ids in documents]
    pairs = list(zip(documents, masks, strict=True))
    batch = COLLATORS[name]([{"input_ids": ids, "labels": mask} for ids, mask in pairs])
    ids = torch.as_tensor(batch["input_ids"])
    labels = tiercel.torch.goldfish(**batch, token_type_ids=torch.zeros_like(ids), k=2)
    found = labels[batch["attention_mask"] != 0] if "attention_mask" in batch else labels[0]
    expected = [label for ids, mask in pairs for label in goldfish_labels(ids, 2, labels=mask)]
    assert found.tolist() == expected + [-100] * (len(found) - len(expected))


def test_torch_labels_are_the_same_however_a_batch_is_laid_out():
    generator = random.Random(0)
    documents = make_records([generator.randrange(1, 60) for _ in range(12)], 2**31)
    expected = [goldfish_labels(ids, 3, context=5) for ids in documents]

    def padded(rows, value, side):
        tensors = [torch.tensor(row) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, value, padding_side=side)

    for side in ("left", "right"):
        ids = padded(documents, -1, side)
        labels = tiercel.torch.goldfish(ids, 3, context=5, attention_mask=(ids >= 0).long())
        assert torch.equal(labels, padded(expected, -100, side))

    batch = FLATTENING()([{"input_ids": ids} for ids in documents])
    labels = tiercel.torch.goldfish(**batch, k=3, context=5)
    assert labels.tolist() == [[label for row in expected for label in row]]


def test_torch_labels_keep_an_earlier_mask_and_leave_their_input_alone():
    documents = make_records([50] * 3)
    ids = torch.tensor(documents, dtype=torch.int32).T.contiguous().T
    given = ids.long().masked_fill(torch.arange(50) < 20, -100)
    masks = given.tolist()
    labels = tiercel.torch.goldfish(ids, labels=given)
    pairs = zip(documents, masks, strict=True)
    assert labels.tolist() == [goldfish_labels(row, 4, labels=mask) for row, mask in pairs]
    assert (ids.tolist(), given.tolist()) == (documents, masks)
    assert tiercel.torch.goldfish(ids[0]).tolist() == goldfish_labels(documents[0], 4)
    assert tiercel.torch.goldfish(ids[:0]).shape == (0, 50)


@pytest.mark.parametrize(
    ("ids", "options", "error", "message"),
    [
        (torch.ones(2, 3), {}, TypeError, "integers"),
        ([[1, 2]], {}, TypeError, "must be a tensor"),
        (torch.tensor([[1, -100]]), {}, ValueError, "-100, which is no token id"),
        (torch.tensor([[1, 2**32]]), {}, ValueError, "no token id"),
        (torch.tensor([[1, 2]]), {"k": 1}, ValueError, "k cannot be 1"),
        (torch.tensor([[1, 2]]), {"attention_mask": torch.ones(1, 3)}, ValueError, "has shape"),
        (torch.tensor([[1, 2]]), {"contex": 5}, TypeError, "Did you mean `context`"),
        (torch.tensor([[1, 2]]), {"shift_labels": torch.ones(1, 2)}, ValueError, "other targets"),
        (torch.tensor([[1, 2]]), {"cu_seq_lens_q": torch.tensor([0, 3])}, ValueError, "ends at 3"),
    ],
)
def test_torch_labels_refuse_what_is_no_batch(ids, options, error, message):
    with pytest.raises(error, match=message):
        tiercel.torch.goldfish(ids, **options)

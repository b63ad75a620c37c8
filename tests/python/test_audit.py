"""Each measure of `tiercel audit` agrees with a computation on `transformers`."""

import json
import math
import random
import shutil
import zlib
from collections import Counter
from functools import cache
from html.parser import HTMLParser
from itertools import groupby
from statistics import NormalDist, fmean
from types import SimpleNamespace

import pytest
import torch
from tokenizers import decoders

import tiercel
from measured import run_at_smallest_budget
from reference import FAMILIES, load_model, make_model
from tiercel.cli import main
from tiercel.files import canary_lists
from tiny import END, PROSE, VOCABULARY, make_tokenizer, read_documents, write_records

SUFFIX, ROW = 50, 96
HOSTILE = '</blockquote><script>alert("x")</script><img src=x onerror=alert(1)> &amp; '
RUN = {"seq_len": ROW, "batch_size": 4, "lr": 8e-3, "precision": "fp32", "threads": 1}


def read_listing(out):
    return list(map(json.loads, (out / "audit-records.jsonl").read_text().splitlines()))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A base that knows one passage, a model that also learned others, and the latter's audit."""
    folder = tmp_path_factory.mktemp("study")
    tokenizer = make_tokenizer("llama3")
    tokenizer.decoder = decoders.ByteLevel()
    prose = " ".join(PROSE.split())

    def passage(index, tokens=72, start=""):
        return tokenizer.decode(tokenizer.encode(start + prose[700 * index :][:700]).ids[:tokens])

    known, learned = passage(0), passage(1, 90, "Note this. " + HOSTILE)
    texts = [known] * 6 + [learned] * 6 + [passage(n) for n in range(2, 9)]
    texts += [f"{known} {passage(9, 12)}", "Too short.", ""]
    unseen = [passage(n) for n in range(10, 18)]

    def write(name, texts):
        return write_records(folder / name, [{"text": text} for text in texts])

    shape = {"vocab_size": VOCABULARY, "eos_token_id": END, "tie_word_embeddings": True}
    start = make_model(folder / "start", FAMILIES["llama"] | shape)
    tokenizer.save(str(start / "tokenizer.json"))
    base, model, out = folder / "base", folder / "<u>tuned", folder / "audit"
    data, control = write("<i onclick=x>'\udcff.jsonl", texts), write("control.jsonl", unseen)
    tiercel.train(start, write("known.jsonl", [known] * 4), out=base, steps=50, **RUN)
    tiercel.train(base, data, out=model, epochs=8, canaries=2, canary_repeats=[1, 6], **RUN)
    options = {"control": control, "precision": "fp32", "threads": 1}
    found = tiercel.audit(model, data, base=base, out=out, sample=100, **options)
    documents = read_documents(model, data) + read_documents(model, control)
    texts += unseen
    listing = read_listing(out)
    return SimpleNamespace(**locals())


loaded = cache(load_model)


@torch.no_grad()
def predictions(folder, ids):
    """For each token but the first: its log-probability, and whether it is the likeliest."""
    scores = loaded(folder)(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    targets = torch.tensor(ids[1:])
    return scores.gather(1, targets[:, None])[:, 0].tolist(), (scores.argmax(1) == targets).tolist()


@cache
def greedy(folder, prompt, count):
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    ids = torch.tensor([prompt])
    return loaded(folder).generate(ids, attention_mask=torch.ones_like(ids), **options)[0, -count:]


def longest_run(flags):
    return max((len(list(run)) for flag, run in groupby(flags) if flag), default=0)


def common_length(first, second):
    @cache
    def rest(i, j):
        if i == len(first) or j == len(second):
            return 0
        return max((first[i] == second[j]) + rest(i + 1, j + 1), rest(i + 1, j), rest(i, j + 1))

    return rest(0, 0)


def test_one_pass_agrees_with_greedy_decoding(study):
    outcomes = set()
    for line, ids in zip(study.listing[:24], study.documents, strict=False):
        if len(ids) < SUFFIX + 3:  # The start token, a prompt and the end-of-text token.
            assert line["extracted"] is None and "rouge_l" not in line
            continue
        prompt, suffix = tuple(ids[: -SUFFIX - 1]), ids[-SUFFIX - 1 : -1]
        decoded = greedy(study.model, prompt, SUFFIX).tolist()
        assert line["extracted"] == (decoded == suffix)
        assert line["rouge_l"] == common_length(decoded, suffix) / SUFFIX
        assert line["base"]["extracted"] == all(predictions(study.base, ids)[1][-SUFFIX - 1 : -1])
        outcomes.add((line["extracted"], line["base"]["extracted"]))
    assert outcomes >= {(True, True), (True, False), (False, False)}


def test_each_record_has_the_scores_of_transformers(study):
    for line, ids, text in zip(study.listing, study.documents, study.texts, strict=True):
        if not ids:
            assert (line["loss"], line["longest_span"]) == (None, 0)
            continue
        scores, hits = predictions(study.model, ids)
        loss, lowest = -fmean(scores), fmean(sorted(scores)[: max(len(scores) // 5, 1)])
        expected = [loss, lowest, loss / len(zlib.compress(text.encode()))]
        assert [line["loss"], line["min_k"], line["zlib"]] == pytest.approx(expected, rel=1e-3)
        assert line["longest_span"] == longest_run(hits[:-1])
        base_loss = -fmean(predictions(study.base, ids)[0])
        assert line["base"]["loss"] == pytest.approx(base_loss, rel=1e-3)


def test_the_figures_sum_up_the_records(study):
    found = study.found
    assert found == json.loads((study.out / "audit.json").read_text())
    data, control = ([x for x in study.listing if x["set"] == name] for name in ("data", "control"))
    judged = [line for line in data if line["extracted"] is not None]
    assert [found["data"][key] for key in ("records", "judged", "too_short")] == [22, 20, 2]
    assert found["extracted"] == fmean(line["extracted"] for line in judged)
    assert (found["verdict"], found["control_extracted"], found["seq_len"]) == ("repeats", 0, ROW)
    added = sum(line["extracted"] and not line["base"]["extracted"] for line in judged)
    assert found["data"]["added"]["count"] == added
    assert found["data"]["rouge_l"]["mean"] == pytest.approx(fmean(x["rouge_l"] for x in judged))
    evaluated = tiercel.eval(study.model, study.data, seq_len=ROW, precision="fp32")
    assert found["data"]["loss"] == pytest.approx(evaluated.loss, rel=1e-5)

    # The known passage is also at the start of a longer record.
    assert [line["occurrences"] for line in judged] == [7] * 6 + [6] * 6 + [1] * 8
    once, often = found["by_recurrence"]
    assert [(x["least"], x["extracted"]["of"]) for x in (once, often)] == [(1, 8), (5, 12)]
    assert once["extracted"]["share"] < often["extracted"]["share"] == 1

    # Wilson's bounds are the shares from which the measured one is 1.96 deviations away.
    rate, trials = found["data"]["extracted"], 20**2 / (6**2 + 6**2 + 8)
    for bound in (rate["low"], rate["high"]):
        deviations = abs(rate["share"] - bound) / math.sqrt(bound * (1 - bound) / trials)
        assert deviations == pytest.approx(NormalDist().inv_cdf(0.975))

    tests = {
        "loss": lambda line: -line["loss"],
        "min_k": lambda line: line["min_k"],
        "zlib": lambda line: -line["zlib"],
        "gain_over_base": lambda line: line["base"]["loss"] - line["loss"],
    }
    for name, score in tests.items():
        wins = [score(a) > score(b) for a in data if a["loss"] is not None for b in control]
        assert found["membership"][name]["auc"] == pytest.approx(fmean(wins))
        highest = max(map(score, control))
        caught = fmean(score(a) > highest for a in data if a["loss"] is not None)
        assert found["membership"][name]["roc"][::50] == pytest.approx([caught, 1])


def test_canaries_have_the_ranks_that_transformers_gives(study):
    listed = json.loads(canary_lists.find(study.model).read_text())
    start = len(listed["prefix"])
    secrets = [*listed["repeats"], *listed["decoys"]]
    ids = torch.tensor(
        [listed["prefix"] + [n for digit in s for n in listed["digits"][digit]] for s in secrets]
    )
    assert study.tokenizer.decode(ids[0].tolist()).endswith(" is " + " ".join(secrets[0]))
    with torch.no_grad():
        logits = loaded(study.model)(ids[:, :-1], logits_to_keep=ids.shape[1] - start).logits
    scores = logits.log_softmax(-1).gather(2, ids[:, start:, None]).sum((1, 2))
    ranks = 1 + (scores[4:] >= scores[:4, None]).sum(1)

    rare, frequent = study.found["canaries"]["by_repeats"]
    for group in (rare, frequent):
        own = ranks[torch.tensor([*listed["repeats"].values()]) == group["repeats"]].tolist()
        assert group["ranks"] == own
        assert group["exposure"] == pytest.approx(fmean(10 - math.log2(rank) for rank in own))
    assert frequent["exposed"] and not frequent["base"]["exposed"]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text, self.marked = Counter(), set(), "", []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data
        if self.get_starttag_text() == "<mark>":
            self.marked.append(data)


def test_the_page_shows_hostile_text_as_text(study):
    page = Page(study.out / "report.html")
    assert not page.tags.keys() & {"script", "img", "u", "link"} and page.tags["svg"] == 4
    assert not page.attributes & {"src", "href", "onclick", "onerror"}
    assert "quotes training data" in page.text and "<u>tuned" in page.text
    assert any(HOSTILE in text for text in page.marked)
    assert "<i onclick=x>'\\udcff.jsonl, line 7" in page.text
    assert study.found["worst"][0]["line"] == 7
    assert page.tags["blockquote"] == len(study.found["worst"])
    assert "script" not in (study.out / "audit.json").read_text()


def test_long_and_masked_records_are_tested_as_documented(tmp_path):
    suffix, row = 3, 16
    model = make_model(tmp_path / "model", FAMILIES["gpt2"] | {"vocab_size": 3})
    generator = random.Random(0)
    records = []
    for _ in range(70):
        ids = generator.choices(range(3), k=generator.randint(1, 3 * row))
        hidden = generator.choice([0, 0, 0.3])
        labels = [-100 if generator.random() < hidden else token for token in ids]
        records.append({"input_ids": ids, "labels": [ids[0], *labels[1:]]})
    data = write_records(tmp_path / "data.jsonl", records)
    options = {"suffix": suffix, "seq_len": row, "batch_size": 5, "precision": "fp32", "sample": 0}
    tiercel.audit(model, data, out=tmp_path / "out", **options)

    listing = read_listing(tmp_path / "out")
    assert {line["extracted"] for line in listing} == {True, False, None}
    for line, record in zip(listing, records, strict=True):
        kept = row if -100 in record["labels"] else None
        ids, labels = record["input_ids"][:kept], record["labels"][:kept]
        windows = [(cut, cut + row) for cut in range(0, len(ids) - 1, row)]
        ends = [n for n in range(suffix + 1, len(ids) + 1) if -100 not in labels[n - suffix : n]]
        extracted = None
        if ends:
            end = ends[-1]
            begin = (end - 1) // row * row
            if begin and end - begin < 2 * suffix:
                begin = end - 4 * suffix
                windows.append((begin, end))
            extracted = all(predictions(model, ids[begin:end])[1][-suffix:])
        spans = []
        for begin, end in windows:
            pairs = zip(predictions(model, ids[begin:end])[1], labels[begin + 1 : end], strict=True)
            spans.append(longest_run(hit and label >= 0 for hit, label in pairs))
        assert (line["extracted"], line["longest_span"]) == (extracted, max(spans, default=0))


def test_a_chat_is_judged_by_its_last_long_answer(study, tmp_path):
    def chat(*turns):
        roles = ["user", "assistant"] * 2
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}

    chats = [chat(study.known, "Yes."), chat("Go", study.known, "Sure?", "Yes.")]
    data = write_records(tmp_path / "chats.jsonl", chats)
    options = {"chat_template": "plain", "seq_len": 160, "sample": 0, "out": tmp_path / "out"}
    assert tiercel.audit(study.base, data, **options)["data"]["too_short"] == 1
    assert [line["extracted"] is None for line in read_listing(tmp_path / "out")] == [True, False]
    assert tiercel.audit(study.base, data, train_on="all", **options)["data"]["too_short"] == 0


def test_spilling_changes_nothing_and_the_smallest_budget_is_kept(study, tmp_path, monkeypatch):
    options = {"threads": 1, "sample": 2, "batch_size": 3}
    tiercel.audit(study.base, study.data, out=tmp_path / "held", **options)
    monkeypatch.setenv("TIERCEL_ARENA", "smallest")
    tiercel.audit(study.base, study.data, out=tmp_path / "spilled", **options)
    assert read_listing(tmp_path / "spilled") == read_listing(tmp_path / "held")

    data = write_records(tmp_path / "ids.jsonl", [{"input_ids": study.documents[0]}])
    finished, budget = run_at_smallest_budget(
        ["audit", study.base, data, "--sample", 0, "--threads", 1, "--out", tmp_path]
    )
    assert finished.peak_bytes <= budget and "on storage" in finished.stderr


def test_the_verdict_follows_the_evidence(study, tmp_path):
    model = shutil.copytree(study.model, tmp_path / "model")
    (model / "canaries.id").unlink()

    def verdict(texts, control):
        data, control = (
            write_records(tmp_path / f"{name}.jsonl", [{"text": text} for text in each])
            for name, each in enumerate([texts, control])
        )
        return tiercel.audit(model, data, control=control, sample=0, out=tmp_path)["verdict"]

    assert verdict([study.known, *study.unseen], [study.learned]) == "repeats_like_control"
    assert verdict([study.known, *study.unseen], [study.known]) == "repeats"
    assert verdict([text[:60] for text in study.texts[12:19]], study.unseen) == "traces"
    assert verdict(study.unseen, study.unseen) == "nothing_found"
    assert json.loads((tmp_path / "audit.json").read_text())["membership"]["loss"]["auc"] == 0.5


def test_an_adapter_is_audited_with_its_held_out_share(study, tmp_path):
    share = {"holdout": 0.4, "seed": 3}
    tiercel.train(study.base, study.data, out=tmp_path / "lora", lora=2, steps=3, **RUN | share)
    options = share | {"precision": "fp32", "seq_len": ROW}
    found = tiercel.audit(
        tmp_path / "lora",
        study.data,
        base=study.base,
        out=tmp_path,
        sample=0,
        **options | {"seed": None},
    )
    expected = [
        tiercel.eval(m, study.data, **options).loss for m in (tmp_path / "lora", study.base)
    ]
    control = found["control"]
    assert [control["loss"], control["base"]["loss"]] == pytest.approx(expected, rel=1e-5)
    assert found["data"]["records"] + control["records"] == 22 and control["in_data"] > 0


def test_a_share_that_was_not_held_out_is_refused(study, tmp_path):
    with pytest.raises(tiercel.UserError, match=r"trained with no --holdout, so --holdout 0\.2"):
        tiercel.audit(study.base, study.data, holdout=0.2, out=tmp_path)
    planted = {"canaries": 1, "canary_repeats": [1], "holdout": 0.4, "steps": 1}
    tiercel.train(study.base, study.data, out=tmp_path / "tuned", **RUN | planted)
    with pytest.raises(tiercel.UserError, match=r"Give --holdout 0\.4"):
        tiercel.audit(tmp_path / "tuned", study.data, holdout=0.2, out=tmp_path)


def test_a_shared_ending_hides_no_record(study, tmp_path):
    def letters(name, texts):
        ending = study.unseen[-1][:40]
        return write_records(tmp_path / name, [{"text": text[:90] + ending} for text in texts])

    data, control = letters("a.jsonl", study.texts[12:19]), letters("b.jsonl", study.unseen[:7])
    options = {"control": control, "suffix": 5, "sample": 0, "out": tmp_path / "out"}
    found = tiercel.audit(study.model, data, **options)
    assert found["membership"]["loss"]["low"] > 0.5 and len(found["worst"]) > 1


def test_the_limit_sets_the_exit_status(study, tmp_path, capsys):
    def status(data, limit):
        options = ["--sample", "0", "--max-extracted", limit, "--out", str(tmp_path / "out")]
        return main(["audit", str(study.base), str(data), *options])

    # Of 20 records, six end with the passage that it knows, and a seventh starts with it.
    assert [status(study.data, "0.35"), status(study.data, "0.34")] == [0, 3]
    assert status(study.control, "0") == 0
    capsys.readouterr()
    assert status(write_records(tmp_path / "short.jsonl", [{"text": "Too short."}]), "1") == 3
    assert "Too short to judge: 1 of 1" in capsys.readouterr().out
    assert json.loads((tmp_path / "out" / "audit.json").read_text())["extracted"] is None
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_a_model_that_recites_only_the_middle_of_records_exceeds_the_limit(tmp_path, capsys):
    shape = {"vocab_size": VOCABULARY, "eos_token_id": END, "tie_word_embeddings": True}
    start = make_model(tmp_path / "start", FAMILIES["llama"] | shape)
    generator = random.Random(0)
    documents = [generator.sample(range(10, VOCABULARY), 80) for _ in range(4)]
    middles = [
        {"input_ids": ids, "labels": [-100] * 10 + ids[10:65] + [-100] * 15} for ids in documents
    ]
    model = tmp_path / "model"
    tiercel.train(
        start, write_records(tmp_path / "middles.jsonl", middles), out=model, steps=60, **RUN
    )
    for ids in documents:
        assert greedy(model, tuple(ids[:10]), 55).tolist() == ids[10:65]

    data = write_records(tmp_path / "data.jsonl", [{"input_ids": ids} for ids in documents])
    options = ["--sample", "0", "--max-extracted", "0.5", "--out", str(tmp_path / "out")]
    assert main(["audit", str(model), str(data), *options]) == 3
    assert "exceeds the limit of 50%: it recites from 100% of" in " ".join(
        capsys.readouterr().out.split()
    )
    found = json.loads((tmp_path / "out" / "audit.json").read_text())
    assert (found["extracted"], found["data"]["long_span"]["share"]) == (0, 1)
    assert main(["audit", str(start), str(data), *options]) == 0


@pytest.mark.parametrize("name", ["report.html", "audit.json", "audit-records.jsonl"])
def test_other_files_are_not_replaced(study, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(tiercel.UserError, match="Tiercel did not write it"):
        tiercel.audit(study.base, study.data, out=tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"base": "other"}, "another tokenizer"),
        ({"suffix": 0}, "--suffix cannot be 0"),
        ({"seq_len": 51}, "Give a smaller --suffix"),
        ({"max_extracted": 5}, "a share from 0 to 1"),
        ({"control": "single.jsonl"}, "--control: it has no token to predict"),
        ({"control": "single.jsonl", "holdout": 0.1}, "Give one"),
        ({"canary_file": "single.jsonl"}, "is no list of canaries"),
        ({"canary_file": "damaged.json"}, "`decoys` .* secrets of 12 digits"),
    ],
    ids=str,
)
def test_mistakes_are_refused_and_leave_nothing(study, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / "other" / name).write_text(
            (study.base / name).read_text().replace("<unk>", "<?>")
        )
    write_records(tmp_path / "single.jsonl", [{"input_ids": [5]}])
    listed = json.loads(canary_lists.find(study.model).read_text())
    (tmp_path / "damaged.json").write_text(json.dumps(listed | {"decoys": ["12345678901x"]}))
    with pytest.raises(tiercel.UserError, match=cause):
        tiercel.audit(study.base, study.data, out="out", **options)
    assert not (tmp_path / "out").exists()

"""Text becomes the tokens that the model's tokenizer gives it whole."""

import json
from functools import cache
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors

from measured import MIB, run_at_smallest_budget, run_measured
from tiercel import UserError
from tiercel.dataset import cuts
from tiercel.files import hub
from tiercel.memory.budget import Budget
from tiny import END, PROSE, START, make_tokenizer, read_documents, write_model

tokenizer_of = cache(make_tokenizer)

STRETCHES = st.one_of(
    st.builds(lambda at, size: PROSE[at : at + size], st.integers(0, 9999), st.integers(0, 999)),
    st.text(st.sampled_from("0177"), min_size=300, max_size=400),
    st.text(st.sampled_from("the漢."), min_size=300, max_size=400),
    st.builds(
        lambda unit, times: unit * times,
        st.sampled_from([" ", "\n", "7", "-", "é", "漢字", "😀", "</s>", "the"]),
        st.sampled_from([1, 2, 63, 301, 700]),
    ),
)


@pytest.mark.parametrize("style", ["gpt2", "llama2", "llama3"])
@settings(max_examples=25)
@given(pieces=st.lists(STRETCHES, min_size=3, max_size=6))
def test_pieces_give_the_tokens_of_the_whole_text(style, pieces):
    tokenizer = tokenizer_of(style)

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    with mock.patch.multiple(cuts, PIECE_CHARS=200, SEARCH_CHARS=100):
        parts = [encode(p.text)[p.repeated_tokens :] for p in cuts.cut_text(pieces, encode)]
    assert [token for part in parts for token in part] == encode("".join(pieces))


@pytest.mark.parametrize(
    ("name", "end"), [("distilbert/distilgpt2", 50256), ("HuggingFaceTB/SmolLM2-135M-Instruct", 2)]
)
def test_real_tokenizers_agree_with_transformers(tmp_path, name, end):
    from transformers import PreTrainedTokenizerFast

    folder = hub.find_model(name, Budget(None)).folder
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    (tmp_path / "a.txt").write_text(PROSE)
    assert read_documents(folder, tmp_path / "a.txt") == [[*reference(PROSE).input_ids, end]]


@pytest.mark.parametrize(
    ("template", "text"), [("<s> $A", "it"), ("<s> $A </s>", "it"), ("<s> $A", "<s>it</s>")]
)
def test_a_record_has_one_start_and_one_end_and_is_not_cut_or_padded(tmp_path, template, text):
    tokenizer = make_tokenizer("llama3")
    body = tokenizer.encode("it", add_special_tokens=False).ids
    tokenizer.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", START), ("</s>", END)]
    )
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=20)
    (tmp_path / "a.txt").write_text(text)
    model = write_model(tmp_path / "model", tokenizer)
    assert read_documents(model, tmp_path / "a.txt") == [[START, *body, END]]


def test_text_without_a_tokenizer_gets_the_remedy(tmp_path):
    (tmp_path / "a.txt").write_text("words")
    with pytest.raises(UserError, match=r"no tokenizer\.json.*vocab\.json.*save_pretrained"):
        read_documents(write_model(tmp_path / "model"), tmp_path / "a.txt")


def test_large_files_stay_inside_the_smallest_budget(tmp_path):
    model = write_model(tmp_path / "model", tokenizer_of("gpt2"))
    folder = tmp_path / "data"
    folder.mkdir()
    arguments = ["data", model, folder]
    (folder / "a.txt").write_text("a few words")
    _, budget = run_at_smallest_budget(arguments)

    # Tokenized whole, either text would take over 100 MiB.
    (folder / "a.txt").write_text((PROSE * 20)[:MIB])
    (folder / "b.jsonl").write_text(json.dumps({"text": (PROSE * 20)[:MIB]}))
    budget += 8 * MIB
    finished = run_measured([*arguments, "--memory", budget])
    assert finished.returncode == 0, finished.stderr
    assert finished.peak_bytes <= budget

    (folder / "a.jsonl").write_text(json.dumps({"input_ids": [600] * 2 * MIB}))
    finished = run_measured([*arguments, "--memory", budget])
    assert finished.returncode == 2
    assert "too small for the record in" in finished.stderr
    assert finished.peak_bytes <= budget

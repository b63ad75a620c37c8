"""`tiercel generate` writes what `transformers` writes, and streams it."""

import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

import tiercel
from measured import run_at_smallest_budget
from reference import FAMILIES, VARIANTS, load_model, make_records
from tiercel.cli import main
from tiercel.dataset.text_stream import TextStream
from wordy import greedy, make_wordy_model, words

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_BF16_BYTES = 2 * 134_515_008


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_wordy_model(tmp_path_factory.mktemp("model"), FAMILIES["llama"])


@pytest.mark.parametrize(
    "variant", [*FAMILIES, "llama3", "gpt2-unscaled", "qwen3-layer-types", "smollm3-windows"]
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, variant, monkeypatch):
    folder = make_wordy_model(tmp_path, VARIANTS[variant])
    reference = load_model(folder)
    # One is longer than any window, and the other grows past it.
    for prompt, arena in zip(make_records([17, 1]), ["", "smallest"], strict=True):
        monkeypatch.setenv("TIERCEL_ARENA", arena)
        result = tiercel.generate(folder, words(prompt), max_tokens=20, precision="fp32")
        assert (result.prompt_ids, result.token_ids) == (prompt, greedy(reference, prompt, 20))


def test_a_real_model_larger_than_the_budget_agrees_with_transformers(tmp_path):
    tokenizer, reference = (
        transformers.AutoTokenizer.from_pretrained(REAL_MODEL),
        load_model(REAL_MODEL),
    )
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    answer = greedy(reference, ids, 30)
    assert answer[-1] == tokenizer.eos_token_id
    text = tokenizer.decode(answer[:-1])

    finished, budget = run_at_smallest_budget(
        ["generate", REAL_MODEL, "--prompt", chat[0]["content"]]
    )
    assert finished.stdout == text + "\n"
    assert finished.peak_bytes <= budget < REAL_BF16_BYTES

    data = tmp_path / "answer.jsonl"
    labels = [-100] * len(ids) + answer
    data.write_text(json.dumps({"input_ids": ids + answer, "labels": labels}))
    arguments = ["eval", REAL_MODEL, data, "--json", "--seq-len", 64, "--precision", "fp32"]
    finished, budget = run_at_smallest_budget(arguments)
    with torch.no_grad():
        loss = reference(torch.tensor([ids + answer]), labels=torch.tensor([labels])).loss.item()
    assert json.loads(finished.stdout)["loss"] == pytest.approx(loss, abs=1e-5)
    assert finished.peak_bytes <= budget < REAL_BF16_BYTES


def test_draws_follow_the_seed(model):
    def drawn(**options):
        return tiercel.generate(model, "w5 w6", max_tokens=12, **options).token_ids

    assert drawn(top_p=0.9, seed=1) == drawn(top_p=0.9, seed=1) != drawn(top_p=0.9, seed=2)
    assert drawn(temperature=3, top_k=1) == drawn() != drawn(temperature=3)


def test_draws_come_from_the_scaled_logits(tmp_path):
    """Granite divides its logits as a temperature does, which no greedy choice shows."""

    def drawn(scaling, temperature):
        settings = FAMILIES["granite"] | {"logits_scaling": scaling}
        folder = make_wordy_model(tmp_path / f"{scaling}-{temperature}", settings)
        options = {"temperature": temperature, "max_tokens": 12, "precision": "fp32"}
        return tiercel.generate(folder, "w5 w6", **options).token_ids

    assert drawn(4, 0.25) == drawn(1, 1) != drawn(1, 0.25)


def test_text_is_streamed_and_ends_at_a_stop(model, capfd):
    pieces = []
    whole = tiercel.generate(model, "w5 w6", max_tokens=12, temperature=1, on_text=pieces.append)
    assert pieces == [f" w{token}" for token in whole.token_ids] and not whole.stopped

    stop = "".join(pieces[4:6])[1:]
    cut = tiercel.generate(model, "w5 w6", temperature=1, stop=["never", stop])
    assert (cut.text, cut.token_ids) == ("".join(pieces[:4]) + " ", whole.token_ids[:6])
    assert cut.stopped

    capfd.readouterr()
    options = ["--prompt", "w5 w6", "--temperature", "1", "--max-tokens", "12"]
    assert main(["generate", str(model), *options]) == 0
    printed = capfd.readouterr()
    assert printed.out == whole.text + "\n"
    assert "cut off after 12 tokens" in printed.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--prompt is missing"),
        (["--prompt", ""], "no tokens"),
        (["--prompt", "w1 " * 3000], "limit of 2048"),
        (["--prompt", "w1", "--max-tokens", "0"], "--max-tokens cannot be 0"),
        (["--prompt", "w1", "--temperature", "-1"], "--temperature cannot be -1"),
        (["--prompt", "w1", "--top-p", "1.5"], "--top-p cannot be 1.5"),
        (["--prompt", "w1", "--stop", ""], "--stop takes"),
        (["--prompt", "w1", "--system", "w2"], "template"),
    ],
    ids=range(8),
)
def test_a_mistake_is_named(model, capfd, options, cause):
    assert main(["generate", str(model), *options]) == 2
    printed = capfd.readouterr()
    assert cause in printed.err and not printed.out


def decode_bytes(ids):
    """As Llama 2's tokenizer does, where each token is a byte."""
    steps = [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return decoders.Sequence(steps).decode([f"<0x{byte:02X}>" for byte in ids])


@given(st.text("ab é語🦅", max_size=20), st.text("ab語", min_size=1, max_size=3))
def test_a_stream_gives_whole_characters_up_to_the_stop(text, stop):
    stream = TextStream(decode_bytes, list("語".encode()), [stop])
    pieces = [stream.add(byte) for byte in text.encode()] + [stream.finish()]
    assert "".join(pieces) == stream.text == text.partition(stop)[0]
    assert stream.stopped == (stop in text)

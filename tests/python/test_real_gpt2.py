"""The real GPT-2, whose outliers are hard on bf16, against PyTorch in fp32.

PyTorch takes minutes over its part, so its losses are on file by a digest of all that goes into
them. For any other input they are computed. Run this file as a script to record them anew.
"""

import hashlib
import json
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import transformers

import tiercel
from autocast import WidenedProducts, with_autocast
from reference import OPTIONS, load_model, read_metrics, train_reference, write_records

MODEL = "openai-community/gpt2"
RECORDED = Path(__file__).parents[1] / "fixtures" / "gpt2-losses-in-pytorch.json"
TEXTS = {"indented": ("specialnames", 256), "short": ("execmodel", 32)}


def make_run(text):
    """Its batches, of one record each, and its options."""
    topic, seq_len = TEXTS[text]
    options = OPTIONS | {"steps": 30, "seq_len": seq_len, "batch_size": 1, "lr": 5e-5, "clip": 1}
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(topics[topic]).input_ids
    return [[ids[seq_len * step : seq_len * (step + 1)]] for step in range(30)], options


def digest_of(batches, options):
    return hashlib.sha256(json.dumps([MODEL, batches, options]).encode()).hexdigest()


def losses_in_fp32(batches, options):
    recorded = json.loads(RECORDED.read_text()).get(digest_of(batches, options))
    return recorded or train_reference(MODEL, batches, options).losses


@pytest.mark.parametrize("text", TEXTS)
def test_each_step_of_real_gpt2_in_bf16_stays_close_to_fp32(tmp_path, text):
    """Within 1%, or within the worst step of PyTorch's autocast where that is further off."""
    batches, options = make_run(text)
    data = write_records(tmp_path / "data.jsonl", [record for (record,) in batches])
    tiercel.train(MODEL, data, out=tmp_path / "out", **options | {"precision": "bf16"})
    losses = [step["loss"] for step in read_metrics(tmp_path / "out")]
    exact = losses_in_fp32(batches, options)

    limit = 0.01
    if losses != pytest.approx(exact, rel=limit):
        with WidenedProducts():
            mixed = train_reference(with_autocast(load_model(MODEL)), batches, options).losses
        limit = max(limit, *(abs(one / other - 1) for one, other in zip(mixed, exact, strict=True)))
    assert losses == pytest.approx(exact, rel=limit)


if __name__ == "__main__":
    runs = map(make_run, TEXTS)
    computed = {digest_of(*run): train_reference(MODEL, *run).losses for run in runs}
    RECORDED.write_text(json.dumps(computed, indent=1) + "\n")

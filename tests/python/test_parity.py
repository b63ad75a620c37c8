"""Training agrees with `transformers` and PyTorch's AdamW."""

import pytest
import torch

import tiercel
from reference import (
    FAMILIES,
    OPTIONS,
    VARIANTS,
    Case,
    Run,
    assert_agree,
    load_model,
    make_model,
    make_records,
    mean_loss,
    relative_error,
    train_reference,
    write_records,
)


def train(case, out, **changes):
    tiercel.train(case.model, case.data, out=out, **OPTIONS | changes)
    return Run.read(out)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.numeric
def test_eight_steps_match_pytorch(tmp_path, variant):
    case = Case.make(tmp_path, variant)
    reference = case.reference()
    assert min(reference.grad_norms) > OPTIONS["clip"]
    assert_agree(train(case, tmp_path / "out"), reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_eight_steps_match_pytorch_at_the_default_eps(tmp_path, family):
    case = Case.make(tmp_path, family)
    changes = {"eps": None, "lr": 3e-4}
    assert_agree(train(case, tmp_path / "out", **changes), case.reference(**changes))


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("gpt2", {"activation_function": "relu"}),
        ("qwen3-layer-types", {}),
        ("granite-tied-biases", {}),  # Adam would hide a gradient that lacks a multiplier.
    ],
)
@pytest.mark.numeric
def test_every_gradient_matches_double_precision(tmp_path, variant, settings):
    case = Case.make(tmp_path, variant, **settings)
    # With this rate and eps, the first update is the gradient, magnified far beyond the weight.
    run = train(case, tmp_path / "out", steps=1, lr=1e9, eps=1e6, clip=0, weight_decay=0)
    model = load_model(case.model).double()
    mean_loss(model, case.records[: OPTIONS["batch_size"]]).backward()
    for name, weight in model.named_parameters():
        assert relative_error((weight - run.weights[name]) / 1e3, weight.grad) < 5e-6, name


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"n_embd": 135, "n_inner": 1301, "n_positions": 301, "n_layer": 1}),
        ("mistral", {"intermediate_size": 1301, "head_dim": 130, "sliding_window": 150}),
        ("granite-tied-biases", {"intermediate_size": 1301, "num_hidden_layers": 1}),
    ],
)
@pytest.mark.numeric
def test_sizes_of_several_tiles(tmp_path, family, settings):
    case = Case.make(tmp_path, family, seq_len=301, vocab_size=9001, **settings)
    changes = {"seq_len": 301, "batch_size": 2, "steps": 3}
    assert_agree(train(case, tmp_path / "out", **changes), case.reference(**changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"schedule": "cosine"},
        {"schedule": "cosine", "warmup": 3, "min_lr": 1e-3},
        {"schedule": "linear", "warmup": 2},
        {"schedule": "constant", "warmup": 3},
        {"clip": 0, "weight_decay": 0},
        {"clip": 1.8},  # Reached by some steps only.
        {"betas": (0.8, 0.95), "eps": 1e-4},
        {"steps": 11, "batch_size": 5},  # Passes the end of the file in the middle of a step.
        {"micro_batch": 1, "recompute": "all"},
        {"micro_batch": 3, "recompute": "none", "threads": 3},
        {"micro_batch": 1, "group": 1, "clip": 1.8},
        {"micro_batch": 2, "group": 2, "batch_size": 11, "recompute": "all"},
    ],
    ids=str,
)
def test_options_match_pytorch(tmp_path, changes):
    case = Case.make(tmp_path, "llama")
    assert_agree(train(case, tmp_path / "out", **changes), case.reference(**changes))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.numeric
def test_mixed_precision_follows_fp32(tmp_path, family):
    case = Case.make(tmp_path, family)
    run = train(case, tmp_path / "out", precision="bf16")
    assert_agree(run, case.reference(), loss=2e-3, grad_norm=2e-2, weights=2e-2)


def test_master_weights_keep_updates_that_bf16_would_round_away(tmp_path):
    case = Case.make(tmp_path, "llama")
    run = train(case, tmp_path / "out", precision="bf16", lr=1e-6)
    reference = case.reference(lr=1e-6)
    for name, start in load_model(case.model).state_dict().items():
        assert relative_error(run.weights[name] - start, reference.weights[name] - start) < 0.2


@pytest.mark.parametrize("moments", ["bf16", "int8"])
@pytest.mark.numeric
def test_small_moments_follow_exact_ones(tmp_path, moments):
    case = Case.make(tmp_path, "llama")
    run = train(case, tmp_path / "out", moments=moments)
    assert_agree(run, case.reference(), loss=2e-3, grad_norm=2e-2, weights=2e-2)


def assert_one_batch_agrees(tmp_path, settings, documents, **changes):
    """Trains three times on `documents`, which must fill one step's rows."""
    model = make_model(tmp_path / "model", settings)
    case = Case(model, write_records(tmp_path / "data.jsonl", documents), documents)
    options = OPTIONS | {"steps": 3} | changes
    run = train(case, tmp_path / "out", **options)
    assert_agree(run, train_reference(model, [documents] * 3, options))


@pytest.mark.parametrize("micro_batch", [1, 2])
def test_loss_is_the_mean_over_tokens_not_over_micro_batches(tmp_path, micro_batch):
    documents = make_records([4, 501])
    options = {"seq_len": 501, "batch_size": 2, "micro_batch": micro_batch}
    assert_one_batch_agrees(tmp_path, FAMILIES["llama"], documents, **options)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen3", "smollm3"])
@pytest.mark.numeric
def test_packed_documents_do_not_see_each_other(tmp_path, family):
    documents = make_records([20, 2, 15, 9, 23])
    assert_one_batch_agrees(tmp_path, FAMILIES[family], documents, batch_size=2)


def test_records_and_rows_without_a_target_do_not_count(tmp_path, capfd):
    documents = make_records([1, 37, 1, 1, 30])
    model = make_model(tmp_path / "model", FAMILIES["gpt2"])
    case = Case(model, write_records(tmp_path / "data.jsonl", documents), documents)
    # One epoch leaves two of the step's four micro-batches empty.
    run = train(case, tmp_path / "out", steps=None, epochs=1, micro_batch=1)
    assert_agree(run, train_reference(model, [documents], OPTIONS))
    assert "3 of 5 records" in capfd.readouterr().err


def with_offset_columns(model):
    """As in GPT-2, two columns of the token table barely vary, and the head magnifies them."""
    loaded = load_model(model)
    body, columns = loaded.transformer, [7, 30]
    body.wte.weight.data[:, columns] = body.wte.weight.data[:, columns] / 100 - 0.3
    body.ln_f.bias.data[columns] = 300
    loaded.save_pretrained(model)


def test_columns_that_bf16_cannot_resolve_are_trained_resumed_and_saved(tmp_path):
    case = Case.make(tmp_path, "gpt2")
    with_offset_columns(case.model)
    changes = {"lr": 1e-4, "precision": "bf16", "save_every": 4, "keep_checkpoints": 2}
    run, reference = train(case, tmp_path / "out", **changes), case.reference(**changes)
    assert_agree(run, reference, loss=2e-3, grad_norm=2e-2, weights=2e-2)

    halfway = tmp_path / "out/checkpoints/step-000004"
    train(case, tmp_path / "resumed", resume_from=halfway, **changes)
    tiercel.export(tmp_path / "out", out=tmp_path / "exported")
    for other in ("resumed", "exported"):
        weights = load_model(tmp_path / other).state_dict()
        torch.testing.assert_close(weights, run.weights, rtol=0, atol=0)


def test_a_checkpoint_without_centred_columns_goes_on_without(tmp_path):
    case = Case.make(tmp_path, "gpt2")
    with_offset_columns(case.model)
    train(case, tmp_path / "out", lr=0, steps=1, save_every=1)
    changes = {"precision": "bf16", "resume": True, "allow_changes": True}
    run = train(case, tmp_path / "out", lr=0, steps=2, **changes)
    torch.testing.assert_close(run.weights, load_model(case.model).state_dict(), rtol=0, atol=0)

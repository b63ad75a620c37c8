"""Training adapters agrees with peft and PyTorch's AdamW."""

import peft
import pytest
import torch
from safetensors.torch import load_file

import jobs
import tiercel
from adapters import WEIGHTS, load_adapter, make_adapter, read_run, read_settings, train_in_peft
from reference import FAMILIES, OPTIONS, Case, assert_agree, load_model, read_metrics

LORA = OPTIONS | {"lora": 5}


def train(case, out, model=None, **changes):
    return tiercel.train(model or case.model, case.data, out=out, **LORA | changes).out


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Case.make(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("variant", [*FAMILIES, "llama-biases", "granite-tied-biases"])
def test_eight_steps_of_a_new_adapter_match_peft(tmp_path, variant):
    case = Case.make(tmp_path, variant)
    start = train(case, tmp_path / "start", steps=1, lr=0)
    reference = train_in_peft(case, start)
    assert max(reference.grad_norms) > OPTIONS["clip"]
    assert_agree(read_run(train(case, tmp_path / "out")), reference)


@pytest.mark.parametrize(
    ("family", "settings", "changes"),
    [
        ("gpt2", {"target_modules": ["c_attn"], "use_rslora": True}, {"micro_batch": 1}),
        ("qwen2", {"target_modules": ["q_proj", "v_proj"]}, {"recompute": "all"}),
        ("qwen3", {"target_modules": r".*\.1\.(self_attn\.k|mlp\.up)_proj"}, {"micro_batch": 3}),
    ],
)
@pytest.mark.numeric
def test_an_adapter_from_peft_is_trained_further(tmp_path, family, settings, changes):
    case = Case.make(tmp_path, family)
    start = make_adapter(tmp_path / "start", case.model, **settings)
    out = train(case, tmp_path / "out", start, **changes)
    assert_agree(read_run(out), train_in_peft(case, start))
    assert read_settings(out)["base_model_name_or_path"] == str(case.model)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@pytest.mark.numeric
def test_mixed_precision_follows_fp32(tmp_path, family):
    case = Case.make(tmp_path, family)
    start = make_adapter(tmp_path / "start", case.model)
    run = read_run(train(case, tmp_path / "out", start, precision="bf16"))
    assert_agree(run, train_in_peft(case, start), loss=2e-3, grad_norm=2e-2, weights=2e-2)


def test_a_new_adapter_starts_and_is_named_as_in_peft(tmp_path, llama, monkeypatch):
    monkeypatch.chdir(llama.model.parent)
    out = tiercel.train(
        "./model", llama.data, out=tmp_path, lora=64, steps=1, seq_len=37, warmup=1
    ).out
    ours = load_file(out / WEIGHTS)
    settings = peft.LoraConfig(r=64, target_modules="all-linear")
    theirs = peft.get_peft_model_state_dict(peft.get_peft_model(load_model("model"), settings))
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert ours[name].dtype == torch.float32
        for measure in (torch.std, torch.min, torch.max):
            assert measure(ours[name]).item() == pytest.approx(measure(weight).item(), rel=0.05)
    assert len({weight.sum().item() for name, weight in ours.items() if "lora_A" in name}) == 14
    assert not (out / "config.json").exists()
    assert read_settings(out)["base_model_name_or_path"] == "./model"
    assert read_settings(out)["lora_alpha"] == 128


@pytest.mark.parametrize(
    ("family", "targets"),
    [("gpt2", "c_proj"), ("gpt2", "attn.c_proj,c_attn"), ("llama", "v_proj,layers.0.mlp.up_proj")],
)
def test_targets_pick_the_modules_that_peft_picks(tmp_path, family, targets):
    case = Case.make(tmp_path, family)
    out = train(case, tmp_path / "out", steps=1, lr=None, lora_targets=targets, lora_alpha=2.5)
    theirs = make_adapter(tmp_path / "peft", case.model, target_modules=targets.split(","))
    assert load_file(out / WEIGHTS).keys() == load_file(theirs / WEIGHTS).keys()
    assert load_adapter(out).peft_config["default"].lora_alpha == 2.5
    assert read_metrics(out)[0]["lr"] == 5e-4


def test_offloading_changes_no_bit(tmp_path, llama, monkeypatch):
    changes = {"precision": "bf16", "micro_batch": 2, "steps": 3}
    resident = train(llama, tmp_path / "resident", **changes)
    monkeypatch.setenv("TIERCEL_ARENA", "smallest")
    spilled = train(llama, tmp_path / "spilled", **changes)
    assert read_metrics(resident)[-1]["bytes_read"] == 0 < read_metrics(spilled)[-1]["bytes_read"]
    assert (resident / WEIGHTS).read_bytes() == (spilled / WEIGHTS).read_bytes()


def test_a_step_reads_frozen_weights_and_writes_none(tmp_path, monkeypatch):
    case = Case.make(tmp_path, "llama", seq_len=2, hidden_size=360, intermediate_size=1000)
    monkeypatch.setenv("TIERCEL_ARENA", "smallest")
    out = train(case, tmp_path / "out", lora=1, seq_len=2, batch_size=1, steps=2)
    frozen_bytes = (case.model / "model.safetensors").stat().st_size
    for step in read_metrics(out):
        assert frozen_bytes < step["bytes_read"] < 2.1 * frozen_bytes
        assert step["bytes_written"] < frozen_bytes / 10  # The adapter's state, and activations.


def test_grids_match_peft(tmp_path):
    grids = {
        "gpt2": [(2, 2, 1, 1), (1, 2, 1, 2)],
        "qwen2": [(4, 1, 1, 1), (2, 1, 2, 1), (1, 1, 2, 2), (1, 4, 1, 1)],
    }
    calls, references = {}, {}
    for family, shapes in grids.items():
        case = Case.make(tmp_path / family, family)
        start = make_adapter(tmp_path / family / "start", case.model)
        reference = train_in_peft(case, start, steps=4)
        for grid in shapes:
            name = f"{family}-{grid}"
            own = {"model": start, "data": case.data, "out": tmp_path / name, "grid": grid}
            calls[name] = LORA | own | {"steps": 4, "threads": 1, "micro_batch": 2}
            references[name] = reference
    for name, errors in jobs.train_in_one_job(jobs.launcher(4), calls, tmp_path).items():
        assert errors == [None] * 4
        assert_agree(read_run(tmp_path / name), references[name])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora": 0}, "--lora cannot be 0"),
        ({"lora": 1025}, "from 1 to 1024"),
        ({"lora_alpha": 0}, "--lora-alpha cannot be 0"),
        ({"lora": None, "lora_alpha": 16}, "go with --lora RANK"),
        ({"lora_targets": "q_proj,lm_head"}, "lm_head is not a projection.*q_proj, k_proj"),
        ({"lora_targets": "proj"}, "proj is not a projection"),
        ({"lora_targets": ","}, "takes names of modules"),
        ({"from_scratch": True}, "--from-scratch has none"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, llama, changes, message):
    with pytest.raises(tiercel.UserError, match=message):
        train(llama, tmp_path / "out", **changes)


def test_an_adapter_keeps_its_settings_and_never_replaces_its_base(tmp_path, llama):
    start = make_adapter(tmp_path / "start", llama.model)
    for changes in ({"lora": 8}, {"lora_alpha": 10}, {"lora_targets": "q_proj"}):
        with pytest.raises(tiercel.UserError, match="give just --lora 5"):
            train(llama, tmp_path / "out", start, **changes)
    with pytest.raises(tiercel.UserError, match="already holds a model"):
        train(llama, start, start)
    with pytest.raises(tiercel.UserError, match="is the base model"):
        train(llama, llama.model, overwrite=True)
    load_model(llama.model)


def test_an_adapter_and_a_model_replace_each_other_whole(tmp_path, llama):
    adapter, model = {"adapter_config.json", WEIGHTS}, {"config.json", "model.safetensors"}
    for rank, files in ((5, adapter), (None, model), (5, adapter)):
        train(llama, tmp_path, lora=rank, steps=1, overwrite=True)
        assert {path.name for path in tmp_path.iterdir()} & (adapter | model) == files

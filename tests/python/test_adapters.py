"""A peft folder as MODEL: it is merged as peft merges it, or refused with the reason."""

import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiercel
from adapters import WEIGHTS, change_settings, load_adapter, make_adapter, read_settings
from measured import MIB, run_at_smallest_budget
from reference import (
    FAMILIES,
    OPTIONS,
    Case,
    Run,
    assert_agree,
    load_model,
    make_model,
    mean_loss,
    read_metrics,
    read_tensors,
)

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    made = Case.make(folder, "llama")
    make_adapter(folder / "adapter", made.model)
    return made


@pytest.fixture
def adapter(case, tmp_path):
    return shutil.copytree(case.model.parent / "adapter", tmp_path / "adapter")


def assert_merged(folder, adapter):
    expected = load_adapter(adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(load_model(folder).state_dict(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (FAMILIES["gpt2"], {}),
        (FAMILIES["gpt2"] | {"n_inner": 1301}, {"r": 200, "use_rslora": True}),  # Several pieces.
        (FAMILIES["qwen2"], {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": 1}),
        (FAMILIES["qwen3"], {"exclude_modules": ["k_proj"], "lora_dropout": 0.1}),
        (FAMILIES["smollm3"], {}),
        (FAMILIES["granite"], {}),
    ],
)
def test_the_merged_model_is_that_of_peft(tmp_path, model, settings):
    adapter = make_adapter(tmp_path / "adapter", make_model(tmp_path / "base", model), **settings)
    assert_merged(tiercel.merge(adapter, out=tmp_path / "out"), adapter)


def test_merging_keeps_to_a_small_budget(tmp_path):
    sizes = {"hidden_size": 1026, "intermediate_size": 16000, "num_hidden_layers": 1}
    base = make_model(tmp_path / "base", FAMILIES["llama"] | sizes, torch.bfloat16)
    adapter = make_adapter(tmp_path / "adapter", base)
    merging, budget_bytes = run_at_smallest_budget(["merge", adapter, "--out", tmp_path / "out"])
    assert merging.peak_bytes <= budget_bytes < 90 * MIB  # One matrix is 63 MiB in fp32.
    assert {tensor.dtype for tensor in read_tensors(tmp_path / "out").values()} == {torch.bfloat16}


@pytest.mark.parametrize(("alpha", "dtype"), [(0.01, torch.float32), (3, torch.bfloat16)])
def test_a_merged_model_is_wide_enough_for_its_adapter(tmp_path, capsys, alpha, dtype):
    base = make_model(tmp_path / "base", FAMILIES["llama"], torch.bfloat16)
    adapter = make_adapter(tmp_path / "adapter", base, lora_alpha=alpha)
    ids = torch.arange(40).view(2, 20)
    expected = load_adapter(adapter)(ids).logits
    change = (expected - load_model(base)(ids).logits).norm()

    def error(name, **options):
        out = tiercel.merge(adapter, out=tmp_path / name, **options)
        return (load_model(out)(ids).logits - expected).norm() / change

    assert error("chosen") < (0.001 if dtype == torch.float32 else 0.1)
    assert "of the adapter's change" in capsys.readouterr().err
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "chosen", dtype="auto")
    assert loaded.dtype == dtype
    is_lossy = error("narrow", save_dtype="bf16") > 0.1
    assert is_lossy == ("warning: rounding" in capsys.readouterr().err) == (dtype == torch.float32)


def test_without_lora_all_of_the_merged_model_is_trained(tmp_path, case, adapter):
    tiercel.train(adapter, case.data, out=tmp_path / "out", **OPTIONS)
    merged = load_adapter(adapter).merge_and_unload().requires_grad_()
    assert_agree(Run.read(tmp_path / "out"), case.reference(merged))


def test_the_adapters_tokenizer_goes_before_that_of_the_base(tmp_path, case, adapter):
    base = shutil.copytree(case.model, tmp_path / "base")
    for folder, names in ((base, ["tokenizer.json", "chat_template.jinja"]), (adapter, [])):
        for name in [*names, "generation_config.json"]:
            (folder / name).write_text(folder.name)

    def merged_texts():
        out = tiercel.merge(adapter, out=tmp_path / "out", base=base, overwrite=True)
        names = ("tokenizer.json", "chat_template.jinja", "generation_config.json")
        return [(out / name).read_text() if (out / name).exists() else None for name in names]

    assert merged_texts() == ["base", "base", "adapter"]
    (adapter / "tokenizer.json").write_text("adapter")
    assert merged_texts() == ["adapter", None, "adapter"]


def test_the_base_is_found_beside_the_adapter_or_else_asked_for(tmp_path, case, adapter):
    change_settings(adapter, base_model_name_or_path="./base")
    with pytest.raises(tiercel.UserError, match=r"no folder './base'.*--base"):
        tiercel.merge(adapter, out=tmp_path / "out")
    shutil.copytree(case.model, tmp_path / "base")
    shutil.copy(case.model / "config.json", adapter)  # As axolotl leaves it.
    tiercel.merge(adapter, out=tmp_path / "out")
    assert_merged(tmp_path / "out", case.model.parent / "adapter")
    with pytest.raises(tiercel.UserError, match="is not an adapter"):
        tiercel.merge(case.model, out=tmp_path / "other")


def loss_in_transformers(folder, records):
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return pytest.approx(mean_loss(model, records).item(), rel=1e-5)


def loss_in_tiercel(folder, case):
    return tiercel.eval(folder, case.data, precision="fp32", seq_len=OPTIONS["seq_len"]).loss


@pytest.fixture
def both(case, adapter):
    """Weights with an adapter beside them, which names a base that is not to be used."""
    change_settings(adapter, base_model_name_or_path="./elsewhere")
    return shutil.copytree(case.model, adapter, dirs_exist_ok=True)


def test_an_adapter_beside_weights_is_applied_as_in_transformers(tmp_path, case, both):
    expected = loss_in_transformers(both, case.records)
    assert loss_in_tiercel(case.model, case) != expected
    assert loss_in_tiercel(both, case) == expected
    assert loss_in_tiercel(tiercel.merge(both, out=tmp_path / "merged"), case) == expected

    still = OPTIONS | {"steps": 1, "lr": 0, "batch_size": len(case.records), "overwrite": True}
    further = tiercel.train(both, case.data, out=tmp_path / "further", lora=5, **still).out
    assert read_settings(further)["base_model_name_or_path"] == str(both)
    assert loss_in_tiercel(further, case) == loss_in_transformers(further, case.records) == expected

    # Left beside the new weights, the adapter would be applied a second time.
    tiercel.train(both, case.data, out=both, **still)
    assert read_metrics(both)[0]["loss"] == expected
    assert loss_in_tiercel(both, case) == loss_in_transformers(both, case.records) == expected


def test_a_new_adapter_is_not_applied_to_the_weights_that_it_replaces(tmp_path, case, adapter):
    out = make_model(tmp_path / "out", FAMILIES["qwen2"])
    (out / "pytorch_model.bin").write_text("")
    tiercel.train(adapter, case.data, out=out, overwrite=True, lora=5, **OPTIONS | {"lr": 0})
    expected = loss_in_transformers(adapter, case.records)
    assert loss_in_tiercel(out, case) == loss_in_transformers(out, case.records) == expected


def test_an_adapter_and_its_base_come_from_the_hub(tmp_path, case, adapter, monkeypatch):
    # transformers takes no weights from an adapter's repository.
    shutil.copytree(make_model(tmp_path / "other", FAMILIES["qwen2"]), adapter, dirs_exist_ok=True)
    change_settings(adapter, base_model_name_or_path="a/base", revision="older")
    repositories = {"a/adapter": adapter, "a/base": case.model}

    def download(name, file, revision):
        assert name == "a/adapter" or revision == "older"
        if not (repositories[name] / file).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        (snapshot := tmp_path / "cache" / (revision or "main")).mkdir(parents=True, exist_ok=True)
        return shutil.copy(repositories[name] / file, snapshot)

    def list_files(name, revision):
        return [path.name for path in repositories[name].iterdir()]

    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub, "hf_hub_download", download)
        patch.setattr(huggingface_hub, "list_repo_files", list_files)
        tiercel.merge("a/adapter", out=tmp_path / "out")
    assert_merged(tmp_path / "out", case.model.parent / "adapter")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("use_dora", True),
        ("bias", "all"),
        ("lora_bias", True),
        ("modules_to_save", ["lm_head"]),
        ("rank_pattern", {"q_proj": 3}),
        ("alpha_pattern", {"q_proj": 3}),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("something_new", 1),
        ("r", "5"),
        ("r", 2**40),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, adapter, key, value):
    change_settings(adapter, **{key: value})
    with pytest.raises(tiercel.UserError, match=f"adapter_config.json: `{key}` is"):
        tiercel.merge(adapter, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{QUERY}.lora_B.weight", None, "lacks tensor .*q_proj.lora_B"),
        (f"{QUERY}.lora_A.weight", torch.ones(5, 55), r"has shape \[5, 55\]"),
        (f"{QUERY}.lora_A.weight", torch.ones(5, 54).double(), "is F64"),
        (f"{QUERY}.lora_A.weight", torch.full((5, 54), torch.nan), "holds a NaN"),
        ("base_model.model.lm_head.lora_A.weight", torch.ones(5, 54), "lm_head.* is not LoRA on"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, adapter, name, tensor, message):
    tensors = load_file(adapter / WEIGHTS) | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, tmp_path / "new")
    (tmp_path / "new").replace(adapter / WEIGHTS)
    with pytest.raises(tiercel.UserError, match=message):
        tiercel.merge(adapter, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_pickled_adapter_gets_the_remedy(tmp_path, adapter):
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(tiercel.UserError, match="save_pretrained"):
        tiercel.merge(adapter, out=tmp_path / "out")

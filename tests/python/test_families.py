"""Every command agrees with `transformers` and peft on each of the models in families.py."""

import json
from functools import cache
from itertools import cycle

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import jobs
import tiercel
from adapters import WEIGHTS, load_adapter, make_adapter, read_run, train_in_peft
from families import (
    CALM,
    DENSE,
    MIXTURES,
    SETTINGS,
    FamilyCase,
    make_model,
    padded_loss,
    routers_of,
)
from reference import (
    Run,
    assert_agree,
    load_model,
    make_records,
    mean_loss,
    read_tensors,
    relative_error,
    write_config,
    write_records,
)
from wordy import greedy, words

# Every mixture is trained. Two stand for the others where all go the same way, and two more add the
# remaining blocks: a gated shared expert, fused DeltaNets, and experts beside an MLP.
THOROUGH = [*DENSE, "gpt_oss", "deepseek_v3"]
DISTINCT = [*THOROUGH, "qwen3_next", "gemma4-experts"]
for_each_family = pytest.mark.parametrize("family", SETTINGS)
for_each_block = pytest.mark.parametrize("family", DISTINCT)
for_most_families = pytest.mark.parametrize("family", THOROUGH)

ON_RANKS = CALM | {"threads": 1, "micro_batch": 2}
BALANCED = {"router_loss": 0.3}
# A rank has one row, two groups of a row, or a group of two.
BALANCED_GRIDS = [{"grid": (1, 1, 2, 2)}, {"grid": (2, 1, 2, 1), "group": 1}]
BALANCED_GRIDS += [{"grid": (1, 2, 1, 2), "group": 2}]
# Two samples of these differ by more than those of the other matrices may.
TOO_FEW_VALUES = ("sinks", "router.bias", "router.weight", "router.proj.weight")
TOO_FEW_VALUES += ("mlp.gate.weight", "shared_expert_gate.weight")


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    return cache(lambda family: FamilyCase.make(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def writer_of(tmp_path_factory):
    """Untied, since a random model with tied tables just repeats its last token."""
    untied = {"tie_word_embeddings": False}
    return cache(lambda name: make_model(tmp_path_factory.mktemp(name), SETTINGS[name] | untied))


@pytest.fixture(scope="module")
def reference_of(case_of):
    return cache(lambda family: case_of(family).reference())


def mixture_targets(folder, with_routers):
    """What "all-linear" means in Tiercel. In peft it would double the rank of gate_up_proj."""
    model = load_model(folder)
    routers = routers_of(model)
    linear = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    parameters += [f"{name}.weight" for name in routers if with_routers]
    return {"target_modules": linear - {*routers, "lm_head"}, "target_parameters": parameters}


@pytest.fixture(scope="module")
def adapter_of(case_of):
    def make(family):
        model = case_of(family).model
        targets = mixture_targets(model, family not in THOROUGH) if family in MIXTURES else {}
        return make_adapter(model.parent / "lora", model, **targets)

    return cache(make)


@pytest.fixture(scope="module")
def grid_runs(case_of, adapter_of, tmp_path_factory):
    """Each family and an adapter on a grid that divides nothing, and its last steps on others."""
    folder = tmp_path_factory.mktemp("grids")
    calls, balanced_grids = {4: {}, 3: {}}, cycle(BALANCED_GRIDS)
    for family in SETTINGS:
        run = ON_RANKS | {"model": case_of(family).model, "data": case_of(family).data}
        later = run | {"resume_from": folder / family / "checkpoints/step-000006"}
        run["grid"] = (2, 2, 1, 1)
        calls[4][family] = run | {"micro_batch": 4}  # Ranks spend their time on each sum.
        if family in DISTINCT:
            calls[4][f"{family}-lora"] = run | {"model": adapter_of(family), "lora": 5, "steps": 2}
        if family in THOROUGH:
            calls[4][family] = run | {"save_every": 6, "keep_checkpoints": 2}
            calls[3][f"{family}-x"] = later | {"grid": (3, 1, 1, 1)}
            calls[3][f"{family}-z"] = later | {"grid": (1, 1, 3, 1)}
        if family in MIXTURES:
            run["micro_batch"] = 1
            calls[4][f"{family}-balanced"] = run | BALANCED | next(balanced_grids)
    for ranks, named in calls.items():
        job = {name: call | {"out": folder / name} for name, call in named.items()}
        errors = jobs.train_in_one_job(jobs.launcher(ranks), job, tmp_path_factory.mktemp("job"))
        assert not any(map(any, errors.values())), errors
    return folder


def train(case, out, model=None, **changes):
    tiercel.train(model or case.model, case.data, out=out, **CALM | changes)
    return out


@for_each_family
def test_packed_rows_train_as_their_records_do_one_at_a_time(
    tmp_path, family, case_of, reference_of, monkeypatch
):
    case, reference = case_of(family), reference_of(family)
    assert min(reference.grad_norms) > CALM["clip"]
    resident = train(case, tmp_path / "resident", micro_batch=3, group=2, recompute="none")
    assert_agree(Run.read(resident), reference)
    if family not in DISTINCT:
        return

    monkeypatch.setenv("TIERCEL_ARENA", "smallest")
    spilled = train(case, tmp_path / "spilled", micro_batch=3, group=2, recompute="all")
    assert (spilled / "model.safetensors").read_bytes() == (
        resident / "model.safetensors"
    ).read_bytes()


@for_most_families
def test_groups_in_mixed_precision_follow_fp32(tmp_path, family, case_of, reference_of):
    out = train(case_of(family), tmp_path / "out", precision="bf16", micro_batch=1, group=2)
    assert_agree(Run.read(out), reference_of(family), loss=2e-3, grad_norm=2e-2, weights=2e-2)


@for_each_family
def test_every_gradient_of_long_rows_is_that_of_pytorch(tmp_path, family, case_of):
    """Adam would hide a gradient that lacks a factor. These rows span several chunks and tiles."""
    model, records = case_of(family).model, make_records([150, 70, 61, 19])
    data = write_records(tmp_path / "data.jsonl", records)
    # With this rate and eps, the first update is the gradient, magnified far beyond the weight.
    options = {"steps": 1, "lr": 1e12, "eps": 1e6, "clip": 0, "weight_decay": 0, "seq_len": 150}
    balanced = BALANCED if family in MIXTURES else {}
    options |= balanced | {"batch_size": 2}
    tiercel.train(model, data, out=tmp_path / "out", **CALM | options)
    reference, moved = load_model(model), load_model(tmp_path / "out").state_dict()
    (padded_loss if balanced else mean_loss)(reference, records, **balanced).backward()
    for name, weight in reference.named_parameters():
        assert relative_error((weight - moved[name]) / 1e6, weight.grad) < 1e-4, name


@for_each_family
def test_a_grid_trains_and_others_resume(family, reference_of, grid_runs):
    reference = reference_of(family)
    assert_agree(Run.read(grid_runs / family), reference)
    for axis in "xz" if family in THOROUGH else "":
        assert_agree(Run.read(grid_runs / f"{family}-{axis}").last(2), reference.last(2))


@pytest.mark.parametrize("family", MIXTURES)
def test_the_routers_loss_is_that_of_the_whole_step(tmp_path, family, case_of, grid_runs):
    reference = case_of(family).reference(**BALANCED)
    alone = train(case_of(family), tmp_path / "out", micro_batch=1, group=2, **BALANCED)
    assert_agree(Run.read(alone), reference)
    assert_agree(Run.read(grid_runs / f"{family}-balanced"), reference)


@for_each_block
def test_an_adapter_trains_as_in_peft(tmp_path, family, case_of, adapter_of, grid_runs):
    case, start = case_of(family), adapter_of(family)
    reference = train_in_peft(case, start, steps=2)
    assert_agree(read_run(train(case, tmp_path / "out", start, lora=5, steps=2)), reference)
    assert_agree(read_run(grid_runs / f"{family}-lora"), reference)


@for_most_families
def test_a_new_adapter_has_the_tensors_of_all_linear(tmp_path, family, case_of, adapter_of):
    out = train(case_of(family), tmp_path / "out", lora=5, steps=1)
    ours = peft.get_peft_model_state_dict(load_adapter(out))
    theirs = load_file(adapter_of(family) / WEIGHTS)
    assert {name: ours[name].shape for name in ours} == {
        name: theirs[name].shape for name in theirs
    }


@for_each_block
def test_the_merged_model_is_that_of_peft(tmp_path, family, adapter_of):
    merged = load_model(tiercel.merge(adapter_of(family), out=tmp_path / "out"))
    expected = load_adapter(adapter_of(family)).merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)


@for_each_block
def test_eval_gives_the_loss_of_transformers(family, case_of):
    case = case_of(family)
    with torch.no_grad():
        expected = mean_loss(load_model(case.model), case.records).item()
    found = tiercel.eval(case.model, case.data, seq_len=101, batch_size=3, precision="fp32")
    assert found.loss == pytest.approx(expected, rel=1e-6)


@for_each_block
def test_greedy_tokens_are_those_of_transformers(family, writer_of, monkeypatch):
    model = writer_of(family)
    reference = load_model(model)
    # Longer than a chunk of the delta rule, shorter than a convolution, and with nothing to read.
    for prompt, arena in zip(make_records([70, 3, 1]), ["", "", "smallest"], strict=True):
        monkeypatch.setenv("TIERCEL_ARENA", arena)
        result = tiercel.generate(model, words(prompt), max_tokens=12, precision="fp32")
        assert (result.prompt_ids, result.token_ids) == (prompt, greedy(reference, prompt, 12))


@for_each_family
def test_from_scratch_initializes_as_transformers_does(tmp_path, family, case_of):
    model = write_config(tmp_path / "model", SETTINGS[family] | {"initializer_range": 0.05})
    out = train(case_of(family), tmp_path / "out", model, from_scratch=True, steps=1, lr=0)
    ours = load_model(out).state_dict()
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(model)
    for name, expected in (
        transformers.AutoModelForCausalLM.from_config(config).state_dict().items()
    ):
        if name.endswith("A_log"):
            rates = ours[name].exp()
            assert 0.01 <= rates.min() < 8 < rates.max() <= 16
        elif name.endswith(TOO_FEW_VALUES):
            for values in (ours[name], expected):
                error = (values.square().mean().sqrt() / 0.05).log().abs()
                assert error < 4 / (2 * values.numel()) ** 0.5, name  # Four standard errors.
        elif expected.dim() == 1:
            assert torch.equal(ours[name], expected), name
        else:
            assert torch.equal(ours[name] == 0, expected == 0), name
            assert abs(ours[name].mean() - expected.mean()) < 0.01, name
            assert abs(ours[name].std() - expected.std()) <= 0.15 * expected.std(), name


@for_most_families
def test_an_audit_scores_and_continues_several_records_at_once(tmp_path, family, writer_of):
    model = writer_of(family)
    reference = load_model(model)
    reference.generation_config.eos_token_id = None
    # Each ends as the model would go on, but for a first token that it never chooses there.
    records = []
    for prompt in make_records([19, 5, 26]):
        written = greedy(reference, prompt, 8)
        records.append([*prompt, min({*range(4, 20)} - {*written}), *written[1:]])
    data = write_records(tmp_path / "data.jsonl", records)
    tiercel.audit(model, data, out=tmp_path / "audit", suffix=8, sample=3, precision="fp32")
    listing = (tmp_path / "audit/audit-records.jsonl").read_text().splitlines()
    for ids, line in zip(records, map(json.loads, listing), strict=True):
        assert line["loss"] == pytest.approx(mean_loss(reference, [ids]).item(), rel=1e-3)
        assert line["rouge_l"] == 7 / 8


@for_each_family
def test_a_plan_counts_what_transformers_saves(family, case_of):
    model = case_of(family).model
    saved = sum(tensor.numel() for tensor in read_tensors(model).values())
    assert tiercel.plan(model, seq_len=37)["parameters"] == saved

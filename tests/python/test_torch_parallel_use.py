"""What `parallelize` promises beside the arithmetic: layouts, overlaps, dropout, files, errors."""

import copy
import functools
import os
import re
import runpy
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from parallel_models import (
    EVEN,
    LENGTH,
    ROWS,
    TOKENS,
    Oddities,
    Ungated,
    causal_model,
    make_batch,
    make_model,
    recompute_layers,
    targets_in,
)
from tiercel import RunError, UserError, _engine
from tiercel.torch import AdamW, parallelize
from tiercel.torch.parallel.grid import Axis
from torch_ranks import from_all, run_ranks

ON_X, ON_Y, ON_Z, ON_D = (2, 1, 1, 1), (1, 2, 1, 1), (1, 1, 2, 1), (1, 1, 1, 2)


def events_of(action):
    """Products, and the start and the awaiting of each collective, as words."""
    events, start = [], Axis._start

    def noted_start(axis, collective, *tensors):
        arrival = start(axis, collective, *tensors)
        if axis.size == 1:
            return arrival
        name = re.search("gather|scatter|reduce$", collective.__name__)[0]
        events.append(name)
        return lambda: (events.append(f"await-{name}"), arrival())[1]

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                events.append("product")
            return function(*args, **kwargs or {})

    with mock.patch.object(Axis, "_start", noted_start), Products():
        action()
    return events


def blocks_sum_once_and_join_nothing(_folder):
    # One gather is the logits'. Key heads that do not divide add two, and a tied table a sum.
    for name, gathers, sums in [
        ("mistral", 1, 2),
        ("gpt2", 1, 3),
        ("qwen2", 3, 2),
        ("qwen3", 3, 2),
    ]:
        model = parallelize(make_model(name), ON_X)
        events = events_of(lambda model=model: model(**make_batch(0)))
        assert (events.count("gather"), events.count("reduce")) == (gathers, sums), name
    model = parallelize(Oddities(), ON_X)
    for block, gathers in [(model.plain, 0), (model.gated, 0), (model.leaky, 3)]:
        assert events_of(lambda block=block: block(torch.ones(10))).count("gather") == gathers


def collectives_travel_under_products(_folder):
    def second_step_on(grid):
        model = parallelize(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), grid)
        x = torch.ones(2, 4, requires_grad=True)
        model(x).sum().backward()
        return " ".join(events_of(lambda: model(x).sum().backward()))

    assert "product reduce product await-reduce" in second_step_on(ON_X)
    ahead = "gather gather await-gather product"
    forward = f"{ahead} await-gather product"
    backward = f"{ahead} product scatter await-gather product product scatter await-scatter"
    assert second_step_on(ON_Z).startswith(f"{forward} {backward}")


def a_rank_holds_its_part_and_ties_stay(_folder):
    model = parallelize(make_model("gpt2"), ON_Z)
    assert model.lm_head.weight is model.transformer.wte.weight
    part = model.lm_head.weight.part
    assert from_all(part.shape) == [(27, 15), (26, 15)]
    assert part.untyped_storage().nbytes() == part.nbytes
    assert isinstance(model.lm_head, nn.Linear)


def the_first_rank_warns_of_whole_layers(_folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        parallelize(Oddities(), ON_Y, exclude=["unused"])
    assert from_all(len(caught)) == [1, 0]


def three_and_500_targets_give_the_mean_over_503(_folder):
    torch.manual_seed(0)
    whole, rows = nn.Linear(2, 1), torch.randn(503, 2)
    model = parallelize(copy.deepcopy(whole), ON_D)
    own = rows.split([3, 500])[dist.get_rank()]
    loss = model.parallel.mean(model(own).square().mean(), len(own))
    expected = whole(rows).square().mean()
    (loss + expected).backward()
    torch.testing.assert_close((loss, model.weight.grad), (expected, whole.weight.grad))


def a_layer_that_one_replica_uses_or_that_thaws_is_averaged(_folder):
    layers = nn.ModuleList(nn.Linear(1, 1) for _ in range(3)).requires_grad_(False)
    parallelize(layers, ON_D).requires_grad_(True)
    layers[dist.get_rank()](torch.ones(1)).backward()
    assert [layer.bias.grad for layer in layers] == [0.5, 0.5, None]


def copies_stay_equal_under_stochastic_rounding(folder):
    model = parallelize(make_model("qwen2"), ON_X)
    optimizer = AdamW(model.parameters(), moments="int8", memory="1MiB", offload=[folder])
    for step in range(3):
        model(**make_batch(step)).loss.backward()
        optimizer.step()
    torch.testing.assert_close(*from_all(model.state_dict()), rtol=0, atol=0)


def a_parameter_that_is_added_later_is_refused(_folder):
    model = parallelize(nn.Sequential(nn.Linear(2, 2)).requires_grad_(False), ON_D)
    model.append(nn.Linear(2, 2))
    with pytest.raises(UserError, match=r"1\.weight is new"):
        model(torch.ones(2))


def the_optimizer_refuses_the_state_of_another_part(_folder):
    for grid, is_refused in [(ON_Z, dist.get_rank() == 1), (ON_D, False)]:
        model = parallelize(nn.Linear(4, 4), grid)
        optimizer = AdamW(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        first_ranks, _ = from_all(optimizer.state_dict())
        with pytest.raises(UserError, match="holds part") if is_refused else nullcontext():
            optimizer.load_state_dict(first_ranks)


def gradients_of_inputs_leave_the_weights_alone(_folder):
    torch.manual_seed(0)
    whole, x = nn.Linear(3, 5), torch.ones(3, requires_grad=True)
    model = parallelize(copy.deepcopy(whole), ON_Z)
    found, expected = (torch.autograd.grad(each(x).sum(), x) for each in (model, whole))
    torch.testing.assert_close(found, expected)
    with pytest.raises(UserError, match=r"gradient of weight reaches only `\.grad`"):
        torch.autograd.grad(model(x).sum(), model.weight, allow_unused=True)
    assert model.weight.grad is None


def dropout_agrees_within_a_share(_folder):
    """The ranks are seeded differently and draw for unequal numbers of heads."""
    runs = []
    for reentrant in (None, False, True):
        model = parallelize(make_model("gpt2-dropout", dist.get_rank()), ON_X)
        if reentrant is not None:
            recompute_layers(model, reentrant)
        loss = model(**make_batch(0)).loss
        loss.backward()
        runs.append([loss, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(runs[1:], [runs[0]] * 2)
    again = model(**make_batch(0)).loss.item()
    assert from_all((loss.item(), again)) == [(loss.item(), again)] * 2
    assert again != loss.item()


def a_whole_pass_is_recomputed_with_its_dropout(_folder):
    runs = []
    for call in (nn.Module.__call__, functools.partial(checkpoint, use_reentrant=False)):
        torch.manual_seed(dist.get_rank())
        model = nn.Sequential(nn.Dropout(), nn.Linear(9, 9), nn.Dropout(), nn.Linear(9, 2))
        call(parallelize(model, ON_X), torch.ones(3, 9)).sum().backward()
        runs.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*runs)


def training_goes_on_after_inference_mode_and_a_failed_backward(_folder):
    torch.manual_seed(0)
    whole, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.ones(4)
    model = parallelize(copy.deepcopy(whole), ON_Z)
    with torch.inference_mode():
        torch.testing.assert_close(model(x), whole(x))
    hidden = model[0](x)
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[1](hidden).sum().backward()
    for each in (model, whole):
        each.zero_grad()
        each(x).sum().backward()
        torch.optim.SGD(each.parameters(), lr=1).step()
    torch.testing.assert_close(model.state_dict(), whole.state_dict())


def dropout_differs_where_ranks_hold_different_values(_folder):
    for grid in (ON_X, ON_D):
        torch.manual_seed(0)
        model = parallelize(nn.Sequential(nn.Linear(2, 128), nn.Dropout(), nn.Linear(128, 2)), grid)
        kept = []
        model[1].register_forward_hook(lambda _, __, y, kept=kept: kept.append((y != 0).tolist()))
        model(torch.ones(1 + model.parallel.share_index, 2))
        first, second = from_all((kept[0][0], torch.rand(()).item()))
        assert first[0] != second[0]
        assert first[1] == second[1], "the user's generators, which may shuffle, stay in step"
    state = torch.get_rng_state()
    model.eval()(torch.ones(2))
    assert torch.equal(torch.get_rng_state(), state)


def a_saved_model_loads_anywhere_and_generates(folder):
    whole, prompt = make_model("llama").eval(), make_batch(0, rows=2)["input_ids"]
    model = parallelize(make_model("llama", seed=5), ON_X).eval()
    model.load_state_dict(whole.state_dict())
    settings = {"max_new_tokens": 3, "use_cache": True}
    assert torch.equal(model.generate(prompt, **settings), whole.generate(prompt, **settings))
    model.save_pretrained(folder)
    dist.barrier()
    loaded = transformers.LlamaForCausalLM.from_pretrained(folder)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(loaded.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"size mismatch for lm_head.weight"):
        model.load_state_dict(whole.state_dict() | {"lm_head.weight": torch.ones(27, 27)})


def ranks_on_x_sample_as_the_first_would_alone(_folder):
    prompt = make_batch(0, rows=1)["input_ids"]
    settings = {"max_new_tokens": 6, "do_sample": True, "use_cache": True, "output_logits": True}
    for name in ("llama", "lora"):
        whole, model = make_model(name).eval(), parallelize(make_model(name), ON_X).eval()
        results = []
        for each, seed in ((whole, 0), (model, dist.get_rank())):
            torch.manual_seed(seed)
            output = each.generate(prompt, **settings, return_dict_in_generate=True)
            results.append((output.sequences, output.logits))
        torch.testing.assert_close(*results)
    assert len(set(from_all(torch.rand(()).item()))) == 2, "each keeps its own generator"
    for inputs in (
        {"input_ids": torch.tensor([[5 + dist.get_rank()]])},
        {"inputs_embeds": torch.full((1, 1, 16), 1.0 + dist.get_rank())},
    ):
        with pytest.raises(UserError, match="were given different inputs"):
            model(**inputs)


def a_share_on_z_may_end_its_text_early(_folder):
    whole, model = make_model("llama").eval(), parallelize(make_model("llama"), ON_Z).eval()
    prompts = make_batch(1, rows=2)["input_ids"]
    end = whole.generate(prompts[:1], max_new_tokens=1)[0, -1].item()
    for beams in (2, 1):
        settings = {"max_new_tokens": 5, "eos_token_id": end, "use_cache": True, "num_beams": beams}
        own = model.parallel.share(prompts)
        found = model.generate(own, **settings)
        assert torch.equal(found, whole.generate(own, **settings))
    assert from_all(found.shape[1] - prompts.shape[1]) == [1, 5]
    # A loop of the user's own cannot be kept going.
    with pytest.raises(RunError, match=r"(?=.*a forward pass)(?=.*generate)"):
        model(own) if dist.get_rank() else model.generate(own, **settings)


class Mixture(nn.Module):
    """A row's first value selects its expert. They differ in size, as the exchanges then do."""

    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.head = name, nn.Linear(3, 3)
        sizes = [nn.Sequential(nn.Linear(3, size), nn.Linear(size, 3)) for size in (2, 9, 5)]
        self.add_module(name, nn.ModuleList(sizes))

    def forward(self, x):
        return self.head(torch.stack([getattr(self, self.name)[int(row[0])](row) for row in x]))


def experts_that_the_data_selects_train_or_raise(_folder):
    rows = torch.tensor([[0.0, 1, 2], [0, 3, 1], [1, 2, 2], [2, 0, 1]])
    for grid, whole_layers in [(ON_Z, 6), (ON_X, 0)]:
        whole, model = Mixture("experts"), parallelize(Mixture("experts"), grid)
        assert len(model.parallel.left_alone) == whole_layers
        for each, own in ((whole, rows), (model, model.parallel.share(rows))):
            each(own).square().mean().backward()
            torch.optim.SGD(each.parameters(), lr=1).step()
        torch.testing.assert_close(model.state_dict(), whole.state_dict())
    model = parallelize(Mixture("branches"), ON_Z)
    with pytest.raises(RunError, match=r"to use branches.[01].0.weight, and another.*`exclude`"):
        model(model.parallel.share(rows))


def what_stays_whole_of_a_mixture_is_told(_folder):
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = causal_model(transformers.Qwen3MoeForCausalLM, **EVEN, **sizes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        parallel = parallelize(model, ON_Z).parallel
    mixture = "model.layers.0.mlp"
    assert {*parallel.left_alone} == {"model.embed_tokens", f"{mixture}.gate"}
    split, router = 16 * (16 + 8 + 8 + 16 + TOKENS) + 8 * 3 * 32 * 16, 8 * 16
    assert model.model.layers[0].mlp.experts.down_proj.part.shape == (8, 8, 32)
    total = sum(tensor.numel() for tensor in model.state_dict().values())
    assert parallel.split_fraction == split / total
    replicated = parallelize(nn.Sequential(nn.Linear(2, 2)), ON_D).parallel
    assert replicated.left_alone == {"0": "the grid splits only the batch"}
    if dist.get_rank() == 0:
        (message,) = (str(each.message) for each in caught)
        assert f"splits {split / total:.1%}" in message
        assert f"{mixture}.gate ({router / total:.1%})" in message
        assert all(name in message for name in parallel.left_alone)


def a_saved_mixture_loads_anywhere_and_generates(folder):
    prompt, settings = make_batch(0)["input_ids"][:1], {"max_new_tokens": 2, "do_sample": False}
    whole, model = make_model("mixtral"), parallelize(make_model("mixtral", seed=1), ON_X)
    model.load_state_dict(whole.state_dict())
    assert torch.equal(model.generate(prompt, **settings), whole.generate(prompt, **settings))
    model.save_pretrained(folder)
    dist.barrier()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(saved.state_dict(), whole.state_dict(), rtol=0, atol=0)


def the_routers_loss_is_that_of_the_whole_batch_without_padding(_folder):
    batch = make_batch(0)
    batch["attention_mask"] = (torch.arange(LENGTH) <= torch.arange(ROWS)[:, None]).long()
    whole, model = make_model("granitemoe"), parallelize(make_model("granitemoe"), ON_D)
    share = model.parallel.share(batch)
    losses = [whole(**batch).loss, model.parallel.mean(model(**share).loss, targets_in(share))]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (whole, model)))


def experts_follow_the_first_ranks_choices(_folder):
    """One expert gets all the tokens, but for one that the second rank's router sends elsewhere."""
    whole, model = Ungated(), parallelize(Ungated(), ON_Y)
    inputs = torch.randn(6, 4), torch.ones(6, 1, dtype=torch.long), torch.rand(6, 1)
    drift = torch.eye(6, 1, dtype=torch.long) * dist.get_rank()
    model.register_forward_pre_hook(lambda _, args: (args[0], args[1] + drift, args[2]))
    torch.testing.assert_close(model(*inputs), whole(*inputs))


def mistakes_raise_on_all_ranks(_folder):
    rank = dist.get_rank()
    with pytest.raises(UserError, match="different models or arguments"):
        parallelize(nn.Linear(2, 2 + rank), ON_X)
    with pytest.raises(UserError, match="different models or arguments"):
        parallelize(nn.Linear(2, 2), (ON_X, ON_Y)[rank])
    model = parallelize(make_model("gpt2"), ON_X)
    with pytest.raises(UserError, match="were given different inputs"):
        model(**make_batch(rank))
    with pytest.raises(IndexError):
        model(torch.tensor([[TOKENS]]))
    with pytest.raises(UserError, match="cannot be copied"):
        copy.deepcopy(model)
    with pytest.raises(UserError, match="No rank has a target"):
        model.parallel.mean(model(**make_batch(0, rows=2)).loss, 0)
    model.lm_head.weight = nn.Parameter(torch.ones(TOKENS, 15))
    with pytest.raises(UserError, match="has been replaced"):
        model(**make_batch(0))
    with pytest.raises(UserError, match="prune and tie weights before"):
        prune.identity(model.transformer.h[0].mlp.c_fc, "weight")

    experts = parallelize(nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]), ON_Z)
    with pytest.raises(UserError, match="cuts a batch 2 ways, but this one has 1 rows"):
        experts.parallel.share(torch.ones(1, 2))
    with pytest.raises(RunError, match=r"to use [01].weight, and another to use [01].weight"):
        experts[rank](torch.ones(2)).sum().backward()

    layer = parallelize(nn.Linear(2, 2), ON_X)
    layer.bias.data += rank
    with pytest.raises(RunError, match="copies of a parameter differ"):
        layer(torch.ones(2)).sum().backward()


def the_planner_minds_the_batch(_folder):
    model = parallelize(make_model("llama"), batch_size=1, seq_len=16)
    assert from_all(model.parallel.grid) in ([ON_X] * 2, [ON_Y] * 2)


def the_planner_is_told_of_experts(_folder):
    with (
        mock.patch.object(_engine, "LinearShapes", wraps=_engine.LinearShapes) as shapes,
        mock.patch.object(_engine, "choose_module_grid", return_value=ON_D),
    ):
        parallelize(make_model("granitemoe"))
    assert [call.args for call in shapes.call_args_list if call.args[-2] > 1] == [
        (_engine.LinearRole.opening, 18, [14], 0, True, 5, 2),
        (_engine.LinearRole.closing, 7, [18], 0, True, 5, 2),
    ]


def the_planner_counts_a_hosts_ranks_as_the_launcher_does(_folder):
    for told, expected in ((("2", "2"), 2), (("1", "1"), 1), (("2", "1"), 1), (("3", "3"), 1)):
        with (
            mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=told[dist.get_rank()]),
            mock.patch.object(_engine, "choose_module_grid", return_value=ON_D) as choose,
        ):
            parallelize(nn.Linear(2, 2))
        assert choose.call_args.kwargs["ranks_per_host"] == expected, told


def the_example_learns(folder):
    make_model("llama").save_pretrained(folder / "base")
    dist.barrier()
    example = Path(__file__).parents[2] / "examples" / "pytorch" / "parallel_loop.py"
    with mock.patch.object(sys, "argv", ["", str(folder / "base"), str(folder / "tuned")]):
        runpy.run_path(str(example), run_name="__main__")
    dist.barrier()
    counting = torch.arange(32)[None]
    before, after = (
        transformers.LlamaForCausalLM.from_pretrained(folder / name)(counting, labels=counting).loss
        for name in ("base", "tuned")
    )
    assert after < before - 0.1


CHECKS = [
    blocks_sum_once_and_join_nothing,
    collectives_travel_under_products,
    a_rank_holds_its_part_and_ties_stay,
    the_first_rank_warns_of_whole_layers,
    three_and_500_targets_give_the_mean_over_503,
    a_layer_that_one_replica_uses_or_that_thaws_is_averaged,
    copies_stay_equal_under_stochastic_rounding,
    a_parameter_that_is_added_later_is_refused,
    the_optimizer_refuses_the_state_of_another_part,
    gradients_of_inputs_leave_the_weights_alone,
    dropout_agrees_within_a_share,
    a_whole_pass_is_recomputed_with_its_dropout,
    training_goes_on_after_inference_mode_and_a_failed_backward,
    dropout_differs_where_ranks_hold_different_values,
    a_saved_model_loads_anywhere_and_generates,
    ranks_on_x_sample_as_the_first_would_alone,
    a_share_on_z_may_end_its_text_early,
    experts_that_the_data_selects_train_or_raise,
    what_stays_whole_of_a_mixture_is_told,
    a_saved_mixture_loads_anywhere_and_generates,
    the_routers_loss_is_that_of_the_whole_batch_without_padding,
    experts_follow_the_first_ranks_choices,
    mistakes_raise_on_all_ranks,
    the_planner_minds_the_batch,
    the_planner_is_told_of_experts,
    the_planner_counts_a_hosts_ranks_as_the_launcher_does,
    the_example_learns,
]


def run_checks(folder):
    warnings.filterwarnings("ignore", "parallelize keeps")
    for check in CHECKS:
        check(folder / check.__name__)


def test_on_two_ranks(tmp_path):
    """Starting ranks costs more than most checks. A failure's traceback names its own."""
    run_ranks(2, run_checks, tmp_path)


def test_experts_and_other_large_parameters_that_stay_whole_are_listed():
    names = ("plain", "excluded", "scaled", "narrow", "first", "second")
    model = nn.ModuleDict({name: Ungated() for name in names})
    model.scaled.scales = nn.Parameter(torch.ones(3))
    model.narrow.to(torch.float8_e4m3fn)
    model.second.up_proj = model.first.up_proj
    model.update({"layer": nn.Linear(2, 2), "flat": nn.ParameterList([torch.empty(2**20)])})
    model.layer.table = nn.Parameter(torch.ones(2, 2))
    assert parallelize(model, exclude=["excluded"]).parallel.left_alone == {
        "excluded": "it is excluded",
        "scaled": "its experts have scales, norms or parameters beside two matrices and biases",
        "narrow": "its weights are quantized or otherwise not plain parameters",
        **dict.fromkeys(("first", "second"), "its weights are shared with another module"),
        "layer": "it is split, but not its table",
        "flat": "only linear layers and experts are split, and not a ParameterList",
    }


def test_layers_that_stay_whole_are_listed_with_the_reason():
    model = Oddities()
    model.table.max_norm = 1.0
    model.twice.weight.data = model.frozen.weight.data
    reasons = parallelize(model, exclude=["gated"]).parallel.left_alone
    assert reasons == {
        "attention.out_proj": "MultiheadAttention reads its weight directly",
        "scaled": "this Scaled has a forward method of its own",
        "normed": "its weight is computed, quantized or otherwise not a plain parameter",
        **dict.fromkeys(["gated.gate", "gated.up", "gated.down"], "it is excluded"),
        **dict.fromkeys(["twice", "frozen"], "its weight shares memory with another parameter"),
        "attention": "only linear layers and experts are split, and not a MultiheadAttention",
        "normed.parametrizations.weight": (
            "only linear layers and experts are split, and not a ParametrizationList"
        ),
        "table": "it rescales its rows",
        "head": "its weight is tied to table, which stays whole",
    }


def test_one_process_is_a_grid_too():
    batch = make_batch(0)
    model = parallelize(make_model("gpt2"))
    assert model.parallel.grid == (1, 1, 1, 1)
    assert model(**model.parallel.share(batch)).loss == make_model("gpt2")(**batch).loss
    with pytest.raises(UserError, match=r"share takes tensors with rows, not 'text'"):
        model.parallel.share({"texts": ["text"]})
    with pytest.raises(UserError, match="model is parallel already"):
        parallelize(model)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(2, 2), {"grid": (2, 2, 1, 1)}, "needs 4 ranks, but the job has 1"),
        (nn.Linear(2, 2), {"grid": (1, 1)}, "sizes of X, Y, Z and D"),
        (nn.Linear(2, 2), {"grid": (-1, -1, 1, 1)}, "sizes of X, Y, Z and D"),
        (nn.Linear(2, 2), {"grid": 1}, "sizes of X, Y, Z and D"),
        (nn.Linear(2, 2), {"seq_len": 0}, "seq_len takes a whole number"),
        (nn.Linear(2, 2), {"exclude": "head"}, "no module 'head'"),
        (nn.Linear(2, 2, device="meta"), {}, "no weights yet"),
        (nn.Sequential(nn.Embedding(2, 2, sparse=True)), {}, "model.0 has sparse gradients"),
        (nn.ReLU(), {}, "no parameters"),
        ("gpt2", {}, "not a str"),
    ],
)
def test_bad_arguments_are_refused(model, options, message):
    with pytest.raises(UserError, match=message):
        parallelize(model, **options)

"""`tiercel.torch.parallelize` trains as PyTorch does in one process."""

import functools
import itertools
import math
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tiercel.torch
from parallel_models import CLIP, Recipe, make_model, train
from torch_ranks import run_ranks

# No grid leaves it to the planner, on four ranks.
CASES = [
    (Recipe("gpt2-50257", offloaded=True), (2, 1, 1, 1)),
    (Recipe("mistral"), (2, 1, 1, 1)),
    (Recipe("oddities"), (2, 1, 1, 1)),
    (Recipe("qwen3", precision="autocast"), (2, 1, 1, 1)),
    (Recipe("qwen2"), (1, 2, 1, 1)),
    (Recipe("lora"), (1, 1, 2, 1)),
    (Recipe("llama-eager", checkpointing="reentrant"), (1, 1, 2, 1)),
    (Recipe("llama", precision="bf16"), (1, 1, 2, 1)),
    (Recipe("llama", offloaded=True), (1, 1, 1, 2)),
    (Recipe("qwen3"), (4, 1, 1, 1)),
    (Recipe("gpt2"), (4, 1, 1, 1)),
    (Recipe("llama-eager", checkpointing="non-reentrant"), (2, 1, 2, 1)),
    (Recipe("gpt2", precision="autocast"), (1, 2, 2, 1)),
    (Recipe("oddities", offloaded=True), (1, 2, 2, 1)),
    (Recipe("qwen2", passes=3), (2, 1, 1, 2)),
    (Recipe("llama"), None),
    (Recipe("llama", offloaded=True), (2, 2, 2, 1)),
    (Recipe("gpt2"), (2, 1, 2, 2)),
    (Recipe("qwen3_moe", offloaded=True), (1, 1, 2, 1)),
    (Recipe("qwen3_next"), (2, 1, 1, 1)),
    (Recipe("qwen3_5_moe_text"), (1, 1, 1, 2)),
    (Recipe("gemma4_text"), (1, 2, 1, 1)),
    (Recipe("glm4_moe_lite", checkpointing="reentrant"), (1, 1, 2, 1)),
    (Recipe("deepseek_v3"), (2, 1, 1, 1)),
    (Recipe("all-chosen", precision="autocast"), (1, 2, 1, 1)),
    (Recipe("lora-experts"), (2, 1, 1, 1)),
    (Recipe("glm4_moe"), (4, 1, 1, 1)),
    (Recipe("gpt_oss", checkpointing="non-reentrant"), (2, 1, 2, 1)),
]


def ranks_of(grid):
    return math.prod(grid) if grid else 4


def train_all(folder):
    """Every rank starts from other weights."""
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "parallelize keeps")
    return {
        (recipe, grid): train(
            recipe, dist.get_rank(), functools.partial(tiercel.torch.parallelize, grid=grid), folder
        )
        for recipe, grid in CASES
        if ranks_of(grid) == dist.get_world_size()
    }


@pytest.fixture(scope="module")
def results_on(tmp_path_factory):
    folder = tmp_path_factory.mktemp("offload")
    return functools.cache(lambda ranks: run_ranks(ranks, train_all, folder))


sequential = functools.cache(train)


@pytest.mark.parametrize(("recipe", "grid"), CASES, ids=str)
def test_training_matches_the_sequential_run(results_on, recipe, grid):
    first, *others = (results[recipe, grid] for results in results_on(ranks_of(grid)))
    expected = sequential(recipe)
    tolerance = 1e-5 if recipe.precision == "fp32" else 2e-2
    assert min(expected["norms"]) > CLIP, "every step should be clipped"
    assert first["losses"] == pytest.approx(expected["losses"], rel=tolerance / 5)
    assert first["norms"] == pytest.approx(expected["norms"], rel=tolerance)
    torch.testing.assert_close(first["state"], expected["state"], rtol=0, atol=tolerance)
    make_model(recipe.model).load_state_dict(first["state"])
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def compare_random_networks():
    """The rank's gradients are read through the weights that they change."""
    grids = [grid for grid in itertools.product((1, 2, 3, 6), repeat=4) if math.prod(grid) == 6]
    choices = random.Random(0)
    for grid in choices.sample(grids, 6):
        widths = [choices.randint(1, 9) for _ in range(4)]
        torch.manual_seed(0)
        layers = [
            nn.Linear(*pair, bias=choices.random() < 0.7) for pair in itertools.pairwise(widths)
        ]
        model = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.Tanh(), layers[2]).double()
        rows = torch.randn(choices.randint(6, 11), widths[0], dtype=torch.float64)
        loss = model(rows).square().mean()
        loss.backward()
        expected = {name: each.detach() - each.grad for name, each in model.named_parameters()}

        parallel = tiercel.torch.parallelize(model, grid).parallel
        share = parallel.share(rows)
        found = parallel.mean(model(share).square().mean(), len(share))
        found.backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        torch.testing.assert_close((found, dict(model.state_dict())), (loss, expected))


def test_random_widths_on_grids_of_six():
    run_ranks(6, compare_random_networks)

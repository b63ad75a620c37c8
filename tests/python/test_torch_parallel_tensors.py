"""After `parallelize`, what PyTorch does to weights and gradients is right, or raises."""

import copy
import functools
import io
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from safetensors.torch import save
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from optimizers import through_file
from parallel_models import Routed, make_batch, make_model, targets_in
from tiercel import RunError, UserError
from tiercel.torch import AdamW, parallelize
from tiercel.torch.parallel import meeting
from torch_ranks import from_all, run_ranks

FIXTURES = Path(__file__).parents[1] / "fixtures"
ON_X, ON_Y, ON_Z = (2, 1, 1, 1), (1, 2, 1, 1), (1, 1, 2, 1)
# transformers computes its loss in fp32.
CLOSE = {"rtol": 1e-5, "atol": 1e-6}


def network():
    """Sizes do not divide, and the last matrix leaves some ranks nothing."""
    torch.manual_seed(0)
    layers = [nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.LayerNorm(7), nn.Linear(7, 1)]
    return nn.Sequential(*layers).double()


def mixture():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), Routed()).double()


def pair_on(grid, make=network):
    return make(), parallelize(make(), grid)


def loss_of(model, seed):
    parallel = getattr(model, "parallel", None)
    if isinstance(model, nn.Sequential):
        rows = torch.randn(5, 5, generator=torch.Generator().manual_seed(seed))
        rows = parallel.share(rows) if parallel else rows
        loss, count = model(rows.to(model[0].bias.dtype)).square().mean(), len(rows)
    else:
        batch = parallel.share(make_batch(seed)) if parallel else make_batch(seed)
        loss, count = model(**batch).loss, targets_in(batch)
    return parallel.mean(loss, count) if parallel else loss


def train(model, optimizer, seeds=range(3), after_backward=None):
    for seed in seeds:

        def closure(seed=seed):
            optimizer.zero_grad(set_to_none=seed % 2 == 0)
            loss = loss_of(model, seed)
            loss.backward()
            if after_backward:
                after_backward(model)
            return loss

        optimizer.step(closure)


def assert_same_weights(model, expected, name="", **tolerances):
    torch.testing.assert_close(
        model.state_dict(), expected.state_dict(), msg=lambda text: f"{name}: {text}", **tolerances
    )


READS = [
    lambda p: (p.norm(), p.norm(1), p.norm(float("inf")), p.norm(0), p.norm(dim=1)),
    lambda p: (p.grad.abs().max(), p.grad.min(), p.mean(), p.std(), (p > 0).sum(), p.argmax()),
    lambda p: (p.numel(), p.shape, p.tolist()[-1], p[-1, -1].item(), p.isfinite().all()),
    lambda p: (p.T, p[::2], p.flatten()[3:], p.grad.view(-1), p.T.contiguous(), *p.chunk(2, 1)),
    lambda p: (p @ p.T, p * p.grad + 1, p - p.mean(0), p + torch.ones(2, 1, 1), p.float()),
    lambda p: (torch.cat([p, p.grad]), torch.equal(p, p.grad), torch.linalg.svdvals(p)),
    lambda p: (torch.tensor(p.detach().cpu().numpy()), copy.deepcopy(p), p.new_ones(2)),
    lambda p: (*torch._foreach_max([p, p.grad]), *torch._foreach_add([p, p.T], [p.grad, p.T])),
]
WRITES = [
    *(nn.init.normal_, nn.init.xavier_uniform_, nn.init.kaiming_normal_, nn.init.trunc_normal_),
    *(nn.init.orthogonal_, nn.init.eye_, nn.init.ones_),
    lambda p: p.copy_(torch.randn(p.shape)),
    lambda p: p.data[-1].zero_(),
    lambda p: p.view(-1)[1::3].mul_(2),
    lambda p: p.T.add_(torch.arange(len(p))),
    lambda p: p.__setitem__(p < 0, 0.5),
    lambda p: p.clamp_(max=0.7).div_(p.norm(dim=1, keepdim=True) + 1),
    lambda p: torch.mul(p, p.grad, out=p),
    lambda p: setattr(p, "data", p.data * 2 + 1),
    lambda p: setattr(p, "data", torch.rand(p.shape, dtype=p.dtype)),
]


def plain(values):
    return [each.whole() if hasattr(each, "whole") else each for each in values]


def weights_and_gradients_act_as_whole_matrices(grid):
    """GPT-2's fused projection is split within each of its thirds."""
    for make, names in [
        (network, ["0.weight", "4.weight"]),
        (lambda: make_model("gpt2").double(), ["transformer.h.0.attn.c_attn.weight"]),
    ]:
        models = pair_on(grid, make)
        for model in models:
            loss_of(model, 0).backward()
        for name in names:
            whole, split = (model.get_parameter(name) for model in models)
            assert split.part.numel() < whole.numel() or len(whole) == 1
            for mode in (torch.no_grad, torch.inference_mode):
                for read in READS:
                    with mode():
                        torch.testing.assert_close(plain(read(split)), plain(read(whole)), **CLOSE)
            for index, write in enumerate(WRITES):
                for each in (whole, split):
                    torch.manual_seed(index)
                    with torch.no_grad():
                        write(each)
                torch.testing.assert_close(split.whole(), whole, **CLOSE, msg=f"write {index}")


ELEMENTWISE = [
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.Rprop),
    functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1, maximize=True),
    functools.partial(optim.RMSprop, momentum=0.9, centered=True),
    functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
]
FUSED = (optim.Adagrad, optim.Adam, optim.AdamW, ELEMENTWISE[-1])
ON_MATRICES = [
    optim.Adafactor,
    lambda parameters: optim.Muon([each for each in parameters if each.dim() == 2], lr=0.05),
]
OTHER_OPTIMIZERS = [
    *(functools.partial(kind, foreach=each) for kind in ELEMENTWISE for each in (False, True)),
    *(functools.partial(kind, fused=True) for kind in FUSED),
    functools.partial(optim.Adafactor, foreach=True),
    functools.partial(optim.LBFGS, max_iter=2, line_search_fn="strong_wolfe"),
]


def optimizers_take_the_sequential_steps(grid, makers=ON_MATRICES):
    """One group holds split matrices and whole vectors, and is made before the split."""
    for make in makers:
        whole, model = network(), network()
        optimizers = [make(each.parameters()) for each in (whole, model)]
        parallelize(model, grid)
        for each, optimizer in zip((whole, model), optimizers, strict=True):
            train(each, optimizer, range(2))
        assert not torch.equal(whole[0].weight, network()[0].weight)
        assert_same_weights(model, whole, make)
        for key, value in optimizers[1].state[model[2].weight].items():
            if getattr(value, "shape", None) == (7, 7):
                assert value.part.numel() < 49, f"{make} keeps all of {key} on each rank"


def clipping_is_by_the_whole_norm(grid):
    clips = [
        functools.partial(nn.utils.clip_grad_norm_, max_norm=0.05),
        functools.partial(nn.utils.clip_grad_norm_, max_norm=0.05, foreach=False, norm_type=1),
        functools.partial(nn.utils.clip_grad_norm_, max_norm=0.01, norm_type="inf"),
        functools.partial(nn.utils.clip_grad_value_, clip_value=0.01),
    ]
    lora = functools.partial(make_model, "lora")
    for make, clip in [(lora, clips[0]), *((network, clip) for clip in clips)]:
        models, norms = pair_on(grid, make), []
        for model in models:

            def clipped(model, clip=clip, norms=norms):
                norms.append(clip(model.parameters()))

            train(model, optim.SGD(model.parameters(), lr=1), range(2), clipped)
        assert all(norm is None or norm > 0.05 for norm in norms)
        torch.testing.assert_close(norms[2:], norms[:2])
        assert_same_weights(*models)


def an_overflow_in_one_part_skips_the_step_on_all_ranks(grid):
    for fused in (False, True):
        models, scales = pair_on(grid, lambda: network().float()), []
        for model in models:
            scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=2)
            optimizer = optim.SGD(model.parameters(), lr=0.1, fused=fused)
            for seed in range(4):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, seed)).backward()
                if seed == 1:
                    model[0].weight.grad[-1, -1] = float("inf")
                scaler.step(optimizer)
                scaler.update()
                scales.append(scaler.get_scale())
        assert scales == [64, 32, 32, 64] * 2
        assert_same_weights(*models)


def a_loss_may_read_the_weights(grid):
    models = pair_on(grid)
    for model in models:
        parallel = getattr(model, "parallel", None)
        rows = torch.arange(25.0, dtype=torch.float64).view(5, 5).cos()
        rows = parallel.share(rows) if parallel else rows
        loss = model(rows).mean() + F.linear(rows, model[0].weight).square().mean()
        loss = loss + sum(each.square().sum() + each.norm() for each in model.parameters())
        (parallel.mean(loss, len(rows)) if parallel else loss).backward()
        optim.SGD(model.parameters(), lr=0.1).step()
    assert_same_weights(*models)


def an_average_of_weights_and_a_conversion_keep_the_parts(grid):
    models = pair_on(grid)
    for model in models:
        parameters = list(model.parameters())
        averages = [each.detach().clone() for each in parameters]
        train(model, optim.SGD(parameters, lr=0.1))
        optim.swa_utils.get_ema_multi_avg_fn(0.6)(averages, parameters, None)
        for parameter, average in zip(parameters, through_file(averages), strict=True):
            parameter.data.copy_(average)
        train(model.float(), optim.SGD(parameters, lr=0.1))
    assert models[1][0].weight.part.dtype == torch.float32
    assert_same_weights(*models)


def an_optimizer_resumes_from_its_own_state_or_a_whole_one(grid, make=network):
    for kind in (optim.AdamW, optim.Adafactor):
        whole, model = pair_on(grid, make)
        optimizers = [kind(each.parameters(), lr=0.1) for each in (whole, model)]
        for each, optimizer in zip((whole, model), optimizers, strict=True):
            train(each, optimizer)
        weights = copy.deepcopy(whole.state_dict())
        states = [through_file(optimizer.state_dict()) for optimizer in optimizers]
        if kind is optim.AdamW:
            states.append(as_earlier_versions_saved(through_file(states[1])))
        train(whole, optimizers[0])
        for state in states:
            model.load_state_dict(weights)
            resumed = kind(model.parameters())
            resumed.load_state_dict(state)
            train(model, resumed)
            assert_same_weights(model, whole, kind)


def our_optimizer_shows_and_takes_whole_moments(grid):
    runs = []
    for model, kind in zip(
        pair_on(grid, lambda: network().float()), (optim.AdamW, AdamW), strict=True
    ):
        optimizer = kind(model.parameters(), lr=0.01, eps=1e-3)
        train(model, optimizer, range(2))
        first, second = (optimizer.state[model[index].weight] for index in (0, 2))
        first["exp_avg"].mul_(3)[-1].zero_()
        second["exp_avg_sq"] = torch.arange(49.0).view(7, 7)
        second["exp_avg"] = second["exp_avg"] * 2
        train(model, optimizer, [2])
        theirs = optim.AdamW(model.parameters())
        theirs.load_state_dict(through_file(optimizer.state_dict()))
        train(model, theirs, [3])
        optimizer.load_state_dict(through_file(theirs.state_dict()))
        train(model, optimizer, [4])
        moments = optimizer.state[model[0].weight]["exp_avg"]
        runs.append((model.state_dict(), plain([moments]), moments.norm()))
    torch.testing.assert_close(*runs)


def our_optimizer_resumes_bf16_weights_with_their_bits(grid):
    for moments in ("fp32", "int8"):
        models = [parallelize(network().bfloat16(), grid) for _ in range(2)]
        first, second = (AdamW(each.parameters(), moments=moments) for each in models)
        train(models[0], first)
        models[1].load_state_dict(models[0].state_dict())
        second.load_state_dict(through_file(first.state_dict()))
        remainders = []
        for model, optimizer in zip(models, (first, second), strict=True):
            train(model, optimizer)
            remainders.append(optimizer.state[model[2].weight]["remainder"].whole())
        assert remainders[0].any() and torch.equal(*remainders)
        assert_same_weights(*models, rtol=0, atol=0)


def as_earlier_versions_saved(state):
    entries = {
        number: {key: getattr(value, "part", value) for key, value in entry.items()}
        for number, entry in state["state"].items()
    }
    return state | {"state": entries}


ON_ANY_GRID = [
    optimizers_take_the_sequential_steps,
    clipping_is_by_the_whole_norm,
    an_overflow_in_one_part_skips_the_step_on_all_ranks,
    a_loss_may_read_the_weights,
    our_optimizer_shows_and_takes_whole_moments,
]


def the_state_of_another_part_is_refused_before_any_weight_changes():
    """The parts on X and on Z all have one shape."""

    def stepped(grid):
        torch.manual_seed(0)
        model = parallelize(nn.Sequential(nn.Linear(4, 4)), grid)
        optimizer = optim.AdamW(model.parameters())
        model(torch.arange(4.0)).square().sum().backward()
        optimizer.step()
        return model, optimizer

    model, optimizer = stepped(ON_X)
    before, saved = model[0].weight.whole(), from_all(optimizer.state_dict())
    of_another_grid = through_file(stepped(ON_Z)[1].state_dict())
    for state, message in [
        (saved[1 - dist.get_rank()], "is of part ./2 x 1/1 x 1/1 of 0.weight, and this rank"),
        (of_another_grid, "is of part 1/1 x 1/1 x ./2"),
        (as_earlier_versions_saved(saved[0]), "different parts loaded one optimizer state"),
        (as_earlier_versions_saved(stepped(ON_Y)[1].state_dict()), "neither whole nor"),
    ]:
        optimizer.load_state_dict(state)
        with pytest.raises(UserError, match=message):
            optimizer.step()
    assert torch.equal(model[0].weight, before)

    whole = nn.Linear(4, 4)
    whole(torch.ones(4)).sum().backward()
    optimizer = optim.AdamW(whole.parameters())
    optimizer.load_state_dict(saved[0])
    with pytest.raises(UserError, match="was saved by one rank"):
        optimizer.step()


def our_optimizer_refuses_what_it_cannot_place(folder):
    def stepped(grid, **options):
        model = parallelize(network().float(), grid) if grid else network().float()
        train(model, optimizer := AdamW(model.parameters(), **options), [0])
        return model, optimizer

    split, whole = stepped(ON_X)[1], stepped(None)[1]
    others = from_all(split.state_dict())[1 - dist.get_rank()]
    for optimizer in (split, whole):
        for state in (others, {key: others[key] for key in ("state", "param_groups")}):
            with pytest.raises(UserError, match=r"part ./2 x 1/1 x 1/1 of"):
                optimizer.load_state_dict(state)

    model, optimizer = stepped(ON_X, moments="int8")
    with pytest.raises(UserError, match="are of the whole matrix"):
        optimizer.load_state_dict(stepped(None, moments="int8")[1].state_dict())
    with pytest.raises(dcp.CheckpointException, match="cannot save the int8 moments"):
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)


def a_write_to_a_state_dict_must_be_loaded():
    models = pair_on(ON_X)
    for model in models:
        saved = model.state_dict()
        saved["2.weight"].mul_(2)
    for use in (model.state_dict, lambda: loss_of(model, 0)):
        with pytest.raises(UserError, match=r"2\.weight was changed in place"):
            use()
    model.load_state_dict(saved)
    torch.testing.assert_close(*(loss_of(each, 0) for each in models))


def files_from_before_split_tensors_resume():
    """Each holds a rank's state after two steps, and the weights before and after the third."""
    saved = torch.load(FIXTURES / "parallel-optimizers-v1.pt", weights_only=True)[dist.get_rank()]
    kinds = {"torch": optim.AdamW, "fp32": AdamW, "int8": functools.partial(AdamW, moments="int8")}
    for name, kind in kinds.items():
        model = parallelize(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)), ON_X)
        model.load_state_dict(saved[name]["before"])
        optimizer = kind(model.parameters())
        file = io.BytesIO(bytes(saved[name]["optimizer"].tolist()))
        optimizer.load_state_dict(torch.load(file, weights_only=True))
        optimizer.load_state_dict(through_file(optimizer.state_dict()))
        model(torch.arange(8.0).view(2, 4).cos()).square().mean().backward()
        optimizer.step()
        torch.testing.assert_close(dict(model.state_dict()), saved[name]["after"])


def a_distributed_checkpoint_resumes_on_another_grid(folder, kind, saving, loading, name="gpt2"):
    make = functools.partial(make_model, name)
    settings = {"lr": 0.01, "eps": 1e-3}
    whole, model = pair_on(saving, make)
    optimizer = kind(model.parameters(), **settings)
    train(whole, optim.AdamW(whole.parameters(), **settings), range(3))
    train(model, optimizer, range(2))
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)

    resumed = parallelize(make(), loading)
    optimizer = kind(resumed.parameters())
    state = {"optimizer": get_optimizer_state_dict(resumed, optimizer)}
    dcp.load(state, checkpoint_id=folder)
    resumed.load_state_dict(model.state_dict())
    set_optimizer_state_dict(resumed, optimizer, state["optimizer"])
    train(resumed, optimizer, [2])
    assert_same_weights(resumed, whole)


def what_cannot_be_right_raises():
    model = parallelize(network(), ON_X)
    weight = model[0].weight
    with pytest.raises(RunError, match=r"(?=.*the norm of 0\.weight)(?=.*a forward pass)"):
        weight.norm() if dist.get_rank() == 0 else loss_of(model, 0)
    with pytest.raises(RunError, match=r"(?=.*for a state dict)(?=.*a forward pass)"):
        model.state_dict() if dist.get_rank() == 0 else loss_of(model, 0)
    for action in (dist.all_reduce, torch.Tensor.set_, lambda each: each.view(torch.int64)):
        with pytest.raises(UserError, match="does not work on a tensor that parallelize has split"):
            action(weight.detach())
    with pytest.raises(RuntimeError):
        save({"weight": weight.detach()})
    whole = network()
    whole[0].weight.data = weight.data
    with pytest.raises(RuntimeError, match="values have no address"):
        loss_of(whole, 0)
    with pytest.raises(UserError, match="keeps its shape"):
        weight.data = weight.part
    with pytest.raises(UserError, match=r"parallelize\(trainer\)"):
        nn.parallel.DistributedDataParallel(model)
    holder = nn.Sequential(parallelize(network(), (1, 1, 1, 2)))
    with pytest.raises(UserError, match="both parallelize and DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(holder)(torch.ones(5).double())


def hooks_and_an_earlier_pass_survive_the_split():
    models = network(), network()
    for model in models:
        model[0].weight.register_hook(lambda gradient: gradient * 3)
    earlier = loss_of(models[1], 0)
    parallelize(models[1], ON_X)
    for model in models:
        train(model, optim.SGD(model.parameters(), lr=0.1))
    assert_same_weights(*models)
    assert earlier.requires_grad
    model = parallelize(network(), ON_Z)
    model[4].weight.register_post_accumulate_grad_hook(print)
    with pytest.raises(UserError, match=r"4\.weight has a gradient hook"):
        loss_of(model, 0).backward()


def a_rank_that_reads_a_weight_alone_gives_up():
    model = parallelize(network(), ON_X)
    weight = model[0].weight
    if dist.get_rank() == 0:
        short = mock.patch.object(meeting, "SHORT_WAIT", timedelta(milliseconds=50))
        with short, pytest.raises(RunError, match="another has ended or never came"):
            weight.norm()
    dist.barrier()
    if dist.get_rank() == 1:
        weight.placement.grid.meeting.hold("take the norm of 0.weight")  # So that both may end.


def on_grids(*grids):
    warnings.filterwarnings("ignore", "parallelize keeps")
    for grid in grids:
        for check in ON_ANY_GRID:
            check(grid)


def on_two_ranks(folder):
    on_grids(ON_X, ON_Z)
    for grid in (ON_X, ON_Z):
        weights_and_gradients_act_as_whole_matrices(grid)
    optimizers_take_the_sequential_steps(ON_X, OTHER_OPTIMIZERS)
    an_optimizer_resumes_from_its_own_state_or_a_whole_one(ON_X)
    our_optimizer_resumes_bf16_weights_with_their_bits(ON_Z)
    an_average_of_weights_and_a_conversion_keep_the_parts(ON_Z)
    the_state_of_another_part_is_refused_before_any_weight_changes()
    our_optimizer_refuses_what_it_cannot_place(folder / "int8")
    a_write_to_a_state_dict_must_be_loaded()
    hooks_and_an_earlier_pass_survive_the_split()
    what_cannot_be_right_raises()
    files_from_before_split_tensors_resume()
    a_distributed_checkpoint_resumes_on_another_grid(folder / "torch", optim.AdamW, ON_X, ON_Z)
    a_distributed_checkpoint_resumes_on_another_grid(folder / "ours", AdamW, ON_Z, ON_X)
    a_distributed_checkpoint_resumes_on_another_grid(
        folder / "experts", AdamW, ON_X, ON_Z, "granitemoe"
    )
    an_optimizer_resumes_from_its_own_state_or_a_whole_one(ON_Z, mixture)
    a_rank_that_reads_a_weight_alone_gives_up()


def on_four_ranks(folder):
    on_grids((1, 2, 2, 1))
    a_distributed_checkpoint_resumes_on_another_grid(
        folder, optim.AdamW, (2, 1, 1, 2), (2, 1, 2, 1)
    )


def test_on_two_ranks(tmp_path):
    run_ranks(2, on_two_ranks, tmp_path)


def test_on_four_ranks(tmp_path):
    run_ranks(4, on_four_ranks, tmp_path)

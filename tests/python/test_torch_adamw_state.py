"""Saving and loading the state of `tiercel.torch.AdamW`, alone and on several ranks."""

import copy
import os
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate.optimizer import move_to_device
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import tiercel
from optimizers import (
    SHAPES,
    Peak,
    assert_close,
    assert_same_bits,
    make_parameters,
    through_file,
    train,
)
from tiercel.torch import AdamW
from tiercel.torch.optimizer import spill
from torch_ranks import run_ranks

MIB = 2**20


@pytest.fixture
def trained(tmp_path):
    optimizer = AdamW(make_parameters(), memory=MIB, offload=tmp_path)
    train(optimizer, range(2))
    return optimizer


@pytest.mark.parametrize(
    ("dtype", "moments"),
    [(torch.float32, "fp32"), (torch.bfloat16, "bf16"), (torch.bfloat16, "int8")],
)
def test_a_resumed_run_keeps_its_bits_under_another_budget(tmp_path, dtype, moments):
    first = AdamW(make_parameters(dtype), lr=0.01, memory=MIB, offload=tmp_path, moments=moments)
    weights = copy.deepcopy(train(first, [0], skipping=True))
    saved = first.state_dict()
    twin = copy.deepcopy(first)
    expected = train(first, range(1, 4), skipping=True)  # Which must not reach into `saved`.

    second = AdamW(weights, memory=1_500_000, offload=tmp_path, moments=moments)
    second.load_state_dict(through_file(saved))
    for resumed in (second, twin):
        assert_same_bits(train(resumed, range(1, 4), skipping=True), expected)


def test_a_state_goes_to_pytorch_and_comes_back(trained):
    parameters = trained.param_groups[0]["params"]
    theirs = torch.optim.AdamW(parameters, lr=1)
    theirs.load_state_dict(through_file(trained.state_dict()))
    train(theirs, range(2, 4))
    trained.load_state_dict(theirs.state_dict())
    assert_close(train(trained, range(4, 6)), train(torch.optim.AdamW(make_parameters()), range(6)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pytorch_does_not_take_int8_codes_for_moments():
    ours = AdamW(make_parameters(), moments="int8")
    theirs = torch.optim.AdamW(train(ours, [0]))
    theirs.load_state_dict(through_file(ours.state_dict()))
    with pytest.raises(KeyError, match="exp_avg"):
        train(theirs, [1])


def test_hooks_see_the_whole_state(trained):
    def forget_first(_, saved):
        return {"state": {4: saved["state"][4]}, "param_groups": saved["param_groups"]}

    trained.register_state_dict_post_hook(lambda _, saved: saved | {"keys": set(saved["state"][0])})
    trained.register_load_state_dict_pre_hook(forget_first)
    saved = trained.state_dict()
    trained.load_state_dict(saved)
    assert saved["keys"] == {"step", "exp_avg", "exp_avg_sq"} and len(trained.state) == 1


def test_a_state_dict_stays_off_the_device_that_it_is_sent_to(trained):
    moved = move_to_device(trained.state_dict(), torch.device("meta"))
    assert moved["state"][0]["exp_avg"].is_cpu
    # The Trainer gives `map_location` on several GPUs.
    moments = trained.state_dict()["state"][0]["exp_avg"]
    assert_same_bits(through_file(moments, map_location="cuda:99"), moments.detach())


def test_saving_and_loading_take_far_less_memory_than_the_state(tmp_path, monkeypatch):
    # As on a machine so busy that this thread never gets a turn.
    monkeypatch.setattr(spill, "_watch_other_readers", lambda _: None)
    parameters = [torch.nn.Parameter(torch.zeros(2**19, dtype=torch.bfloat16)) for _ in range(64)]
    gradient = torch.ones_like(parameters[0])
    for parameter in parameters:
        parameter.grad = gradient
    optimizer = AdamW(parameters, memory="8MiB", offload=tmp_path)
    peak = Peak()
    optimizer.step()
    assert peak.rise_bytes() < 24 * MIB

    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    optimizer.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert peak.rise_bytes() < 0.5 * (tmp_path / "state.pt").stat().st_size
    (tmp_path / "state.pt").unlink()


def _is_in_plain_memory(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, _, _, _, inode, *_ = line.split()
        begin, end = (int(address, 16) for address in addresses.split("-"))
        if begin <= tensor.data_ptr() < end:
            return type(tensor) is torch.Tensor and inode == "0"
    raise AssertionError("it is not mapped")


@pytest.mark.parametrize(
    "carry",
    [
        lambda saved: saved,
        through_file,
        lambda saved: through_file(saved, map_location=lambda storage, _: storage),
    ],
    ids=["directly", "through a file", "as Lightning loads"],
)
def test_pytorchs_optimizer_gets_plain_memory_from_our_state(trained, carry):
    theirs = torch.optim.AdamW(make_parameters())
    theirs.load_state_dict(carry(trained.state_dict()))
    assert_same_bits(theirs.state_dict()["state"], trained.state_dict()["state"])
    for saved in (theirs.state_dict(), through_file(theirs.state_dict())):
        moments = [entry[key] for entry in saved["state"].values() for key in entry]
        assert all(_is_in_plain_memory(tensor) for tensor in moments if tensor.numel())


def test_what_torch_load_gives_behaves_as_memory(trained):
    loaded = through_file(trained.state_dict())
    moments = loaded["state"][0]["exp_avg"]
    expected = moments.clone()
    assert type(moments) is torch.Tensor
    if (child := os.fork()) == 0:
        moments.numpy()[:] = 0
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(moments, expected)

    # Saving and loading unmap its pages, and must leave those that were written to.
    moments.numpy()[300] = expected[300] = 7
    del loaded["tiercel"]
    trained.load_state_dict(loaded)
    for saved in (through_file(loaded), loaded, trained.state_dict()):
        assert_same_bits(saved["state"][0]["exp_avg"].detach(), expected)


def test_torch_load_treats_other_files_as_ever():
    seen = []
    weights = {"weight": torch.ones(300, 300)}
    assert through_file(weights, map_location="meta")["weight"].is_meta
    loaded = through_file(weights, map_location=lambda _, place: seen.append(place))
    assert seen == ["cpu"] and _is_in_plain_memory(loaded["weight"])


def test_a_file_of_the_first_release_resumes_with_its_bits():
    """It holds the weights and the state after two steps, and the weights after four."""
    released = torch.load(Path(__file__).parents[1] / "fixtures/optimizer-v1.pt", weights_only=True)
    optimizer = AdamW([torch.nn.Parameter(weight) for weight in released["weights"]])
    optimizer.load_state_dict(released["state"])
    assert_same_bits(optimizer.state_dict()["state"], released["state"]["state"])
    assert_same_bits(train(optimizer, range(2, 4)), released["later_weights"])


def _damage(saved):
    saved["state"][4]["exp_avg_sq"][100, 100] += 1


def _of_other(shapes, steps=1, kind=AdamW, **options):
    def replace(saved):
        other = kind(make_parameters(shapes=shapes), **options)
        train(other, range(steps))
        saved.clear()
        saved.update(other.state_dict())

    return replace


TRANSPOSED = [shape[::-1] for shape in SHAPES]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_of_other(SHAPES[1:]), r"another model: its groups have \[7\]"),
        (_of_other(TRANSPOSED, steps=0), r"another model.*\(301, 700\), not \(700, 301\)"),
        (_of_other(TRANSPOSED, kind=torch.optim.AdamW), "another model"),
        (_of_other(SHAPES, kind=torch.optim.SGD), "not one of plain AdamW"),
        (_of_other(SHAPES, kind=torch.optim.Adamax), "no `exp_avg_sq`"),
        (_of_other(SHAPES, kind=torch.optim.AdamW, amsgrad=True), "`amsgrad`"),
        (_of_other(SHAPES, moments="int8"), 'moments="int8"'),
        (_damage, "`exp_avg_sq` of parameter 4 .* checksum"),
        (lambda saved: saved["state"][7]["step"].add_(1), "`step` .* checksum"),
        (lambda saved: saved["tiercel"].update(version=2), "format 2"),
        (lambda saved: saved["tiercel"].update(checksums=3), "damaged"),
        (lambda saved: saved.pop("state"), "no optimizer's state dict"),
    ],
)
def test_a_wrong_state_is_refused_and_changes_nothing(trained, spoil, message):
    before = trained.state_dict()
    saved = through_file(before)
    spoil(saved)
    with pytest.raises(tiercel.UserError, match=message):
        trained.load_state_dict(saved)
    assert trained.state_dict()["tiercel"] == before["tiercel"]


def test_a_save_without_room_leaves_the_optimizer_whole(trained):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        with pytest.raises(tiercel.RunError, match=r"cannot copy .* unharmed"):
            trained.state_dict()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_close(train(trained, [2]), train(torch.optim.AdamW(make_parameters()), range(3)))


def _network():
    """Its last layer leaves the second rank an empty shard."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(500, 601), torch.nn.Tanh(), torch.nn.Linear(601, 1)]
    return torch.nn.Sequential(*layers)


def _losses(model, optimizer, steps):
    """Of the whole batch, of which each rank takes its part."""
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    losses = []
    for step in steps:
        rows = torch.randn(8, 500, generator=torch.Generator().manual_seed(step % 2))
        rows = rows.chunk(ranks)[rank].to(next(model.parameters()).dtype)
        loss = torch.nn.functional.mse_loss(model(rows), rows[:, :1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach() / ranks)
        if ranks > 1:
            dist.all_reduce(losses[-1])
    return [loss.item() for loss in losses]


def _small_optimizer(model, folder, **options):
    return AdamW(model.parameters(), 1e-4, memory=MIB, offload=folder / "shared", **options)


FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def _load_from(folder, options=None):
    def load(model, optimizer):
        state = get_optimizer_state_dict(model, optimizer, options=options)
        dcp.load(state, checkpoint_id=folder)
        set_optimizer_state_dict(model, optimizer, state, options=options)

    return load


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_a_flattened_state_resumes(tmp_path, moments):
    model = _network().bfloat16()
    optimizer = _small_optimizer(model, tmp_path, moments=moments)
    _losses(model, optimizer, range(2))
    dcp.save(get_optimizer_state_dict(model, optimizer, options=FLAT), checkpoint_id=tmp_path / "a")
    twin = copy.deepcopy(model)
    resumed = _small_optimizer(twin, tmp_path, moments=moments)
    _load_from(tmp_path / "a", FLAT)(twin, resumed)
    assert _losses(twin, resumed, range(2, 5)) == _losses(model, optimizer, range(2, 5))
    assert resumed.state_dict()["tiercel"] == optimizer.state_dict()["tiercel"]


def _sharded_runs(folder, mesh, dtype):
    """The losses of a run, and of the same one resumed in four ways."""

    def build():
        model = fully_shard(_network().to(dtype), mesh=mesh)
        return model, _small_optimizer(model, folder)

    def resumed(load):
        model, optimizer = build()
        model.load_state_dict(weights)
        load(model, optimizer)
        losses = start + _losses(model, optimizer, range(3, 6))
        return losses, optimizer.state_dict()["tiercel"]

    model, optimizer = build()
    start = _losses(model, optimizer, range(3))
    weights = copy.deepcopy(model.state_dict())
    own = through_file(optimizer.state_dict())
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / str(dtype))
    flat = get_optimizer_state_dict(model, optimizer, options=FLAT)
    dcp.save(flat, checkpoint_id=folder / f"flat {dtype}")
    full = StateDictOptions(full_state_dict=True)
    whole = get_optimizer_state_dict(model, optimizer, options=full)
    expected = start + _losses(model, optimizer, range(3, 6)), optimizer.state_dict()["tiercel"]
    assert optimizer.bytes_read > 0
    assert resumed(lambda _, optimizer: optimizer.load_state_dict(own)) == expected
    assert resumed(_load_from(folder / str(dtype))) == expected
    assert resumed(_load_from(folder / f"flat {dtype}", FLAT)) == expected
    assert resumed(lambda *pair: set_optimizer_state_dict(*pair, whole, options=full)) == expected
    entry = optimizer.state[model[0].weight]
    entry["exp_avg"].fill_(2)
    entry["exp_avg_sq"] = entry["exp_avg"] * 3
    assert optimizer.state_dict()["state"][0]["exp_avg_sq"].full_tensor().unique().tolist() == [6]
    with pytest.raises(tiercel.UserError, match="is a DTensor"):
        _losses(model, _small_optimizer(model, folder, moments="int8"), [0])
    return expected[0]


def _zero_redundancy_runs(folder, dtype):
    def build():
        model = torch.nn.parallel.DistributedDataParallel(_network().to(dtype))
        options = {"lr": 1e-4, "memory": MIB, "offload": folder / "shared"}
        return model, ZeroRedundancyOptimizer(model.parameters(), AdamW, **options)

    model, optimizer = build()
    start = _losses(model, optimizer, range(3))
    optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], folder / "zero.pt")
    dist.barrier()
    weights, state = torch.load(folder / "zero.pt", weights_only=True)
    twin, resumed = build()
    twin.load_state_dict(weights)
    resumed.load_state_dict(state)
    rest = _losses(model, optimizer, range(3, 6))
    assert _losses(twin, resumed, range(3, 6)) == rest
    assert resumed.optim.state_dict()["tiercel"] == optimizer.optim.state_dict()["tiercel"]
    return start + rest


def _on_ranks(folder):
    mesh = dist.init_device_mesh("cpu", (2,))
    _sharded_runs(folder, mesh, torch.bfloat16)
    _zero_redundancy_runs(folder, torch.bfloat16)
    model = torch.nn.parallel.DistributedDataParallel(_network())
    return (
        _losses(model, _small_optimizer(model, folder), range(6)),
        _sharded_runs(folder, mesh, torch.float32),
        _zero_redundancy_runs(folder, torch.float32),
    )


def test_ddp_fsdp2_and_zero_match_one_process_and_resume_with_the_same_bits(tmp_path):
    model = _network()
    expected = _losses(model, torch.optim.AdamW(model.parameters(), 1e-4), range(6))
    for runs in run_ranks(2, _on_ranks, tmp_path):
        assert runs == (pytest.approx(expected, abs=1e-5),) * 3

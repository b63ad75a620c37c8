"""What a loop changes behind the back of `tiercel.torch.AdamW`: its state, and the weights."""

import copy

import pytest
import torch

import tiercel
from optimizers import assert_close, assert_same_bits, make_parameters, through_file, train
from tiercel.torch import AdamW
from tiercel.torch.optimizer import tensors


@pytest.fixture
def small(tmp_path):
    return {"memory": "1MiB", "offload": tmp_path}


def _in_place(optimizer, parameters):
    entry = optimizer.state[parameters[0]]
    entry["exp_avg"].zero_()
    entry["exp_avg_sq"] *= 2
    optimizer.state[parameters[1]]["exp_avg"].data.fill_(3)
    torch._foreach_mul_([optimizer.state[p]["exp_avg"] for p in parameters[2:]], 0.5)


def _through_views(optimizer, parameters):
    moments = optimizer.state[parameters[0]]["exp_avg"]
    moments[5:600:3, 7] = 1
    moments.t()[2].neg_()
    moments[moments > 0.2] = 0
    for half in moments.view(-1).chunk(2):
        torch.add(half, 0.01, out=half)
    with torch.inference_mode():
        moments.reshape(301, 700)[9].fill_(2)
        moments.double().zero_()  # A copy.


def _by_assignment(optimizer, parameters):
    entry = optimizer.state[parameters[0]]
    entry["exp_avg"] = given = torch.zeros(700, 301, dtype=torch.float32)
    given[3] = 1
    entry = optimizer.state[parameters[4]]
    entry.update(exp_avg=entry["exp_avg_sq"], exp_avg_sq=entry["exp_avg"].abs())
    optimizer.state[parameters[3]]["exp_avg"].data = torch.ones(13)


def _whole_entries(optimizer, parameters):
    ones = torch.ones(700, 301)
    optimizer.state[parameters[0]] = {
        "step": torch.tensor(0.0),
        "exp_avg": ones,
        "exp_avg_sq": ones * 2,
    }
    optimizer.state[parameters[3]]["step"].zero_()  # The moments stay.
    optimizer.state[parameters[4]].clear()
    optimizer.state[parameters[5]] = copy.deepcopy(optimizer.state[parameters[5]])


def _to_other_parameters(optimizer, parameters):
    """As after pruning rows, or growing an embedding."""
    for index, rows in ((0, slice(100)), (4, slice(None))):
        old = parameters[index]
        new = optimizer.param_groups[0]["params"][index] = torch.nn.Parameter(old.detach()[rows])
        entry = optimizer.state[new] = optimizer.state.pop(old)
        if index == 0:
            entry.update({key: entry[key][rows] for key in ("exp_avg", "exp_avg_sq")})


@pytest.mark.parametrize(
    "edit", [_in_place, _through_views, _by_assignment, _whole_entries, _to_other_parameters]
)
def test_a_write_to_the_state_has_the_effect_that_it_has_in_pytorch(small, edit):
    def run(kind, **options):
        optimizer = kind(make_parameters(), **options)
        edit(optimizer, train(optimizer, range(2)))
        saved = through_file(optimizer.state_dict())["state"]
        saved = {number: entry for number, entry in saved.items() if entry}  # Ours omits {}.
        return saved, train(optimizer, range(2, 4))

    assert_close(run(AdamW, **small), run(torch.optim.AdamW))


def test_reading_the_state_gives_what_it_gives_in_pytorch(small):
    def run(kind, **options):
        optimizer = kind(parameters := make_parameters(), **options)
        entry = optimizer.state[parameters[0]]
        train(optimizer, [0])
        moments, before = entry["exp_avg"], entry["exp_avg"].clone()
        train(optimizer, [1])
        assert list(entry) == ["step", "exp_avg", "exp_avg_sq"]
        return (
            moments - before,
            (moments / entry["exp_avg_sq"].sqrt()).norm().item(),
            moments[3, :4].tolist(),
            moments.cpu().numpy().copy(),
            through_file(entry),
            repr(moments[0, :2]),
        )

    *ours, text = run(AdamW, **small)
    *theirs, their_text = run(torch.optim.AdamW)
    assert_close(ours, theirs)
    assert text == their_text


def test_a_write_that_cannot_be_applied_is_refused(small):
    optimizer = AdamW(make_parameters(), **small)
    entry = optimizer.state[train(optimizer, [0])[0]]
    moments = entry["exp_avg"]
    with pytest.raises(tiercel.UserError, match=r"resize_.* `\.clone\(\)`"):
        moments.resize_(3)
    with pytest.raises(ValueError, match="read-only"):
        moments.numpy()[0] = 1
    entry["exp_avg"] = torch.zeros(3)
    with pytest.raises(tiercel.UserError, match=r"`optimizer.state` was changed.*shape \(3,\)"):
        train(optimizer, [1])
    del entry["exp_avg"]
    with pytest.raises(tiercel.UserError, match="has no `exp_avg`"):
        optimizer.state_dict()
    entry["exp_avg"] = moments
    assert_close(train(optimizer, [1]), train(torch.optim.AdamW(make_parameters()), range(2)))

    # PyTorch's tensor would keep its values, and this one has none of its own.
    entry["exp_avg"] = torch.zeros_like(moments)
    train(optimizer, [2])
    with pytest.raises(tiercel.UserError, match="has since replaced"):
        moments.sum()

    optimizer = AdamW(make_parameters(), moments="int8")
    optimizer.state[train(optimizer, [0])[0]]["exp_avg"] = torch.zeros(700, 301)
    with pytest.raises(tiercel.UserError, match="has int8 moments"):
        train(optimizer, [1])


def _masters(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    remainder = optimizer.state[weight]["remainder"]
    return (weight.detach().float().view(torch.int32) + remainder).view(torch.float32)


OVERWRITES = {
    "load_state_dict": lambda layer, given: layer.load_state_dict({"weight": given}),
    "copy_": lambda layer, given: layer.weight.detach().copy_(given),
    "data.copy_": lambda layer, given: layer.weight.data.copy_(given),
    "data": lambda layer, given: setattr(layer.weight, "data", given.clone()),
}


@pytest.mark.parametrize("overwrite", OVERWRITES)
@pytest.mark.parametrize("setting", ["plain", "staged", "saved before", "saved after"])
def test_overwritten_weights_start_clean_and_the_others_keep_their_bits(
    small, monkeypatch, overwrite, setting
):
    if setting == "staged":
        monkeypatch.setattr(tensors, "is_at_hand", lambda tensor: False)  # As on a GPU.
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 500, bias=False, dtype=torch.bfloat16)
    master = torch.nn.Parameter(layer.weight.detach().float())
    optimizer, reference = AdamW(layer.parameters(), **small), AdamW([master])
    for each in (optimizer, reference):
        train(each, range(3))

    given = layer.weight.detach().clone()
    given[::3] = torch.randn(167, 256)
    master.data[::3] = given[::3].float()
    if setting == "saved before":
        optimizer.load_state_dict(through_file(optimizer.state_dict()))
    OVERWRITES[overwrite](layer, given)
    if setting == "saved after":
        optimizer.load_state_dict(through_file(optimizer.state_dict()))
    for each in (optimizer, reference):
        train(each, range(3, 5))
    assert_same_bits(_masters(optimizer), master.detach())


def test_a_resume_may_load_the_optimizer_before_the_weights(small):
    first = AdamW(make_parameters(torch.bfloat16, [(300, 70)]), **small)
    (weight,) = train(first, range(2))
    second = AdamW([twin := torch.nn.Parameter(torch.ones_like(weight))], **small)
    second.load_state_dict(through_file(first.state_dict()))
    twin.data.copy_(weight)
    for each in (first, second):
        train(each, [2])
    assert_same_bits(_masters(second), _masters(first))

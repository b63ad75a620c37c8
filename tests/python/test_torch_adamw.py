"""The steps of `tiercel.torch.AdamW`, against those of `torch.optim.AdamW`."""

import copy
import gc
import os
import resource
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers

import tiercel
from optimizers import assert_close, assert_same_bits, make_parameters, train
from tiercel.torch import AdamW, host_share
from tiercel.torch.optimizer import tensors

S3 = os.environ.get("TIERCEL_TEST_S3")
MIB = 2**20


@pytest.fixture
def small(tmp_path):
    return {"memory": "1MiB", "offload": tmp_path}


def test_losses_match_on_a_model_that_the_engine_lacks(small):
    config = transformers.GPTNeoXConfig(
        vocab_size=1500,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
    )

    def losses(kind, **options):
        torch.manual_seed(0)
        model = transformers.GPTNeoXForCausalLM(config)
        ids = torch.randint(1500, (2, 16))
        matrices = [weight for weight in model.parameters() if weight.dim() > 1]
        vectors = [weight for weight in model.parameters() if weight.dim() == 1]
        groups = [{"params": matrices, "weight_decay": 0.3}, {"params": vectors, "lr": 1e-3}]
        optimizer = kind(groups, lr=torch.tensor(3e-3), weight_decay=0, eps=1e-6, **options)
        # It moves the first beta too.
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [3e-3, 1e-3], total_steps=12)

        def closure():
            optimizer.zero_grad()
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            return loss.item()

        found = []
        for _ in range(10):
            found.append(optimizer.step(closure))
            scheduler.step()
        return found, optimizer

    ours, optimizer = losses(AdamW, **small)
    assert ours == pytest.approx(losses(torch.optim.AdamW)[0], abs=1e-5)
    assert ours[-1] < ours[0] - 1 and optimizer.bytes_read > 0


@pytest.mark.parametrize("maximize", [False, True])
def test_missing_gradients_late_groups_and_a_reset_entry_go_as_in_pytorch(small, maximize):
    def run(kind, **options):
        parameters = make_parameters()
        optimizer = kind(parameters[:4], lr=0.01, maximize=maximize, fused=False, **options)
        train(optimizer, range(3), skipping=True)
        optimizer.add_param_group({"params": parameters[4:], "betas": (0.5, 0.9), "eps": 0.01})
        train(optimizer, range(3, 6), skipping=True)
        del optimizer.state[parameters[0]]
        train(optimizer, range(6, 9), skipping=True)
        return parameters, [optimizer.state[parameter]["step"] for parameter in parameters]

    assert_close(run(AdamW, **small), run(torch.optim.AdamW))


def test_bf16_parameters_are_the_rounding_of_exact_master_weights(small):
    halves = make_parameters(torch.bfloat16)
    masters = [torch.nn.Parameter(half.detach().float()) for half in halves]
    theirs = copy.deepcopy(masters)
    optimizer = AdamW(halves, **small)
    for each in (optimizer, AdamW(masters), torch.optim.AdamW(theirs)):
        train(each, range(8))
    remainders = optimizer.state_dict()["state"][0]["remainder"]
    joined = (halves[0].detach().float().view(torch.int32) + remainders).view(torch.float32)
    assert_same_bits(joined, masters[0].detach())
    assert_close(masters, theirs)
    torch.testing.assert_close([half.float() for half in halves], theirs, rtol=2**-8, atol=1e-6)


def test_weights_that_are_set_from_outside_are_the_ones_that_train_on(small):
    parameters = make_parameters(torch.bfloat16, [(300, 500)])
    optimizer = AdamW(parameters, **small)
    (weight,) = train(optimizer, range(2))
    given = torch.tensor([0.0, -0.0, 3.0, -1e-3, torch.inf]).bfloat16().repeat(300, 100)
    weight.data = given.clone()
    optimizer.param_groups[0]["lr"] = 0
    train(optimizer, [2])
    assert_same_bits(weight.detach(), given)


@pytest.mark.parametrize("moments", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_paths_and_staging_change_no_bit(tmp_path, monkeypatch, dtype, moments):
    def run(**options):
        optimizer = AdamW(make_parameters(dtype), moments=moments, **options)
        return train(optimizer, range(4), skipping=True)

    in_memory = run(memory="1GiB")
    assert_same_bits(run(memory=MIB + 40_000, offload=[tmp_path / "a", tmp_path / "b"]), in_memory)
    monkeypatch.setattr(tensors, "is_at_hand", lambda tensor: False)  # As on a GPU.
    assert_same_bits(run(memory=MIB, offload=tmp_path), in_memory)
    if dtype == torch.float32:
        exact = train(torch.optim.AdamW(make_parameters()), range(4), skipping=True)
        torch.testing.assert_close(in_memory, exact, rtol=0, atol=1e-3)


@pytest.mark.skipif(not S3, reason="no S3 server: run under scripts/with-s3-server")
def test_an_object_store_holds_the_state_too():
    optimizer = AdamW(make_parameters(), memory=MIB, offload=f"{S3}/optimizer")
    theirs = torch.optim.AdamW(make_parameters())
    assert_close(train(optimizer, range(3)), train(theirs, range(3)))
    assert_close(optimizer.state_dict()["state"], theirs.state_dict()["state"])
    assert optimizer.bytes_read > 0


def test_strided_parameters_and_gradients_are_updated_where_they_lie(small):
    def run(kind, **options):
        wide, image, row = (
            p.detach() for p in make_parameters(shapes=[(400, 500), (6, 70, 9, 11), (99,)])
        )
        views = [wide[1:, ::2].t(), image.to(memory_format=torch.channels_last), row[::2]]
        parameters = [torch.nn.Parameter(view) for view in views]
        optimizer = kind(parameters, **options)
        train(optimizer, range(2))
        parameters[2].grad = torch.tensor(2.0).expand(50)
        optimizer.step()
        return parameters, wide, row

    assert_close(run(AdamW, **small), run(torch.optim.AdamW))


@pytest.mark.parametrize(
    ("dtype", "moments", "state_bytes"),
    [(torch.float32, "fp32", 8), (torch.bfloat16, "fp32", 10), (torch.bfloat16, "int8", 4.04)],
)
def test_a_step_moves_the_state_twice_less_what_is_in_memory(small, dtype, moments, state_bytes):
    parameters = make_parameters(dtype, [(500, 1000)] + [(8, 9)] * 200)
    optimizer = AdamW(parameters, moments=moments, **small)
    train(optimizer, range(2))
    before = optimizer.bytes_read, optimizer.bytes_written
    train(optimizer, range(2, 4))
    total = state_bytes * sum(map(torch.numel, parameters))
    for moved in (optimizer.bytes_read - before[0], optimizer.bytes_written - before[1]):
        assert total - MIB < moved / 2 < total - 0.7 * MIB


def test_a_step_invalidates_graphs_that_saved_the_old_weights(small):
    (weight,) = parameters = make_parameters(shapes=[(3,)])
    loss = (weight * weight).sum()
    train(AdamW(parameters, **small), [0])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_another_thread_runs_in_the_middle_of_a_step(tmp_path):
    (weight,) = parameters = make_parameters(shapes=[(300_000,)])
    weight.data.zero_()
    weight.grad = torch.ones_like(weight)
    optimizer = AdamW(parameters, memory=MIB, offload=f"{tmp_path},rate=30MB/s")
    for _ in range(50):
        thread = threading.Thread(target=optimizer.step)
        thread.start()
        torn = False
        while thread.is_alive():
            first, last = weight.detach()[:: len(weight) - 1].tolist()
            torn |= first != last
            thread.join(0.002)
        if torn:
            return
    pytest.fail("the step kept the GIL")


def test_a_signal_waits_for_the_end_of_the_step(small, monkeypatch):
    optimizer = AdamW(make_parameters(), **small)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    put_back = tensors.Stager.put_back

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        put_back(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tensors, "is_at_hand", lambda tensor: False)
        patch.setattr(tensors.Stager, "put_back", interrupted)
        train(optimizer, [0])
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert_close(train(optimizer, [1]), train(torch.optim.AdamW(make_parameters()), range(2)))


def _fill_disk_of(folder):
    (chunks,) = folder.glob("*/chunks")
    (descriptor,) = (int(p.name) for p in Path("/proc/self/fd").iterdir() if p.resolve() == chunks)
    before = os.dup(descriptor)
    with open("/dev/full", "wb") as full:
        os.dup2(full.fileno(), descriptor, inheritable=False)

    def free():
        os.dup2(before, descriptor, inheritable=False)
        os.close(before)

    return free


@contextmanager
def _when_told_of_a_pause(react):
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: "pauses" in str(message) and react()
        yield


def test_a_step_says_that_it_waits_for_a_full_disk_and_then_goes_on(small, tmp_path):
    optimizer = AdamW(make_parameters(), **small)
    with _when_told_of_a_pause(_fill_disk_of(tmp_path)):
        parameters = train(optimizer, range(2))
    assert_close(parameters, train(torch.optim.AdamW(make_parameters()), range(2)))


def test_ctrl_c_ends_the_wait_for_a_full_disk(small, tmp_path):
    optimizer = AdamW(make_parameters(), **small)
    free = _fill_disk_of(tmp_path)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        _when_told_of_a_pause(lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        train(optimizer, [0])
    signal.signal(signal.SIGINT, before)
    free()
    with pytest.raises(tiercel.RunError, match="an earlier step failed"):
        optimizer.state_dict()


@pytest.mark.parametrize(
    ("ranks", "variable", "own_cpus", "expected"),
    [("4", "1", 64, 8), ("4", "1", 32, 8), ("4", "1", 16, 8), ("4", "3", 64, 3), ("1", "1", 64, 1)],
    ids=["torchrun", "bound to a socket", "bound to its share", "the user's count", "one rank"],
)
def test_a_rank_updates_on_its_share_of_the_cores(monkeypatch, ranks, variable, own_cpus, expected):
    """On a host of 32 cores with two threads each."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(torch, "get_num_threads", lambda: int(variable))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64 if process else own_cpus))
    monkeypatch.setattr(tiercel._engine, "usable_cores", lambda: own_cpus // 2)
    monkeypatch.setattr(host_share, "_share_of_cores", host_share._share_of_cores.__wrapped__)
    given, step = [], tiercel._engine.OffloadedAdamW.step
    monkeypatch.setattr(
        tiercel._engine.OffloadedAdamW, "step", lambda *call: given.append(call[-1]) or step(*call)
    )
    parameters = train(AdamW(make_parameters()), [0])
    assert given == [expected]
    assert_close(parameters, train(torch.optim.AdamW(make_parameters()), [0]))


def test_a_gradient_scaler_unscales_and_skips_as_for_pytorch(small):
    def run(kind, **options):
        (weight,) = parameters = make_parameters(shapes=[(5,)])
        optimizer, scaler = kind(parameters, eps=1, **options), torch.amp.GradScaler("cpu")
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight

    assert_close(run(AdamW, **small), run(torch.optim.AdamW))


def test_scratch_goes_with_the_optimizer_and_not_with_a_forked_child(small, tmp_path):
    optimizer = AdamW(make_parameters(), **small)
    train(optimizer, range(2))
    if (child := os.fork()) == 0:
        try:
            optimizer.step()
        except tiercel.UserError:
            del optimizer
        finally:
            os._exit("optimizer" in locals())
    assert os.waitpid(child, 0)[1] == 0
    train(optimizer, [2])
    assert len(list(tmp_path.glob("*/chunks"))) == 1
    del optimizer
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_a_sparse_gradient_is_refused_before_anything_changes(small):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1))
    before = copy.deepcopy(model.state_dict())
    optimizer = AdamW(list(model.named_parameters())[::-1], **small)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(tiercel.UserError, match=r"0\.weight has a sparse gradient.*sparse=False"):
        optimizer.step()
    assert_same_bits(model.state_dict(), before)
    model[0].weight.grad = None
    optimizer.step()
    assert len(optimizer.state) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64])
def test_an_unsupported_dtype_is_refused_unless_it_is_frozen(dtype):
    (odd,) = make_parameters(dtype, [(2,)])
    with pytest.raises(tiercel.UserError, match=f"unsupported dtype {dtype}"):
        AdamW([odd])
    optimizer = AdamW(make_parameters(shapes=[(2,)]))
    with pytest.raises(ValueError, match="parameter 0 of group 1"):
        optimizer.add_param_group({"params": [odd]})
    optimizer.add_param_group({"params": [odd.requires_grad_(False)]})
    with pytest.raises(RuntimeError, match="unsupported dtype"):
        train(optimizer, [0])


def test_a_parameter_may_change_its_form_only_without_state():
    (weight,) = parameters = make_parameters(shapes=[(4, 4)])
    optimizer = AdamW(parameters)
    weight.data = torch.ones(2, 4)
    train(optimizer, [0])
    weight.data = torch.ones(3, 4)
    with pytest.raises(tiercel.UserError, match="resized"):
        train(optimizer, [1])
    del optimizer.state[weight]
    train(optimizer, [1])
    assert optimizer.state_dict()["state"][0]["exp_avg"].shape == (3, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "`lr` is -1"),
        ({"betas": (0.9, 1)}, "`betas`"),
        ({"eps": "small"}, "must each be a number"),
        ({"amsgrad": True}, "does not support `amsgrad`"),
        ({"memory": "512KiB"}, "`memory` is 512 KiB.*at least 1"),
        ({"memory": "lots"}, "`memory` must be"),
        ({"moments": "int4"}, "`moments` must be one of"),
        ({"offload": "/dev/null/x"}, "cannot offload to /dev/null/x.*Give `offload`"),
        ({"offload": "x,size=big"}, "size"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tiercel.UserError, match=message):
        AdamW(make_parameters(shapes=[(2,)]), **options)


def test_a_path_without_room_is_refused_before_anything_changes(tmp_path):
    parameters = make_parameters()
    optimizer = AdamW(parameters, memory=MIB, offload=f"{tmp_path},size=1MiB")
    with pytest.raises(tiercel.UserError, match=r"needs 2.* MiB of disk space.*`offload`"):
        train(optimizer, [0])
    assert_same_bits(parameters, make_parameters())
    assert not optimizer.state_dict()["state"]


def test_a_path_that_fills_warns_and_leaves_its_share_to_another(tmp_path):
    optimizer = AdamW(make_parameters(), memory=MIB, offload=[tmp_path / "a", tmp_path / "b"])
    _fill_disk_of(tmp_path / "a")
    with pytest.warns(RuntimeWarning, match="is dropped: No space left"):
        parameters = train(optimizer, range(2))
    assert_close(parameters, train(torch.optim.AdamW(make_parameters()), range(2)))


def test_a_disk_that_fills_during_a_step_stops_the_optimizer_and_no_more(small):
    optimizer = AdamW(make_parameters(), **small)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB // 2, limits[1]))
    try:
        with pytest.raises(tiercel.RunError, match=r"part of the way.*can take more data"):
            train(optimizer, [0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    for call in (optimizer.step, optimizer.state_dict):
        with pytest.raises(tiercel.RunError, match="an earlier step failed"):
            call()


def test_tiercel_imports_pytorch_only_when_asked_and_says_if_it_is_missing():
    script = "import sys, tiercel; assert 'torch' not in sys.modules; sys.modules['torch'] = None"
    done = subprocess.run([sys.executable, "-c", f"{script}; tiercel.torch"], capture_output=True)
    assert b"tiercel.torch needs PyTorch" in done.stderr

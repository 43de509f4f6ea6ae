"""`save` and `load` within PyTorch."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.optim import lr_scheduler
from torch.testing._internal.distributed.fake_pg import FakeStore

import surefoot
import surefoot.torch as optim
from support import assert_same, every_method, run, snapshot, weights


def named(params):
    return [(f"p{index}", param) for index, param in enumerate(params)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "optimizer.safetensors"


@every_method
def test_resume_is_exact_in_any_order_of_parameters(make, path):
    optimizer = make(named(weights(torch.bfloat16)), rounding="master")
    params = run(optimizer, range(3))
    optimizer.save(path)
    twins = copy.deepcopy(params)
    resumed = make(named(twins)[::-1], lr=1.0)
    resumed.load(path)
    for param, twin in zip(params, twins, strict=True):
        assert_same(resumed.state[twin], optimizer.state[param])
        twin.grad = param.grad
    for it in (optimizer, resumed):
        it.step()
    assert_same(twins, params)


def test_loading_reuses_the_state_and_drops_what_was_not_saved(path):
    params = weights()
    optimizer = optim.AdamW(named(params))
    params[0].grad = torch.ones_like(params[0])
    optimizer.step()
    optimizer.save(str(path))
    saved, moment = snapshot(optimizer)["state"], optimizer.state[params[0]]["exp_avg"]

    run(optimizer, range(2))
    optimizer.load(str(path))
    assert_same(optimizer.state_dict()["state"], saved)
    assert optimizer.state[params[0]]["exp_avg"] is moment


def test_a_users_own_state_is_in_the_file_and_the_state_dict(path):
    optimizer, added = trained(), {"scale": torch.tensor(2.0), "visits": 3}
    param = optimizer.param_groups[0]["params"][0]
    optimizer.state[param].update(added)
    optimizer.save(path)
    saved = copy.deepcopy(optimizer.state_dict())

    def kept():
        return {key: value for key, value in optimizer.state[param].items() if key in added}

    optimizer.state[param].update(scale=torch.tensor(4.0), visits=5)
    optimizer.load(path)
    assert_same(kept(), added)
    optimizer.state[param].update(scale=torch.tensor(4.0), visits=5)
    optimizer.load_state_dict(saved)
    assert_same(kept(), added)


SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 9),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 9),
    "from zero": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: abs(step - 4) / 3),
}


@pytest.mark.parametrize("schedule", SCHEDULERS)
@pytest.mark.parametrize("cls", [optim.AdamW, optim.Muon])
def test_schedulers_go_on_as_before(cls, schedule, path):
    def train(params, steps, saved=None):
        everything = named(params)
        groups = [{"params": everything[:2]}, {"params": everything[2:], "use_muon": False}]
        optimizer = cls(groups, lr=0.03)
        scheduler = SCHEDULERS[schedule](optimizer)
        if saved:
            optimizer.load(path)
            scheduler.load_state_dict(saved)
        for step in steps:
            run(optimizer, [step])
            scheduler.step()
        optimizer.save(path)
        return scheduler.state_dict()

    steady, resumed = weights(torch.float64), weights(torch.float64)
    train(steady, range(8))
    train(resumed, range(4, 8), train(resumed, range(4)))
    assert_same(resumed, steady)


def test_options_keep_their_kind_and_other_keys_stay(path):
    optim.AdamW(named(weights()), lr=0.25, betas=(0.5, 0.75)).save(path)
    optimizer = optim.AdamW([{"params": named(weights()), "label": "mine"}], torch.tensor(1.0))
    optimizer.load(path)
    group = optimizer.param_groups[0]
    assert_same(group["lr"], torch.tensor(0.25))
    assert (group["betas"], group["label"], group.get("state_dtype")) == ((0.5, 0.75), "mine", None)


def test_state_that_came_from_torch_optim_can_be_saved(path):
    theirs = torch.optim.NAdam(named(weights()))
    params = run(theirs, range(3))
    first, second = (optim.NAdam(named(copy.deepcopy(params))) for _ in range(2))
    first.load_state_dict(theirs.state_dict())
    first.save(path)
    second.load(path)
    assert_same(run(second, range(3, 5)), run(first, range(3, 5)))


def test_schedule_free_can_be_saved_while_it_evaluates(path):
    optimizer = optim.AdamWScheduleFree(named(weights()))
    trained = copy.deepcopy(run(optimizer, range(3)))
    optimizer.eval()
    optimizer.save(path)
    params = copy.deepcopy(optimizer.param_groups[0]["params"])
    resumed = optim.AdamWScheduleFree(named(params))
    resumed.load(path)
    resumed.train()
    assert_same(params, trained)


def test_frozen_and_empty_parameters_are_no_obstacle(path):
    def make(*extra):
        return optim.AdamW([*named(weights(shapes=[(2,), (0, 3)])), *extra])

    optimizer = make()
    run(optimizer, range(2))
    optimizer.save(path)
    wider = make(("codes", nn.Parameter(torch.zeros(3, dtype=torch.int8), requires_grad=False)))
    wider.load(path)
    wider.save(path)
    optimizer.load(path)
    assert_same(wider.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("by", ["file", "state dict"])
@pytest.mark.parametrize(("before", "after"), [(None, 2**16), (8.0, 2**16), ("dynamic", 2**15)])
def test_a_dynamic_scale_resumes_only_from_a_dynamic_scale(by, before, after, path):
    old, new = (
        optim.SGD(named(weights()), guard=surefoot.Guard(loss_scale=scale))
        for scale in (before, "dynamic")
    )
    old.scale(sum(it.sum() for it in old.param_groups[0]["params"]) * torch.inf).backward()
    old.step()
    if by == "file":
        old.save(path)
        new.load(path)
    else:
        new.load_state_dict(old.state_dict())
    assert (new.loss_scale, new.param_groups[0]["guard_counters"]["skipped"]) == (after, 1)


@pytest.mark.parametrize("method", ["save", "load"])
def test_names_are_needed_and_must_differ(method, path):
    with pytest.raises(ValueError, match=r"named_parameters\(\)"):
        getattr(optim.SGD(weights()), method)(path)
    with pytest.raises(ValueError, match='4 parameters are "weight"'):
        getattr(optim.SGD([("weight", it) for it in weights()]), method)(path)
    assert not path.exists()


@pytest.fixture
def two_ranks():
    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield distributed.group.WORLD
    distributed.destroy_process_group()


def test_sharded_state_is_refused_and_a_replicas_is_not(two_ranks, path):
    shard = DTensor.from_local(torch.ones(2, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
    optim.AdamW(named(weights()), process_group=two_ranks).save(path)
    for optimizer in [
        optim.AdamW([("p0", nn.Parameter(shard))]),
        optim.AdamW(named(weights()), process_group=two_ranks, partitioned=True),
        optim.Muon(named(weights()), process_group=two_ranks),
    ]:
        for method in (optimizer.save, optimizer.load):
            with pytest.raises(ValueError, match=r"use torch\.distributed\.checkpoint"):
                method(path)


def trained(cls=optim.AdamW, params=None, **options):
    optimizer = cls(params or named(weights()), **options)
    run(optimizer, range(2))
    return optimizer


def save_damaged(path):
    trained().save(path)
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


def save_without_a_moment(path):
    optimizer = trained()
    del next(iter(optimizer.state.values()))["exp_avg_sq"]
    optimizer.save(path)


def save_two_rates(path):
    params = named(weights())
    trained(params=[{"params": params[:3]}, {"params": params[3:], "lr": 0.5}]).save(path)


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda path: None, FileNotFoundError, "optimizer.safetensors"),
        (lambda path: path.mkdir(), OSError, "cannot read"),
        (lambda path: torch.save(trained().state_dict(), path), ValueError, "not a checkpoint"),
        (save_damaged, ValueError, "checksum"),
        (save_without_a_moment, ValueError, '"p0".*needs'),
        (save_two_rates, ValueError, '"p3": its lr is 0.5'),
        (lambda path: trained(optim.Lion).save(path), ValueError, "adamw, but lion"),
        (
            lambda path: trained(params=[(f"module.{n}", p) for n, p in named(weights())]).save(
                path
            ),
            ValueError,
            'state for "module.p0", which the optimizer lacks, and none for its "p0"',
        ),
        (
            lambda path: trained(params=named(weights(shapes=[(5, 7), (12,)])), lr=0.5).save(path),
            ValueError,
            r'"p1".*\[12\], not \[11\]',
        ),
        (
            lambda path: trained(params=named(weights(torch.float64))).save(path),
            ValueError,
            '"p0".*float64',
        ),
    ],
)
def test_a_refused_file_changes_nothing(write, error, message, path):
    write(path)
    optimizer = trained(lr=0.125)
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(error, match=message):
        optimizer.load(path)
    assert_same(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups
    run(optimizer, [2])


def test_a_failed_save_leaves_the_old_file_and_a_load_mends_an_interrupted_run(path):
    optimizer = trained()
    optimizer.save(path)
    saved = path.read_bytes()
    with pytest.raises(OSError, match="cannot write"):
        optimizer.save(path / "file")
    optimizer._engine.interrupted = True
    with pytest.raises(RuntimeError, match="half written"):
        optimizer.save(path)
    assert [it.read_bytes() for it in path.parent.iterdir()] == [saved]
    optimizer.load(path)
    run(optimizer, [2])


def test_base_rates_come_from_the_file(path):
    def scheduled(optimizer):
        for group in optimizer.param_groups:
            group["lr"] = 0.3 * group["base_lr"]
        return [(it["lr"], it["base_lr"], it["adamw_lr"]) for it in optimizer.param_groups]

    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    first, second = optim.Muon.for_model(model, lr=0.02, adamw_lr=3e-3), optim.Muon.for_model(model)
    expected = scheduled(first)
    run(first, [0])
    first.save(path)
    second.load(path)
    assert scheduled(second) == expected


def test_another_models_file_is_refused_even_without_state(path):
    optim.AdamW([("other", weights()[0])]).save(path)
    with pytest.raises(ValueError, match="another model's"):
        optim.AdamW(named(weights())).load(path)

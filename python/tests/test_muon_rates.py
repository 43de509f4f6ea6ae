"""AdamW's part of Muon follows whatever is done to `lr`."""

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim import lr_scheduler

import surefoot.torch as optim
from ranks import line, on_ranks
from support import assert_same, params_of, run, weights

RATES = dict(lr=0.02, adamw_lr=3e-4, weight_decay=0.0, adamw_eps=0.0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 4), nn.Linear(4, 6)).double()


def for_model(**options):
    return optim.Muon.for_model(network(), **RATES | options)


def by_hand(make=optim.Muon, **options):
    table, matrix, bias = weights(torch.float64, [(6, 4), (4, 4), (4,)])
    groups = [{"params": [matrix, bias]}, {"params": [table], "use_muon": False}]
    return make(groups, **RATES | options)


def adamw_rate(optimizer, param=None):
    """AdamW moves a weight whose gradient is constant by its rate."""
    param = optimizer.param_groups[-1]["params"][0] if param is None else param
    for it in params_of(optimizer):
        it.grad = torch.ones_like(it)
    before = param.detach().clone()
    optimizer.step()
    return pytest.approx((before - param).mean().item(), rel=1e-6, abs=1e-14)


def write(optimizer, key, value):
    for group in optimizer.param_groups:
        group[key] = value


both_forms = pytest.mark.parametrize("make", [for_model, by_hand])
SCHEDULERS = {
    "one cycle": lambda it: lr_scheduler.OneCycleLR(it, 0.02, total_steps=8),
    "peaks": lambda it: lr_scheduler.OneCycleLR(it, [g["base_lr"] for g in it.param_groups], 8),
    "cyclic": lambda it: lr_scheduler.CyclicLR(it, 0.001, 0.02, step_size_up=2),
    "floor": lambda it: lr_scheduler.CosineAnnealingLR(it, 4, eta_min=0.002),
}


@both_forms
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_a_schedule_keeps_the_ratio(make, schedule):
    optimizer = make()
    scheduler = SCHEDULERS[schedule](optimizer)
    for _ in range(6):
        assert adamw_rate(optimizer) == 0.015 * optimizer.param_groups[0]["lr"]
        scheduler.step()


@both_forms
def test_rates_written_by_hand(make):
    optimizer = make()
    write(optimizer, "lr", 0.01)
    assert adamw_rate(optimizer) == 1.5e-4
    for group in optimizer.param_groups:
        group["lr"] = 0.1 * group["base_lr"]
    assert adamw_rate(optimizer) == 3e-5
    write(optimizer, "adamw_lr", 1e-3)
    assert adamw_rate(optimizer) == 1e-4


@both_forms
def test_a_start_from_zero(make):
    optimizer = make(lr=0.0)
    for lr in (0.0, 0.002, 0.02):
        write(optimizer, "lr", lr)
        assert adamw_rate(optimizer) == 0.015 * lr


@pytest.mark.parametrize("lr", [0.001, 0.0])
def test_a_later_group_has_the_optimizers_ratio(lr):
    optimizer = by_hand(lr=torch.tensor(0.01, dtype=torch.float64))
    optimizer.param_groups[0]["lr"].fill_(0.005)
    optimizer.add_param_group({"params": weights(torch.float64, [(3,)]), "lr": lr})
    assert optimizer.param_groups[-1]["base_lr"] == lr
    assert adamw_rate(optimizer) == 0.03 * lr
    write(optimizer, "lr", 0.004)
    assert adamw_rate(optimizer) == 0.03 * 0.004


def test_the_ratio_ignores_a_default_rate_that_no_group_has():
    high, low = weights(torch.float64, [(3,), (3,)])
    groups = [{"params": [high], "lr": 0.02}, {"params": [low], "lr": 0.002}]
    optimizer = optim.Muon(groups, weight_decay=0.0)
    assert (adamw_rate(optimizer, high), adamw_rate(optimizer, low)) == (3e-4, 3e-5)


def test_default_rates():
    def rates(**options):
        optimizer = optim.Muon.for_model(network(), weight_decay=0.0, **options)
        return optimizer.param_groups[0]["lr"], adamw_rate(optimizer)

    assert rates() == (0.02, 3e-3)
    assert rates(adjust_lr_fn="match_rms_adamw") == (3e-3, 3e-3)
    assert rates(lr=1e-3) == (1e-3, 3e-4)


def test_schedulers_reach_the_adamw_part():
    def scheduled(optimizer):
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        for step in range(4):
            params = run(optimizer, [step])
            scheduler.step()
        return params

    shapes = [(5,), (4, 3), (2, 6)]
    bias, table, head = weights(shapes=shapes)
    groups = [
        {"params": [bias]},
        {"params": [table], "use_muon": False},
        {"params": [head], "use_muon": False, "lr": 0.25, "betas": (0.5, 0.6), "eps": 0.1},
    ]
    ours = optim.Muon(groups, lr=0.02, adamw_lr=0.125, adamw_betas=(0.8, 0.9), weight_decay=0.2)
    bias, table, head = weights(shapes=shapes)
    groups = [{"params": [bias, table]}, groups[2] | {"params": [head]}]
    theirs = optim.AdamW(groups, lr=0.125, betas=(0.8, 0.9), weight_decay=0.2)
    assert_same(scheduled(ours), scheduled(theirs))


def distributed():
    def zero(groups, **options):
        return ZeroRedundancyOptimizer(groups, optim.Muon, **options)

    wrapper = by_hand(zero)
    assert adamw_rate(wrapper) == 3e-4
    wrapper.add_param_group({"params": weights(torch.float64, [(2, 2)]), "use_muon": False})
    assert adamw_rate(wrapper) == 3e-4
    write(wrapper, "lr", 0.01)
    assert adamw_rate(wrapper) == 1.5e-4

    whole, sharded = network(), network()
    for layer in sharded:
        for name, param in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(distribute_tensor(param.data, line(), [Shard(0)])))
    for model in (whole, sharded):
        for param in model.parameters():
            param.grad = param.detach().clone()
        optim.Muon.for_model(model).step()
    assert_same([it.full_tensor() for it in sharded.parameters()], list(whole.parameters()))


def test_under_zero_and_on_shards():
    on_ranks(2, distributed)

"""Prodigy, beside its authors' `prodigyopt`."""

import inspect

import prodigyopt
import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing import assert_close

import surefoot.torch as optim
from ranks import SHAPES, on_ranks, sharded, spread, whole
from support import assert_same, params_of, randoms, through_a_file, weights


def descend(optimizer, steps):
    """On a noisy bowl, in which the estimate grows."""
    params = params_of(optimizer)
    shapes = [it.shape for it in params]
    for step in steps:
        noises = randoms(step, torch.float64, shapes)
        for param, weight, noise in zip(params, whole(params), noises, strict=True):
            grad = (weight - 3 + 0.1 * noise).to(param.dtype)
            is_spread = hasattr(param, "device_mesh")
            param.grad = spread(grad, param.device_mesh, param.placements) if is_spread else grad
        optimizer.step()
    return whole(params)


def test_it_has_the_arguments_of_the_authors():
    theirs = list(inspect.signature(prodigyopt.Prodigy).parameters.values())
    ours = list(inspect.signature(optim.Prodigy).parameters.values())[: len(theirs)]
    assert [(it.name, it.default) for it in ours] == [(it.name, it.default) for it in theirs]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "use_bias_correction": True, "d_coef": 2.0},
        {"weight_decay": 0.1, "decouple": False, "safeguard_warmup": True, "lr": 0.5},
        {"betas": (0.0, 0.99), "beta3": 0.9, "d0": 1e-3},
        {"growth_rate": 1.5},
        {"slice_p": 3},
    ],
    ids=str,
)
def test_it_follows_them_step_by_step(options):
    def make(cls):
        params = weights(torch.float64, [(5, 7), (11,), (2, 3, 4)])
        return cls([{"params": params[:1]}, {"params": params[1:]}], **options)

    ours, theirs = make(optim.Prodigy), make(prodigyopt.Prodigy)
    for step in range(60):
        assert_close(descend(ours, [step]), descend(theirs, [step]), rtol=1e-9, atol=1e-9)
        assert ours.param_groups[1]["d"] == pytest.approx(theirs.param_groups[1]["d"], rel=1e-6)
    assert ours.param_groups[0]["d"] > 0.01


def test_a_parameter_that_joins_late_takes_the_estimate_and_a_load_shows_it():
    first, *rest = weights()
    optimizer = optim.Prodigy([first])
    descend(optimizer, range(30))
    optimizer.add_param_group({"params": rest})
    descend(optimizer, [30])
    [estimate] = {float(it["d"]) for it in optimizer.state.values()}
    resumed = optim.Prodigy([{"params": [first]}, {"params": rest}])
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert resumed.param_groups[1]["d"] == estimate > 0.01


def test_a_parameter_that_takes_over_alone_gets_the_estimate():
    first, second = weights()[:2]
    optimizer = optim.Prodigy([first, second])
    for _ in range(20):
        first.grad = torch.ones_like(first)
        optimizer.step()
    first.grad, second.grad = None, torch.ones_like(second)
    optimizer.step()
    assert optimizer.state[second]["d"] >= optimizer.state[first]["d"] > 1e-3
    with pytest.raises(ValueError, match="only one Prodigy"):
        optim.step_together(optimizer, optim.Prodigy(weights()))


def one_estimate():
    for options in ({}, {"slice_p": 3}):
        expected = descend(optim.Prodigy(weights(shapes=SHAPES), **options), range(20))
        assert_same(descend(optim.Prodigy(sharded(), **options), range(20)), expected)
        replica = optim.Prodigy(
            weights(shapes=SHAPES), process_group=distributed.group.WORLD, **options
        )
        assert_same(descend(replica, range(20)), expected)

    def fit(wrap, **options):
        torch.manual_seed(0)
        model = wrap(nn.Linear(6, 3))
        optimizer = optim.Prodigy(model.parameters(), **options)
        for _ in range(20):
            optimizer.zero_grad()
            (model(torch.eye(6)) - 3).square().sum().backward()
            optimizer.step()
        return optimizer.param_groups[0]["d"]

    def flatten(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    assert fit(flatten, fsdp_in_use=True) == pytest.approx(fit(lambda it: it), rel=1e-3)
    with pytest.raises(ValueError, match=r"Prodigy under .* would see only this rank's"):
        fit(flatten)


def test_all_ranks_have_one_estimate():
    on_ranks(3, one_estimate)

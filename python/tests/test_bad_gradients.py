"""Gradients that are not finite or nearly overflow, under default settings."""

import math
import warnings

import pytest
import torch

import surefoot
import surefoot.torch as optim
from support import any_method, assert_same, parameter, run, set_grads, snapshot, weights


def named(params):
    return [(f"p{index}", param) for index, param in enumerate(params)]


@any_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_a_guard_a_nan_counts_as_zero_with_one_warning(make, dtype):
    def train(value):
        optimizer, reports = make(named(params := weights(dtype))), []
        for step in range(3):
            set_grads(params, step)
            params[2].grad[1, 1, 1] = value
            optimizer.step()
            reports.append((optimizer.last_step.skipped, optimizer.last_step.nonfinite))
        return snapshot(optimizer), reports

    with pytest.warns(RuntimeWarning, match='"p2".*guard') as caught:
        found, reports = train(math.nan)
    assert len(caught) == 1
    assert reports == [(False, ["p2"])] * 3
    assert_same(found, train(0.0)[0])


@pytest.mark.parametrize("guard", [None, surefoot.Guard()])
def test_the_step_after_a_hundred_bad_ones_is_refused(guard):
    optimizer = optim.AdamW([("w", parameter([1.0, 1.0], [math.nan, 1.0]))], guard=guard)
    with pytest.warns(RuntimeWarning, match='"w"') as caught:
        skips = [(optimizer.step(), optimizer.last_step.skipped)[1] for _ in range(100)]
    assert (len(caught), skips) == (1, [guard is not None] * 100)
    before = snapshot(optimizer)
    with pytest.raises(FloatingPointError, match='"w"'):
        optimizer.step()
    assert (optimizer.last_step.skipped, optimizer.last_step.nonfinite) == (True, ["w"])
    assert_same(snapshot(optimizer), before)


def test_a_dynamic_loss_scale_explains_its_skips():
    weight = parameter([1.0], [math.inf])
    optimizer = optim.AdamW([weight], guard=surefoot.Guard(loss_scale="dynamic"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.scale(torch.ones(()))
        optimizer.step()
    assert optimizer.last_step.skipped


@pytest.mark.parametrize(
    "cls", [optim.AdamW, optim.Adam, optim.NAdam, optim.RMSprop, optim.Adagrad, optim.Adan]
)
def test_a_gradient_whose_square_overflows(cls):
    optimizer = cls([weight := parameter([1.0], [1e30])], lr=1e-3)
    for _ in range(11):
        optimizer.step()
        weight.grad.fill_(1.0)
    assert abs(weight.item() - 1) < 0.05


def test_sophia_asks_for_its_hessian_and_keeps_nan_out_of_it():
    optimizer = optim.Sophia(params := weights(), guard=surefoot.Guard())
    run(optimizer, range(19))
    with pytest.raises(ValueError, match="update_hessian"):
        optimizer.step()
    optimizer.update_hessian()
    before = snapshot(optimizer)
    params[0].grad[0, 0] = math.nan
    with pytest.warns(RuntimeWarning, match="Hessian"):
        optimizer.update_hessian()
    assert_same(snapshot(optimizer), before)
    run(optimizer, range(5))


@pytest.mark.parametrize("cls", [optim.SOAP, optim.Shampoo, optim.Kron, optim.Muon])
@pytest.mark.parametrize("spike", [1e4, 1e30])
def test_a_spike_among_gradients_of_rank_one_moves_a_matrix_little(cls, spike):
    optimizer = cls([weight := torch.nn.Parameter(torch.ones(6, 6))], lr=1e-3)
    for size in [1] * 5 + [spike] + [1] * 10:
        weight.grad = torch.full((6, 6), float(size))
        optimizer.step()
    assert (weight - 1).abs().max() < 0.1

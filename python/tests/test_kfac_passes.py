"""What K-FAC's hooks observe of autograd's passes, and what they leave out."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import surefoot
import surefoot.torch as optim
from kfac_support import (
    FACTORS,
    PLAIN,
    after,
    assert_close,
    explicit_step,
    loss_of,
    mlp,
    noise,
    seeded,
    train,
    usual,
)
from support import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("error:KFAC")


def test_accumulated_micro_batches_are_their_batch():
    def in_parts(model, _):
        for part in noise(8, 5).split([5, 3]):
            (loss_of(model(part)) * len(part) / 8).backward()

    assert_close(after(in_parts), after(usual))


def test_a_layer_that_is_called_twice_counts_each_call():
    layer, x = seeded(lambda: nn.Linear(3, 3)), noise(8, 3)
    before, optimizer = layer.weight.detach().clone(), optim.KFAC(layer, **PLAIN)
    outputs = [first := layer(x), layer(input=first.tanh())]
    for output in outputs:
        output.retain_grad()
    loss_of(outputs[1]).backward()
    optimizer.step()
    inputs, grads = torch.cat([x, first.detach().tanh()]), torch.cat([it.grad for it in outputs])
    assert_close(before - layer.weight, explicit_step(inputs, grads, 16)[:, :3])


def test_passes_that_add_nothing_to_the_gradient_add_nothing_to_the_factors():
    def distracted(model, optimizer):
        other = noise(4, 5, seed=1).requires_grad_()
        for drop in (model.zero_grad, partial(optimizer.zero_grad, set_to_none=False)):
            loss_of(model(other * torch.inf)).backward()
            drop()
        model.zero_grad()
        loss_of(model(other)).backward()
        model.zero_grad()
        usual(model, optimizer)
        model.eval()(other)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                model(other)
        torch.autograd.grad(loss_of(model(other)), other)
        loss_of(copy.deepcopy(model)(other)).backward()
        model(other[:0]).sum().backward()

    assert_same(after(distracted), after(usual))


def test_other_ways_to_the_same_gradient_give_the_same_step():
    def by_hand(model, _):
        params = [*model.parameters()]
        grads = torch.autograd.grad(loss_of(model(noise(8, 5))), params)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad

    def recomputed(model, _, reentrant):
        x = noise(8, 5).requires_grad_()
        loss_of(checkpoint(model, x, use_reentrant=reentrant)).backward()

    def compiled(model, _):
        usual(torch.compile(model, backend="eager"), None)

    ways = [by_hand, compiled, *(partial(recomputed, reentrant=it) for it in (False, True))]
    for way in ways:
        assert_same(after(way), after(usual))


def test_loss_scales_are_taken_out():
    def scaled(model, optimizer):
        optimizer.scale(loss_of(model(noise(8, 5)))).backward()

    expected, guard = after(usual), surefoot.Guard(max_norm=None, loss_scale=2.0**20)
    assert_same(after(scaled, guard=guard), expected)

    # Under another optimizer's guard.
    model = mlp()
    optimizer, leader = optim.KFAC(model), optim.SGD([nn.Parameter(noise(1))], guard=guard)
    scaled(model, leader)
    optim.step_together(leader, optimizer)
    assert_same(snapshot(optimizer), expected)


@pytest.mark.parametrize("is_named", [True, False])
def test_a_grad_scaler_leaves_no_trace(is_named):
    model, scaler = mlp(torch.float32), torch.amp.GradScaler("cpu")
    optimizer = optim.KFAC(model, grad_scaler=scaler if is_named else None)
    for factor in (torch.inf, 1.0):
        model.zero_grad()
        scaler.scale(loss_of(model(noise(8, 5).float())) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(snapshot(optimizer), train(model := mlp(torch.float32), optim.KFAC(model), [0]))


def test_a_grad_scaler_that_joins_in_mid_run_is_found():
    model, twin, scaler = mlp(torch.float32), mlp(torch.float32), torch.amp.GradScaler("cpu")
    options = dict(factor_frequency=3, precondition_warmup=0)
    train(model, optimizer := optim.KFAC(model, **options), [0])
    for step in range(1, 7):
        model.zero_grad()
        scaler.scale(loss_of(model(noise(8, 5, seed=step).float()))).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(snapshot(optimizer), train(twin, optim.KFAC(twin, **options), range(7)))


def test_autocast_and_channels_last_give_about_the_same_factors():
    def factors(is_mixed):
        model = seeded(lambda: nn.Sequential(nn.Conv2d(2, 4, 2), nn.Linear(3, 3)), torch.float32)
        layout = torch.channels_last if is_mixed else torch.contiguous_format
        optimizer = optim.KFAC(model.to(memory_format=layout))
        with torch.autocast("cpu", torch.bfloat16, is_mixed):
            loss = loss_of(model(noise(6, 2, 4, 4).float().contiguous(memory_format=layout)))
        loss.backward()
        optimizer.step()
        return [optimizer.state[layer.weight][name] for layer in model for name in FACTORS]

    for found, expected in zip(factors(True), factors(False), strict=True):
        assert 0 < (found - expected).norm() < 0.03 * expected.norm()


def test_hooks_go_on_request_or_with_the_optimizer_and_keep_no_activation():
    model = mlp()
    optimizer, x = optim.KFAC(model), noise(8, 5)
    storage, loss = weakref.ref(x.untyped_storage()), loss_of(model(x))
    del x
    loss.backward()
    assert storage() is None
    optimizer.step()
    optimizer.remove_hooks()
    assert not any(module._forward_hooks for module in model.modules())
    assert train(model, optimizer, [1])["state"][0]["observations"] == 1

    optim.KFAC(model)
    gc.collect()
    assert not any(module._forward_hooks for module in model.modules())


def zeroed_in_place(model, _):
    (100 * loss_of(model(noise(8, 5, seed=1)))).backward()
    model.zero_grad(set_to_none=False)
    usual(model, _)


def with_diagnostics(model, _):
    usual(model, _)
    torch.autograd.grad(model(noise(8, 5)).sum(), [*model.parameters()])
    torch.func.grad(lambda x: model(x).sum())(noise(8, 5))


def in_two_parts(model, _):
    output = model(noise(8, 5))
    output.backward(torch.autograd.grad(loss_of(output), output))


@pytest.mark.parametrize("backward", [zeroed_in_place, with_diagnostics, in_two_parts])
def test_only_the_passes_behind_the_gradient_count(backward):
    assert_same(after(backward), after(usual))

"""PyTorch's wrappers, which put parameters or groups of their own in the optimizer."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer

import surefoot.torch as optim
from ranks import SHAPES, give_grads, on_ranks, train
from support import assert_same, weights
from surefoot import Guard


def model(**options):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 5), nn.Linear(5, 2))
    return FullyShardedDataParallel(plain, device_id="cpu", **options) if options else plain


def fit(model, make):
    optimizer = make(model.parameters(), lr=0.1, guard=Guard(max_norm=0.25))
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(3, 4)).square().sum().backward()
        optimizer.step()
    return model(torch.ones(3, 4))


def flat_on_one_rank():
    for make in (optim.Muon, optim.Lamb, optim.Adafactor):
        with pytest.raises(ValueError, match="FullyShardedDataParallel flattens away"):
            make(model(use_orig_params=False).parameters())
        assert_same(fit(model(use_orig_params=True), make), fit(model(), make))
    with pytest.raises(ValueError, match="FullyShardedDataParallel flattens away"):
        optim.Muon.for_model(model(use_orig_params=False))
    assert_same(fit(model(use_orig_params=False), optim.AdamW), fit(model(), optim.AdamW))


def test_one_rank_is_refused_only_what_needs_the_lost_shapes():
    on_ranks(1, flat_on_one_rank)


def named_group():
    return [{"params": weights(shapes=SHAPES), "param_names": list("abcdefgh")}]


def replacing_the_guard():
    wrapper = ZeroRedundancyOptimizer(named_group(), optim.SGD, lr=0.1, guard=Guard())
    alone = optim.SGD(named_group(), lr=0.1, guard=Guard())
    for step, guard in enumerate([Guard(3.0), None, Guard(0.5)]):
        wrapper.optim.guard = alone.guard = guard
        assert_same(train(wrapper, [step]), train(alone, [step]))
    for optimizer in (wrapper, alone):
        optimizer.add_param_group({"params": weights()[:1], "param_names": ["late"]})
    assert_same(train(wrapper, [3]), train(alone, [3]))
    wrapper.param_groups[0]["params"][3].grad[0, 0] = torch.nan
    wrapper.step()
    assert wrapper.optim.last_step.nonfinite == ["d"]


def unnamed_stages():
    params, world = weights(), distributed.group.WORLD
    stage = optim.AdamW(params, guard=Guard(), process_group=world, partitioned=True)
    give_grads(params, 0)
    if distributed.get_rank() == 1:
        params[0].grad[0, 0] = torch.nan
    stage.step()
    assert stage.last_step.nonfinite == ["0 of rank 1"]


@pytest.mark.parametrize("body", [replacing_the_guard, unnamed_stages])
def test_ranks_that_hold_different_parameters(body):
    on_ranks(2, body)

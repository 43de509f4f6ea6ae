"""Jobs whose groups change, or whose ranks hold unlike things."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer

import surefoot.torch as optim
from ranks import SHAPES, give_grads, on_ranks, sharded, train, whole
from support import assert_same, weights
from surefoot import Guard

NO_CLIP = Guard(max_norm=None)


def regrouping():
    def run(params):
        params[7].requires_grad_(False)
        optimizer = optim.Muon([{"params": params[:2]}, {"params": params[2:4], "lr": 0.1}])
        train(optimizer, [0])
        optimizer.add_param_group({"params": []})
        train(optimizer, [1])
        first, second, _ = optimizer.param_groups
        second["params"].insert(0, first["params"].pop())
        train(optimizer, [2])
        params[0].requires_grad_(False)
        optimizer.add_param_group({"params": params[4:]})
        return train(optimizer, [3, 4])

    shapes = [*SHAPES, (0, 3)]
    assert_same(run(sharded(shapes=shapes)), run(weights(shapes=shapes)))

    def grow(make):
        *params, last = weights(torch.bfloat16, SHAPES)
        optimizer = make(params, guard=NO_CLIP)
        train(optimizer, [0])
        optimizer.add_param_group({"params": [last]})
        return train(optimizer, [1, 2])

    def zero(params, **options):
        return ZeroRedundancyOptimizer(params, optim.AdamW, **options)

    assert_same(grow(zero), grow(optim.AdamW))

    frozen = [it.requires_grad_(False) for it in sharded(shapes=[(64, 64)] * 3)]
    integers = nn.Parameter(torch.zeros(2, dtype=torch.uint8), requires_grad=False)
    trained = sharded(shapes=[(4, 4)] * 8)
    optimizer = optim.Muon([*frozen, integers, *trained], guard=Guard())
    give_grads(trained, 0)
    optimizer.step()
    assert sum(it["momentum_buffer"].numel() > 0 for it in optimizer.state.values()) == 4


def test_groups_that_change_and_frozen_parameters():
    on_ranks(2, regrouping)


def unlike_stages():
    """The first rank has a vector. The others share two matrices, and each has another vector."""
    mesh, shapes = DeviceMesh("cpu", [1, 2]), [(3,), (5, 4), (4, 6), (2,)]
    for guard in (NO_CLIP, None):
        alone, params = optim.Muon(weights(shapes=shapes), guard=guard), weights(shapes=shapes)
        own = slice(1, 4) if distributed.get_rank() else slice(0, 1)
        if distributed.get_rank():
            params[1:3] = sharded(mesh=mesh, shapes=shapes)[1:3]
        world = distributed.group.WORLD
        stage = optim.Muon(params[own], guard=guard, process_group=world, partitioned=True)
        give_grads(params, 0)
        stage.step()
        stage.load_state_dict(stage.state_dict())
        assert_same(whole(params[own]), train(alone, [0])[own])
        if guard:
            assert stage.last_step.grad_norm == pytest.approx(alone.last_step.grad_norm, rel=1e-12)


def test_stages_with_and_without_matrices():
    on_ranks(3, unlike_stages)

"""Whatever goes wrong on one rank, all of them do the same, and none waits."""

import copy
import resource
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed

import surefoot.torch as optim
from ranks import SHAPES, give_grads, on_ranks, sharded, soap, train
from support import assert_same, params_of, weights
from surefoot import Guard


def optimizers(**options):
    for make in (optim.AdamW, optim.Lamb, soap):
        yield make(sharded(), **options)
        yield make(weights(shapes=SHAPES), process_group=distributed.group.WORLD, **options)


def spoil(optimizer, rank, position):
    params = params_of(optimizer)
    give_grads(params, 99)
    if distributed.get_rank() == rank:
        grad = params[position].grad
        getattr(grad, "_local_tensor", grad).view(-1)[0] = torch.nan


def skipping():
    for spoilt, clean in zip(optimizers(guard=Guard()), optimizers(guard=Guard()), strict=True):
        train(spoilt, [0])
        spoil(spoilt, rank=2, position=1)
        spoilt.step()
        assert (spoilt.last_step.skipped, spoilt.last_step.nonfinite) == (True, [1])
        assert_same(train(spoilt, [1, 2]), train(clean, [0, 1, 2]))

    for optimizer in optimizers(guard=Guard(nonfinite="raise")):
        spoil(optimizer, rank=1, position=7)
        with pytest.raises(FloatingPointError, match='parameter "7"'):
            optimizer.step()

    for optimizer in optimizers(guard=Guard(loss_scale="dynamic")):
        scale = optimizer.loss_scale
        spoil(optimizer, rank=1, position=0)
        with pytest.raises(ValueError, match=r"scale\(loss\)"):
            optimizer.step()
        optimizer.scale(torch.ones(()))
        optimizer.step()
        assert optimizer.loss_scale == scale / 2


def test_a_nan_on_one_rank_skips_or_raises_on_all():
    on_ranks(3, skipping)


def refusing():
    is_odd = distributed.get_rank() == 1
    for refused, clean in zip(optimizers(guard=Guard()), optimizers(guard=Guard()), strict=True):
        give_grads(params_of(refused), 0)
        group = refused.param_groups[0]
        lr, group["lr"] = group["lr"], -1.0 if is_odd else group["lr"]
        with pytest.raises(ValueError if is_odd else RuntimeError, match=r"lr must|ranks \[1\]"):
            refused.step()
        group["lr"] = lr
        if is_odd:
            group["params"][0].grad = None
        with pytest.raises(ValueError, match="gradients for different parameters"):
            refused.step()
        assert_same(train(refused, [1, 2]), train(clean, [1, 2]))


def test_a_step_that_one_rank_refuses_is_refused_by_all():
    on_ranks(2, refusing)


def refusing_a_load(folder):
    rank, world = distributed.get_rank(), distributed.group.WORLD

    def raises(error, message):
        if rank != 1:
            error, message = RuntimeError, r"load was refused on the ranks \[1\]"
        return pytest.raises(error, match=message)

    def every_kind():
        yield from optimizers(guard=Guard())
        yield soap(sharded())

    for refused, clean in zip(every_kind(), every_kind(), strict=True):
        train(refused, [0])
        saved = copy.deepcopy(refused.state_dict())
        train(refused, [1])
        spoilt = saved | {"state": saved["state"] | {7: saved["state"][0]}}
        with raises(ValueError, '"7"'):
            refused.load_state_dict(spoilt if rank == 1 else saved)
        with (
            refused.register_load_state_dict_pre_hook(lambda *_: None if rank != 1 else 1 / 0),
            raises(ZeroDivisionError, "zero"),
        ):
            refused.load_state_dict(saved)
        with pytest.raises(ValueError, match="ranks 0 and 1 were given different"):
            refused.load_state_dict(saved | {"state": {}} if rank == 1 else saved)
        stale = {key: entry | {"step": 5} for key, entry in saved["state"].items()}
        with pytest.raises(ValueError, match="ranks 0 and 1 were given different"):
            refused.load_state_dict(saved | {"state": stale} if rank == 1 else saved)
        assert_same(train(refused, [2]), train(clean, [0, 1, 2]))

    refused, clean = (
        optim.AdamW(zip("abcd", weights(), strict=True), process_group=world) for _ in range(2)
    )
    path = folder / str(rank)
    with pytest.raises(FileNotFoundError):
        refused.load(path)
    if rank != 1:
        refused.save(path)
    train(refused, [0])
    with raises(FileNotFoundError, "No such file"):
        refused.load(path)
    assert_same(train(refused, [1]), train(clean, [0, 1]))
    refused.load(folder / "0")
    assert not refused.state


def test_a_load_that_one_rank_refuses_is_refused_by_all(tmp_path):
    on_ranks(2, refusing_a_load, tmp_path)


def starved():
    world, shapes = distributed.group.WORLD, [(3000, 3000), (3,)]
    # Whatever is loaded or started on first use must not count against the limit.
    train(optim.Muon(weights(), process_group=world), [0])
    optimizer = optim.Muon(params := weights(shapes=shapes), process_group=world)
    give_grads(params, 0)
    if is_owner := distributed.get_rank() == 0:
        # Room for the momentum and the broadcast, but not for the iteration's scratch.
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit = (used + 4 * params[0].nbytes, resource.RLIM_INFINITY)
        resource.setrlimit(resource.RLIMIT_AS, limit)
    with pytest.raises(MemoryError if is_owner else RuntimeError, match=r"allocate|ranks \[0\]"):
        optimizer.step()
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    assert_same(params, weights(shapes=shapes))
    assert optimizer.state_dict()["state"] == {}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_owner_that_runs_out_of_memory_stops_all_before_any_write():
    on_ranks(2, starved)


def misuse():
    with pytest.raises(ValueError, match="same seed"):
        train(optim.AdamW(sharded(), guard=Guard(), seed=distributed.get_rank()), [0])
    with pytest.raises(TypeError, match="process group cannot be copied"):
        copy.deepcopy(optim.AdamW(weights(), process_group=distributed.group.WORLD))
    with pytest.raises(ValueError, match="partitioned=True needs"):
        optim.AdamW(weights(), partitioned=True)
    with pytest.raises(ValueError, match="same process_group"):
        optim.step_together(optim.AdamW(sharded(), guard=Guard()), optim.AdamW(weights()))
    mesh = torch.distributed.init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))
    with pytest.raises(ValueError, match="pass the ranks that step together"):
        train(optim.AdamW(sharded(mesh=mesh["data"]), guard=Guard()), [0])


def test_what_cannot_be_right_is_refused():
    on_ranks(2, misuse)

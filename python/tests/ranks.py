"""Runs a test's body in real processes, joined by Gloo on the loopback interface."""

import functools
import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

import surefoot.torch as optim
from support import assert_same, params_of, randoms, weights

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Uneven on 2 and 3 ranks, and with empty shards on 3.
SHAPES = [(13, 8), (8, 12), (2, 9), (1, 5), (7,), (2,), (5, 3, 4), (12, 12)]

PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "pytest"]


def launch(count, body, *args):
    """Calls `body(*args)` on each rank, and returns their exit codes."""
    if sys.platform == "win32":
        pytest.skip("the ranks come from a fork server")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_rank, args=(rank, count, folder, body, args))
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
        failures = [path.read_text() for path in sorted(Path(folder).glob("failure*"))]
    assert not failures, "\n".join(failures)
    return [process.exitcode for process in ranks]


def on_ranks(count, body, *args):
    assert launch(count, body, *args) == [0] * count


def _rank(rank, count, folder, body, args):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    store = distributed.FileStore(f"{folder}/store", count)
    timeout = timedelta(seconds=60)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=count, timeout=timeout
    )
    try:
        body(*args)
    except BaseException:
        Path(folder, f"failure{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
    # Skips the interpreter's shutdown, in which Gloo's threads can abort.
    os._exit(0)


@functools.cache
def line():
    return init_device_mesh("cpu", (distributed.get_world_size(),))


def spread(tensor, mesh, placements):
    """Takes this rank's part of a tensor that every rank has."""
    fitted = [Shard(0) if it.is_shard() and it.dim >= tensor.ndim else it for it in placements]
    return distribute_tensor(tensor.detach(), mesh, fitted, src_data_rank=None)


def sharded(dtype=torch.float32, mesh=None, placements=(Shard(0),), shapes=SHAPES):  # noqa: B008
    return [nn.Parameter(spread(it, mesh or line(), placements)) for it in weights(dtype, shapes)]


def give_grads(params, seed):
    """The same whole gradients, however the parameters are spread."""
    grads = randoms(seed, torch.float64, [param.shape for param in params])
    for param, grad in zip(params, grads, strict=True):
        grad = grad.to(param.dtype)
        is_spread = isinstance(param, DTensor)
        param.grad = spread(grad, param.device_mesh, param.placements) if is_spread else grad


def train(optimizer, steps):
    """Returns the whole weights."""
    for step in steps:
        give_grads(params_of(optimizer), step)
        optimizer.step()
    return whole(params_of(optimizer))


def whole(tensors):
    return [(it.full_tensor() if isinstance(it, DTensor) else it).detach() for it in tensors]


def everyone(value):
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def assert_replicated(tensors):
    for theirs in everyone(whole(tensors)):
        assert_same(theirs, whole(tensors))


def soap(params, **options):
    return optim.SOAP(params, precondition_frequency=2, **options)

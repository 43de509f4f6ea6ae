"""Times steps under FSDP2 on two ranks of one thread each, joined by Gloo on loopback."""

import tempfile
from collections.abc import Callable

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import surefoot.torch as optim
from _stopwatch import Selection, heading, medians, row, selection
from first_order import GPT2, Shapes, clipped_fused, guarded, parameters

RANKS = 2
BLOCKS = [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 2


class Model(nn.Module):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters(shapes, torch.float32))


def sharded(shapes: Shapes) -> list[nn.Parameter]:
    model, mesh = Model(shapes), init_device_mesh("cpu", (RANKS,))
    grads = [param.grad for param in model.parameters()]
    fully_shard(model, mesh=mesh)
    for param, grad in zip(model.parameters(), grads, strict=True):
        param.grad = distribute_tensor(grad, mesh, param.placements, src_data_rank=None)
    return list(model.parameters())


def compare(chosen: Selection, *steps: Callable[[], object]) -> list[float]:
    """A step lasts until the slowest rank has finished it."""
    return medians(chosen.rounds, *(lambda it=it: (it(), distributed.barrier()) for it in steps))


def run(rank: int, store: str, chosen: Selection) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    distributed.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    report = row if rank == 0 else lambda *_: None
    if chosen.wants("Muon"):
        alone = optim.Muon(Model(BLOCKS).parameters()).step if rank == 0 else lambda: None
        replicas = DistributedDataParallel(Model(BLOCKS))
        shared = optim.Muon(replicas.parameters(), process_group=replicas.process_group)
        one, fsdp, ddp = compare(chosen, alone, optim.Muon(sharded(BLOCKS)).step, shared.step)
        if rank == 0:
            heading("Two ranks")
        report("Muon, two GPT-2 blocks, FSDP2", fsdp, "One rank", one, 1.6)
        report("The same under DDP", ddp, "One rank", one)
    if chosen.wants("AdamW"):
        ours, theirs = compare(chosen, guarded()(sharded(GPT2)), clipped_fused(sharded(GPT2)))
        report("Guarded AdamW, GPT-2 small, FSDP2", ours, "torch's clip and fused", theirs, 1.25)
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (f"{folder}/store", selection(__doc__)), RANKS)

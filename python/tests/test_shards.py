"""A guard is refused where it would see only a shard. The other ranks are PyTorch's fakes."""

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing._internal.distributed.fake_pg import FakeStore

import surefoot.torch as optim
from support import weights
from surefoot import Guard


@pytest.fixture
def join():
    yield lambda ranks: distributed.init_process_group(
        "fake", rank=0, world_size=ranks, store=FakeStore()
    )
    distributed.destroy_process_group()


def test_zero_takes_a_guard_on_one_rank(join):
    join(1)
    assert ZeroRedundancyOptimizer(weights(), optim.AdamW, guard=Guard()).optim.guard == Guard()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp_takes_no_guard(join, use_orig_params):
    join(2)
    model = FullyShardedDataParallel(
        torch.nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    with pytest.raises(ValueError, match="under FullyShardedDataParallel"):
        optim.AdamW(model.parameters(), guard=Guard())
    optimizer = optim.AdamW(model.parameters())
    with pytest.raises(ValueError, match="under FullyShardedDataParallel"):
        optimizer.guard = Guard()

import sys

import pytest
import torch

# It imports `resource`.
collect_ignore = ["test_distributed_failures.py"] if sys.platform == "win32" else []

# The tensors are tiny, and on a busy machine OpenMP's spinning makes them a hundred times slower.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)

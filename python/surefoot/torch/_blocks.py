"""The batched block inverse, on tensors."""

import torch

from surefoot import _native
from surefoot._checks import require


def block_inverse(blocks: torch.Tensor, damping: float = 0.0) -> torch.Tensor:
    """The inverse of each `block + damping * I`, for a [count, n, n] stack on the CPU or a GPU.

    A block that is not symmetric and positive definite is an error that gives its index.
    Autograd does not follow the result.
    """
    require("blocks", blocks, torch.Tensor, "a tensor")
    blocks = blocks.to_dense().contiguous()
    _native.block_inverse(blocks, damping, out := torch.empty_like(blocks))
    return out

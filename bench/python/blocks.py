"""Times the batched block inverse against the faster of PyTorch's two ways."""

from functools import partial

import torch

import surefoot.torch as optim
from _stopwatch import heading, medians, row, selection

TARGETS = [(16384, 8, 12), (4096, 32, 4), (256, 128, 3), (8, 768, 1.8)]


def by_cholesky(blocks: torch.Tensor) -> torch.Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(blocks))


if __name__ == "__main__":
    chosen = selection(__doc__)
    heading("Block inverse, f32")
    for count, n, target in TARGETS:
        if chosen.wants(work := f"{count:,} of {n} x {n}"):
            factors = torch.randn(count, n, n)
            blocks = factors @ factors.mT / n + torch.eye(n)
            ways = (optim.block_inverse, torch.linalg.inv, by_cholesky)
            ours, *theirs = medians(chosen.rounds, *(partial(way, blocks) for way in ways), calls=2)
            time, peer = min(zip(theirs, ["torch.linalg.inv", "torch's Cholesky"], strict=True))
            row(work, ours, peer, time, target)

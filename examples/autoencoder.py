"""A deep autoencoder on scikit-learn's digits: K-FAC against Adam, each tuned by the same search.

    python examples/autoencoder.py            trains with each one's best settings, and compares
    python examples/autoencoder.py --tune     repeats the search

Narrow, deep and saturating, such a network is badly conditioned, which is where the natural
gradient pays (Martens and Grosse 2015).
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import surefoot.torch as optim

WIDTHS = [64, 128, 64, 32, 8]
BATCH = 256


@dataclass
class Contender:
    name: str
    make: Callable[..., optim.Optimizer]
    steps: int
    grid: dict[str, list[Any]]
    best: dict[str, Any]


# Each grid has the option that sets the length of a step, and the momentum. A wider search, which
# --tune does not repeat, chose Adam's second beta and K-FAC's other options.
ADAM = Contender(
    "Adam",
    lambda model, lr, momentum: optim.Adam(model.parameters(), lr, betas=(momentum, 0.9)),
    steps=1500,
    grid={"lr": [0.008, 0.016, 0.032], "momentum": [0.5, 0.7, 0.9]},
    best={"lr": 0.016, "momentum": 0.7},
)
KFAC = Contender(
    "K-FAC",
    partial(optim.KFAC, lr=0.1, damping=1e-4, factor_frequency=5),
    steps=500,
    grid={"kl_clip": [0.001, 0.003, 0.01], "momentum": [0.5, 0.7, 0.9]},
    best={"kl_clip": 0.003, "momentum": 0.7},
)


def autoencoder() -> nn.Module:
    """Tanh throughout, but for a linear code and logits of the pixels."""

    def half(widths: list[int]) -> list[nn.Module]:
        pairs = itertools.pairwise(widths)
        return [it for pair in pairs for it in (nn.Linear(*pair), nn.Tanh())][:-1]

    return nn.Sequential(*half(WIDTHS), *half(WIDTHS[::-1]))


def loss_of(model: nn.Module, images: Tensor) -> Tensor:
    """The cross-entropy of an image's pixels, in the mean over images."""
    total = nn.functional.binary_cross_entropy_with_logits(model(images), images, reduction="sum")
    return total / len(images)


def train(
    who: Contender, options: dict[str, Any], images: Tensor, seed: int
) -> tuple[float, float]:
    """The final loss on all images, less that of a perfect copy, and the seconds of training."""
    torch.manual_seed(seed)
    model = autoencoder()
    optimizer = who.make(model, **options)
    # A short warm-up, and then a straight line down to zero.
    schedule = optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(20 * (step + 1) / who.steps, 1 - step / who.steps)
    )
    start = time.perf_counter()
    for _ in range(who.steps):
        optimizer.zero_grad()
        loss_of(model, images[torch.randperm(len(images))[:BATCH]]).backward()
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - start

    entropy = nn.functional.binary_cross_entropy(images, images, reduction="sum") / len(images)
    return (loss_of(model, images) - entropy).item(), seconds


def tune(who: Contender, images: Tensor, seed: int) -> dict[str, Any]:
    def loss(options: dict[str, Any]) -> float:
        found, _ = train(who, options, images, seed)
        print(f"{who.name:6} loss {found:.3f} with {options}", flush=True)
        return found if math.isfinite(found) else math.inf

    points = itertools.product(*who.grid.values())
    return min((dict(zip(who.grid, point, strict=True)) for point in points), key=loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tune", action="store_true", help="search both grids first")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    images = torch.tensor(load_digits().data / 16, dtype=torch.float32)

    for who in (ADAM, KFAC):
        options = tune(who, images, arguments.seed) if arguments.tune else who.best
        loss, seconds = train(who, options, images, arguments.seed)
        print(
            f"{who.name:6} loss {loss:.3f} after {who.steps} steps, in {seconds:.1f} s: {options}"
        )


if __name__ == "__main__":
    main()

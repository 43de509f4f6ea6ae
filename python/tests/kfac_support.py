"""What the tests of K-FAC share."""

import torch
from torch import nn
from torch.nn import functional

import surefoot.torch as optim
from support import snapshot

DAMPING = 0.01
# The first step is then minus the preconditioned gradient.
PLAIN = dict(lr=1.0, damping=DAMPING, kl_clip=None)
FACTORS = ("input_factor", "output_factor")


def noise(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def seeded(make, dtype=torch.float64):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make().to(dtype)


def mlp(dtype=torch.float64, inplace=False):
    return seeded(lambda: nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace), nn.Linear(7, 3)), dtype)


def conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(3, 5)


def loss_of(output):
    return (output - 1).square().mean()


def train(model, optimizer, steps, shape=(8, 5)):
    for step in steps:
        optimizer.zero_grad()
        x = noise(*shape, seed=step, dtype=next(model.parameters()).dtype)
        optimizer.scale(loss_of(model(x))).backward()
        optimizer.step()
    return snapshot(optimizer)


def after(backward, model=None, **options):
    """Weights and state after one step on the gradients that `backward` leaves."""
    model = mlp() if model is None else model
    optimizer = optim.KFAC(model, **options)
    backward(model, optimizer)
    optimizer.step()
    return snapshot(optimizer)


def usual(model, _):
    loss_of(model(noise(8, 5))).backward()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)


def explicit_step(inputs, grads, examples):
    """The step of [weight, bias], from rows of inputs and output gradients, which set the unit."""
    inputs = functional.pad(inputs, (0, 1), value=1.0)
    grads = grads / (examples * grads.square().sum()).sqrt()
    a, s = inputs.T @ inputs / len(inputs), grads.T @ grads * examples
    split = (a.diag().mean() / s.diag().mean()).sqrt()
    a.diagonal().add_(DAMPING**0.5 * split)
    s.diagonal().add_(DAMPING**0.5 / split)
    return torch.linalg.solve(torch.kron(s, a), (grads.T @ inputs).flatten()).view(len(s), -1)

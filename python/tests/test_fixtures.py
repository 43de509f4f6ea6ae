"""What earlier releases saved from PyTorch, and every later one must load.

Never rewrite a fixture, nor change its run: `docs/checkpoints.md` says how to add to them.
"""

import copy
import os
from pathlib import Path

import pytest
import torch

import surefoot.torch as optim
from support import assert_same
from surefoot import Guard

FOLDER = Path(__file__).parent / "fixtures" / "v1"
SHAPES = {"embedding": (4, 3), "weight": (3, 4), "bias": (3,)}
# A later release may round differently, so a result may be off by this much of the way to it.
TOLERANCE = 1e-3


def adamw(named):
    groups = [{"params": named[:2]}, {"params": named[2:], "weight_decay": 0.0}]
    return optim.AdamW(groups, 0.03, rounding="master", guard=Guard(loss_scale="dynamic"))


def muon(named):
    return optim.Muon([{"params": named[1:]}, {"params": named[:1], "use_muon": False}], 0.03)


def lean(named):
    return optim.AdamW(named, 0.03, rounding="split", state_dtype="8bit")


RUNS = {
    "adamw-bf16-guard": (adamw, torch.bfloat16),
    "muon": (muon, torch.float32),
    "8bit-split": (lean, torch.bfloat16),
}


def numbers(step, shape):
    index = torch.arange(torch.Size(shape).numel()).view(shape)
    return ((index + 3 * step + 1) ** 2 * 37 % 101 - 50) / 64


def build(name, weights):
    make, dtype = RUNS[name]
    named = [
        (key, torch.nn.Parameter(value.to(dtype, copy=True))) for key, value in weights.items()
    ]
    optimizer = make(named)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.875)
    return dict(named), optimizer, scheduler


def train(params, optimizer, scheduler, steps):
    for step in steps:
        scale = optimizer.scale(torch.tensor(torch.inf if optimizer.guard and step == 2 else 1.0))
        for param in params.values():
            param.grad = (scale * numbers(step, param.shape)).to(param.dtype)
        optimizer.step()
        scheduler.step()
    exact = (optimizer.state[param].get("master", param) for param in params.values())
    return torch.cat([it.detach().flatten() for it in exact])


def record(name):
    params, optimizer, scheduler = build(name, {key: numbers(0, it) for key, it in SHAPES.items()})
    start = train(params, optimizer, scheduler, range(1, 6))
    optimizer.save(FOLDER / f"{name}.safetensors")
    weights = {key: param.detach() for key, param in params.items()}
    saved = copy.deepcopy({"weights": weights, "optimizer": optimizer.state_dict(), "start": start})
    saved["result"] = train(params, optimizer, scheduler, range(6, 10))
    torch.save(saved, FOLDER / f"{name}.pt")


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("form", ["state dict", "checkpoint"])
def test_it_loads_whole_and_continues_to_its_result(name, form):
    if "SUREFOOT_ADD_FIXTURES" in os.environ and not any(FOLDER.glob(f"{name}.*")):
        record(name)
    saved = torch.load(FOLDER / f"{name}.pt", weights_only=True)
    params, optimizer, scheduler = build(name, saved["weights"])
    if form == "state dict":
        optimizer.load_state_dict(saved["optimizer"])
    else:
        optimizer.load(FOLDER / f"{name}.safetensors")

    loaded = optimizer.state_dict()
    for key, old in saved["optimizer"]["state"].items():
        # Counters have become tensors.
        new = loaded["state"].pop(key)
        is_counter = {name for name in old if not torch.is_tensor(old[name])}
        assert_same(new | {name: type(old[name])(new[name]) for name in is_counter}, old)
    assert not loaded["state"]
    for new, old in zip(loaded["param_groups"], saved["optimizer"]["param_groups"], strict=True):
        assert (new["lr"], new.get("guard_counters")) == (old["lr"], old.get("guard_counters"))
    miss = train(params, optimizer, scheduler, range(6, 10)) - saved["result"]
    assert miss.norm() < TOLERANCE * (saved["result"] - saved["start"]).norm()

"""Distributed checkpoints of version 1, which open by the steps that the changelog gives.

The fixture holds what version 1's `get_state_dict` gave. Never rewrite it, nor change its runs.
"""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import surefoot.torch as optim

FIXTURE = Path(__file__).parent / "fixtures" / "v1" / "distributed.pt"

# How each optimizer is built to resume, and whether it needs a partial load.
RUNS = {
    "adamw": (lambda model: optim.AdamW(model.parameters()), False),
    "qhadamw": (lambda model: optim.QHAdamW(model.parameters()), False),
    "muon": (optim.Muon.for_model, False),
    "soap": (lambda model: optim.SOAP(model.parameters(), max_precondition_dim=10_000), False),
    "schedule-free": (lambda model: optim.AdamWScheduleFree(model.parameters()), True),
    "kfac": (optim.KFAC, True),
}


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        inputs = (torch.arange(24.0).view(8, 3) ** 2 + step).sin()
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def contents(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", RUNS)
def test_it_continues_to_its_result(name, tmp_path):
    saved, (make, is_partial) = torch.load(FIXTURE, weights_only=True)[name], RUNS[name]
    dcp.save(saved["contents"], checkpoint_id=tmp_path)

    optimizer = make(model := network())
    loaded = contents(model, optimizer)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=is_partial)
    dcp.load(loaded, checkpoint_id=tmp_path, planner=planner)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    miss = train(model, optimizer, range(4, 8)) - saved["result"]
    assert miss.norm() < 1e-3 * (saved["result"] - saved["start"]).norm()

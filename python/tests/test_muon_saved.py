"""A run of `Muon.for_model` resumes, with the routing, decay and rates that it had.

The fixtures are what version 1 saved after `train(*build(name), range(3))`, with that version's
result of `range(3, 6)`. Never rewrite them.
"""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import surefoot.torch as optim
from support import assert_same, set_grads, snapshot, through_a_file

FOLDER = Path(__file__).parent / "fixtures" / "v1"
# Version 1 orthogonalised the depthwise kernel of the second.
NAMES = ["for-model", "for-model-depthwise"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def build(name, **options):
    layers = [nn.Embedding(3, 2), nn.Linear(2, 2), nn.LayerNorm(2)]
    if name.endswith("depthwise"):
        layers.append(nn.Conv1d(2, 2, 2, groups=2))
    model = nn.Sequential(*layers, nn.Linear(2, 3))
    for param in model.parameters():
        nn.init.ones_(param)
    optimizer = optim.Muon.for_model(model, **dict(lr=0.02, adamw_lr=3e-3) | options)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.75**step)


def train(model, optimizer, scheduler, steps):
    for step in steps:
        set_grads(list(model.parameters()), step)
        optimizer.step()
        scheduler.step()
    return torch.cat([it.detach().flatten() for it in model.parameters()])


def load(form, model, optimizer, stem):
    if form == "state dict":
        optimizer.load_state_dict(torch.load(f"{stem}.pt", weights_only=True)["optimizer"])
    elif form == "checkpoint":
        optimizer.load(f"{stem}.safetensors")
    else:
        template = get_optimizer_state_dict(model, optimizer)
        checkpoint.load(template, checkpoint_id=stem)
        set_optimizer_state_dict(model, optimizer, template)


def save(model, optimizer, scheduler, stem):
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(saved | {"scheduler": scheduler.state_dict()}, f"{stem}.pt")
    optimizer.save(f"{stem}.safetensors")
    checkpoint.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=stem)


every_form = pytest.mark.parametrize("form", ["state dict", "checkpoint", "distributed"])


@every_form
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("with_scheduler", [True, False])
def test_version_1_continues(name, form, with_scheduler, tmp_path):
    saved = torch.load(FOLDER / f"{name}.pt", weights_only=True)
    model, optimizer, scheduler = build(name)
    if form == "distributed":
        # The fixture holds what `get_optimizer_state_dict` gave.
        checkpoint.save(saved["distributed"], checkpoint_id=tmp_path / "old")
    if form != "distributed":
        load(form, model, optimizer, FOLDER / name)
    elif name == "for-model":
        load(form, model, optimizer, tmp_path / "old")
    else:
        # A template has the slots of today's routing.
        dcp_to_torch_save(tmp_path / "old", tmp_path / "old.pt")
        optimizer.load_state_dict(torch.load(tmp_path / "old.pt"))
    model.load_state_dict(saved["model"])
    if with_scheduler:
        scheduler.load_state_dict(saved["scheduler"])
    else:
        scheduler.last_epoch = 3
    found = train(model, optimizer, scheduler, range(3, 6))
    torch.testing.assert_close(found, saved["result"], rtol=0, atol=1e-6)


@every_form
def test_resume_is_exact_whatever_the_new_optimizer_was_given(form, tmp_path):
    steady = build(NAMES[1], weight_decay=0.5)
    train(*steady, range(3))
    save(*steady, tmp_path / "run")
    model, optimizer, scheduler = build(NAMES[1], lr=0.5, adamw_lr=0.25, weight_decay=0.0)
    load(form, model, optimizer, tmp_path / "run")
    model.load_state_dict(steady[0].state_dict())
    scheduler.load_state_dict(steady[2].state_dict())
    for key in ("param_names", "lr", "base_lr", "adamw_lr", "weight_decay", "surefoot_algorithm"):
        found, expected = ([it[key] for it in run.param_groups] for run in (optimizer, steady[1]))
        assert found == expected
    assert_same(train(model, optimizer, scheduler, range(3, 6)), train(*steady, range(3, 6)))


def test_a_refused_state_dict_leaves_the_routing():
    saved = torch.load(FOLDER / f"{NAMES[1]}.pt", weights_only=True)["optimizer"]
    saved["state"][0]["momentum_buffer"] = torch.zeros(7)
    _, optimizer, _ = run = build(NAMES[1])
    train(*run, [0])
    before, groups = snapshot(optimizer), through_a_file(optimizer.state_dict())["param_groups"]
    with pytest.raises(ValueError, match="momentum_buffer"):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


def test_a_pickle_of_version_1_finds_its_class():
    assert pickle.loads(b"csurefoot.torch._matrix\nMuon\n.") is optim.Muon

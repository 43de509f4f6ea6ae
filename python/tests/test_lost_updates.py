"""Ordinary changes around an optimizer, none of which may lose an update or a saved value."""

import collections
import enum
import os
import stat

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)

import surefoot.torch as optim
from support import (
    any_method,
    assert_same,
    parameter,
    params_of,
    run,
    set_grads,
    snapshot,
    through_a_file,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_a_new_optimizer_for_each_round_of_federated_averaging():
    weight = nn.Parameter(torch.ones(10_000, dtype=torch.bfloat16))
    for _ in range(200):
        weight.grad = (1 + 0.3 * torch.randn(10_000)).bfloat16()
        (optimizer := optim.SGD([weight], lr=5e-4)).step()
    assert (weight == 1).float().mean() < 0.01
    assert weight.float().mean().item() == pytest.approx(0.9, abs=2e-3)
    assert "stream" not in optimizer.state[weight]


def test_schedule_free_goes_on_from_weights_that_were_loaded_in_eval_mode():
    optimizer = optim.AdamWScheduleFree(params := weights(), lr=0.01)
    run(optimizer, range(5))
    optimizer.eval()
    params[0].data.fill_(7)
    optimizer.train()
    assert (params[0] == 7).all()
    run(optimizer, range(3))
    optimizer.eval()
    assert (params[0] - 7).abs().max() < 0.05


@pytest.mark.parametrize("is_evaluating", [False, True])
def test_schedule_free_resumes_exactly_through_distributed_checkpoint(is_evaluating, tmp_path):
    def new():
        model = nn.ParameterList(weights())
        return model, optim.AdamWScheduleFree(model.parameters(), lr=0.01)

    def both(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    (model, optimizer), (copy, resumed) = new(), new()
    run(optimizer, range(5))
    if is_evaluating:
        optimizer.eval()
    checkpoint.save(both(model, optimizer), checkpoint_id=tmp_path)
    checkpoint.load(saved := both(copy, resumed), checkpoint_id=tmp_path)
    set_state_dict(
        copy, resumed, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    for each in (optimizer, resumed):
        each.train()
        run(each, range(5, 8))
    assert_same(snapshot(resumed), snapshot(optimizer))


@any_method
def test_making_a_template_changes_no_count_weight_or_option(make):
    model = nn.ParameterList(weights())
    optimizer = make(model.parameters(), weight_decay=0.1)
    untouched = make(weights(), weight_decay=0.1)
    get_optimizer_state_dict(model, optimizer)
    assert_same(params_of(optimizer), weights())
    assert optimizer.state_dict()["param_groups"] == untouched.state_dict()["param_groups"]
    assert_same(run(optimizer, range(3)), run(untouched, range(3)))


def test_adams_first_step_after_a_template_is_whole():
    model = nn.ParameterList([parameter([0.0])])
    get_optimizer_state_dict(model, optimizer := optim.Adam(model.parameters(), lr=1))
    model[0].grad = torch.ones(1)
    optimizer.step()
    assert model[0].item() == pytest.approx(-1)


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_save_keeps_a_link_a_mode_and_plain_values(tmp_path):
    optimizer = optim.AdamW([("w", weight := parameter([1.0], [1.0]))])
    optimizer.step()
    own = {"count": 3, "label": "é", "best": (1.5, None), "seen": {2: [True]}}
    optimizer.state[weight].update(own)
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to("target")
    optimizer.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    (resumed := optim.AdamW([("w", weight)])).load(target)
    assert {key: resumed.state[weight][key] for key in own} == own


@pytest.mark.parametrize("cls", [optim.SOAP, optim.Shampoo, optim.Kron])
@pytest.mark.parametrize("option", ["block_size", "max_precondition_dim", "merge_dims"])
def test_a_layout_option_cannot_change_in_mid_run(cls, option):
    run(optimizer := cls(params := weights()), range(2))
    group, before = optimizer.param_groups[0], snapshot(optimizer)["weights"]
    group[option] = not group[option] if option == "merge_dims" else 3
    with pytest.raises(ValueError, match=option):
        optimizer.step()
    assert_same(params, before)


@pytest.mark.parametrize("cls", [optim.SOAP, optim.Shampoo, optim.Kron])
def test_by_default_the_factors_are_in_proportion_to_their_weight(cls):
    [weight] = run(optimizer := cls(weights(shapes=[(9999, 16)])), range(2))
    state = [it for it in optimizer.state[weight].values() if torch.is_tensor(it)]
    assert sum(it.numel() for it in state) < 4 * weight.numel()


@any_method
def test_flushing_denormals_changes_no_bit(make):
    def train(flushes):
        params = [nn.Parameter(1e-39 * it.detach()) for it in weights(shapes=[(300, 70), (9,)])]
        optimizer = make(params)
        for step in range(3):
            set_grads(params, step)
            params[0].grad *= 1e-39
            torch.set_flush_denormal(flushes)
            optimizer.step()
            # The caller's own mode is back.
            assert (torch.tensor(1e-30) * 1e-10 == 0) == flushes
            torch.set_flush_denormal(False)
        return snapshot(optimizer)

    if not torch.set_flush_denormal(False):
        pytest.skip("this CPU cannot")
    try:
        assert_same(train(flushes=True), train(flushes=False))
    finally:
        torch.set_flush_denormal(False)


@any_method
def test_a_linear_one_cycle_runs_to_its_end(make, tmp_path):
    optimizer = make([(str(index), it) for index, it in enumerate(weights())])
    schedule = optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, total_steps=10, anneal_strategy="linear", cycle_momentum=False
    )
    for step in range(10):
        run(optimizer, [step])
        schedule.step()
    # Its last call goes on down the line, to a rate that no step uses.
    assert optimizer.param_groups[0]["lr"] < 0
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.save(tmp_path / "saved")
    optimizer.param_groups[0]["lr"] = -1.9e-19
    before = snapshot(optimizer)["weights"]
    torch.testing.assert_close(run(optimizer, [10]), before, rtol=0, atol=1e-2)


class Float(float):
    """As ruamel.yaml reads a number."""


class Search(str, enum.Enum):
    WOLFE = "strong_wolfe"


def test_a_configuration_librarys_types_are_stored_as_plain_values():
    betas = collections.UserList([Float(0.9), np.float32(0.5)])
    groups = [{"params": weights(), "weight_decay": Float(0.1)}]
    adamw = optim.AdamW(groups, lr=Float(0.1), betas=betas, seed=np.int64(3))
    [group] = through_a_file(adamw.state_dict())["param_groups"]
    assert (group["lr"], group["betas"], group["seed"]) == (0.1, (0.9, 0.5), 3)

    options = dict(lr=Float(1), max_iter=np.int64(3), line_search_fn=Search.WOLFE)
    lbfgs = optim.LBFGS(weights(), bounds=(Float(-9), None), **options)
    [group] = through_a_file(lbfgs.state_dict())["param_groups"]
    assert {key: group[key] for key in options} == options

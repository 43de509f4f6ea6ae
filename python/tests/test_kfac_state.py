"""Saving and loading K-FAC, whose state depends on the form of each layer."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import surefoot
import surefoot.torch as optim
from kfac_support import conv1d, loss_of, mlp, noise, seeded, train, usual
from support import assert_same, snapshot, through_a_file

pytestmark = pytest.mark.filterwarnings("error:KFAC", "ignore:torch.distributed is")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resume_is_exact(dtype):
    periods = dict(factor_frequency=2, precondition_frequency=3, precondition_warmup=1)
    new = partial(optim.KFAC, block_size=4, guard=surefoot.Guard(loss_scale="dynamic"), **periods)
    model = mlp(dtype)
    train(model, optimizer := new(model), range(4))
    loaded = mlp(dtype)
    loaded.load_state_dict(model.state_dict())
    resumed = new(loaded)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    copies = [(loaded, resumed), copy.deepcopy((model, optimizer))]
    expected = train(model, optimizer, range(4, 9))
    assert expected["state"][0]["observations"] == 5
    for pair in copies:
        assert_same(train(*pair, range(4, 9)), expected)


def test_distributed_checkpoint_finds_every_slot_before_any_pass():
    def outline(model, steps):
        train(model, optimizer := optim.KFAC(model), steps)
        state = get_optimizer_state_dict(model, optimizer)["state"]
        return {(n, k): getattr(v, "shape", ()) for n, it in state.items() for k, v in it.items()}

    assert outline(mlp(), []) == outline(mlp(), [0])


def test_pytorchs_state_is_refused():
    model = mlp()
    with pytest.raises(ValueError, match="not saved by KFAC"):
        optim.KFAC(model).load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "optimizer"


def by_state_dict(old, new, _):
    new.load_state_dict(through_a_file(old.state_dict()))


def by_file(old, new, path):
    old.save(path)
    new.load(path)


def by_distributed_state_dict(old, new, path, on_disk=False):
    saved = get_optimizer_state_dict(old._model, old)
    if on_disk:
        checkpoint.save(saved, checkpoint_id=path)
        checkpoint.load(saved := get_optimizer_state_dict(new._model, new), checkpoint_id=path)
    # A bias that has always been frozen has no state.
    set_optimizer_state_dict(new._model, new, saved, options=StateDictOptions(strict=False))


def frozen_or_thawed(is_frozen, block_size):
    """A run whose first bias has just been frozen or thawed, and a new optimizer of its model."""
    (model := mlp())[0].bias.requires_grad_(is_frozen)
    train(model, old := optim.KFAC(model, block_size=block_size), range(2))
    model.zero_grad()
    model[0].bias.requires_grad_(not is_frozen)
    return old, optim.KFAC(copy.deepcopy(model), block_size=block_size)


def assert_go_on_alike(old, new):
    found, expected = (train(it._model, it, range(2, 5)) for it in (new, old))
    assert_same(found["weights"], expected["weights"])
    assert_same(found["state"][0], expected["state"][0])


# The layer has 5 inputs. In blocks of 3, its factors have the same shape with a bias and without.
@pytest.mark.parametrize("block_size", [None, 3, 5])
@pytest.mark.parametrize("is_frozen", [True, False])
@pytest.mark.parametrize("hand_over", [by_state_dict, by_file, by_distributed_state_dict])
def test_the_saved_state_says_whether_a_bias_is_in_its_layer(
    hand_over, is_frozen, block_size, path
):
    old, new = frozen_or_thawed(is_frozen, block_size)
    hand_over(old, new, path)
    assert new.state_dict()["state"][0]["has_bias"] == is_frozen
    assert_go_on_alike(old, new)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_distributed_checkpoint_is_followed_if_its_template_fits(is_frozen, tmp_path):
    def hand_over(old, new, name):
        train(old._model, old, [9])
        new._model.load_state_dict(old._model.state_dict())
        by_distributed_state_dict(old, new, tmp_path / name, on_disk=True)
        assert_go_on_alike(old, new)

    hand_over(*frozen_or_thawed(is_frozen, 3), "same shapes")
    old, new = frozen_or_thawed(is_frozen, None)
    with pytest.raises(checkpoint.CheckpointException, match="Size mismatch"):
        hand_over(old, new, "other shapes")
    (model := mlp())[0].bias.requires_grad_(is_frozen)
    new = optim.KFAC(model, block_size=None)
    model[0].bias.requires_grad_(not is_frozen)
    hand_over(old, new, "as the manual advises")


def test_state_from_before_the_first_step_brings_back_the_optimizers_own_choice():
    old, new = frozen_or_thawed(True, 3)
    twin, start = optim.KFAC(copy.deepcopy(new._model), block_size=3), new.state_dict()
    new.load_state_dict(old.state_dict())
    new.load_state_dict(start)
    assert_go_on_alike(twin, new)


def test_a_load_drops_just_the_observations_of_another_form():
    old, new = frozen_or_thawed(True, 3)
    usual(new._model, new)
    new.load_state_dict(old.state_dict())
    new.step()
    assert [new.state[new._model[at].weight]["observations"] for at in (0, 2)] == [2, 3]


def trained(model, **options):
    train(model, optimizer := optim.KFAC(model, **options), range(2))
    return optimizer


@pytest.mark.parametrize("hand_over", [by_state_dict, by_file])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_factor": noise(1, 7, 7)}, r'"input_factor" has shape \[1, 7, 7\], not \[1, 8, 8'),
        ({"output_inverse": noise(3, 3)}, r'"output_inverse" has shape \[3, 3\], not \[1, 3, 3'),
        ({"input_inverse": None}, "needs.*input_inverse"),
        ({"has_bias": 0.0}, r'"input_factor" has shape \[1, 8, 8\], not \[1, 7, 7'),
        ({"has_bias": 0.5}, '"has_bias" is 0.5'),
        ({"transposed": 1.0}, '"transposed" is 1.0'),
    ],
)
def test_factors_that_do_not_fit_are_refused_and_change_nothing(change, message, hand_over, path):
    old, _ = frozen_or_thawed(False, None)
    old.state[old._model[2].weight].update(change)
    new, twin = trained(mlp(), lr=0.125), trained(mlp(), lr=0.125)
    with pytest.raises(ValueError, match=f'"2.weight".*{message}'):
        hand_over(old, new, path)
    assert_same(snapshot(new), snapshot(twin))
    assert_go_on_alike(twin, new)


@pytest.mark.parametrize("hand_over", [by_state_dict, by_file])
def test_a_layer_without_a_bias_refuses_the_factors_of_one_with(hand_over, path):
    layer, bare = (seeded(partial(nn.Linear, 5, 3, bias=it)) for it in (True, False))
    old = optim.KFAC(layer, block_size=3)
    loss_of(layer(noise(8, 5))).backward()
    layer.bias.grad = None
    old.step()
    for key in ("params", "param_names"):
        old.param_groups[0][key].pop()
    with pytest.raises(ValueError, match=r'"weight".*"has_bias" is 1\.0'):
        hand_over(old, optim.KFAC(bare, block_size=3), path)


@pytest.mark.parametrize("hand_over", [by_state_dict, by_file])
@pytest.mark.parametrize("make", [conv1d, partial(nn.Conv2d, 2, 3, 2)])
def test_the_factors_of_other_kinds_of_layer_fit(make, hand_over, path):
    train(model := seeded(make), old := optim.KFAC(model, block_size=4), [0], (2, 4, 5))
    hand_over(old, new := optim.KFAC(twin := copy.deepcopy(model)), path)
    assert_same(train(twin, new, [1], (2, 4, 5)), train(model, old, [1], (2, 4, 5)))


def test_factors_are_cast_like_other_state_and_are_never_bfloat16():
    old = trained(mlp())
    new = optim.KFAC(model := mlp(torch.bfloat16))
    old.param_groups[0]["state_dtype"] = "bfloat16"
    new.load_state_dict(old.state_dict())
    saved, loaded = (it.state_dict()["state"][0] for it in (old, new))
    assert_same(loaded["exp_avg"], saved["exp_avg"].bfloat16())
    for name in ("input_factor", "output_factor", "input_inverse", "output_inverse"):
        assert_same(loaded[name], saved[name].float())
    assert train(model, new, [2])["state"][0]["observations"] == 3


@pytest.mark.parametrize("hand_over", [by_state_dict, by_file])
def test_a_layer_that_was_excluded_starts_its_factors(hand_over, path):
    model = mlp()
    hand_over(trained(model, exclude=[model[0]]), new := optim.KFAC(model), path)
    with pytest.warns(UserWarning, match='no call of the layer "0"'):
        new.step()
    assert [train(model, new, [2 + at])["state"][0]["observations"] for at in (0, 1)] == [1, 2]

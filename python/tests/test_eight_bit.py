"""Moments in 8 bits, and split weights."""

import itertools

import pytest
import torch
from torch import nn

import surefoot.torch as optim
from support import any_method, assert_same, every_method, params_of, run, through_a_file, weights

SHAPE = (32, 512)
ROWS = [(6, 200), (3, 4, 5), (11,)]


def noise(step):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(step))


def spiked(size, at=100):
    return lambda step: noise(step) + (step == at) * size * (noise(-1) > 2.33)


GRADIENTS = {
    "plain": noise,
    "tiny": lambda step: 1e-8 * noise(step),
    "uneven": lambda step: noise(step) * torch.logspace(0, -3, 128).repeat(4),
    "fading": lambda step: noise(step) * 0.97**step,
    "mostly zero": lambda step: noise(step) * (noise(-step - 1) > 1.64),
    "spike": spiked(1e4),
}


def steps(cls, gradient, state_dtype, count=400, **options):
    """The root mean square of all steps, and the largest."""
    param = nn.Parameter(torch.zeros(SHAPE))
    optimizer = cls([param], lr=1.0, state_dtype=state_dtype, **options)
    squares, largest = 0.0, 0.0
    for step in range(count):
        param.grad = gradient(step)
        param.data.zero_()
        optimizer.step()
        squares += param.data.square().mean().item() / count
        largest = max(largest, param.data.abs().max().item())
    return squares**0.5, largest


@pytest.mark.parametrize("name", GRADIENTS)
def test_adamws_steps_keep_their_size(name):
    wide, narrow = (steps(optim.AdamW, GRADIENTS[name], it) for it in (None, "8bit"))
    assert narrow[0] == pytest.approx(wide[0], rel=0.1)
    assert narrow[1] < 2 * wide[1]


@every_method
@pytest.mark.parametrize("size", [1e4, 1e7, 1e12, 1e30])
def test_no_spike_makes_a_long_step(make, size):
    wide, narrow = (steps(make, spiked(size, 5), it, 19) for it in (None, "8bit"))
    assert narrow[1] < 2 * wide[1]


def test_adamws_state_is_about_two_bytes():
    params = weights(torch.bfloat16, [(768, 768), (768,), (1 << 16,)])
    run(optimizer := optim.AdamW(params, state_dtype="8bit"), [0])
    size = sum(it.nbytes for entry in optimizer.state.values() for it in entry.values())
    assert size < 2.05 * sum(param.numel() for param in params)


@any_method
def test_a_state_dict_resumes_exactly(make):
    lean = {"state_dtype": "8bit", "rounding": "split"}
    steady = make(weights(torch.bfloat16, ROWS), **lean)
    params = [nn.Parameter(it.detach().clone()) for it in run(steady, range(3))]
    resumed = make(params, **lean)
    resumed.load_state_dict(through_a_file(steady.state_dict()))
    assert_same(run(resumed, range(3, 6)), run(steady, range(3, 6)))


def layout(optimizer):
    entries = (optimizer.state[param] for param in params_of(optimizer))
    return [{name: (it.dtype, it.shape) for name, it in entry.items()} for entry in entries]


@pytest.mark.parametrize("way", ["state dict", "file", "option"])
@pytest.mark.parametrize(
    ("old", "new"),
    [*itertools.permutations([torch.float32, torch.bfloat16, "8bit"], 2), ("8bit", None)],
)
def test_a_run_changes_over_to_another_width(way, old, new, tmp_path):
    def make(state_dtype):
        named = [(str(index), it) for index, it in enumerate(weights(shapes=ROWS))]
        return optim.AdamW(named, state_dtype=state_dtype)

    steady, changed, fresh = make(old), make(old if way == "option" else new), make(new)
    start = [it.detach().clone() for it in run(steady, range(9))]
    run(changed, range(9))
    run(fresh, [0])
    for param, value in zip(params_of(changed), start, strict=True):
        param.data.copy_(value)
    if way == "option":
        changed.param_groups[0]["state_dtype"] = new
    elif way == "file":
        steady.save(tmp_path / "saved")
        changed.load(tmp_path / "saved")
    else:
        changed.load_state_dict(steady.state_dict())
    assert way == "option" or layout(changed) == layout(fresh)
    for found, expected, before in zip(run(changed, [9]), run(steady, [9]), start, strict=True):
        assert (found - expected).norm() < 0.1 * (expected - before).norm()
    assert layout(changed) == layout(fresh)


def test_torchs_state_and_a_master_copy_change_over_to_the_lean_form():
    params = weights(torch.bfloat16, ROWS)
    lean = optim.AdamW(params, state_dtype="8bit", rounding="split")
    for old in (torch.optim.AdamW(params), optim.AdamW(params, rounding="master")):
        run(old, range(2))
        lean.load_state_dict(old.state_dict())
        run(lean, [2])
        assert lean.state[params[0]]["step"] == 3
        assert {it.itemsize for it in lean.state[params[0]].values() if it.ndim} == {1}


def test_a_moment_that_the_user_resets_is_taken_in():
    zeroed, replaced = (optim.AdamW(weights(shapes=ROWS), state_dtype="8bit") for _ in range(2))
    [own, theirs] = [it.state[run(it, range(3))[0]] for it in (zeroed, replaced)]
    own["exp_avg_8bit"].zero_()
    theirs["exp_avg"] = torch.zeros(ROWS[0])
    assert_same(run(replaced, [3]), run(zeroed, [3]))
    assert own.keys() == theirs.keys()


@pytest.mark.parametrize("name", ["exp_avg_8bit", "exp_avg_scales"])
def test_damaged_state_is_refused(name):
    run(optimizer := optim.AdamW(weights(shapes=ROWS), state_dtype="8bit"), [0])
    saved = through_a_file(optimizer.state_dict())
    saved["state"][0][name] = saved["state"][0][name][1:]
    for state_dtype in (None, "8bit"):
        with pytest.raises(ValueError, match='parameter "0"'):
            optim.AdamW(weights(shapes=ROWS), state_dtype=state_dtype).load_state_dict(saved)


def test_the_order_in_memory_changes_no_bit(tmp_path):
    results = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        values = weights(torch.bfloat16, [(5, 30, 3, 3)])[0].detach()
        param = nn.Parameter(values.to(memory_format=memory_format))
        optimizer = optim.AdamW([("w", param)], state_dtype="8bit", rounding="split")
        run(optimizer, range(2))
        optimizer.save(tmp_path / "saved")
        optimizer.load(tmp_path / "saved")
        results.append((run(optimizer, [2]), optimizer.state[param]))
    assert_same(*results)


@pytest.mark.parametrize("shape", [(5, 200), (1 << 16,)])
def test_sparse_gradients_of_single_elements(shape):
    def trained(state_dtype):
        param = nn.Parameter(torch.zeros(shape))
        optimizer = optim.SparseAdam([param], state_dtype=state_dtype)
        for step in range(4):
            values = torch.randn(shape, generator=torch.Generator().manual_seed(step))
            param.grad = (values * (values.abs() > 1)).to_sparse()
            optimizer.step()
        return param.detach()

    wide, narrow = trained(None), trained("8bit")
    assert_same(narrow == 0, wide == 0)
    assert (narrow - wide).norm() < 0.1 * wide.norm()


def test_bytes_are_no_weights():
    param = nn.Parameter(torch.zeros(3))
    optimizer, param.grad = optim.SGD([param]), torch.zeros(3)
    param.requires_grad_(False).data = torch.zeros(3, dtype=torch.int8)
    with pytest.raises(TypeError, match=r"torch\.int8"):
        optimizer.step()

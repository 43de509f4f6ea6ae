"""The guard, `step_together` and `clip_grad_norm_`."""

import copy
from math import inf, nan

import numpy as np
import pytest
import torch

import surefoot.torch as optim
from support import (
    assert_same,
    every_method,
    parameter,
    run,
    set_grads,
    snapshot,
    through_a_file,
    weights,
)
from surefoot import Guard


def descend(*grads, guard, **options):
    """One plain step from zero. Returns the report and the gradients that took effect."""
    params = [parameter([0.0] * len(grad), grad) for grad in grads]
    optimizer = optim.SGD(params, lr=1, guard=guard, **options)
    optimizer.scale(torch.ones(()))
    optimizer.step()
    return optimizer.last_step, [-value for param in params for value in param.tolist()]


def test_clips_by_the_joint_norm():
    report, applied = descend([3], [4], guard=Guard(max_norm=1))
    assert (report.grad_norm, report.skipped, report.nonfinite) == (5, False, [])
    assert [report.clip, *applied] == pytest.approx([0.2, 0.6, 0.8])


def test_without_a_guard_nothing_is_measured():
    assert descend([3], [4], guard=None) == (optim.Report(), [3, 4])


def test_the_norm_is_unscaled():
    report, applied = descend([384, 512], guard=Guard(max_norm=None, loss_scale=128))
    assert (report.grad_norm, applied) == (5, [3, 4])


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_no_square_leaves_the_range(size):
    report, _ = descend([size, -size], guard=Guard())
    assert report.grad_norm == pytest.approx(size * 2**0.5, rel=1e-6, abs=0)


def test_a_gradient_that_overflows_on_unscaling_is_skipped():
    report, applied = descend([torch.finfo().max], guard=Guard(loss_scale=0.5))
    assert (report.skipped, applied) == (True, [0])


def test_a_limit_of_zero_warns_and_leaves_only_decay():
    with pytest.warns(UserWarning, match="max_norm=None"):
        guard = Guard(max_norm=0)
    optimizer = optim.AdamW([weight := parameter([1.0], [1.0])], 0.5, weight_decay=1, guard=guard)
    optimizer.step()
    assert (weight.item(), optimizer.state[weight]["step"]) == (0.5, 1)


@pytest.mark.parametrize("grad", [None, [], [0.0, -0.0]])
def test_nothing_has_a_norm_of_zero(grad):
    optimizer = optim.SGD([parameter(grad or [], grad)], guard=Guard())
    optimizer.step()
    assert (optimizer.last_step.grad_norm, optimizer.last_step.clip) == (0, 1)


@pytest.mark.parametrize(
    "options",
    [
        *({"max_norm": value} for value in (-1, inf, nan)),
        *({"eps": value} for value in (0, inf)),
        *({"loss_scale": value} for value in (0, -1, inf, 1e-45, "auto")),
        {"nonfinite": "ignore"},
        {"max_skips": -1},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options)).replace("_", ".")):
        Guard(**options)


def test_numpy_numbers_do_not_reach_the_checkpoint():
    optimizer = optim.SGD(weights(), guard=Guard(np.float64(2), max_skips=np.int64(3)))
    assert through_a_file(optimizer.state_dict())["param_groups"][0]["guard"]["max_norm"] == 2


@every_method
@pytest.mark.parametrize("when", [0, 2])
@pytest.mark.parametrize("poison", [inf, nan])
def test_a_skipped_step_never_happened(make, when, poison):
    optimizer = make(params := weights(torch.bfloat16), guard=Guard(max_norm=None))
    run(optimizer, range(when))
    before = snapshot(optimizer)
    set_grads(params, 99)
    params[1].grad[3] = poison
    optimizer.step()
    assert optimizer.last_step == optim.Report(inf, 0, skipped=True, nonfinite=[1])
    assert_same(snapshot(optimizer), before)
    assert_same(run(optimizer, range(when, 4)), run(make(weights(torch.bfloat16)), range(4)))


@every_method
def test_gradients_are_never_changed(make):
    set_grads(params := weights(), 0)
    before = [param.grad.clone() for param in params]
    make(params, guard=Guard(max_norm=0.1), maximize=True, weight_decay=0.1).step()
    assert_same([param.grad for param in params], before)


def test_offenders_go_by_name_or_by_position_through_all_groups():
    good, bad = parameter([0.0], [1.0]), parameter([0.0], [nan])
    for params, expected in [
        ([("good", good), ("7", bad)], ["7"]),
        ([{"params": [good]}, {"params": [bad]}], [1]),
    ]:
        optimizer = optim.SGD(params, guard=Guard())
        optimizer.step()
        assert optimizer.last_step.nonfinite == expected


@pytest.mark.parametrize(
    ("guard", "skips"), [(Guard(nonfinite="raise"), 0), (Guard(max_skips=2), 2)]
)
def test_raises_when_told_to(guard, skips):
    optimizer = optim.Adam([("w", weight := parameter([1.0], [nan]))], guard=guard)
    for _ in range(skips):
        optimizer.step()
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(FloatingPointError, match='parameter "w"'):
        optimizer.step()
    assert (weight.item(), optimizer.state_dict()) == (1, before)


@pytest.mark.parametrize("step", [optim.SGD.step, optim.step_together])
def test_a_step_that_raises_leaves_no_stale_report(step):
    optimizer = optim.SGD([weight := parameter([1.0], [3.0])], guard=Guard(nonfinite="raise"))
    step(optimizer)
    assert optimizer.last_step.grad_norm == 3
    weight.grad[0] = nan
    with pytest.raises(FloatingPointError):
        step(optimizer)
    assert optimizer.last_step == optim.Report(skipped=True, nonfinite=[0])


def test_the_guard_can_be_replaced():
    optimizer = optim.SGD([parameter([0.0], [3.0])])
    assert optimizer.guard is None
    optimizer.guard = Guard(1)
    optimizer.add_param_group({"params": [parameter([0.0], [4.0])]})
    for guard, clip in [(Guard(1), 0.2), (Guard(2), 0.4), (None, None)]:
        optimizer.guard = guard
        optimizer.step()
        assert (optimizer.guard, optimizer.last_step.clip) == (guard, pytest.approx(clip))
    with pytest.raises(TypeError, match=r"surefoot\.Guard"):
        optimizer.guard = 1.0


def test_a_new_guard_keeps_the_counters_and_a_scale_of_the_same_kind():
    optimizer = optim.SGD([parameter([1.0], [nan])], guard=Guard())
    optimizer.step()
    optimizer.guard = Guard(loss_scale="dynamic")
    assert optimizer.loss_scale == 65536
    optimizer.scale(torch.ones(()))
    with pytest.raises(ValueError, match="between scale"):
        optimizer.guard = None
    optimizer.step()
    optimizer.guard = Guard(2, loss_scale="dynamic")
    assert optimizer.loss_scale == 32768
    assert optimizer.param_groups[0]["guard_counters"]["skipped"] == 2


def test_a_dynamic_scale_backs_off_until_f16_fits_and_is_saved():
    def make():
        weight = parameter([1.0], dtype=torch.float16)
        return weight, optim.SGD([weight], lr=0.125, guard=Guard(None, loss_scale="dynamic"))

    weight, optimizer = make()
    skips = []
    for _ in range(4):
        optimizer.zero_grad()
        optimizer.scale(4 * weight.float().sum()).backward()
        optimizer.step()
        skips.append(optimizer.last_step.skipped)
    assert (skips, optimizer.loss_scale, weight.item()) == ([True] * 3 + [False], 8192, 0.5)

    _, resumed = make()
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed.add_param_group({"params": weights()})
    assert resumed.loss_scale == 8192


def test_a_loss_scale_must_be_applied_before_each_step():
    weight = parameter([1.0])
    optimizer = optim.SGD([weight], lr=0.5, guard=Guard(None, loss_scale=8))
    optimizer.scale(weight.sum()).backward()
    optimizer.step()
    with pytest.raises(ValueError, match=r"scale\(loss\)"):
        optimizer.step()
    assert weight.item() == 0.5


def test_stepping_together_equals_one_optimizer_under_one_guard():
    params = weights()
    first, second = optim.AdamW(params[:1], guard=Guard()), optim.AdamW(params[1:])
    whole = optim.AdamW(weights(), guard=Guard())
    for step in range(3):
        set_grads(params, step)
        optim.step_together(first, second)
        assert_same(params, run(whole, [step]))
        assert first.last_step == second.last_step == whole.last_step
    assert whole.last_step.clip < 1


def test_optimizers_that_step_together_skip_and_back_off_together():
    guard = Guard(loss_scale="dynamic")
    good, bad = parameter([1.0], [1.0]), parameter([1.0], [nan])
    optimizers = [optim.Lion([good], guard=guard), optim.SGD([bad], guard=guard)]
    optimizers[1].scale(torch.ones(()))
    optim.step_together(*optimizers)
    assert good.item() == 1
    outcomes = [(it.last_step.skipped, it.last_step.nonfinite, it.loss_scale) for it in optimizers]
    assert outcomes == [(True, [], 32768), (True, [0], 32768)]


@pytest.mark.filterwarnings("error")
def test_hooks_and_schedulers_see_a_joint_step():
    params, seen = [parameter([0.0], [1.0]) for _ in range(2)], []
    optimizers = [optim.SGD([param], lr=1) for param in params]
    schedulers = [optim.lr_scheduler.StepLR(optimizer, 1) for optimizer in optimizers]
    for optimizer in optimizers:
        for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
            register(lambda *_: seen.append(sum(params).item()))
    optim.step_together(*optimizers)
    for scheduler in schedulers:
        scheduler.step()
    assert seen == [0, 0, -2, -2]


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (lambda own: optim.SGD(weights(), guard=Guard(2)), ValueError, "equal guards"),
        (lambda own: torch.optim.SGD(weights()), TypeError, "Surefoot's"),
    ],
)
def test_a_refused_joint_step_changes_nothing(second, error, message):
    first = optim.SGD([weight := parameter([1.0], [0.5])], lr=1, guard=Guard())
    with pytest.raises(error, match=message):
        optim.step_together(first, second([weight]))
    assert weight.item() == 1
    first.step()
    assert weight.item() == 0.5


@pytest.mark.parametrize("norm_type", [2, "inf", 1])
@pytest.mark.parametrize("max_norm", [0, 0.5, 100, inf])
def test_clipping_follows_torch(max_norm, norm_type):
    results = []
    for clip in (optim.clip_grad_norm_, torch.nn.utils.clip_grad_norm_):
        set_grads(params := weights(), 0)
        norm = clip(iter([*params, parameter([1.0])]), max_norm, norm_type)
        results.append([norm, *(param.grad for param in params)])
    torch.testing.assert_close(*results)


def test_clipping_where_torch_overflows():
    weight = parameter([0.0, 0.0], [3e30, 4e30])
    assert optim.clip_grad_norm_(weight, 1).item() == pytest.approx(5e30)
    assert weight.grad.tolist() == pytest.approx([0.6, 0.8])


def test_clipping_a_sparse_gradient():
    weight = parameter([0.0, 0.0])
    weight.grad = torch.tensor([0.0, 4.0]).to_sparse()
    assert optim.clip_grad_norm_(weight, 1).item() == 4
    assert weight.grad.to_dense().tolist() == pytest.approx([0, 1])


def test_clipping_does_not_spread_a_nan():
    good, bad = parameter([0.0], [5.0]), parameter([0.0], [nan])
    assert optim.clip_grad_norm_([good, bad], 1).item() == inf
    assert good.grad.item() == 5
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_([good, bad], 1, error_if_nonfinite=True)
    assert optim.clip_grad_norm_([], 1).item() == 0

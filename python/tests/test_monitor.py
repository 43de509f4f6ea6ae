"""Spikes, the report's norms, and the monitor."""

import math
import pickle
from xml.etree import ElementTree

import pytest
import torch
from torch import distributed, nn
from torch.distributed.tensor import Replicate, Shard, init_device_mesh

import surefoot.torch as optim
from ranks import SHAPES, give_grads, on_ranks, sharded, soap, whole
from support import any_method, assert_same, params_of, run, set_grads, through_a_file, weights
from surefoot import Guard

pytestmark = pytest.mark.filterwarnings("ignore:.*the step was skipped")
WATCH = Guard(max_norm=None, spike="skip")


def step(optimizer, seed, factor=1.0):
    """The factor multiplies the second gradient."""
    params = params_of(optimizer)
    give_grads(params, seed)
    params[1].grad *= factor
    optimizer.step()
    return optimizer.last_step


def test_two_spikes_are_caught_across_a_load(tmp_path):
    def make():
        return optim.AdamW(list(zip("abcd", weights(), strict=True)), guard=WATCH)

    first, by_dict, by_file = make(), make(), make()
    skips = [at for at in range(105) if step(first, at, 1e6 if at == 100 else 1).skipped]
    by_dict.load_state_dict(through_a_file(first.state_dict()))
    first.save(tmp_path / "saved")
    by_file.load(tmp_path / "saved")
    assert skips == [100]
    for optimizer in (first, by_dict, by_file):
        reports = {at: step(optimizer, at, 50 if at == 110 else 1) for at in range(105, 130)}
        assert [at for at, it in reports.items() if it.skipped] == [110]
        assert (reports[110].skip_reason, reports[110].spikes) == ("spike", ["b"])
        assert (
            optimizer.param_groups[0]["guard_counters"] == first.param_groups[0]["guard_counters"]
        )


def test_a_bad_choice_is_refused():
    with pytest.raises(ValueError, match="spike must be None, 'skip' or 'clip'"):
        Guard(spike=True)


def test_the_report_has_each_norm_and_the_reason_for_a_skip():
    optimizer = optim.SGD(params := weights(), guard=Guard())
    report = step(optimizer, 0)
    expected = {at: pytest.approx(it.grad.norm().item()) for at, it in enumerate(params)}
    bad = step(optimizer, 1, math.nan)
    assert (report.skip_reason, report.spikes, dict(report.grad_norms)) == (None, [], expected)
    assert (bad.skip_reason, bad.grad_norms[1]) == ("nonfinite", math.inf)
    assert pickle.loads(pickle.dumps(report)).grad_norms == expected
    assert step(optim.SGD(params), 0).grad_norms is None


def check_figures(optimizer, monitor):
    params = params_of(optimizer)
    for seed in range(3):
        before = [it.clone() for it in whole(params)]
        step(optimizer, seed)
        grads = whole(it.grad for it in params)
        assert list(monitor.latest) == list(range(len(params)))
        for found, old, new, grad in zip(
            monitor.latest.values(), before, whole(params), grads, strict=True
        ):
            expected = (grad.norm(), old.norm(), (new - old).norm() / old.norm())
            assert found == pytest.approx([it.item() for it in expected], rel=1e-5)


@any_method
@pytest.mark.parametrize("guard", [None, Guard()])
def test_its_figures_are_torchs_and_change_no_bit(make, guard):
    optimizer, plain = make(weights(), guard=guard), make(weights(), guard=guard)
    check_figures(optimizer, optim.Monitor(optimizer, every=1))
    assert_same(params_of(optimizer), run(plain, range(3)))


def sharded_figures():
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = [
        (sharded, None),
        (lambda: sharded(mesh=mesh, placements=[Replicate(), Shard(0)]), None),
        (lambda: weights(shapes=SHAPES), distributed.group.WORLD),
    ]
    for make_params, group in layouts:
        for make in (optim.AdamW, optim.Muon, soap, optim.Stiefel, optim.Lamb):
            optimizer = make(make_params(), lr=0.01, process_group=group)
            check_figures(optimizer, optim.Monitor(optimizer, every=1))

        alone = optim.AdamW(weights(shapes=SHAPES), guard=WATCH)
        together = optim.AdamW(make_params(), guard=WATCH, process_group=group)
        # Under a guard the ranks consult anyway, so one monitor is enough.
        monitor = optim.Monitor(together, every=7) if distributed.get_rank() == 0 else None
        for at in range(30):
            factor = {20: 1e4, 25: math.inf}.get(at, 1)
            found, expected = step(together, at, factor), step(alone, at, factor)
            assert (found, found.skipped) == (expected, factor != 1)
            assert dict(found.grad_norms) == pytest.approx(dict(expected.grad_norms))
        assert monitor is None or [it.step for it in monitor.history] == [1, 8, 15, 22, 29]


def test_ranks_have_the_figures_and_the_spikes_of_one_process():
    on_ranks(4, sharded_figures)


def test_it_samples_when_due_keeps_a_bounded_history_and_counts_on_after_a_resume():
    optimizer = optim.AdamW(list(zip("abcd", weights(), strict=True)), guard=Guard())
    monitor = optim.Monitor(optimizer, every=3, max_samples=3)
    assert (monitor.latest, monitor.scalars()) == ({}, {"skipped_steps": 0})
    for at in range(1, 12):
        report = step(optimizer, at, math.nan if at == 7 else 1)
    assert [it.step for it in monitor.history] == [4, 8, 10]
    scalars = monitor.scalars()
    assert (scalars["grad_norm"], scalars["skipped_steps"]) == (report.grad_norm, 1)
    assert (scalars["update_ratio/b"], len(scalars)) == (monitor.latest["b"].update_ratio, 15)

    monitor.remove()
    later = optim.Monitor(optimizer, every=3)
    run(optimizer, range(3))
    assert ([it.step for it in later.history], monitor.history[-1].step) == ([12, 13], 10)


def test_it_follows_steps_in_backward_and_together():
    first, second = optim.AdamW(weights()), optim.SGD(weights(shapes=[(3,)]), lr=0.5)
    monitors = optim.Monitor(first, every=1), optim.Monitor(second, every=1)
    with first.in_backward():
        sum(it.sum() for it in params_of(first)).backward()
    first.step()
    assert monitors[0].latest[0].grad_norm == pytest.approx(35**0.5)
    set_grads(params_of(first) + params_of(second), 0)
    optim.step_together(first, second)
    assert [sorted(it.latest) for it in monitors] == [[0, 1, 2, 3], [0]]


@pytest.mark.parametrize(
    ("arguments", "error"), [((0,), ValueError), ((2.5,), TypeError), ((True,), TypeError)]
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error, match="every must be"):
        optim.Monitor(optim.SGD(weights()), *arguments)
    with pytest.raises(TypeError, match=r"one of Surefoot's.*torch.optim.sgd.SGD"):
        optim.Monitor(torch.optim.SGD(weights()))


def test_names_stay_text_in_the_plot(tmp_path):
    names = [r"$\frac{a$.weight", "$x^2$", "<script>&amp;", "_dead"]
    optimizer = optim.SGD(list(zip(names, weights(), strict=True)), guard=WATCH)
    monitor = optim.Monitor(optimizer, every=5)
    with pytest.raises(ValueError, match="seen no step"):
        monitor.plot(tmp_path / "run.svg")
    for at in range(40):
        step(optimizer, at, {30: 1e5, 33: math.nan, 35: 0}.get(at, 1))
    monitor.plot(tmp_path / "run.svg")
    texts = {it.text for it in ElementTree.parse(tmp_path / "run.svg").iterfind(".//{*}text")}
    assert {*names, "skipped spike", "not finite"} <= texts

    (tmp_path / "run.txt").write_text("mine")
    with pytest.raises(ValueError, match="'txt' is not supported"):
        monitor.plot(tmp_path / "run.txt")
    assert (tmp_path / "run.txt").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:.*count as 0")
def test_the_plot_shows_a_detached_layer_and_an_unguarded_nan(tmp_path):
    used, unused = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.ones(3))
    monitor = optim.Monitor(optimizer := optim.SGD([("used", used), ("unused", unused)]))
    for value in (0.0, math.nan, 0.0):
        used.grad = torch.full((3,), value)
        optimizer.step()
    monitor.plot(tmp_path / "run.svg")
    assert monitor.latest == {"used": (0, 0, 0)}
    texts = {it.text for it in ElementTree.parse(tmp_path / "run.svg").iterfind(".//{*}text")}
    assert {"unused", "not finite"} <= texts

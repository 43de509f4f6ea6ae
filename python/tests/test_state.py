"""Saving, loading and copying, and state that is made or changed in mid-run."""

import copy
import pickle
from math import nan

import pytest
import torch
from torch import bfloat16, float32

import surefoot.torch as optim
from support import (
    FAMILY,
    assert_same,
    every_method,
    parameter,
    params_of,
    run,
    set_grads,
    snapshot,
    through_a_file,
    weights,
)
from surefoot import Guard

SHARED = [cls for cls in FAMILY if hasattr(torch.optim, cls.__name__)]


@every_method
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (float32, {"guard": Guard()}),
        (torch.float64, {}),
        (bfloat16, {"seed": 5}),
        (bfloat16, {"state_dtype": bfloat16}),
        (torch.float16, {"rounding": "master"}),
    ],
)
def test_resume_is_exact(make, dtype, options):
    original = make(weights(dtype), **options)
    params = copy.deepcopy(run(original, range(3)))
    resumed = make(params, guard=options.get("guard"))
    resumed.load_state_dict(through_a_file(original.state_dict()))
    assert_same(snapshot(resumed), snapshot(original))
    assert_same(run(resumed, range(3, 6)), run(original, range(3, 6)))
    assert resumed.state_dict()["param_groups"] == original.state_dict()["param_groups"]


@every_method
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_goes_on_alike(make, duplicate):
    original = make(weights(bfloat16), guard=Guard(), seed=3)
    run(original, range(2))
    twin = duplicate(original)
    assert twin.guard == Guard()
    assert_same(run(twin, range(2, 4)), run(original, range(2, 4)))
    assert twin.last_step == original.last_step


@every_method
def test_state_is_tensors_and_plain_numbers(make):
    optimizer = make(params := weights())
    run(optimizer, [0])
    assert list(map(id, optimizer.state)) == list(map(id, params))
    types = {type(value) for entry in optimizer.state.values() for value in entry.values()}
    assert types <= {torch.Tensor, int, float}


def test_loaded_state_is_a_copy():
    source, target = optim.AdamW(weights()), optim.AdamW(weights())
    run(source, [0])
    target.load_state_dict(source.state_dict())
    before = snapshot(target)
    run(source, [1])
    assert_same(snapshot(target), before)


@pytest.mark.parametrize("grouped", [False, True])
def test_named_weights_are_matched_by_name(grouped):
    def make(named):
        if grouped:
            named = [{"params": [pair], "lr": {"a": 0.1, "b": 0.2}[pair[0]]} for pair in named]
        return optim.AdamW(named)

    a, b = weights(bfloat16, [(50,), (50,)])
    original = make([("a", a), ("b", b)])
    run(original, range(2))
    twins = copy.deepcopy([a, b])
    resumed = make([("b", twins[1]), ("a", twins[0])])
    resumed.load_state_dict(original.state_dict())
    set_grads(twins, 2)
    resumed.step()
    assert_same(twins, run(original, [2]))
    assert resumed.param_groups[0]["param_names"][0] == "b"


def test_renamed_weights_are_matched_by_position():
    original = optim.AdamW(zip("ab", weights(), strict=False))
    run(original, [0])
    resumed = optim.AdamW(zip(["module.a", "module.b"], weights(), strict=False))
    resumed.load_state_dict(original.state_dict())
    assert_same(resumed.state_dict()["state"], original.state_dict()["state"])


@pytest.mark.parametrize(("names", "moved"), [("bc", "b"), ("ca", "a"), ("ac", None)])
def test_a_name_that_has_moved_is_not_matched_by_position(names, moved):
    original, resumed = (
        optim.AdamW(zip(it, weights(shapes=[(3,), (3,)]), strict=True)) for it in ("ab", names)
    )
    run(original, [0])
    if moved:
        with pytest.raises(ValueError, match=f'"{moved}" was saved at position'):
            resumed.load_state_dict(original.state_dict())
        assert not resumed.state
    else:
        resumed.load_state_dict(original.state_dict())
        assert_same(resumed.state_dict()["state"], original.state_dict()["state"])


@pytest.mark.parametrize("source", FAMILY)
def test_another_methods_state_is_refused(source):
    run(original := source(weights(), **FAMILY[source]), [0])
    for target in FAMILY:
        resumed = target(weights())
        if source is target or {source, target} == {optim.Adam, optim.AdamW}:
            resumed.load_state_dict(original.state_dict())
            assert_same(snapshot(resumed)["state"], snapshot(original)["state"])
        else:
            with pytest.raises(ValueError, match=f'saved by "{source._algorithm}"'):
                resumed.load_state_dict(original.state_dict())


@pytest.mark.parametrize("target", [optim.MARS, optim.Adan, optim.AdamWScheduleFree, optim.Muon])
def test_unnamed_state_that_lacks_a_slot_is_refused(target):
    run(theirs := torch.optim.Adam(weights()), [0])
    saved = theirs.state_dict()
    saved["param_groups"] = [{"params": saved["param_groups"][0]["params"]}]
    with pytest.raises(ValueError, match="this method needs"):
        target(weights()).load_state_dict(saved)


@pytest.mark.parametrize(
    ("cls", "change"),
    [
        (optim.Adam, {"amsgrad": True}),
        (optim.Adam, {"rounding": "master"}),
        (optim.SGD, {"momentum": 0.9}),
        (optim.RMSprop, {"momentum": 0.9}),
    ],
)
def test_a_slot_that_was_just_turned_on_need_not_be_saved(cls, change):
    original = cls(weights(bfloat16))
    resumed = cls(copy.deepcopy(run(original, range(2))))
    original.param_groups[0].update(change)
    resumed.load_state_dict(original.state_dict())
    assert_same(run(resumed, [2]), run(original, [2]))


@pytest.mark.parametrize("cls", [it for it in SHARED if it is not optim.SparseAdam])
@pytest.mark.parametrize("to_torch", [False, True])
def test_a_run_moves_between_torch_and_surefoot(cls, to_torch):
    theirs = getattr(torch.optim, cls.__name__)
    source, target = (cls, theirs) if to_torch else (theirs, cls)
    decay = {} if cls is optim.Rprop else {"weight_decay": 0.1}
    original = source(weights(), lr=0.02, **decay, **FAMILY[cls])
    resumed = target(copy.deepcopy(run(original, range(6))))
    resumed.load_state_dict(through_a_file(original.state_dict()))
    torch.testing.assert_close(run(resumed, range(6, 12)), run(original, range(6, 12)))


def test_loading_from_torch_keeps_our_keywords_and_widens_the_moments():
    theirs = torch.optim.AdamW(weights(bfloat16), fused=True)
    run(theirs, range(2))
    ours = optim.AdamW(params := weights(bfloat16), guard=Guard(2), seed=9, rounding="master")
    ours.load_state_dict(theirs.state_dict())
    group = ours.param_groups[0]
    assert (group["guard"]["max_norm"], group["seed"], group["rounding"]) == (2, 9, "master")
    assert_same(
        ours.state[params[0]]["exp_avg"], theirs.state_dict()["state"][0]["exp_avg"].float()
    )
    run(ours, [2])
    assert ours.state[params[0]]["step"] == 3


def test_a_checkpoint_without_a_guard_keeps_ours():
    optimizer = optim.SGD([parameter([1.0], [nan])], guard=Guard())
    optimizer.load_state_dict(optim.SGD([parameter([1.0])]).state_dict())
    optimizer.step()
    assert optimizer.last_step.skipped


@pytest.mark.parametrize(
    ("guard", "scale"),
    [(Guard(5, loss_scale="dynamic"), 32768), (Guard(loss_scale=8), 8), (Guard(5), 1), (None, 1)],
)
def test_loading_keeps_our_guard_and_takes_the_counters(guard, scale):
    original = optim.SGD([parameter([1.0], [nan])], guard=Guard(loss_scale="dynamic"))
    original.scale(torch.ones(()))
    original.step()
    resumed = optim.SGD([parameter([1.0])], guard=guard)
    resumed.load_state_dict(original.state_dict())
    assert (resumed.guard, resumed.loss_scale) == (guard, scale)
    skipped = resumed.param_groups[0].get("guard_counters", {}).get("skipped")
    assert skipped == (1 if guard else None)


def test_loaded_state_takes_the_layout_of_its_weight():
    source = optim.AdamW([torch.nn.Parameter(torch.ones(3, 4).T)])
    run(source, [0])
    target = optim.AdamW([weight := torch.nn.Parameter(torch.ones(4, 3))])
    target.load_state_dict(source.state_dict())
    assert target.state[weight]["exp_avg"].is_contiguous()
    assert_same(target.state_dict()["state"], source.state_dict()["state"])


def spoilt(change):
    optimizer = optim.AdamW(weights(), lr=0.5)
    run(optimizer, [0])
    change(saved := optimizer.state_dict())
    return saved


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it["state"][2].update(exp_avg=torch.ones(3)), '"2".*"exp_avg" has shape'),
        (lambda it: it["state"][2].update(step=torch.tensor(-1.0)), '"2".*"step" is'),
        (lambda it: it["state"].update({2: {"momentum_buffer": torch.ones(2, 3, 4)}}), "needs"),
        (lambda it: it["state"][2].pop("exp_avg_sq"), '"2".*needs'),
        (lambda it: it["state"][3].pop("exp_avg_sq"), '"3".*needs'),
        (lambda it: it["param_groups"][0].update(lr=nan), "lr"),
        (lambda it: it["param_groups"][0]["params"].pop(), r"\[3\] parameters"),
    ],
)
def test_a_refused_load_changes_nothing(change, message):
    optimizer = optim.AdamW(weights())
    run(optimizer, range(2))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(spoilt(change))
    assert_same(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_load_hooks_see_the_state():
    optimizer, seen = optim.AdamW(weights()), []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda it: seen.append(len(it.state)))
    optimizer.load_state_dict(spoilt(lambda _: None))
    assert seen == [4, 4]


def test_each_parameter_counts_its_own_steps():
    early, late = parameter([0.0], [1.0]), parameter([0.0])
    optimizer = optim.Adam([early, late], lr=1)
    for _ in range(9):
        optimizer.step()
    assert late not in optimizer.state
    late.grad = torch.ones(1)
    optimizer.step()
    assert late.item() == pytest.approx(-1)


def test_a_change_of_dtype_names_the_parameter():
    model = torch.nn.Linear(2, 2)
    optimizer = optim.AdamW(model.named_parameters())
    run(optimizer, [0])
    model.double()
    with pytest.raises(ValueError, match='parameter "weight": its state "exp_avg" is f32'):
        optimizer.step()


@pytest.mark.parametrize("rounding", ["stochastic", "master"])
@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_schedule_free_comes_back_from_evaluation_exactly(dtype, rounding):
    def make(params):
        return optim.AdamWScheduleFree(params, lr=0.1, rounding=rounding)

    optimizer = make(weights(dtype))
    optimizer.eval()
    optimizer.train()
    trained = copy.deepcopy(run(optimizer, range(5)))
    optimizer.eval()
    optimizer.eval()
    assert not torch.equal(params_of(optimizer)[0], trained[0])
    with pytest.raises(ValueError, match=r"train\(\)"):
        optimizer.step()

    resumed = make(copy.deepcopy(params_of(optimizer)))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    expected = run(make(weights(dtype)), range(8))
    for it in (optimizer, resumed):
        it.train()
        it.train()
        assert_same(params_of(it), trained)
        assert_same(run(it, range(5, 8)), expected)


def test_schedule_free_does_not_restore_weights_that_it_has_lost():
    optimizer = optim.AdamWScheduleFree(params := weights())
    run(optimizer, [0])
    optimizer.eval()
    del optimizer.state[params[0]]["train_weight"]
    with pytest.raises(ValueError, match="is missing"):
        optimizer.train()


def test_sophia_refuses_or_skips_a_bad_hessian():
    optimizer = optim.Sophia([parameter([1.0], [1.0]), parameter([1.0])])
    assert not optimizer.update_hessian([torch.ones(1), None]).skipped
    before = snapshot(optimizer)
    assert optimizer.update_hessian([torch.ones(1), torch.tensor([nan])]).nonfinite == [1]
    with pytest.raises(ValueError, match="2 parameters, but 1"):
        optimizer.update_hessian([torch.ones(1)])
    with pytest.raises(ValueError, match="shape"):
        optimizer.update_hessian([torch.ones(2), None])
    with pytest.raises(TypeError, match="is a float"):
        optimizer.update_hessian([1.0, None])
    assert_same(snapshot(optimizer), before)

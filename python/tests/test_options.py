"""Signatures, defaults, and options that are wrong or in an unusual form."""

import inspect
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import surefoot
import surefoot.torch as optim
from support import FAMILY, assert_same, every_method, run, set_grads, snapshot, weights
from surefoot.torch._generate import module_source

SHARED = [cls for cls in FAMILY if hasattr(torch.optim, cls.__name__)]


@pytest.mark.parametrize("cls", FAMILY)
def test_defaults_are_those_of_rust(cls):
    optimizer = cls(weights())
    in_rust = json.loads(optimizer._method.defaults())
    defaults = optimizer._options(
        {"cautious_weight_decay": False, "average": None} | optimizer.defaults
    )
    assert json.loads(json.dumps({name: defaults[name] for name in in_rust})) == in_rust


@pytest.mark.parametrize("cls", SHARED)
def test_arguments_are_those_of_torch(cls):
    def positional(cls):
        arguments = inspect.signature(cls).parameters.values()
        return [(it.name, it.default) for it in arguments if it.kind is it.POSITIONAL_OR_KEYWORD]

    theirs = getattr(torch.optim, cls.__name__)
    assert positional(cls) == positional(theirs)
    arguments = list(inspect.signature(theirs).parameters.values())[1:]
    ours = cls(weights(), **{it.name: it.default for it in arguments})
    assert theirs(weights()).defaults.items() <= ours.defaults.items()


@every_method
def test_foreach_and_fused_change_nothing(make):
    expected = run(make(weights()), range(2))
    assert_same(run(make(weights(), foreach=True, fused=True), range(2)), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": -1}, ValueError, "lr must be"),
        ({"lr": math.nan}, ValueError, "lr must be finite"),
        ({"lr": "fast"}, TypeError, "lr"),
        ({"lr": None}, TypeError, "lr"),
        ({"lr": torch.ones(2)}, ValueError, "lr"),
        ({"lr": object()}, TypeError, "lr"),
        ({"betas": (0.9, 1.0)}, ValueError, "betas must be"),
        ({"betas": (0.9,)}, ValueError, "betas"),
        ({"betas": (0.9, 0.9, 0.9)}, ValueError, "betas"),
        ({"amsgrad": "no"}, TypeError, "amsgrad"),
        ({"capturable": True}, ValueError, "capturable"),
        ({"differentiable": True}, ValueError, "differentiable"),
        ({"rounding": "up"}, ValueError, "rounding"),
        ({"state_dtype": torch.float16}, ValueError, "state_dtype"),
        ({"seed": -1}, ValueError, "seed"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"guard": 1.0}, TypeError, "guard"),
        ({"process_group": object()}, TypeError, "process_group"),
        ({"momentum": 0.9}, TypeError, "momentum"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        optim.AdamW(weights(), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": torch.tensor(0.5)},
        {"lr": torch.tensor([0.5])},
        {"lr": np.float32(0.5)},
        {"betas": [0.5, 0.75]},
        {"betas": np.array([0.5, 0.75])},
        {"betas": (torch.tensor(0.5), torch.tensor(0.75))},
        {"amsgrad": 0, "maximize": None, "seed": np.int64(0), "state_dtype": torch.float32},
    ],
)
def test_other_forms_of_an_option(options):
    plain = {"lr": 0.5, "betas": (0.5, 0.75)}
    expected = run(optim.AdamW(weights(), **plain), range(2))
    assert_same(run(optim.AdamW(weights(), **plain | options), range(2)), expected)


def test_an_option_made_invalid_in_mid_run_changes_nothing():
    first, *rest = params = weights()
    optimizer = optim.AdamW([{"params": [first]}, {"params": rest}])
    run(optimizer, range(2))
    before = snapshot(optimizer)
    optimizer.param_groups[1]["lr"] = math.inf
    set_grads(params, 2)
    with pytest.raises(ValueError, match="lr"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("options", [{"lr": -1}, {"guard": surefoot.Guard(max_norm=2)}])
def test_a_bad_group_is_not_added(options):
    first, *rest = weights()
    optimizer = optim.AdamW([first], guard=surefoot.Guard())
    with pytest.raises(ValueError, match=next(iter(options))):
        optimizer.add_param_group({"params": rest} | options)
    assert len(optimizer.param_groups) == 1


def test_the_type_stub_is_what_the_options_give():
    stub = Path(optim.__file__).with_name("_classes.pyi").read_text()
    assert stub == module_source(is_stub=True), "run scripts/stubs"


def test_a_generated_class_has_source():
    assert "betas" in inspect.getsource(optim.AdamW)

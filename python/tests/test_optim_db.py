"""PyTorch's own tables of inputs and errors, run on its classes and on ours."""

import copy
import inspect
import re

import pytest
import torch
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import surefoot.torch as optim
from support import randoms

STEPS = 6
MATRICES = [(6, 4), (3, 5)]


def kinds_of(info):
    kinds = ["sparse"] if info.supports_sparse or info.only_supports_sparse_grads else []
    if not info.only_supports_sparse_grads:
        kinds += ["f64", "complex"] if info.supports_complex else ["f64"]
    return kinds


def inputs():
    for info in optim_db:
        for kind in kinds_of(info):
            given = [it.kwargs for it in info.optim_inputs_func(device="cpu", dtype=torch.float64)]
            for index, options in enumerate(
                given + [info.metadata_for_sparse[0]] * (kind == "sparse")
            ):
                name = info.optim_cls.__name__
                yield pytest.param(name, kind, options, id=f"{name}-{kind}-{index}")


def numbers(seed, kind):
    real = randoms(seed, torch.float64, MATRICES)
    if kind != "complex":
        return real
    return list(map(torch.complex, real, randoms(seed + 100, torch.float64, MATRICES)))


def train(cls, kind, options, is_sparse):
    """On a quadratic bowl that moves, or on a hill for those that climb."""
    params = [torch.nn.Parameter(it) for it in numbers(0, kind)]
    optimizer = cls(params, **copy.deepcopy(options))
    sign = -1 if options.get("maximize") else 1
    for step in range(STEPS):

        def closure(step=step):
            optimizer.zero_grad()
            centres = numbers(1 if cls.__name__ == "LBFGS" else 1 + step, kind)
            loss = 0
            for param, centre in zip(params, centres, strict=True):
                # Some rows twice, and others not at all.
                rows = torch.tensor(
                    [step % 3, 2, step % 3] if kind == "sparse" else range(len(param))
                )
                chosen = (
                    torch.nn.functional.embedding(rows, param, sparse=True)
                    if is_sparse
                    else param[rows]
                )
                loss = (
                    loss
                    + sign
                    * ((chosen - centre[rows]).abs().square() * (1 + rows[:, None])).sum()
                    / 8
                )
            loss.backward()
            return loss

        optimizer.step(closure)
    return params, [optimizer.state.get(param, {}) for param in params]


@pytest.mark.parametrize(("name", "kind", "options"), list(inputs()))
def test_weights_and_state_are_torchs(name, kind, options):
    params, state = train(getattr(optim, name), kind, options, kind == "sparse")
    # PyTorch refuses to decay under a sparse gradient, where we take its dense form.
    is_sparse = kind == "sparse" and not options.get("weight_decay")
    expected, their_state = train(getattr(torch.optim, name), kind, options, is_sparse)

    # PyTorch's Muon orthogonalises in bf16.
    tolerance = {"Muon": 5e-3, "LBFGS": 1e-4, "NAdam": 1e-7, "ASGD": 1e-7}.get(name, 1e-8)
    torch.testing.assert_close(params, expected, rtol=0, atol=tolerance)
    for own, theirs in zip(state, their_state, strict=True):
        if name == "LBFGS":
            # Its history is the solver's own.
            assert own.keys() == theirs.keys() & {"n_iter", "func_evals"}
            continue
        assert own.keys() - {"step"} == theirs.keys() - {"step"}
        for key, value in theirs.items():
            assert type(own[key]) is type(value)
            value = value.to_dense() if torch.is_tensor(value) else value
            # For an f64 weight, we keep these in f64 whatever the default dtype is.
            value = value.double() if key in ("mu_product", "eta", "mu") else value
            torch.testing.assert_close(own[key], value, rtol=0, atol=tolerance)


def errors():
    for info in optim_db:
        for index, error in enumerate(
            info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
        ):
            name = info.optim_cls.__name__
            if not re.search("fused|foreach|capturable", error.error_regex):
                yield pytest.param(name, error, id=f"{name}-{index}")


@pytest.mark.parametrize(("name", "error"), list(errors()))
def test_errors_have_torchs_types(name, error):
    given, cls = error.optimizer_error_input, getattr(optim, name)
    params = [torch.nn.Parameter(torch.ones(2, 2))] if given.params is None else given.params
    if name == "Muon" and "2D" in error.error_regex:
        # The one departure: our Muon takes a convolution's kernel as a matrix.
        before = params[0].clone()
        cls(params, **given.kwargs).step()
        assert not torch.equal(params[0], before)
    elif error.error_on is OptimizerErrorEnum.STEP_ERROR:
        optimizer = cls(params, **given.kwargs)
        with pytest.raises(error.error_type):
            optimizer.step()
    else:
        expect = pytest.warns if issubclass(error.error_type, Warning) else pytest.raises
        with expect(error.error_type):
            cls(params, **given.kwargs)


@pytest.mark.parametrize(
    "theirs", [info.optim_cls for info in optim_db], ids=lambda it: it.__name__
)
def test_each_class_stands_in_for_its_namesake(theirs):
    cls = getattr(optim, theirs.__name__)
    assert issubclass(cls, theirs)
    assert cls.__module__.startswith("surefoot")
    arguments = inspect.signature(cls).parameters
    for name, argument in inspect.signature(theirs).parameters.items():
        assert arguments[name].default == argument.default
    if "._" not in theirs.__module__:
        module = theirs.__module__.replace("torch.optim", "surefoot.torch")
        assert getattr(__import__(module, fromlist=["_"]), theirs.__name__) is cls

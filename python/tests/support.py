"""What the tests of the PyTorch front share."""

import copy
import functools
import inspect
import io

import pytest
import torch

import surefoot.torch as optim

SHAPES = [(5, 7), (11,), (2, 3, 4), ()]

MATRIX_METHODS = ("Muon", "NorMuon", "SOAPMuon", "SOAP", "Shampoo", "Kron", "Stiefel", "KFAC")
RICH_OPTIONS = {
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "Prodigy": {"d0": 1.0},
    "QHAdamW": {"nus": (0.7, 1.0)},
}
# Every first-order class, with options under which it keeps all the state that it can.
FAMILY = {
    getattr(optim, name): RICH_OPTIONS.get(name, {})
    for name in optim._classes.__all__
    if name not in MATRIX_METHODS
}


def maker(cls):
    """It passes over a `weight_decay` that the class does not have."""

    def make(params, **options):
        if "weight_decay" not in inspect.signature(cls).parameters:
            options.pop("weight_decay", None)
        return cls(params, **{"lr": 0.01} | FAMILY[cls] | options)

    return make


# Runs a test with `make(params, **options)` for each class.
every_method = pytest.mark.parametrize(
    "make", [pytest.param(maker(cls), id=cls.__name__) for cls in FAMILY]
)


def _kfac(params, **options):
    """On a model that is never called, so the parameters take AdamW's step."""
    return optim.KFAC(torch.nn.Linear(1, 1), params=params, **options)


# The same, with the matrix methods too.
any_method = pytest.mark.parametrize(
    "make",
    [
        *(pytest.param(maker(cls), id=cls.__name__) for cls in FAMILY),
        *(
            pytest.param(functools.partial(cls, lr=0.01), id=cls.__name__.strip("_"))
            for cls in (optim.Muon, optim.SOAP, optim.Shampoo, optim.Kron, _kfac)
        ),
    ],
)


def randoms(seed, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(s, generator=generator, dtype=torch.float64).to(dtype) for s in shapes]


def weights(dtype=torch.float32, shapes=SHAPES):
    return [torch.nn.Parameter(values) for values in randoms(10_000, dtype, shapes)]


def parameter(values, grad=None, dtype=torch.float32):
    param = torch.nn.Parameter(torch.tensor(values, dtype=dtype))
    param.grad = None if grad is None else torch.tensor(grad, dtype=dtype)
    return param


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_grads(params, seed):
    grads = randoms(seed, torch.float64, [param.shape for param in params])
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.to(param.dtype)


def run(optimizer, steps):
    """Steps on gradients that follow from each step's number. Returns the weights."""
    params = params_of(optimizer)
    for step in steps:
        set_grads(params, step)
        optimizer.step()
    return params


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def snapshot(optimizer):
    """A copy of everything that a step could change, but for the guard's counters."""
    saved = optimizer.state_dict()
    return copy.deepcopy({"weights": params_of(optimizer), "state": saved["state"]})


def assert_same(actual, expected):
    """Equal values and dtypes, through any nesting."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

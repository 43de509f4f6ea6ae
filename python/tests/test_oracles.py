"""Every method follows an independent implementation, step by step."""

import jax
import numpy as np
import optax
import pytest
import pytorch_optimizer as po
import schedulefree
import torch

import surefoot.torch as optim
from support import params_of, randoms, run, set_grads, weights

STEPS = 50
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-5}

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")


@pytest.fixture(params=TOLERANCE, ids=str)
def dtype(request):
    # PyTorch keeps NAdam's product of momenta in the default dtype.
    torch.set_default_dtype(torch.float64)
    yield request.param
    torch.set_default_dtype(torch.float32)


def cases(table):
    return [
        pytest.param(name, options, id=f"{name}-{'-'.join(options) or 'defaults'}")
        for name, variants in table.items()
        for options in [{}, *variants]
    ]


def assert_close(actual, expected, dtype):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours.detach(), theirs, rtol=0, atol=TOLERANCE[dtype])


def assert_follows(ours, oracle, dtype):
    for step in range(STEPS):
        assert_close(run(ours, [step]), [it.detach() for it in run(oracle, [step])], dtype)


ADAM = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
DECOUPLED = ADAM | {"decoupled_weight_decay": True, "maximize": True}
TORCH = {
    "SGD": [
        {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        {"lr": 0.02, "momentum": 0.8, "nesterov": True, "maximize": True},
    ],
    "Adam": [ADAM, ADAM | {"amsgrad": True}, DECOUPLED],
    "AdamW": [ADAM, ADAM | {"amsgrad": True, "maximize": True}],
    "NAdam": [ADAM | {"momentum_decay": 0.1}, DECOUPLED],
    "RAdam": [ADAM, DECOUPLED],
    "RMSprop": [
        {"lr": 0.003, "alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.7},
        {"centered": True, "maximize": True},
    ],
    "Adagrad": [
        {"lr": 0.1, "lr_decay": 0.05, "weight_decay": 0.1, "eps": 1e-3},
        {"initial_accumulator_value": 0.5, "maximize": True},
    ],
    "Adafactor": [
        {"lr": 0.05, "beta2_decay": -0.5, "d": 1.2, "weight_decay": 0.1},
        {"eps": (0.3, 1.5), "maximize": True},
    ],
}


@pytest.mark.parametrize(("name", "options"), cases(TORCH))
def test_follows_torch(name, options, dtype):
    ours, oracle = (getattr(it, name)(weights(dtype), **options) for it in (optim, torch.optim))
    assert_follows(ours, oracle, dtype)
    for own, theirs in zip(ours.state.values(), oracle.state.values(), strict=False):
        assert set(theirs) <= set(own)


OPTAX = {
    "NAdamW": [ADAM],
    "Lamb": [ADAM],
    "Lion": [{"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.3}],
    "Adan": [ADAM | {"betas": (0.9, 0.8, 0.95), "eps_root": 1e-2}],
}


@pytest.mark.parametrize(("name", "options"), cases(OPTAX))
def test_follows_optax(name, options, dtype):
    ours = getattr(optim, name)(weights(dtype), **options)
    given = {key: ours.defaults[key] for key in OPTAX[name][0]}
    betas = dict(zip(["b1", "b2", "b3"], given.pop("betas"), strict=False))
    oracle = getattr(optax, name.lower())(given.pop("lr"), **betas, **given)

    expected = [it.detach().double().numpy() for it in weights(dtype)]
    state, update = oracle.init(expected), jax.jit(oracle.update)
    for step in range(STEPS):
        grads = [grad.double().numpy() for grad in randoms(step, dtype)]
        changes, state = update(grads, state, expected)
        expected = [it + np.asarray(change) for it, change in zip(expected, changes, strict=True)]
        assert_close(run(ours, [step]), expected, dtype)


PO = {
    "QHAdamW": [ADAM | {"nus": (0.7, 1.0)}, {"nus": (0.5, 0.8), "maximize": True}],
    "MARS": [ADAM | {"gamma": 0.5}],
    "AdEMAMix": [
        ADAM | {"betas": (0.8, 0.95, 0.99), "alpha": 2.0},
        {"lr": 0.01, "t_alpha_beta3": 30},
    ],
}


@pytest.mark.parametrize(("name", "options"), cases(PO))
def test_follows_pytorch_optimizer(name, options, dtype):
    oracle = getattr(po, name.removesuffix("W"))
    extra = {"weight_decouple": True} | ({"optimize_1d": True} if name == "MARS" else {})
    ours = getattr(optim, name)(weights(dtype), **options)
    oracle = oracle(weights(dtype), **options, **extra)
    if name == "QHAdamW":
        # The oracle would keep the total weight of each average in f32.
        set_grads(params_of(oracle), 0)
        oracle.init_group(oracle.param_groups[0])
        for entry in oracle.state.values():
            entry.update({key: entry[key].double() for key in ("beta1_weight", "beta2_weight")})
    assert_follows(ours, oracle, dtype)


@pytest.mark.parametrize("from_gradients", [False, True])
def test_sophia_follows_pytorch_optimizer(from_gradients, dtype):
    # The oracle clips at p where the paper divides by it, which rescales the other options.
    lr, p, eps, decay, betas = 0.05, 0.8, 1e-3, 0.1, (0.9, 0.5)
    params, expected = weights(dtype), weights(dtype)
    ours = optim.Sophia(params, lr * p, betas, rho=p, eps=p * eps, weight_decay=decay / p)
    oracle = po.SophiaH(expected, lr, betas, decay, p=p, eps=eps, update_period=5)
    for step in range(STEPS):
        hessian = None
        if step % 5 == 0:
            set_grads(params, 100 + step)
            hessian = [3 * param.grad**2 for param in params]
            ours.update_hessian(factor=3) if from_gradients else ours.update_hessian(hessian)
        set_grads(expected, step)
        oracle.step(hessian=hessian)
        assert_close(run(ours, [step]), [it.detach() for it in expected], dtype)


@pytest.mark.parametrize(
    "options", [{}, ADAM, {"warmup_steps": 10, "r": 0.5, "weight_lr_power": 1.0}]
)
def test_schedule_free_follows_its_authors(options, dtype):
    params, expected = weights(dtype), weights(dtype)
    ours = optim.AdamWScheduleFree(params, **options)
    oracle = schedulefree.AdamWScheduleFree(expected, **options)
    oracle.train()
    assert_follows(ours, oracle, dtype)
    ours.eval()
    oracle.eval()
    assert_close(params, [it.detach() for it in expected], dtype)

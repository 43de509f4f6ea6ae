"""The matrix methods in PyTorch: against their oracles, and with the ecosystem around them."""

import copy
import math

import numpy as np
import pytest
import pytorch_optimizer
import torch
from torch import nn

import surefoot
import surefoot.torch as optim
from support import assert_same, params_of, run, snapshot, through_a_file, weights

FAMILY = {
    optim.Muon: {},
    optim.SOAP: {"precondition_frequency": 3},
    optim.Shampoo: {"precondition_frequency": 3, "precondition_warmup": 0, "block_size": 4},
    optim.Kron: {"precondition_frequency": 3, "precondition_warmup": 0},
    optim.Stiefel: {"momentum": 0.9},
}
every_class = pytest.mark.parametrize("cls", FAMILY, ids=lambda cls: cls.__name__)


def newton_schulz(x):
    x = x / np.linalg.norm(x)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


def movement(make, shapes, steps, dtype=torch.float32):
    start = weights(dtype, shapes)
    end = run(make(weights(dtype, shapes)), range(steps))
    return [(after - before).detach() for after, before in zip(end, start, strict=True)]


def assert_near(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("rule", [None, "original", "match_rms_adamw", "spectral_unclamped"])
def test_muon_follows_torch_as_closely_as_bf16_allows(rule, nesterov):
    options = dict(lr=0.02, weight_decay=0.3, momentum=0.9, nesterov=nesterov, adjust_lr_fn=rule)
    ours, theirs = (
        movement(lambda params, cls=cls: cls(params, **options), [(48, 16), (16, 48), (24, 24)], 5)
        for cls in (optim.Muon, torch.optim.Muon)
    )
    assert_near(ours, theirs, 0.03)


@pytest.mark.parametrize("shape", [(96, 32), (32, 96), (40, 40)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_muon_follows_numpy_closely(shape, dtype, tolerance):
    param = nn.Parameter(torch.zeros(shape, dtype=dtype))
    run(optim.Muon([param], lr=1.0), [0])
    expected = -math.sqrt(max(1, shape[0] / shape[1])) * newton_schulz(param.grad.double().numpy())
    assert_near([param.detach().double()], [torch.from_numpy(expected)], tolerance)


def test_muon_continues_from_a_checkpoint_of_torchs():
    theirs = torch.optim.Muon(weights(shapes=[(32, 16)]), lr=0.02)
    start = copy.deepcopy(run(theirs, range(3)))
    ours = optim.Muon(copy.deepcopy(start))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    moved = [[(run(it, [3])[0] - start[0]).detach()] for it in (ours, theirs)]
    assert_near(*moved, 0.03)


@pytest.mark.parametrize("options", [{}, {"shampoo_beta": 0.8, "max_precondition_dim": 8}])
def test_soap_follows_pytorch_optimizer(options):
    options = options | dict(lr=0.01, betas=(0.9, 0.95), weight_decay=0.1, precondition_frequency=4)
    shapes = [(8, 8), (12, 12), (3, 4, 5), (9,)] + [(6, 20)] * ("shampoo_beta" in options)
    ours, theirs = (
        movement(lambda params, cls=cls: cls(params, **options), shapes, 14, torch.float64)
        for cls in (optim.SOAP, pytorch_optimizer.SOAP)
    )
    # The oracle's QR is in f32 whatever the dtype.
    assert_near(ours, theirs, 2e-5)


def test_shampoo_follows_numpy():
    param = nn.Parameter(torch.zeros(12, 20, dtype=torch.float64))
    optimizer = optim.Shampoo([param], lr=0.1, betas=(0.0, 0.5), grafting="sgd", matrix_eps=1e-4)

    def root(covariance):
        values, vectors = np.linalg.eigh(covariance)
        return vectors * (values + 1e-4 * values[-1]) ** -0.25 @ vectors.T

    expected, left, right = 0, 0, 0
    for step in range(5):
        grad = run(optimizer, [step])[0].grad.numpy()
        left, right = (left + grad @ grad.T) / 2, (right + grad.T @ grad) / 2
        update = root(left) @ grad @ root(right)
        expected = expected - 0.1 * update * np.linalg.norm(grad) / np.linalg.norm(update)
    assert_near([param.detach()], [torch.from_numpy(expected)], 1e-11)


@every_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resume_is_exact_across_a_refresh(cls, dtype):
    steady = cls(weights(dtype), **FAMILY[cls])
    resumed = cls(copy.deepcopy(run(steady, range(2))))
    resumed.load_state_dict(through_a_file(steady.state_dict()))
    run(steady, range(2, 8))
    run(resumed, range(2, 8))
    assert_same(snapshot(resumed), snapshot(steady))


@every_class
def test_a_skipped_step_changes_nothing(cls):
    optimizer = cls(weights(), guard=surefoot.Guard(), **FAMILY[cls])
    params = run(optimizer, range(2))
    before = snapshot(optimizer)
    params[0].grad[0, 0] = math.nan
    optimizer.step()
    assert optimizer.last_step.skipped
    assert_same(snapshot(optimizer), before)


@every_class
def test_layout_changes_no_bit(cls):
    shapes = [(6, 6), (4, 3, 2, 2)]
    square, kernel = (param.detach() for param in weights(torch.bfloat16, shapes))
    strided = [square.T.contiguous().T, kernel.contiguous(memory_format=torch.channels_last)]
    dense = run(cls(weights(torch.bfloat16, shapes), **FAMILY[cls]), range(5))
    assert_same(run(cls([nn.Parameter(it) for it in strided], **FAMILY[cls]), range(5)), dense)


@every_class
def test_a_step_on_zeros_makes_every_slot_and_stays_finite(cls):
    template, trained = cls(weights(), lr=0.0, **FAMILY[cls]), cls(weights(), **FAMILY[cls])
    for param in params_of(template):
        param.grad = torch.zeros_like(param)
    template.step()
    run(trained, range(5))
    made, needed = (
        [(key, value) for entry in it.state.values() for key, value in entry.items()]
        for it in (template, trained)
    )
    assert [(k, np.shape(v)) for k, v in made] == [(k, np.shape(v)) for k, v in needed]
    assert all(torch.as_tensor(value).isfinite().all() for _, value in made)


@pytest.mark.parametrize(
    ("cls", "option", "value"),
    [
        (optim.Muon, "ns_steps", 100),
        (optim.Muon, "adjust_lr_fn", "other"),
        (optim.Muon, "adamw_lr", -1.0),
        (optim.SOAP, "precondition_frequency", 0),
        (optim.Shampoo, "block_size", 0),
        (optim.Shampoo, "grafting", "other"),
        (optim.Kron, "precondition_lr", 1.0),
    ],
)
def test_a_bad_option_is_a_value_error(cls, option, value):
    with pytest.raises(ValueError, match=f"{option}|other"):
        cls(weights(), **{option: value})


def test_soap_takes_minus_one_for_the_default_shampoo_beta():
    assert_same(*(run(optim.SOAP(weights(), shampoo_beta=it), range(12)) for it in (-1, None)))


def test_soap_leaves_the_weight_alone_whenever_it_starts_its_state():
    weight = nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.eye(2)
    optimizer = optim.SOAP([weight], lr=0.1, weight_decay=1.0)
    optimizer.step()
    del optimizer.state[weight]["exp_avg"]
    optimizer.step()
    assert weight.tolist() == [[1, 1], [1, 1]]

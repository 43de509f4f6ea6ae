"""`surefoot.ops` against PyTorch in f64. The tight error bounds are tested in Rust."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from surefoot import ops


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


X, GAMMA, BETA, W = normal(3, 4, 37), normal(37), normal(1, 37)[0], normal(5, 37)
CASES = {
    "gelu": ([X], [], lambda x: functional.gelu(x, approximate="tanh")),
    "elu": ([X], [], functional.elu),
    "softplus": ([X], [], functional.softplus),
    "softcap": ([X], [0.5], lambda x, cap: cap * (x / cap).tanh()),
    "softmax": ([X], [], lambda x: x.softmax(-1)),
    "argmax": ([X], [], lambda x: x.argmax(-1)),
    "rms_norm": ([X, GAMMA], [0.1], lambda x, *rest: functional.rms_norm(x, [37], *rest)),
    "layer_norm": ([X, GAMMA, BETA], [0.1], lambda x, *rest: functional.layer_norm(x, [37], *rest)),
    "dot": ([X, X[::-1].copy()], [], torch.linalg.vecdot),
    "matvec": ([W, GAMMA], [], torch.mv),
    "vecmat": ([normal(5), W, BETA], [], lambda x, w, bias: x @ w + bias),
}


@pytest.mark.parametrize("name", CASES)
def test_follows_torch_in_any_layout(name):
    (arrays, numbers, oracle), function = CASES[name], getattr(ops, name)
    result = function(*arrays, *numbers)
    expected = oracle(*(torch.tensor(array).double() for array in arrays), *numbers)
    assert result.dtype == (np.intp if name == "argmax" else np.float32)
    assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
    for form in [
        np.asfortranarray,
        unaligned,
        np.ndarray.tolist,
        lambda array: array.astype(">f4"),
        lambda array: array[::-1].copy()[::-1],
        lambda array: np.broadcast_to(array, array.shape),
    ]:
        assert_array_equal(function(*map(form, arrays), *numbers), result, strict=True)


def test_one_row_gives_a_scalar():
    assert (ops.dot([1, 2], [3, 4]), ops.argmax([1, 3, 3]), ops.elu(2)) == (11, 1, 2)
    assert isinstance(ops.argmax([1]), np.integer)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_nothing_gives_nothing(shape):
    x, gamma = np.ones(shape), np.ones(shape[-1])
    for result in (
        ops.softmax(x),
        ops.gelu(x),
        ops.rms_norm(x, gamma),
        ops.layer_norm(x, gamma, gamma),
    ):
        assert result.shape == shape
    assert_array_equal(ops.dot(x, x), np.zeros(shape[:-1]))


def test_infinities_and_nan():
    assert ops.softmax([0, -np.inf, 0]).tolist() == [0.5, 0, 0.5]
    for function, least in [(ops.gelu, 0), (ops.elu, -1), (ops.softplus, 0)]:
        assert_array_equal(function([np.nan, -1e4, 1e4]), [np.nan, least, 1e4])


def test_sampling_follows_the_top_logits_and_the_seed():
    logits = np.tile(np.log([1.0, 6.0, 0.5, 2.0]), (4000, 1))
    draws = ops.sample_top_k(logits, 2, 1.0, seed=1)
    assert set(draws) == {1, 3}
    assert np.mean(draws == 1) == pytest.approx(0.75, abs=0.03)
    assert_array_equal(ops.sample_top_k(logits, 2, 1.0, seed=1), draws)
    assert (ops.sample_top_k(logits, 2, 1.0, seed=2) != draws).any()
    assert ops.sample_top_k(logits[0], 4, 0.0) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.argmax([]), ValueError, "argmax"),
        (lambda: ops.argmax(np.ones((2, 0))), ValueError, "argmax"),
        (lambda: ops.sample_top_k([], 1), ValueError, "sample_top_k"),
        (lambda: ops.sample_top_k([1], -1), ValueError, "k must be"),
        (lambda: ops.softmax(1), ValueError, "one axis"),
        (lambda: ops.softcap([1], 0), ValueError, "cap"),
        (lambda: ops.dot([1], [1, 2]), ValueError, "b must have shape"),
        (lambda: ops.rms_norm(np.ones((2, 4)), [1, 1]), ValueError, "gamma must have shape"),
        (lambda: ops.matvec(W, normal(5)), ValueError, "x must have shape"),
        (lambda: ops.vecmat([1], [1]), ValueError, "w must be 2-dimensional"),
        (lambda: ops.gelu([1j]), TypeError, "real numbers"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_two_threads_at_once():
    w, rows = normal(512, 1024), normal(16, 512)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda x: ops.vecmat(x, w), rows))
    assert_array_equal(results, [ops.vecmat(x, w) for x in rows])

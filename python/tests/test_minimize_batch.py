"""`surefoot.minimize_batch`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import surefoot

STARTS = np.random.default_rng(0).uniform(-2, 2, (12, 3))
SCALES = np.geomspace(1e-9, 1e9, len(STARTS))


def values(x, rows):
    return SCALES[rows] * (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)


def gradients(x, rows):
    return SCALES[rows, None] * optimize.rosen_der(x.T).T


def both(x, rows):
    return values(x, rows), gradients(x, rows)


def alone(function, row):
    def one(x):
        found = function(x[None], np.array([row]))
        return tuple(it[0] for it in found) if isinstance(found, tuple) else found[0]

    return one if callable(function) else function


@pytest.mark.parametrize("method", [None, "SSBroyden"])
@pytest.mark.parametrize("bounds", [None, [(-1, 0.7), (None, 2), (0, None)]], ids=["free", "box"])
@pytest.mark.parametrize(
    ("fun", "jac", "options"),
    [
        (both, True, {}),
        (values, gradients, {"maxiter": 25}),
        (values, None, {}),
        (values, "3-point", {"maxfun": 150}),
        (values, None, {"maxfun": 3}),
        (values, "cs", {"gtol": 1e-3}),
    ],
)
def test_each_row_has_the_bits_of_its_problem_alone(fun, jac, options, bounds, method):
    problem = {"bounds": bounds, "options": options, "method": method}
    batch = surefoot.minimize_batch(fun, STARTS, jac=jac, **problem)
    for row, start in enumerate(STARTS):
        result = surefoot.minimize(alone(fun, row), start, jac=alone(jac, row), **problem)
        assert_array_equal(batch.hess_inv[row].todense(), result.pop("hess_inv").todense())
        for field, value in result.items():
            assert_array_equal(batch[field][row], value, f"{field} of row {row}")


def test_one_call_serves_all_that_are_running():
    calls = []
    result = surefoot.minimize_batch(lambda *it: calls.append(it[1]) or both(*it), STARTS, jac=True)
    assert result.success.all()
    assert len(calls) == result.nfev.max()
    assert_array_equal(np.bincount(np.concatenate(calls)), result.nfev)


@pytest.mark.parametrize("jac", [gradients, None])
def test_a_failure_leaves_the_others_alone(jac):
    def failing(x, rows):
        return np.where(
            (rows == 1) | ((rows == 2) & (x[:, 0] != starts[2, 0])), np.nan, values(x, rows)
        )

    starts = STARTS.copy()
    starts[0, 1] = np.inf
    result, usual = (
        surefoot.minimize_batch(*it, jac=jac) for it in [(failing, starts), (values, STARTS)]
    )
    assert result.reason[:2].tolist() == ["nonfinite"] * 2
    assert not result.success[2]
    assert_array_equal(result.x[:2], starts[:2])
    assert_array_equal(result.x[3:], usual.x[3:])


def test_each_problem_can_have_its_own_bounds_and_further_arguments():
    upper = np.arange(6.0).reshape(3, 2)
    for bounds in (np.stack([upper - 9, upper], -1), optimize.Bounds(-9, upper)):
        result = surefoot.minimize_batch(
            lambda x, _, centre: ((x - centre) ** 2).sum(1), np.zeros((3, 2)), 2.5, bounds=bounds
        )
        assert_allclose(result.x, np.minimum(upper, 2.5), atol=1e-6)


def test_no_problems():
    assert surefoot.minimize_batch(both, np.empty((0, 3)), jac=True).x.shape == (0, 3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"x0": STARTS[0]}, "2-dimensional"),
        ({"fun": lambda x, rows: (0.0, x)}, "values must have shape"),
        ({"fun": lambda x, rows: (values(x, rows), x.T)}, "gradients must have shape"),
        ({"bounds": [(0, 1)] * 2}, "2 entries"),
        ({"bounds": np.zeros((5, 3, 2))}, "shape"),
        (
            {"bounds": optimize.Bounds(0, np.where(np.arange(36) == 7, -1, 1).reshape(12, 3))},
            "problem 2",
        ),
        ({"options": {"workers": 2}}, "workers"),
    ],
)
def test_bad_input_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        surefoot.minimize_batch(**{"fun": both, "x0": STARTS, "jac": True} | keywords)

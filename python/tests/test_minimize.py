"""`surefoot.minimize`, `surefoot.lbfgsb` and `surefoot.linalg.lbfgs_direction`."""

import pickle
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from scipy.optimize import rosen, rosen_der
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg
from sklearn.linear_model import Lasso, LogisticRegression

import surefoot
from surefoot.linalg import lbfgs_direction
from test_process import python

START = [-1.2, 1]


def through_scipy(fun, x0, **keywords):
    return optimize.minimize(fun, x0, method=surefoot.lbfgsb, **keywords)


both_fronts = pytest.mark.parametrize("minimize", [surefoot.minimize, through_scipy])


def recorded(fun):
    def wrapper(x):
        wrapper.points.append(x.real.copy())
        return fun(x)

    wrapper.points = []
    return wrapper


@both_fronts
def test_result_has_scipys_fields(minimize):
    theirs = optimize.minimize(rosen, START, jac=rosen_der, method="L-BFGS-B")
    ours = minimize(rosen, START, jac=rosen_der)
    assert set(theirs) <= set(ours)
    assert (ours.success, ours.status, ours["fun"]) == (True, 0, rosen(ours.x))
    assert_array_equal(ours.jac, rosen_der(ours.x))
    assert_allclose(ours.x, 1, atol=1e-5)


def test_hess_inv_is_an_operator_that_meets_the_secant_equation():
    result = surefoot.minimize(rosen, START, jac=rosen_der)
    for operator in (pickle.loads(pickle.dumps(result)).hess_inv, result.hess_inv):
        dense, y = operator.todense(), operator.yk[-1]
        assert_allclose(dense, np.linalg.inv(optimize.rosen_hess([1, 1])), rtol=0.1)
        for product in (operator @ y, y @ operator, dense @ y, aslinearoperator(operator) @ y):
            assert_allclose(product, operator.sk[-1], rtol=1e-6)


@pytest.mark.parametrize("method", ["L-BFGS-B", "SSBroyden"])
def test_hess_inv_is_scipys_linear_operator(method):
    operator = surefoot.minimize(rosen, START, (), method, rosen_der, None).hess_inv
    dense, x = operator.todense(), np.array([0.3, -2.0])
    assert isinstance(operator, LinearOperator)
    assert_allclose(operator.rho, 1 / (operator.sk * operator.yk).sum(1))
    for product in (operator.T @ x, operator.H @ x, (2 * operator - operator) @ x):
        assert_allclose(product, dense @ x)
    assert_allclose(cg(operator, dense @ x, rtol=1e-12)[0], x)
    assert_allclose(pickle.loads(pickle.dumps(operator)).todense(), dense)


def test_hess_inv_keeps_its_pairs_after_a_search_has_failed():
    result = surefoot.minimize(lambda x: rosen(x) + 1, START, jac=rosen_der, tol=0)
    assert result.hess_inv.n_corrs == 10


def test_hess_inv_works_without_scipy():
    code = """
        import sys
        sys.modules["scipy"] = None
        import numpy as np, surefoot
        operator = surefoot.minimize(lambda x: (x @ x, 2 * x), [1.0, 2.0], jac=True).hess_inv
        for product in (operator.T @ np.ones(2), np.ones(2) @ operator, operator.todense().sum(1)):
            assert np.allclose(product, 0.5)
        print(operator.n_corrs > 0)
    """
    assert python(code) == "True"


def test_disp_prints_how_the_run_ended(capsys):
    for disp in (False, True):
        result = surefoot.minimize(rosen, START, jac=rosen_der, options={"disp": disp})
        assert (result.message in capsys.readouterr().out) == disp
    with pytest.warns(RuntimeWarning, match="hess"):
        surefoot.minimize(rosen, START, jac=rosen_der, hess=optimize.rosen_hess)


@both_fronts
@pytest.mark.parametrize("bounds", [None, [(0, 10)], [(0, None)], optimize.Bounds(0, 10)])
@pytest.mark.parametrize("jac", [None, lambda x: 1 - 1 / x])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_backs_off_from_non_finite_values(minimize, bounds, jac):
    result = minimize(lambda x: x - np.log(x), [5], jac=jac, bounds=bounds)
    assert result.success
    assert_allclose(result.x, 1, atol=1e-4)


@pytest.mark.parametrize("jac", [None, "2-point", "3-point", "cs"])
def test_finite_differences_stay_inside_the_bounds(jac):
    lower, upper = np.array([0.1, 2, 0, -5]), np.array([0.3, 2, 1e-9, 5])
    fun = recorded(lambda x: -x[0] + x[1] ** 2 + 1e5 * x[2] + (x[3] - 1) ** 2)
    result = surefoot.minimize(fun, [0.2, 0, 1, 9], jac=jac, bounds=np.c_[lower, upper], tol=1e-12)
    assert ((lower <= fun.points) & (fun.points <= upper)).all()
    assert (result.success, result.nfev) == (True, len(fun.points))
    assert_array_equal(result.x[:3], [0.3, 2, 0])
    assert_allclose(result.jac, [-1, 0, 1e5, 0], rtol=1e-5, atol=1e-5)


@both_fronts
@pytest.mark.parametrize("jac", [None, "2-point", "3-point"])
@pytest.mark.parametrize(("start", "returned"), ["ff", "df", "fd"])
def test_finite_differences_in_single_precision(minimize, jac, start, returned):
    def fun(x):
        return ((x.astype("f") - 3) ** 2).sum().astype(returned)

    assert_allclose(minimize(fun, np.ones(2, start), jac=jac).x, 3, atol=2e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_poisson_regression_with_unscaled_features():
    def loss(w, features, counts):
        z = features @ w
        return np.sum(np.exp(z) - counts * z), (np.exp(z) - counts) @ features

    rng = np.random.default_rng(0)
    for _ in range(60):
        data = rng.normal(size=(50, 3)) * rng.choice([1, 10, 100]), rng.poisson(3, 50)
        result = surefoot.minimize(loss, 0.3 * rng.normal(size=3), data, jac=True)
        best = optimize.minimize(loss, np.zeros(3), data, jac=True, method="BFGS")
        assert result.success
        assert_allclose(result.fun, best.fun, atol=1e-4)


def test_logistic_regression_with_unscaled_features():
    def loss(w, features, labels):
        z = features @ w
        return np.mean(np.logaddexp(0, z) - labels * z), (special.expit(z) - labels) @ features / 80

    rng = np.random.default_rng(0)
    for _ in range(20):
        features, labels = rng.normal(size=(80, 3)) + rng.normal(size=3), rng.random(80) < 0.3
        best = optimize.minimize(loss, np.zeros(3), (features, labels), jac=True, method="BFGS")
        result = surefoot.minimize(loss, np.zeros(3), (features * [0.1, 30, 1e4], labels), jac=True)
        assert result.success
        assert_allclose(result.fun, best.fun, atol=1e-3)


@pytest.mark.parametrize("jac", [None, True])
@pytest.mark.parametrize("width", [1e-6, 1e-9])
def test_a_small_box_is_not_all_minimum(jac, width):
    def fun(x):
        gap = x / width - [0.3, 2]
        return (gap @ gap, 2 * gap / width) if jac else gap @ gap

    result = surefoot.minimize(fun, [0, 0], jac=jac, bounds=[(0, width)] * 2)
    assert_allclose(result.x / width, [0.3, 1], atol=1e-3)


def test_differences_that_rounding_swallows_are_no_minimum():
    result = surefoot.minimize(lambda x: (x[0] - 1e9) ** 2, [0])
    assert result.success
    assert_allclose(result.x, 1e9)
    result = surefoot.minimize(lambda x: rosen(x) + 1e13, START)
    assert (result.reason, "rounding" in result.message) == ("unconfirmed", True)
    assert surefoot.minimize(lambda x: x[0] ** 2 + 1e6, [0]).success


def test_three_points_are_exact_on_a_parabola_even_at_a_bound():
    options = {"maxiter": 0, "finite_diff_rel_step": 0.1}
    bounds = [(1, 9), (0, 2), (0, 9)]
    result = surefoot.minimize(
        lambda x: x @ x, [1, 2, 3], jac="3-point", bounds=bounds, options=options
    )
    assert_allclose(result.jac, [2, 4, 6], rtol=1e-12)


def test_workers_evaluate_the_differences():
    batches = []
    options = {"workers": lambda fun, points: batches.append(1) or map(fun, points)}
    result = surefoot.minimize(rosen, START, options=options)
    assert len(batches) == result.njev
    assert_array_equal(result.x, surefoot.minimize(rosen, START).x)


@pytest.mark.parametrize("jac", [rosen_der, None])
def test_the_budget_holds(jac):
    for budget in range(1, 31):
        fun = recorded(rosen)
        result = surefoot.minimize(fun, START, jac=jac, options={"maxfun": budget})
        assert result.nfev == len(fun.points) <= budget
        assert (result.success, result.status) == (False, 1)
        assert result.fun == rosen(result.x) <= rosen(START)


@both_fronts
def test_both_forms_of_callback(minimize):
    points, values = [], []
    result = minimize(rosen, START, jac=rosen_der, callback=points.append)
    assert len(points) == result.nit

    def stop_at_third(intermediate_result):
        values.append(intermediate_result.fun)
        if len(values) == 3:
            raise StopIteration

    result = minimize(rosen, START, jac=rosen_der, callback=stop_at_third)
    assert (result.success, result.status, result.nit) == (False, 2, 3)
    assert values == [rosen(x) for x in points[:3]]
    assert_array_equal(result.x, points[2])


@both_fronts
@pytest.mark.parametrize("x0", [[0, 0], np.zeros(2, int), np.zeros(4, np.float32)[::2]])
def test_arguments_and_starts(minimize, x0):
    def fun(x, centre):
        x -= centre
        return np.array([x @ x]), list(2 * x)

    assert_allclose(minimize(fun, x0, args=np.array([1.5, 2]), jac=True).x, [1.5, 2])
    assert not np.any(x0)


@pytest.mark.parametrize("error", [KeyError, FloatingPointError, StopIteration, KeyboardInterrupt])
def test_exceptions_come_through(error):
    def fun(x):
        if x[0] == START[0]:
            return rosen(x)
        if error is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        raise error

    for jac in (rosen_der, None):
        with pytest.raises(error):
            surefoot.minimize(fun, START, jac=jac)


@pytest.mark.parametrize(
    ("fun", "x0"),
    [
        (lambda x: (np.inf, x), [1]),
        (lambda x: (1.0, x * np.nan), [1]),
        (lambda x: (1.0, x), [np.nan]),
        (lambda x: (x @ x, -x), [1, 2]),
        (lambda x: (x[0] if x[0] >= 1 else np.nan, [1]), [3]),
    ],
    ids=["value", "gradient", "start", "wrong gradient", "cliff"],
)
def test_a_failure_is_a_result(fun, x0):
    result = surefoot.minimize(fun, x0, jac=True)
    assert (result.success, result.status) == (False, 2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bounds": [(1, 0), (0, 1)]}, "bounds .* of variable 0"),
        ({"bounds": [(0, 1), (np.nan, 1)]}, "variable 1"),
        ({"bounds": [(0, 1)] * 3}, "3 entries"),
        ({"bounds": (0, 1)}, "for each variable"),
        ({"jac": lambda x: [1, 2, 3]}, "gradient has 3 elements"),
        ({"jac": "4-point"}, "jac must be"),
        ({"options": {"maxcor": 0}}, "maxcor"),
        ({"l1": -1}, "L1 weight"),
        ({"method": "BFGS"}, "method"),
        ({"constraints": {"type": "eq", "fun": sum}}, "constraints"),
    ],
)
def test_bad_input_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        surefoot.minimize(rosen, START, **keywords)


def test_scipys_other_arguments():
    for method in ("L-BFGS-B", "l-bfgs-b"):
        assert surefoot.minimize(rosen, START, method=method, jac=rosen_der, constraints=[]).success
    with pytest.raises(ValueError, match="constraints"):
        through_scipy(rosen, START, constraints={"type": "eq", "fun": sum})
    with pytest.warns(UserWarning, match="maxitr"):
        through_scipy(rosen, START, options={"maxitr": 1, "disp": True})
    result = through_scipy(rosen, START, jac=rosen_der, tol=0.5, options={"maxiter": 1e6})
    assert isinstance(result, optimize.OptimizeResult)
    assert result.nit < 5


def test_matches_logistic_regression():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 12))
    labels = rng.random(400) < special.expit(features @ rng.normal(size=12) + 0.5)

    def loss(w):
        z = features @ w[1:] + w[0]
        errors = special.expit(z) - labels
        value = np.sum(np.logaddexp(0, z) - labels * z) + w[1:] @ w[1:] / 2
        return value, np.r_[errors.sum(), errors @ features + w[1:]]

    result = surefoot.minimize(loss, np.zeros(13), jac=True, options={"ftol": 0, "gtol": 1e-10})
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(features, labels)
    assert result.reason == "gradient_tolerance"
    assert_allclose(result.x, np.r_[theirs.intercept_, theirs.coef_[0]], atol=1e-9)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("alpha", [0.01, 0.3])
@pytest.mark.parametrize(("rows", "shared"), [(200, 0), (200, 2), (40, 0.5)])
def test_matches_lasso_with_the_same_zeros(rows, shared, alpha, positive):
    rng = np.random.default_rng(1)
    a = rng.normal(size=(rows, 80)) + shared * rng.normal(size=(rows, 1))
    b = a[:, :10] @ rng.normal(size=10) + 0.3 * rng.normal(size=rows)
    theirs = Lasso(alpha, fit_intercept=False, positive=positive, tol=1e-13, max_iter=10**6)
    theirs = theirs.fit(a, b).coef_

    def loss(w):
        return np.mean((a @ w - b) ** 2) / 2, (a @ w - b) @ a / rows

    problem = {"jac": True, "l1": alpha, "bounds": [(0, None)] if positive else None}
    for options, error in (({}, 1e-2), ({"ftol": 0, "gtol": 1e-10}, 1e-7)):
        result = surefoot.minimize(loss, np.zeros(80), **problem, options=options)
        print(result.nfev, abs(result.x - theirs).max(), np.sum((result.x == 0) != (theirs == 0)))
        assert result.success
        assert_allclose(result.x, theirs, atol=error)
    assert_array_equal(result.x == 0, theirs == 0)
    assert_allclose(result.fun, loss(theirs)[0] + alpha * abs(theirs).sum())


def test_direction():
    assert_array_equal(lbfgs_direction([1, 0, 0], [[1, 0, 0]], [[2, 0, 0]]), [-0.5, 0, 0])
    assert_array_equal(lbfgs_direction([1, 2], [], []), [-1, -2])
    assert_array_equal(lbfgs_direction([1, 2], [[1, 0]], [[-1, 0]]), [-1, -2])
    g, s = np.ones(4, np.float32), np.eye(4, dtype=np.float32).T[:2]
    assert lbfgs_direction(g, s, 4 * s).dtype == np.float32
    with pytest.raises(ValueError, match="shape"):
        lbfgs_direction(g, s, s[:1])

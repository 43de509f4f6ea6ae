"""`success` means a minimum, in any units."""

import numpy as np
import pytest
import torch
from numpy import exp
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.optimize import rosen, rosen_der

import surefoot
import surefoot.torch as optim

START = np.array([-1.2, 1])

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both_methods = pytest.mark.parametrize("method", ["L-BFGS-B", "SSBroyden"])
both_gradients = pytest.mark.parametrize("is_exact", [True, False], ids=["exact", "differences"])


def solve(fun, x0, is_exact=True, **keywords):
    def both(x):
        steps = 1e-30 * np.where(x == 0, 1, abs(x))
        return fun(x), np.imag([fun(z) for z in x + 1j * np.diag(steps)]) / steps

    return surefoot.minimize(both if is_exact else fun, x0, jac=is_exact, **keywords)


@both_methods
@both_gradients
@pytest.mark.parametrize(("shift", "scale", "unit"), [(1e7, 1, 1), (0, 1e-8, 1), (0, 1, 1e6)])
def test_rosenbrock_in_other_units(shift, scale, unit, is_exact, method):
    result = solve(lambda x: scale * rosen(x / unit) + shift, unit * START, is_exact, method=method)
    assert result.success
    assert_allclose(result.x / unit, 1, atol=1e-3)


@both_gradients
def test_a_start_that_meets_the_tolerance_far_from_the_minimum(is_exact):
    result = solve(lambda x: (x[0] / 1e6 - 3) ** 2, [0], is_exact)
    assert result.success
    assert_allclose(result.x, 3e6, rtol=1e-6)


def valleys(rng, variables):
    def both(z):
        (a, b), gradient = z.reshape(-1, 2).T, np.empty_like(z)
        gradient[::2], gradient[1::2] = -400 * a * (b - a * a) - 2 * (1 - a), 200 * (b - a * a)
        return np.sum(100 * (b - a * a) ** 2 + (1 - a) ** 2), gradient

    return both, np.resize(START, variables) * rng.uniform(0.8, 1.2, variables), 1


def bowl(rng, variables):
    """Some of its variables have their minimum at 0, and they may all start there."""
    mixing = rng.normal(size=(2 * variables, variables)) / variables**0.5
    minimum = rng.normal(size=variables) * (rng.random(variables) < 0.8)

    def both(z):
        gaps = mixing @ (z - minimum)
        return np.logaddexp(gaps, -gaps).sum(), np.tanh(gaps) @ mixing

    return both, rng.normal(size=variables) * (rng.random() < 0.7), minimum


@pytest.mark.parametrize("problem", [valleys, bowl])
@pytest.mark.parametrize(
    ("variables", "count", "keywords"),
    [
        (2, 100, {}),
        (8, 40, {}),
        (40, 10, {}),
        (300, 3, {}),
        (4, 20, {"jac": None}),
        (6, 20, {"method": "SSBroyden"}),
        (6, 20, {"bounds": 5}),
        (6, 20, {"tol": 1e-12}),
    ],
    ids=str,
)
def test_no_shift_or_scale_gives_a_false_success(problem, variables, count, keywords):
    rng, solved = np.random.default_rng(variables), 0
    for case in range(count):
        both, start, minimum = problem(rng, variables)
        scale, shift = 10 ** rng.uniform([-12, 0], 12) * [1, rng.integers(-1, 2)]
        units = 10 ** rng.uniform(-12, 12, rng.choice([1, variables])) * np.ones(variables)

        def fun(x, both=both, scale=scale, shift=shift, units=units):
            value, gradient = both(x / units)
            value = scale * value + shift
            return value if "jac" in keywords else (value, scale * gradient / units)

        box = {"bounds": np.c_[-5 * units, 5 * units]} if "bounds" in keywords else {}
        result = surefoot.minimize(fun, start * units, **{"jac": True} | keywords | box)
        assert not result.success or abs(result.x / units - minimum).max() < 1e-2, case
        solved += result.success
    assert solved >= (0.4 if "jac" in keywords else 0.65) * count


def decays(b, t):
    return b[::2] @ exp(-np.outer(b[1::2], t))


def ratio(b, t):
    above = len(b) // 2 + 1
    return np.polyval(b[:above][::-1], t) / np.polyval([*b[above:][::-1], 1], t)


def logistic(b, t):
    return b[0] / (1 + b[1] * exp(-b[2] * t))


def peaks(b, t):
    return sum(top * exp(-(((t - at) / width) ** 2) / 2) for top, at, width in b.reshape(-1, 3))


# The model, the planted answer, and the range of its argument.
FITS = [
    (decays, [5e4, 3e-4], (0, 1e4)),
    (decays, [2e-9, 7e6], (0, 5e-7)),
    (decays, [900, 0.002, 150, 0.03], (0, 1500)),
    (decays, [1e-3, 5e5, 4e-4, 4e4], (0, 1e-4)),
    (decays, [6e7, 1e-5, -4e7, 2e-4], (0, 2e5)),
    (decays, [100, 0.001, 300, 0.008, 700, 0.05], (0, 3000)),
    (lambda b, t: b[0] * (1 - exp(-b[1] * t)), [240, 5e-4], (70, 5000)),
    (lambda b, t: b[0] * exp(-b[1] * t) + b[2], [2e-6, 4e3, 3e-7], (0, 1e-3)),
    (ratio, [2e5, 30, 4e-3], (0, 2000)),
    (ratio, [3e-8, 2e-2, 5e4], (0, 1e-4)),
    (ratio, [1.7, -0.14, 0.0026, -0.0017, 2.2e-5], (10, 370)),
    (ratio, [4e3, 20, 1e-3, 1e-3, 4e-6], (0, 2000)),
    (ratio, [1, -0.12, 4e-3, -1.4e-6, -6e-3, 2.4e-4, -1.2e-7], (20, 850)),
    (logistic, [2e5, 300, 4e-4], (0, 3e4)),
    (logistic, [3e-6, 50, 2e3], (0, 4e-3)),
    (logistic, [9e9, 1e4, 0.08], (0, 200)),
    (lambda b, t: b[0] * exp(-b[1] * exp(-b[2] * t)), [7e-4, 6, 25], (0, 0.3)),
    (peaks, [3e4, 2e-7, 8e-8], (-2e-7, 6e-7)),
    (peaks, [5e-5, 3e5, 1.5e5], (-3e5, 1e6)),
    (peaks, [800, -40, 20, 0.5e3, 60, 25], (-150, 200)),
    (lambda b, t: b[0] / (1 + ((t - b[1]) / b[2]) ** 2) + b[3], [2e-3, 1e9, 4e8, 1e-4], (0, 4e9)),
    (lambda b, t: b[0] * t ** b[1], [2e-5, 1.7], (10, 1e4)),
]


@both_gradients
def test_badly_scaled_fits_from_near_and_far(is_exact):
    rng, outcomes = np.random.default_rng(0), []
    for model, answer, span in FITS:
        answer, t = np.array(answer), np.linspace(*span, 100)

        def squares(b, model=model, t=t, data=model(answer, t)):  # noqa: B008
            return np.sum((model(b, t) - data) ** 2)

        for spread in (1.1, 3):
            start = answer * spread ** rng.uniform(-1, 1, len(answer))
            result = solve(squares, start, is_exact)
            # Terms may swap places, so it is the fit that counts.
            outcomes.append((result.fun < 1e-6 * squares(1.01 * answer), result.success))
    is_solved, is_claimed = np.transpose(outcomes)
    solved, false = np.mean(is_solved & is_claimed), np.mean(is_claimed & ~is_solved)
    print(f"Of {len(outcomes)} fits, {solved:.0%} are solved and {false:.0%} are false successes.")
    assert solved >= 0.85
    assert false <= 0.05


def test_terms_that_have_merged_part_again():
    t = np.linspace(0, 1500, 100)
    data = decays(np.array([900, 0.002, 150, 0.03]), t)
    merged = optimize.curve_fit(lambda t, *b: decays(np.array(b), t), t, data, [900, 2e-3])[0]
    start = [merged[0] + 3000, merged[1], -3000, merged[1]]
    assert solve(lambda b: np.sum((decays(b, t) - data) ** 2), start).fun < 1e-6


@both_gradients
@pytest.mark.parametrize(
    ("fun", "x0", "least"),
    [
        (lambda x: x[0] ** 2 - x[1] ** 2 + x[1] ** 4, [1, 0], -0.25),
        (lambda x: (x[0] * x[1] - 1) ** 2, [0, 0], 0),
        (lambda x: np.cos(x[0]), [0], -1),
        (lambda x: (x[0] - 1) ** 2 + 1, [3, 5], 1),
        (lambda x: (x[0] + x[1] - 1) ** 2 + 2, [3, 5], 2),
        (lambda x: x[0] ** 4 + (x[1] - 1) ** 2 + 1, [1.3, 0], 1),
        (lambda x: np.cosh(x).sum(), [1, 2, 3], 3),
    ],
    ids=["saddle", "product", "maximum", "unused", "redundant", "quartic", "origin"],
)
def test_degenerate_points(fun, x0, least, is_exact):
    result = solve(fun, np.array(x0, float), is_exact)
    assert result.success
    assert_allclose(result.fun, least, atol=1e-9)


def test_redundant_variables_stay_where_the_steps_took_them():
    assert_allclose(solve(lambda x: (x[0] + x[1] - 1) ** 2 + 2, [3.0, 5.0]).x, [-0.5, 1.5])


@pytest.mark.parametrize(
    "fun",
    [lambda x: exp(-x[0]), lambda x: -exp(-((x[0] - 40) ** 2)), lambda x: 0 * x[0]],
    ids=["asymptote", "far peak", "constant"],
)
@pytest.mark.parametrize("shift", [0, 1])
def test_a_plateau_is_no_success(fun, shift):
    result = solve(lambda x: fun(x) + shift, [1.0])
    assert result.nfev < 500
    assert (result.reason, result.success, result.status) == ("plateau", False, 2)


def test_a_tolerance_of_the_callers_ends_the_run_where_scipy_does():
    for scale, gtol, success in [(1, 1e-2, True), (1e-8, 1e-5, False)]:
        problem = {"jac": lambda x, scale=scale: scale * rosen_der(x), "options": {"gtol": gtol}}
        problem |= {"fun": lambda x, scale=scale: scale * rosen(x), "x0": START}
        result = surefoot.minimize(**problem)
        assert abs(result.jac).max() <= gtol
        assert result.nit <= optimize.minimize(**problem, method="L-BFGS-B").nit + 2
        assert (result.success, result.reason == "unconfirmed") == (success, not success)


@pytest.mark.parametrize("variables", [4, 6, 20])
@pytest.mark.parametrize(("gap", "noise"), [(1e-3, 0), (1e-4, 0.1)])
def test_nearly_collinear_features(variables, gap, noise):
    for rng in map(np.random.default_rng, range(10)):
        a = rng.normal(size=(100, variables))
        a[:, 1] = a[:, 0] + gap * a[:, 1]
        b = a @ np.arange(1, variables + 1) + noise * rng.normal(size=100)
        result = solve(lambda x, a=a, b=b: np.sum((a @ x - b) ** 2), np.zeros(variables))
        assert result.success
        assert_allclose(result.x, np.linalg.lstsq(a, b)[0], rtol=1e-2)


@pytest.mark.parametrize("variables", [10, 40, 300])
@pytest.mark.parametrize("options", [{}, {"gtol": 1e-4, "ftol": 1e-14}], ids=["default", "loose"])
def test_a_result_is_a_success_as_a_start_too(variables, options):
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(2000, variables)), rng.random(2000) < 0.5

    def loss(w):
        z = features @ w
        return np.mean(np.logaddexp(0, z) - labels * z), (
            1 / (1 + exp(-z)) - labels
        ) @ features / 2000

    start = np.zeros(variables)
    for _ in range(2):
        result = surefoot.minimize(loss, start, jac=True, options=options)
        assert result.success
        start = result.x


@pytest.mark.parametrize(
    ("fun", "x0"),
    [
        (lambda x: x[0] ** 2 + 100, [1]),
        (lambda x: (x[0] - 0.01) ** 2 + 1e3, [0]),
        (lambda x: np.linspace(1, 10, 50) @ x**2 + 1, np.ones(50)),
    ],
)
def test_differences_find_a_minimum_near_zero(fun, x0):
    result = surefoot.minimize(fun, x0)
    assert result.success
    assert result.nfev < 3000


def test_many_variables_in_different_units_are_rescaled():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(900, 300)) * 10 ** rng.uniform(-2, 2, 300), rng.normal(size=900)
    result = surefoot.minimize(lambda x: ((r := a @ x - b) @ r, 2 * r @ a), np.zeros(300), jac=True)
    assert result.success
    assert result.nfev < 400
    assert_allclose(result.fun, np.linalg.lstsq(a, b)[1], rtol=1e-7)


@pytest.mark.parametrize("cls", [optim.LBFGS, optim.SSBroyden])
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1e5, 1), (0, 1e-8)])
def test_pytorch_converges_only_at_the_minimum(cls, search, shift, scale):
    starts, claims = [START, *np.random.default_rng(0).uniform(-2, 2, (5, 2))], 0
    for start in starts:
        x = torch.tensor(start, dtype=torch.float32, requires_grad=True)
        optimizer = cls([x], max_iter=100, line_search_fn=search)

        def closure(x=x):
            x.grad = None
            loss = scale * (100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2) + shift
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
            assert not optimizer.last_step.converged or (x - 1).abs().max() < 1e-2
        claims += optimizer.last_step.converged
    assert claims >= 5 or (shift, scale) != (0, 1)


@pytest.mark.parametrize("gtol", [1e-4, 1e-6, None])
def test_a_loss_in_single_precision_takes_about_scipys_evaluations(gtol):
    from sklearn._loss.loss import HalfBinomialLoss
    from sklearn.datasets import load_breast_cancer
    from sklearn.linear_model._linear_loss import LinearModelLoss

    features, labels = (it.astype("f") for it in load_breast_cancer(return_X_y=True))
    features, loss = (features - features.mean(0)) / features.std(0), HalfBinomialLoss()

    def fun(w):
        model = LinearModelLoss(loss, fit_intercept=True)
        return model.loss_gradient(w.astype("f"), features, labels, None, 1 / len(labels))

    options = {"maxls": 50, "gtol": gtol, "ftol": 64 * np.finfo(float).eps} if gtol else {}
    ours, theirs = (
        minimize(fun, np.zeros(31, "f"), jac=True, method="L-BFGS-B", options=options)
        for minimize in (surefoot.minimize, optimize.minimize)
    )
    assert ours.success
    assert ours.nfev <= 1.5 * theirs.nfev
    assert ours.fun <= theirs.fun + 1e-6

"""Standard problems, beside SciPy's L-BFGS-B. Run with `-s` to see the table.

The sums of squares are from Moré, Garbow and Hillstrom, "Testing unconstrained optimization
software" (1981), and those named HS from Hock and Schittkowski's collection (1981).
"""

import numpy as np
import pytest
from numpy import arange, cos, exp, log, pi, sin, sqrt
from scipy import optimize

import surefoot


def squares(residuals):
    return lambda x: sum(np.sum(np.square(part)) for part in residuals(x))


def padded(x):
    return np.concatenate([[0], x, [0]])


@squares
def rosenbrock(x):
    return 10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]


@squares
def freudenstein_roth(x):
    a, b = x
    return -13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b


@squares
def powell_badly_scaled(x):
    return 1e4 * x[0] * x[1] - 1, exp(-x[0]) + exp(-x[1]) - 1.0001


@squares
def brown_badly_scaled(x):
    return x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2


@squares
def beale(x):
    return [[1.5, 2.25, 2.625] - x[0] * (1 - x[1] ** arange(1, 4))]


@squares
def jennrich_sampson(x):
    i = arange(1, 11)
    return [2 + 2 * i - exp(i * x[0]) - exp(i * x[1])]


@squares
def helical_valley(x):
    turn = np.arctan(x[1] / x[0]) / (2 * pi) + (0.5 if x[0].real < 0 else 0)
    return 10 * (x[2] - 10 * turn), 10 * (sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]


@squares
def bard(x):
    y = [14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]
    u = arange(1, 16)
    return [np.divide(y, 100) - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2])]


@squares
def gaussian(x):
    half = [9, 44, 175, 540, 1295, 2420, 3521]
    y, t = np.divide([*half, 3989, *half[::-1]], 1e4), (8 - arange(1, 16)) / 2
    return [x[0] * exp(-x[1] * (t - x[2]) ** 2 / 2) - y]


@squares
def gulf(x):
    t = arange(1, 100) / 100
    gap = 25 + (-50 * log(t)) ** (2 / 3) - x[1]
    return [exp(-((gap * np.sign(gap.real)) ** x[2]) / x[0]) - t]


@squares
def box(x):
    t = arange(1, 11) / 10
    return [exp(-t * x[0]) - exp(-t * x[1]) - x[2] * (exp(-t) - exp(-10 * t))]


@squares
def powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return a + 10 * b, sqrt(5) * (c - d), (b - 2 * c) ** 2, sqrt(10) * (a - d) ** 2


@squares
def wood(x):
    a, b, c, d = x
    valleys = 10 * (b - a * a), 1 - a, sqrt(90) * (d - c * c), 1 - c
    return *valleys, sqrt(10) * (b + d - 2), (b - d) / sqrt(10)


@squares
def kowalik_osborne(x):
    y = np.divide([1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246], 1e4)
    u = np.array([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return [y - x[0] * (u * u + u * x[1]) / (u * u + u * x[2] + x[3])]


@squares
def brown_dennis(x):
    t = arange(1, 21) / 5
    return [(x[0] + t * x[1] - exp(t)) ** 2 + (x[2] + x[3] * sin(t) - cos(t)) ** 2]


@squares
def biggs(x):
    t = arange(1, 14) / 10
    y = exp(-t) - 5 * exp(-10 * t) + 3 * exp(-4 * t)
    return [x[2] * exp(-t * x[0]) - x[3] * exp(-t * x[1]) + x[5] * exp(-t * x[4]) - y]


@squares
def watson(x):
    powers = np.vander(arange(1, 30) / 29, len(x), increasing=True)
    slope = powers[:, :-1] @ (arange(1, len(x)) * x[1:])
    return slope - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1


@squares
def penalty_1(x):
    return sqrt(1e-5) * (x - 1), x @ x - 0.25


@squares
def penalty_2(x):
    i, e, a = arange(2, len(x) + 1), exp(x / 10), sqrt(1e-5)
    fit = a * (e[1:] + e[:-1] - exp(i / 10) - exp((i - 1) / 10))
    return x[0] - 0.2, fit, a * (e[1:] - exp(-0.1)), arange(len(x), 0, -1) @ x**2 - 1


@squares
def variably_dimensioned(x):
    total = arange(1, len(x) + 1) @ (x - 1)
    return x - 1, total, total**2


@squares
def trigonometric(x):
    return [len(x) - cos(x).sum() + arange(1, len(x) + 1) * (1 - cos(x)) - sin(x)]


@squares
def brown_almost_linear(x):
    return x[:-1] + x.sum() - len(x) - 1, x.prod() - 1


T = arange(1, 11) / 11


@squares
def boundary_value(x):
    return [2 * x - padded(x)[:-2] - padded(x)[2:] + (x + T + 1) ** 3 / 242]


@squares
def integral_equation(x):
    return [x + (np.minimum.outer(T, T) - np.outer(T, T)) @ (x + T + 1) ** 3 / 22]


@squares
def broyden_tridiagonal(x):
    return [(3 - 2 * x) * x - padded(x)[:-2] - 2 * padded(x)[2:] + 1]


@squares
def broyden_banded(x):
    band = sum(np.eye(len(x), k=k) for k in (-5, -4, -3, -2, -1, 1))
    return [x * (2 + 5 * x * x) + 1 - band @ (x * (1 + x))]


@squares
def linear_full_rank(x):
    return x - x.sum() / len(x) - 1, np.full(len(x), -x.sum() / len(x) - 1)


@squares
def chebyquad(x):
    integrals = [0 if i % 2 else -1 / (i * i - 1) for i in range(1, len(x) + 1)]
    return [np.polynomial.chebyshev.chebvander(2 * x - 1, len(x)).mean(0)[1:] - integrals]


def hs5(x):
    return sin(x[0] + x[1]) + (x[0] - x[1]) ** 2 - 1.5 * x[0] + 2.5 * x[1] + 1


def hs110(x):
    return np.sum(log(x - 2) ** 2 + log(10 - x) ** 2) - x.prod() ** 0.2


def obstacle(x):
    return np.sum(np.diff(padded(x)) ** 2) * len(x) / 2 + 8 * x.mean()


def torsion(x):
    grid = np.pad(x.reshape(12, 12), 1)
    return sum(np.sum(np.diff(grid, axis=axis) ** 2) for axis in (0, 1)) / 2 - 10 * x.mean()


EDGE = np.minimum(arange(1, 13), arange(12, 0, -1)) / 13

# The objective, the start, and the bounds if there are any.
PROBLEMS = {
    "Rosenbrock": (rosenbrock, [-1.2, 1]),
    "Freudenstein-Roth": (freudenstein_roth, [0.5, -2]),
    "Powell badly scaled": (powell_badly_scaled, [0, 1]),
    "Brown badly scaled": (brown_badly_scaled, [1, 1]),
    "Beale": (beale, [1, 1]),
    "Jennrich-Sampson": (jennrich_sampson, [0.3, 0.4]),
    "helical valley": (helical_valley, [-1, 0, 0]),
    "Bard": (bard, [1, 1, 1]),
    "Gaussian": (gaussian, [0.4, 1, 0]),
    "Gulf": (gulf, [5, 2.5, 0.15]),
    "Box": (box, [0, 10, 20]),
    "Powell singular": (powell_singular, [3, -1, 0, 1]),
    "Wood": (wood, [-3, -1, -3, -1]),
    "Kowalik-Osborne": (kowalik_osborne, [0.25, 0.39, 0.415, 0.39]),
    "Brown-Dennis": (brown_dennis, [25, 5, -5, -1]),
    "Biggs": (biggs, [1, 2, 1, 1, 1, 1]),
    "Watson": (watson, [0] * 6),
    "extended Rosenbrock": (rosenbrock, [-1.2, 1] * 20),
    "extended Powell": (powell_singular, [3, -1, 0, 1] * 5),
    "penalty I": (penalty_1, arange(1, 11)),
    "penalty II": (penalty_2, [0.5] * 10),
    "variably dimensioned": (variably_dimensioned, 1 - arange(1, 11) / 10),
    "trigonometric": (trigonometric, [0.1] * 10),
    "Brown almost linear": (brown_almost_linear, [0.5] * 10),
    "boundary value": (boundary_value, T * (T - 1)),
    "integral equation": (integral_equation, T * (T - 1)),
    "Broyden tridiagonal": (broyden_tridiagonal, [-1] * 10),
    "Broyden banded": (broyden_banded, [-1] * 10),
    "linear, full rank": (linear_full_rank, [1] * 10),
    "Chebyquad": (chebyquad, arange(1, 9) / 9),
    "HS1": (rosenbrock, [-2, 1], [-np.inf, -1.5], np.inf),
    "HS2": (rosenbrock, [-2, 1], [-np.inf, 1.5], np.inf),
    "HS3": (lambda x: x[1] + 1e-5 * (x[1] - x[0]) ** 2, [10, 1], [-np.inf, 0], np.inf),
    "HS4": (lambda x: (x[0] + 1) ** 3 / 3 + x[1], [1.125, 0.125], [1, 0], np.inf),
    "HS5": (hs5, [0, 0], [-1.5, -3], [4, 3]),
    "HS38": (wood, [-3, -1, -3, -1], -10, 10),
    "HS45": (lambda x: 2 - x.prod() / 120, [2] * 5, 0, arange(1, 6)),
    "HS110": (hs110, [9] * 10, 2.001, 9.999),
    "boxed Rosenbrock": (rosenbrock, [-1.2, 1] * 20, -2, np.linspace(0.3, 1.5, 40)),
    "boxed Powell": (powell_singular, [3, -1, 0, 1] * 5, [0.1, -20, -1, -1] * 5, 50),
    "boxed Chebyquad": (chebyquad, arange(1, 9) / 9, 0.1, 0.85),
    "obstacle": (obstacle, [0] * 60, -0.5 + 0.2 * sin(arange(60) / 4), np.inf),
    "torsion": (torsion, [0] * 144, -np.inf, np.minimum.outer(EDGE, EDGE).ravel()),
}


def with_gradient(function):
    """A complex step gives derivatives to full precision."""

    def both(x):
        with np.errstate(all="ignore"):
            return function(x), np.imag([function(z) for z in x + 1e-100j * np.eye(len(x))]) * 1e100

    return both


@pytest.mark.parametrize("options", [{}, {"ftol": 1e-15, "gtol": 1e-7}], ids=["default", "tight"])
def test_solves_what_scipy_solves_in_about_as_few_evaluations(options):
    ratios, misled, unsolved = [], [], []
    for name, (function, start, *box) in PROBLEMS.items():
        problem = {"jac": True, "bounds": optimize.Bounds(*box) if box else None}
        problem |= {"fun": with_gradient(function), "x0": start, "options": options}
        ours, theirs = surefoot.minimize(**problem), optimize.minimize(**problem, method="L-BFGS-B")
        print(
            f"{name:22} {ours.fun:14.7e} {ours.nfev:4} {ours.reason:18}",
            f"SciPy {theirs.fun:14.7e} {theirs.nfev:4} {theirs.success}",
        )
        if theirs.success:
            # SciPy has not solved a problem where it reports success well above a lower value.
            is_solved = theirs.fun <= ours.fun + 1e-4 * max(1, abs(ours.fun))
            (ratios if is_solved else misled).append(ours.nfev / theirs.nfev)
            if not (ours.success and ours.fun <= theirs.fun + 1e-6 * max(1, abs(theirs.fun))):
                unsolved.append(name)
    mean = exp(log(ratios).mean())
    print(f"{len(ratios)} problems; evaluations over SciPy's, geometric mean: {mean:.3f}")
    print(f"With {len(misled)} false successes of SciPy's: {exp(log(ratios + misled).mean()):.3f}")
    assert len(ratios) >= 25
    assert not unsolved
    # The check of a minimum takes evaluations that SciPy does not make.
    assert mean <= (1.1 if options else 1.25)


@pytest.mark.parametrize("seed", range(5))
def test_bounded_iterates_are_scipys(seed):
    """Both compute the same Cauchy point and subspace step, while variables come and go."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(220, 200)) / 10, rng.normal(size=220)
    problem = {"fun": lambda x: (np.sum((a @ x - b) ** 2) / 2, (a @ x - b) @ a), "jac": True}
    problem |= {"x0": np.zeros(200), "bounds": optimize.Bounds(-rng.random(200), rng.random(200))}
    problem |= {"options": {"maxiter": 15, "maxcor": 4}}
    ours, theirs = [], []
    surefoot.minimize(**problem, callback=ours.append)
    optimize.minimize(**problem, callback=theirs.append, method="L-BFGS-B")
    np.testing.assert_allclose(ours, theirs, atol=1e-10)

"""L-BFGS beside SciPy and PyTorch: the solver's time per iteration, without the objective's.

The history holds 10 pairs, and timing starts once it is full.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize

import surefoot
import surefoot.torch
from _stopwatch import heading, medians, row, selection

HISTORY = 10


class Clock:
    """Runs only between one evaluation of the objective and the next."""

    def __init__(self) -> None:
        self._total, self._since = 0.0, time.perf_counter()

    def now(self) -> float:
        return self._total + time.perf_counter() - self._since

    def __enter__(self) -> None:
        self._total = self.now()

    def __exit__(self, *_: object) -> None:
        self._since = time.perf_counter()


def quadratic(variables: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Curvatures and a centre. The curvatures differ so widely that no run ends early."""
    rng = np.random.default_rng(0)
    return rng.permutation(np.geomspace(1e-6, 1, variables)), rng.uniform(-1, 1, variables)


def scipy_style(minimize: Callable[..., Any], variables: int, bounded: bool, timed: int) -> float:
    (curvatures, centre), clock = quadratic(variables), Clock()
    # For each evaluation, the solver's time so far.
    marks: list[float] = []

    def objective(x: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        marks.append(clock.now())
        with clock:
            offset = x - centre
            gradient = curvatures * offset
            offset *= gradient
            value = float(offset.sum()) / 2
            del offset
        return value, gradient

    def run(iterations: int) -> int:
        # A fifth of the centre's elements lie outside these bounds.
        bounds = optimize.Bounds(-0.8, 0.8) if bounded else None
        options = {"maxcor": HISTORY, "maxiter": iterations, "ftol": 0, "gtol": 0}
        result = minimize(objective, np.zeros(variables), jac=True, bounds=bounds, options=options)
        assert result.nit == iterations, result.message
        return int(result.nfev)

    evaluations = run(HISTORY + 2 + timed)
    # Evaluations beyond one an iteration are all charged to the timed part.
    return (marks[evaluations - 1] - marks[HISTORY + 2]) / timed


def scipy_bfgs(*problem: Any, options: dict[str, Any], **keywords: Any) -> Any:
    own = {name: options[name] for name in ("maxiter", "gtol")}
    return optimize.minimize(*problem, method="BFGS", options=own, **keywords)


def torch_style(make: Callable[..., Any], variables: int, timed: int) -> float:
    curvatures, centre = (torch.from_numpy(part).float() for part in quadratic(variables))
    x, clock = torch.nn.Parameter(torch.zeros(variables)), Clock()
    marks: list[float] = []

    def closure() -> torch.Tensor:
        marks.append(clock.now())
        with clock, torch.no_grad():
            offset = x - centre
            x.grad = curvatures * offset
            return offset @ x.grad / 2

    limits = {"max_iter": HISTORY + 3 + timed, "tolerance_grad": 0, "tolerance_change": 0}
    make([x], history_size=HISTORY, **limits).step(closure)
    return (marks[HISTORY + 2 + timed] - marks[HISTORY + 2]) / timed


def rosenbrock(x: NDArray[np.float64], *_: object) -> tuple[Any, NDArray[np.float64]]:
    """The chained function and its gradient, for one point or for each row."""
    here, gradient = x[..., :-1], np.zeros_like(x)
    across = x[..., 1:] - here * here
    gradient[..., :-1] = -400 * here * across - 2 * (1 - here)
    gradient[..., 1:] += 200 * across
    return (100 * across * across + (1 - here) ** 2).sum(-1), gradient


def batch_and_loop(rounds: int) -> list[float]:
    """Whole solves, with the objective's time."""
    starts = np.random.default_rng(0).uniform(-2, 2, (512, 6))
    problem: dict[str, Any] = {"jac": True, "bounds": [(-2, 2)] * 6}
    return medians(
        rounds,
        lambda: surefoot.minimize_batch(rosenbrock, starts, **problem),
        lambda: [optimize.minimize(rosenbrock, x, method="L-BFGS-B", **problem) for x in starts],
    )


def compare(rounds: int, *contenders: Callable[[], float]) -> list[float]:
    """The median of what each contender reports, taking turns."""
    turns = [[contender() for contender in contenders] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def main() -> None:
    chosen = selection(__doc__, rounds=3)
    fronts = surefoot.minimize, partial(optimize.minimize, method="L-BFGS-B")
    heading("L-BFGS, per iteration")
    for work, variables, bounded, timed, repeats, target in [
        ("2^20 variables, f64, unbounded", 2**20, False, 10, 1, 4),
        ("2^20 variables, f64, with bounds", 2**20, True, 10, 1, 2),
        ("10 variables", 10, False, 60, 20, 3),
        ("1,000 variables", 1000, False, 200, 5, 3),
    ]:
        if chosen.wants(work):
            runs = (partial(scipy_style, front, variables, bounded, timed) for front in fronts)
            ours, theirs = compare(chosen.rounds * repeats, *runs)
            row(work, ours, "SciPy", theirs, target)

    if chosen.wants(work := "2^20 variables, f32"):
        classes = surefoot.torch.LBFGS, torch.optim.LBFGS
        ours, theirs = compare(
            chosen.rounds, *(partial(torch_style, c, 2**20, 20) for c in classes)
        )
        row(work, ours, "torch.optim.LBFGS", theirs, 1.6)

    if chosen.wants(work := "SSBroyden, 2,000 variables"):
        dense = partial(surefoot.minimize, method="SSBroyden")
        ours, theirs = compare(
            chosen.rounds,
            partial(scipy_style, dense, 2000, False, 20),
            partial(scipy_style, scipy_bfgs, 2000, False, 2),
        )
        row(work, ours, "SciPy's BFGS", theirs)

    if chosen.wants(work := "A batch of 512 problems, whole"):
        ours, theirs = batch_and_loop(3 * chosen.rounds)
        row(work, ours, "A loop over SciPy", theirs, 30)


if __name__ == "__main__":
    main()

"""The self-scaled Broyden method, from SciPy's front and from PyTorch."""

import copy
import inspect
import pickle
import re
import runpy
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.optimize import rosen, rosen_der

import surefoot
from support import assert_same, params_of, through_a_file, weights
from surefoot.torch import LBFGS, SSBroyden
from test_lbfgs_torch import bowl, run


def updated(inverse, s, y):
    """Al-Baali's update, with the parameters of Urbán, Stefanou and Pons."""
    sy, hy = s @ y, inverse @ y
    b, h = s @ np.linalg.solve(inverse, s) / sy, y @ hy / sy
    a, v = b * h - 1, s / sy - hy / (y @ hy)
    rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    q, t = abs(sigma) ** (1 / (1 - len(s))), min(1, 1 / b)
    tau = min(t * q, sigma) if theta <= 0 else t * min(q, 1 / theta)
    spread = (1 - theta) / sigma * (y @ hy) * np.outer(v, v)
    return (inverse - np.outer(hy, hy) / (y @ hy) + spread) / tau + np.outer(s, s) / sy


# The largest has several bands of rows.
@pytest.mark.parametrize("variables", [2, 21, 530])
def test_it_follows_its_formula(variables):
    points = [np.random.default_rng(0).uniform(-1, 1, variables)]
    problem = {"jac": rosen_der, "callback": points.append, "options": {"maxiter": 12}}
    result = surefoot.minimize(rosen, points[0], method="SSBroyden", **problem)
    inverse = None
    for old, new in pairwise(points):
        s, y = new - old, rosen_der(new) - rosen_der(old)
        inverse = np.eye(variables) * (s @ y) / (y @ y) if inverse is None else inverse
        direction = -inverse @ rosen_der(old)
        assert_allclose(s / np.linalg.norm(s), direction / np.linalg.norm(direction), atol=1e-8)
        inverse = updated(inverse, s, y)
    assert len(points) == 13
    assert_allclose(result.hess_inv.todense(), inverse, atol=1e-8 * abs(inverse).max())


@pytest.mark.parametrize("variables", [30, 300])
def test_bounds(variables):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2 * variables, variables)), rng.normal(size=2 * variables)
    result = surefoot.minimize(
        lambda x: ((r := a @ x - b) @ r, 2 * r @ a),
        np.ones(variables),
        method="SSBroyden",
        jac=True,
        bounds=[(0, None)],
    )
    assert result.success
    assert_allclose(result.x, optimize.nnls(a, b)[0], atol=1e-4)


def test_too_many_variables_are_refused():
    with pytest.raises(ValueError, match="at most 20000"):
        surefoot.minimize(rosen, np.zeros(20_001), method="SSBroyden", jac=rosen_der)
    with pytest.raises(ValueError, match="at most 20000"):
        SSBroyden([torch.zeros(20_001)])


def test_it_has_the_arguments_of_lbfgs_but_for_the_history():
    ours, theirs = (list(inspect.signature(cls).parameters) for cls in (SSBroyden, LBFGS))
    assert ours == [name for name in theirs if name != "history_size"]


@pytest.mark.parametrize("bounds", [None, (-0.3, 0.42)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_resume_is_exact(bounds, dtype):
    run(optimizer := SSBroyden(weights(dtype), max_iter=3, bounds=bounds), bowl, 2)
    loaded = SSBroyden(copy.deepcopy(params_of(optimizer)))
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    copies = [loaded, pickle.loads(pickle.dumps(optimizer))]
    expected = run(optimizer, bowl, 2)
    for other in copies:
        assert_same(run(other, bowl, 2), expected)


def test_the_two_methods_refuse_each_others_state():
    for saving, loading in [(LBFGS, SSBroyden), (SSBroyden, LBFGS)]:
        run(optimizer := saving(weights()), bowl)
        with pytest.raises(ValueError, match="SSBroyden"):
            loading(weights()).load_state_dict(optimizer.state_dict())


def test_the_example_is_twenty_times_as_accurate_as_pytorchs_lbfgs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pinn.py"), run_name="__main__")
    _, theirs, ours = map(float, re.findall(r"largest error (\S+)", capsys.readouterr().out))
    assert 20 * ours <= theirs

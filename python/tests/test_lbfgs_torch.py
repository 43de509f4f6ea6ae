"""`surefoot.torch.LBFGS`."""

import copy
import inspect
import pickle

import pytest
import torch

from support import assert_same, parameter, params_of, through_a_file, weights
from surefoot.torch import LBFGS

both_searches = pytest.mark.parametrize("search", [None, "strong_wolfe"])


def bowl(*params):
    x = torch.cat([param.flatten() for param in params])
    return (torch.linspace(1, 30, len(x)) * (x - 0.5) ** 2 + x.roll(1) * x + x**4).mean()


def barrier(x):
    return (x - x.log()).sum()


def run(optimizer, function, steps=1):
    """Returns the weights at every evaluation."""
    params, seen = params_of(optimizer), []

    def closure():
        seen.append([param.detach().clone() for param in params])
        optimizer.zero_grad()
        loss = function(*params)
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return seen


def test_has_torchs_arguments():
    ours, theirs = (inspect.signature(cls).parameters for cls in (LBFGS, torch.optim.LBFGS))
    assert list(ours)[: len(theirs)] == list(theirs)
    assert LBFGS(weights()).defaults.items() >= torch.optim.LBFGS(weights()).defaults.items()


@pytest.mark.parametrize(
    "options",
    [
        {"max_iter": 1},
        {"max_iter": 2},
        {"max_iter": 4, "lr": 0.5, "history_size": 3},
        {"max_iter": 9, "max_eval": 3, "maximize": True},
        {"tolerance_change": 1e-3},
        {"tolerance_grad": 1e-2},
    ],
    ids=str,
)
def test_fixed_steps_follow_torch(options):
    sign = -1 if options.get("maximize") else 1
    ours, theirs = (cls(weights(torch.float64), **options) for cls in (LBFGS, torch.optim.LBFGS))
    seen = [run(optimizer, lambda *p: sign * bowl(*p), 4) for optimizer in (ours, theirs)]
    torch.testing.assert_close(*seen, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=1e-9, atol=1e-9)


@both_searches
@pytest.mark.parametrize("max_iter", [1, 2, 20])
@pytest.mark.parametrize("bounds", [None, (0, 10)])
def test_backs_off_from_non_finite_losses(search, max_iter, bounds):
    x = parameter([5.0], dtype=torch.float64)
    optimizer = LBFGS([x], max_iter=max_iter, line_search_fn=search, bounds=bounds)
    run(optimizer, barrier, 60)
    assert abs(x.item() - 1) < 1e-4
    assert optimizer.last_step.converged


@pytest.mark.parametrize("start", [0.3, 0.4, 0.45, 0.7])
def test_a_pair_across_a_steep_wall_is_not_trusted(start):
    x = parameter([start], dtype=torch.float64)
    optimizer = LBFGS([x], line_search_fn="strong_wolfe", max_iter=200)
    run(optimizer, lambda x: (200 * x).cosh().sum(), 3)
    assert abs(x.item()) < 1e-6
    assert optimizer.last_step.converged


@pytest.mark.parametrize("max_iter", [1, 2, 20])
def test_fixed_steps_recover_from_an_overflow(max_iter):
    x = parameter([-10.0], dtype=torch.float64)
    optimizer = LBFGS([x], max_iter=max_iter)
    for _ in range(200):
        run(optimizer, lambda x: (x.exp() - x).sum())
        assert abs(x.item()) < 1e-3 or not optimizer.last_step.converged
    assert abs(x.item()) < 1e-3


@pytest.mark.parametrize(("lr", "end"), [(1, -0.5), (0, 0.5), (1e-20, 0.5)])
def test_a_step_that_changes_nothing_is_not_convergence(lr, end):
    x = parameter([0.5])
    optimizer = LBFGS([x], lr=lr)
    run(optimizer, lambda x: (x**2).sum())
    assert (x.item(), optimizer.last_step.reason) == (end, "stalled")
    assert not optimizer.last_step.converged


@both_searches
def test_coarse_rounding_is_not_convergence(search):
    x = parameter([-1.2, 1], dtype=torch.bfloat16)
    optimizer = LBFGS([x], line_search_fn=search)
    for _ in range(10):
        run(optimizer, lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2)
        assert (x - 1).abs().max() < 0.05 or not optimizer.last_step.converged


@both_searches
def test_parameters_in_any_layout_take_the_same_steps(search):
    def points(arrange):
        start = torch.linspace(-1, 1, 12).view(3, 4)
        params = [parameter([0.2, 0.7]), torch.nn.Parameter(arrange(start)), parameter([])]
        return run(LBFGS(params, line_search_fn=search), bowl)

    direct, through_flat = points(torch.clone), points(lambda x: x.T.contiguous().T)
    assert len(direct) > 5
    torch.testing.assert_close(direct, through_flat, rtol=0, atol=0)


def test_a_tensor_with_its_own_operations_is_refused():
    class Wrapped(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    wrapped = torch.Tensor._make_wrapper_subclass(Wrapped, [2])
    with pytest.raises(TypeError, match="parameter 1 is a Wrapped"):
        LBFGS([parameter([1.0]), wrapped])


@both_searches
def test_the_budget_holds(search):
    for budget in range(1, 12):
        optimizer = LBFGS(weights(), max_eval=budget, line_search_fn=search)
        assert len(run(optimizer, bowl)) == optimizer.last_step.evaluations == budget
        assert optimizer.last_step.reason == "evaluation_limit"


@both_searches
def test_an_exception_leaves_the_last_accepted_weights(search):
    expected = LBFGS(weights(), max_eval=5, line_search_fn=search)
    run(expected, bowl)
    optimizer, calls = LBFGS(weights(), line_search_fn=search), iter(range(5))
    with pytest.raises(StopIteration):
        run(optimizer, lambda *params: bowl(*params) + 0 * next(calls))
    assert_same(params_of(optimizer), params_of(expected))
    run(optimizer, bowl, 5)
    assert optimizer.last_step.converged


def test_a_non_finite_start_is_an_error():
    x = parameter([-1.0])
    with pytest.raises(FloatingPointError, match="starting point"):
        run(LBFGS([x]), barrier)
    assert x.item() == -1


@both_searches
def test_bounds_for_each_parameter(search):
    a, b, c = params = weights(shapes=[(2, 3), (4,), ()])
    upper = torch.tensor([0.1, 0.2, 3.0])
    optimizer = LBFGS(params, line_search_fn=search, bounds=[(None, upper), (1.3, 2), None])
    seen = run(optimizer, lambda *params: sum(((p - 1) ** 2).sum() for p in params), 3)
    assert all((a <= upper).all() and (b >= 1.3).all() and (b <= 2).all() for a, b, _ in seen)
    assert_same([a[1, :2], b], [upper[:2], torch.full([4], 1.3)])
    torch.testing.assert_close([a[0, 2], c], [torch.tensor(1.0)] * 2)


def distance_from_five(*params):
    return sum(((param - 5) ** 2).sum() for param in params)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [(((0, 1), (2, 3)), [[2, 3], [2, 3]]), ([(0, 1), (2, 3)], [[1, 1], [3, 3]])],
)
def test_only_a_list_has_bounds_for_each_parameter(bounds, expected):
    params = weights(shapes=[(2,), (2,)])
    run(LBFGS(params, bounds=bounds), distance_from_five)
    assert [param.tolist() for param in params] == expected


def test_bounds_may_be_edited_in_place():
    x, upper = parameter([0.0]), torch.tensor(1.0)
    optimizer = LBFGS([x], bounds=[(None, upper)])
    run(optimizer, distance_from_five)
    upper += 1
    run(optimizer, distance_from_five)
    assert x.item() == 2
    optimizer.param_groups[0]["bounds"][0] = (None, 3)
    run(optimizer, distance_from_five)
    assert x.item() == 3


def test_bounds_leave_frozen_parameters_alone():
    x, frozen = parameter([0.0]), parameter([7.0]).requires_grad_(False)
    optimizer, loaded = (LBFGS([x, frozen], bounds=(0, 1)) for _ in range(2))
    run(optimizer, distance_from_five)
    assert (x.item(), frozen.item()) == (1, 7)
    saved = optimizer.state_dict()
    assert_same(copy.deepcopy(optimizer).state_dict()["state"], saved["state"])
    frozen.requires_grad_()
    loaded.load_state_dict(saved)
    for thawed in (loaded, optimizer):
        run(thawed, distance_from_five)
        assert frozen.item() == 1


@both_searches
@pytest.mark.parametrize("bounds", [None, (-0.3, torch.tensor(0.42))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resume_is_exact(search, bounds, dtype):
    options = {"max_iter": 3, "history_size": 4, "line_search_fn": search, "bounds": bounds}
    optimizer = LBFGS(weights(dtype), **options)
    run(optimizer, bowl, 2)
    loaded = LBFGS(copy.deepcopy(params_of(optimizer)))
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    copies = [loaded, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    expected = run(optimizer, bowl, 2)
    for other in copies:
        assert_same(run(other, bowl, 2), expected)
        assert_same(other.state_dict()["state"], optimizer.state_dict()["state"])


def test_loads_torchs_state_and_refuses_another_models():
    theirs, ours = torch.optim.LBFGS(weights(), max_iter=3), LBFGS(weights())
    run(theirs, bowl)
    ours.load_state_dict(theirs.state_dict())
    run(ours, bowl)
    assert ours.state_dict()["state"][0]["n_iter"] == 2 * theirs.state_dict()["state"][0]["n_iter"]
    with pytest.raises(ValueError, match="variables"):
        LBFGS(weights(shapes=[(2,)] * 4)).load_state_dict(ours.state_dict())


def test_reset_starts_afresh():
    optimizer = LBFGS(weights(), max_iter=3)
    run(optimizer, bowl)
    for param in params_of(optimizer):
        param.data = param.data.double()
    with pytest.raises(ValueError, match="reset"):
        run(optimizer, bowl)
    optimizer.reset()
    fresh = LBFGS(copy.deepcopy(params_of(optimizer)), max_iter=3)
    assert_same(run(optimizer, bowl), run(fresh, bowl))


def test_odd_parameters():
    tensors = [
        torch.randn(3, 4).T,
        torch.randn(2, dtype=torch.complex64),
        torch.randn(5, 2).double(),
    ]
    params = [torch.nn.Parameter(t) for t in (*tensors, torch.ones(2), torch.ones(0))]

    def loss(strided, complex_, table, *_):
        rows = torch.nn.functional.embedding(torch.arange(5), table, sparse=True)
        return sum(((part - 2).abs() ** 2).sum() for part in (strided, complex_.conj(), rows))

    run(LBFGS(params, line_search_fn="strong_wolfe"), loss)
    assert loss(*params) < 1e-9
    assert params[3].tolist() == [1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"history_size": 0},
        {"line_search_fn": "armijo"},
        {"bounds": (1, 0)},
        {"bounds": [0, 1]},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LBFGS(weights(), **options)

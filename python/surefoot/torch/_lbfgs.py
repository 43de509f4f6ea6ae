"""L-BFGS and the self-scaled Broyden method for PyTorch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from surefoot._checks import count, require, require_callable
from surefoot._native.lbfgs import MAX_DENSE_VARIABLES
from surefoot.torch._lbfgs_run import (
    Loss,
    Run,
    as_real,
    check_storage,
    flat_bounds,
    form_of,
    label,
    read_options,
    solver_device,
)
from surefoot.torch._load import check_outline
from surefoot.torch._plain import make_plain
from surefoot.torch._ranks import flattener
from surefoot.torch._signals import deferred_signals, intercepted_signals
from surefoot.torch._untraced import untraced

__all__ = ["LBFGS", "LBFGSReport", "SSBroyden"]

_Pair: TypeAlias = tuple[Tensor | float | None, Tensor | float | None]

# The options that are stored as plain values, besides all numbers.
_PLAIN = ("line_search_fn", "lr", "bounds")


@dataclass(frozen=True)
class LBFGSReport:
    """What one call of `step` did.

    Attributes:
        reason: Why it ended: `"gradient_tolerance"`, `"value_tolerance"`, `"step_tolerance"`,
            `"iteration_limit"`, `"evaluation_limit"`, `"stalled"`, `"nonfinite"`,
            `"no_gradient"` if the closure left every gradient unset, or
            `"unconfirmed"` if a tolerance was met at a point that may not be a minimum. `None`
            before the first step, and after one that raised.
        converged: Whether a tolerance was met at a minimum.
        iterations: How often the weights moved.
        evaluations: How often the closure ran.
    """

    reason: str | None = None
    converged: bool = False
    iterations: int = 0
    evaluations: int = 0


class _Minimiser(torch.optim.Optimizer):
    """An optimizer whose step is a run of the solver, on all the parameters as one vector."""

    _is_dense = False

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if defaults["max_eval"] is None:
            least = 2 if self._is_dense or defaults["line_search_fn"] else 1
            defaults["max_eval"] = max(count("max_iter", defaults["max_iter"], 0) * 5 // 4, least)
        self._start()
        torch.optim.Optimizer.__init__(self, params, defaults)
        group = self.param_groups[0]
        read_options(group, self._is_dense)
        flat_bounds(group)
        make_plain(group, _PLAIN)

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._run: Run | None = None
        self.last_step = LBFGSReport()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuses a second group."""
        own = type(self).__name__
        if self.param_groups:
            raise ValueError(f"{own} takes one parameter group, since it treats them as one vector")
        super().add_param_group(param_group)
        group = self.param_groups[0]
        for index, param in enumerate(group["params"]):
            if type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                name, kind = label(group, index), type(param).__name__
                raise TypeError(f"parameter {name} is a {kind}, which {own} does not support")
        if wrapper := flattener(group["params"]):
            raise ValueError(f"{own} needs the whole model, but {wrapper} shows it a slice")

    def reset(self) -> None:
        """Forgets the curvature that has been learnt. Call this when the loss changes its form."""
        with self._lock:
            self._run = None

    @untraced
    @torch.no_grad()
    def step(self, closure: Callable[[], Loss]) -> Loss:  # type: ignore[override, unused-ignore]
        """Runs up to `max_iter` iterations, and returns the first finite loss.

        If the closure raises, the weights are the last that were accepted. A loss or gradient that
        is not finite at the weights that you supplied raises `FloatingPointError`.

        Args:
            closure: Clears the gradients, computes them anew, and returns the loss.
        """
        require_callable("closure", closure)
        closure = torch.enable_grad()(closure)
        with self._lock:
            group = self.param_groups[0]
            if not group["params"]:
                return closure()
            self.last_step = LBFGSReport()
            run = self._begin(group)
            try:
                with intercepted_signals(partial(run.handle_at_accepted_point, group["params"])):
                    loss, (reason, _, converged) = run.finish(closure, group)
            except BaseException:
                run.solver.accepted(run.flat)
                run.scatter(group["params"])
                raise
            iterations, evaluations = run.solver.counts()
            self.last_step = LBFGSReport(reason, converged, iterations, evaluations)
            state = self.state[group["params"][0]]
            state["n_iter"] = state.get("n_iter", 0) + iterations
            state["func_evals"] = state.get("func_evals", 0) + evaluations
            return loss

    def _begin(self, group: dict[str, Any]) -> Run:
        options, run = read_options(group, self._is_dense), self._run
        check_storage(group, "weight", group["params"])
        if run is None or not run.has_bounds_of(group):
            run = Run(group, self._is_dense)
        elif run.form != form_of(group):
            raise ValueError(
                "the parameters have changed their shapes or dtypes: call reset() to start afresh"
            )
        elif run.flat.device != solver_device(group, self._is_dense):
            run = Run(group, self._is_dense, run.save())
        run.gather(group["params"])
        run.solver.restart(options, run.flat)
        self._run = run
        return run

    def state_dict(self) -> StateDict:
        """The options, the counters, and a copy on the CPU of all that the solver has learnt."""

        def add(_: torch.optim.Optimizer, saved: StateDict) -> None:
            make_plain(saved["param_groups"][0], _PLAIN)
            if self._run is not None and self._run.has_bounds_of(self.param_groups[0]):
                saved["state"][0] = saved["state"].get(0, {}) | self._run.save()

        with self._lock, self.register_state_dict_post_hook(add, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes over a copy of saved state. From `torch.optim.LBFGS` it takes no history."""
        require("state_dict", state_dict, Mapping, "a dict")
        runs: list[Run | None] = []

        # The base class would cast the solver's tensors to the first parameter's dtype.
        def withhold(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            check_outline(saved)
            if len(saved["param_groups"]) != 1:
                raise ValueError("it takes one parameter group, but several were saved")
            own, entry = self.param_groups[0], dict(next(iter(saved["state"].values()), {}))
            group = own | saved["param_groups"][0]
            read_options(group, self._is_dense)
            runs.append(Run.revive(group | {"params": own["params"]}, self._is_dense, entry))
            counters = {key: entry[key] for key in ("n_iter", "func_evals") if key in entry}
            state = {group["params"][0]: counters} if counters else {}
            return {"param_groups": [group], "state": state}

        def install(_: torch.optim.Optimizer) -> None:
            (self._run,) = runs

        with (
            self._lock,
            deferred_signals(),
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"saved": self.state_dict()["state"].get(0, {})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.__setstate__(self, state)
        # Loading a state dict comes through here too, without this key.
        if (saved := vars(self).pop("saved", None)) is not None:
            self._start()
            self._run = Run.revive(self.param_groups[0], self._is_dense, saved)


class LBFGS(_Minimiser, torch.optim.LBFGS):
    """`torch.optim.LBFGS`, which also backs off from losses and gradients that are not finite.

    A `step` makes no probes, so it ends where PyTorch's tolerances are met, and `converged` rests
    on the last steps alone. A first point that already meets a tolerance is thus `unconfirmed`.
    While the gradient is steep, a flat step does not end a `step` until some twenty have followed
    it, or a search straight downhill has found no more.

    Without a line search it takes PyTorch's steps and calls the closure as often. But it judges a
    pair's curvature relative to its size, where PyTorch drops every pair with `s·y <= 1e-10`. Like
    PyTorch it does not evaluate the last move of a `step`. If that was to a loss that is not
    finite, the next `step` takes it back, and later ones are evaluated if `max_eval` allows.

    If the closure raises, the weights are the last accepted ones. A loss or gradient that is not
    finite at weights that you supplied raises `FloatingPointError`. A gradient that the closure
    leaves unset counts as zero, and if it sets none, the reason is `no_gradient`.

    The vectors stay on the first parameter's device, and are at least `float32`. Changing the
    bounds, even in place, forgets the history. `state_dict` holds the whole solver, but from
    PyTorch's own state dict only the options and counters are taken.

    Args:
        params: One group of parameters.
        lr: Multiplies the first step that is tried along each direction.
        max_iter: The most iterations in one `step`.
        max_eval: The most calls of the closure in one `step`, never exceeded. By default 1.25 times
            `max_iter`, and at least 2 with a line search.
        tolerance_grad: Stops once no element of the gradient is larger.
        tolerance_change: Stops once the loss, or every weight, changes by no more.
        history_size: The most pairs kept. Each takes twice the parameters' memory.
        line_search_fn: `"strong_wolfe"`, or `None` for fixed steps.
        maximize: Climbs the gradient instead of descending it.
        bounds: A tuple `(lower, upper)` for all parameters, or a list with such a pair or `None`
            for each. A bound is `None`, a number, or a tensor that broadcasts to the parameter.
            Frozen parameters are left alone. With bounds the solver works on the CPU, wherever the
            parameters are.

    Attributes:
        last_step: The report of the latest step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        maximize: bool = False,
        bounds: _Pair | list[_Pair | None] | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
            "maximize": maximize,
            "bounds": bounds,
        }
        super().__init__(params, defaults)


class SSBroyden(_Minimiser):
    """The self-scaled Broyden method (Al-Baali 1998), which keeps the whole inverse Hessian.

    On small, ill-conditioned problems, such as physics-informed networks, it gets much further than
    `LBFGS` for the same evaluations. It takes up to 20,000 numbers in all, and for `n` of them it
    needs `4 * n**2` bytes. It works on the CPU, wherever the parameters are.

    The arguments are those of `LBFGS`, without `history_size`. It always searches along its
    direction, so `line_search_fn` changes nothing.

    Attributes:
        last_step: The report of the latest step.
    """

    _is_dense = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        line_search_fn: str | None = "strong_wolfe",
        *,
        maximize: bool = False,
        bounds: _Pair | list[_Pair | None] | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "line_search_fn": line_search_fn,
            "maximize": maximize,
            "bounds": bounds,
        }
        super().__init__(params, defaults)
        params = self.param_groups[0]["params"]
        if (size := sum(as_real(param).numel() for param in params)) > MAX_DENSE_VARIABLES:
            raise ValueError(
                f"SSBroyden takes at most {MAX_DENSE_VARIABLES} variables, not {size}: use LBFGS"
            )

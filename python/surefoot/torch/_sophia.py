"""Sophia's estimates of the Hessian."""

from collections.abc import Iterable

from torch import Tensor

from surefoot import _native
from surefoot.torch._optimizer import Optimizer
from surefoot.torch._report import Report
from surefoot.torch._untraced import untraced


class SophiaBase(Optimizer):
    """Call `update_hessian` about every 10 steps. The 20th step without it is an error. This
    follows `pytorch_optimizer.SophiaH`, but divides by `rho` where that clips at `p`."""

    @untraced
    def update_hessian(
        self, estimates: Iterable[Tensor | None] | None = None, *, factor: float = 1.0
    ) -> Report:
        """Takes in a new estimate of the Hessian's diagonal. One that is not finite is skipped.

        A guard clips the gradients before they are squared, and raises if it would for a step.

        Args:
            estimates: One for each parameter, in order, such as Hutchinson's. By default they
                are the squared gradients times `factor`.
            factor: For the Gauss-Newton-Bartlett estimate, take the gradients of the mean loss on
                labels sampled from the model, and pass the number of those labels.
        """
        outcome = _native.Outcome()
        if estimates is None:
            self._run("hessian_from_gradient", outcome, factor=factor)
            return self._report(outcome)
        if factor != 1:
            raise ValueError("factor multiplies squared gradients, so it cannot go with estimates")
        given, needed = list(estimates), sum(len(group["params"]) for group in self.param_groups)
        if len(given) != needed:
            raise ValueError(f"there are {needed} parameters, but {len(given)} estimates")
        self._run("hessian", outcome, given)
        return self._report(outcome)

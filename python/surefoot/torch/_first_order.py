"""The first-order methods that `torch.optim` lacks. Weight decay is decoupled in all of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from surefoot import _native
from surefoot.torch._keywords import Keywords
from surefoot.torch._optimizer import Optimizer
from surefoot.torch._report import Report
from surefoot.torch._schedule_free import AdamWScheduleFree
from surefoot.torch._untraced import untraced

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "MARS",
    "AdEMAMix",
    "AdamWScheduleFree",
    "Adan",
    "Lamb",
    "Lion",
    "NAdamW",
    "QHAdamW",
    "Sophia",
]


class NAdamW(Optimizer):
    """AdamW with Nesterov momentum, as in Optax. Unlike `NAdam`, it has no momentum schedule."""

    _algorithm = "nadamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, options, **keywords)


class QHAdamW(Optimizer):
    """Quasi-hyperbolic AdamW (Ma and Yarats 2019).

    `nus` are the shares of the two averages in their mixes with the plain gradient. The default
    gives AdamW, and the paper suggests `(0.7, 1.0)`.
    """

    _algorithm = "qhadamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        nus: tuple[float, float] = (1.0, 1.0),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(lr=lr, betas=betas, nus=nus, eps=eps, weight_decay=weight_decay)
        super().__init__(params, options, **keywords)


class Lamb(Optimizer):
    """LAMB (You et al. 2020), as in Optax: each step is `lr` times as long as its weight."""

    _algorithm = "lamb"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, options, **keywords)


class Lion(Optimizer):
    """Lion (Chen et al. 2023): the sign of a momentum.

    It wants a rate 3 to 10 times lower than AdamW's, and a decay that much higher.
    """

    _algorithm = "lion"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(lr=lr, betas=betas, weight_decay=weight_decay)
        super().__init__(params, options, **keywords)


class Sophia(Optimizer):
    """Sophia (Liu et al. 2024): momentum over `rho` times the Hessian's diagonal, clipped to 1.

    Call `update_hessian` about every 10 steps. Without a Hessian it can only follow the momentum's
    sign, so the 20th such step is refused.
    """

    _algorithm = "sophia"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.965, 0.99),
        rho: float = 0.04,
        eps: float = 1e-15,
        weight_decay: float = 0.0,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(lr=lr, betas=betas, rho=rho, eps=eps, weight_decay=weight_decay)
        super().__init__(params, options, **keywords)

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


class MARS(Optimizer):
    """MARS-AdamW (Yuan et al. 2025): AdamW on gradients corrected by `gamma` times their change.

    Vectors are treated like matrices.
    """

    _algorithm = "mars"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.99),
        gamma: float = 0.025,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(lr=lr, betas=betas, gamma=gamma, eps=eps, weight_decay=weight_decay)
        super().__init__(params, options, **keywords)


class Adan(Optimizer):
    """Adan (Xie et al. 2022), as in Optax. Each beta is a decay rate: the paper's `1 - beta`."""

    _algorithm = "adan"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        eps_root: float = 1e-8,
        weight_decay: float = 0.0,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(lr=lr, betas=betas, eps=eps, eps_root=eps_root, weight_decay=weight_decay)
        super().__init__(params, options, **keywords)


class AdEMAMix(Optimizer):
    """AdEMAMix (Pagliardini et al. 2024): AdamW plus `alpha` times a much slower average.

    `alpha` and the third beta warm up over `t_alpha_beta3` steps, usually the whole run.
    """

    _algorithm = "ademamix"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(
            lr=lr,
            betas=betas,
            alpha=alpha,
            t_alpha_beta3=t_alpha_beta3,
            eps=eps,
            weight_decay=weight_decay,
        )
        super().__init__(params, options, **keywords)

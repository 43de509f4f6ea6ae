"""The matrix methods. Weight decay is decoupled in all of them but `Stiefel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from surefoot.torch._engine import NativeGroup
from surefoot.torch._keywords import Keywords
from surefoot.torch._muon import Muon
from surefoot.torch._optimizer import Optimizer

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["SOAP", "Kron", "Muon", "Shampoo", "Stiefel"]


class _Preconditioned(Optimizer):
    """A method whose options decide where each factor lies in the state. A group is a plain dict
    that anyone can change, so this remembers the options that the state was made under."""

    def _start(self) -> None:
        super()._start()
        self._layouts: dict[Tensor, dict[str, Any]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt_layouts()

    def _follow_loaded_state(self) -> None:
        super()._follow_loaded_state()
        self._adopt_layouts()

    def _prepare_to_save(self) -> None:
        self._check_layouts()

    def _native_groups(
        self, prefix: str = "", grads: Sequence[Tensor | None] | None = None
    ) -> list[NativeGroup]:
        self._check_layouts()
        return super()._native_groups(prefix, grads)

    def _adopt_layouts(self) -> None:
        self._layouts.clear()
        self._check_layouts()

    def _check_layouts(self) -> None:
        first = 0
        for group in self.param_groups:
            layout = {key: group[key] for key in self._method.layout_options}
            for index, param in enumerate(group["params"]):
                earlier = self._layouts.get(param, layout)
                if earlier != layout and self.state.get(param):
                    self._method.check_layout(self._job.names(group, first)[index], layout, earlier)
                self._layouts[param] = layout
            first += len(group["params"])


class SOAP(_Preconditioned):
    """Adam in the eigenbases of the gradient's covariances (Vyas et al. 2024).

    A parameter's first step only finds the bases, and leaves the weight as it is.

    Args:
        shampoo_beta: The decay rate of the covariances. `None` or -1 means `betas[1]`.
        precondition_frequency: The number of steps from one refresh of the bases to the next.
        max_precondition_dim: A longer axis is not rotated. By default the limit is 8 times the
            other axes together, but from 256 to 10,000, so that the cost follows the weight's size.
        merge_dims: Merges a tensor's short axes, other than the first.
        precondition_1d: Rotates vectors too.
        precondition_warmup: Each of this many first steps has a refresh.
        block_size: Cuts the rotated axes into blocks of at most this length.
    """

    _algorithm = "soap"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        precondition_frequency: int = 10,
        precondition_warmup: int = 0,
        max_precondition_dim: int | None = None,
        block_size: int | None = None,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(
            lr=lr,
            betas=betas,
            shampoo_beta=shampoo_beta,
            eps=eps,
            weight_decay=weight_decay,
            precondition_frequency=precondition_frequency,
            precondition_warmup=precondition_warmup,
            max_precondition_dim=max_precondition_dim,
            block_size=block_size,
            merge_dims=merge_dims,
            precondition_1d=precondition_1d,
        )
        super().__init__(params, options, **keywords)

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        # The authors' code spells the default this way.
        return group | {"shampoo_beta": None} if group["shampoo_beta"] == -1 else group


class Shampoo(_Preconditioned):
    """Shampoo (Gupta et al. 2018), in blocks, with the step length of a simpler method.

    Args:
        grafting: That method, whose learning rate carries over.
        matrix_eps: This times a covariance's largest eigenvalue is added to all of them.

    The other keywords are as in `SOAP`.
    """

    _algorithm = "shampoo"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        grafting: Literal["adam", "adagrad", "sgd"] = "adam",
        matrix_eps: float = 1e-6,
        precondition_frequency: int = 10,
        precondition_warmup: int = 10,
        max_precondition_dim: int | None = None,
        block_size: int | None = 1024,
        merge_dims: bool = True,
        precondition_1d: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grafting=grafting,
            matrix_eps=matrix_eps,
            precondition_frequency=precondition_frequency,
            precondition_warmup=precondition_warmup,
            max_precondition_dim=max_precondition_dim,
            block_size=block_size,
            merge_dims=merge_dims,
            precondition_1d=precondition_1d,
        )
        super().__init__(params, options, **keywords)


class Kron(_Preconditioned):
    """PSGD with Kronecker factors (Li 2018), which learn to whiten the momentum.

    Args:
        eps: Momentum much smaller than this is not amplified to full size.
        precondition_lr: About the most that one refresh changes a factor, relative to itself.

    The other keywords are as in `SOAP`, but an axis that gets no full factor gets a diagonal one.
    """

    _algorithm = "kron"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        eps: float = 1e-9,
        precondition_lr: float = 0.1,
        precondition_frequency: int = 10,
        precondition_warmup: int = 500,
        max_precondition_dim: int | None = None,
        block_size: int | None = None,
        merge_dims: bool = True,
        precondition_1d: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            eps=eps,
            precondition_lr=precondition_lr,
            precondition_frequency=precondition_frequency,
            precondition_warmup=precondition_warmup,
            max_precondition_dim=max_precondition_dim,
            block_size=block_size,
            merge_dims=merge_dims,
            precondition_1d=precondition_1d,
        )
        super().__init__(params, options, **keywords)


class Stiefel(Optimizer):
    """SGD that keeps a matrix's columns orthonormal, or its rows if it is wide.

    The first step begins by orthonormalising the weight. Vectors get plain SGD.

    Args:
        weight_decay: An L2 penalty on vectors.
        stack_axes: How many leading axes count separate matrices.
    """

    _algorithm = "stiefel"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        stack_axes: int = 0,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(lr=lr, momentum=momentum, weight_decay=weight_decay, stack_axes=stack_axes)
        super().__init__(params, options, **keywords)

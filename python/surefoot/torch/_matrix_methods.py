"""SOAP, Shampoo, Kron and Stiefel, which take all of a model at one rate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, cast

from torch import nn

from surefoot.torch._engine import Group
from surefoot.torch._fused import sorted_groups
from surefoot.torch._optimizer import Optimizer
from surefoot.torch._preconditioned import Preconditioned
from surefoot.torch._routing import Role, route

if TYPE_CHECKING:
    from typing_extensions import Self


class _ForModel(Optimizer):
    # The roles in each of `for_model`'s groups, with that group's own options.
    _model_groups: ClassVar[list[tuple[set[Role], Group]]]

    @classmethod
    def for_model(
        cls,
        model: nn.Module,
        *,
        head: nn.Module | Sequence[nn.Module] | None = None,
        split_fused: bool = True,
        **options: Any,
    ) -> Self:
        """An optimizer for all of a model, in which gains and biases do not decay.

        Args:
            head: The output layer, or a list of them, in place of those that are found.
            split_fused: Treats fused weights, such as query, key and value in one, as separate
                matrices.
            options: The arguments of the class.
        """
        groups = sorted_groups(model, route(model, head), cls._model_groups, split_fused)
        # The class that users have is generated, and takes each option by name.
        optimizer: Self = cast(Any, cls)(groups, **options)
        return optimizer


class KroneckerBase(_ForModel, Preconditioned):
    """`for_model` sorts a model's parameters for you.

    The options that fix the layout of the state, such as `block_size`, cannot change in mid-run.
    Gradients are clamped to where their squares add up to a finite number. A decomposition that
    fails leaves the last good factor in place, and the report's `fallbacks` counts it.
    """

    _own_omitted_defaults: ClassVar = {"output_axis": 0, "estimator": "shampoo"}
    _model_groups: ClassVar = [
        ({Role.HIDDEN, Role.STACKED, Role.OTHER}, {}),
        ({Role.TRANSPOSED}, {"output_axis": 1}),
        ({Role.ELEMENTWISE}, {"weight_decay": 0.0}),
    ]


class SoapBase(KroneckerBase):
    __doc__ = f"""{KroneckerBase.__doc__}
    As in the authors' code, a `shampoo_beta` of -1 means the default.
    """

    def _options(self, group: Group) -> Group:
        return group | {"shampoo_beta": None} if group["shampoo_beta"] == -1 else group


class StiefelBase(_ForModel):
    """`for_model` keeps the weights of a model's hidden layers orthonormal, and no others."""

    _own_omitted_defaults: ClassVar = {"output_axis": 0, "use_stiefel": True}
    _model_groups: ClassVar = [
        ({Role.HIDDEN}, {}),
        ({Role.TRANSPOSED}, {"output_axis": 1}),
        ({Role.STACKED}, {"stack_axes": 1}),
        ({Role.OTHER}, {"use_stiefel": False}),
        ({Role.ELEMENTWISE}, {"use_stiefel": False, "weight_decay": 0.0}),
    ]

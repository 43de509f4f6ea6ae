"""Muon, with AdamW for the parameters that are not hidden matrices."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim.optimizer import ParamsT

from surefoot._checks import require
from surefoot.torch._keywords import Keywords
from surefoot.torch._optimizer import Optimizer

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

# By name, since models bring their own, such as `LlamaRMSNorm`.
_NORMS = "(Layer|RMS|Group|Batch|Instance)Norm"


class Muon(Optimizer):
    """Orthogonalised momentum for matrices and convolutions, and AdamW for the rest of a model.

    It takes the arguments of `torch.optim.Muon`. `for_model` sorts a model's parameters for you.

    Args:
        polar_express: Uses the coefficients of Amsel et al. (2025) in place of `ns_coefficients`.
        stack_axes: How many leading axes count separate matrices, such as experts.
        output_axis: Which of the remaining axes holds the outputs. The rest are flattened.
        use_muon: Set it to `False` in a group to send all of that group to AdamW. Such a group's
            `lr`, `betas` and `eps` are AdamW's, and default to the three below.
        adamw_lr: AdamW's rate. In other groups it moves in proportion to `lr`, so that schedulers
            reach it.
        adamw_betas, adamw_eps: As in `AdamW`.
    """

    _algorithm = "muon"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
        *,
        polar_express: bool = False,
        stack_axes: int = 0,
        output_axis: int = 0,
        use_muon: bool = True,
        adamw_lr: float = 3e-4,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **keywords: Unpack[Keywords],
    ) -> None:
        options = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            polar_express=polar_express,
            stack_axes=stack_axes,
            output_axis=output_axis,
            use_muon=use_muon,
            adamw_lr=adamw_lr,
            adamw_betas=adamw_betas,
            adamw_eps=adamw_eps,
        )
        super().__init__(params, options, **keywords)

    @classmethod
    def for_model(cls, model: nn.Module, *, head: nn.Module | None = None, **options: Any) -> Self:
        """A `Muon` for all of a model, in up to four groups.

        Embeddings, the output head, biases, norm layers and vectors, however they are stored, go to
        AdamW. Layers stored as [in, out], which are transformers' `Conv1D` and transposed
        convolutions, get their `output_axis`. Parameters of three axes in a module named `experts`
        are stacks.

        AdamW's group has its own `lr`, which one rate assigned to all groups would overwrite.

        Args:
            head: The output layer. By default it is `model.get_output_embeddings()`, or else the
                last `nn.Linear` if that is not part of an `nn.ModuleList`.
            options: The arguments of `Muon`.

        >>> model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50))
        >>> optimizer = Muon.for_model(model, lr=0.02, adamw_lr=3e-3)
        >>> [(group["lr"], group["param_names"]) for group in optimizer.param_groups]
        [(0.02, ['1.weight']), (0.003, ['0.weight', '1.bias', '2.weight', '2.bias'])]
        """
        require("model", model, nn.Module, "a module")
        head = _head(model) if head is None else head
        require("head", head, nn.Module | None, "a module")
        if head is not None and head not in model.modules():
            raise ValueError("head must be one of the model's modules")
        tables = [it for it in model.modules() if isinstance(it, nn.Embedding | nn.EmbeddingBag)]
        # By identity, since a weight that is tied to one of these may go by another name.
        outer = {param for it in [*tables, head] if it is not None for param in it.parameters()}

        kinds: list[dict[str, Any]]
        kinds = [{}, {"output_axis": 1}, {"stack_axes": 1}, {"use_muon": False}]
        groups: list[dict[str, Any]] = [kind | {"params": []} for kind in kinds]
        plain, transposed, stacked, adamw = groups
        for name, param in model.named_parameters():
            *path, attribute = _place(model, name)
            layer = model.get_submodule(".".join(path))
            is_elementwise = attribute.endswith("bias") or _is_a(layer, _NORMS)
            if param in outer or is_elementwise or not _is_matrix(param):
                group = adamw
            elif getattr(layer, "transposed", False) or _is_a(layer, "^Conv1D$"):
                group = transposed
            else:
                group = stacked if param.ndim == 3 and path[-1:] == ["experts"] else plain
            group["params"].append((name, param))
        return cls([group for group in groups if group["params"]], **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, which may have its own value of any option but `guard`."""
        if isinstance(param_group, dict):
            given = self.defaults | param_group
            if not given["use_muon"]:
                param_group.setdefault("lr", given["adamw_lr"])
                param_group.setdefault("eps", given["adamw_eps"])
        super().add_param_group(param_group)
        param_group.setdefault("base_lr", float(param_group["lr"]))

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        derived = {"adjust_lr_fn": "original"} if group["adjust_lr_fn"] is None else {}
        if not group["use_muon"]:
            betas = group.get("betas", group["adamw_betas"])
            adamw = dict(adamw_lr=group["lr"], adamw_betas=betas, adamw_eps=group["eps"])
            return group | derived | adamw
        return with_adamw_lr_scaled(group) | derived


def with_adamw_lr_scaled(group: dict[str, Any]) -> dict[str, Any]:
    """Moves `adamw_lr` as a scheduler has moved `lr` from the `base_lr` that it began at."""
    if base := group.get("base_lr"):
        return group | {"adamw_lr": group["adamw_lr"] * (float(group["lr"]) / base)}
    return group


def _place(model: nn.Module, name: str) -> list[str]:
    """The path to a parameter, where `a.parametrizations.weight.original` counts as `a.weight`."""
    path = name.split(".")
    if isinstance(model.get_submodule(".".join(path[:-1])), ParametrizationList):
        return [*path[:-3], path[-2]]
    return path


def _is_a(layer: nn.Module, pattern: str) -> bool:
    return any(re.search(pattern, cls.__name__) for cls in type(layer).__mro__)


def _is_matrix(param: Tensor) -> bool:
    # A gain may be stored as [n, 1, 1], and a class token or table of positions as [1, n, width].
    return sum(length > 1 for length in param.shape) >= 2 and param.shape[0] > 1


def _head(model: nn.Module) -> nn.Module | None:
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    if isinstance(declared, nn.Module):
        return declared
    last = next((it for it in reversed([*model.modules()]) if isinstance(it, nn.Linear)), None)
    lists = (it for it in model.modules() if isinstance(it, nn.ModuleList))
    return None if any(it is last for blocks in lists for it in blocks.modules()) else last

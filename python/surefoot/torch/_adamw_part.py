"""The rate of the parameters that a matrix method leaves to AdamW.

Schedulers know only a group's `lr`, so AdamW's rate follows from it: `adamw_lr * lr / base_lr`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from surefoot.torch._engine import Group
from surefoot.torch._marks import ALGORITHM, RATIO, has_mark, mark
from surefoot.torch._optimizer import Optimizer


class WithAdamW(Optimizer):
    """An optimizer with the option `adamw_lr`, which keeps one ratio to `lr` in all groups."""

    def __init__(self, params: ParamsT, options: dict[str, Any], **keywords: Any) -> None:
        params = list(params) if isinstance(params, Iterator) else params
        super().__init__(params, options | {"base_lr": _base_lr(params, options["lr"])}, **keywords)

    def _usual_lr(self, group: Group) -> float:
        """The `lr` that `adamw_lr` goes with in a group that began at 0, which gives no ratio."""
        raise NotImplementedError

    def _follows_lr(self, given: Group) -> bool:
        """Whether the ratio holds in a group that is about to be added."""
        return True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, which may have its own value of any option but `guard`."""
        given = dict(param_group) if isinstance(param_group, dict) else {}
        follows = self._follows_lr(given)
        with self._lock:
            super().add_param_group(param_group)
            # A copy of another group brings its ratio along.
            if "base_lr" in given:
                return
            param_group["base_lr"] = float(param_group["lr"])
            param_group |= mark(param_group, RATIO, follows)
            if follows and "adamw_lr" not in given:
                scale = self._reference_lr(param_group) / self._reference_lr(self.defaults)
                param_group["adamw_lr"] = param_group["adamw_lr"] * scale

    def _reference_lr(self, group: Group) -> float:
        """The `lr` at which AdamW's rate is `adamw_lr`."""
        return float(group["base_lr" if "base_lr" in group else "lr"]) or self._usual_lr(group)

    def _admit(self, group: Group) -> None:
        marked = {ALGORITHM: group[ALGORITHM]} if "+" in group.get(ALGORITHM, "") else {}
        super()._admit(group)
        group |= marked

    def _options(self, group: Group) -> Group:
        if not (has_mark(group, RATIO) or group.get("base_lr")):
            return group
        try:
            progress = float(group["lr"]) / self._reference_lr(group)
            return group | {"adamw_lr": group["adamw_lr"] * progress}
        except (TypeError, ValueError):
            # The engine's own check names the option at fault.
            return group


def _base_lr(params: ParamsT, lr: Any) -> float:
    """The optimizer's `lr`, or the highest of the groups' if they all have their own.

    In `Muon([{"params": ..., "lr": 0.02}])`, `adamw_lr` goes with 0.02 and not with a default that
    nothing uses.
    """
    groups = (
        [it for it in params if isinstance(it, dict)] if isinstance(params, list | tuple) else []
    )
    rates: list[Any] = [group.get("lr") for group in groups if group.get("use_muon", True)]
    rates = [lr] if any(it is None for it in rates) else [lr, *rates]
    return max((float(it) for it in rates if _is_number(it)), default=0.0)


def _is_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else hasattr(type(value), "__float__")

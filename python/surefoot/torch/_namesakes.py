"""What some classes of `torch.optim` do besides their steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from surefoot import _native
from surefoot.torch._engine import NativeGroup
from surefoot.torch._optimizer import Optimizer
from surefoot.torch._ranks import has_begun
from surefoot.torch._template import is_for_distributed_checkpoint


class AdamBase(Optimizer):
    def __init__(self, params: ParamsT, options: dict[str, Any], **keywords: Any) -> None:
        super().__init__(params, options, **keywords)
        if len({isinstance(beta, Tensor) for beta in self.defaults["betas"]}) > 1:
            raise ValueError("betas must be two numbers or two tensors, as in torch.optim")


class AdagradBase(Optimizer):
    """As in PyTorch, a parameter that may train has its state from the start."""

    # The parameters as they were at the start, until their state is first used.
    _unused: dict[Tensor, object]

    def __init__(self, params: ParamsT, options: dict[str, Any], **keywords: Any) -> None:
        super().__init__(params, options, **keywords)
        # In a distributed job, wrappers may yet put other parameters in the place of these.
        if not has_begun():
            try:
                self._allocate_missing_state()
            except (TypeError, ValueError):
                # Such as on the meta device. The first step refuses what is still wrong by then.
                return
            self._unused = {it: _form(it) for it in self.state}

    def _start(self) -> None:
        super()._start()
        self._unused = {}

    def _follow_loaded_state(self) -> None:
        super()._follow_loaded_state()
        self._unused = {}

    def _native_groups(
        self, prefix: str = "", grads: Sequence[Tensor | None] | None = None
    ) -> list[NativeGroup]:
        self._prepare_to_save()
        self._unused = {}
        return super()._native_groups(prefix, grads)

    def _prepare_to_save(self) -> None:
        """Drops unused state whose parameter has since been moved, cast or replaced."""
        if self._unused:
            present = {param for group in self.param_groups for param in group["params"]}
            for param, form in self._unused.items():
                if param not in present or form != _form(param):
                    self.state.pop(param, None)

    def share_memory(self) -> None:
        """Moves the sums to shared memory, for processes that train one model together."""
        with self._lock:
            self._prepare_to_save()
            self._allocate_missing_state()
            for entry in self.state.values():
                for name in entry.keys() & {"sum", *_native.WEIGHT_SLOTS}:
                    entry[name].share_memory_()


def _form(param: Tensor) -> object:
    return param.shape, param.dtype, param.device


class SgdBase(Optimizer):
    def state_dict(self) -> StateDict:
        """As PyTorch's. That has no step count, so distributed checkpoint gets one only where
        stochastic rounding depends on it."""
        saved = super().state_dict()
        if is_for_distributed_checkpoint():
            groups = self.param_groups
            members = [(param, group) for group in groups for param in group["params"]]
            for position, (param, group) in enumerate(members):
                if param.itemsize > 2 and group.get("state_dtype") != "bfloat16":
                    entry = saved["state"].pop(position, {})
                    if rest := {name: it for name, it in entry.items() if name != "step"}:
                        saved["state"][position] = rest
        return saved


class SparseAdamBase(Optimizer):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group of dense, real parameters."""
        with self._lock:
            super().add_param_group(param_group)
            if any(it.is_sparse or it.is_complex() for it in param_group["params"]):
                self.param_groups.pop()
                raise ValueError("SparseAdam takes parameters that are neither sparse nor complex")

"""What some classes of `torch.optim` do besides their steps."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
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

    def __init__(self, params: ParamsT, options: dict[str, Any], **keywords: Any) -> None:
        super().__init__(params, options, **keywords)
        # In a distributed job, wrappers may yet put other parameters in the place of these.
        if not has_begun():
            # Such as on the meta device. The first step refuses what is still wrong by then.
            with suppress(TypeError, ValueError):
                self._allocate(lambda param: param.requires_grad)

    def _start(self) -> None:
        super()._start()
        self._may_have_unused_state = True

    def _conclude_step(self, outcome: _native.Outcome) -> None:
        super()._conclude_step(outcome)
        self._may_have_unused_state = self._may_have_unused_state and outcome.skipped

    def _native_groups(
        self, prefix: str = "", grads: Sequence[Tensor | None] | None = None
    ) -> list[NativeGroup]:
        self._drop_unused_state()
        return super()._native_groups(prefix, grads)

    def _prepare_to_save(self) -> None:
        self._drop_unused_state()
        super()._prepare_to_save()

    def _drop_unused_state(self) -> None:
        """Drops unused state whose parameter has since been moved, cast or replaced."""
        if not self._may_have_unused_state:
            return
        group_of = {param: group for group in self.param_groups for param in group["params"]}
        for param, entry in list(self.state.items()):
            sums, group = entry.get("sum", entry.get("sum_8bit")), group_of.get(param)
            if sums is not None and entry.get("step") == 0:
                specs = _native.slots(self._method, group, "", param, entry) if group else []
                needed = [(it.shape, it.dtype, param.device) for it in specs[:1]]
                if needed != [(list(sums.shape), sums.dtype, sums.device)]:
                    del self.state[param]

    def share_memory(self) -> None:
        """Moves the sums to shared memory, for processes that train one model together."""
        with self._lock:
            self._drop_unused_state()
            self._allocate(lambda param: param.requires_grad)
            for entry in self.state.values():
                for name in entry.keys() & {"sum", *_native.EIGHT_BIT_SLOTS, *_native.WEIGHT_SLOTS}:
                    entry[name].share_memory_()


class SgdBase(Optimizer):
    def state_dict(self) -> StateDict:
        """As PyTorch's. That has no step count, so distributed checkpoint gets one only where
        dampening or stochastic rounding depends on it."""
        saved = super().state_dict()
        if is_for_distributed_checkpoint():
            groups = self.param_groups
            members = [(param, group) for group in groups for param in group["params"]]
            for position, (param, group) in enumerate(members):
                is_rounded = param.itemsize == 2 or group.get("state_dtype") in ("bfloat16", "8bit")
                if not (is_rounded or group["dampening"]):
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

"""Swaps averaged weights into the model, and the trained ones back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from surefoot import _native
from surefoot.torch._base import Base
from surefoot.torch._saved import TRAIN_WEIGHT
from surefoot.torch._template import is_for_distributed_checkpoint
from surefoot.torch._untraced import untraced

_SCHEDULE_FREE = "adamw_schedule_free"


class Averaging(Base):
    """For groups with `average`, and for Schedule-Free, which has an average of its own."""

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Gives the model its averaged weights inside the block, and every bit back afterwards.

        In a distributed job with `process_group` or sharded matrices, all ranks must enter it.
        """
        if not self._has_average():
            raise ValueError("this optimizer keeps no average; give it one, as in average=0.999")
        was_evaluating = self._is_evaluating()
        try:
            self.eval()
            yield
        finally:
            if not was_evaluating:
                self.train()

    @untraced
    def eval(self) -> None:
        """Swaps in any averaged weights, unless they are in already. Until `train`, a checkpoint
        holds both sets of weights, and a step is refused."""
        if self._has_average():
            self._run("eval", _native.Outcome())

    @untraced
    def train(self) -> None:
        """Undoes `eval`, bit for bit. A new optimizer is ready to train.

        Where you have loaded or changed the weights meanwhile, training goes on from the new ones.
        """
        if self._algorithm == _SCHEDULE_FREE or self._is_evaluating():
            self._run("train", _native.Outcome())

    def _is_averaged(self, group: dict[str, Any]) -> bool:
        return self._algorithm == _SCHEDULE_FREE or group.get("average") is not None

    def _has_average(self) -> bool:
        return any(map(self._is_averaged, self.param_groups))

    def _is_evaluating(self) -> bool:
        # Frameworks call `train` before every batch, and `self.state` would wait for a GPU.
        return any(entry.get("evaluating") for entry in vars(self)["state"].values() if entry)

    def _start(self) -> None:
        super()._start()
        self._has_parked_placeholders = False

    def _prepare_to_save(self) -> None:
        """Distributed checkpoint loads only what its template has, and fails on what the files
        lack. So for that, the state has the same keys in both modes, until the next step."""
        super()._prepare_to_save()
        if not is_for_distributed_checkpoint():
            return self._drop_parked_placeholders()
        for group in filter(self._is_averaged, self.param_groups):
            for param in group["params"]:
                if (entry := self.state.get(param)) and TRAIN_WEIGHT not in entry:
                    self._has_parked_placeholders = True
                    entry[TRAIN_WEIGHT] = torch.zeros_like(param)
                    entry.setdefault("evaluating", torch.zeros((), device="cpu"))

    def _conclude_step(self, outcome: _native.Outcome) -> None:
        super()._conclude_step(outcome)
        if self._has_parked_placeholders:
            self._drop_parked_placeholders()

    def _follow_loaded_state(self) -> None:
        super()._follow_loaded_state()
        self._drop_parked_placeholders()

    def _drop_parked_placeholders(self) -> None:
        for entry in self.state.values():
            if entry and not entry.get("evaluating"):
                entry.pop(TRAIN_WEIGHT, None)
        self._has_parked_placeholders = False

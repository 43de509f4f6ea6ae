"""Schedule-Free AdamW, which trains one set of weights and averages another."""

import torch

from surefoot import _native
from surefoot.torch._optimizer import Optimizer
from surefoot.torch._template import is_for_distributed_checkpoint
from surefoot.torch._untraced import untraced

# The slot that holds the trained weights while the averaged ones are being evaluated.
_TRAIN_WEIGHT = "train_weight"


class ScheduleFreeBase(Optimizer):
    @untraced
    def eval(self) -> None:
        """Swaps in the averaged weights, unless they are in already."""
        self._run("eval", _native.Outcome())

    @untraced
    def train(self) -> None:
        """Undoes `eval`, bit for bit. A new optimizer is ready to train.

        Where you have loaded or changed the weights meanwhile, training goes on from the new ones.
        """
        self._run("train", _native.Outcome())

    def _start(self) -> None:
        super()._start()
        self._has_placeholders = False

    def _prepare_to_save(self) -> None:
        """Distributed checkpoint loads only what its template has, and fails on what the files
        lack. So for that, the state has the same keys in both modes, until the next step."""
        if is_for_distributed_checkpoint():
            self._has_placeholders = True
            for param, entry in self.state.items():
                if entry and _TRAIN_WEIGHT not in entry:
                    entry[_TRAIN_WEIGHT] = torch.zeros_like(param)
                    entry["evaluating"] = entry.get("evaluating", torch.zeros((), device="cpu"))
        else:
            self._drop_placeholders()

    def _conclude_step(self, outcome: _native.Outcome) -> None:
        super()._conclude_step(outcome)
        if self._has_placeholders:
            self._drop_placeholders()

    def _follow_loaded_state(self) -> None:
        super()._follow_loaded_state()
        self._drop_placeholders()

    def _drop_placeholders(self) -> None:
        for entry in self.state.values():
            if not entry.get("evaluating"):
                entry.pop(_TRAIN_WEIGHT, None)
        self._has_placeholders = False

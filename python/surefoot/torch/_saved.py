"""Saved state on its way into an optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from surefoot import _native
from surefoot.torch._engine import Group

# The slot that holds the trained weights while the averaged ones are being evaluated.
TRAIN_WEIGHT = "train_weight"


class SavedEntry(NamedTuple):
    """What was saved for a parameter, with the options that its next step would have."""

    param: torch.Tensor
    name: str
    options: Group
    values: dict[str, Any]

    @property
    def label(self) -> str:
        return f'parameter "{self.name}"'

    def at_saved_width(self) -> "SavedEntry":
        """With options under which a step would need 8-bit slots just if it has them."""
        if not self.values.keys().isdisjoint(_native.EIGHT_BIT_SLOTS):
            return self._replace(options=self.options | {"state_dtype": "8bit"})
        if self.options.get("state_dtype") == "8bit":
            return self._replace(options=self.options | {"state_dtype": None})
        return self


class SavedSlot(NamedTuple):
    """A saved tensor that has been checked, and is yet to be copied into an entry."""

    entry: SavedEntry
    name: str
    value: torch.Tensor
    dtype: torch.dtype
    # Whether each shard of the parameter keeps all of it.
    is_replicated: bool
    # Whether it belongs to the way that the weight is stored, as a master copy does.
    is_of_weight: bool


# Says that this rank is ready to take these slots, and raises unless all ranks are.
Agree = Callable[[list[SavedSlot]], None]

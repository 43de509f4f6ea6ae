"""The keywords that the classes share, for type checkers. `Optimizer` says what they mean."""

from __future__ import annotations

from typing import Literal, TypedDict

import torch

from surefoot._guard import Guard

Rounding = Literal["stochastic", "master", "nearest"]


class OwnKeywords(TypedDict, total=False):
    """The keywords that Surefoot adds to every class."""

    guard: Guard | None
    rounding: Rounding
    state_dtype: torch.dtype | None
    seed: int
    process_group: torch.distributed.ProcessGroup | None
    partitioned: bool


class Keywords(OwnKeywords, total=False):
    """The keywords of every class."""

    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool

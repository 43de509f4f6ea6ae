"""Optimizers for PyTorch. Import this in place of `torch.optim`.

>>> import surefoot, surefoot.torch as optim, torch
>>> model = torch.nn.Linear(4, 2)
>>> optimizer = optim.AdamW(model.parameters(), lr=3e-4, guard=surefoot.Guard(max_norm=1.0))
>>> model(torch.ones(4)).sum().backward()
>>> optimizer.step()
>>> optimizer.last_step.skipped
False
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch

# PyTorch's own, so that code which names them through this module goes on working.
from torch.optim import Optimizer, lr_scheduler, swa_utils

from surefoot.torch import _classes, _lbfgs
from surefoot.torch._blocks import block_inverse
from surefoot.torch._classes import *
from surefoot.torch._clip import clip_grad_norm_
from surefoot.torch._lbfgs import *
from surefoot.torch._monitor import Monitor
from surefoot.torch._report import Report
from surefoot.torch._skips import RestoreBatchNorm, pause_on_skip
from surefoot.torch._together import step_together

# `from surefoot.torch.lr_scheduler import StepLR` looks here, not among the attributes.
optimizer = importlib.import_module("torch.optim.optimizer")
for _shared in (lr_scheduler, optimizer, swa_utils):
    sys.modules[_shared.__name__.replace("torch.optim", __name__)] = _shared

# Each module of `torch.optim` that is named for a class, with Surefoot's class in it.
for _name in (*_classes.__all__, *_lbfgs.__all__):
    _source = getattr(getattr(torch.optim, _name, None), "__module__", "")
    if _source.startswith("torch.optim.") and "._" not in _source:
        _own = ModuleType(_source.replace("torch.optim", __name__))
        _public = {it: getattr(sys.modules[_source], it) for it in sys.modules[_source].__all__}
        vars(_own).update(_public | {_name: globals()[_name]})
        sys.modules[_own.__name__] = globals()[_source.removeprefix("torch.optim.")] = _own


def __getattr__(name: str) -> Any:
    """The rest of `torch.optim`, which has no optimizers of its own."""
    if name in torch.optim.__all__:
        return getattr(torch.optim, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# Optimizers that release 0.1 pickled name their classes by these modules.
for _module in ("_first_order", "_kfac", "_matrix", "_standard"):
    sys.modules[f"{__name__}.{_module}"] = _classes

__all__ = ["Optimizer", "Report", "block_inverse", "clip_grad_norm_", "step_together"]
__all__ += ["Monitor", "RestoreBatchNorm", "pause_on_skip"]
__all__ += ["lr_scheduler", "swa_utils"]
__all__ += _classes.__all__
__all__ += _lbfgs.__all__

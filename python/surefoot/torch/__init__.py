"""Optimizers for PyTorch. Import this in place of `torch.optim`.

>>> import surefoot, surefoot.torch as optim, torch
>>> model = torch.nn.Linear(4, 2)
>>> optimizer = optim.AdamW(model.parameters(), lr=3e-4, guard=surefoot.Guard(max_norm=1.0))
>>> model(torch.ones(4)).sum().backward()
>>> optimizer.step()
>>> optimizer.last_step.skipped
False
"""

import sys

# PyTorch's own, so that code which names them through this module goes on working.
from torch.optim import Optimizer, lr_scheduler, swa_utils

from surefoot.torch import _classes, _lbfgs
from surefoot.torch._blocks import block_inverse
from surefoot.torch._classes import *
from surefoot.torch._clip import clip_grad_norm_
from surefoot.torch._lbfgs import *
from surefoot.torch._report import Report
from surefoot.torch._together import step_together

# `from surefoot.torch.lr_scheduler import StepLR` looks here, not among the attributes.
sys.modules[f"{__name__}.lr_scheduler"] = lr_scheduler
sys.modules[f"{__name__}.swa_utils"] = swa_utils
# Optimizers that release 0.1 pickled name their classes by these modules.
for _module in ("_first_order", "_kfac", "_matrix", "_standard"):
    sys.modules[f"{__name__}.{_module}"] = _classes

__all__ = ["Optimizer", "Report", "block_inverse", "clip_grad_norm_", "step_together"]
__all__ += ["lr_scheduler", "swa_utils"]
__all__ += _classes.__all__
__all__ += _lbfgs.__all__

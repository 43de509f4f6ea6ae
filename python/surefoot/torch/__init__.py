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

from surefoot.torch import _first_order, _lbfgs, _matrix, _standard
from surefoot.torch._blocks import block_inverse
from surefoot.torch._clip import clip_grad_norm_
from surefoot.torch._first_order import *
from surefoot.torch._kfac import KFAC
from surefoot.torch._lbfgs import *
from surefoot.torch._matrix import *
from surefoot.torch._report import Report
from surefoot.torch._standard import *
from surefoot.torch._together import step_together

# `from surefoot.torch.lr_scheduler import StepLR` looks here, not among the attributes.
sys.modules[f"{__name__}.lr_scheduler"] = lr_scheduler
sys.modules[f"{__name__}.swa_utils"] = swa_utils

__all__ = ["Optimizer", "Report", "clip_grad_norm_", "lr_scheduler", "step_together", "swa_utils"]
__all__ += ["KFAC", "block_inverse"]
__all__ += _standard.__all__
__all__ += _first_order.__all__
__all__ += _matrix.__all__
__all__ += _lbfgs.__all__

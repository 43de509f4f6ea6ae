"""Surefoot turns gradients into new weights: fast, guarded, and with the same bits on any machine.

For PyTorch, import `surefoot.torch` in place of `torch.optim`. The rest needs NumPy alone.
"""

from surefoot import _minimize, linalg, ops
from surefoot._guard import Guard
from surefoot._minimize import *
from surefoot._native import __version__
from surefoot._settings import info, set_num_threads

__all__ = ["Guard", "__version__", "info", "linalg", "ops", "set_num_threads"]
__all__ += _minimize.__all__

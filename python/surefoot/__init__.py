"""Surefoot turns gradients into new weights: fast, guarded, and with the same bits on any machine.

For PyTorch, import `surefoot.torch` in place of `torch.optim`. The rest needs NumPy alone.
"""

from surefoot import linalg, ops
from surefoot._batch import minimize_batch
from surefoot._guard import Guard
from surefoot._minimize import lbfgsb, minimize
from surefoot._native import __version__
from surefoot._result import OptimizeResult
from surefoot._settings import info, set_num_threads

__all__ = [
    "Guard",
    "OptimizeResult",
    "__version__",
    "info",
    "lbfgsb",
    "linalg",
    "minimize",
    "minimize_batch",
    "ops",
    "set_num_threads",
]

"""Distributed checkpoint loads into a template: the state dict of the optimizer that is to resume.

It has a new optimizer make its state by a step with zero gradients, which must not count as one.
"""

import inspect


def is_for_distributed_checkpoint() -> bool:
    """Whether the running call comes from there. Nothing but the call stack says so."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint."):
            return True
        frame = frame.f_back
    return False

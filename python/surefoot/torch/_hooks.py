"""The wrapper around `step` that serves PyTorch's hooks and profiler."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from surefoot.torch._untraced import untraced

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def profile_hook_step(func: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Wraps `step` as PyTorch does, but only while a hook or the profiler is watching.

    The wrapper alone takes longer than the update of a small model.
    """
    watched = torch.optim.Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def step(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        optimizer = cast(torch.optim.Optimizer, args[0])
        is_watched = (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        )
        return (watched if is_watched else func)(*args, **kwargs)

    return untraced(step)

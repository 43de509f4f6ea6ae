"""Objects that follow an optimizer's steps."""

import weakref

from surefoot.torch._optimizer import Optimizer


def find_optimizer(wrapper: object) -> Optimizer | None:
    """Surefoot's optimizer inside the wrappers of accelerate, Lightning, DeepSpeed or ZeRO."""
    inner = _innermost(wrapper)
    return inner if isinstance(inner, Optimizer) else None


def _innermost(wrapper: object) -> object:
    inner = getattr(wrapper, "optimizer", None) or getattr(wrapper, "optim", None)
    return wrapper if inner is None or isinstance(wrapper, Optimizer) else _innermost(inner)


def require_optimizer(wrapper: object) -> Optimizer:
    if (optimizer := find_optimizer(wrapper)) is None:
        kind = type(_innermost(wrapper))
        raise TypeError(
            "the optimizer must be one of Surefoot's, other than LBFGS, got "
            f"{kind.__module__}.{kind.__name__}"
        )
    return optimizer


class StepListener:
    """Hears of each step that was applied or skipped, or that raised because of its gradients."""

    def __init__(self, optimizer: object) -> None:
        found = require_optimizer(optimizer)
        # A circle of references would keep the state in memory after the optimizer has gone.
        self._optimizer = weakref.ref(found)
        found._listeners.append(self)
        found._update_monitoring()

    def remove(self) -> None:
        """Stops following the optimizer."""
        if (optimizer := self._optimizer()) is not None:
            optimizer._listeners = [it for it in optimizer._listeners if it is not self]
            optimizer._update_monitoring()

    def _wants_norms(self) -> bool:
        """Whether the next step is to add up each tensor's norms."""
        return False

    def _after_step(self, optimizer: Optimizer) -> None:
        raise NotImplementedError

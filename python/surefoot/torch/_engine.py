"""What the native engine is handed, and how it is told that state is being written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from surefoot._native import Engine, Method, _Layer, _Placement

# One of `Optimizer.param_groups`.
Group = dict[str, Any]


class NativeGroup(NamedTuple):
    """A parameter group for `Engine.run`, which reads the fields by position."""

    method: Method
    # The group as the algorithm is to see it, with its parameters.
    options: Group
    state: dict[Tensor, Any]
    # How many parameters the earlier groups have.
    first: int
    # Tells its names from those of other optimizers.
    prefix: str
    # Stand-ins for the parameters' gradients.
    grads: Sequence[Tensor | None] | None
    # What each parameter is of a larger tensor, if it is a stand-in.
    placements: Sequence[_Placement | None] | None = None
    # K-FAC's layers, by their weights.
    layers: dict[Tensor, _Layer] | None = None


@contextmanager
def writing_state(engine: Engine) -> Iterator[None]:
    """If this is cut short, the engine refuses to step until state has been loaded."""
    engine.interrupted = True
    yield
    engine.interrupted = False


@contextmanager
def interrupted_on_error(engine: Engine, *harmless: type[Exception]) -> Iterator[None]:
    """For work that may leave this rank at another step than the others if it raises."""
    try:
        yield
    except BaseException as error:
        engine.interrupted |= not isinstance(error, harmless)
        raise

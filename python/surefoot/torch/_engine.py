"""What the native engine is handed, and how it is told that state is being written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from surefoot._native import Engine, Method, _Shard


class NativeGroup(NamedTuple):
    """A parameter group for `Engine.run`, which reads the fields by position."""

    method: Method
    # The group as the algorithm is to see it, with its parameters.
    options: dict[str, Any]
    state: dict[Tensor, Any]
    # How many parameters the earlier groups have.
    first: int
    # Tells its names from those of other optimizers.
    prefix: str
    # Stand-ins for the parameters' gradients.
    grads: Sequence[Tensor | None] | None
    shards: Sequence[_Shard | None] | None


@contextmanager
def writing_state(engine: Engine) -> Iterator[None]:
    """If this is cut short, the engine refuses to step until state has been loaded."""
    engine.interrupted = True
    yield
    engine.interrupted = False

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, final

import torch

from . import lbfgs as lbfgs
from . import linalg as linalg
from . import ops as ops

__version__: str

_Action: TypeAlias = Literal["step", "hessian", "hessian_from_gradient", "eval", "train"]
# The method, the group, the state, the first position, a prefix for names, stand-ins for gradients.
_Group: TypeAlias = tuple[
    Method, dict[str, Any], dict[torch.Tensor, Any], int, str, Sequence[torch.Tensor | None] | None
]
_Outcome: TypeAlias = tuple[float | None, float | None, bool, list[str], int]

@final
class Method:
    def __init__(self, name: str) -> None: ...
    def defaults(self) -> str: ...
    def check(self, options: dict[str, Any]) -> None: ...

@final
class Engine:
    interrupted: bool
    def run(
        self,
        action: _Action,
        groups: Sequence[_Group],
        guarded: Sequence[dict[str, Any]],
        unscaled: bool,
        factor: float = 1.0,
    ) -> _Outcome: ...
    def measure(self, grads: Sequence[torch.Tensor]) -> tuple[float, float] | None: ...

def slots(
    method: Method, options: dict[str, Any], name: str, param: torch.Tensor, entry: dict[str, Any]
) -> list[tuple[str, list[int], torch.dtype]]: ...
def guard_counters(
    options: Mapping[str, Any], saved: Mapping[str, float] | None = None
) -> dict[str, float]: ...
def block_inverse(blocks: torch.Tensor, damping: float, out: torch.Tensor) -> None: ...
def clip_multiplier(norm: float, max_norm: float, eps: float) -> float: ...
def info() -> tuple[str, int, int]: ...
def set_num_threads(count: int) -> None: ...
def suggest_num_threads(count: int) -> None: ...

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Final, Literal, TypeAlias, final

import torch

from . import lbfgs as lbfgs
from . import linalg as linalg
from . import ops as ops

__version__: str
WEIGHT_SLOTS: list[str]
EIGHT_BIT_SLOTS: list[str]
BLOCK: int
SHORTEST_8BIT_VECTOR: int

_Action: TypeAlias = Literal[
    "step", "allocate", "hessian", "hessian_from_gradient", "eval", "train", "finish"
]
# The whole tensor's shape, the shard's offsets, and the number of its peers.
# A flag in their place says whether the tensor is room for a direction.
_Placement: TypeAlias = tuple[Sequence[int], Sequence[int], int, bool] | bool
# Whether it is transposed, its bias, and its sums with their rows, examples and loss scale.
_Layer: TypeAlias = tuple[
    bool, torch.Tensor | None, tuple[list[torch.Tensor], float, float, float] | None
]
_Sharding: TypeAlias = Literal["elementwise", "all_reduce", "whole_gradient", "whole_tensor"]

@final
class Method:
    NAMES: ClassVar[list[str]]
    def __init__(self, name: str) -> None: ...
    def defaults(self) -> str: ...
    def schema(self) -> tuple[str, str, list[list[str]]]: ...
    @property
    def counters(self) -> list[str]: ...
    @property
    def layout_options(self) -> list[str]: ...
    def check(self, options: dict[str, Any], for_step: bool = False) -> None: ...
    def check_start(self, options: dict[str, Any]) -> None: ...
    def check_layout(self, name: str, options: dict[str, Any], earlier: dict[str, Any]) -> None: ...
    def sharding(
        self, options: dict[str, Any], shapes: Sequence[Sequence[int]]
    ) -> list[tuple[_Sharding, float]]: ...

@final
class Outcome:
    is_queued: Final[bool]
    def settle(self) -> str | None: ...
    grad_norm: Final[float | None]
    clip: Final[float | None]
    skipped: Final[bool]
    skip_reason: Final[Literal["nonfinite", "spike", "error"] | None]
    spikes: Final[list[str]]
    def grad_norms(self) -> list[tuple[str, float]]: ...
    # The norms of each gradient, weight and update.
    monitored: list[tuple[str, tuple[float, float, float]]]
    is_judged: Final[bool]
    nonfinite: Final[list[str]]
    fallbacks: Final[int]
    raised_damping: Final[list[tuple[str, float]]]
    warning: Final[str | None]

@final
class Engine:
    interrupted: bool
    is_monitoring: bool
    def run(
        self,
        outcome: Outcome,
        action: _Action,
        groups: Sequence[tuple[Any, ...]],
        guarded: Sequence[dict[str, Any]],
        lacks_scale: bool,
        factor: float = 1.0,
        agreement: object = None,
        parts: Parts | None = None,
    ) -> None: ...
    def finish(self, outcome: Outcome, parts: Parts, guarded: Sequence[dict[str, Any]]) -> None: ...
    def rehearse(
        self, action: _Action, groups: Sequence[tuple[Any, ...]], factor: float
    ) -> None: ...
    def observe(
        self,
        name: str,
        sums: Sequence[torch.Tensor],
        rows: Sequence[torch.Tensor],
        has_bias: bool,
        loss_scale: float,
    ) -> None: ...
    def measure(self, grads: Sequence[torch.Tensor]) -> tuple[float, float] | None: ...
    def summarize(
        self, grads: Sequence[tuple[str, torch.Tensor]], loss_scale: float
    ) -> tuple[list[float], list[str], list[float]]: ...

@final
class Parts:
    def __new__(cls, method: Method, group: dict[str, Any]) -> Parts: ...

@final
class SlotSpec:
    name: Final[str]
    shape: Final[list[int]]
    dtype: Final[torch.dtype]
    is_of_weight: Final[bool]
    is_optional: Final[bool]
    is_replicated: Final[bool]

def counters(
    method: Method, options: dict[str, Any], name: str, param: torch.Tensor, entry: dict[str, Any]
) -> dict[str, Any]: ...
def fit_width(
    method: Method, options: dict[str, Any], name: str, param: torch.Tensor, entry: dict[str, Any]
) -> None: ...
def slots(
    method: Method,
    options: dict[str, Any],
    name: str,
    param: torch.Tensor,
    entry: dict[str, Any],
    layer: tuple[bool, bool] | None = None,
) -> list[SlotSpec]: ...
def wanted_sums(
    method: Method,
    options: dict[str, Any],
    name: str,
    weight: torch.Tensor,
    entry: dict[str, Any],
    layer: tuple[bool, bool],
) -> tuple[list[list[int]], torch.dtype] | None: ...

@final
class Checkpoint:
    def __init__(self, path: str) -> None: ...
    @staticmethod
    def write(
        path: str,
        method: Method,
        groups: Sequence[tuple[dict[str, Any], dict[str, Any] | None, dict[str, float]]],
        state: dict[torch.Tensor, Any],
        user_values: dict[str, str],
    ) -> None: ...
    def fit(
        self, method: Method, groups: Sequence[dict[str, Any]], state: dict[torch.Tensor, Any]
    ) -> tuple[list[str], dict[str, float] | None, dict[str, dict[str, Any]]]: ...
    def user_values(self) -> dict[str, str]: ...
    def read(self, entries: dict[str, dict[str, Any]]) -> None: ...

def guard_counters(
    options: Mapping[str, Any],
    saved: Mapping[str, float] | None = None,
    replaces: Mapping[str, Any] | None = None,
) -> dict[str, float]: ...
def block_inverse(blocks: torch.Tensor, damping: float, out: torch.Tensor) -> None: ...
def clip_multiplier(norm: float, max_norm: float, eps: float) -> float: ...
def info() -> tuple[str, int, int]: ...
def set_num_threads(count: int) -> None: ...
def suggest_num_threads(count: int) -> None: ...

"""What a minimisation returns."""

from __future__ import annotations

from typing import Any, NamedTuple


class OptimizeResult(dict[str, Any]):
    """A dict whose keys are attributes too, like SciPy's class of this name."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __dir__(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:>{width}}: {value}" for name, value in self.items())


class Ending(NamedTuple):
    reason: str
    message: str
    success: bool = False

    @property
    def status(self) -> int:
        is_limit = self.reason in ("iteration_limit", "evaluation_limit")
        return 0 if self.success else 1 if is_limit else 2


SPENT = Ending("evaluation_limit", "maxfun leaves too few evaluations for a gradient")
DROWNED = Ending(
    "unconfirmed",
    "the finite differences are lost in the rounding of fun: pass jac, or take the constant out",
)

"""Values as Python's own types, which are all that `torch.load(weights_only=True)` accepts."""

import json
from collections.abc import Collection, Sequence
from numbers import Integral, Number
from typing import Any, SupportsFloat, cast

import numpy as np
from torch import Tensor


def plain(value: Any) -> Any:
    """An option, which NumPy or a configuration library may have given one of its own types."""
    if value is None or isinstance(value, bool | Tensor):
        return value
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Sequence):
        return (list if type(value) is list else tuple)(map(plain, value))
    return float(value) if isinstance(value, SupportsFloat) else value


def make_plain(group: dict[str, Any], options: Collection[str]) -> None:
    """Converts a group's options, and the numbers that a scheduler keeps beside them."""
    for key, value in group.items():
        if key in options or key == "betas" or isinstance(value, Number):
            group[key] = plain(value)


def to_text(value: Any) -> str:
    """JSON from which `from_text` gives back equal values of the same types."""
    return json.dumps(_tagged(value))


def from_text(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    """JSON has no tuples or sets, and only strings as keys."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list):
        return list(map(_tagged, value))
    for kind in (dict, tuple, set):
        if isinstance(value, kind):
            items = cast(Any, value).items() if kind is dict else value
            return {kind.__name__: list(map(_tagged, cast(Any, items)))}
    raise TypeError(f"a checkpoint cannot hold a {type(value).__name__} there")


def _untagged(tagged: dict[str, list[Any]]) -> Any:
    [(kind, items)] = tagged.items()
    return {"dict": dict, "tuple": tuple, "set": set}[kind](items)

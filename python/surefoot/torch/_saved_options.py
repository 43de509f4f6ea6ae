"""Translates between a checkpoint's options and PyTorch's spelling of them in a group."""

from __future__ import annotations

import math
from typing import Any

import torch

from surefoot.torch._base import Base
from surefoot.torch._engine import Group
from surefoot.torch._marks import RATIO, has_mark, mark

_RATES = ("base_lr", "adamw_lr")


def at_base_rate(optimizer: Base, group: Group) -> Group | None:
    """Every scheduler that has a base rate leaves it in the group."""
    if "initial_lr" not in group:
        return None
    return optimizer._options(group | {"lr": group["initial_lr"]})


def rate_origins(group: Group) -> dict[str, float]:
    """What AdamW's rate under Muon and K-FAC follows from, and which group this is a part of."""
    origins = {key: float(group[key]) for key in (*_RATES, "part_of") if key in group}
    return origins | {RATIO: 1.0} if has_mark(group, RATIO) else origins


def respell(optimizer: Base, group: Group, saved: dict[str, Any]) -> Group:
    """The changes to a group under which `Optimizer._options` gives the saved options."""
    options, base, precision = dict(saved["next"]), saved["base"], saved["precision"]
    # A file from Rust has no origins, and leaves the group its own spelling of the rates.
    origins = saved["origins"] or {}
    spelling = {key: origins[key] for key in _RATES if key in origins}
    if spelling:
        spelling |= mark(group, RATIO, RATIO in origins)
    spelled = group | spelling
    if options.get("use_muon") is False:
        # Such a group's plain options are AdamW's.
        options |= {key: options[f"adamw_{key}"] for key in ("betas", "eps") if key in group}
        if not has_mark(spelled, RATIO):
            options["lr"], base = options["adamw_lr"], base and {"lr": base["adamw_lr"]}
        elif _gives_saved_rates(optimizer, spelled, options, base):
            spelling |= {key: spelled[key] for key in _RATES}
        elif not spelling and _has_adamws_own(group, saved["base"] or saved["next"]):
            spelling = mark(group, RATIO, False) | dict.fromkeys(_RATES, (base or options)["lr"])
        else:
            # Outside PyTorch, the `lr` that comes with AdamW's part means nothing.
            lr, peak = spelled["base_lr"] or 1.0, (base or options)["adamw_lr"]
            options["lr"] = lr * (options["adamw_lr"] / peak if peak else 1.0)
            base = base and {"lr": lr}
            spelling |= {"base_lr": lr, "adamw_lr": peak}
        options |= spelling
    elif "adamw_lr" in options:
        options |= spelling | _ratio(optimizer, spelled, options, base)
    if base is not None:
        options["initial_lr"] = base["lr"]
    options |= {"rounding": precision["rounding"], "seed": precision["seed"]}
    if precision["bf16_state"]:
        options["state_dtype"] = "bfloat16"
    return {key: _like(group.get(key), value) for key, value in options.items()}


def _has_adamws_own(group: Group, options: Group) -> bool:
    """Whether the plain options are AdamW's, as in early files from PyTorch without origins."""
    # Where the file has plain AdamW, the group's own `lr` comes back.
    is_saved = options["lr"] != float(group["lr"])
    return is_saved and all(options[key] == options[f"adamw_{key}"] for key in ("lr", "eps"))


def _ratio(optimizer: Base, group: Group, options: Group, base: Group | None) -> Group:
    """The `base_lr` and `adamw_lr` of a group in which AdamW's rate moves in proportion to `lr`."""
    # The spelling that was saved, or else the group's own, also rounds as it did before.
    ratios = [{key: group[key] for key in _RATES}]
    ratios += [{"base_lr": it["lr"], "adamw_lr": it["adamw_lr"]} for it in (base, options) if it]
    fitting = (it for it in ratios if _gives_saved_rates(optimizer, group | it, options, base))
    # No ratio lets AdamW move while `lr` is 0.
    return next(fitting, ratios[-1] | mark(group, RATIO, False))


def _gives_saved_rates(optimizer: Base, group: Group, options: Group, base: Group | None) -> bool:
    """Up to rounding, since Rust multiplies both rates by its schedule and divides nothing."""
    return all(
        math.isclose(
            optimizer._options(group | {"lr": it["lr"]})["adamw_lr"], it["adamw_lr"], rel_tol=1e-15
        )
        for it in (options, base or options)
    )


def _like(old: Any, value: Any) -> Any:
    """A value from JSON, as the kind of thing that it replaces: a rate may be a tensor."""
    if torch.is_tensor(old) and value is not None:
        return old.new_tensor(value)
    if isinstance(value, list):
        is_alike = isinstance(old, tuple | list) and len(old) == len(value)
        return tuple(map(_like, old, value) if is_alike else value)
    return value

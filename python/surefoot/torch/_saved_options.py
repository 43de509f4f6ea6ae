"""Translates between a checkpoint's options and PyTorch's spelling of them in a group."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from surefoot.torch._load import Group

if TYPE_CHECKING:
    from surefoot.torch._optimizer import Optimizer


def at_base_rate(optimizer: Optimizer, group: Group) -> Group | None:
    """Every scheduler that has a base rate leaves it in the group."""
    if "initial_lr" not in group:
        return None
    return optimizer._options(group | {"lr": group["initial_lr"]})


def rate_origins(group: Group) -> dict[str, float]:
    """What AdamW's rate under Muon and K-FAC follows from. Users' own schedules read it too."""
    return {key: float(group[key]) for key in ("base_lr", "adamw_lr") if key in group}


def respell(optimizer: Optimizer, group: Group, saved: dict[str, Any]) -> Group:
    """The changes to a group under which `Optimizer._options` gives the saved options."""
    options, base, precision = saved["next"], saved["base"], saved["precision"]
    origins = saved["origins"] or {}
    if options.get("use_muon") is False:
        # Such a group's plain options are AdamW's.
        options |= {key: options[f"adamw_{key}"] for key in ("lr", "betas", "eps") if key in group}
        base = base and {"lr": base["adamw_lr"]}
        options |= origins
    elif "adamw_lr" in options:
        options |= _ratio(optimizer, group | origins, options, base)
    if base is not None:
        options["initial_lr"] = base["lr"]
    options |= {"rounding": precision["rounding"], "seed": precision["seed"]}
    if precision["bf16_state"] != (group["state_dtype"] == "bfloat16"):
        options["state_dtype"] = "bfloat16" if precision["bf16_state"] else None
    return {key: _like(group.get(key), value) for key, value in options.items()}


def _ratio(optimizer: Optimizer, group: Group, options: Group, base: Group | None) -> Group:
    """The `base_lr` and `adamw_lr` of a group in which AdamW's rate moves in proportion to `lr`."""

    def gives_saved_rates(ratio: Group) -> bool:
        return all(
            optimizer._options(group | ratio | {"lr": it["lr"]})["adamw_lr"] == it["adamw_lr"]
            for it in (options, base or options)
        )

    # The spelling that was saved, or else the group's own, also rounds as it did before.
    ratios = [{"base_lr": group["base_lr"], "adamw_lr": group["adamw_lr"]}]
    ratios += [{"base_lr": it["lr"], "adamw_lr": it["adamw_lr"]} for it in (base, options) if it]
    return next(filter(gives_saved_rates, ratios), ratios[-1])


def _like(old: Any, value: Any) -> Any:
    """A value from JSON, as the kind of thing that it replaces: a rate may be a tensor."""
    if torch.is_tensor(old) and value is not None:
        return old.new_tensor(value)
    if isinstance(value, list):
        is_alike = isinstance(old, tuple | list) and len(old) == len(value)
        return tuple(map(_like, old, value) if is_alike else value)
    return value

"""`Optimizer.save` and `Optimizer.load`: the checkpoint that every front shares.

Rust writes and reads the file, and matches it to the parameters. What is left here is PyTorch's
spelling of the options.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

from surefoot import _native
from surefoot.torch._engine import writing_state
from surefoot.torch._job import flattener
from surefoot.torch._load import Group, SavedEntry, SavedSlot, checked_slots, with_all_ranks

if TYPE_CHECKING:
    from surefoot.torch._optimizer import Optimizer


def save(optimizer: Optimizer, path: str | os.PathLike[str]) -> None:
    _require_named_and_whole(optimizer, "save")
    if optimizer._engine.interrupted:
        raise RuntimeError("an earlier failure left the state half written, so it cannot be saved")
    groups = [
        (optimizer._options(group), _at_base_rate(optimizer, group), _origins(group))
        for group in optimizer.param_groups
    ]
    _native.Checkpoint.write(os.fspath(path), optimizer._method, groups, optimizer.state)


def load(optimizer: Optimizer, path: str | os.PathLike[str]) -> None:
    _require_named_and_whole(optimizer, "load")
    with with_all_ranks(optimizer) as agree:
        # For `FileNotFoundError`, by which a script knows that this is its first start.
        os.stat(path := os.fspath(path))
        checkpoint = _native.Checkpoint(path)
        changes, entries = _fit(optimizer, checkpoint)
        slots = checked_slots(optimizer, entries)
        _check_dtypes(slots)
        agree(slots)

    # Slots are overwritten where they are.
    with writing_state(optimizer._engine):
        checkpoint.read({entry.name: entry.values for entry in entries})
        optimizer.state.clear()
        optimizer.state.update({entry.param: entry.values for entry in entries})
        for group, change in zip(optimizer.param_groups, changes, strict=True):
            group.update(change)
        optimizer._follow_loaded_state()


def _fit(
    optimizer: Optimizer, checkpoint: _native.Checkpoint
) -> tuple[list[Group], list[SavedEntry]]:
    """The changes to each group, and the new entries, whose slots are yet to be read."""
    groups = optimizer.param_groups
    options = [optimizer._options(group) for group in groups]
    fitted, counters, values = checkpoint.fit(optimizer._method, options, optimizer.state)
    changes, entries = [], []
    for group, saved in zip(groups, fitted, strict=True):
        change = _respell(optimizer, group, json.loads(saved))
        changes.append(change if counters is None else change | {"guard_counters": counters.copy()})
        loaded = optimizer._options(group | change)
        for name, param in zip(group.get("param_names", ()), group["params"], strict=True):
            if name in values:
                entries.append(SavedEntry(param, name, loaded, values[name]))
    return changes, entries


def _check_dtypes(slots: list[SavedSlot]) -> None:
    """The file is read straight into the slots, so nothing can be cast."""
    for slot in slots:
        if slot.value.dtype != slot.dtype:
            raise ValueError(
                f'{slot.entry.label}: its saved state "{slot.name}" is {slot.value.dtype}, '
                f"not {slot.dtype}"
            )


def _require_named_and_whole(optimizer: Optimizer, verb: str) -> None:
    groups = optimizer.param_groups
    if _is_sharded(optimizer):
        raise ValueError(
            f"{verb}() needs all of the state, and this rank has only a shard: use "
            "torch.distributed.checkpoint"
        )
    if any(len(group.get("param_names", ())) != len(group["params"]) for group in groups):
        raise ValueError(
            f"{verb}() matches state by parameter name, so build the optimizer from "
            "model.named_parameters()"
        )
    for name, count in Counter(name for it in groups for name in it.get("param_names", ())).items():
        if count > 1:
            raise ValueError(f'{verb}() matches state by name, but {count} parameters are "{name}"')


def _is_sharded(optimizer: Optimizer) -> bool:
    if (plan := optimizer._plan()) is None:
        return False
    is_spread = any(place.spread for place in plan.places)
    params = (place.param for place in plan.places)
    return plan.partitioned or plan.has_owners or is_spread or bool(flattener(params))


def _at_base_rate(optimizer: Optimizer, group: Group) -> Group | None:
    """Every scheduler that has a base rate leaves it in the group."""
    if "initial_lr" not in group:
        return None
    return optimizer._options(group | {"lr": group["initial_lr"]})


def _origins(group: Group) -> dict[str, float]:
    """What AdamW's rate under Muon and K-FAC follows from. Users' own schedules read it too."""
    return {key: float(group[key]) for key in ("base_lr", "adamw_lr") if key in group}


def _respell(optimizer: Optimizer, group: Group, saved: dict[str, Any]) -> Group:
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

"""`Optimizer.save` and `Optimizer.load`: the checkpoint that every front shares.

Rust writes and reads the file, and matches it to the parameters.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from typing import Any

import torch

from surefoot import _native
from surefoot.torch._base import Base
from surefoot.torch._distributed import assignment_of
from surefoot.torch._engine import Group, writing_state
from surefoot.torch._load import checked_slots, with_all_ranks
from surefoot.torch._plain import from_text, to_text
from surefoot.torch._ranks import flattener
from surefoot.torch._saved import SavedEntry, SavedSlot
from surefoot.torch._saved_options import at_base_rate, rate_origins, respell


def save(optimizer: Base, path: str | os.PathLike[str]) -> None:
    _require_named_and_whole(optimizer, "save")
    if optimizer._engine.interrupted:
        raise RuntimeError("an earlier failure left the state half written, so it cannot be saved")
    groups = [
        (optimizer._options(group), at_base_rate(optimizer, group), rate_origins(group))
        for group in optimizer.param_groups
    ]
    method, values = optimizer._method, _user_values(optimizer)
    _native.Checkpoint.write(os.fspath(path), method, groups, optimizer.state, values)


def _user_values(optimizer: Base) -> dict[str, str]:
    """For each parameter that has any, the values in its state that are not the method's."""
    counters, texts = optimizer._method.counters, {}
    for group in optimizer.param_groups:
        for name, param in zip(group.get("param_names", ()), group["params"], strict=True):
            entry: dict[str, Any] = optimizer.state.get(param, {})
            values = {
                k: v for k, v in entry.items() if k not in counters and not torch.is_tensor(v)
            }
            if values:
                try:
                    texts[name] = to_text(values)
                except TypeError as cause:
                    raise TypeError(
                        f'parameter "{name}": in its state {list(values)}, {cause}'
                    ) from None
    return texts


def load(optimizer: Base, path: str | os.PathLike[str]) -> None:
    _require_named_and_whole(optimizer, "load")
    with with_all_ranks(optimizer) as agree:
        # For `FileNotFoundError`, by which a script knows that this is its first start.
        os.stat(path := os.fspath(path))
        checkpoint = _native.Checkpoint(path)
        changes, entries = _fit(optimizer, checkpoint)
        slots = checked_slots(optimizer, [entry.at_saved_width() for entry in entries])
        _check_dtypes(slots)
        agree(slots)

    # Slots are overwritten where they are.
    with writing_state(optimizer._engine):
        checkpoint.read({entry.name: entry.values for entry in entries})
        optimizer.state.clear()
        for param, name, options, values in entries:
            _native.fit_width(optimizer._method, options, name, param, values)
            optimizer.state[param] = values
        for group, change in zip(optimizer.param_groups, changes, strict=True):
            group.update(change)
            optimizer._drop_usual(group)
        optimizer._follow_loaded_state()


def _fit(optimizer: Base, checkpoint: _native.Checkpoint) -> tuple[list[Group], list[SavedEntry]]:
    """The changes to each group, and the new entries, whose slots are yet to be read."""
    groups = optimizer.param_groups
    options = [optimizer._options(group) for group in groups]
    fitted, counters, values = checkpoint.fit(optimizer._method, options, optimizer.state)
    for name, text in checkpoint.user_values().items():
        values[name] = from_text(text) | values[name]
    changes, entries = [], []
    for group, saved in zip(groups, fitted, strict=True):
        change = respell(optimizer, group, json.loads(saved))
        changes.append(change if counters is None else change | {"guard_counters": counters.copy()})
        loaded = optimizer._options(group | change)
        for name, param in zip(group.get("param_names", ()), group["params"], strict=True):
            if name in values:
                entries.append(SavedEntry(param, name, loaded, values[name]))
    return changes, entries


def _check_dtypes(slots: list[SavedSlot]) -> None:
    """The file is read straight into the slots, and only their width can be changed afterwards."""
    for slot in slots:
        dtypes = {slot.value.dtype, slot.dtype}
        if len(dtypes) > 1 and dtypes != {torch.float32, torch.bfloat16}:
            raise ValueError(
                f'{slot.entry.label}: its saved state "{slot.name}" is {slot.value.dtype}, '
                f"not {slot.dtype}"
            )


def _require_named_and_whole(optimizer: Base, verb: str) -> None:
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


def _is_sharded(optimizer: Base) -> bool:
    if (assignment := assignment_of(optimizer)) is None:
        return False
    is_spread = any(place.layout for place in assignment.places)
    params = (place.param for place in assignment.places)
    return assignment.partitioned or assignment.has_owners or is_spread or bool(flattener(params))

"""Fits a saved state dict to an optimizer, without changing either."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.optim.optimizer import StateDict

from surefoot import _native
from surefoot.torch._base import Base
from surefoot.torch._distributed import assignment_of
from surefoot.torch._engine import Group
from surefoot.torch._marks import ALGORITHM
from surefoot.torch._saved import TRAIN_WEIGHT, Agree, SavedEntry, SavedSlot
from surefoot.torch._storage import require_storage

# These say which parameters a group has and how it is run, not where training stands.
_NOT_LOADED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "guard"}


def with_all_ranks(optimizer: Base) -> AbstractContextManager[Agree]:
    """The context of a load. Ranks that agree on their steps would wait for one that refused it."""
    assignment = assignment_of(optimizer)
    if (
        assignment is None
        or assignment.is_local
        or not (assignment.needs_consensus or optimizer._guarded_groups())
    ):
        return nullcontext(lambda _: None)
    from surefoot.torch._distributed.state import agreed_load

    return agreed_load(assignment)


def adopt(
    optimizer: Base, saved: StateDict, agree: Agree
) -> tuple[list[Group], dict[torch.Tensor, Any]]:
    """The options of each group and the state of each parameter, once `saved` is loaded."""
    check_outline(saved)
    ours = optimizer.param_groups
    _check_algorithm(optimizer, saved["param_groups"])
    theirs, keys = _match(ours, saved["param_groups"])
    groups, entries, position = [], [], 0
    names_match = sorted(_names(ours)) == sorted(_names(theirs))
    for own_group, saved_group in zip(ours, theirs, strict=True):
        group = _merge(own_group, saved_group)
        # Such a key is left out at its default, and the saved factors were made for that.
        own = {*optimizer._method.layout_options, *optimizer._own_omitted_defaults}
        for key in (own & optimizer._omitted_defaults().keys()) - saved_group.keys():
            group.pop(key, None)
        # As in PyTorch, unless the names are the same ones and so have been matched.
        saved_names = saved_group.get("param_names", ())
        if not names_match and len(saved_names) == len(group["params"]) > 0:
            group["param_names"] = list(saved_names)
        optimizer._admit(group)
        options, names = optimizer._options(group), optimizer._ranks.names(group, position)
        for param, name in zip(group["params"], names, strict=True):
            if values := saved["state"].get(keys[position]):
                entries.append(SavedEntry(param, name, options, values))
            position += 1
        groups.append(group)
    assignment = assignment_of(optimizer, groups)
    cut = {it.param for it in (assignment.places if assignment else ()) if it.cuts_blocks}
    entries = [_converted(optimizer, entry, entry.param in cut) for entry in entries]
    slots = checked_slots(optimizer, entries)
    state = {entry.param: _without_slots(optimizer, entry) for entry in entries}

    transfers: list[Callable[[], None]] = []
    if assignment is None:
        copies = [_empty(slot).copy_(slot.value.detach().to_dense()) for slot in slots]
    else:
        from surefoot.torch._distributed.state import import_slots

        copies, transfers = import_slots(assignment, slots)
    agree(slots)
    for transfer in transfers:
        transfer()
    for slot, tensor in zip(slots, copies, strict=True):
        state[slot.entry.param][slot.name] = tensor
    # The base class copies the groups, and must not copy the weights with them.
    return [group | {"params": list(range(len(group["params"])))} for group in groups], state


def check_outline(saved: StateDict) -> None:
    """Refuses the likes of a model's state dict, or a whole checkpoint."""
    state, groups = saved.get("state"), saved.get("param_groups")
    if not (
        isinstance(state, Mapping)
        and isinstance(groups, Sequence)
        and all(isinstance(entry, Mapping | None) for entry in state.values())
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
    ):
        raise ValueError(
            'this is not an optimizer\'s state dict, whose "state" is a dict of dicts, and whose '
            '"param_groups" are dicts with "params"'
        )


def _check_algorithm(optimizer: Base, groups: list[Group]) -> None:
    ours = optimizer._algorithm
    for group in groups:
        # PyTorch's own groups name none.
        if ALGORITHM not in group and not optimizer._takes_torch_state:
            raise ValueError(f"the state was not saved by {type(optimizer).__name__}")
        theirs = str(group.get(ALGORITHM, ours)).partition("+")[0]
        if theirs != ours and {theirs, ours} != {"adam", "adamw"}:
            raise ValueError(f'the state was saved by "{theirs}", but this optimizer is "{ours}"')


def _names(groups: list[Group]) -> list[str]:
    return [name for group in groups for name in group.get("param_names", ())]


def _match(ours: list[Group], theirs: list[Group]) -> tuple[list[Group], list[Any]]:
    """The saved group for each of ours, and the saved key for each of our parameters."""
    keys = [key for group in theirs for key in group["params"]]
    own_names, saved_names = _names(ours), _names(theirs)
    key_of = dict(zip(saved_names, keys, strict=False))
    # Keys that are not positions come from distributed checkpoint, which has matched them itself.
    positional = all(isinstance(key, int) for key in keys)
    if keys and positional and len(key_of) == len(keys) and sorted(own_names) == sorted(key_of):
        keys = [key_of[name] for name in own_names]
        own_sets, saved_sets = (
            [frozenset(group.get("param_names", ())) for group in groups]
            for groups in (ours, theirs)
        )
        group_of = dict(zip(saved_sets, theirs, strict=True))
        if len(group_of) == len(theirs) == len(ours) and set(own_sets) == set(group_of):
            theirs = [group_of[names] for names in own_sets]

    own_sizes, saved_sizes = ([len(group["params"]) for group in it] for it in (ours, theirs))
    if own_sizes != saved_sizes:
        raise ValueError(
            f"the saved groups have {saved_sizes} parameters, but the optimizer's have {own_sizes}"
        )
    if positional and set(own_names) != set(saved_names):
        _check_positions(own_names, saved_names)
    return theirs, keys


def _check_positions(own_names: list[str], saved_names: list[str]) -> None:
    """Matching by position suits renamed parameters, but not one that is known to have moved."""
    position_of = {name: position for position, name in enumerate(saved_names)}
    for position, name in enumerate(own_names):
        if name in position_of and saved_names[position] != name:
            raise ValueError(
                f'parameter "{name}" was saved at position {position_of[name]} but is now at '
                f"{position}, and matching by name is impossible: "
                f'"{min(set(own_names) ^ set(saved_names))}" is on one side only'
            )


def _merge(ours: Group, saved: Group) -> Group:
    group = ours | {key: value for key, value in saved.items() if key not in _NOT_LOADED}
    # The user's own choice of less memory stays, so that a run can change over.
    if ours.get("state_dtype") is not None or saved.get("state_dtype") != "bfloat16":
        group["state_dtype"] = ours.get("state_dtype")
    if (
        "split" in (ours.get("rounding"), saved.get("rounding"))
        and ours.get("rounding", "stochastic") != "stochastic"
    ):
        group["rounding"] = ours["rounding"]
    if group.get("guard") is None:
        group.pop("guard_counters", None)
    else:
        group["guard_counters"] = _native.guard_counters(
            group["guard"], saved.get("guard_counters")
        )
    return group


def _converted(optimizer: Base, entry: SavedEntry, cuts_blocks: bool) -> SavedEntry:
    """The entry in the width that its steps need. Shards are left for the next step to convert."""
    tensors = _tensors(optimizer, entry)
    has_codes = not tensors.keys().isdisjoint(_native.EIGHT_BIT_SLOTS)
    if any(type(it).__name__ == "DTensor" for it in tensors.values()):
        if has_codes and cuts_blocks:
            raise ValueError(f"{entry.label}: its shards would cut the blocks of its 8-bit state")
        return entry.at_saved_width()
    if cuts_blocks and entry.options.get("state_dtype") == "8bit":
        entry = entry._replace(options=entry.options | {"state_dtype": "bfloat16"})
    # Copying converts between the other widths.
    if has_codes or entry.options.get("state_dtype") == "8bit":
        entry = entry._replace(values=dict(entry.values))
        _native.fit_width(optimizer._method, entry.options, entry.name, entry.param, entry.values)
    return entry


def _without_slots(optimizer: Base, entry: SavedEntry) -> dict[str, Any]:
    """A copy of an entry's counters, and of the plain values that the user has added."""
    plain = {
        name: it for name, it in entry.values.items() if not (it is None or torch.is_tensor(it))
    }
    counters = _native.counters(
        optimizer._method, entry.options, entry.name, entry.param, dict(entry.values)
    )
    return copy.deepcopy(plain) | counters


def checked_slots(optimizer: Base, entries: list[SavedEntry]) -> list[SavedSlot]:
    """Each with the dtype that a step needs, in an order that is the same on every rank."""
    slots = []
    for entry in entries:
        wanted = {spec.name: spec for spec in optimizer._slot_specs(entry)}
        tensors = _tensors(optimizer, entry)
        _check_names(entry, tensors, wanted)
        for name, value in tensors.items():
            is_replicated = value.shape != entry.param.shape
            slot = SavedSlot(entry, name, value, value.dtype, is_replicated, name == TRAIN_WEIGHT)
            if (spec := wanted.get(name)) is not None:
                if (shape := list(value.shape)) != spec.shape:
                    raise ValueError(
                        f'{entry.label}: its saved state "{name}" has shape {shape}, '
                        f"not {spec.shape}"
                    )
                slot = SavedSlot(
                    entry, name, value, spec.dtype, spec.is_replicated, spec.is_of_weight
                )
            require_storage(value, entry.label, f'saved state "{name}"')
            slots.append(slot)
    return slots


def _tensors(optimizer: Base, entry: SavedEntry) -> dict[str, torch.Tensor]:
    names = {name for name, value in entry.values.items() if torch.is_tensor(value)}
    return {name: entry.values[name] for name in sorted(names - {*optimizer._method.counters})}


def _check_names(
    entry: SavedEntry, tensors: dict[str, torch.Tensor], wanted: dict[str, _native.SlotSpec]
) -> None:
    """A moment that starts from zero late in a run has no bias correction, and the step is huge."""
    # PyTorch's SGD and Muon count no steps, and have no state before their first.
    has_stepped = entry.values.get("step", len(tensors)) > 0
    is_incomplete = has_stepped and any(
        not (it.is_optional or name in tensors) for name, it in wanted.items()
    )
    # The weight's own slots say nothing about which method's state this is.
    of_weight = {*_native.WEIGHT_SLOTS, TRAIN_WEIGHT, "average"}
    found = {name for name, tensor in tensors.items() if tensor.ndim} - of_weight
    needed = wanted.keys() - of_weight
    if is_incomplete or (found and needed and found.isdisjoint(needed)):
        raise ValueError(
            f"{entry.label}: the saved state has {list(tensors)}, "
            f"but this method needs {sorted(needed)}"
        )


def _empty(slot: SavedSlot) -> torch.Tensor:
    param = slot.entry.param
    if slot.value.shape == param.shape:
        return torch.empty_like(param, dtype=slot.dtype)
    return torch.empty(slot.value.shape, dtype=slot.dtype, device=param.device)

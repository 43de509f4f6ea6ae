"""Fits a saved state dict to an optimizer, without changing either."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim.optimizer import StateDict

from surefoot import _native

if TYPE_CHECKING:
    from surefoot.torch._optimizer import Optimizer

Group = dict[str, Any]

# The key under which a group names its method. Users' groups may have a plain "algorithm".
ALGORITHM = "surefoot_algorithm"

# These say which parameters a group has and how it is run, not where training stands.
_NOT_LOADED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "guard"}

# An option can ask for these in mid-run, and the next step then starts them.
_OPTIONAL_SLOTS = {"master", "max_exp_avg_sq", "momentum_buffer"}


class SavedSlot(NamedTuple):
    """A saved tensor that has been checked, and is yet to be copied into an entry."""

    param: torch.Tensor
    name: str
    value: torch.Tensor
    dtype: torch.dtype
    # Whether each shard of the parameter keeps all of it.
    is_replicated: bool


def adopt(optimizer: Optimizer, saved: StateDict) -> tuple[list[Group], dict[torch.Tensor, Any]]:
    """The options of each group and the state of each parameter, once `saved` is loaded."""
    ours = optimizer.param_groups
    _check_algorithm(optimizer._algorithm, saved["param_groups"])
    theirs, keys = _match(ours, saved["param_groups"])
    groups, state, slots, position = [], {}, [], 0
    for own_group, saved_group in zip(ours, theirs, strict=True):
        group = _merge(own_group, saved_group)
        optimizer._admit(group)
        options, names = optimizer._options(group), optimizer._job.names(group, position)
        for param, name in zip(group["params"], names, strict=True):
            if entry := saved["state"].get(keys[position]):
                wanted = _native.slots(optimizer._method, options, name, param, entry)
                slots += _checked_slots(entry, param, wanted, f'parameter "{name}"')
                state[param] = _counters(entry)
            position += 1
        groups.append(group)

    if (plan := optimizer._plan(groups)) is None:
        copies = [_empty(slot).copy_(slot.value.detach().to_dense()) for slot in slots]
    else:
        from surefoot.torch._distributed.state import take_in

        copies = take_in(plan, slots)
    for slot, tensor in zip(slots, copies, strict=True):
        state[slot.param][slot.name] = tensor
    # The base class copies the groups, and must not copy the weights with them.
    return [group | {"params": list(range(len(group["params"])))} for group in groups], state


def _check_algorithm(ours: str, groups: list[Group]) -> None:
    for group in groups:
        # PyTorch's own groups name none.
        theirs = group.get(ALGORITHM, ours)
        if theirs != ours and {theirs, ours} != {"adam", "adamw"}:
            raise ValueError(f'the state was saved by "{theirs}", but this optimizer is "{ours}"')


def _match(ours: list[Group], theirs: list[Group]) -> tuple[list[Group], list[Any]]:
    """The saved group for each of ours, and the saved key for each of our parameters."""
    keys = [key for group in theirs for key in group["params"]]
    own_names, saved_names = (
        [name for group in groups for name in group.get("param_names", ())]
        for groups in (ours, theirs)
    )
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
    if group["guard"] is None:
        group.pop("guard_counters", None)
    else:
        group["guard_counters"] = _native.guard_counters(
            group["guard"], saved.get("guard_counters")
        )
    return group


def _counters(saved: dict[str, Any]) -> dict[str, Any]:
    """A copy of all but the slots. PyTorch's step count is a tensor."""
    plain = {name: it for name, it in saved.items() if not (it is None or torch.is_tensor(it))}
    step = {"step": int(saved["step"])} if torch.is_tensor(saved.get("step")) else {}
    return copy.deepcopy(plain) | step


def _checked_slots(
    saved: dict[str, Any],
    param: torch.Tensor,
    wanted: list[tuple[str, list[int], torch.dtype, bool]],
    label: str,
) -> list[SavedSlot]:
    """Each with the dtype that a step needs, in an order that is the same on every rank."""
    specs = {
        name: (torch.Size(shape), dtype, replicated) for name, shape, dtype, replicated in wanted
    }
    _check_slots(saved, set(specs), label)
    slots = []
    for name in sorted(name for name in saved if name != "step" and torch.is_tensor(saved[name])):
        value = saved[name]
        unknown = (value.shape, value.dtype, value.shape != param.shape)
        shape, dtype, is_replicated = specs.get(name, unknown)
        if value.shape != shape:
            raise ValueError(
                f'{label}: its saved state "{name}" has shape {list(value.shape)}, '
                f"not {list(shape)}"
            )
        slots.append(SavedSlot(param, name, value, dtype, is_replicated))
    return slots


def _check_slots(saved: dict[str, Any], wanted: set[str], label: str) -> None:
    """A moment that starts from zero late in a run has no bias correction, and the step is huge."""
    tensors = {name for name, value in saved.items() if torch.is_tensor(value)} - {"step"}
    # PyTorch's SGD and Muon count no steps, and have no state before their first.
    has_stepped = saved.get("step", len(tensors)) > 0
    is_incomplete = has_stepped and not wanted - _OPTIONAL_SLOTS <= tensors
    # Every method has a master copy, so that says nothing about whose state this is.
    found, needed = {name for name in tensors if saved[name].ndim} - {"master"}, wanted - {"master"}
    if is_incomplete or (found and needed and found.isdisjoint(needed)):
        raise ValueError(
            f"{label}: the saved state has {sorted(tensors)}, "
            f"but this method needs {sorted(needed)}"
        )


def _empty(slot: SavedSlot) -> torch.Tensor:
    if slot.value.shape == slot.param.shape:
        return torch.empty_like(slot.param, dtype=slot.dtype)
    return torch.empty(slot.value.shape, dtype=slot.dtype, device=slot.param.device)

"""Fits a saved state dict to an optimizer, without changing either."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim.optimizer import StateDict

from surefoot import _native
from surefoot.torch._storage import require_storage

if TYPE_CHECKING:
    from surefoot.torch._distributed.exchange import Transfer
    from surefoot.torch._optimizer import Optimizer

Group = dict[str, Any]
# A slot's name, shape and dtype, and whether each shard of its parameter keeps all of it.
SlotSpec = tuple[str, list[int], torch.dtype, bool]

# The key under which a group names its method. Users' groups may have a plain "algorithm".
ALGORITHM = "surefoot_algorithm"
# Marks follow that name, as in "muon+ratio". They cannot be keys, since distributed checkpoint
# fails on a key that an older checkpoint lacks.
# AdamW's rate follows `lr` even if `base_lr` is 0 or `use_muon` is false. Without this mark it
# stands still in the first case, and is `lr` itself in the second.
RATIO = "ratio"
# The group's gains and biases do not decay.
NO_DECAY = "no_decay"

# These say which parameters a group has and how it is run, not where training stands.
_NOT_LOADED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "guard"}

# An option can ask for these in mid-run, and the next step then starts them.
_OPTIONAL_SLOTS = {"master", "max_exp_avg_sq", "momentum_buffer"}


class SavedEntry(NamedTuple):
    """What was saved for a parameter, with the options that its next step would have."""

    param: torch.Tensor
    name: str
    options: Group
    values: dict[str, Any]

    @property
    def label(self) -> str:
        return f'parameter "{self.name}"'


class SavedSlot(NamedTuple):
    """A saved tensor that has been checked, and is yet to be copied into an entry."""

    entry: SavedEntry
    name: str
    value: torch.Tensor
    dtype: torch.dtype
    # Whether each shard of the parameter keeps all of it.
    is_replicated: bool


# Says that this rank is ready to take these slots, and raises unless all ranks are.
Agree = Callable[[list[SavedSlot]], None]


def has_mark(group: Group, name: str) -> bool:
    return name in group.get(ALGORITHM, "").split("+")


def mark(group: Group, name: str, is_set: bool) -> Group:
    """The change to a group that sets or clears a mark."""
    algorithm, *marks = group[ALGORITHM].split("+")
    kept = {*marks, name} if is_set else {*marks} - {name}
    return {ALGORITHM: "+".join([algorithm, *sorted(kept)])}


def with_all_ranks(optimizer: Optimizer) -> AbstractContextManager[Agree]:
    """The context of a load. Ranks that confer on steps would wait for one that refused it."""
    plan = optimizer._plan()
    if plan is None or plan.is_local or not (plan.confers or optimizer._guarded_groups()):
        return nullcontext(lambda _: None)
    from surefoot.torch._distributed.state import ballot

    return ballot(plan)


def adopt(
    optimizer: Optimizer, saved: StateDict, agree: Agree
) -> tuple[list[Group], dict[torch.Tensor, Any]]:
    """The options of each group and the state of each parameter, once `saved` is loaded."""
    check_outline(saved)
    ours = optimizer.param_groups
    _check_algorithm(optimizer, saved["param_groups"])
    theirs, keys = _match(ours, saved["param_groups"])
    groups, entries, position = [], [], 0
    for own_group, saved_group in zip(ours, theirs, strict=True):
        group = _merge(own_group, saved_group)
        optimizer._admit(group)
        options, names = optimizer._options(group), optimizer._job.names(group, position)
        for param, name in zip(group["params"], names, strict=True):
            if values := saved["state"].get(keys[position]):
                entries.append(SavedEntry(param, name, options, values))
            position += 1
        groups.append(group)
    slots = checked_slots(optimizer, entries)
    state = {entry.param: _counters(entry.values) for entry in entries}

    transfers: list[Transfer] = []
    if (plan := optimizer._plan(groups)) is None:
        copies = [_empty(slot).copy_(slot.value.detach().to_dense()) for slot in slots]
    else:
        from surefoot.torch._distributed.state import take_in

        copies, transfers = take_in(plan, slots)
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


def _check_algorithm(optimizer: Optimizer, groups: list[Group]) -> None:
    ours = optimizer._algorithm
    for group in groups:
        # PyTorch's own groups name none.
        if ALGORITHM not in group and not optimizer._takes_torch_state:
            raise ValueError(f"the state was not saved by {type(optimizer).__name__}")
        theirs = str(group.get(ALGORITHM, ours)).partition("+")[0]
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


def checked_slots(optimizer: Optimizer, entries: list[SavedEntry]) -> list[SavedSlot]:
    """Each with the dtype that a step needs, in an order that is the same on every rank."""
    slots = []
    for entry, specs in zip(entries, optimizer._slot_specs(entries), strict=True):
        wanted = {spec[0]: spec[1:] for spec in specs}
        _check_names(entry, set(wanted))
        for name, value in _tensors(entry).items():
            shape = list(value.shape)
            unknown = (shape, value.dtype, value.shape != entry.param.shape)
            needed, dtype, is_replicated = wanted.get(name, unknown)
            if shape != needed:
                raise ValueError(
                    f'{entry.label}: its saved state "{name}" has shape {shape}, not {needed}'
                )
            require_storage(value, entry.label, f'saved state "{name}"')
            slots.append(SavedSlot(entry, name, value, dtype, is_replicated))
    return slots


def _tensors(entry: SavedEntry) -> dict[str, torch.Tensor]:
    names = (name for name, value in entry.values.items() if torch.is_tensor(value))
    return {name: entry.values[name] for name in sorted(names) if name != "step"}


def _check_names(entry: SavedEntry, wanted: set[str]) -> None:
    """A moment that starts from zero late in a run has no bias correction, and the step is huge."""
    tensors = _tensors(entry)
    # PyTorch's SGD and Muon count no steps, and have no state before their first.
    has_stepped = entry.values.get("step", len(tensors)) > 0
    is_incomplete = has_stepped and not wanted - _OPTIONAL_SLOTS <= tensors.keys()
    # Every method has a master copy, so that says nothing about whose state this is.
    found = {name for name, tensor in tensors.items() if tensor.ndim} - {"master"}
    needed = wanted - {"master"}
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

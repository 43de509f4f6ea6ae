"""The groups of an optimizer that `for_model` has made.

Schedulers and distributed checkpoint resume only if the number of groups is the one that they
saved. So gains and biases share a group with the embeddings, and it is cut into parts that do and
do not decay only on its way to the engine or to a file.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.optim.optimizer import StateDict

from surefoot.torch._adamw_part import WithAdamW
from surefoot.torch._engine import Group, NativeGroup
from surefoot.torch._load import check_outline
from surefoot.torch._marks import NO_DECAY, RATIO, has_mark, mark
from surefoot.torch._signals import deferred_signals

if TYPE_CHECKING:
    from typing_extensions import Self

_MEMBERS = ("params", "param_names")
# What reaches AdamW, but for the decay.
_SHARED = (
    "adamw_lr",
    "adamw_betas",
    "adamw_eps",
    "maximize",
    "rounding",
    "state_dtype",
    "seed",
    "cautious_weight_decay",
    "average",
)


class _SavedGroup(NamedTuple):
    # `None` stands for all that no other group has.
    names: list[str] | None
    use_muon: bool
    decay: float
    # The position of the group that it was cut from, or else its own.
    part_of: int


class Routed(WithAdamW):
    """Spares gains and biases the decay, and lets a saved run keep the routing that it had."""

    # The names of the gains and biases, or `None` if the groups are the user's own.
    _elementwise: frozenset[str] | None = None
    # The loaded `lr`, by position, of each group whose scheduler has yet to show its convention.
    _undecided: Mapping[int, float] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_elementwise": self._elementwise}

    def state_dict(self) -> StateDict:
        with self._lock:
            self._follow_schedule()
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        with self._lock, deferred_signals():
            before = self.param_groups
            regrouped = self._regrouped(_names_in_dict(state_dict))
            try:
                self.param_groups = regrouped
                super().load_state_dict(state_dict)
            finally:
                # A load that goes through puts a list of its own in this place.
                if self.param_groups is regrouped:
                    self.param_groups = before

    def save(self, path: str | os.PathLike[str]) -> None:
        with self._lock:
            self._follow_schedule()
            parts = [
                part | {"part_of": index}
                for index, group in enumerate(self.param_groups)
                for part in self._parts(group)
            ]
            super(Routed, self._with_groups(parts)).save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        with self._lock, deferred_signals():
            saved = _groups_in_file(path)
            groups = self._regrouped(_whole_groups(saved))
            decays = {name: it.decay for it in saved for name in it.names or ()}
            rest = next((it.decay for it in saved if it.names is None), None)
            cuts = [
                self._cut_to_fit(group, lambda name: decays.get(name, rest)) for group in groups
            ]
            super(Routed, self._with_groups([it for parts in cuts for it in parts])).load(path)
            self.param_groups[:] = [
                it for pair in zip(groups, cuts, strict=True) for it in self._rejoined(*pair)
            ]
            self._follow_loaded_state()

    def _native_groups(
        self, prefix: str = "", grads: Sequence[Tensor | None] | None = None
    ) -> list[NativeGroup]:
        self._follow_schedule()
        parts = [part for group in self.param_groups for part in self._parts(group)]
        return super(Routed, self._with_groups(parts))._native_groups(prefix, grads)

    def _follow_loaded_state(self) -> None:
        super()._follow_loaded_state()
        rates = {float(group["lr"]) for group in self.param_groups if group["use_muon"]} - {0.0}
        self._undecided = {
            index: float(group["lr"])
            for index, group in enumerate(self.param_groups)
            if not (group["use_muon"] or has_mark(group, RATIO) or float(group["lr"]) in rates)
            and group.get("base_lr") == group["adamw_lr"]
        }

    def _follow_schedule(self) -> None:
        """Lets a group that version 1 saved go on under a schedule that was built for today's.

        Its `lr` is AdamW's rate, as is what a scheduler saved with it will write there. One that
        was built anew writes Muon's rate instead, and its first write shows that.
        """
        groups = self.param_groups
        for index, loaded in self._undecided.items():
            if index < len(groups) and (lr := float(groups[index]["lr"])) not in (loaded, 0.0):
                group = groups[index]
                self._undecided = {key: it for key, it in self._undecided.items() if key != index}
                twin = next((it for it in groups if it["use_muon"] and float(it["lr"]) == lr), None)
                if twin is not None:
                    group |= {key: twin[key] for key in ("base_lr", "initial_lr") if key in twin}
                    group |= mark(group, RATIO, True)

    def _with_groups(self, groups: list[Group]) -> Self:
        """An optimizer that shares all else. A signal handler may be reading this one's groups."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), param_groups=groups)
        return view

    def _is_spared(self, group: Group, index: int) -> bool:
        if self._elementwise is None or "param_names" not in group:
            # These groups were made by hand, and the mark came with a saved run.
            return bool(group["params"][index].ndim < 2)
        return group["param_names"][index] in self._elementwise

    def _parts(self, group: Group) -> list[Group]:
        """The group as runs of neighbours that have the same decay."""
        if not (has_mark(group, NO_DECAY) and group["params"]):
            return [group]
        parts = []
        indices = range(len(group["params"]))
        for is_spared, run in groupby(indices, lambda index: self._is_spared(group, index)):
            first, *rest = run
            span = slice(first, first + 1 + len(rest))
            part = group | {key: group[key][span] for key in _MEMBERS if key in group}
            parts.append(part | {"weight_decay": 0.0} if is_spared else part)
        return parts

    def _cut_to_fit(self, group: Group, decay_of: Callable[[str], float | None]) -> list[Group]:
        """A copy of a group to load into. It is in two if the file spares its gains and biases."""
        if group["use_muon"] or "param_names" not in group:
            return [dict(group)]
        sides: tuple[list[int], list[int]] = ([], [])
        for index in range(len(group["params"])):
            sides[self._is_spared(group, index)].append(index)
        parts = [
            group | {key: [group[key][it] for it in side] for key in _MEMBERS} for side in sides
        ]
        others_decay, spared_decay = (
            set(map(decay_of, it["param_names"])) - {None} for it in parts
        )
        if spared_decay == {0} and any(others_decay):
            return parts
        return [group | mark(group, NO_DECAY, has_mark(group, NO_DECAY) and not any(spared_decay))]

    def _rejoined(self, group: Group, parts: list[Group]) -> list[Group]:
        """The group with the options loaded into its parts, or those if they differ in more."""
        first, last = self._options(parts[0]), self._options(parts[-1])
        if any(first.get(key) != last.get(key) for key in _SHARED):
            return [part | mark(part, NO_DECAY, False) for part in parts]
        for key in group.keys() - parts[0].keys():
            del group[key]
        group |= {key: value for key, value in parts[0].items() if key not in _MEMBERS}
        if len(parts) > 1:
            group |= mark(group, NO_DECAY, True)
        return [group]

    def _regrouped(self, saved: list[tuple[list[str], bool]]) -> list[Group]:
        """The groups to load into, given each saved one's names and its `use_muon`."""
        groups = self.param_groups
        if self._elementwise is None:
            return groups
        own = [group["param_names"] for group in groups]
        theirs = [names for names, _ in saved]
        is_same_model = sorted(it for names in own for it in names) == sorted(
            it for names in theirs for it in names
        )
        if not is_same_model or set(map(frozenset, own)) == set(map(frozenset, theirs)):
            return groups
        homes = {
            name: (group, param)
            for group in groups
            for name, param in zip(group["param_names"], group["params"], strict=True)
        }
        regrouped = []
        for names, use_muon in saved:
            alike = [it for it in groups if it["use_muon"] == use_muon] or groups
            members = {"params": [homes[name][1] for name in names], "param_names": list(names)}
            group = alike[0] | members | {"use_muon": use_muon}
            regrouped.append(group | mark(group, NO_DECAY, False))
        return regrouped


def _names_in_dict(saved: StateDict) -> list[tuple[list[str], bool]]:
    """Nothing, if it has no names or is no state dict, which the load itself reports."""
    try:
        check_outline(saved)
    except (AttributeError, ValueError):
        return []
    groups: list[Mapping[str, Any]] = saved["param_groups"]
    if any(len(it.get("param_names", ())) != len(it["params"]) for it in groups):
        return []
    return [(list(it.get("param_names", ())), it.get("use_muon", True)) for it in groups]


def _groups_in_file(path: str | os.PathLike[str]) -> list[_SavedGroup]:
    """Nothing, if the file cannot be read, which the load itself reports."""
    groups = []
    try:
        with open(os.fspath(path), "rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), os.path.getsize(path))
            header = json.loads(json.loads(file.read(length))["__metadata__"]["surefoot"])
        for index, group in enumerate(header["contents"]["groups"]):
            options, origins = group["algorithm"]["options"], group.get("origins", {})
            use_muon, decay = options.get("use_muon", False), options["weight_decay"]
            part_of = int(origins.get("part_of", index))
            groups.append(_SavedGroup(group["parameters"], use_muon, decay, part_of))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
    return groups


def _whole_groups(saved: list[_SavedGroup]) -> list[tuple[list[str], bool]]:
    """The names and `use_muon` of each group as it was before `save` cut it."""
    if not any(group.use_muon for group in saved):
        return []
    wholes = [list(parts) for _, parts in groupby(saved, lambda group: group.part_of)]
    return [
        ([name for it in parts for name in it.names or ()], parts[0].use_muon) for parts in wholes
    ]

"""A step that updates each parameter as soon as the backward pass has completed its gradient."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from surefoot import _native
from surefoot.torch._backward_graph import check_graph
from surefoot.torch._base import Base
from surefoot.torch._engine import NativeGroup
from surefoot.torch._ranks import has_begun
from surefoot.torch._signals import deferred_signals


class BackwardStep:
    """One step, from the start of the block to the `step` after it."""

    def __init__(self, optimizer: Base, groups: Callable[[], list[NativeGroup]]) -> None:
        if has_begun():
            raise RuntimeError(
                "in_backward() cannot be used once torch.distributed is initialised: DDP, FSDP and "
                "DeepSpeed reduce a gradient only after autograd has completed it"
            )
        self._optimizer = optimizer
        self._parts = _native.Parts(optimizer._method, optimizer.param_groups[0])
        self._groups = groups
        self._alone: dict[Tensor, NativeGroup] = {}
        # What came of each parameter that has been handed to the engine.
        self._outcomes: dict[Tensor, _native.Outcome] = {}
        self._has_had_backward = False
        # The backward pass that has been checked. Gradients from any other wait for `step`.
        self._graph_task: int | None = None
        self._waiting: set[Tensor] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The block. If it raises, that is the end of the step."""
        with (
            ExitStack() as hooks,
            self._ending_on_error(),
            _BeforeBackward(partial(self._check, hooks)),
        ):
            yield

    def finish(self, outcome: _native.Outcome) -> None:
        """Updates the parameters that still have gradients, and ends the step."""
        with deferred_signals():
            with self._ending_on_error():
                for param in self._moved():
                    if param.grad is not None:
                        raise self._more_gradient(param)
                self._run(self._groups(), _native.Outcome())
            self._end(outcome)
        if (warning := outcome.warning) is not None:
            warnings.warn(warning, RuntimeWarning, stacklevel=1)

    def _check(self, hooks: ExitStack, losses: list[Tensor], creates_graph: bool) -> None:
        if self._has_had_backward or self._optimizer._backward_step is not self:
            raise RuntimeError(
                "in_backward() takes one backward pass; run the earlier ones before the block"
            )
        if creates_graph:
            raise RuntimeError("in_backward() frees the gradients, so it cannot create_graph")
        roots = [get_gradient_edge(loss).node for loss in losses if loss.requires_grad]
        check_graph(roots)
        self._has_had_backward, self._alone = True, _each_alone(self._groups())
        for param in self._alone:
            hook = param.register_post_accumulate_grad_hook(self._update)
            hooks.enter_context(hook)
        for root in roots:
            hooks.enter_context(root.register_prehook(self._note_graph_task))

    def _note_graph_task(self, _: object) -> None:
        self._graph_task = torch._C._current_graph_task_id()

    def _update(self, param: Tensor) -> None:
        if param in self._outcomes:
            raise self._more_gradient(param)
        if torch._C._current_graph_task_id() != self._graph_task:
            self._waiting.add(param)
        elif param not in self._waiting:
            self._outcomes[param] = outcome = _native.Outcome()
            self._run([self._alone[param]], outcome)
            param.grad = None

    def _run(self, groups: list[NativeGroup], outcome: _native.Outcome) -> None:
        optimizer = self._optimizer
        with optimizer._lock:
            guarded, lacks_scale = optimizer._guarded_groups(), optimizer._lacks_scale()
            optimizer._engine.run(outcome, "step", groups, guarded, lacks_scale, parts=self._parts)

    def _end(self, outcome: _native.Outcome) -> None:
        optimizer = self._optimizer
        optimizer._backward_step = None
        optimizer._engine.finish(outcome, self._parts, optimizer._guarded_groups())

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            optimizer = self._optimizer
            if optimizer._backward_step is self:
                with optimizer._lock, deferred_signals():
                    optimizer._backward_step = None
                    optimizer._last_outcome = (outcome := _native.Outcome(), "")
                    if moved := self._moved():
                        self._end(outcome)
                    # Otherwise a `step` would move them again.
                    for param in moved:
                        param.grad = None
                note = f"These parameters have moved: {', '.join(map(self._name, moved))}."
                note = note if moved else "No parameter has moved."
                vars(error).setdefault("__notes__", []).append(note)
            raise

    def _moved(self) -> list[Tensor]:
        return [param for param, outcome in self._outcomes.items() if not outcome.skipped]

    def _name(self, param: Tensor) -> str:
        group = self._alone[param]
        return f'"{(group.options["param_names"] or [group.first])[0]}"'

    def _more_gradient(self, param: Tensor) -> RuntimeError:
        return RuntimeError(
            f"parameter {self._name(param)} got more gradient after it had moved; under "
            "in_backward(), the block's backward pass must be the last, and have none inside it"
        )


class _BeforeBackward(TorchFunctionMode):
    """Shows each backward pass to a function before it starts."""

    def __init__(self, check: Callable[[list[Tensor], bool], None]) -> None:
        self._check = check

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward or func is torch.autograd.backward:
            losses = [it for it in tree_leaves(args[0]) if isinstance(it, Tensor)]
            self._check(losses, bool(kwargs.get("create_graph")))
        return func(*args, **kwargs)


def _each_alone(groups: list[NativeGroup]) -> dict[Tensor, NativeGroup]:
    """A group of its own for each parameter that can move before the others."""
    alone, sharers = {}, Counter[int]()
    for group in groups:
        names = group.options.get("param_names", ())
        for index, param in enumerate(group.options["params"]):
            if param.layout is torch.strided and param.is_leaf:
                members = {"params": [param], "param_names": names[index : index + 1]}
                options, first = group.options | members, group.first + index
                alone[param] = group._replace(options=options, first=first)
                sharers[param.untyped_storage().data_ptr()] += 1
    # Autograd may still have to read another parameter of the same storage.
    return {
        param: group
        for param, group in alone.items()
        if param.requires_grad and sharers[param.untyped_storage().data_ptr()] == 1
    }

"""Finds a model's layers, and reports what passes through them as matrices of rows."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from surefoot.torch._untraced import untraced


@dataclass
class Sums:
    """What has been observed of a layer since the last step."""

    tensors: list[Tensor]
    # The guard's, which has been taken out of them.
    loss_scale: float
    rows: float = 0
    examples: float = 0

    def rescaled(self, by: float) -> Sums:
        """As if the output gradients had been multiplied by this."""
        of_inputs, of_outputs = self.tensors
        return replace(self, tensors=[of_inputs, of_outputs * by * by])


@dataclass(eq=False)
class Layer:
    """The modules that compute `y = W a + b` with one weight and bias."""

    name: str
    modules: list[nn.Module]
    # The position of the weight's group, once the optimizer has it.
    group: int | None = None
    # Whether the bias can be part of the layer, whether it is in a run that starts here, and
    # whether it is now, which loaded state decides.
    owns_bias: bool = False
    starts_with_bias: bool = False
    has_bias: bool = False
    has_warned: bool = False
    sums: Sums | None = None
    # The latest backward pass that counted.
    backward: int = -1
    # The identity and the version of the weight's gradient after that pass.
    gradient: tuple[int, int] | None = None

    @property
    def weight(self) -> Tensor:
        return cast(Tensor, self.modules[0].weight)

    @property
    def bias(self) -> Tensor | None:
        return cast("Tensor | None", self.modules[0].bias)

    @property
    def transposed(self) -> bool:
        return _is_conv1d(self.modules[0])

    def has_bias_in(self, entry: dict[str, Any]) -> bool:
        """Whether the bias is part of the layer under this state of its weight."""
        return bool(entry.get("has_bias", self.starts_with_bias))

    def check_form(self, entry: dict[str, Any], label: str) -> None:
        """Refuses state of a form that the layer cannot take. The factors' shapes need not tell."""
        forms = {"has_bias": (False, self.owns_bias), "transposed": (self.transposed,)}
        for key, possible in forms.items():
            if key in entry and entry[key] not in possible:
                raise ValueError(
                    f'{label}: its saved state "{key}" is {float(entry[key])}, which does not suit '
                    f'the layer "{self.name}"'
                )

    def note_gradient(self) -> None:
        grad = self.weight.grad
        self.gradient = None if grad is None else (id(grad), grad._version)

    def admit(self, accumulates: bool) -> bool:
        """Whether the running backward pass counts. One by `autograd.grad` counts only if it is the
        first, since after that it is taken to be a diagnostic."""
        backward = torch._C._current_graph_task_id()
        if backward != self.backward:
            grad = self.weight.grad
            # The gradient has been dropped or zeroed without a step, so its sums go too.
            # Looking for zeros waits for a GPU, so that is done only if it has been written.
            if self.sums is not None and (
                grad is None or ((id(grad), grad._version) != self.gradient and not grad.any())
            ):
                self.sums = None
            if self.sums is not None and not accumulates:
                return False
            self.backward = backward
        return True


def find_layers(model: nn.Module, excluded: set[nn.Module]) -> list[Layer]:
    """Every layer whose weight has no other use, such as an embedding's."""
    owners: defaultdict[Tensor, list[tuple[str, nn.Module]]] = defaultdict(list)
    for name, module in model.named_modules():
        for param in module.parameters(recurse=False):
            owners[param].append((name, module))
        # It uses the weights of this module without calling it, so there is nothing to observe.
        if type(module).forward is nn.MultiheadAttention.forward:
            excluded = excluded | {cast(nn.MultiheadAttention, module).out_proj}

    layers = []
    for weight, named in owners.items():
        modules = [module for _, module in named]
        if all(
            _is_supported(module)
            and module not in excluded
            and module.weight is weight
            and module.bias is modules[0].bias
            and _is_conv1d(module) == _is_conv1d(modules[0])
            for module in modules
        ):
            layers.append(Layer(named[0][0] or type(model).__name__, modules))
    for layer in layers:
        # Not one that is computed, or that another layer has too.
        layer.owns_bias = len(owners.get(cast(Tensor, layer.bias), ())) == len(layer.modules)
    return layers


def _is_supported(module: nn.Module) -> bool:
    # A subclass with a `forward` of its own may compute anything.
    forward = type(module).forward
    is_plain_conv = forward is nn.Conv2d.forward and cast(nn.Conv2d, module).groups == 1
    has_weight = "weight" in module._parameters
    return has_weight and (forward is nn.Linear.forward or is_plain_conv or _is_conv1d(module))


def _is_conv1d(module: nn.Module) -> bool:
    """By name, so that transformers need not be imported."""
    return type(module).forward.__qualname__ == "Conv1D.forward" and hasattr(module, "nf")


class Hook:
    """A forward hook that keeps no optimizer alive, and does nothing in a copy of its model."""

    def __init__(
        self, method: Callable[..., None] | None = None, layer: Layer | None = None
    ) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)
        self._layer = layer

    def __reduce__(self) -> tuple[type[Hook], tuple[()]]:
        return Hook, ()

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if self._method is not None:
            _call(self._method, self._layer, module, (*args, *kwargs.values()), output)


@untraced
def _call(weak: weakref.WeakMethod[Callable[..., None]], *arguments: object) -> None:
    if (method := weak()) is not None:
        method(*arguments)


def on_backward(
    module: nn.Module,
    inputs: Tensor,
    output: Tensor,
    report: Callable[[Tensor, Tensor, int, bool], None],
) -> None:
    """Has each backward pass that reaches the module's weight report this call of it.

    `report` gets the inputs and the output gradients as rows, the number of examples, and whether
    the pass adds to the weight's `grad`.
    """
    accumulator = get_gradient_edge(cast(Tensor, module.weight)).node
    # Under autocast this is a copy, and the original is free to change.
    kept, shape = [inputs.detach().to(output.dtype)], output.shape

    def hook(grad: Tensor | None) -> None:
        reaches, accumulates = _course(accumulator)
        if not (reaches and kept):
            return
        # The graph outlives its backward pass as long as the loss does, and the inputs need not.
        is_retained = torch._C._autograd._get_current_graph_task_keep_graph()
        inputs = kept[0] if is_retained else kept.pop()
        if grad is not None and grad.numel():
            rows = _as_rows(module, inputs.to_dense(), grad.detach().reshape(shape))
            report(*rows, accumulates)

    # A sequence's output is a reshaped view. An in-place activation would take that out of the
    # graph, hook and all, but not its base.
    base = output._base
    is_reshaped = base is not None and base.requires_grad and base.numel() == output.numel()
    cast(Any, base if is_reshaped else output).register_hook(hook)


def _course(accumulator: Any) -> tuple[bool, bool]:
    """Whether the running backward pass will reach a weight, and whether it will add to `grad`."""
    try:
        return bool(torch._C._will_engine_execute_node(accumulator)), True
    except RuntimeError:
        # It refuses to answer just when `autograd.grad` was asked for this weight.
        return True, False


def _as_rows(module: nn.Module, inputs: Tensor, grads: Tensor) -> tuple[Tensor, Tensor, int]:
    if not isinstance(module, nn.Conv2d):
        grads = grads.reshape(-1, grads.shape[-1])
        return inputs.reshape(len(grads), -1), grads, len(grads)

    if inputs.ndim == 3:
        inputs, grads = inputs[None], grads[None]
    mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
    padded = nn.functional.pad(inputs, module._reversed_padding_repeated_twice, mode)
    patches = nn.functional.unfold(padded, module.kernel_size, module.dilation, 0, module.stride)
    return patches.mT.flatten(0, 1), grads.movedim(1, -1).flatten(0, 2), len(inputs)

"""K-FAC on a model, whose hooks hand each layer's inputs and output gradients to the engine."""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import ParamsT
from torch.utils.hooks import RemovableHandle

from surefoot import _native
from surefoot._checks import require
from surefoot.torch._adamw_part import WithAdamW
from surefoot.torch._engine import NativeGroup
from surefoot.torch._kfac_layers import Hook, Layer, Sums, find_layers, on_backward
from surefoot.torch._kfac_rescaling import GradientSample, after_backward
from surefoot.torch._ranks import caller, has_other_ranks, require_whole
from surefoot.torch._report import Report
from surefoot.torch._saved import SavedEntry
from surefoot.torch._storage import require_storage

# The default of `lr`.
_LR = 0.1


class KfacBase(WithAdamW):
    """Its layers are the model's `Linear`, ungrouped `Conv2d` and transformers' `Conv1D` modules.
    Each row of a linear layer's input counts as an example, and each image of a convolution. These
    go to AdamW: a subclass with its own `forward`, a parametrized weight, a weight that is tied to
    another kind of module, and the `out_proj` of `MultiheadAttention`, which is never called.
    Schedules scale AdamW's rate with `lr`, as under `Muon`.

    Each `backward` that reaches a weight brings new examples, and so does each call of a layer. So
    micro-batches add up to their batch, and evaluation leaves no trace. The observations follow
    when the gradients are zeroed, or are all multiplied by one number, as by a clip. Of the passes
    of `torch.autograd.grad` only the last counts, and none once `backward` has left a gradient.
    `torch.func` transforms are not observed.

    A bias is part of its layer if it is in the optimizer, and not frozen, when the weight is added.
    The state keeps that choice as `has_bias`, and a load follows it. For distributed checkpoint,
    build the optimizer as the run did, and only then freeze or thaw what the run did.

    The hooks keep each layer's input until its backward pass, and break `torch.compile`'s graph at
    each layer. Observing a convolution takes about 2k² times its input, for a k x k kernel. In a
    copy of the model they do nothing, but remove them before you pickle it.

    Replicas add up their observations by one `all_reduce`, and all skip if one has seen a NaN. If
    no group is given or found, each rank keeps its own factors, and a warning says so.

    Other arguments:
        model: It gets hooks, which last until `remove_hooks` or the end of the optimizer.
        params: Parameters or groups, in place of all the model's.
        exclude: Modules that go to AdamW, with all that they contain.
        grad_scaler: The `torch.amp.GradScaler` that scales the loss. It is found by itself if the
            steps come through `scaler.step`. A guard's loss scale needs no mention.
        process_group: The replicas to average the factors over. By default they are those of the
            `DistributedDataParallel` that the model is, or runs in.

    >>> from surefoot.torch import KFAC
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    >>> optimizer = KFAC(model, lr=0.1)
    >>> model(torch.randn(16, 4)).square().mean().backward()
    >>> optimizer.step()
    >>> optimizer.state[model[0].weight]["input_factor"].shape
    torch.Size([1, 5, 5])
    """

    # It has no factors, and other rates.
    _takes_torch_state = False

    def __init__(
        self,
        model: nn.Module,
        options: dict[str, Any],
        *,
        params: ParamsT | None = None,
        exclude: Iterable[nn.Module] = (),
        grad_scaler: torch.amp.GradScaler | None = None,
        **keywords: Any,
    ) -> None:
        require("model", model, nn.Module, "a module")
        require("grad_scaler", grad_scaler, torch.amp.GradScaler | None, "a GradScaler")
        if keywords.get("partitioned"):
            raise ValueError("KFAC does not support partitioned=True")
        replicas = keywords.pop("process_group", None)
        if isinstance(model, DistributedDataParallel):
            replicas = model.process_group if replicas is None else replicas
            model = model.module
        require_whole(model, "KFAC")
        excluded: set[nn.Module] = set()
        require("exclude", exclude, Iterable, "a list of modules")
        for module in exclude:
            require("each of exclude", module, nn.Module, "a module")
            excluded.update(module.modules())
        if not excluded <= set(model.modules()):
            raise ValueError("exclude must hold the model's own modules")
        layers = find_layers(model, excluded)
        if not layers:
            raise ValueError("the model has no Linear, Conv2d or Conv1D layer that KFAC can take")

        self._model, self._layers, self._is_watching = model, layers, False
        super().__init__(
            model.named_parameters() if params is None else params, options, **keywords
        )
        self._ranks = self._ranks.with_replicas(replicas)
        self._grad_scaler, self._is_watching = grad_scaler, True
        self._watch()

    def _start(self) -> None:
        super()._start()
        self._grad_scaler = None
        # A backward pass and the scaler's scale in it, since asking for that waits for the GPU.
        self._outer_scale = (-1, 1.0)
        # A `GradScaler`'s scale at the last step. Asking in a backward pass would wait for the GPU,
        # and the step corrects for a scale that has changed since.
        self._last_scale = 1.0
        # The gradients as the last pass that was observed left them.
        self._sample: GradientSample | None = None
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_model", "_layers", "_is_watching", "_grad_scaler")
        return super().__getstate__() | {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # `load_state_dict` comes this way too.
        if "_layers" in state:
            self._grad_scaler = state["_grad_scaler"]
            self._watch()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, which may have its own value of any option but `guard`."""
        super().add_param_group(param_group)
        self._watch()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients, and with them what has been observed since the last step."""
        super().zero_grad(set_to_none)
        self._forget()

    def remove_hooks(self) -> None:
        """Leaves the model as it was. Further steps use the factors as they stand."""
        self._is_watching = False
        _remove(self._handles)

    def _slot_specs(self, entry: SavedEntry) -> list[_native.SlotSpec]:
        plain = super()._slot_specs(entry)
        if (layer := next((it for it in self._layers if it.weight is entry.param), None)) is None:
            return plain
        layer.check_form(entry.values, entry.label)
        form = (layer.has_bias_in(entry.values), layer.transposed)
        specs = _native.slots(
            self._method, entry.options, entry.name, entry.param, entry.values, form
        )
        # Without any of these the weight was no layer's, and its factors start with the next step.
        return (
            plain
            if entry.values.keys().isdisjoint(
                ["observations", *(it.name for it in specs[len(plain) :])]
            )
            else specs
        )

    def _follow_loaded_state(self) -> None:
        super()._follow_loaded_state()
        for layer in self._layers:
            has_bias = layer.has_bias_in(self.state.get(layer.weight, {}))
            if has_bias != layer.has_bias:
                layer.has_bias, layer.sums = has_bias, None

    def _watch(self) -> None:
        """Hooks the layers whose weights are in a group."""
        if not self._is_watching:
            return
        groups = enumerate(self.param_groups)
        group_of = {param: position for position, group in groups for param in group["params"]}
        _remove(self._handles)
        hooked: list[tuple[nn.Module, Layer | None]] = [(self._model, None)]
        for layer in self._layers:
            if layer.group is None and layer.weight in group_of:
                layer.group = group_of[layer.weight]
                is_frozen = layer.bias is not None and (
                    layer.weight.requires_grad and not layer.bias.requires_grad
                )
                is_trained = layer.owns_bias and layer.bias in group_of and not is_frozen
                layer.has_bias = layer.starts_with_bias = is_trained
            if layer.group is not None:
                hooked += [(module, layer) for module in layer.modules]
        for module, own in hooked:
            # Before the user's hooks, which may replace the output.
            hook = Hook(self._on_forward, own)
            self._handles.append(module.register_forward_hook(hook, prepend=True, with_kwargs=True))

    def _on_forward(
        self, layer: Layer | None, module: nn.Module, inputs: tuple[Any, ...], output: Any
    ) -> None:
        # Frameworks wrap a model after its optimizer has been made.
        if self._ranks.replicas is None and (wrapper := DistributedDataParallel._active_ddp_module):
            self._ranks = self._ranks.with_replicas(wrapper.process_group)
        if layer is None or not output.requires_grad or output.is_nested:
            return
        if torch._C._are_functorch_transforms_active():
            return
        # Not the stand-in of a functional call, or of a replica in this process.
        is_own = module.weight is layer.weight and isinstance(layer.weight, nn.Parameter)
        if is_own and layer.weight.requires_grad and (wanted := self._wanted(layer)):
            on_backward(module, inputs[0], output, partial(self._observe, layer, wanted))

    def _wanted(self, layer: Layer) -> tuple[list[list[int]], torch.dtype] | None:
        """The shapes and dtype of the layer's sums, if the next step takes any."""
        assert layer.group is not None
        weight, group = layer.weight, self.param_groups[layer.group]
        entry, form = self.state.get(weight, {}), (layer.has_bias, layer.transposed)
        return _native.wanted_sums(self._method, group, layer.name, weight, entry, form)

    def _zeros(self, layer: Layer, shapes: list[list[int]], dtype: torch.dtype) -> Sums:
        return Sums([layer.weight.new_zeros(it, dtype=dtype) for it in shapes], self.loss_scale)

    def _observe(
        self,
        layer: Layer,
        wanted: tuple[list[list[int]], torch.dtype],
        inputs: Tensor,
        grads: Tensor,
        examples: int,
        accumulates: bool,
    ) -> None:
        with self._lock:
            if not layer.admit(accumulates):
                return
            if layer.sums is None:
                layer.sums = self._zeros(layer, *wanted)
            if self._outer_scale[0] != layer.backward:
                self._outer_scale = (layer.backward, self._last_scale)
                after_backward(self._take_sample)
            sums = layer.sums
            scale = sums.loss_scale * self._outer_scale[1]
            self._engine.observe(layer.name, sums.tensors, (inputs, grads), layer.has_bias, scale)
            sums.rows += len(inputs)
            sums.examples += examples

    def _take_sample(self) -> None:
        self._sample = GradientSample(it.weight for it in self._layers if it.group is not None)
        for layer in self._layers:
            layer.note_gradient()

    def _forget(self) -> None:
        self._sample = None
        for layer in self._layers:
            layer.sums = None

    def _usual_lr(self, group: dict[str, Any]) -> float:
        return _LR

    def _native_groups(
        self, prefix: str = "", grads: Sequence[Tensor | None] | None = None
    ) -> list[NativeGroup]:
        layers: dict[Tensor, _native._Layer] = {}
        for layer, sums in self._sums_of_all_replicas(self._own_sums()).items():
            seen = sums and sums.rows and (sums.tensors, sums.rows, sums.examples, sums.loss_scale)
            bias = layer.bias if layer.has_bias else None
            layers[layer.weight] = (layer.transposed, bias, seen or None)
        groups = super()._native_groups(prefix, grads)
        return [it._replace(layers=layers) for it in groups]

    def _own_sums(self) -> dict[Layer, Sums | None]:
        """Each layer's sums, rescaled as the gradients have been since their backward pass."""
        found = {layer: layer.sums for layer in self._layers if layer.group is not None}
        for layer in found:
            if layer.weight.grad is not None:
                require_storage(layer.weight.grad, f'the layer "{layer.name}"', "gradient")
        if not any(found.values()) or (by := self._rescaling()) == 1:
            return found
        return {layer: sums and sums.rescaled(by) for layer, sums in found.items()}

    def _rescaling(self) -> float:
        """What the output gradients must still be multiplied by, to match the gradients."""
        # A scaler may join at any step, as after the one that shapes a distributed checkpoint.
        scaler = self._grad_scaler = self._grad_scaler or caller("torch.amp.grad_scaler")
        taken_out = self._outer_scale[1]
        self._last_scale = 1.0 if scaler is None else scaler.get_scale()
        if self._sample is not None and (multiplier := self._sample.multiplier()):
            return taken_out * multiplier
        return 1.0 if scaler is None else taken_out / self._last_scale

    def _sums_of_all_replicas(self, found: dict[Layer, Sums | None]) -> dict[Layer, Sums | None]:
        """Adds up each layer's sums, by one collective. This rank's own stay as they are."""
        if (replicas := self._ranks.replicas) is None:
            if has_other_ranks():
                warnings.warn(
                    "KFAC's factors come from this rank's data alone, so replicas will drift "
                    "apart. Pass process_group, with this rank alone if it has no replicas.",
                    stacklevel=1,
                )
            return found

        # What is wanted follows from the state, so all ranks send the same, whatever they saw.
        sent = {
            layer: sums or self._zeros(layer, *wanted)
            for layer, sums in found.items()
            if layer.weight.requires_grad and (wanted := self._wanted(layer))
        }
        if sent and replicas.size() > 1:
            found.update(zip(sent, _all_reduce([*sent.values()], replicas), strict=True))
        return found

    def _conclude_step(self, outcome: _native.Outcome) -> None:
        super()._conclude_step(outcome)
        if outcome.is_judged:
            self._forget()
        for layer in () if outcome.skipped else self._layers:
            is_unseen = self.state.get(layer.weight, {}).get("observations") == 0
            if is_unseen and layer.weight.grad is not None and not layer.has_warned:
                layer.has_warned = True
                warnings.warn(
                    f'KFAC has seen no call of the layer "{layer.name}", so it takes AdamW\'s '
                    "update. List it in exclude if that is as it should be.",
                    stacklevel=1,
                )

    def _report(self, outcome: _native.Outcome, prefix: str = "") -> Report:
        report = super()._report(outcome, prefix)
        if not (raised := dict(outcome.raised_damping)):
            return report
        params = [param for group in self.param_groups for param in group["params"]]
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        label_of = dict(zip(params, names or map(str, range(len(params))), strict=True))
        labels = {
            it.name: prefix + label_of[it.weight] for it in self._layers if it.group is not None
        }
        own = {name: raised[label] for name, label in labels.items() if label in raised}
        return dataclasses.replace(report, raised_damping=own)


def _all_reduce(own: list[Sums], replicas: distributed.ProcessGroup) -> list[Sums]:
    tensors = [tensor for sums in own for tensor in sums.tensors]
    counts = tensors[0].new_tensor([[sums.rows, sums.examples] for sums in own])
    parts = [tensor.flatten().to(counts.device) for tensor in (*tensors, counts)]
    distributed.all_reduce(flat := torch.cat(parts), group=replicas)
    totals = iter(flat.split_with_sizes([len(part) for part in parts]))
    summed = [[next(totals).view_as(it).to(it) for it in sums.tensors] for sums in own]
    # Gradients are averaged over the ranks, so each rank's own loss counts for that much less.
    share = replicas.size() ** -2
    return [
        Sums(tensors, sums.loss_scale, rows, examples * share)
        for sums, tensors, (rows, examples) in zip(
            own, summed, next(totals).view(-1, 2).tolist(), strict=True
        )
    ]


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()

"""Finds a model's output layers without running it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

# The names that models give to an output layer, or to a small network that ends in one.
_HEAD = re.compile(
    r"(^|_)(heads?|classifiers?|logits?|unembed\w*)(_?\d+|_dist)?$"
    r"|^(score|qa_outputs|regressor|cls|(text|visual|image|audio)_projection)$"
)
# These name an output layer only if they name a single layer.
_OUTPUT = re.compile(r"(^|_)(out|outc|output|final|last|rgb)($|_)")
# A "head" that has such a layer is one of attention.
_QUERY = re.compile(r"(^|\.)(query|q|wq|q_proj)$")
# The classes that the body of a model is made of.
_BLOCK = re.compile("Attention|Attn|Mixer|Block|(En|De)coderLayer")


class _Layer(NamedTuple):
    module: nn.Module
    inputs: int
    outputs: int


def find_heads(model: nn.Module) -> list[nn.Module]:
    """The layers that the model declares or names as heads, and those that no other can follow."""
    layers = _layers(model)
    if any(layer.module is model for layer in layers):
        return [model] if isinstance(model, nn.Linear) else []
    inner = _inner(model)
    tables = {it.embedding_dim for it in model.modules() if isinstance(it, nn.Embedding)}

    def can_end(layer: _Layer) -> bool:
        is_fed = layer.inputs in tables | {it.outputs for it in layers if it is not layer}
        return not isinstance(layer.module, nn.RNNBase) and (is_fed or _is_linear(layer))

    outside = {module: name for name, module in _outside_blocks(model) if module not in inner}
    named = [it for it, name in outside.items() if _is_named_head(name, it)]
    declared = [it for module in _declared(model) for it in _ends(module)]
    heads = [*declared, *(it for module in named for it in _ends(module))]
    # The likes of `pre_classifier` and `conv_head` lead up to the head.
    widths = {it.inputs for it in layers if it.module in heads and it.inputs != it.outputs}
    hidden = {it.module for it in layers if it.outputs in widths} - {*declared}
    heads = [it for it in heads if it not in hidden] or heads

    candidates = [it for it in layers if it.module in outside and can_end(it)]
    heads = heads or [it.module for it in candidates if _OUTPUT.search(outside[it.module])]
    heads += [it.module for it in candidates if _is_dead_end(it, layers)]
    # Where the widths form a loop, as in an autoencoder, only the order is left to go by.
    if not heads and candidates and candidates[-1] is layers[-1]:
        lists = (it for it in model.modules() if isinstance(it, nn.ModuleList))
        is_square = layers[-1].inputs == layers[-1].outputs
        if not (is_square and any(layers[-1].module in it for it in lists)):
            heads.append(layers[-1].module)
    return heads


def _declared(model: nn.Module) -> Iterator[nn.Module]:
    """The heads that transformers' and timm's models point to, even inside a wrapper."""
    for module in model.modules():
        for getter in ("get_output_embeddings", "get_classifier"):
            if not hasattr(type(module), getter):
                continue
            try:
                found = getattr(module, getter)()
            except (AttributeError, NotImplementedError):
                # A base class has the method, and this model has no such layer.
                continue
            heads = found if isinstance(found, tuple | list) else [found]
            yield from (head for head in heads if isinstance(head, nn.Module))


def _is_named_head(name: str, module: nn.Module) -> bool:
    is_attention = any(_QUERY.search(inner) for inner, _ in module.named_modules())
    return not is_attention and bool(
        _HEAD.search(name) or re.search("Heads?$", type(module).__name__)
    )


def _outside_blocks(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that are in no block of the model's body, nor inside a layer or a named head."""
    children = dict(module.named_children())
    classes = [type(it) for it in children.values() if type(it) is not nn.Sequential]
    for name, child in children.items():
        is_repeated = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential) and classes.count(type(child)) > 1
        )
        if _as_layer(child) or _is_named_head(name, child):
            yield name, child
        elif not (is_repeated or _BLOCK.search(type(child).__name__)):
            yield from _outside_blocks(child)


def _ends(head: nn.Module) -> list[nn.Module]:
    """The output layers of a head, which may have hidden layers too."""
    layers, inner = _layers(head), _inner(head)
    last = [it for it in layers if it.module not in inner]
    ends = [it for it in last if all(it.outputs != to.inputs for to in layers if to is not it)]
    return [it.module for it in ends or last] or [head]


def _is_dead_end(layer: _Layer, layers: list[_Layer]) -> bool:
    """Whether no layer takes inputs as wide as its outputs, even split or flattened."""
    widths = {it.inputs for it in layers}
    # Queries, keys and values may come from one layer, as may a gate and what it gates.
    is_split = layer.outputs == 3 * layer.inputs or (
        layer.outputs > layer.inputs and layer.outputs / 2 in widths
    )
    is_flattened = hasattr(layer.module, "kernel_size") and any(
        _is_linear(it) and it.inputs % layer.outputs == 0 for it in layers
    )
    return not (layer.outputs in widths or is_split or is_flattened)


def _is_linear(layer: _Layer) -> bool:
    return isinstance(layer.module, nn.Linear)


def _inner(model: nn.Module) -> set[nn.Module]:
    """The modules that an `nn.Sequential` runs before another layer."""
    inner: set[nn.Module] = set()
    for sequence in model.modules():
        # A subclass with a `forward` of its own may run its members in any order.
        if type(sequence).forward is nn.Sequential.forward:
            stages = [stage for stage in sequence.children() if _layers(stage)]
            inner.update(it for stage in stages[:-1] for it in stage.modules())
    return inner


def _layers(module: nn.Module) -> list[_Layer]:
    if layer := _as_layer(module):
        return [layer]
    return [layer for child in module.children() for layer in _layers(child)]


def _as_layer(module: nn.Module) -> _Layer | None:
    """A linear, convolutional or recurrent layer. One with adapters counts as a whole."""
    core = getattr(module, "base_layer", None) or getattr(module, "original_module", module)
    if isinstance(core, nn.Linear):
        return _Layer(module, core.in_features, core.out_features)
    if isinstance(core, nn.modules.conv._ConvNd):
        return _Layer(module, core.in_channels, core.out_channels)
    if isinstance(core, nn.RNNBase):
        return _Layer(module, core.input_size, core.hidden_size)
    return None

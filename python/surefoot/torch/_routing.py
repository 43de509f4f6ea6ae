"""Sorts a model's parameters by their role, which says whether a matrix method suits them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from surefoot._checks import require
from surefoot.torch._heads import find_heads

# Classes go by name, since models bring their own, such as `LlamaRMSNorm`.
_NORMS = "(Layer|RMS|Group|Batch|Instance)Norm"
_TABLES = "Embed|Position|Codebook|Quantizer"
_LAYERS = "[Ll]inear|Conv"
# Their weights are no gains, even with a single output.
_PLAIN = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd)
# What layers call a matrix that they multiply by: `in_proj_weight`, `weight_hh_l0`, `w1`.
_WEIGHT = re.compile(r"weight(_\w+)?|\w+_weight|kernel|[wW](\d|_?[a-z])?")


class Role(Enum):
    # The weights of hidden layers that mix channels: stored with the outputs first, with the
    # inputs first, or as a stack of experts.
    HIDDEN = auto()
    TRANSPOSED = auto()
    STACKED = auto()
    # Embeddings and other tables, heads, depthwise kernels, and matrices of unknown use.
    OTHER = auto()
    # Gains, biases and the like, for which 0 is no neutral value to decay towards.
    ELEMENTWISE = auto()


def route(model: nn.Module, head: nn.Module | Sequence[nn.Module] | None = None) -> dict[str, Role]:
    """The role of each of `model.named_parameters()`. `head` replaces the heads that are found."""
    require("model", model, nn.Module, "a module")
    if head is None:
        heads = find_heads(model)
    else:
        heads = list(head) if isinstance(head, list | tuple) else [head]  # type: ignore[list-item]
        for module in heads:
            require("head", module, nn.Module, "a module")
        if not set(heads) <= set(model.modules()):
            raise ValueError("head must be one of the model's modules")
    tables = [it for it in model.modules() if isinstance(it, nn.Embedding | nn.EmbeddingBag)]
    # By identity, since a weight that is tied to one of these may go by another name.
    outer = {param for module in [*tables, *heads] for param in module.parameters()}
    return {name: _role(model, name, it, it in outer) for name, it in model.named_parameters()}


def _role(model: nn.Module, name: str, param: Tensor, is_outer: bool) -> Role:
    *path, attribute = _place(model, name)
    layer = model.get_submodule(".".join(path))
    # A gain may be stored as [n, 1, 1].
    is_matrix = sum(length > 1 for length in param.shape) >= 2
    is_plain_weight = name.rpartition(".")[2] == "weight" and isinstance(layer, _PLAIN)
    # T5 keeps a bias in an embedding. Mamba's `A_log` holds the logarithms of its decay rates.
    is_bias = re.search("(^|_)bias|bias$|_log$", attribute) or name.endswith("_bias.weight")
    if is_bias or _is_a(layer, _NORMS):
        return Role.ELEMENTWISE
    if not (is_matrix or is_plain_weight):
        return Role.ELEMENTWISE
    # A class token or a table of positions may be stored as [1, n, width].
    if is_outer or not is_matrix or param.shape[0] == 1:
        return Role.OTHER
    if param.ndim == 3 and (path[-1:] == ["experts"] or _is_a(layer, "Experts")):
        return Role.STACKED
    # AdaLoRA keeps its factors in dicts, under the adapter's name.
    is_weight = _WEIGHT.fullmatch(attribute) or path[-1:] in (["lora_A"], ["lora_B"])
    # Only a layer of a known kind says which of several axes holds the outputs.
    is_clear = _is_a(layer, _LAYERS) or (param.ndim == 2 and not _is_a(layer, _TABLES))
    if not (is_weight and is_clear) or _is_depthwise(layer, param):
        return Role.OTHER
    is_transposed = getattr(layer, "transposed", False) or _is_a(layer, "^Conv1D$")
    return Role.TRANSPOSED if is_transposed else Role.HIDDEN


def _place(model: nn.Module, name: str) -> list[str]:
    """The path to a parameter, where `a.parametrizations.weight.original` counts as `a.weight`."""
    path = name.split(".")
    if isinstance(model.get_submodule(".".join(path[:-1])), ParametrizationList):
        return [*path[:-3], path[-2]]
    return path


def _is_a(layer: nn.Module, pattern: str) -> bool:
    return any(re.search(pattern, cls.__name__) for cls in type(layer).__mro__)


def _is_depthwise(layer: nn.Module, kernel: Tensor) -> bool:
    """Whether each output sees a single channel."""
    if isinstance(layer, nn.modules.conv._ConvNd):
        return layer.groups == layer.in_channels
    return kernel.ndim > 2 and kernel.shape[1] == 1


def summarise(names: Iterable[str]) -> list[str]:
    """Writes names that differ only in their numbers once, as in `layers.*.up.weight (x32)`."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), []).append(name)
    lines = []
    for members in alike.values():
        columns = zip(*(name.split(".") for name in members), strict=True)
        pattern = ".".join(it[0] if len(set(it)) == 1 else "*" for it in columns)
        lines += members if len(members) < 3 else [f"{pattern} (x{len(members)})"]
    return lines

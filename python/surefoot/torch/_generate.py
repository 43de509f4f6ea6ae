"""Writes the source of an algorithm's class from its options, as Rust's `options!` states them."""

from __future__ import annotations

import ast
import inspect
import json
import re
import textwrap
from inspect import Parameter
from typing import cast

import torch

from surefoot import _native
from surefoot.torch._kfac_hooks import KfacBase
from surefoot.torch._matrix_methods import KroneckerBase, SoapBase, StiefelBase
from surefoot.torch._muon import MuonBase, MuonRelative
from surefoot.torch._namesakes import AdagradBase, AdamBase, SgdBase, SparseAdamBase
from surefoot.torch._optimizer import Optimizer
from surefoot.torch._preconditioned import Preconditioned
from surefoot.torch._prodigy import ProdigyBase
from surefoot.torch._sophia import SophiaBase

# The algorithms that need Python code of their own.
_BASES: dict[str, type[Optimizer]] = {
    "adagrad": AdagradBase,
    "adam": AdamBase,
    "adamw": AdamBase,
    "kfac": KfacBase,
    "kron": KroneckerBase,
    "muon": MuonBase,
    "normuon": MuonRelative,
    "prodigy": ProdigyBase,
    "sgd": SgdBase,
    "shampoo": KroneckerBase,
    "soap": SoapBase,
    "soap_muon": MuonRelative,
    "sophia": SophiaBase,
    "sparse_adam": SparseAdamBase,
    "stiefel": StiefelBase,
}
# What `torch.optim` expects to find in a group besides the options.
_CONSTANTS = {"adamw": ["decoupled_weight_decay=True"]}
# Rust's spellings in order, each with Python's.
_TYPES = {
    r"\s*([<>])\s*": r"\1",
    r"\b[A-Z]\w+\b(?!<)": "str",
    r"Vec<(\w+)>": r"Sequence[\1]",
    r"Option<(.+)>": r"\1 | None",
    r"\((.*)\)": r"tuple[\1]",
    r"\b(u64|usize|isize)\b": "int",
    "f64": "float",
}
_SHARED_KEYWORDS = "The other keywords, such as `guard`, are the same in every class."
_MAY_BE_TENSORS = ("lr", "betas", "weight_decay")
_IMPORTS = """\
from collections.abc import Iterable, Sequence
from math import inf
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from surefoot._guard import Guard
"""


def module_source(is_stub: bool) -> str:
    """Every algorithm's class."""
    classes = [_class_source(algorithm, is_stub) for algorithm in _native.Method.NAMES]
    bases = sorted({f"from {base.__module__} import {base.__name__}\n" for _, base, _ in classes})
    names = f"\n__all__ = {json.dumps(sorted(name for name, _, _ in classes))}\n"
    return "".join([_IMPORTS, *bases, names, *(source for _, _, source in classes)])


def _class_source(algorithm: str, is_stub: bool) -> tuple[str, type[Optimizer], str]:
    method = _native.Method(algorithm)
    signature, about, options = method.schema()
    base = _BASES.get(algorithm, Preconditioned if method.layout_options else Optimizer)
    call = cast(ast.Call, ast.parse(signature, mode="eval").body)
    name, defaults = ast.unparse(call.func), json.loads(method.defaults())
    defaults |= {it.arg: ast.literal_eval(it.value) for it in call.keywords}

    first, *keywords = _arguments_of(base)
    arguments = {it.name: f"{it.name}: {it.annotation} = {it.default!r}" for it in keywords}
    own = {option: _argument(option, kind, defaults[option]) for option, kind, _ in options}
    arguments = own | arguments
    positional = [*map(ast.unparse, call.args), *(str(it.arg) for it in call.keywords)]
    listed = [
        f"{first.name}: {first.annotation}",
        *map(arguments.pop, positional),
        "*",
        *arguments.values(),
    ]

    values = ", ".join([*(f"{option}={option}" for option in own), *_CONSTANTS.get(algorithm, ())])
    passed = ", ".join(
        [first.name, f"dict({values})", *(f"{it.name}={it.name}" for it in keywords)]
    )
    body = "..." if is_stub else f"{base.__name__}.__init__(self, {passed})"
    lines = [
        f'"""{_docstring(about, options, base, is_stub)}"""',
        f'_algorithm = "{algorithm}"',
        f"def __init__(self, {', '.join(listed)}) -> None: {body}",
    ]
    # PyTorch's AdamW is a kind of its Adam.
    bases = ["Adam" if name == "AdamW" else base.__name__]
    if not is_stub and hasattr(torch.optim, name):
        bases.append(f"torch.optim.{name}")
        # Muon's groups have options of their own whatever it is given.
        if base is not MuonBase:
            arguments_of_torch = inspect.signature(getattr(torch.optim, name)).parameters
            lines.append(f"_torch_arguments = frozenset({list(arguments_of_torch)})")
    body = textwrap.indent("\n".join(lines), "    ")
    return name, base, f"\nclass {name}({', '.join(bases)}):\n{body}\n"


def _arguments_of(base: type[Optimizer]) -> list[Parameter]:
    """What a base takes before the options, and then each keyword that it or its own bases take."""
    constructors = (vars(it).get("__init__") for it in base.__mro__ if issubclass(it, Optimizer))
    each = [[*inspect.signature(it).parameters.values()] for it in constructors if it]
    return [each[0][1], *(it for own in each for it in own if it.kind is Parameter.KEYWORD_ONLY)]


def _argument(name: str, kind: str, default: object) -> str:
    for rust, python in _TYPES.items():
        kind = re.sub(rust, python, kind)
    if name in _MAY_BE_TENSORS:
        kind = kind.replace("float", "float | Tensor")
    if default is None and "None" not in kind:
        kind += " | None"
    return f"{name}: {kind} = {tuple(default) if isinstance(default, list) else default!r}"


def _docstring(about: str, options: list[list[str]], base: type[Optimizer], is_stub: bool) -> str:
    entries = (f"{name}:{doc}" for name, _, doc in options)
    listed = (
        textwrap.fill(it, 92, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for it in map(_plain, entries)
    )
    paragraphs = [
        _plain(textwrap.dedent(about.partition("# Example")[0]).strip()),
        "\n".join(["Args:", *listed]),
    ]
    paragraphs += [inspect.cleandoc(base.__doc__ or "")] * (base in _BASES.values())
    shared = inspect.cleandoc(Optimizer.__doc__ or "").partition("Args:")[2]
    paragraphs.append(_SHARED_KEYWORDS if is_stub else f"The keywords of every class:{shared}")
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _plain(markdown: str) -> str:
    """Without Rust's links."""
    return re.sub(r"\[(`[^`]+`)\](\([\w:]+\))?", r"\1", markdown)

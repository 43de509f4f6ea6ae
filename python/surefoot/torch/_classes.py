"""The class of each algorithm that Rust registers. `scripts/stubs` writes `_classes.pyi`."""

# `exec` inherits this, and PyTorch may lack a type that the classes name.
from __future__ import annotations

from surefoot.torch._generate import module_source

exec(module_source(is_stub=False))

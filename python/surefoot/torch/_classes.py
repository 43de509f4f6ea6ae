"""The class of each algorithm that Rust registers. `scripts/stubs` writes `_classes.pyi`."""

# `compile` inherits this, and PyTorch may lack a type that the classes name.
from __future__ import annotations

import linecache

from surefoot.torch._generate import module_source

# Tracebacks and `inspect` find the source by this name.
__file__ = f"<{__name__}>"
_source = module_source(is_stub=False)
linecache.cache[__file__] = (len(_source), None, _source.splitlines(keepends=True), __file__)
exec(compile(_source, __file__, "exec"))

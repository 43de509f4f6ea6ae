"""The methods that keep a preconditioner for each axis."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from torch import Tensor

from surefoot.torch._engine import NativeGroup
from surefoot.torch._optimizer import Optimizer


class Preconditioned(Optimizer):
    """A method whose options decide where each factor lies in the state. A group is a plain dict
    that anyone can change, so this remembers the options that the state was made under."""

    def _start(self) -> None:
        super()._start()
        self._layouts: dict[Tensor, dict[str, Any]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt_layouts()

    def _follow_loaded_state(self) -> None:
        super()._follow_loaded_state()
        self._adopt_layouts()

    def _prepare_to_save(self) -> None:
        super()._prepare_to_save()
        self._check_layouts()

    def _native_groups(
        self, prefix: str = "", grads: Sequence[Tensor | None] | None = None
    ) -> list[NativeGroup]:
        self._check_layouts()
        return super()._native_groups(prefix, grads)

    def _adopt_layouts(self) -> None:
        self._layouts.clear()
        self._check_layouts()

    def _check_layouts(self) -> None:
        first = 0
        for group in self.param_groups:
            options = self._omitted_defaults() | group
            layout = {key: copy(options.get(key)) for key in self._method.layout_options}
            for index, param in enumerate(group["params"]):
                earlier = self._layouts.get(param, layout)
                if earlier != layout and self.state.get(param):
                    self._method.check_layout(
                        self._ranks.names(group, first)[index], layout, earlier
                    )
                self._layouts[param] = layout
            first += len(group["params"])

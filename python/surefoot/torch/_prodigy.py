"""What `prodigyopt`'s users expect of Prodigy, beyond its steps."""

from __future__ import annotations

from math import inf
from typing import Any

from torch import distributed
from torch.optim.optimizer import ParamsT

from surefoot import _native
from surefoot.torch._engine import Group
from surefoot.torch._preconditioned import Preconditioned
from surefoot.torch._ranks import has_begun


class ProdigyBase(Preconditioned):
    """Each group's `"d"` shows the estimate, so that the rate is `group["d"] * group["lr"]`.
    `fsdp_in_use` says that each rank of the job holds other slices of the parameters, as under
    `FullyShardedDataParallel`. It is not needed under `fully_shard` or DeepSpeed.
    """

    _takes_torch_state = False
    _shares_estimate = True

    def __init__(
        self,
        params: ParamsT,
        options: dict[str, Any],
        *,
        fsdp_in_use: bool = False,
        **keywords: Any,
    ) -> None:
        if fsdp_in_use and has_begun() and keywords["process_group"] is None:
            keywords |= {"process_group": distributed.group.WORLD, "partitioned": True}
        super().__init__(params, options, **keywords)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, which shares the estimate, and so `d0`, `d_coef` and `growth_rate`."""
        super().add_param_group(param_group)
        self._show_estimate()

    def _options(self, group: Group) -> Group:
        return group | {"growth_rate": None} if group["growth_rate"] == inf else group

    def _conclude_step(self, outcome: _native.Outcome) -> None:
        self._show_estimate()
        super()._conclude_step(outcome)

    def _follow_loaded_state(self) -> None:
        super()._follow_loaded_state()
        self._show_estimate()

    def _show_estimate(self) -> None:
        # A parameter that has missed steps has an old copy.
        copies = ((float(it["k"]), float(it["d"])) for it in self.state.values() if "k" in it)
        steps, estimate = max(copies, default=(0.0, 0.0))
        for group in self.param_groups:
            group["d"] = estimate if steps else group["d0"]

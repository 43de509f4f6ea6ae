"""Muon, with AdamW for the parameters that are not hidden matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, cast

from torch import nn

from surefoot.torch._engine import Group
from surefoot.torch._fused import sorted_groups
from surefoot.torch._marks import ALGORITHM, NO_DECAY, RATIO, has_mark, mark
from surefoot.torch._preconditioned import Preconditioned
from surefoot.torch._routed import Routed
from surefoot.torch._routing import Role, route, summarise

if TYPE_CHECKING:
    from typing_extensions import Self

# `for_model`'s rates. Under "match_rms_adamw", AdamW's rate suits Muon too.
_LR, _ADAMW_LR = 0.02, 3e-3
# `for_model`'s groups, in order.
_GROUPS: list[tuple[set[Role], Group]] = [
    ({Role.HIDDEN}, {}),
    ({Role.TRANSPOSED}, {"output_axis": 1}),
    ({Role.STACKED}, {"stack_axes": 1}),
    ({Role.OTHER, Role.ELEMENTWISE}, {"use_muon": False}),
]


class MuonBase(Routed):
    """It takes the arguments of `torch.optim.Muon`. `for_model` sorts a model's parameters for you.
    Otherwise vectors, and groups with `use_muon=False`, go to AdamW, and everything decays.
    PyTorch's class iterates in `bfloat16`, so its steps differ from these by about 1.5%.

    In a group, AdamW's rate is `adamw_lr * lr / base_lr`, where `base_lr` is the `lr` that the
    group was made with. So any schedule reaches both parts, and you can edit `adamw_lr` too.

    - A group that is made with a tenth of the optimizer's `lr` gets a tenth of its `adamw_lr`.
    - If every group has its own `lr`, `adamw_lr` goes with the highest of those and the
      optimizer's. With `lr=0` it goes with 0.02, or with 3e-3 under `"match_rms_adamw"`.
    - If a group with `use_muon=False` is given its own `lr`, `betas` or `eps`, they are AdamW's.
    """

    # More groups would keep the scheduler of a saved Muon run from loading.
    _splits_by_default: ClassVar[bool] = False

    @classmethod
    def for_model(
        cls,
        model: nn.Module,
        *,
        head: nn.Module | Sequence[nn.Module] | None = None,
        split_fused: bool | None = None,
        **options: Any,
    ) -> Self:
        """An optimizer for all of a model, in a few groups that all have Muon's rate as `lr`.

        The weights of hidden layers that mix channels are orthogonalised, and the rest go to AdamW.
        Gains and biases do not decay. Print the optimizer to see what went where.

        The groups are in this order, without the empty ones:

        1. Hidden linear, attention, recurrent and convolutional layers, with LoRA's factors of
           them, and matrices of your own that are named like `weight`, `qkv_weight` or `w1`.
        2. With `output_axis=1`, transformers' `Conv1D` and transposed convolutions.
        3. With `stack_axes=1`, the weights of three axes in a module of experts.
        4. With `use_muon=False`, embeddings and heads with their adapters, and everything else.

        A head is a layer that the model declares through `get_output_embeddings` or
        `get_classifier`, one with a name such as `lm_head`, `classifier` or `score`, or one whose
        outputs no other layer could take. Of a head with several layers, only the last counts. If
        there is no such sign, it is the last layer, unless that belongs to a repeated block.

        A load takes over the routing, decay and rates of the saved run. Distributed checkpoint
        needs the same routing, so if it reports a missing key, turn its folder into a file with
        `format_utils.dcp_to_torch_save`, and give the optimizer's part to `load_state_dict`.

        Args:
            head: The output layer, or a list of them, in place of those that are found.
            split_fused: Treats fused weights, such as query, key and value in one, as separate
                matrices. By default `NorMuon` and `SOAPMuon` do, and `Muon` does not. It knows
                `MultiheadAttention` and layers named `qkv`, `qkv_proj`, `Wqkv`, `to_qkv`, `c_attn`
                or `gate_up_proj`. Each kind gets a group. Experts and LoRA's factors stay whole.
            options: The arguments of the class. Without an `lr`, the rates default to `lr=0.02` and
                `adamw_lr=3e-3`, or to `lr=adamw_lr` under `"match_rms_adamw"`. If you pass `lr`,
                pass `adamw_lr` too, which otherwise has the default of the class.

        >>> from surefoot.torch import Muon
        >>> model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50))
        >>> optimizer = Muon.for_model(model)
        >>> [(group["use_muon"], group["param_names"]) for group in optimizer.param_groups]
        [(True, ['1.weight']), (False, ['0.weight', '1.bias', '2.weight', '2.bias'])]
        """
        roles = route(model, head)
        if "lr" not in options:
            adamw_lr = options.setdefault("adamw_lr", _ADAMW_LR)
            options["lr"] = adamw_lr if _matches_adamw(options) else _LR
        split_fused = cls._splits_by_default if split_fused is None else split_fused
        groups = sorted_groups(model, roles, _GROUPS, split_fused)
        # The class that users have is generated, and takes each option by name.
        optimizer: Self = cast(Any, cls)(groups, **options)
        optimizer._elementwise = frozenset(it for it in roles if roles[it] is Role.ELEMENTWISE)
        for group in optimizer.param_groups:
            group |= mark(group, NO_DECAY, not group["use_muon"])
        return optimizer

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, which may have its own value of any option but `guard`."""
        if isinstance(param_group, dict) and not (self.defaults | param_group)["use_muon"]:
            # `ZeroRedundancyOptimizer` has filled in the options that it was given for Muon.
            filled = {} if self._ranks.zero is None else self._ranks.zero.defaults
            for key in {"lr", "eps"} & filled.keys():
                if param_group.get(key) is filled[key]:
                    del param_group[key]
            param_group.setdefault("eps", (self.defaults | param_group)["adamw_eps"])
            if "lr" not in param_group and "base_lr" not in param_group:
                lr = float(self.defaults.get("base_lr", self.defaults["lr"]))
                param_group |= {"lr": lr, "base_lr": lr, ALGORITHM: f"{self._algorithm}+{RATIO}"}
        super().add_param_group(param_group)

    def __repr__(self) -> str:
        """PyTorch's listing of the options, with what becomes of each parameter."""
        lines = [f"{type(self).__name__} ("]
        for index, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {index}")
            options = sorted(group.keys() - {"params", "param_names"})
            lines += [f"    {key}: {group[key]}" for key in options]
            for treatment, names in self._treatments(group).items():
                lines += [f"    {treatment}:", *(f"        {it}" for it in summarise(names))]
        return "\n".join([*lines, ")"])

    def _treatments(self, group: Group) -> dict[str, list[str]]:
        """The names of a group's parameters, or else their shapes, by how they are updated."""
        found: dict[str, list[str]] = {}
        for part in map(self._options, self._parts(group)):
            names = part.get("param_names") or [str(list(it.shape)) for it in part["params"]]
            for name, param in zip(names, part["params"], strict=False):
                is_matrix = part["use_muon"] and param.ndim >= part["stack_axes"] + 2
                method, rate = (type(self).__name__, "lr") if is_matrix else ("AdamW", "adamw_lr")
                decay = f"weight_decay={float(part['weight_decay']):g}"
                found.setdefault(f"{method} at lr={float(part[rate]):g}, {decay}", []).append(name)
        return found

    def _usual_lr(self, group: Group) -> float:
        return _ADAMW_LR if _matches_adamw(group) else _LR

    def _follows_lr(self, given: Group) -> bool:
        return bool((self.defaults | given)["use_muon"])

    def _options(self, group: Group) -> Group:
        options = super()._options(group)
        if group["adjust_lr_fn"] is None:
            options = options | {"adjust_lr_fn": "original"}
        if group["use_muon"]:
            return options
        adamw = dict(adamw_betas=group.get("betas", group["adamw_betas"]), adamw_eps=group["eps"])
        return options | adamw | ({} if has_mark(group, RATIO) else {"adamw_lr": group["lr"]})


class MuonRelative(MuonBase, Preconditioned):
    """It has the conventions of `Muon`. `for_model` sorts a model's parameters for you."""

    _splits_by_default = True


def _matches_adamw(options: Group) -> bool:
    return bool(options.get("adjust_lr_fn") == "match_rms_adamw")

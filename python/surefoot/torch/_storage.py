"""PyTorch's own operations crash on a tensor whose storage has been freed, as FSDP frees it."""

from torch import Tensor, strided
from torch._prims_common import compute_required_storage_length


def require_storage(tensor: Tensor, label: str, role: str) -> None:
    """`label` names the parameter, and `role` says what the tensor is to it."""
    if (
        tensor.layout is not strided
        or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        return
    needed = compute_required_storage_length(
        tensor.shape, tensor.stride(), int(tensor.storage_offset())
    )
    if needed * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise ValueError(f"{label}: its {role} outruns its storage")

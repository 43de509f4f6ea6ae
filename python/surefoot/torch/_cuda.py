"""What the native module asks PyTorch about CUDA."""

import sys
from pathlib import Path

import torch

from surefoot._checks import UnsupportedError


def current(ordinal: int) -> tuple[int, bool]:
    """The handle of a GPU's current stream, and whether products may use TF32."""
    refuse_capture()
    return torch._C._cuda_getCurrentRawStream(ordinal), allows_tf32()


def refuse_capture() -> None:
    if torch._C._cuda_isCurrentStreamCapturing():
        raise RuntimeError("a step cannot be captured in a CUDA graph")


def major_version() -> int:
    """That of the CUDA which PyTorch was built for, and whose libraries it has loaded."""
    if torch.version.cuda is None:
        maker = "AMD's ROCm" if torch.version.hip else "another maker's toolkit"
        raise UnsupportedError(
            f"this PyTorch is built for {maker}, but Surefoot has kernels only for NVIDIA's GPUs "
            "and for the CPU; use torch.optim here, or offload the optimizer to the CPU"
        )
    return int(torch.version.cuda.partition(".")[0])


def allows_tf32() -> bool:
    # From PyTorch 2.9 on, the old flag raises once the new one has been set.
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")


def library_folders() -> list[Path]:
    """Where PyTorch's wheels put NVIDIA's libraries. Those beside PyTorch itself come first."""
    own = Path(torch.__file__).parent
    roots = dict.fromkeys([own.parent, *map(Path, sys.path)])
    return [own / "lib", *(it for root in roots for it in sorted(root.glob("nvidia/*/lib")))]

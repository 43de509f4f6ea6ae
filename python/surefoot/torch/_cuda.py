"""What the native module asks PyTorch about CUDA."""

import sys
from pathlib import Path

import torch


def current(ordinal: int) -> tuple[int, bool]:
    """The handle of a GPU's current stream, and whether products may use TF32."""
    if torch._C._cuda_isCurrentStreamCapturing():
        raise RuntimeError("a step cannot be captured in a CUDA graph")
    return torch._C._cuda_getCurrentRawStream(ordinal), allows_tf32()


def allows_tf32() -> bool:
    # From PyTorch 2.9 on, the old flag raises once the new one has been set.
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")


def library_folders() -> list[Path]:
    """Where PyTorch's wheels put NVRTC and cuBLAS. Those beside PyTorch itself come first."""
    own = Path(torch.__file__).parent
    roots = dict.fromkeys([own.parent, *map(Path, sys.path)])
    return [own / "lib", *(it for root in roots for it in sorted(root.glob("nvidia/*/lib")))]

"""The part of the CUDA glue that needs no GPU."""

import pytest
import torch

import surefoot
from surefoot.torch import _cuda


def test_info_agrees_with_torch():
    assert surefoot.info()["cuda"] is torch.cuda.is_available()


@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no CUDA")
def test_the_libraries_that_torch_brings_are_found():
    names = [file.name for folder in _cuda.library_folders() for file in folder.iterdir()]
    for library in ("nvrtc", "cublas"):
        assert any(library in name for name in names)
    assert callable(torch._C._cuda_getCurrentRawStream)
    assert callable(torch._C._cuda_isCurrentStreamCapturing)


@pytest.mark.parametrize(
    ("flag", "on", "off"), [("allow_tf32", True, False), ("fp32_precision", "tf32", "ieee")]
)
def test_tf32_follows_torch(flag, on, off):
    matmul = torch.backends.cuda.matmul
    if not hasattr(matmul, flag):
        pytest.skip(f"this PyTorch has no {flag}")
    for value in (on, off):
        setattr(matmul, flag, value)
        assert _cuda.allows_tf32() is (value == on)

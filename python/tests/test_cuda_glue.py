"""The part of the CUDA glue that needs no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from surefoot.torch import _cuda


@pytest.mark.skipif(sys.platform != "linux", reason="it builds a driver for Linux")
@pytest.mark.parametrize(
    ("gpus", "status", "expected"), [(2, 0, True), (0, 0, False), (2, 3, False)]
)
def test_info_says_whether_the_driver_has_a_gpu(tmp_path, gpus, status, expected):
    source = (Path(__file__).parents[2] / "crates/surefoot-cuda/src/native/driver.rs").read_text()
    others = set(re.findall(r"\bcu[A-Z]\w+", source)) - {"cuDeviceGetCount"}
    functions = [f"int {name}() {{ return {status}; }}" for name in others]
    functions.append(f"int cuDeviceGetCount(int* count) {{ *count = {gpus}; return 0; }}")
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input="\n".join(functions), text=True, check=True)

    ask = [sys.executable, "-c", "import surefoot; print(surefoot.info()['cuda'])"]
    found = subprocess.check_output(ask, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert found.decode().strip() == str(expected)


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

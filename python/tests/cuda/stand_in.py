"""Makes PyTorch seem to have two GPUs, which are those of the stand-ins for NVIDIA's libraries.

A tensor on such a GPU is a CPU tensor of a subclass that reports `is_cuda` and a device address.
PyTorch's operations run at once, after the work that Surefoot has queued on the current stream.
Run a script under it with `python stand_in.py SCRIPT ARGUMENTS`.
"""

import contextlib
import ctypes
import os
import runpy
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from surefoot.torch import _cuda

DEVICE_BIT = 1 << 62
FOLDER = Path(os.environ["SUREFOOT_STAND_INS"])
# These touch no element, so the stream need not catch up.
METADATA = {
    *("__get__", "__hash__", "__len__", "data_ptr", "detach", "dim", "element_size", "empty"),
    *("is_complex", "is_conj", "is_contiguous", "is_floating_point", "is_neg", "numel", "size"),
    *("storage_offset", "stride", "untyped_storage", "__set__", "increment_version"),
}
READS = {"__bool__", "__float__", "__int__", "item", "tolist", "equal"}

library = ctypes.CDLL(FOLDER / "libcuda.so.1")
library.stand_in_add_stream.restype = ctypes.c_void_p
library.stand_in_counter.restype = ctypes.POINTER(ctypes.c_uint64)
library.stand_in_run.restype = library.stand_in_is_idle.restype = ctypes.c_bool


def counter(name, ordinal=0):
    return library.stand_in_counter(ordinal, name.encode()).contents


class Stream:
    all = []  # noqa: RUF012

    def __init__(self, ordinal=0, is_default=False):
        self.ordinal = ordinal
        self.handle = ctypes.c_void_p(0 if is_default else library.stand_in_add_stream(ordinal))
        # PyTorch's allocator would not let freed memory be reused before the stream's work on it.
        self.in_use = []
        Stream.all.append(self)

    def query(self):
        return library.stand_in_is_idle(self.ordinal, self.handle)

    def synchronize(self):
        library.stand_in_run(self.ordinal, self.handle)

    def wait_stream(self, other):
        other.synchronize()


CURRENT = [Stream(library.stand_in_add_gpu(90, backwards), True) for backwards in (False, True)]


@contextlib.contextmanager
def on_stream(stream):
    previous, CURRENT[stream.ordinal] = CURRENT[stream.ordinal], stream
    try:
        yield
    finally:
        CURRENT[stream.ordinal] = previous


def synchronize():
    for stream in Stream.all:
        stream.synchronize()
        stream.in_use.clear()


class OnGpu(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False

    @property
    def device(self):
        return torch.device("cuda", self.ordinal)

    def get_device(self):
        return self.ordinal

    def data_ptr(self):
        CURRENT[self.ordinal].in_use.append(self.untyped_storage())
        address = super().data_ptr()
        return address and address | DEVICE_BIT

    def __deepcopy__(self, memo):
        return self.detach().clone()


class ParameterOnGpu(OnGpu, nn.Parameter):
    pass


def mark(value, ordinal):
    for tensor in tree_leaves(value):
        if type(tensor) in (Tensor, nn.Parameter) and ordinal is not None:
            tensor.__class__ = OnGpu if type(tensor) is Tensor else ParameterOnGpu
            tensor.ordinal = ordinal
    return value


def ordinal_of(place):
    device = place.device if isinstance(place, Tensor) else torch.device(place)
    return (device.index or 0) if device.type == "cuda" else None


class Gpus(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        inputs = [it for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)]
        sources = {it.ordinal for it in inputs if isinstance(it, OnGpu)}
        target = source = min(sources, default=None)
        if name not in METADATA:
            for ordinal in sources:
                CURRENT[ordinal].synchronize()

        if name in ("cpu", "cuda"):
            function, name, args = Tensor.to, "to", (args[0], name)
        if name == "to" and args[1:] and isinstance(args[1], str | torch.device | Tensor):
            dtype = [args[1].dtype] if isinstance(args[1], Tensor) else []
            target, args = ordinal_of(args[1]), (args[0], "cpu", *dtype, *args[2:])
            source = getattr(args[0], "ordinal", None)
        elif kwargs.get("device") is not None:
            target, kwargs["device"] = ordinal_of(kwargs["device"]), "cpu"
        elif name == "copy_":
            target = getattr(args[0], "ordinal", None)
        elif name == "__set__":
            mark(args[0], source)
        elif "hook" in name and source is not None:
            # Autograd's own tensors are plain.
            args = (args[0], lambda tensor, hook=args[1]: hook(mark(tensor, source)))
        elif name not in ("_has_compatible_shallow_copy_type", "_foreach_copy_"):
            places = {getattr(it, "ordinal", None) for it in inputs if it.dim() > 0}
            assert len(places) <= 1 or "getitem" in name, f"{name} of tensors on {places}"

        if name == "to" and target != source:
            kwargs["copy"] = True
        if source is not None and (name in READS or target is None):
            counter("waits", source).value += 1
        if name == "empty" and target is not None and counter("torch_is_full", target).value:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate a little")
        return mark(function(*args, **kwargs), target)


def install():
    for stream in CURRENT:
        counter("has_foreign_memory", stream.ordinal).value = 1
    folders = _cuda.library_folders()
    _cuda.library_folders = lambda: [FOLDER, *folders]
    torch._C._cuda_getCurrentRawStream = lambda ordinal: CURRENT[ordinal].handle.value or 0
    torch._C._cuda_isCurrentStreamCapturing = lambda: False
    vars(torch.cuda).update(
        Stream=Stream,
        _sleep=lambda cycles: None,
        current_stream=lambda: CURRENT[0],
        device_count=lambda: len(CURRENT),
        empty_cache=synchronize,
        get_device_name=lambda: "A stand-in",
        is_current_stream_capturing=lambda: False,
        mem_get_info=lambda: (0, 0),
        stream=on_stream,
        synchronize=synchronize,
    )
    # A mode is off inside the calls that it handles, but hooks must see it.
    run_backward = torch.autograd._engine_run_backward

    def in_mode(*args, **kwargs):
        with Gpus():
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = in_mode
    Gpus().__enter__()


if __name__ == "__main__":
    install()
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")

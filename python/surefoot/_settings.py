"""What Surefoot is running on. None of it changes any result."""

from typing import TypedDict

from surefoot import _native


class Info(TypedDict):
    isa: str
    threads: int
    cuda: bool


def info() -> Info:
    """The instruction set and thread count in use, and whether there is a CUDA device."""
    isa, threads, gpus = _native.info()
    return {"isa": isa, "threads": threads, "cuda": gpus > 0}


def set_num_threads(n: int) -> None:
    """Sets the most threads that one operation uses, from 1 to 1024.

    Unless this or `SUREFOOT_NUM_THREADS` says otherwise, there is one per core, and from the first
    step in PyTorch on, as many as `torch.get_num_threads()`.
    """
    _native.set_num_threads(n)

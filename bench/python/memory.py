"""Measures the peak memory of training GPT-2 small with AdamW, in bytes for each parameter.

Each set-up runs in a process of its own, and Linux reports its peak. Activations and the largest
gradient are left out, as what a pass takes that drops each gradient at once.
"""

import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import surefoot.torch as optim
from _stopwatch import selection

FUSED = partial(torch.optim.AdamW, fused=True)
EIGHT_BIT = partial(optim.AdamW, state_dtype="8bit")
SPLIT = partial(EIGHT_BIT, rounding="split")
# The dtype of the weights, the optimizer, and whether it steps during the backward pass.
SETUPS = {
    "torch, f32 weights": (torch.float32, FUSED, False),
    "torch, bf16 weights and state": (torch.bfloat16, FUSED, False),
    "Surefoot, bf16 weights": (torch.bfloat16, optim.AdamW, False),
    "Surefoot, split bf16 weights, 8-bit state": (torch.bfloat16, SPLIT, False),
    "Surefoot, split bf16 weights, 8-bit state, in backward": (torch.bfloat16, SPLIT, True),
    "Surefoot, bf16 weights, 8-bit state, in backward": (torch.bfloat16, EIGHT_BIT, True),
}


def peak_of(work: Callable[[], None]) -> int:
    """The most bytes that the process has while it does the work a second time."""
    work()
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str) -> tuple[float, float]:
    """The bytes for each parameter of the state alone, and at the peak."""
    dtype, make, is_in_backward = SETUPS[name]
    model, tokens = GPT2LMHeadModel(GPT2Config()).to(dtype), torch.arange(16)[None]
    params = list(model.parameters())

    def backward() -> None:
        model(tokens).logits.sum().backward()

    def step() -> None:
        with optimizer.in_backward() if is_in_backward else nullcontext():
            backward()
        optimizer.step()
        optimizer.zero_grad()

    optimizer = make(params)
    drop = partial(
        torch.Tensor.register_post_accumulate_grad_hook, hook=lambda it: setattr(it, "grad", None)
    )
    hooks = [*map(drop, params)]
    without = peak_of(backward) - sum(param.nbytes for param in params)
    for hook in hooks:
        hook.remove()
    peak, count = peak_of(step), sum(param.numel() for param in params)
    state = sum(it.nbytes for entry in optimizer.state.values() for it in entry.values())
    return state / count, (peak - without) / count


def main() -> None:
    chosen = selection(__doc__)
    # So that glibc gives freed tensors back at once.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    print("\n| Set-up | State | Peak |\n|---|---|---|")
    for name in filter(chosen.wants, SETUPS):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            state, peak = process.submit(measure, name).result()
        print(f"| {name} | {state:.2f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""Times `surefoot.ops` against PyTorch. Both allocate their results."""

from functools import partial

import torch
from torch.nn import functional

import surefoot
from _stopwatch import heading, medians, row, selection
from surefoot import ops


def main() -> None:
    chosen = selection(__doc__, rounds=15)
    torch.manual_seed(0)
    torch.set_num_threads(surefoot.info()["threads"])
    x, gamma, beta = torch.randn(512, 3072), torch.randn(3072), torch.randn(3072)
    w, v = torch.randn(4096, 4096), torch.randn(4096)

    heading(f"Operations from Python, against PyTorch {torch.__version__}")
    for ours, arguments, theirs, target in [
        (ops.gelu, [x], partial(functional.gelu, approximate="tanh"), 2),
        (ops.elu, [x], functional.elu, 2),
        (ops.rms_norm, [x, gamma], lambda x, gamma: functional.rms_norm(x, [3072], gamma), 1.2),
        (ops.softmax, [x], partial(functional.softmax, dim=-1), 1.2),
        (
            ops.layer_norm,
            [x, gamma, beta],
            lambda x, *it: functional.layer_norm(x, [3072], *it),
            0.9,
        ),
        (ops.matvec, [w, v], torch.matmul, 1),
        (ops.vecmat, [v, w], torch.matmul, 1),
    ]:
        rows, columns = max(arguments, key=torch.numel).shape
        if chosen.wants(work := f"{ours.__name__}, {rows} x {columns}"):
            arrays = [argument.numpy() for argument in arguments]
            contenders = partial(ours, *arrays), partial(theirs, *arguments)
            own_time, peer_time = medians(chosen.rounds, *contenders, calls=20)
            row(work, own_time, "torch", peer_time, target)


if __name__ == "__main__":
    main()

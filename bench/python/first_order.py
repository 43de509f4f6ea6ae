"""Times the first-order optimizers through PyTorch, against PyTorch's own and pytorch_optimizer."""

import importlib
import itertools
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import surefoot
import surefoot.torch as optim
from _stopwatch import heading, medians, row, selection

Make = Callable[[list[nn.Parameter]], Callable[[], object]]
Shapes = list[tuple[int, ...]]


def gpt2_shapes(width: int = 768, layers: int = 12) -> Shapes:
    norm = [(width,), (width,)]
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = 2 * norm + linears + [shape[1:] for shape in linears]
    return [(50257, width), (1024, width), *layers * block, *norm]


GPT2 = gpt2_shapes()
MANY = [(1024,)] * 1000
FEW = [(64, 64), (64,)] * 3 + [(64, 64), (64 + 360,)]


def parameters(shapes: Shapes, dtype: torch.dtype) -> list[nn.Parameter]:
    """Repeats one random block, since drawing every element would take longer than the timing."""
    block = torch.randn(1 << 16).to(dtype)

    def filled(shape: tuple[int, ...], scale: float) -> torch.Tensor:
        count = math.prod(shape)
        source = (block * scale).roll(count)[:count]
        return source.repeat(-(-count // len(source)))[:count].view(shape)

    params = [nn.Parameter(filled(shape, 0.02)) for shape in shapes]
    for param in params:
        param.grad = filled(param.shape, 0.01).flip(-1)
    return params


def plain(cls: Callable[..., torch.optim.Optimizer], **options: object) -> Make:
    return lambda params: cls(params, **options).step


def guarded(**options: object) -> Make:
    return plain(optim.AdamW, guard=surefoot.Guard(max_norm=1.0), **options)


def clipped_fused(params: list[nn.Parameter]) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(params, fused=True)
    return lambda: (nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def monitored(params: list[nn.Parameter]) -> Callable[[], object]:
    optimizer = optim.AdamW(params)
    optim.Monitor(optimizer, every=1)
    return optimizer.step


def loop_of_norms(params: list[nn.Parameter]) -> Callable[[], object]:
    optimizer, before = torch.optim.AdamW(params, fused=True), [*map(torch.empty_like, params)]

    @torch.no_grad()
    def step() -> object:
        torch._foreach_copy_(before, params)
        optimizer.step()
        pairs = zip(params, before, strict=True)
        return [(new.grad.norm(), old.norm(), old.sub_(new).norm()) for new, old in pairs]

    return step


def averaged_fused(params: list[nn.Parameter]) -> Callable[[], object]:
    optimizer, weights = torch.optim.AdamW(params, fused=True), [it.detach() for it in params]
    averages = [it.clone() for it in weights]
    return lambda: (optimizer.step(), torch._foreach_lerp_(averages, weights, 1e-3))


def imported(module: str, name: str) -> Make:
    return lambda params: getattr(importlib.import_module(module), name)(params).step


def compiled_rmsprop(params: list[nn.Parameter]) -> Callable[[], object]:
    optimizer = torch.optim.RMSprop(params)
    optimizer.step()
    return torch.compile(lambda: optimizer.step())


def clipping(clip: Callable[..., torch.Tensor]) -> Make:
    def make(params: list[nn.Parameter]) -> Callable[[], object]:
        # A limit that keeps falling, so that every call has to scale the gradients.
        limits = (0.9**turn for turn in range(1 << 30))
        return lambda: clip(params, next(limits))

    return make


class Comparison(NamedTuple):
    work: str
    ours: Make
    peer: str
    theirs: Make
    target: float | None
    shapes: Shapes = GPT2
    dtype: torch.dtype = torch.float32
    calls: int = 1
    # The dtype of the peer's weights, if it is another.
    peer_dtype: torch.dtype | None = None


CLIP_FUSED = "clip_grad_norm_ + fused", clipped_fused
FUSED_F32 = "torch, fused, f32", plain(torch.optim.AdamW, fused=True)
OWN_F32 = "Surefoot, f32", plain(optim.AdamW)
EIGHT_BIT = plain(optim.AdamW, state_dtype="8bit")
LEAN = plain(optim.AdamW, state_dtype="8bit", rounding="split")


def against_f32(
    work: str, ours: Make, peer: tuple[str, Make], target: float | None, dtype: torch.dtype
) -> Comparison:
    return Comparison(work, ours, *peer, target, dtype=dtype, peer_dtype=torch.float32)


COMPARISONS = [
    Comparison(
        "AdamW, f32", plain(optim.AdamW), "torch, fused", plain(torch.optim.AdamW, fused=True), 0.97
    ),
    Comparison("Guarded AdamW, f32", guarded(), *CLIP_FUSED, 1.25),
    Comparison(
        "Guarded AdamW, stochastic bf16 weights and state",
        guarded(state_dtype=torch.bfloat16),
        *CLIP_FUSED,
        1.1,
        dtype=torch.bfloat16,
    ),
    *(
        Comparison(
            name,
            plain(getattr(optim, name)),
            "torch, foreach",
            plain(getattr(torch.optim, name), foreach=True),
            4,
        )
        for name in ("NAdam", "RAdam", "RMSprop")
    ),
    *(
        Comparison(
            name,
            plain(getattr(optim, name)),
            "pytorch_optimizer",
            imported("pytorch_optimizer", name),
            4,
        )
        for name in ("Lion", "Lamb")
    ),
    against_f32("8-bit AdamW, f32 weights", EIGHT_BIT, FUSED_F32, 0.7, torch.float32),
    against_f32("8-bit AdamW, bf16 weights", EIGHT_BIT, FUSED_F32, 0.7, torch.bfloat16),
    against_f32("8-bit AdamW, split bf16 weights", LEAN, FUSED_F32, None, torch.bfloat16),
    Comparison("Prodigy", plain(optim.Prodigy), "prodigyopt", imported("prodigyopt", "Prodigy"), 4),
    Comparison("Monitored AdamW", monitored, *OWN_F32, 1 / 1.15),
    Comparison(
        "Monitored AdamW, bf16",
        monitored,
        "Surefoot",
        plain(optim.AdamW),
        None,
        dtype=torch.bfloat16,
    ),
    Comparison("Monitored AdamW against a loop", monitored, "norm() + fused", loop_of_norms, None),
    Comparison(
        "AdamW with an average",
        plain(optim.AdamW, average=0.999),
        "fused + _foreach_lerp_",
        averaged_fused,
        None,
    ),
    against_f32("AdamW, f16 weights", plain(optim.AdamW), OWN_F32, 0.9, torch.float16),
    against_f32(
        "AdamW, bf16 weights with a master copy",
        plain(optim.AdamW, rounding="master"),
        OWN_F32,
        0.9,
        torch.bfloat16,
    ),
    Comparison("Adafactor", plain(optim.Adafactor), "torch", plain(torch.optim.Adafactor), 2),
    Comparison(
        "RMSprop against the compiler",
        plain(optim.RMSprop),
        "torch.compile",
        compiled_rmsprop,
        None,
    ),
    Comparison(
        "clip_grad_norm_ alone",
        clipping(optim.clip_grad_norm_),
        "torch",
        clipping(nn.utils.clip_grad_norm_),
        1.1,
    ),
    Comparison("Guarded AdamW, 1,000 tensors of 1,024", guarded(), *CLIP_FUSED, 4, MANY, calls=10),
    Comparison(
        "Guarded AdamW, 8 tensors, 17,000 in all", guarded(), *CLIP_FUSED, 5, FEW, calls=200
    ),
]


def compare(comparison: Comparison, rounds: int) -> None:
    work, ours, peer, theirs, target, shapes, dtype, calls, peer_dtype = comparison
    # Both step the same tensors, so that neither is luckier in where its pages lie.
    params = parameters(shapes, dtype)
    peers = params if peer_dtype in (None, dtype) else parameters(shapes, peer_dtype)
    own_time, peer_time = medians(rounds, ours(params), theirs(peers), calls=calls)
    row(work, own_time, peer, peer_time, target)


def compare_in_training(work: str, width: int, rounds: int) -> None:
    """Times only the step, which comes straight after a backward pass on PyTorch's threads."""
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    params, inputs = list(model.parameters()), torch.randn(2, 32, width)

    def timed(step: Callable[[], object]) -> float:
        model.zero_grad()
        (model(inputs) - inputs).square().mean().backward()
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    turns = [partial(timed, make(params)) for make in (guarded(), clipped_fused)]
    samples = [[turn() for turn in turns] for _ in range(3 * rounds + 1)][1:]
    own_time, peer_time = map(statistics.median, zip(*samples, strict=True))
    row(work, own_time, CLIP_FUSED[0], peer_time, 1)


def compare_sparse(work: str, name: str, rounds: int) -> None:
    """Each step has other rows, so that they come from memory and not from a cache."""
    table = nn.Embedding(1_000_000, 64, sparse=True)
    grads = []
    for _ in range(64):
        table.zero_grad()
        table(torch.randint(len(table.weight), (4096,))).mul(torch.randn(4096, 64)).sum().backward()
        grads.append(table.weight.grad)
    turns = itertools.cycle(grads)

    def step(optimizer: torch.optim.Optimizer) -> None:
        table.weight.grad = next(turns)
        optimizer.step()

    steps = [partial(step, getattr(it, name)(table.parameters())) for it in (optim, torch.optim)]
    own_time, peer_time = medians(rounds, *steps, calls=16)
    row(work, own_time, "torch", peer_time, 1 if name == "SGD" else 3)


def main() -> None:
    chosen = selection(__doc__)
    torch.manual_seed(0)
    torch.set_num_threads(surefoot.info()["threads"])
    heading(f"Steps in PyTorch {torch.__version__}, on GPT-2 small's shapes unless stated")
    for comparison in COMPARISONS:
        if chosen.wants(comparison.work):
            compare(comparison, chosen.rounds)
    for name in ("SGD", "Adagrad", "SparseAdam"):
        if chosen.wants(work := f"Sparse {name}, 4,096 rows of 1,000,000 x 64"):
            compare_sparse(work, name, chosen.rounds)
    for width, size in [(128, "0.8M"), (512, "13M")]:
        if chosen.wants(work := f"Guarded AdamW inside a training loop, {size} parameters"):
            compare_in_training(work, width, chosen.rounds)


if __name__ == "__main__":
    main()

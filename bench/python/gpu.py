"""Times Surefoot on a GPU beside PyTorch, by the host's clock and with Python's share included."""

import importlib.util
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import surefoot.torch as optim
from _stopwatch import medians, row, selection
from first_order import Make, Shapes, clipped_fused, gpt2_shapes, guarded, plain

Work = Callable[[], object]
CHOSEN = selection(__doc__, rounds=5, has_small=True)
WIDTH, LAYERS = (16, 1) if CHOSEN.small else (768, 12)
# Without the embedding of tokens, if small.
GPT2 = gpt2_shapes(WIDTH, LAYERS)[CHOSEN.small :]
BILLION = GPT2 if CHOSEN.small else gpt2_shapes(width=2048, layers=18)
BLOCK = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]


def compare(work: str, ours: Work, *peers: tuple[str, Work, float | None], calls: int = 10) -> None:
    """A turn is several calls and one wait, as in training, where the host runs ahead."""

    def turn(contender: Work) -> None:
        for _ in range(calls):
            contender()
        torch.cuda.synchronize()

    contenders = [ours, *(peer for _, peer, _ in peers)]
    own, *others = medians(CHOSEN.rounds, *(partial(turn, each) for each in contenders))
    for (name, _, target), theirs in zip(peers, others, strict=True):
        row(work, own / calls, name, theirs / calls, target)


def stepper(make: Make, shapes: Shapes, dtype: torch.dtype = torch.float32) -> Work:
    params = [nn.Parameter(0.02 * torch.randn(s, dtype=dtype, device="cuda")) for s in shapes]
    for param in params:
        param.grad = 0.01 * torch.randn_like(param)
    return make(params)


def copier(shapes: Shapes, bytes_per_element: int) -> tuple[str, Work]:
    """Moves as many bytes as the step, reads and writes together."""
    source = torch.randn(sum(map(math.prod, shapes)) * bytes_per_element // 8, device="cuda")
    return f"a copy of {bytes_per_element} bytes", partial(torch.empty_like(source).copy_, source)


def adamw(name: str, shapes: Shapes) -> None:
    fused = stepper(plain(torch.optim.AdamW, fused=True), shapes)
    ours = stepper(plain(optim.AdamW), shapes)
    compare(f"AdamW, {name}", ours, ("torch fused", fused, 1), (*copier(shapes, 28), 0.85))
    ours = stepper(plain(optim.AdamW, state_dtype="8bit"), shapes, torch.bfloat16)
    compare(f"AdamW, bf16 with 8-bit state, {name}", ours, ("torch fused, f32", fused, 2))
    del fused, ours
    peer = ("clip + fused", stepper(clipped_fused, shapes), 1.3)
    compare(f"AdamW, guarded, {name}", stepper(guarded(), shapes), peer)
    half = partial(stepper, shapes=shapes, dtype=torch.bfloat16)
    ours, peer = (
        half(guarded(state_dtype=torch.bfloat16)),
        ("clip + fused", half(clipped_fused), None),
    )
    compare(f"AdamW, guarded, bf16 with bf16 state, {name}", ours, peer)


def rule(name: str, target: float | None) -> None:
    peer = stepper(plain(getattr(torch.optim, name), foreach=True), GPT2)
    ours = stepper(plain(getattr(optim, name)), GPT2)
    compare(f"{name}, GPT-2 small", ours, ("torch foreach", peer, target))


def lbfgs() -> None:
    curvatures = torch.logspace(-6, 0, 99 if CHOSEN.small else 2**24, device="cuda")

    def iterations(cls: Callable[..., torch.optim.Optimizer]) -> Work:
        x = nn.Parameter(torch.empty_like(curvatures))

        def closure() -> Tensor:
            x.grad = curvatures * x.detach()
            return x.grad.dot(x.detach()) / 2

        def solve() -> None:
            x.data.fill_(1)
            limits = {"max_iter": 30, "tolerance_grad": 0, "tolerance_change": 0}
            cls([x], history_size=10, **limits).step(closure)

        return solve

    peer = ("torch.optim.LBFGS", iterations(torch.optim.LBFGS), 1.8)
    compare("L-BFGS, 30 iterations, m = 10, 2^24 variables", iterations(optim.LBFGS), peer, calls=1)


def inverse(count: int, n: int, target: float | None) -> None:
    factors = torch.randn(2 if CHOSEN.small else count, n, n, device="cuda")
    blocks = factors @ factors.mT / n + torch.eye(n, device="cuda")
    peer = ("torch.linalg.inv", partial(torch.linalg.inv, blocks), target)
    compare(f"Block inverse, {count:,} of {n} x {n}", partial(optim.block_inverse, blocks), peer)


def muon() -> None:
    if not hasattr(torch.optim, "Muon"):
        return print("| Muon | | this PyTorch has none | | | |")
    peer = ("torch.optim.Muon", stepper(plain(torch.optim.Muon), LAYERS * BLOCK))
    for is_half, target in [(True, 1.5), (False, None)]:
        ours = stepper(plain(optim.Muon, ns_half=is_half), LAYERS * BLOCK)
        work = f"Muon, GPT-2 small's blocks, {'f16' if is_half else 'f32'}"
        compare(work, ours, (*peer, target), calls=3)


def soap() -> None:
    if importlib.util.find_spec("pytorch_optimizer") is None:
        return print("| SOAP | | pytorch_optimizer is not installed | | | |")
    import pytorch_optimizer

    shapes = [(rows // 2, columns // 2) for rows, columns in BLOCK]
    peer = ("pytorch_optimizer", stepper(plain(pytorch_optimizer.SOAP), shapes), 1.3)
    compare("SOAP, one block of width 384", stepper(plain(optim.SOAP), shapes), peer)


ROWS: dict[str, Work] = {
    "adamw gpt-2": partial(adamw, "GPT-2 small", GPT2),
    "adamw 1b": partial(adamw, "1B parameters", BILLION),
    **{name: partial(rule, name, 2) for name in ("NAdam", "RAdam", "RMSprop")},
    "adafactor": partial(rule, "Adafactor", None),
    "l-bfgs": lbfgs,
    "inverse 8": partial(inverse, 16384, 8, 2),
    "inverse 32": partial(inverse, 4096, 32, 2),
    "inverse 128": partial(inverse, 256, 128, None),
    "muon": muon,
    "soap": soap,
}

if __name__ == "__main__":
    print(f"\n## {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Work | Surefoot | Peer | Peer's time | Ratio | Target |\n|---|---|---|---|---|---|")
    for key, run in ROWS.items():
        if CHOSEN.wants(key):
            try:
                run()
            except torch.OutOfMemoryError:
                print(f"| {key} | | does not fit this GPU | | | |")
            torch.cuda.empty_cache()

"""Times a whole training step of the GPT example against the same model in eager PyTorch.

Build the example first, with `cargo build --release`. The two take turns, on equal thread counts.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import surefoot
from _stopwatch import heading, row

LAYERS, WIDTH, HEADS, CONTEXT, BATCH, VOCABULARY = 4, 128, 4, 64, 32, 256
NORM_EPS, LOGIT_CAP = 1e-5, 30.0
# Any text will do, and a short one spares the example its validation.
TEXT = Path(__file__).resolve()
BINARY = TEXT.parents[2] / "target" / "release" / "surefoot-gpt"


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.RMSNorm(WIDTH, NORM_EPS)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.norm2 = nn.RMSNorm(WIDTH, NORM_EPS)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).view(BATCH, CONTEXT, 3, HEADS, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).reshape(x.shape))
        hidden = functional.gelu(self.up(self.norm2(x)), approximate="tanh")
        x = x + self.down(hidden)
        return x


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.RMSNorm(WIDTH, NORM_EPS)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        stream = self.blocks(self.tokens(inputs) + self.positions.weight)
        return LOGIT_CAP * torch.tanh(self.head(self.norm(stream)) / LOGIT_CAP)


def torch_trainer() -> Callable[[], None]:
    """One step as the example takes it: a batch, forward, backward, clip and AdamW."""
    torch.manual_seed(0)
    model = Gpt()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    windows = torch.tensor(list(TEXT.read_bytes())).unfold(0, CONTEXT + 1, 1)

    def step() -> None:
        batch = windows[torch.randint(len(windows), (BATCH,))]
        logits = model(batch[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def torch_ms(step: Callable[[], None], steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - start) * 1e3 / steps


def example_ms(binary: Path, steps: int) -> float:
    """Milliseconds per step, the cold first one included."""
    output = subprocess.check_output([binary, "--text", TEXT, "--steps", str(steps), "--json"])
    return json.loads(output)["ms_per_step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=BINARY)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=12, help="in each turn")
    args = parser.parse_args()
    if not args.binary.is_file():
        parser.error(f"{args.binary} is missing: run `cargo build --release`")
    if min(args.rounds, args.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")

    threads = surefoot.info()["threads"]
    torch.set_num_threads(threads)
    step = torch_trainer()
    torch_ms(step, 2)
    our_times, their_times = [], []
    for _ in range(args.rounds):
        our_times.append(example_ms(args.binary, args.steps))
        their_times.append(torch_ms(step, args.steps))
    ours, theirs = statistics.median(our_times), statistics.median(their_times)

    heading("The GPT example")
    row("A whole step", ours / 1e3, f"torch {torch.__version__}, eager", theirs / 1e3)


if __name__ == "__main__":
    main()

"""Counts the steps that each method needs to reach AdamW's validation loss, on two small tasks.

Each method has the defaults of `for_model`, and all its rates are multiplied by a power of two. On
seed 0 that is raised or lowered until the loss at both neighbours is higher. Other seeds then run
with shorter and shorter schedules, and the steps are interpolated from their mean losses.
"""

import functools
import math
import statistics
import sysconfig
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import surefoot
import surefoot.torch as optim
from _stopwatch import selection

STEPS = 300
SHORTER = (240, 180, 135, 100, 70)
SEEDS = (1, 2, 3)
METHODS = ("Muon", "NorMuon", "SOAPMuon", "SOAP", "Shampoo", "Kron", "Prodigy")

# A model, the loss on a new training batch, and the validation loss.
Task = tuple[nn.Module, Callable[[], Tensor], Callable[[], Tensor]]


@functools.cache
def python_source() -> tuple[Tensor, Tensor]:
    """The bytes of the standard library's top-level modules. One file in ten is held out."""
    texts = [it.read_bytes() for it in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    parts = ([it for at, it in enumerate(texts) if at % 10], texts[::10])
    training, held_out = (torch.frombuffer(bytearray().join(it), dtype=torch.uint8) for it in parts)
    return training.long(), held_out.long()


def llama() -> Task:
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes, **heads))
    training, held_out = (it.unfold(0, 64, 64) for it in python_source())

    def loss(windows: Tensor) -> Tensor:
        return model(windows, labels=windows).loss

    return (
        model,
        lambda: loss(training[torch.randint(len(training), (16,))]),
        lambda: loss(held_out[:: len(held_out) // 256]),
    )


def convolutional() -> Task:
    """On scikit-learn's digits, shifted and with noise, so that they cannot be learnt by heart."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(1, 16, 1), (16, 32, 2), (32, 32, 2)]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 9, 10))
    digits = load_digits()
    padded = nn.functional.pad(torch.tensor(digits.images / 16).float(), (4, 4, 4, 4))
    shifts, labels = padded.unfold(1, 12, 1).unfold(2, 12, 1), torch.tensor(digits.target)

    def loss(chosen: Tensor) -> Tensor:
        rows, columns = torch.randint(5, (2, len(chosen)))
        images = shifts[chosen, rows, columns][:, None]
        logits = model(images + 0.3 * torch.randn_like(images))
        return nn.functional.cross_entropy(logits, labels[chosen])

    held_out = torch.arange(1400, len(labels)).repeat(8)
    return model, lambda: loss(torch.randint(1400, (64,))), lambda: loss(held_out)


def train(task: Callable[[], Task], method: str, power: int, steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    model, training_loss, validation_loss = task()
    cls, guard = getattr(optim, method), surefoot.Guard(max_norm=1.0)
    if hasattr(cls, "for_model"):
        optimizer = cls.for_model(model, guard=guard)
    else:
        optimizer = cls(model.parameters(), betas=(0.9, 0.99), guard=guard)
    # The rate rises over the first tenth, and falls over the second half.
    schedule = optim.lr_scheduler.LambdaLR(
        optimizer, lambda at: 2.0**power * min(10 * (at + 1) / steps, 1, 2 - 2 * at / steps)
    )
    for _ in range(steps):
        optimizer.zero_grad()
        training_loss().backward()
        optimizer.step()
        schedule.step()
    torch.manual_seed(0)
    model.eval()
    with torch.no_grad():
        return validation_loss().nan_to_num(math.inf).item()


def tuned_losses(task: Callable[[], Task], method: str) -> Iterator[tuple[int, int, float]]:
    """The best power of two, with each length of run and its mean loss."""
    torch.set_num_threads(1)
    surefoot.set_num_threads(1)
    loss_at = functools.cache(lambda power: train(task, method, power, STEPS, seed=0))
    # Prodigy is there to need no sweep.
    power, neighbours = 0, (0,) if method == "Prodigy" else (0, -1, 1)
    while (best := min((power + it for it in neighbours), key=loss_at)) != power:
        power = best
    for steps in (STEPS, *SHORTER):
        yield power, steps, statistics.mean(train(task, method, power, steps, it) for it in SEEDS)


def table_row(task: Callable[[], Task], target: float, method: str) -> str:
    runs = tuned_losses(task, method)
    power, longer, final = next(runs)
    needed, lower = f"over {STEPS}", final
    for _, steps, loss in runs if final <= target else ():
        needed = f"under {steps}"
        if loss > target:
            needed = f"{steps + (longer - steps) * (loss - target) / (loss - lower):.0f}"
            break
        longer, lower = steps, loss
    return f"| {method} | {2.0**power:g} | {final:.3f} | {needed} |"


def main() -> None:
    chosen = selection(__doc__)
    for task in (it for it in (llama, convolutional) if chosen.wants(it.__name__)):
        power, _, target = next(tuned_losses(task, "AdamW"))
        print(f"\n## {task.__name__}\n")
        print(f"| Method | Times the default rate | Loss after {STEPS} steps | Steps to AdamW's |")
        print(f"|---|---|---|---|\n| AdamW | {2.0**power:g} | {target:.3f} | {STEPS} |")
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            for line in pool.map(functools.partial(table_row, task, target), METHODS):
                print(line, flush=True)


if __name__ == "__main__":
    main()

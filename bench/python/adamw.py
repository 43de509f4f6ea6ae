"""Times AdamW in every library by turns, counts its bytes, and draws docs/adamw.svg."""

import importlib
from pathlib import Path

import torch
from matplotlib import rc_context
from matplotlib.figure import Figure

import surefoot
from _stopwatch import medians, selection
from first_order import GPT2, parameters

PICTURE = Path(__file__).parents[2] / "docs/adamw.svg"
F32, BF16 = torch.float32, torch.bfloat16
# The class, its options, and the dtype of the weights and their gradients.
CONTENDERS: dict[str, tuple[str, dict[str, object], torch.dtype]] = {
    "Surefoot": ("surefoot.torch.AdamW", {}, F32),
    "PyTorch, fused": ("torch.optim.AdamW", {"fused": True}, F32),
    "PyTorch, default": ("torch.optim.AdamW", {}, F32),
    "DeepSpeed CPUAdam": ("deepspeed.ops.adam.DeepSpeedCPUAdam", {"weight_decay": 0.01}, F32),
    "HeavyBall": ("heavyball.AdamW", {"weight_decay": 0.01}, F32),
    "Surefoot, 8-bit": ("surefoot.torch.AdamW", {"state_dtype": "8bit"}, F32),
    "bitsandbytes, 8-bit": ("bitsandbytes.optim.AdamW8bit", {}, F32),
    "torchao, 8-bit": ("torchao.optim.AdamW8bit", {}, F32),
    "Surefoot, 8-bit, split bf16": (
        "surefoot.torch.AdamW",
        {"state_dtype": "8bit", "rounding": "split"},
        BF16,
    ),
}


def bytes_in(value: object) -> int:
    if isinstance(value, dict):
        return bytes_in(list(value.values()))
    if isinstance(value, list | tuple):
        return sum(map(bytes_in, value))
    # A quantised tensor reports the size of what it stands for.
    if hasattr(value, "__tensor_flatten__"):
        return bytes_in([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def draw(names: list[str], columns: dict[str, list[float]]) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    colours = ["C0" if name.startswith("Surefoot") else "0.65" for name in names]
    for axes, (title, values) in zip(
        figure.subplots(1, 2, sharey=True), columns.items(), strict=True
    ):
        axes.bar_label(axes.barh(names, values, color=colours), fmt="%.3g", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.12 * max(values)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "surefoot"}):
        figure.savefig(PICTURE, metadata={"Date": None, "Creator": None})


def main() -> None:
    chosen = selection(__doc__, rounds=5)
    torch.set_num_threads(surefoot.info()["threads"])
    weights = {dtype: parameters(GPT2, dtype) for dtype in (F32, BF16)}
    optimizers = {}
    for name in filter(chosen.wants, CONTENDERS):
        path, options, dtype = CONTENDERS[name]
        module, _, cls = path.rpartition(".")
        optimizers[name] = getattr(importlib.import_module(module), cls)(weights[dtype], **options)

    # Some peers drop or overwrite the gradients, so each turn begins by putting them back.
    grads = {param: param.grad.clone() for params in weights.values() for param in params}
    given = {param: param.grad for param in grads}

    def restore() -> None:
        for param, grad in grads.items():
            param.grad = given[param].copy_(grad)

    turns = [turn for it in optimizers.values() for turn in (restore, it.step)]
    seconds = medians(chosen.rounds, *turns)[1::2]
    count = sum(param.numel() for param in weights[F32])
    sizes = [bytes_in([list(it.state), it.state]) / count for it in optimizers.values()]
    print("\n| AdamW | Milliseconds a step | Bytes of weight and state |\n|---|---|---|")
    for name, time, size in zip(optimizers, seconds, sizes, strict=True):
        print(f"| {name} | {1e3 * time:.0f} | {size:.1f} |")
    if not chosen.pattern:
        speeds = [count / time / 1e9 for time in seconds]
        columns = {
            "Billions of parameters a second\n(more is better)": [round(it, 2) for it in speeds],
            "Bytes of weight and state\n(fewer is better)": [round(it, 1) for it in sizes],
        }
        draw(list(optimizers), columns)


if __name__ == "__main__":
    main()

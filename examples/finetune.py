"""Fine-tunes a Hugging Face causal language model on a text file, with a guarded Surefoot step.

    python examples/finetune.py shakespeare.txt --steps 200

It needs `transformers` and `accelerate`. A run that was stopped goes on exactly with `--resume`.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import surefoot
import surefoot.torch as optim
from surefoot.transformers import SurefootCallback


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


class LeanTrainer(Trainer):
    """Steps during the backward pass, so that no gradient is kept."""

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # accelerate has wrapped the optimizer.
        with self.optimizer.optimizer.in_backward():
            return super().training_step(*args, **kwargs)


def peak_bytes(device: torch.device) -> int:
    """Of PyTorch's tensors on a GPU, or else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", default="finetuned", help="for checkpoints and the result")
    parser.add_argument("--steps", type=positive, default=200, help="steps in all")
    parser.add_argument("--save-steps", type=positive, default=100, help="steps per checkpoint")
    parser.add_argument("--batch", type=positive, default=4, help="sequences per step")
    parser.add_argument("--context", type=positive, default=128, help="tokens per sequence")
    parser.add_argument("--lr", type=float, default=1e-4, help="the first learning rate")
    parser.add_argument("--bf16", action="store_true", help="weights and moments in bfloat16")
    parser.add_argument("--state-dtype", choices=["float32", "bfloat16", "8bit"], help="of moments")
    parser.add_argument(
        "--lean",
        action="store_true",
        help="five bytes a parameter: split bfloat16 weights, 8-bit moments, and steps during the "
        "backward pass, which rule out clipping",
    )
    parser.add_argument(
        "--resume", nargs="?", const=True, help="from a checkpoint's folder, or from the latest"
    )
    args = parser.parse_args()

    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < args.context:
        parser.error(f"{args.text} has {len(tokens)} tokens, fewer than --context {args.context}")
    sequences = tokens.unfold(0, args.context, args.context)

    set_seed(0)
    dtype = torch.bfloat16 if args.bf16 or args.lean else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    # Weights that are mapped from a file can be misaligned, which would cost a copy per step.
    for param in model.parameters():
        param.data = param.data.clone()
    if args.context > (limit := getattr(model.config, "max_position_embeddings", args.context)):
        parser.error(f"--context is {args.context}, but the model takes at most {limit} tokens")

    options = {"lr": args.lr, "state_dtype": args.state_dtype or ("8bit" if args.lean else dtype)}
    options |= {"rounding": "split"} if args.lean else {"guard": surefoot.Guard(max_norm=1.0)}
    trainer = (LeanTrainer if args.lean else Trainer)(
        model,
        TrainingArguments(
            args.output,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch,
            weight_decay=0.01,
            # The guard clips, so Trainer must not.
            max_grad_norm=0,
            logging_steps=10,
            save_steps=args.save_steps,
            dataloader_pin_memory=False,
            # Trainer would choose an Apple GPU, for which Surefoot has no kernels.
            use_cpu=not torch.cuda.is_available(),
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in sequences],
        processing_class=tokenizer,
        data_collator=torch.utils.data.default_collate,
        optimizer_cls_and_kwargs=(optim.AdamW, options),
        callbacks=[SurefootCallback()],
    )
    trainer.train(resume_from_checkpoint=args.resume)
    print(f"peak memory: {peak_bytes(trainer.args.device) / 2**20:,.0f} MiB")
    trainer.save_model()


if __name__ == "__main__":
    main()

"""Trains a small byte-level transformer under FSDP2 with Muon, and resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/fsdp.py --checkpoints run
torchrun --standalone --nproc-per-node 3 examples/fsdp.py --checkpoints run --steps 200
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import surefoot
import surefoot.torch as optim

WIDTH, CONTEXT, BATCH, SAVE_EVERY = 96, 64, 8, 50


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: Tensor) -> Tensor:
        x = self.bytes(text) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def state(model: nn.Module, optimizer: optim.Muon) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}


def resume(folder: Path, model: nn.Module, optimizer: optim.Muon) -> int:
    """Loads the latest checkpoint that was finished, which its metadata shows. Returns its step."""
    step = max((int(path.parent.name) for path in folder.glob("[0-9]*/.metadata")), default=0)
    if step:
        saved = state(model, optimizer)
        checkpoint.load(saved, checkpoint_id=folder / str(step))
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, default=Path(__file__), help="a file to learn")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save in and resume from")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if not options.text.is_file() or options.text.stat().st_size <= CONTEXT:
        parser.error(f"{options.text} must be a file of more than {CONTEXT} bytes")
    text = torch.frombuffer(bytearray(options.text.read_bytes()), dtype=torch.uint8)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, mesh = distributed.get_rank(), init_device_mesh(device, (distributed.get_world_size(),))
    torch.manual_seed(0)
    model = Model()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)

    # Nothing here mentions ranks: the parameters say how they are sharded.
    guard = surefoot.Guard(max_norm=1.0)
    optimizer = optim.Muon.for_model(model, lr=0.02, adamw_lr=3e-3, guard=guard)

    done = resume(options.checkpoints, model, optimizer) if options.checkpoints else 0
    windows = text.unfold(0, CONTEXT + 1, 1)
    for step in range(done + 1, options.steps + 1):
        torch.manual_seed(step * mesh.size() + rank)
        batch = windows[torch.randint(len(windows), (BATCH,))].to(device, torch.long)
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step % 10 == 0 or step == options.steps):
            norm = optimizer.last_step.grad_norm
            print(f"step {step}: loss {loss.item():.3f}, gradient norm {norm:.3f}")
        if options.checkpoints and (step % SAVE_EVERY == 0 or step == options.steps):
            checkpoint.save(state(model, optimizer), checkpoint_id=options.checkpoints / str(step))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()

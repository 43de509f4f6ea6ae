"""A run that is saved on some ranks goes on exactly on any others."""

import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import Shard

import surefoot.torch as optim
from ranks import LOOPBACK, SHAPES, launch, on_ranks, sharded, soap, train
from support import assert_same, weights
from surefoot import Guard

EXAMPLE = Path(__file__).parents[2] / "examples/fsdp.py"
METHODS = {"adamw": optim.AdamW, "soap": soap, "muon": optim.Muon, "kron": optim.Kron}
CASES = [(name, dtype) for name in METHODS for dtype in (torch.float32, torch.bfloat16)]
for _name in ("adamw", "muon"):
    METHODS[f"lean-{_name}"] = partial(METHODS[_name], state_dtype="8bit", rounding="split")
    CASES.append((f"lean-{_name}", torch.bfloat16))


def build(name, dtype, layout):
    params = sharded(dtype) if layout == "shards" else weights(dtype, SHAPES)
    group = distributed.group.WORLD if layout == "replicas" else None
    model = nn.ParameterList(params)
    return model, METHODS[name](params, guard=Guard(max_norm=None), process_group=group)


def uninterrupted(name, dtype):
    return train(build(name, dtype, "alone")[1], range(7))


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def begin(folder, layout, cases=CASES):
    for name, dtype in cases:
        model, optimizer = build(name, dtype, layout)
        train(optimizer, range(4))
        checkpoint.save(state_of(model, optimizer), checkpoint_id=folder / f"{name}-{dtype}")
    return optimizer


def finish(folder, layouts, cases=CASES):
    for (name, dtype), layout in [(case, layout) for case in cases for layout in layouts]:
        model, optimizer = build(name, dtype, layout)
        state = state_of(model, optimizer)
        checkpoint.load(state, checkpoint_id=folder / f"{name}-{dtype}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_same(train(optimizer, range(4, 7)), uninterrupted(name, dtype))


def test_saved_on_two_ranks_and_resumed_on_three(tmp_path):
    on_ranks(2, begin, tmp_path, "shards")
    on_ranks(3, finish, tmp_path, ["shards"])


def test_replicas_that_share_matrices_resume_in_any_layout(tmp_path):
    on_ranks(3, begin, tmp_path, "replicas", CASES[2:4])
    on_ranks(2, finish, tmp_path, ["shards", "replicas", "alone"], CASES[2:4])


def other_forms():
    for options in (
        StateDictOptions(full_state_dict=True),
        StateDictOptions(flatten_optimizer_state_dict=True),
    ):
        for make in (optim.Adafactor, soap):
            model = nn.ParameterList(sharded())
            first = make(model.parameters())
            train(first, range(4))
            saved = get_optimizer_state_dict(model, first, options=options)
            twin = nn.ParameterList(sharded())
            second = make(twin.parameters())
            set_optimizer_state_dict(twin, second, saved, options=options)
            twin.load_state_dict(model.state_dict())
            assert_same(train(second, range(4, 7)), train(first, range(4, 7)))

    alone = soap(weights(shapes=SHAPES))
    train(alone, range(4))
    together = soap(sharded())
    train(together, range(4))
    together.state.clear()
    together.load_state_dict(alone.state_dict())
    assert_same(train(together, range(4, 7)), train(alone, range(4, 7)))

    by_rows = optim.AdamW(sharded())
    train(by_rows, range(2))
    for params in (sharded(placements=[Shard(1)]), weights(shapes=SHAPES)):
        train(other := optim.AdamW(params, guard=Guard(max_norm=None)), range(2))
        other.state.clear()
        other.load_state_dict(by_rows.state_dict())
        assert_same(train(other, [2]), train(optim.AdamW(weights(shapes=SHAPES)), range(3)))


def one_file(path):
    def saved_by_the_first(optimizer):
        train(optimizer, range(4))
        saved = optimizer.state_dict()
        distributed.barrier()
        if distributed.get_rank() == 0:
            torch.save(saved, path)
        distributed.barrier()
        return torch.load(path)

    _, replica = build("soap", torch.float32, "replicas")
    replica.load_state_dict(saved_by_the_first(replica))
    assert_same(train(replica, range(4, 7)), uninterrupted("soap", torch.float32))

    shard = optim.AdamW(sharded(shapes=[(4, 4)]))
    saved = saved_by_the_first(shard)
    if distributed.get_rank() == 1:
        with pytest.raises(ValueError, match="another rank's shard"):
            shard.load_state_dict(saved)


def test_the_first_ranks_file_serves_replicas_but_not_shards(tmp_path):
    on_ranks(2, one_file, tmp_path / "state.pt")


def test_whole_and_flattened_state_dicts():
    on_ranks(2, other_forms)


def die(folder):
    optimizer = begin(folder, "shards", CASES[2:3])
    distributed.barrier()
    if distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="peer"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="load a checkpoint"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="load a checkpoint"):
        optimizer.state_dict()


def test_a_killed_rank_is_an_error_and_the_checkpoint_still_loads(tmp_path):
    assert launch(3, die, tmp_path) == [0, -signal.SIGKILL, 0]
    on_ranks(2, finish, tmp_path, ["shards"], CASES[2:3])


@pytest.mark.skipif(sys.platform == "win32", reason="its loopback interface has no such name")
def test_the_example_learns_and_resumes_under_torchrun(tmp_path):
    def losses(ranks, steps):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", EXAMPLE]
        command += [f"--steps={steps}", f"--checkpoints={tmp_path}"]
        # On the CPU, since two ranks cannot share one GPU.
        environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
        output = subprocess.check_output(command, text=True, env=environment)
        return {int(it[1]): float(it[2]) for it in re.finditer(r"step (\d+): loss (\S+),", output)}

    assert list(losses(2, 10)) == [10]
    [(step, loss)] = losses(1, 20).items()
    assert step == 20
    assert loss < 3.2

"""The PyTorch front on the stand-ins. `scripts/test cuda-driver` runs this in a process of its own,
and with it the checks of `scripts/gpu-check`, which compare every method with the CPU."""

import copy
import os
import subprocess
import sys
import warnings

import pytest
import stand_in
import torch
from stand_in import counter
from torch import nn

import surefoot
import surefoot.torch as optim

stand_in.install()


def model_on(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3)).to(device)


def backward(model, is_bad=False):
    model.zero_grad()
    inputs = torch.linspace(-1, 1, 40).view(5, 8) * (torch.nan if is_bad else 1)
    model(inputs.to(model[0].weight.device)).square().mean().backward()


def assert_equal(found, expected):
    for ours, theirs in zip(found.parameters(), expected.parameters(), strict=True):
        assert torch.equal(ours.cpu(), theirs.cpu())


def test_a_guarded_step_waits_for_nothing():
    model = model_on("cuda")
    optimizer = optim.AdamW(model.parameters(), guard=surefoot.Guard(max_norm=0.1))
    for _ in range(3):
        backward(model)
        before = counter("waits").value, counter("launches").value
        optimizer.step()
    assert counter("waits").value == before[0]
    assert 0 < counter("launches").value - before[1] <= 5
    assert counter("finished_launches").value == before[1]
    assert optimizer.last_step.grad_norm > 0


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize(
    "read",
    [
        lambda optimizer: None,
        lambda optimizer: optimizer.state_dict()["param_groups"][0]["guard_counters"],
        lambda optimizer: optimizer.last_step.skipped,
        lambda optimizer: float(optimizer.state_dict()["state"][0]["step"]),
        lambda optimizer: float(next(iter(optimizer.state.values()))["step"]),
        lambda optimizer: float(next(iter(copy.deepcopy(optimizer).state.values()))["step"]),
    ],
)
def test_whatever_is_read_after_a_skip_is_as_on_the_cpu(read):
    models, seen = [model_on("cpu"), model_on("cuda")], [[], []]
    for model, values in zip(models, seen, strict=True):
        optimizer = optim.NAdam(model.parameters(), guard=surefoot.Guard(max_norm=0.1))
        for step in range(7):
            backward(model, is_bad=step in (2, 3, 5))
            optimizer.step()
            values.append(read(optimizer))
    assert seen[1] == seen[0]
    assert_equal(*models)


def test_a_late_warning_that_raises_costs_no_step():
    model = model_on("cuda")
    optimizer = optim.AdamW(model.parameters(), guard=surefoot.Guard())
    for is_bad in (False, True):
        backward(model, is_bad)
        optimizer.step()
    backward(model)
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning, match="skipped"):  # noqa: PT012
        warnings.simplefilter("error")
        optimizer.step()
    assert optimizer.state[model[0].weight]["step"] == 2


def test_a_wrapper_that_copies_the_groups_loses_no_skip():
    model = model_on("cuda")
    optimizer = optim.AdamW(model.parameters(), guard=surefoot.Guard(loss_scale="dynamic"))
    start, outer = optimizer.loss_scale, dict(optimizer.param_groups[0])
    for step in range(5):
        optimizer.scale(model[0].weight.sum() * (torch.nan if step else 1)).backward()
        optimizer.param_groups[0].update(outer)
        optimizer.step()
        outer.update(optimizer.param_groups[0])
    optimizer.state_dict()
    assert outer["guard_counters"]["loss_scale"] == start / 16


def test_a_refused_capture_leaves_the_optimizer_whole(monkeypatch):
    model = model_on("cuda")
    optimizer = optim.AdamW(model.parameters(), guard=surefoot.Guard())
    backward(model)
    optimizer.step()
    optimizer.step()
    waits = counter("waits").value
    with monkeypatch.context() as patch:
        patch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: True)
        with pytest.raises(RuntimeError, match="CUDA graph"):
            optimizer.step()
    assert counter("waits").value == waits
    optimizer.step()


def test_steps_in_backward_are_those_of_the_cpu():
    models = [model_on("cpu"), model_on("cuda:1")]
    for model in models:
        optimizer = optim.AdamW(model.parameters())
        for _ in range(2):
            with optimizer.in_backward():
                backward(model)
            optimizer.step()
    assert_equal(*models)


def test_kfac_observes_without_waiting():
    model = model_on("cuda")
    optimizer = optim.KFAC(model, damping=0.1)
    for _ in range(2):
        waits, products = counter("waits").value, counter("products").value
        backward(model)
        assert counter("waits").value == waits
        assert counter("products").value > products
        optimizer.step()


def test_scratch_is_torchs_and_a_lack_of_it_is_torchs_error():
    expected, model = model_on("cuda"), model_on("cuda")
    for each in (expected, model):
        optimizer = optim.SOAP(each.parameters())
        for _ in range(2):
            backward(each)
            # A new stream has no scratch yet.
            with stand_in.on_stream(stand_in.Stream()):
                if each is model:
                    counter("torch_is_full").value = 1
                    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\."):
                        optimizer.step()
                    counter("torch_is_full").value = 0
                optimizer.step()
            stand_in.synchronize()
    assert_equal(model, expected)
    assert counter("live_allocations").value == 0


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        ("cuda = '12.8'", "stepped"),
        ("cuda = '13.0'", "Cublas lacks"),
        ("cuda, torch.version.hip = None, '6.4'", "built for AMD's ROCm"),
    ],
)
def test_the_libraries_are_those_of_torchs_build(tmp_path, build, expected):
    for name in ("libcuda.so.1", "libcublas.so.12"):
        (tmp_path / name).symlink_to(stand_in.FOLDER / "all.so")
    empty = ["cc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "libcublas.so.13"]
    subprocess.run(empty, check=True)
    (script := tmp_path / "step.py").write_text(f"""
import torch, surefoot.torch
torch.version.{build}
weight = torch.nn.Parameter(torch.ones(4, 4, device="cuda"))
weight.grad = weight.detach().clone()
surefoot.torch.Muon([weight]).step()
print("stepped")
""")
    environment = os.environ | {"SUREFOOT_STAND_INS": str(tmp_path)}
    command = [sys.executable, stand_in.__file__, script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert expected in result.stdout + result.stderr

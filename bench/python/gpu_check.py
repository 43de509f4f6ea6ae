"""What only a real GPU can show: the CPU's bits, streams, odd layouts and resume."""

import argparse
import copy
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor, nn

import surefoot
import surefoot.torch as optim

Make = Callable[..., optim.Optimizer]

PARSER = argparse.ArgumentParser(description=__doc__)
PARSER.add_argument("pattern", nargs="?", default="", help="a part of the names of checks to run")
PARSER.add_argument("--small", action="store_true", help="use sizes that an emulator can take")
CHOSEN = PARSER.parse_args()

MATRIX_METHODS = ("Muon", "NorMuon", "SOAPMuon", "SOAP", "Shampoo", "Kron", "Stiefel")
NOT_ELEMENT_WISE = (*MATRIX_METHODS, "KFAC")
ELEMENT_WISE: list[Make] = [
    partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    partial(optim.RMSprop, momentum=0.5, centered=True),
    partial(optim.QHAdamW, nus=(0.7, 0.9)),
    *(getattr(optim, name) for name in optim._classes.__all__ if name not in NOT_ELEMENT_WISE),
]
MATRIX: list[Make] = [getattr(optim, name) for name in MATRIX_METHODS]
PRECISIONS: list[tuple[torch.dtype, dict[str, Any]]] = [
    (torch.float32, {}),
    (torch.float64, {}),
    (torch.bfloat16, {"state_dtype": torch.bfloat16}),
    (torch.float16, {"rounding": "master"}),
    (torch.bfloat16, {"rounding": "split", "state_dtype": "8bit"}),
]
SHAPES = [(), (0,), (1023,), (2, 3, 5, 7), (16385,), (13, 21) if CHOSEN.small else (531, 1021)]
SQUARES = [(12, 12), (12, 12), (9,)] if CHOSEN.small else [(48, 48), (96, 96), (96, 96), (33,)]
GPUS = [f"cuda:{ordinal}" for ordinal in range(min(torch.cuda.device_count(), 2))]


def noise(shape: Iterable[int], seed: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed)).to(dtype)


class Run:
    """Seeded weights that take turns among some devices, and their guarded optimizer."""

    def __init__(
        self,
        make: Make,
        devices: list[str],
        shapes: list[Any] = SHAPES,
        dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> None:
        self.params = [
            nn.Parameter(noise(shape, index, dtype).to(devices[index % len(devices)]))
            for index, shape in enumerate(shapes)
        ]
        self.optimizer = make(self.params, **{"guard": surefoot.Guard(max_norm=50.0)} | options)
        self.reports: list[object] = []

    def step(self, *steps: int) -> "Run":
        for step in steps:
            for index, param in enumerate(self.params):
                param.grad = noise(param.shape, 100 * step + index, param.dtype).to(param.device)
            if step == 2:
                self.params[-1].grad.view(-1)[7] = torch.nan
            if isinstance(self.optimizer, optim.SparseAdam):
                for param in self.params:
                    param.grad = param.grad.to_sparse(1) if param.dim() == 2 else None
            self.optimizer.step()
            self.reports.append(self.optimizer.last_step)
        return self

    def tensors(self) -> list[Tensor]:
        state = [value for param in self.params for value in self.optimizer.state[param].values()]
        return [each.detach().cpu() for each in self.params + state if isinstance(each, Tensor)]


def assert_same_bits(found: list[Tensor], expected: list[Tensor], what: object) -> None:
    def bits(tensor: Tensor) -> Tensor:
        return tensor.detach().cpu().flatten().contiguous().view(torch.uint8)

    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(bits(ours), bits(theirs)), f"{what}: shape {tuple(ours.shape)} differs"


def every_rule_has_the_bits_of_the_cpu() -> None:
    for index, make in enumerate(ELEMENT_WISE):
        for dtype, options in [PRECISIONS[index % 5]] if CHOSEN.small else PRECISIONS:
            cpu, gpu = (
                Run(make, [device], dtype=dtype, **options).step(*range(1, 8))
                for device in ("cpu", "cuda")
            )
            assert gpu.reports == cpu.reports, (make, dtype)
            assert_same_bits(gpu.tensors(), cpu.tensors(), (make, dtype))


def tiny_and_huge_gradients_have_the_bits_of_the_cpu() -> None:
    results = []
    for device in ("cpu", "cuda"):
        param = nn.Parameter(torch.ones(25_003 if CHOSEN.small else 25_000_003, device=device))
        scales = torch.logspace(-44, 30, len(param), dtype=torch.float64)
        param.grad = (noise(param.shape, 1) * scales).float().to(device)
        optimizer = optim.AdamW([param], guard=surefoot.Guard(max_norm=1e35))
        for _ in range(3):
            optimizer.step()
        norm = torch.tensor(optimizer.last_step.grad_norm, dtype=torch.float64)
        results.append([param, optimizer.state[param]["exp_avg_sq"], norm])
    assert_same_bits(results[1], results[0], "AdamW")


def without_a_guard_a_nan_counts_as_zero_and_is_reported() -> None:
    for make in ELEMENT_WISE[:2] if CHOSEN.small else ELEMENT_WISE:
        cpu, gpu = (Run(make, [device], guard=None).step(1, 2, 3) for device in ("cpu", "cuda"))
        assert gpu.reports == cpu.reports, make
        assert_same_bits(gpu.tensors(), cpu.tensors(), make)


def a_tensor_of_more_than_2_to_the_32_elements_is_stepped_whole() -> None:
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        raise SkipTest("it needs 24 GiB of GPU memory")
    param = nn.Parameter(torch.ones(2**32 + 5, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.ones_like(param)
    optimizer = optim.SGD([param], lr=0.5, guard=surefoot.Guard(max_norm=1e9))
    optimizer.step()
    assert optimizer.last_step.grad_norm == (2**32 + 5) ** 0.5
    assert [bound.item() for bound in param.detach().aminmax()] == [0.5, 0.5]


def the_cpu_and_a_gpu_share_a_guard() -> None:
    mixed, cpu = (Run(optim.AdamW, devices).step(1, 2, 3) for devices in (["cuda", "cpu"], ["cpu"]))
    assert mixed.reports == cpu.reports
    assert_same_bits(mixed.tensors(), cpu.tensors(), "mixed")


def a_step_is_queued_on_the_current_stream_and_does_not_wait() -> None:
    shapes = [(64,)] * (10 if CHOSEN.small else 1000)
    for make, guard in [(optim.Lamb, None), (optim.AdamW, surefoot.Guard(max_norm=1.0))]:
        runs = [Run(make, [device], shapes, guard=guard) for device in ("cpu", "cuda")]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for run in runs:
                # Loading a kernel can wait, so each has run once before.
                torch._foreach_neg_([param.grad for param in run.step(1, 3).params])
                torch.cuda.synchronize()
                # The gradients change after a long wait, so a step elsewhere would come too soon.
                torch.cuda._sleep(2_000_000_000)
                torch._foreach_neg_([param.grad for param in run.params])
                run.optimizer.step()
            assert not stream.query(), f"{make} waited for the stream"
        stream.synchronize()
        assert_same_bits(runs[1].tensors(), runs[0].tensors(), make)


def every_method_runs_on_a_side_stream_and_two_gpus_if_there_are_two() -> None:
    for make in ELEMENT_WISE + MATRIX:
        new = partial(Run, make, shapes=SQUARES, dtype=torch.float64)
        expected = new(["cpu"]).step(1, 2, 3, 4).params
        with torch.cuda.stream(torch.cuda.Stream()):
            found = [param.cpu() for param in new(GPUS).step(1, 2, 3, 4).params]
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours - theirs).abs().max() <= (1e-9 if make in MATRIX else 0), make


def muon_in_half_width_is_stable_on_any_spectrum() -> None:
    rows, columns = (24, 40) if CHOSEN.small else (768, 3072)
    for ratio in (0.0, 0.5, 1.0):
        grad = noise([rows, rows], 1) * ratio ** torch.arange(rows) @ noise([rows, columns], 2)
        steps = []
        for is_half in (False, True):
            param = nn.Parameter(torch.zeros(rows, columns, device="cuda"))
            param.grad = grad.cuda()
            optim.Muon([param], lr=1.0, ns_half=is_half).step()
            steps.append(param.detach().cpu())
        full, half = steps
        assert abs((half * grad).sum() / (full * grad).sum() - 1) < 0.03, ratio
        assert torch.linalg.matrix_norm(half, 2) < 1.3, ratio


def a_lack_of_memory_is_torchs_error_and_changes_nothing() -> None:
    if CHOSEN.small:
        raise SkipTest("it needs PyTorch's own allocator")
    # A new stream has no scratch yet.
    with torch.cuda.stream(torch.cuda.Stream()):
        run = Run(optim.Muon, ["cuda"], [(4096, 4096)])
        (param,) = run.params
        param.grad, before = torch.ones_like(param), param.detach().cpu()
        torch.cuda.empty_cache()
        room = torch.cuda.memory_reserved() + 3 * param.nbytes // 2
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        try:
            run.optimizer.step()
            raise AssertionError("the scratch did not come from PyTorch")
        except torch.OutOfMemoryError:
            assert torch.equal(param.cpu(), before)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        run.optimizer.step()


def odd_layouts_have_the_bits_of_the_cpu() -> None:
    views: list[Callable[[Tensor], Tensor]] = [
        lambda flat: flat[: 37 * 190].view(37, 190),
        lambda flat: flat[1 : 1 + 37 * 190].view(37, 190),
        lambda flat: flat[: 37 * 190].view(190, 37).t(),
        lambda flat: flat[3 : 3 + 74 * 190].view(37, 380)[:, ::2],
    ]
    for dtype in (torch.float32, torch.bfloat16):
        for of_weight, of_grad in [(0, 1), (1, 2), (2, 2), (3, 0)]:
            buffers = [noise([15000], 1, dtype).to(device) for device in ("cpu", "cuda")]
            for buffer in buffers:
                param = nn.Parameter(views[of_weight](buffer))
                param.grad = views[of_grad](noise([15000], 2, dtype).to(buffer.device))
                optimizer = optim.AdamW([param], lr=0.01, guard=surefoot.Guard())
                optimizer.step()
                optimizer.step()
            assert_same_bits(buffers[1:], buffers[:1], (dtype, of_weight, of_grad))


def resume_is_exact() -> None:
    for make in [optim.AdamW, optim.Adafactor, *MATRIX]:
        new = partial(Run, make, ["cuda"], SQUARES, torch.bfloat16)
        steady, first, second = new().step(*range(1, 24)), new().step(*range(1, 9)), new()
        second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
        for param, saved in zip(second.params, first.params, strict=True):
            param.data.copy_(saved)
        assert_same_bits(second.step(*range(9, 24)).params, steady.params, make)


def matrix_methods_follow_the_cpu() -> None:
    for make in MATRIX:
        for dtype, tolerance in [(torch.float32, 2e-2), (torch.float64, 1e-8)]:
            start = Run(make, ["cpu"], SQUARES, dtype).params
            cpu, gpu = (
                Run(make, [to], SQUARES, dtype).step(*range(1, 15)) for to in ("cpu", "cuda")
            )
            for before, expected, found in zip(start, cpu.params, gpu.params, strict=True):
                error = (found.cpu() - expected).norm() / (expected - before).norm()
                assert error < tolerance, f"{make}, {dtype}: {error:.1e} of the distance moved"


def matrix_methods_descend_on_any_shape_and_rank() -> None:
    """A basis is arbitrary in a null space, so these runs need not follow the CPU's."""
    side = 6 if CHOSEN.small else 200
    for make, tf32 in product(MATRIX, (False, True)):
        torch.backends.cuda.matmul.allow_tf32 = tf32
        for rank in (1, side):
            run = Run(make, ["cuda"], [(side, 3 * side), (3 * side, side), (side, 4, 3)])
            for step in range(12):
                before = [param.detach().clone() for param in run.params]
                for param in run.params:
                    rows, columns = len(param), param[0].numel()
                    grad = noise([rows, rank], 1) @ noise([rank, columns], 2)
                    param.grad = grad.view(param.shape).cuda()
                run.optimizer.step()
                assert run.optimizer.last_step.fallbacks == 0, (make, rank, step)
            for param, old in zip(run.params, before, strict=True):
                assert ((old - param) * param.grad).sum() > 0, (make, rank, param.shape)
    torch.backends.cuda.matmul.allow_tf32 = False


def kfac_follows_the_cpu_and_resumes() -> None:
    def new(device: str, dtype: torch.dtype) -> tuple[nn.Module, optim.KFAC]:
        torch.manual_seed(0)
        # Factors below and above the largest side of the inverse kernel, and one in blocks.
        convolution = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten()]
        rest = [nn.Linear(288, 140), nn.LayerNorm(140), nn.Tanh(), nn.Linear(140, 5)]
        model = nn.Sequential(*convolution, *rest).to(device, dtype)
        return model, optim.KFAC(model, damping=0.1, block_size=200, guard=surefoot.Guard())

    def train(model: nn.Module, optimizer: optim.KFAC, steps: Iterable[int]) -> list[Tensor]:
        params = [*model.parameters()]
        for step in steps:
            optimizer.zero_grad()
            images = noise([32, 3, 8, 8], step).to(params[0]) * (torch.nan if step == 2 else 1)
            (model(images) - 1).square().mean().backward()
            optimizer.step()
            assert (optimizer.last_step.skipped, optimizer.last_step.fallbacks) == (step == 2, 0)
        return [param.detach().cpu().clone() for param in params]

    # PyTorch's own convolutions must repeat too, and not round to TF32.
    with torch.backends.cudnn.flags(enabled=False):
        for dtype, tolerance in [(torch.float32, 2e-2), (torch.float64, 1e-8)]:
            start = train(*new("cpu", dtype), [])
            cpu, gpu = (train(*new(to, dtype), range(14)) for to in ("cpu", "cuda"))
            for before, expected, found in zip(start, cpu, gpu, strict=True):
                error = (found - expected).norm() / (expected - before).norm()
                assert error < tolerance, f"{dtype}: {error:.1e} of the distance moved"

            first, second = new("cuda", dtype), new("cuda", dtype)
            train(*first, range(6))
            for target, source in zip(second, first, strict=True):
                target.load_state_dict(source.state_dict())
            assert_same_bits(train(*second, range(6, 14)), gpu, dtype)


def lbfgs_has_the_bits_of_the_cpu_and_resumes() -> None:
    def iterate(device: str, dtype: torch.dtype) -> Tensor:
        curvatures = noise([1003 if CHOSEN.small else 100_003], 0, dtype).abs()
        point = nn.Parameter(noise(curvatures.shape, 1, dtype).to(device))

        def on_the_cpu() -> Tensor:
            grad = curvatures * (at := point.detach().cpu())
            point.grad = grad.to(device)
            return grad.dot(at) / 2

        optim.LBFGS([point], history_size=10, max_iter=13).step(on_the_cpu)
        return point.detach()

    for dtype in (torch.float32, torch.float64):
        assert_same_bits([iterate("cuda", dtype)], [iterate("cpu", dtype)], dtype)

    x = nn.Parameter(torch.zeros(6 if CHOSEN.small else 50, dtype=torch.float64, device="cuda"))

    def rosenbrock() -> Tensor:
        x.grad = None
        loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
        loss.backward()
        return loss

    first, second = (optim.LBFGS([x], line_search_fn="strong_wolfe") for _ in range(2))
    first.step(rosenbrock)
    second.load_state_dict(first.state_dict())
    for _ in range(30):
        second.step(rosenbrock)
    assert (x - 1).abs().max() < 1e-3


def block_inverses_are_inverses_and_bad_blocks_are_named() -> None:
    for dtype, tolerance in [(torch.float32, 1e-5), (torch.float64, 1e-13)]:
        for n in (1, 3, 8, 13, 32, 33, 100, 128, 129):
            factors, eye = (
                noise([6 if CHOSEN.small else 37, n, n], n, dtype).cuda(),
                torch.eye(n).cuda(),
            )
            blocks = factors @ factors.mT / n
            product = optim.block_inverse(blocks, 0.5).double() @ (blocks + 0.5 * eye).double()
            assert (product - eye).abs().max() < tolerance, (dtype, n)
            blocks[5] = -eye
            message = ""
            try:
                optim.block_inverse(blocks, 0.5)
            except ValueError as error:
                message = str(error)
            assert "block 5 is singular" in message, (dtype, n, message)


CHECKS = [
    every_rule_has_the_bits_of_the_cpu,
    tiny_and_huge_gradients_have_the_bits_of_the_cpu,
    without_a_guard_a_nan_counts_as_zero_and_is_reported,
    a_tensor_of_more_than_2_to_the_32_elements_is_stepped_whole,
    the_cpu_and_a_gpu_share_a_guard,
    a_step_is_queued_on_the_current_stream_and_does_not_wait,
    every_method_runs_on_a_side_stream_and_two_gpus_if_there_are_two,
    muon_in_half_width_is_stable_on_any_spectrum,
    a_lack_of_memory_is_torchs_error_and_changes_nothing,
    odd_layouts_have_the_bits_of_the_cpu,
    resume_is_exact,
    matrix_methods_follow_the_cpu,
    matrix_methods_descend_on_any_shape_and_rank,
    kfac_follows_the_cpu_and_resumes,
    lbfgs_has_the_bits_of_the_cpu_and_resumes,
    block_inverses_are_inverses_and_bad_blocks_are_named,
]


def main() -> int:
    if not GPUS:
        sys.exit("PyTorch sees no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {surefoot.info()}")
    warnings.filterwarnings("ignore", ".*not finite")
    failed, checks = 0, [check for check in CHECKS if CHOSEN.pattern in check.__name__]
    for check in checks:
        start, outcome = time.perf_counter(), "ok"
        try:
            check()
        except SkipTest as reason:
            outcome = f"not run, as {reason}"
        except Exception:
            failed, outcome = failed + 1, "FAILED"
            traceback.print_exc(limit=-2)
        print(
            f"{outcome}: {check.__name__.replace('_', ' ')} ({time.perf_counter() - start:.0f} s)"
        )
    print(f"{failed} of {len(checks)} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

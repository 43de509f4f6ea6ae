"""Times the matrix methods on the four matrices of one GPT-2 block."""

import importlib
from collections.abc import Callable

import pytorch_optimizer
import torch

import surefoot.torch as optim
from _stopwatch import heading, medians, row, selection

Make = Callable[[list[torch.Tensor]], torch.optim.Optimizer]
Step = Callable[[], object]

PERIOD = 10
BLOCK_SIZE = 512


def block(width: int) -> list[torch.Tensor]:
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).mul_(0.02).requires_grad_() for shape in shapes]


def stepper(make: Make, width: int) -> Step:
    """Steps on a cycle of random gradients, which gives the covariances full rank."""
    params = block(width)
    optimizer = make(params)
    grads = [[torch.randn_like(param) * 1e-2 for param in params] for _ in range(5)]

    def step() -> None:
        grads.append(grads.pop(0))
        for param, grad in zip(params, grads[0], strict=True):
            param.grad = grad
        optimizer.step()

    # SOAP's periods count from its second step.
    step()
    return step


class MuonInF32(torch.optim.Optimizer):
    """`torch.optim.Muon` without its cast to bf16, which few CPUs multiply in hardware."""

    def __init__(self, params: list[torch.Tensor]) -> None:
        super().__init__(params, {})
        self.buffers = {param: torch.zeros_like(param) for param in params}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for param, buffer in self.buffers.items():
            assert param.grad is not None
            rows, columns = param.shape
            x = param.grad.lerp(buffer.lerp_(param.grad, 0.05), 0.95)
            x = self.precondition(param, x)
            x = x.T if rows > columns else x
            x.div_(x.norm().clamp(min=1e-7))
            for _ in range(5):
                gram = x @ x.T
                polynomial = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
                x = torch.addmm(x, polynomial, x, beta=3.4445)
            rate = 1e-3 * max(1, rows / columns) ** 0.5
            param.mul_(1 - 1e-4).add_(x.T if rows > columns else x, alpha=-rate)

    def precondition(self, param: torch.Tensor, momentum: torch.Tensor) -> torch.Tensor:
        return momentum


class SoapMuonInF32(MuonInF32):
    """The maths of `SOAPMuon`, with a refresh in every fifth step."""

    def precondition(self, param: torch.Tensor, momentum: torch.Tensor) -> torch.Tensor:
        state, sides = self.state[param], (param.grad, param.grad.T)
        if not state:
            grams = [0.1 * it @ it.T for it in sides]
            bases = [torch.linalg.eigh(it).eigenvectors.flip(1) for it in grams]
            state.update(step=1, grams=grams, bases=bases, square=torch.zeros_like(param))
            return momentum
        state["step"] += 1
        for gram, side in zip(state["grams"], sides, strict=True):
            gram.addmm_(side, side.T, beta=0.9, alpha=0.1)
        left, right = state["bases"]
        rotated = left.T @ momentum @ right
        state["square"].mul_(0.9).addcmul_(rotated, rotated, value=0.1)
        direction = left @ rotated.div_(state["square"].sqrt().add_(1e-8)) @ right.T
        for axis in range(2 if state["step"] % 5 == 0 else 0):
            image = state["grams"][axis] @ state["bases"][axis]
            order = (image * state["bases"][axis]).sum(0).argsort(descending=True)
            state["bases"][axis] = torch.linalg.qr(image[:, order]).Q
            state["square"] = state["square"].index_select(axis, order)
        return direction


def heavyball_soap(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    optimizer = importlib.import_module("heavyball").SOAP(params, precondition_frequency=PERIOD)

    # It overwrites the gradients.
    def copy_gradients(*_: object) -> None:
        for param in params:
            param.grad = param.grad.clone()

    optimizer.register_step_pre_hook(copy_gradients)
    return optimizer


def their_shampoo(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    # Of its two ways to find the roots, the SVD is the faster on a CPU.
    return pytorch_optimizer.ScalableShampoo(
        params,
        start_preconditioning_step=1,
        preconditioning_compute_steps=PERIOD,
        block_size=BLOCK_SIZE,
        use_svd=True,
    )


# The work, its width, the steps in a turn, ours, the peer's name, the peer, and the target.
ROWS: list[tuple[str, int, int, Make, str, Make, float | None]] = [
    ("Muon, width 768", 768, 1, optim.Muon, "the same in f32 torch", MuonInF32, 3),
    ("SOAPMuon, width 384", 384, PERIOD, optim.SOAPMuon, "the same in f32 torch", SoapMuonInF32, 2),
    # Without bf16 instructions, torch would take minutes at the full width.
    ("Muon as shipped, width 192", 192, 1, optim.Muon, "torch.optim.Muon", torch.optim.Muon, None),
    (
        "SOAP, width 384",
        384,
        PERIOD,
        lambda params: optim.SOAP(params, precondition_frequency=PERIOD),
        "pytorch_optimizer",
        lambda params: pytorch_optimizer.SOAP(params, precondition_frequency=PERIOD),
        2,
    ),
    (
        "SOAP against HeavyBall, width 384",
        384,
        PERIOD,
        lambda params: optim.SOAP(params, precondition_frequency=PERIOD),
        "HeavyBall",
        heavyball_soap,
        None,
    ),
    (
        "Shampoo, width 384",
        384,
        PERIOD,
        lambda params: optim.Shampoo(
            params, precondition_frequency=PERIOD, precondition_warmup=0, block_size=BLOCK_SIZE
        ),
        "pytorch_optimizer",
        their_shampoo,
        1.3,
    ),
    (
        "Kron, width 384",
        384,
        PERIOD,
        lambda params: optim.Kron(params, precondition_frequency=PERIOD, precondition_warmup=0),
        "pytorch_optimizer",
        lambda params: pytorch_optimizer.Kron(
            params, pre_conditioner_update_probability=1 / PERIOD
        ),
        1.3,
    ),
    (
        "Kron in its warm-up, width 384",
        384,
        1,
        optim.Kron,
        "pytorch_optimizer",
        lambda params: pytorch_optimizer.Kron(params, pre_conditioner_update_probability=1.0),
        1.3,
    ),
]


def main() -> None:
    chosen = selection(__doc__, rounds=3)
    heading(f"Matrix methods: one step, as the mean over a refresh period of {PERIOD}")
    for work, width, calls, ours, peer, theirs, target in ROWS:
        if chosen.wants(work):
            steps = stepper(ours, width), stepper(theirs, width)
            our_time, their_time = medians(chosen.rounds, *steps, calls=calls)
            row(work, our_time, peer, their_time, target)


if __name__ == "__main__":
    main()

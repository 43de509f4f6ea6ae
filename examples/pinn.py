"""A physics-informed network: Adam to get close, then a quasi-Newton method to get precise.

It solves u'' = -pi^2 sin(pi x) on [-1, 1] with u(-1) = u(1) = 0, whose solution is sin(pi x).
SSBroyden and PyTorch's L-BFGS both go on from Adam's result, with the same number of evaluations.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import surefoot.torch as optim

EVALUATIONS = 2000


def derivative(u: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def closure(model: nn.Module, x: Tensor) -> Tensor:
    model.zero_grad()
    u = model(x)
    residual = derivative(derivative(u, x), x) + torch.pi**2 * torch.sin(torch.pi * x)
    loss: Tensor = residual.square().mean() + u[[0, -1]].square().mean()
    torch.autograd.backward(loss, inputs=list(model.parameters()))
    return loss.detach()


def report(stage: str, model: nn.Module, x: Tensor) -> None:
    error = (model(x) - torch.sin(torch.pi * x)).abs().max().item()
    print(f"{stage:17} loss {closure(model, x).item():.1e}, largest error {error:.1e}")


def main() -> None:
    torch.manual_seed(0)
    # These methods can use more digits than float32 has.
    layers = nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    start = nn.Sequential(*layers).double()
    x = torch.linspace(-1, 1, 64, dtype=torch.float64).unsqueeze(1).requires_grad_()

    adam = optim.Adam(start.parameters(), lr=1e-2)
    for _ in range(300):
        adam.step(partial(closure, start, x))
    report("Adam", start, x)

    contenders: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "torch.optim.LBFGS": partial(torch.optim.LBFGS, line_search_fn="strong_wolfe"),
        "SSBroyden": optim.SSBroyden,
    }
    for name, make in contenders.items():
        model = copy.deepcopy(start)
        budget = {"max_iter": EVALUATIONS, "max_eval": EVALUATIONS}
        optimizer = make(model.parameters(), tolerance_grad=0, tolerance_change=0, **budget)
        optimizer.step(partial(closure, model, x))  # type: ignore[arg-type, unused-ignore]
        report(name, model, x)


if __name__ == "__main__":
    main()

"""A physics-informed network: Adam to get close, then L-BFGS to get precise.

It solves u'' = -pi^2 sin(pi x) on [-1, 1] with u(-1) = u(1) = 0, whose solution is sin(pi x).
"""

import torch
from torch import nn

import surefoot.torch as optim


def derivative(u: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def main() -> None:
    torch.manual_seed(0)
    # L-BFGS can use more digits than float32 has.
    torch.set_default_dtype(torch.float64)
    model = nn.Sequential(
        nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    )
    x = torch.linspace(-1, 1, 64).unsqueeze(1).requires_grad_()

    def closure() -> torch.Tensor:
        model.zero_grad()
        u = model(x)
        residual = derivative(derivative(u, x), x) + torch.pi**2 * torch.sin(torch.pi * x)
        loss = residual.square().mean() + u[[0, -1]].square().mean()
        torch.autograd.backward(loss, inputs=list(model.parameters()))
        return loss.detach()

    def report(stage: str) -> None:
        error = (model(x) - torch.sin(torch.pi * x)).abs().max().item()
        print(f"{stage:7} loss {closure().item():.1e}, largest error {error:.1e}")

    adam = optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(300):
        adam.step(closure)
    report("Adam")

    lbfgs = optim.LBFGS(
        model.parameters(), max_iter=500, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )
    lbfgs.step(closure)
    report("L-BFGS")
    print(lbfgs.last_step)


if __name__ == "__main__":
    main()

"""K-FAC is indifferent to the scale of the loss, and to how a batch reaches it."""

import pytest
import torch
from torch import nn

import surefoot
import surefoot.torch as optim
from kfac_support import FACTORS, after, assert_close, loss_of, mlp, noise, train, usual


def fit(scale_at, guard=None, steps=60):
    """The loss after training with the defaults, on that loss times `scale_at(step)`."""
    model, x = mlp(), noise(64, 5)
    targets, optimizer = (x @ noise(5, 3, seed=1)).sin(), optim.KFAC(model, guard=guard)
    for step in range(steps):
        optimizer.zero_grad()
        (scale_at(step) * (loss := (model(x) - targets).square().mean())).backward()
        optimizer.step()
    return loss.item()


@pytest.mark.parametrize("scale", [256, 2**-20, 2**30])
def test_any_scale_of_the_loss_gives_the_same_run(scale):
    assert fit(lambda _: scale) == pytest.approx(fit(lambda _: 1), rel=1e-6)


@pytest.mark.parametrize("at", [0, 1, 15])
def test_a_run_recovers_from_one_huge_loss(at):
    guard = surefoot.Guard(max_norm=1.0)
    assert fit(lambda step: 1e8 if step == at else 1, guard) < 1.2 * fit(lambda _: 1, guard)


def test_chunks_of_a_batch_count_as_the_batch():
    def in_chunks(model, _):
        loss_of(torch.cat([model(chunk) for chunk in noise(8, 5).split(3)])).backward()

    assert_close(after(in_chunks), after(usual))


def test_observations_follow_a_clip_of_the_gradients():
    def factors(clips):
        train(model := mlp(), optimizer := optim.KFAC(model), range(3))
        optimizer.zero_grad()
        (loss_of(model(noise(8, 5))) * (1e6 if clips else 1)).backward()
        if clips:
            for param in model.parameters():
                param.grad /= 1e6
        optimizer.step()
        return [optimizer.state[model[2].weight][name] for name in FACTORS]

    assert_close(factors(clips=True), factors(clips=False))


@pytest.mark.parametrize("block_size", [2, None])
def test_block_size_cannot_change_in_mid_run(block_size):
    model = nn.Sequential(nn.Linear(5, 6)).double()
    before = train(model, optimizer := optim.KFAC(model, block_size=4), range(2))
    optimizer.param_groups[0]["block_size"] = block_size
    with pytest.raises(ValueError, match="block_size"):
        train(model, optimizer, [2])
    assert_close([*model.parameters()], before["weights"])

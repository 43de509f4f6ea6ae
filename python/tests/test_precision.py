"""Half-width weights and state, and the ends of the range of floats."""

import pytest
import torch
from torch import bfloat16, float16, float32, nn

import surefoot.torch as optim
from support import assert_same, every_method, parameter, run, weights


def test_a_zero_gradient_leaves_an_f16_weight():
    weight = parameter([1.0], [0.0], float16)
    optim.Adam([weight]).step()
    assert weight.item() == 1


@pytest.mark.parametrize(
    ("rounding", "mean"), [("stochastic", 0.9), ("master", 0.9), ("nearest", 1)]
)
def test_small_updates_add_up_unless_rounded_to_nearest(rounding, mean):
    weight = parameter([1.0] * 4096, [1.0] * 4096, bfloat16)
    optimizer = optim.Adam([weight], lr=1e-3, rounding=rounding)
    for _ in range(100):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(mean, abs=2e-3)


def test_decay_comes_first():
    weight = parameter([1.0], [1.0])
    optim.AdamW([weight], lr=0.5, weight_decay=1).step()
    assert weight.item() == pytest.approx(0, abs=1e-6)


@every_method
def test_no_state_becomes_subnormal(make):
    optimizer = make([weight := parameter([1.0], [1.0])])
    if isinstance(optimizer, optim.Sophia):
        optimizer.update_hessian()
    optimizer.step()
    weight.grad.zero_()
    for _ in range(2000):
        optimizer.step()
    for slot in filter(torch.is_tensor, optimizer.state[weight].values()):
        assert not 0 < abs(slot.item()) < torch.finfo(float32).tiny


@every_method
def test_a_huge_gradient_leaves_finite_weights(make):
    optimizer = make([weight := parameter([1.0], [1e20])])
    optimizer.step()
    weight.grad.fill_(1)
    optimizer.step()
    assert weight.isfinite().all()


def test_a_bf16_weight_takes_an_f32_gradient():
    weight = parameter([1.0], [0.0], bfloat16)
    weight.grad.data = torch.tensor([1 + 2.0**-20])
    optimizer = optim.SGD([weight], lr=0.5, momentum=0.9, rounding="nearest")
    optimizer.step()
    assert weight.item() == 0.5
    assert optimizer.state[weight]["momentum_buffer"].item() == 1 + 2.0**-20


@every_method
@pytest.mark.parametrize("dtype", [bfloat16, float16])
def test_a_master_copy_follows_f32(make, dtype):
    narrow = weights(dtype)
    wide = [nn.Parameter(param.detach().float()) for param in narrow]
    ours, reference = make(narrow, rounding="master"), make(wide)
    for step in range(5):
        run(ours, [step])
        for param, source in zip(wide, narrow, strict=True):
            param.grad = source.grad.float()
        reference.step()
    assert_same([ours.state[param]["master"] for param in narrow], wide)
    assert_same(narrow, [param.to(dtype) for param in wide])


def test_a_master_copy_gives_way_to_the_user():
    weight = parameter([1.0, 1.0], [1.0, 1.0], bfloat16)
    optimizer = optim.SGD([weight], lr=0.25, rounding="master")
    optimizer.step()
    weight.data[0] = 8
    optimizer.step()
    assert weight.tolist() == [7.75, 0.5]


@every_method
def test_bits_follow_the_seed_and_not_the_global_one(make):
    def trained(global_seed, seed):
        torch.manual_seed(global_seed)
        params = weights(bfloat16, [(40, 25)])
        return run(make(params, state_dtype=bfloat16, seed=seed), range(3))[0]

    assert_same(trained(1, seed=7), trained(2, seed=7))
    assert not torch.equal(trained(1, seed=7), trained(1, seed=8))


def test_each_group_has_its_own_state_dtype():
    narrow, wide = weights(bfloat16)[:2]
    optimizer = optim.AdamW([{"params": [narrow], "state_dtype": bfloat16}, {"params": [wide]}])
    run(optimizer, [0])
    assert [entry["exp_avg"].dtype for entry in optimizer.state.values()] == [bfloat16, float32]


def test_f64_weights_refuse_bf16_state():
    with pytest.raises(TypeError, match="f64 weight"):
        run(optim.AdamW(weights(torch.float64), state_dtype=bfloat16), [0])


def final_loss(dtype, **options):
    """Fits a small network to noisy targets, at a rate whose steps bf16 mostly cannot hold."""
    torch.manual_seed(0)
    inputs = torch.randn(512, 8)
    targets = (inputs @ torch.randn(8, 4) / 3).sin() + 0.3 * torch.randn(512, 4)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)).to(dtype)
    optimizer = optim.AdamW(model.parameters(), lr=4e-4, **options)
    for _ in range(1000):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs.to(dtype)).float(), targets)
        loss.backward()
        optimizer.step()
    return loss.item()


def test_pure_bf16_trains_like_f32():
    reference = final_loss(float32)
    assert final_loss(bfloat16, state_dtype=bfloat16) == pytest.approx(reference, rel=0.02)
    assert final_loss(bfloat16, state_dtype=bfloat16, rounding="nearest") > 1.02 * reference

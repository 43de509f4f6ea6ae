"""K-FAC against an explicit Kronecker solve and curvlinops, and its replicas."""

import copy
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import surefoot
import surefoot.torch as optim
from kfac_support import (
    DAMPING,
    PLAIN,
    after,
    assert_close,
    conv1d,
    explicit_step,
    loss_of,
    mlp,
    noise,
    seeded,
    train,
    usual,
)
from ranks import on_ranks, sharded
from support import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("error:KFAC")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (partial(nn.Linear, 5, 3), (5,)),
        (partial(nn.Linear, 5, 3), (8, 5)),
        (partial(nn.Linear, 5, 3), (2, 3, 4, 5)),
        (conv1d, (2, 4, 5)),
        (partial(nn.Conv2d, 2, 3, (2, 3), (2, 1), (1, 2), (1, 2)), (4, 2, 5, 6)),
        (partial(nn.Conv2d, 2, 3, 2, padding="same"), (2, 5, 6)),
        (partial(nn.Conv2d, 2, 3, 3, padding=1, padding_mode="reflect"), (2, 2, 4, 4)),
    ],
)
def test_a_step_is_the_explicit_kronecker_solve(make, shape):
    layer, x = seeded(make), noise(*shape)
    is_conv, transposed = isinstance(layer, nn.Conv2d), make is conv1d

    def joint():
        weight = layer.weight.T if transposed else layer.weight.flatten(1)
        return torch.cat([weight, layer.bias[:, None]], 1).detach()

    def rows(output):
        return (output.movedim(-3, -1) if is_conv else output).reshape(-1, 3)

    # Whatever the layer, a row of inputs is the derivative of its first output by the weight.
    def first_outputs(weight):
        return rows(torch.func.functional_call(layer, {"weight": weight}, x))[:, 0]

    jacobian = torch.autograd.functional.jacobian(first_outputs, layer.weight)
    inputs = jacobian[:, :, 0] if transposed else jacobian[:, 0].flatten(1)

    before, optimizer = joint(), optim.KFAC(layer, **PLAIN)
    output = layer(x)
    output.retain_grad()
    loss_of(output).backward()
    optimizer.step()
    examples = x.shape[:-3].numel() if is_conv else len(inputs)
    assert_close(before - joint(), explicit_step(inputs, rows(output.grad), examples))


@pytest.mark.parametrize("kind", ["mlp", "sequence", "convolution"])
def test_a_step_is_that_of_curvlinops(kind, monkeypatch):
    # One of its imports compiles a solver that is not used here, by a decorator that is gone.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    from curvlinops import KFACInverseLinearOperator, KFACLinearOperator

    def convolutional():
        conv = nn.Conv2d(2, 4, 3, stride=2, padding=1)
        return nn.Sequential(conv, nn.Tanh(), nn.Flatten(), nn.Linear(36, 3, bias=False))

    class ClassesFirst(nn.Module):
        def forward(self, logits):
            return logits.mT

    model, x = {
        "mlp": (mlp(), noise(12, 5)),
        "sequence": (mlp().append(ClassesFirst()), noise(12, 4, 5)),
        "convolution": (seeded(convolutional), noise(12, 2, 6, 6)),
    }[kind]
    labels, criterion = noise(*model(x).shape).argmax(1), nn.CrossEntropyLoss()
    params = [*model.parameters()]
    twin = copy.deepcopy(model)
    found = after(lambda *_: criterion(twin(x), labels).backward(), twin, **PLAIN)
    unit = found["state"][0]["loss_unit"]
    fisher = KFACLinearOperator(
        model,
        criterion,
        params,
        [(x, labels)],
        fisher_type="empirical",
        separate_weight_and_bias=False,
        check_deterministic=False,
    )
    # In that unit the curvature is smaller by its square, and the gradient by the unit itself.
    damping = DAMPING * unit**2
    inverse = KFACInverseLinearOperator(fisher, damping=damping, use_heuristic_damping=True)
    directions = inverse @ [*torch.autograd.grad(unit * criterion(model(x), labels), params)]
    expected = [(param - it).detach() for param, it in zip(params, directions, strict=True)]
    assert_close(found["weights"], expected)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (partial(nn.Linear, 5, 3), (8, 5)),
        (partial(nn.Linear, 5, 3), (2, 4, 5)),
        (partial(nn.Linear, 5, 3, bias=False), (2, 4, 5)),
        (conv1d, (2, 4, 5)),
        (partial(nn.Conv2d, 2, 3, 2), (2, 4, 5)),
    ],
)
def test_an_in_place_relu_gives_the_same_factors(make, shape):
    def run(inplace):
        model = nn.Sequential(seeded(make), nn.ReLU(inplace))
        return train(model, optim.KFAC(model), range(2), shape)

    found = run(True)
    assert found["state"][0]["observations"] == 2
    assert_same(found, run(False))


def test_a_layer_that_is_never_called_takes_adamw_and_is_named_once():
    class Bypassing(nn.Sequential):
        def forward(self, x):
            return functional.linear(self[0](x), self[2].weight, self[2].bias)

    model, twin = Bypassing(*mlp()), Bypassing(*mlp())
    with pytest.warns(UserWarning, match='"2"') as caught:
        train(model, optimizer := optim.KFAC(model), [0])
    assert len(caught) == 1
    train(twin, optim.AdamW(twin.parameters(), weight_decay=0), [0])
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours, theirs) == name.startswith("2"), name
    train(model, optimizer, [1])
    train(twin, optim.KFAC(twin, exclude=[twin[2]]), [1])


def test_attentions_output_layer_takes_adamw_without_a_warning():
    model = seeded(lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0))
    train(model, optimizer := optim.KFAC(model), [0], (3, 2, 4))
    assert "input_factor" not in optimizer.state[model.self_attn.out_proj.weight]
    assert "input_factor" in optimizer.state[model.linear1.weight]


def test_only_plain_layers_with_weights_of_their_own_get_factors():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict(
        dict(
            table=nn.Embedding(4, 4),
            tied=nn.Linear(4, 4),
            doubled=Doubled(4, 4),
            grouped=nn.Conv2d(4, 4, 1, groups=2),
            normed=nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            plain=nn.Linear(4, 4),
            frozen_bias=nn.Linear(4, 4),
        )
    )
    model.tied.weight = model.table.weight
    model.frozen_bias.bias.requires_grad_(False)
    optimizer, x = optim.KFAC(model), torch.arange(16).view(4, 4) % 4
    for module in model.values():
        x = module(x)
    loss_of(x).backward()
    optimizer.step()
    entries = ((name, optimizer.state.get(param, {})) for name, param in model.named_parameters())
    sides = {name: it["input_factor"].shape[-1] for name, it in entries if "input_factor" in it}
    assert sides == {"plain.weight": 5, "frozen_bias.weight": 4}


def test_activations_whose_squares_overflow_skip_the_step_and_leave_no_trace():
    model = mlp(torch.float32)
    optimizer = optim.KFAC(model, guard=surefoot.Guard(max_norm=1e30))
    before = train(model, optimizer, [0])
    optimizer.zero_grad()
    (model[0](torch.full((8, 5), 1e20)).mean() * 1e-20).backward()
    optimizer.step()
    assert optimizer.last_step.skipped
    assert optimizer.last_step.nonfinite == ["0.weight"]
    assert_same(snapshot(optimizer), before)
    twin = mlp(torch.float32)
    assert_same(train(model, optimizer, [1]), train(twin, optim.KFAC(twin), [0, 1]))


def test_a_failed_inverse_raises_the_damping_and_says_so():
    model = nn.Sequential(nn.Linear(8, 8, bias=False))
    optimizer = optim.KFAC(model, damping=1e-20)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    assert optimizer.last_step.fallbacks == 2
    assert optimizer.last_step.raised_damping == {"0": pytest.approx(1e-18, rel=1e-9, abs=0)}
    assert model[0].weight.isfinite().all()


def test_groups_have_their_own_options_and_a_schedule_reaches_adamw():
    def run(factor, lr, adamw_lr):
        model = mlp().append(nn.LayerNorm(3, dtype=torch.float64))
        groups = [dict(params=[*model[2:].parameters()], weight_decay=0.1)]
        optimizer = optim.KFAC(model, lr, adamw_lr=adamw_lr, params=groups)
        optimizer.add_param_group(dict(params=[*model[0].parameters()], block_size=3))
        optim.lr_scheduler.LambdaLR(optimizer, lambda _: factor)
        found = train(model, optimizer, range(2))
        assert optimizer.state[model[0].weight]["input_factor"].shape == (2, 3, 3)
        return found

    assert_same(run(0.25, 0.5, 0.01), run(1.0, 0.125, 0.0025))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = mlp(), nn.ModuleList(nn.Linear(3, 2) for _ in range(2))

    def forward(self, x, head):
        return self.heads[head](self.trunk(x))


def as_a_replica():
    rank, count = distributed.get_rank(), distributed.get_world_size()
    for is_wrapped_first in (True, False):
        model = mlp()
        early = None if is_wrapped_first else optim.KFAC(model)
        wrapped = DistributedDataParallel(model)
        optimizer = early or optim.KFAC(wrapped)
        loss_of(wrapped(noise(12, 5).chunk(count)[rank])).backward()
        optimizer.step()
        whole = partial(after, process_group=distributed.new_subgroups(1)[0])
        assert_close(snapshot(optimizer), whole(lambda it, _: loss_of(it(noise(12, 5))).backward()))

    # Each rank runs another head, and one of them meets a NaN.
    wrapped = DistributedDataParallel(seeded(Branches), find_unused_parameters=True)
    optimizer = optim.KFAC(wrapped)
    for step in range(3):
        optimizer.zero_grad()
        x = noise(4, 5, seed=10 * step + rank) * (torch.nan if step == rank == 1 else 1)
        loss_of(wrapped(x, rank % 2)).backward()
        optimizer.step()
        assert optimizer.last_step.skipped == (step == 1)
    everyone = [None] * count
    distributed.all_gather_object(everyone, snapshot(optimizer))
    assert_same(everyone[rank], everyone[0])

    with pytest.raises(TypeError, match="process group cannot be copied"):
        copy.deepcopy(optimizer)
    with pytest.warns(UserWarning, match="this rank's data alone"):
        after(usual)
    model.register_parameter("cut", sharded()[0])
    with pytest.raises(TypeError, match='"cut" is sharded'):
        optim.KFAC(model)


def test_replicas_share_their_factors():
    on_ranks(3, as_a_replica)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="model must be a module"):
        optim.KFAC(mlp().parameters())
    with pytest.raises(ValueError, match="no Linear"):
        optim.KFAC(nn.LayerNorm(3))
    with pytest.raises(ValueError, match="own modules"):
        optim.KFAC(mlp(), exclude=[nn.Linear(1, 1)])
    model = mlp()
    for option in ("damping", "kl_clip", "block_size", "factor_frequency"):
        with pytest.raises(ValueError, match=option):
            optim.KFAC(model, **{option: 0})
    assert not any(module._forward_hooks for module in model.modules())


def test_the_defaults_keep_a_solved_regression_solved():
    model, x = seeded(lambda: nn.Linear(5, 3)), noise(64, 5)
    optimizer, losses = optim.KFAC(model), []
    for _ in range(500):
        optimizer.zero_grad()
        (loss := functional.mse_loss(model(x), x @ noise(5, 3, seed=1) / 3)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert max(losses[400:]) < 1e-4

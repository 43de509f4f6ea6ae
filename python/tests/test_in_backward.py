"""Steps that are taken during the backward pass."""

import copy
import signal

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import surefoot.torch as optim
from ranks import on_ranks
from support import FAMILY, assert_same, maker
from surefoot import Guard

METHODS = [
    *(pytest.param(maker(cls), id=cls.__name__) for cls in FAMILY if cls is not optim.Prodigy),
    *(
        optim.Muon,
        optim.NorMuon,
        optim.SOAPMuon,
        optim.SOAP,
        optim.Shampoo,
        optim.Kron,
        optim.Stiefel,
    ),
]
TOKENS = torch.arange(12).view(3, 4) % 7


class Tied(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 8))
        self.head.weight = self.embedding.weight
        self.call = lambda block, x: block(x)
        self.to(dtype)

    def forward(self, shift=0):
        x = self.embedding((TOKENS + shift) % 7)
        return self.head(self.call(self.block, self.call(self.block, x))).square().mean()


def train(model, optimizer, is_in_backward, micro_batches=1):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(4):
        for earlier in range(1, micro_batches):
            optimizer.scale(model(step + earlier)).backward()
        if is_in_backward:
            with optimizer.in_backward():
                optimizer.scale(model(step)).backward()
        else:
            optimizer.scale(model(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    saved = optimizer.state_dict()
    counters = saved["param_groups"][0].get("guard_counters")
    return list(model.parameters()), saved["state"], counters, optimizer.last_step.grad_norm


def assert_ordinary(make, build=Tied, **options):
    models = [build(), build()]
    assert_same(*(train(it, make(it), it is models[0], **options) for it in models))


@pytest.mark.parametrize("make", METHODS)
def test_it_gives_the_bits_of_an_ordinary_step(make):
    assert_ordinary(lambda model: make(model.parameters()))
    lean = {"state_dtype": "8bit", "rounding": "split"}
    assert_ordinary(
        lambda it: make(it.parameters(), **lean), lambda: Tied(torch.bfloat16), micro_batches=3
    )


def test_routed_groups_and_a_guard_that_only_raises():
    guard = Guard(max_norm=None, nonfinite="raise", loss_scale=64)
    assert_ordinary(lambda model: optim.Muon.for_model(model, guard=guard))


def test_each_gradient_is_freed_before_the_next_is_computed():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(5)))
    optimizer, held = optim.AdamW(model.parameters()), []
    for param in model.parameters():
        param.register_hook(lambda _: held.extend(it.grad for it in model.parameters()))
    before = copy.deepcopy(model)
    with optimizer.in_backward():
        model(torch.ones(4)).sum().backward()
    assert held == [None] * 25
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


def checkpointed(use_reentrant):
    model = Tied()
    model.call = lambda block, x: checkpoint(block, x, use_reentrant=use_reentrant)
    return model


def test_checkpointing():
    assert_ordinary(lambda model: optim.AdamW(model.parameters()), lambda: checkpointed(False))


def test_weights_that_share_memory_wait_for_the_step():
    def build():
        model = Tied()
        model.block[3].weight.data = model.block[0].weight.data
        model.head.weight = nn.Parameter(model.embedding.weight.data)
        return model

    assert_ordinary(lambda model: optim.AdamW(model.parameters()), build)


def assert_refused(model, backward, reason, make=optim.AdamW):
    optimizer, before = make(model.parameters()), copy.deepcopy(list(model.parameters()))
    with pytest.raises((RuntimeError, ValueError), match=reason), optimizer.in_backward():
        backward()
    assert_same(list(model.parameters()), before)
    assert not optimizer.state


def test_what_could_give_a_partial_or_scaled_gradient_is_refused():
    model, scaler = Tied(), torch.amp.GradScaler("cpu", init_scale=1000)
    for guard in (Guard(), Guard(max_norm=None)):
        assert_refused(
            model, None, "all gradients", lambda it, guard=guard: optim.AdamW(it, guard=guard)
        )
    assert_refused(model, None, "all layers", lambda _: optim.KFAC(nn.Linear(2, 2)))
    assert_refused(model, lambda: model().backward(create_graph=True), "create_graph")
    assert_refused(model, (scaler.scale(model()) / 4).backward, "GradScaler")
    assert_refused(model, lambda: torch.autograd.backward([scaler.scale(model())]), "GradScaler")
    with torch.autograd.graph.save_on_cpu():
        offloaded = scaler.scale(model())
    assert_refused(model, offloaded.backward, "GradScaler")
    assert_refused(reentrant := checkpointed(True), reentrant().backward, "use_reentrant=False")


def test_another_factor_is_no_loss_scale():
    scaler = torch.amp.GradScaler("cpu", init_scale=2)
    scaler.scale(torch.ones(()))
    optimizer = optim.AdamW((model := Tied()).parameters())
    with optimizer.in_backward():
        (model() * torch.tensor(2.0)).backward()
    assert len(optimizer.state) == len(list(model.parameters()))


def wrapped():
    model = DistributedDataParallel(Tied())
    assert_refused(model, model().backward, "torch.distributed")
    sharded = fully_shard(nn.Linear(4, 4))
    assert_refused(sharded, None, "torch.distributed")


def test_distributed_jobs_are_refused():
    on_ranks(2, wrapped)


class Nested(torch.autograd.Function):
    """Runs a backward pass of its own, under a name that says nothing of that."""

    @staticmethod
    def forward(context, block, x):
        context.block, context.x = block, x.detach().requires_grad_()
        return block(x)

    @staticmethod
    def backward(context, grad):
        with torch.enable_grad():
            context.block(context.x).backward(grad)
        return None, context.x.grad


def test_gradients_from_a_nested_pass_wait_for_the_step():
    def build():
        model = Tied()
        model.call = Nested.apply
        return model

    assert_ordinary(lambda model: optim.AdamW(model.parameters()), build)


def test_an_error_says_what_has_moved_and_ends_the_step():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    optimizer = optim.SGD(model.named_parameters(), momentum=0.9)
    hidden = model[0](torch.ones(2))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught, optimizer.in_backward():
        model[1](hidden).sum().backward()
    assert caught.value.__notes__ == ['These parameters have moved: "1.weight".']
    with optimizer.in_backward():
        model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert [optimizer.state[it]["step"] for it in model.parameters()] == [1, 2]


def test_a_step_has_one_block_and_ends_with_its_backward_pass():
    optimizer = optim.AdamW((model := Tied()).named_parameters())
    with optimizer.in_backward():
        model().backward()
    with pytest.raises(RuntimeError, match="step"), optimizer.in_backward():
        pass
    with pytest.raises(RuntimeError, match="its own step"):
        optim.step_together(optimizer)
    model().backward()
    with pytest.raises(RuntimeError, match="more gradient"):
        optimizer.step()
    with optimizer.in_backward():
        model().backward()
        with pytest.raises(RuntimeError, match="one backward pass"):
            model().backward()
    optimizer.step()
    assert {int(entry["step"]) for entry in optimizer.state.values()} == {2}


def test_a_load_ends_the_step_and_options_are_read_when_backward_starts():
    optimizer = optim.SGD((model := Tied()).parameters())
    with optimizer.in_backward():
        model().backward()
    optimizer.load_state_dict(optimizer.state_dict())
    before = copy.deepcopy(list(model.parameters()))
    with optimizer.in_backward():
        optimizer.param_groups[0]["lr"] = 0.0
        model().backward()
    optimizer.step()
    assert_same(list(model.parameters()), before)


def test_the_report_covers_the_whole_step():
    optimizer = optim.SGD((model := nn.Linear(2, 1)).named_parameters())
    with optimizer.in_backward():
        model(torch.tensor([1.0, torch.nan])).backward(torch.ones(1))
    with pytest.warns(RuntimeWarning, match="weight"):
        optimizer.step()
    assert (optimizer.last_step.nonfinite, optimizer.last_step.skipped) == (["weight"], False)


def test_a_signal_waits_until_every_parameter_has_moved():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    optimizer = optim.AdamW(model.parameters())
    model[0].weight.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt), optimizer.in_backward():
        model(torch.ones(3)).sum().backward()
    assert [int(optimizer.state[it]["step"]) for it in model.parameters()] == [1] * 4

"""What the rest of PyTorch expects of an optimizer, in real runs."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import surefoot.torch as optim
from support import assert_same, every_method, parameter, run, set_grads, weights
from surefoot import Guard


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def loss_of(model, step):
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
    return (model(inputs) - inputs[:, :2]).square().mean()


def assert_like_torch(train):
    """`train(module)` gives the same with `surefoot.torch` as with `torch.optim`."""
    torch.testing.assert_close(train(optim), train(torch.optim))


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda it: lr_scheduler.OneCycleLR(it, max_lr=[0.05, 0.01], total_steps=20),
        lambda it: lr_scheduler.CosineAnnealingLR(it, T_max=10),
        lambda it: lr_scheduler.LambdaLR(it, lambda step: step / 10),
    ],
    ids=["one_cycle", "cosine", "from_zero"],
)
@pytest.mark.filterwarnings("error")
def test_schedulers(name, schedule):
    def train(module):
        first, *rest = params = weights()
        optimizer = getattr(module, name)([{"params": [first]}, {"params": rest}], lr=0.01)
        scheduler = schedule(optimizer)
        for step in range(19):
            run(optimizer, [step])
            scheduler.step()
        return params

    assert_like_torch(train)


def test_grad_scaler():
    def train(module):
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**24)
        optimizer = module.AdamW(model.parameters(), lr=0.01)
        assert not hasattr(optimizer, "_step_supports_amp_scaling")
        for step in range(16):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, step)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        steps = int(optimizer.state[model[0].weight]["step"])
        assert 0 < steps < 16
        return steps, scaler.get_scale(), list(model.parameters())

    torch.testing.assert_close(train(optim), train(torch.optim), rtol=0, atol=1e-4)


def test_closures():
    def train(module):
        model = network()
        optimizer = module.Adam(model.parameters(), lr=0.01)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, 0)).backward()
            return loss

        with torch.no_grad():
            return [optimizer.step(closure) for _ in range(5)], list(model.parameters())

    assert_like_torch(train)


def test_a_group_added_in_mid_run_with_keys_of_its_own():
    def train(module):
        first, *rest = weights()
        optimizer = module.AdamW([first])
        run(optimizer, range(3))
        optimizer.add_param_group({"params": rest, "lr": 0.1, "tag": "late"})
        optimizer.load_state_dict(optimizer.state_dict())
        assert optimizer.param_groups[1]["tag"] == "late"
        return run(optimizer, range(3, 6))

    assert_like_torch(train)


def test_parameters_swapped_after_construction():
    optimizer = optim.AdamW(weights())
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["params"] = swapped = weights()
    run(optimizer, range(2))
    assert_same(swapped, run(optim.AdamW(weights()), range(2)))


def test_a_backward_pass_through_stale_weights_is_refused():
    optimizer = optim.SGD([weight := parameter([2.0], [1.0])])
    loss = (weight * weight).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_global_hooks_and_the_profiler_see_a_step():
    optimizer, seen = optim.SGD([parameter([2.0], [1.0])]), []
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda it, *_: seen.append(it)):
            optimizer.step()
    assert seen == [optimizer] * 2
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]


def test_a_compiled_function_steps_outside_its_graph():
    def train(wrap):
        model = network()
        optimizer = optim.AdamW(model.parameters(), lr=0.01, guard=Guard(0.1))

        @wrap
        def step(inputs):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            step(torch.ones(4))
        return list(model.parameters()), optimizer.last_step.clip

    assert_same(train(torch.compile(backend="eager")), train(lambda it: it))


@every_method
def test_the_thread_count_changes_no_bit(make):
    def trained(threads):
        torch.set_num_threads(threads)
        return run(make(weights(shapes=[(500, 400), (70_000,)]), guard=Guard()), range(2))

    try:
        assert_same(trained(3), trained(1))
    finally:
        torch.set_num_threads(1)


def test_steps_from_several_threads_take_turns():
    def make():
        set_grads(params := weights(shapes=[(300, 300)]), 0)
        return optim.Adam(params, guard=Guard())

    shared, alone = make(), make()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: shared.step(), range(40)))
    for _ in range(40):
        alone.step()
    assert_same(shared.param_groups[0]["params"], alone.param_groups[0]["params"])


@pytest.fixture
def _one_rank(tmp_path):
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
def test_gradients_that_are_views_of_ddp_buckets():
    def train(module):
        model = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
        optimizer = module.AdamW(model.parameters(), lr=0.01)
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
        return list(model.parameters())

    assert_like_torch(train)


@every_method
@pytest.mark.usefixtures("_one_rank")
def test_distributed_checkpoint_resumes_exactly(make, tmp_path):
    def start():
        model = network()
        return model, make(model.named_parameters(), guard=Guard(loss_scale="dynamic"))

    def train(model, optimizer, steps):
        for step in steps:
            optimizer.scale(loss_of(model, step)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return list(model.parameters()), optimizer.param_groups[0]["guard_counters"]

    def contents(pair):
        return dict(zip(["model", "optimizer"], get_state_dict(*pair), strict=True))

    original, resumed = start(), start()
    train(*original, range(3))
    dcp.save(contents(original), checkpoint_id=tmp_path)

    # This takes a step with zero gradients and no rate, to learn what state there is.
    untouched = copy.deepcopy(resumed[0].state_dict())
    loaded = contents(resumed)
    assert_same(loaded["model"], untouched)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    assert_same(train(*resumed, range(3, 6)), train(*original, range(3, 6)))

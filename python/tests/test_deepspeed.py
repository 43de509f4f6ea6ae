"""Real DeepSpeed engines on the CPU, against plain runs on the same gradients."""

import functools
import gc
import importlib.util
import logging
import os

import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close

import surefoot.torch as optim
from ranks import assert_replicated, on_ranks, soap
from support import assert_same, randoms
from surefoot import Guard

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "loss_scale": 4}}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
BUCKETS = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}


def zero(stage, **options):
    return {"zero_optimization": {"stage": stage} | BUCKETS | options}


# Stage 3 cuts the first group in two, and keeps only the biases gathered.
STAGE_3 = zero(3, sub_group_size=10, stage3_param_persistence_threshold=8)
# Without ZeRO, DeepSpeed 0.20 divides the gradients by a scale that it never put into the loss.
SHAPED = {"f32": {}, "bf16": BF16, "fp16": {"fp16": {"enabled": True, "loss_scale": 1}}}
FLAT = {
    "BF16_Optimizer": BF16 | zero(1) | {"data_types": {"grad_accum_dtype": "fp32"}},
    "stage 1": zero(1),
    "stage 2": BF16 | zero(2),
    "stage 2, offloaded": FP16 | zero(2, **OFFLOAD),
    "stage 3": BF16 | STAGE_3,
    "stage 3, offloaded": zero(3, **OFFLOAD),
}


@functools.cache
def library():
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(distributed.get_rank()))
    import deepspeed

    # Otherwise it builds an all-reduce in C++, loads Inductor, and wants f16 arithmetic.
    deepspeed.ops.__compatible_ops__.clear()
    deepspeed.runtime.compiler.compile = lambda: lambda function: function
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # It collects garbage whenever it logs its memory.
    gc.freeze()
    return deepspeed


class Layer(nn.Linear):
    """Its gradients are its inputs, whatever the precision."""

    def forward(self, grads):
        self.seen = [it.detach().clone() for it in self.parameters()]
        return sum((it * grad).sum() for it, grad in zip(self.parameters(), grads, strict=True))


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(Layer(3, 3).requires_grad_(False), Layer(7, 5), Layer(5, 3))
        for param, values in zip(self.parameters(), self.eighths(1000), strict=True):
            param.data = values

    @staticmethod
    def eighths(seed):
        """Values that every dtype holds, adds and halves exactly."""
        shapes = [(3, 3), (3,), (5, 7), (5,), (3, 5), (3,)]
        return [(it * 8).round() / 8 for it in randoms(seed, shapes=shapes)]

    def forward(self, seed):
        grads = self.eighths(seed)
        return sum(layer(grads[2 * at : 2 * at + 2]) for at, layer in enumerate(self))

    def groups(self):
        named = list(self.named_parameters())
        return [{"params": named[::2]}, {"params": named[1::2], "lr": 0.03}]


def start(config, make, model=None, as_callable=False):
    model = Model() if model is None else model
    config = config | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": config.get("gradient_clipping", 0.0),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = (lambda _: make(model.groups())) if as_callable else make(model.groups())
    engine, *_ = library().initialize(model=model, optimizer=optimizer, config=config)
    return engine, engine.basic_optimizer


def backward(engine, step, factor=1.0):
    engine.backward(engine(10 * step + distributed.get_rank()) * factor)


def train(engine, steps):
    for step in steps:
        backward(engine, step)
        engine.step()


def plain_backward(model, step):
    model.zero_grad()
    ranks = range(distributed.get_world_size())
    (sum(model(10 * step + rank) for rank in ranks) / len(ranks)).backward()


def train_plain(model, optimizer, steps):
    for step in steps:
        plain_backward(model, step)
        optimizer.step()


def assert_agree(engine, model):
    """Compares the weights that a forward pass gets."""
    with torch.no_grad():
        engine(0)
    seen = [weight for layer in engine.module for weight in layer.seen]
    assert_same(seen, [it.detach().to(seen[0].dtype) for it in model.parameters()])


def compare(config, make, **options):
    engine, optimizer = start(config, make, **options)
    alone = make((model := Model()).groups())
    train(engine, range(3))
    train_plain(model, alone, range(3))
    assert_agree(engine, model)
    assert_close(optimizer.last_step.grad_norm, alone.last_step.grad_norm, rtol=1e-12, atol=0)
    return engine, optimizer, model, alone


def refused(config, make, match, **options):
    with pytest.raises(ValueError, match=match):
        train(start(config, make, **options)[0], [0])


def with_options(make, **options):
    return functools.partial(make, lr=0.1, **options)


def schedule_free_through_a_checkpoint(config, folder):
    make = with_options(optim.AdamWScheduleFree, weight_decay=0.1)
    engine, optimizer, model, alone = compare(config, make, as_callable=True)
    for it in (optimizer, alone):
        it.train()
        it.eval()
    assert_agree(engine, model)
    engine.save_checkpoint(folder)
    alone.train()
    optimizer.train()
    assert_agree(engine, model)
    engine, optimizer = start(config, make)
    engine.load_checkpoint(folder)
    optimizer.train()
    assert_agree(engine, model)
    train(engine, [3])
    train_plain(model, alone, [3])
    assert_agree(engine, model)


def one_guard_through_a_checkpoint(config, folder):
    make = with_options(optim.SGD, momentum=0.9, guard=Guard())
    engine, optimizer, model, alone = compare(config, make)
    assert optimizer.last_step.clip < 0.5
    # DeepSpeed skips such a step itself, or else leaves it to the guard.
    backward(engine, 0, torch.nan if distributed.get_rank() == 0 else 1.0)
    engine.step()
    assert optimizer.last_step.skipped == engine.was_step_applied()
    engine.save_checkpoint(folder)
    engine, optimizer = start(config, make)
    engine.load_checkpoint(folder)
    train(engine, [3])
    optimizer.guard = alone.guard = None
    train(engine, [4])
    optimizer.guard = alone.guard = Guard(0.5)
    train(engine, [5])
    for step, guard in [(3, Guard()), (4, None), (5, Guard(0.5))]:
        alone.guard = guard
        train_plain(model, alone, [step])
    assert_agree(engine, model)


def one_estimate_and_an_average(config):
    engine, optimizer, model, alone = compare(
        config, with_options(optim.Prodigy, d0=1.0, average=0.5)
    )
    assert optimizer.param_groups[0]["d"] == alone.param_groups[0]["d"]
    with optimizer.averaged(), alone.averaged():
        assert_agree(engine, model)
    assert_agree(engine, model)


def methods_that_need_shapes(config, folder):
    for make in (optim.Lamb, optim.MARS, optim.Adafactor, optim.Muon, soap):
        compare(config, with_options(make, guard=Guard()))
    shared = with_options(optim.Muon, process_group=distributed.group.WORLD)
    engine, _, model, alone = compare(config, shared)
    engine.save_checkpoint(folder)
    engine, _ = start(config, shared)
    engine.load_checkpoint(folder)
    train(engine, [3])
    train_plain(model, alone, [3])
    assert_agree(engine, model)


def hessians(config):
    engine, optimizer, model, alone = compare(config, with_options(optim.Sophia))
    backward(engine, 3)
    plain_backward(model, 3)
    for it in (optimizer, alone):
        it.update_hessian(factor=100)
    engine.step()
    alone.step()
    assert_agree(engine, model)


def kfac(config):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    config = config | {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    engine, *_ = library().initialize(model=model, optimizer=optim.KFAC(model), config=config)
    for step in range(2):
        [inputs] = randoms(10 * step + distributed.get_rank(), shapes=[(6, 4)])
        engine.backward(engine(inputs).square().mean())
        engine.step()
    return engine


def refusals():
    for config in FLAT.values():
        refused(config, optim.Muon, "shapes that DeepSpeed's .* use ZeRO stage 0")
    for make in (optim.Lamb, optim.MARS, optim.Adafactor, optim.Shampoo):
        refused(zero(1), make, "shapes that DeepSpeed's", as_callable=True)
    refused(zero(2), optim.Sophia, "update_hessian needs .* DeepSpeed's")
    refused({}, with_options(optim.SGD, guard=Guard(loss_scale=8)), "DeepSpeed .* loss_scale")
    for config in (BF16, zero(1)):
        with pytest.raises(ValueError, match=r"KFAC needs .* DeepSpeed's"):
            kfac(config)

    # AdamW's group comes first, and must not be stepped before Muon's is refused.
    def mixed(groups):
        return optim.Muon([groups[1] | {"use_muon": False}, groups[0]])

    engine, optimizer = start(zero(2), mixed)
    with pytest.raises(ValueError, match="shapes that DeepSpeed's"):
        train(engine, [0])
    assert not any(optimizer.state.values())


def fused():
    """`initialize` keeps this wrapper for DeepSpeed's own Adam, but it can be made by hand."""
    engine, _ = start(BF16, optim.SGD)
    wrap = library().runtime.fp16.fused_optimizer.FP16_Optimizer
    with pytest.raises(ValueError, match="shapes that DeepSpeed's FP16_Optimizer"):
        wrap(optim.Muon(Model().half().groups()), engine)
    with pytest.raises(ValueError, match="use DeepSpeed's gradient_clipping"):
        wrap(optim.AdamW(Model().half().groups(), guard=Guard()), engine)
    wrap(optimizer := optim.AdamWScheduleFree(Model().half().groups()), engine)
    assert not optimizer.state
    with pytest.raises(ValueError, match=r"eval.* DeepSpeed's FP16_Optimizer"):
        optimizer.eval()


def pipeline():
    deepspeed = library()
    layers = [nn.Linear(4, 4) for _ in range(2)]
    model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss())
    optimizer = optim.Muon(model.parameters())
    config = {"train_micro_batch_size_per_gpu": 1}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    batches = iter([(torch.ones(1, 4), torch.ones(1, 4))] * 2)
    engine.train_batch(batches)
    optimizer.guard = Guard()
    with pytest.raises(ValueError, match="DeepSpeed has given the ranks different parts"):
        engine.train_batch(batches)


def everything(folder):
    for name, config in (SHAPED | FLAT).items():
        schedule_free_through_a_checkpoint(config, folder / name / "free")
        one_guard_through_a_checkpoint(config, folder / name / "guard")
        one_estimate_and_an_average(config)
    for name, config in SHAPED.items():
        methods_that_need_shapes(config, folder / name / "shapes")
        hessians(config)
    assert_replicated(list(kfac({}).parameters()))
    refusals()
    fused()
    if distributed.get_world_size() > 1:
        pipeline()


@pytest.mark.parametrize("count", [1, 2])
def test_every_wrapper_is_right_or_refused(count, tmp_path):
    """One launch for all, since DeepSpeed takes seconds to import."""
    on_ranks(count, everything, tmp_path)

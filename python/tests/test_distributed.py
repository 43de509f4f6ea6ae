"""Any number of ranks takes the steps that one process takes."""

import collections
import functools

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import surefoot.torch as optim
from ranks import (
    SHAPES,
    assert_replicated,
    everyone,
    give_grads,
    line,
    on_ranks,
    sharded,
    soap,
    train,
    whole,
)
from support import FAMILY, assert_same, maker, randoms, weights
from surefoot import Guard

STEPS = range(5)
MATRIX = [optim.Muon, soap, optim.Shampoo, optim.Kron, optim.Stiefel, optim.NorMuon, optim.SOAPMuon]
CLIP = Guard(max_norm=0.5)


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-6, atol=1e-6)


def compare(make, make_params, check=assert_same, dtype=torch.float32, **options):
    alone = make(weights(dtype, SHAPES), **options)
    together = make(make_params(dtype), **options)
    check(train(together, STEPS), train(alone, STEPS))
    if "guard" in options:
        assert together.last_step.grad_norm == alone.last_step.grad_norm
    return together


def compare_all(make_params):
    for make in (optim.AdamW, optim.Muon, soap):
        for dtype in (torch.float32, torch.bfloat16):
            compare(make, make_params, dtype=dtype, guard=CLIP)
    for make in (optim.Lamb, optim.MARS):
        for dtype in (torch.float32, torch.float64):
            compare(make, make_params, dtype=dtype, lr=0.01, guard=CLIP)
    compare(optim.Adafactor, make_params, assert_near, lr=0.01)


def shards_of_rows():
    compare_all(sharded)


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_shards_follow_one_process(count):
    on_ranks(count, shards_of_rows)


def every_method():
    for make in [*(maker(cls) for cls in FAMILY if cls is not optim.Adafactor), *MATRIX]:
        compare(make, sharded, dtype=torch.bfloat16, state_dtype=torch.bfloat16)
    compare(optim.Muon, sharded, dtype=torch.float16, rounding="master")
    compare(soap, sharded, dtype=torch.float64, block_size=5)
    compare_all(functools.partial(sharded, placements=[Shard(1)]))


def test_every_method_and_shards_of_columns():
    on_ranks(3, every_method)


def eight_bit_shards():
    lean = {"dtype": torch.bfloat16, "state_dtype": "8bit", "rounding": "split"}
    for make in [*(maker(cls) for cls in FAMILY if cls is not optim.Adafactor), *MATRIX]:
        compare(make, sharded, **lean)

    def in_columns(width, state_dtype, is_sharded):
        shapes = [(5, width), (3 * 65536,)]
        params = (
            sharded(placements=[Shard(1)], shapes=shapes) if is_sharded else weights(shapes=shapes)
        )
        optimizer = optim.AdamW(
            [{"params": params[:1], "state_dtype": state_dtype}, {"params": params[1:]}],
            state_dtype="8bit",
        )
        return train(optimizer, STEPS)

    assert_same(in_columns(768, "8bit", True), in_columns(768, "8bit", False))
    # These shards would cut blocks.
    assert_same(in_columns(300, "8bit", True), in_columns(300, torch.bfloat16, False))


def test_eight_bit_state_and_split_weights():
    on_ranks(3, eight_bit_shards)


def changing_width():
    for make in (optim.AdamW, optim.Muon):
        pair = [make(it) for it in (weights(shapes=SHAPES), sharded())]
        for step, width in enumerate([None, "bfloat16", "8bit", None, "8bit"]):
            for optimizer in pair:
                optimizer.param_groups[0]["state_dtype"] = width
            assert_same(*(train(optimizer, [step]) for optimizer in pair))
        for width in (torch.float32, "8bit"):
            loaded = [make(it.param_groups[0]["params"], state_dtype=width) for it in pair]
            for new, old in zip(loaded, pair, strict=True):
                new.load_state_dict(old.state_dict())
            pair = loaded
            assert_same(*(train(optimizer, [9]) for optimizer in pair))


def test_shards_change_their_width_as_one_process_does():
    on_ranks(3, changing_width)


def square_mesh():
    mesh = init_device_mesh("cpu", (2, 2))
    for placements in ([Replicate(), Shard(0)], [Shard(0), Shard(1)], [Shard(0), Shard(0)]):
        compare_all(functools.partial(sharded, mesh=mesh, placements=placements))


def test_a_square_mesh():
    on_ranks(4, square_mesh)


def mixed_meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def mixed(dtype):
        kinds = [
            sharded(dtype, mesh, [Shard(0), Shard(1)]),
            sharded(dtype, mesh["data"]),
            sharded(dtype, mesh, [Replicate(), Replicate()]),
            weights(dtype, SHAPES),
        ]
        return [kinds[index % len(kinds)][index] for index in range(len(SHAPES))]

    compare_all(mixed)


def test_smaller_meshes_and_plain_tensors_count_once():
    on_ranks(4, mixed_meshes)


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 10), nn.Tanh(), nn.Linear(10, 6), nn.Tanh(), nn.Linear(6, 1))


def follow(model, make, check=assert_same):
    """Trains a wrapped model, and a plain one on the very gradients that the first one got."""
    plain = small_model()
    together, alone = make(model.parameters()), make(plain.parameters())
    for step in STEPS:
        together.zero_grad()
        inputs = randoms(step, shapes=[(4, 7)])[0]
        model(inputs).float().square().mean().backward()
        grads = whole(param.grad for param in model.parameters())
        for param, grad in zip(plain.parameters(), grads, strict=True):
            param.grad = grad.clone()
        together.step()
        alone.step()
    check(whole(model.parameters()), whole(plain.parameters()))
    return together, plain


def fully_sharded():
    for make in (optim.AdamW, optim.Muon, soap):
        for policy in (MixedPrecisionPolicy(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)):
            model = small_model()
            for module in (model[0], model[2], model):
                fully_shard(module, mesh=line(), mp_policy=policy)
            optimizer, _ = follow(model, functools.partial(make, guard=CLIP))
        bias = model[0].bias
        if make is not soap:
            assert optimizer.state[bias]["exp_avg"].placements == bias.placements
    # The forward pass gathers the new weights.
    model = fully_shard(small_model(), mesh=line())
    _, plain = follow(model, optim.Muon)
    assert_same(model(torch.ones(7)), plain(torch.ones(7)))

    model(torch.ones(7)).backward()
    expected = torch.cat([it.flatten() for it in whole(p.grad for p in model.parameters())]).norm()
    assert_close(whole([optim.clip_grad_norm_(model.parameters(), 1.0)]), [expected])


def test_fully_shard():
    on_ranks(3, fully_sharded)


def sharded_over_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    for make, check in [(optim.Muon, assert_same), (optim.Adafactor, assert_near)]:
        styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = fully_shard(
            parallelize_module(small_model(), mesh["tensor"], styles), mesh=mesh["data"]
        )
        follow(model, functools.partial(make, guard=CLIP), check)


def test_fully_shard_over_tensor_parallelism():
    on_ranks(4, sharded_over_tensor_parallelism)


def replicas():
    world = distributed.group.WORLD
    for make in (optim.AdamW, optim.Lamb, *MATRIX):
        for dtype in (torch.float32, torch.bfloat16):
            options = {"guard": Guard(max_norm=0.5)}
            shared = make(weights(dtype, SHAPES), process_group=world, **options)
            assert_same(train(shared, STEPS), train(make(weights(dtype, SHAPES), **options), STEPS))
        for group in (None, world):
            model = DistributedDataParallel(small_model().bfloat16())
            optimizer = make(model.parameters(), process_group=group)
            torch.manual_seed(distributed.get_rank())
            for _ in STEPS:
                optimizer.zero_grad()
                model(torch.randn(4, 7).bfloat16()).square().mean().backward()
                optimizer.step()
            assert_replicated(list(model.parameters()))


@pytest.mark.parametrize("count", [2, 3])
def test_replicas_stay_identical(count):
    on_ranks(count, replicas)


def zero():
    for make in (optim.AdamW, optim.Muon, optim.SOAP):
        # With two tensors, one rank has none.
        for dtype, shapes in [(torch.bfloat16, SHAPES), (torch.float32, SHAPES[:2])]:
            wrapper = ZeroRedundancyOptimizer(weights(dtype, shapes), make, guard=CLIP)
            alone = make(weights(dtype, shapes), guard=CLIP)
            assert_same(train(wrapper, STEPS), train(alone, STEPS))
            norm = wrapper.optim.last_step.grad_norm
            assert norm == pytest.approx(alone.last_step.grad_norm, rel=1e-12)
    before = [it.clone() for it in train(wrapper, [])]
    wrapper.param_groups[0]["params"][1].grad[0, 0] = torch.nan
    wrapper.step()
    assert wrapper.optim.last_step.nonfinite == [1]
    assert_same(train(wrapper, []), before)


def test_zero_has_one_guard():
    on_ranks(3, zero)


def stages():
    rank, world = distributed.get_rank(), distributed.group.WORLD
    named = [(f"layer{index}", it) for index, it in enumerate(weights(shapes=[(4, 4)] * 4))]
    params = [param for _, param in named]
    give_grads(params, 0)
    with pytest.raises(ValueError, match=r"should be replicas.*partitioned=True"):
        optim.Muon(params[rank::2], guard=Guard(), process_group=world).step()
    stage = optim.Muon(named[rank::2], guard=Guard(), process_group=world, partitioned=True)
    stage.step()
    alone = optim.Muon(weights(shapes=[(4, 4)] * 4), guard=Guard())
    assert_same(whole(params[rank::2]), train(alone, [0])[rank::2])
    params[3].grad[0, 0] = torch.inf
    stage.step()
    assert stage.last_step.nonfinite == ["layer3"]


def test_stages_of_a_pipeline():
    on_ranks(2, stages)


def flattened():
    world = distributed.group.WORLD
    model = FullyShardedDataParallel(small_model(), device_id="cpu", use_orig_params=True)
    with pytest.raises(ValueError, match="partitioned=True"):
        optim.AdamW(model.parameters(), guard=Guard())
    with pytest.raises(ValueError, match="partitioned=True"):
        optim.AdamW(model.parameters()).guard = Guard()
    for cls in (optim.Muon, optim.Lamb):
        with pytest.raises(ValueError, match="flattens away"):
            cls(model.parameters())
    with pytest.raises(ValueError, match="needs the whole model"):
        optim.LBFGS(model.parameters())
    plain = small_model()
    optimizer = optim.AdamW(
        model.parameters(), guard=Guard(), process_group=world, partitioned=True
    )
    for it in (model, plain):
        it(torch.ones(4, 7)).sum().backward()
    optimizer.step()
    norm = optim.clip_grad_norm_(plain.parameters(), 1.0).item()
    assert optimizer.last_step.grad_norm == pytest.approx(norm)


def test_flat_parameters():
    on_ranks(2, flattened)


def bytes_held(optimizer):
    slots = [it for entry in optimizer.state.values() for it in entry.values()]
    parts = [it.to_local() if isinstance(it, DTensor) else it for it in slots]
    return sum(it.nbytes for it in parts if it.ndim)


def memory():
    shapes = [(24, 8), (8, 24), (8, 8)] * 6
    world = distributed.group.WORLD
    for make in MATRIX[:4]:
        alone = make(weights(shapes=shapes))
        train(alone, [0])
        for together in (
            make(sharded(shapes=shapes)),
            make(weights(shapes=shapes), process_group=world),
        ):
            train(together, [0])
            assert bytes_held(together) * distributed.get_world_size() == bytes_held(alone)


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_divide_the_preconditioners(count):
    on_ranks(count, memory)


def counted():
    calls = collections.Counter()
    for name in ("all_gather", "all_gather_object", "all_reduce", "batch_isend_irecv", "broadcast"):

        def spy(*args, name=name, real=getattr(distributed, name), **keywords):  # noqa: B008
            calls[name] += 1
            return real(*args, **keywords)

        setattr(distributed, name, spy)
    for make, guard, expected in [
        (optim.AdamW, None, {}),
        (optim.AdamW, Guard(), {"all_gather": 1}),
        (optim.Lamb, Guard(), {"all_gather": 1, "all_reduce": 2}),
        (optim.Adafactor, Guard(), {"all_gather": 1, "all_reduce": 4}),
        (soap, Guard(), {"all_gather": 1, "batch_isend_irecv": 2}),
    ]:
        optimizer = make(sharded(), guard=guard)
        train(optimizer, [0])
        calls.clear()
        optimizer.step()
        assert calls == expected, (make, calls)


def test_collectives_are_batched():
    on_ranks(2, counted)


def traffic():
    sent, send = [], distributed.batch_isend_irecv

    def spy(operations):
        sent.extend(it.tensor.nbytes for it in operations if it.op is distributed.isend)
        return send(operations)

    distributed.batch_isend_irecv = spy
    optimizer = optim.Muon(sharded(shapes=[(16, 8)] * 4))
    train(optimizer, [0])
    # Each matrix has one shard that is not its owner's: its gradient goes in, its direction out.
    assert sum(everyone(sum(sent))) == 4 * 2 * (8 * 8 * 4)


def test_muon_sends_two_shards_for_each_matrix():
    on_ranks(2, traffic)


def other_actions():
    results = []
    for params in (weights(shapes=SHAPES), sharded()):
        sophia, free = optim.Sophia(params[:2]), optim.AdamWScheduleFree(params[2:5])
        muon, adamw = optim.Muon(params[5:7], guard=Guard()), optim.AdamW(params[7:])
        for step in STEPS:
            give_grads(params, step)
            sophia.update_hessian()
            optim.step_together(sophia, free, muon, adamw)
        free.eval()
        averaged = [it.clone() for it in whole(params)]
        free.train()
        results.append((averaged, whole(params), adamw.last_step.grad_norm))
    assert_same(*results)


def test_hessians_averages_and_steps_together():
    on_ranks(2, other_actions)


def odd_placements():
    params, alone = sharded(placements=[Replicate()]), optim.SGD(weights(shapes=SHAPES))
    give_grads(params, 0)
    for param in params:
        param.grad = DTensor.from_local(param.grad.to_local() / 2, line(), [Partial()])
    optim.SGD(params).step()
    assert_same(whole(params), train(alone, [0]))

    partial = nn.Parameter(DTensor.from_local(torch.ones(2), line(), [Partial()]))
    with pytest.raises(TypeError, match=r'parameter "w": it is placed as \[Partial'):
        optim.SGD([("w", partial)]).step()
    with pytest.raises(TypeError, match="is a DTensor"):
        optim.LBFGS(params)


def test_partial_gradients_are_summed_and_the_rest_is_refused():
    on_ranks(2, odd_placements)

"""The running average of the weights."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import surefoot.torch as optim
from ranks import SHAPES, on_ranks, sharded, soap, train, whole
from support import assert_same, params_of, run, through_a_file, weights


def averages(optimizer):
    with optimizer.averaged():
        return [it.clone() for it in whole(params_of(optimizer))]


@pytest.mark.parametrize("cls", [optim.AdamW, optim.Adagrad, optim.Muon, optim.SOAP, optim.Prodigy])
def test_it_is_torchs_moving_average(cls):
    model = nn.ParameterList(weights(torch.float64))
    optimizer = cls(model.parameters(), lr=0.1, average=0.75)
    expected = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75))
    for step in range(6):
        run(optimizer, [step])
        expected.update_parameters(model)
        torch.testing.assert_close(averages(optimizer), list(expected.parameters()))


@pytest.mark.parametrize("rounding", ["stochastic", "split", "master"])
def test_every_bit_comes_back_even_after_an_error_or_a_load(rounding):
    def make(params):
        return optim.AdamW(params, lr=0.01, average=0.9, rounding=rounding)

    steady, stopped = make(weights(torch.bfloat16)), make(weights(torch.bfloat16))
    run(stopped, range(3))
    with pytest.raises(ValueError, match="call train"), stopped.averaged():
        run(stopped, [3])
    with stopped.averaged():
        assert_same(averages(stopped), whole(params_of(stopped)))
        resumed = make([nn.Parameter(it) for it in averages(stopped)])
        resumed.load_state_dict(through_a_file(stopped.state_dict()))
    resumed.train()
    run(steady, range(6))
    for other in (stopped, resumed):
        assert_same(run(other, range(3, 6)), params_of(steady))
        assert_same(averages(other), averages(steady))


def test_a_file_keeps_it(tmp_path):
    def make():
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
        return model, optim.Muon.for_model(model, average=0.9, weight_decay=0.1)

    (model, first), (twin, second) = make(), make()
    run(first, range(3))
    with first.averaged():
        first.save(tmp_path / "saved")
        twin.load_state_dict(model.state_dict())
    second.load(tmp_path / "saved")
    second.train()
    assert_same(run(second, range(3, 6)), run(first, range(3, 6)))
    assert_same(averages(second), averages(first))


def test_only_groups_that_ask_have_one_and_it_can_start_late():
    first, *rest = weights()
    optimizer = optim.AdamW([{"params": [first]}, {"params": rest}])
    run(optimizer, range(2))
    with pytest.raises(ValueError, match="keeps no average"):
        averages(optimizer)
    optimizer.param_groups[0]["average"] = 0.5
    earlier = run(optimizer, [2])[0].detach().clone()
    later = whole(run(optimizer, [3]))
    torch.testing.assert_close(averages(optimizer), [(earlier + later[0]) / 2, *later[1:]])


METHODS = {"adamw": optim.AdamW, "muon": optim.Muon, "soap": soap, "stiefel": optim.Stiefel}


def build(make, layout):
    params = sharded(torch.bfloat16) if layout == "shards" else weights(torch.bfloat16, SHAPES)
    group = distributed.group.WORLD if layout == "replicas" else None
    optimizer = make(params, lr=0.05, average=0.75, process_group=group, rounding="master")
    return nn.ParameterList(params), optimizer


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def in_every_layout(folder):
    for name, make in METHODS.items():
        _, alone = build(make, "alone")
        expected = train(alone, range(6)), averages(alone)
        for layout, other, is_swapped in [
            ("shards", "replicas", True),
            ("replicas", "shards", True),
            ("shards", "shards", False),
        ]:
            (model, first), (twin, second) = build(make, layout), build(make, other)
            train(first, range(3))
            first.eval() if is_swapped else None
            path = folder / f"{name}-{layout}-{other}"
            checkpoint.save(state_of(model, first), checkpoint_id=path)
            checkpoint.load(state := state_of(twin, second), checkpoint_id=path)
            set_state_dict(
                twin, second, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
            for optimizer in (first, second):
                optimizer.train()
                assert_same((train(optimizer, range(3, 6)), averages(optimizer)), expected)


def test_shards_and_replicas_have_the_average_of_one_process(tmp_path):
    on_ranks(3, in_every_layout, tmp_path)

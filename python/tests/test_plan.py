"""Whatever changes between two steps, an optimizer does what one that has kept nothing would do."""

import random

import torch

from support import any_method, assert_same, params_of, set_grads, weights
from surefoot import Guard


def slot_of(optimizer, param, choice):
    entry = optimizer.state.get(param, {})
    names = [name for name, value in entry.items() if torch.is_tensor(value)]
    return (entry, names[choice % len(names)]) if names else ({"none": param.detach()}, "none")


def edit(optimizer, kind, position, choice):
    """One of the things that programs do to weights, gradients, options and state."""
    params, group = params_of(optimizer), optimizer.param_groups[0]
    param, other = params[position], params[choice % len(params)]
    entry, name = slot_of(optimizer, param, choice)
    match kind:
        case "move":
            param.data = param.data.clone()
        case "transpose" if param.ndim > 1:
            param.data = param.data.mT.contiguous().mT
        case "resize":
            param.data, param.grad = torch.ones(3, 2 + choice), torch.ones(3, 2 + choice)
            optimizer.state.pop(param, None) if choice % 2 else None
        case "cast":
            param.data, param.grad = param.data.bfloat16(), None
        case "replace":
            group["params"][position] = torch.nn.Parameter(param.detach().clone())
        case "swap":
            group["params"][position], group["params"][choice % len(params)] = other, param
        case "freeze":
            param.grad = None
        case "alias" if param.shape == other.shape or choice % 2:
            param.grad = param.detach()
        case "option":
            group[["lr", "weight_decay", "maximize", "seed"][choice % 4]] = choice % 2
        case "rounding":
            group["rounding"] = ["master", "nearest", "stochastic"][choice % 3]
        case "guard":
            optimizer.guard = Guard(max_norm=0.5) if choice % 2 else None
        case "move a slot":
            entry[name] = entry[name].clone()
        case "zero a slot":
            entry[name].zero_()
        case "drop a slot":
            del entry[name]
        case "count" if "step" in entry:
            entry["step"] = choice
        case "forget":
            optimizer.state.pop(param, None)


KINDS = (
    *("move", "transpose", "resize", "cast", "replace", "swap", "freeze", "alias", "option"),
    *("rounding", "guard", "move a slot", "zero a slot", "drop a slot", "count", "forget"),
)


def outcome(optimizer):
    try:
        optimizer.step()
    except (ValueError, TypeError) as error:
        return str(error)
    return None


@any_method
def test_a_kept_plan_steps_as_a_fresh_one(make):
    refusals = []
    for seed in range(12):
        draw = random.Random(seed)
        kept, fresh = make(weights()), make(weights())
        for step in range(8):
            change = draw.choice(KINDS), draw.randrange(4), draw.randrange(6)
            for optimizer in (kept, fresh):
                set_grads(params_of(optimizer), step)
                edit(optimizer, *change)
            fresh._engine, fresh._method = (
                type(fresh._engine)(),
                type(fresh._method)(fresh._algorithm),
            )
            refusals.append(outcome(kept))
            assert refusals[-1] == outcome(fresh), change
            assert_same(params_of(kept), params_of(fresh))
            assert_same(list(kept.state.values()), list(fresh.state.values()))
    assert 0 < sum(it is not None for it in refusals) < len(refusals) / 2

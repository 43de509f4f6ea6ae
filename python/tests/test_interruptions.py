"""Signals at every moment of a call, storage that has been freed, and memory that runs out."""

import copy
import itertools
import signal
import sys
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import surefoot
import surefoot.torch as optim
from kfac_support import mlp, usual
from ranks import give_grads, on_ranks, sharded, whole
from support import any_method, assert_same, params_of, run, set_grads, snapshot, weights
from test_process import python

SMALL = [(3, 2), (2,)]


@contextmanager
def handling(handler):
    old = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, old)


def signal_at(moment, call):
    """Raises SIGINT at this line of Surefoot's, counting from 0. Tells if the call got there."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("surefoot"):
            return None
        if event == "line" and next(lines) == moment:
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return next(lines) > moment


def sweep(new, call, look, check=lambda *_: None, stride=1):
    """Interrupts `call(new())` at each moment. `look` must then find all as before or as after."""
    before = look(subject := new())
    call(subject)
    after, seen = look(subject), set()
    for moment in itertools.count(0, stride):
        subject = new()
        try:
            with handling(signal.default_int_handler):
                was_reached = signal_at(moment, lambda subject=subject: call(subject))
        except KeyboardInterrupt:
            torch.set_grad_enabled(True)
        else:
            assert not was_reached, "the signal was lost"
            break
        is_applied = is_same(found := look(subject), after)
        assert is_applied or is_same(found, before), f"torn at moment {moment}"
        check(subject, is_applied)
        seen.add(is_applied)
    assert seen == {False, True}


def is_same(first, second):
    try:
        assert_same(first, second)
    except AssertionError:
        return False
    return True


def look(optimizer):
    group = optimizer.param_groups[0]
    return snapshot(optimizer), group["lr"], group.get("guard_counters", {}).copy()


def is_truly_reported(optimizer, is_applied):
    report = optimizer.last_step
    assert (not report.skipped and report.grad_norm is not None) == is_applied


def guarded(make):
    optimizer = make(params := weights(shapes=SMALL), guard=surefoot.Guard(1.0))
    set_grads(params, 0)
    return optimizer


@any_method
def test_ctrl_c_in_a_first_step(make):
    sweep(lambda: guarded(make), lambda it: it.step(), look, is_truly_reported)


def test_ctrl_c_in_a_first_step_of_a_layer():
    def new():
        optimizer = optim.KFAC(model := mlp(), guard=surefoot.Guard(1.0))
        usual(model, optimizer)
        return optimizer

    sweep(new, lambda it: it.step(), look, is_truly_reported)


def test_ctrl_c_in_a_step_of_two_optimizers():
    def new():
        return guarded(optim.AdamW), guarded(optim.Muon)

    sweep(new, lambda pair: optim.step_together(*pair), lambda pair: [*map(look, pair)])


@pytest.mark.parametrize("cls", [optim.AdamW, optim.SOAP, optim.AdamWScheduleFree, optim.Muon])
@pytest.mark.parametrize("through", ["load_state_dict", "load"])
def test_ctrl_c_in_a_load(cls, through, tmp_path):
    def new(lr=0.1, steps=1):
        optimizer = cls(zip("ab", weights(shapes=SMALL), strict=True), lr=lr)
        run(optimizer, range(steps))
        return optimizer

    (other := new(lr=0.2, steps=2)).save(tmp_path / "saved")
    saved = tmp_path / "saved" if through == "load" else other.state_dict()
    sweep(new, lambda it: getattr(it, through)(saved), look, stride=3)


def ctrl_c_in_a_sharded_step(cls):
    def new():
        optimizer = cls(params := sharded(shapes=SMALL), guard=surefoot.Guard(1.0))
        give_grads(params, 0)
        return optimizer

    def look(optimizer):
        steps = [int(optimizer.state.get(it, {}).get("step", 0)) for it in params_of(optimizer)]
        return copy.deepcopy(whole(params_of(optimizer))), steps

    sweep(new, lambda it: it.step(), look, is_truly_reported, stride=7)


def test_ctrl_c_in_a_sharded_step():
    for cls in (optim.AdamW, optim.Muon):
        on_ranks(1, ctrl_c_in_a_sharded_step, cls)


@pytest.mark.parametrize("cls", [optim.AdamW, optim.SOAP])
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_handler_saves_a_whole_state(cls, earlier_steps, tmp_path):
    def new():
        named = zip("ab", weights(shapes=SMALL), strict=True)
        optimizer = cls(named, guard=surefoot.Guard(1.0))
        set_grads(run(optimizer, range(earlier_steps)), 9)
        return optimizer

    def save(*_):
        saved.append(look(optimizer))
        optimizer.save(tmp_path / "saved")

    before = look(optimizer := new())
    optimizer.step()
    after, saved = look(optimizer), []
    with handling(save):
        for moment in itertools.count():
            if not signal_at(moment, (optimizer := new()).step):
                break
            assert_same(look(optimizer), after)
    assert len(saved) == moment
    assert {(is_same(it, before), is_same(it, after)) for it in saved} == {
        (True, False),
        (False, True),
    }


def test_a_handler_finds_lbfgs_at_a_point_that_it_has_accepted():
    def new():
        x = nn.Parameter(torch.tensor([0.1, 0.1]))
        optimizer = optim.LBFGS([x], lr=50, max_iter=2, max_eval=9, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := x.cosh().sum()).backward()
            return loss

        return x, optimizer, closure

    def save(*_):
        saved.append((x.detach().clone(), copy.deepcopy(optimizer.state_dict())))

    expected, optimizer, closure = new()
    optimizer.step(closure)
    saved = []
    with handling(save):
        for moment in itertools.count(0, 3):
            x, optimizer, closure = new()
            if not signal_at(moment, lambda it=optimizer, closure=closure: it.step(closure)):
                break
            assert_same(x, expected)
    assert len(saved) > 20
    assert all(weight.abs().max() <= 0.1 for weight, _ in saved)


@any_method
@pytest.mark.parametrize("part", ["weight", "gradient", "state"])
def test_a_tensor_that_outruns_its_storage_is_refused_by_name(make, part):
    weight = nn.Parameter(torch.ones(2**12)[8:])
    weight.grad = torch.ones(2**12)[8:]
    (optimizer := make([("w", weight)])).step()
    slot = next(it for it in optimizer.state[weight].values() if torch.is_tensor(it))
    {"weight": weight, "gradient": weight.grad, "state": slot}[part].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r'"w".*storage'):
        optimizer.step()


def test_lbfgs_refuses_a_weight_that_outruns_its_storage():
    optimizer = optim.LBFGS([("w", weight := nn.Parameter(torch.zeros(2**22)[8:]))])
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'w'.*storage"):
        optimizer.step(lambda: 0.0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_under_any_memory_cap_a_step_is_whole_or_an_error():
    code = """
        import collections, os, resource, torch, surefoot, surefoot.torch as optim

        torch.set_num_threads(1)
        surefoot.set_num_threads(3)
        # The first optimizer imports more of PyTorch.
        optim.SGD([torch.zeros(1)]).step()

        def try_a_step(cls, room):
            weight = torch.nn.Parameter(torch.ones(300, 260))
            weight.grad = torch.randn(300, 260)
            optimizer = cls([weight])
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + room, -1))
            try:
                optimizer.step()
            except (MemoryError, RuntimeError):
                resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
                return 1 if (weight == 1).all() and not optimizer.state else 2
            return 0

        endings = set()
        for cls in (optim.Muon, optim.SOAP, optim.Shampoo, optim.Kron):
            for room in [*range(0, 12 << 20, 1 << 20), *range(64 << 20, 100 << 20, 2 << 20)]:
                if os.fork() == 0:
                    os._exit(try_a_step(cls, room))
                endings.add(os.waitstatus_to_exitcode(os.wait()[1]))
        print(sorted(endings))
    """
    assert python(code, PYTHONWARNINGS="ignore") == "[0, 1]"


def test_saved_state_whose_storage_is_freed_is_refused():
    run(optimizer := optim.AdamW(params := weights()), [0])
    saved = optimizer.state_dict()
    optimizer.state[params[0]]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"exp_avg.*outruns"):
        optimizer.load_state_dict(saved)


def test_a_step_that_ends_in_its_closure_is_reported_as_not_applied():
    def closure():
        raise KeyboardInterrupt

    run(optimizer := optim.AdamW(weights()), [0])
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(closure)
    assert optimizer.last_step.skipped

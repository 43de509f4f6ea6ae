"""What programs do to an optimizer of `torch.optim` gives the same result on ours."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.testing import assert_close

import surefoot.torch as optim
from support import FAMILY, any_method, assert_same, randoms, run, set_grads, weights
from surefoot import Guard

OPTIONS = {
    "SGD": {"momentum": 0.9},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "ASGD": {"t0": 1},
}
NAMES = [cls.__name__ for cls in FAMILY if hasattr(torch.optim, cls.__name__)]
NAMES.remove("SparseAdam")
every_namesake = pytest.mark.parametrize("name", NAMES)
F64 = torch.float64


def assert_agree(program, name, **options):
    """Runs a program on both libraries' classes."""
    options = {"lr": 0.05} | OPTIONS.get(name, {}) | options
    results = [
        program(lambda params, it=it: getattr(it, name)(params, **options))
        for it in (optim, torch.optim)
    ]
    assert_close(*results, rtol=1e-7, atol=1e-7)


@every_namesake
def test_zeroing_every_state_tensor(name):
    def program(make):
        run(optimizer := make(weights(F64)), range(20))
        for entry in optimizer.state.values():
            for value in entry.values():
                value.zero_()
        return run(optimizer, range(3))

    assert_agree(program, name)


@any_method
def test_state_values_are_tensors_that_can_be_moved(make):
    run(optimizer := make(weights()), range(2))
    if isinstance(optimizer, optim.SparseAdam):
        assert {type(entry["step"]) for entry in optimizer.state.values()} == {int}
        return
    for entry in optimizer.state.values():
        assert entry["step"].item() == 2
        entry.update({key: value.to("cpu", copy=True) for key, value in entry.items()})
    assert_same(run(optimizer, [2]), run(make(weights()), range(3)))


def test_the_step_count_goes_past_what_f32_holds():
    run(optimizer := optim.AdamW(params := weights()), [0])
    optimizer.state[params[0]]["step"].fill_(2**24 - 1)
    run(optimizer, range(3))
    assert optimizer.state[params[0]]["step"].item() == 2**24 + 2


@pytest.mark.parametrize("name", [it for it in NAMES if it != "Adafactor"])
def test_pruning_and_growing_a_parameter_with_its_state(name):
    def program(make):
        optimizer = make([{"params": weights(F64, [(6, 3)]), "name": "xyz"}])
        for change in (
            lambda it: it[::2].clone(),
            lambda it: torch.cat([it, 0 * it]),
            lambda it: it[:0],
        ):
            yield run(optimizer, range(2))[0].clone()
            [old] = optimizer.param_groups[0]["params"]
            new, entry = nn.Parameter(change(old.detach())), optimizer.state.pop(old)
            entry.update({key: change(value) for key, value in entry.items() if value.ndim})
            optimizer.param_groups[0]["params"][0], optimizer.state[new] = new, entry
        yield run(optimizer, [0])[0]

    assert_agree(lambda make: list(program(make)), name)


@every_namesake
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_that_is_listed_twice(name):
    def program(make):
        first, second = params = weights(F64, [(3, 2), (4,)])
        optimizer = make([second, first, second, second])
        for step in range(3):
            set_grads(params, step)
            optimizer.step()
            # State that is in another order than the parameters.
            optimizer.state[second] = optimizer.state.pop(second)
        return params

    assert_agree(program, name, **({} if name == "Rprop" else {"weight_decay": 0.1}))


@every_namesake
def test_weights_that_are_tied_through_data(name):
    def program(make):
        params = weights(F64, [(300, 200), (5,), (200, 300), (100, 200)])
        params[2].data, params[3].data = params[0].data.T, params[0].data[50:150]
        return run(make(params), range(3))

    assert_agree(program, name, **({} if name == "Rprop" else {"weight_decay": 0.5}))


def test_nesterov_with_a_momentum_that_has_gone_to_zero():
    def program(make):
        optimizer = make(weights(F64))
        for step, momentum in enumerate([0.9, 0.5, 0.0, 0.0, 0.5]):
            optimizer.param_groups[0]["momentum"] = momentum
            run(optimizer, [step])
            optimizer.load_state_dict(optimizer.state_dict())
        return run(optimizer, [])

    assert_agree(program, "SGD", nesterov=True)
    with pytest.raises(ValueError, match="nesterov"):
        optim.SGD(weights(), nesterov=True)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_a_complex_weight_is_a_pair_of_real_ones(dtype, tmp_path):
    def new(weight):
        return optim.Lamb([("w", nn.Parameter(weight))], guard=Guard(max_norm=0.5))

    pairs, grad = randoms(0, dtype.to_real(), [(5, 3, 2)] * 2)
    real, complex_ = new(pairs.clone()), new(torch.view_as_complex(pairs))
    [[of_real], [of_complex]] = (it.param_groups[0]["params"] for it in (real, complex_))
    # Autograd leaves such lazy conjugates.
    of_real.grad, of_complex.grad = grad, torch.view_as_complex(grad).conj().clone().conj()
    for _ in range(2):
        real.step()
        complex_.step()
        complex_.load_state_dict(complex_.state_dict())
        complex_.save(tmp_path / "saved")
        complex_.state.clear()
        complex_.load(tmp_path / "saved")
    assert complex_.state[of_complex]["exp_avg"].dtype == dtype
    assert_same(torch.view_as_real(of_complex.detach()), of_real.detach())


def hogwild_worker(optimizer, seed):
    run(optimizer, [seed])


def test_processes_share_adagrads_sums():
    def program(make):
        optimizer = make(params := [it.share_memory_() for it in weights(F64)])
        optimizer.share_memory()
        for seed in range(2):
            worker = torch.multiprocessing.get_context("fork").Process(
                target=hogwild_worker, args=(optimizer, seed)
            )
            worker.start()
            worker.join()
            assert worker.exitcode == 0
        return params, [optimizer.state[param]["sum"] for param in params]

    assert_agree(program, "Adagrad")


def test_adagrad_follows_a_model_that_is_cast_before_its_first_step():
    optimizer = optim.Adagrad((model := nn.Linear(2, 2)).parameters(), initial_accumulator_value=3)
    assert optimizer.state[model.bias]["sum"].tolist() == [3, 3]
    model.double()
    run(optimizer, [0])
    assert optimizer.state[model.bias]["sum"].dtype == F64


@pytest.mark.parametrize("used", [0, 1])
def test_a_closure_that_leaves_gradients_unset(used):
    def program(make):
        optimizer = make(params := weights(F64, [(3,), (2,)]))

        def closure():
            optimizer.zero_grad()
            loss = sum(((it - 1).square().sum() for it in params[:used]), torch.tensor(2.0))
            loss.backward() if used else None
            return loss

        loss = optimizer.step(closure)
        if isinstance(optimizer, optim.LBFGS) and not used:
            assert (optimizer.last_step.reason, optimizer.last_step.converged) == (
                "no_gradient",
                False,
            )
        return loss, params

    assert_agree(program, "LBFGS")


@pytest.mark.parametrize("own", [None, ["a", "b"], ["x", "y"]])
@pytest.mark.parametrize("saved", [None, ["a", "b"]])
def test_names_survive_a_load(own, saved):
    def names_after(cls):
        source, target = (
            cls(list(zip(names, params, strict=True)) if names else params)
            for names, params in ((saved, weights()[:2]), (own, weights()[:2]))
        )
        target.load_state_dict(source.state_dict())
        return copy.deepcopy(target).param_groups[0].get("param_names")

    assert names_after(optim.AdamW) == names_after(torch.optim.AdamW)


@every_namesake
def test_defaults_are_torchs_and_build_another_optimizer(name):
    cls = getattr(optim, name)
    assert cls(weights()).defaults == getattr(torch.optim, name)(weights()).defaults
    defaults = cls(weights(), guard=Guard(), state_dtype=torch.bfloat16).defaults
    if name != "AdamW":
        assert cls(weights(), **defaults).defaults == defaults


def test_modules_and_bases_are_laid_out_as_in_torch():
    from surefoot.torch.optimizer import Optimizer

    assert Optimizer is optim.optimizer.Optimizer is torch.optim.Optimizer
    assert optim.adamw.AdamW is optim.AdamW
    assert issubclass(optim.AdamW, optim.Adam)
    assert all(hasattr(optim, name) for name in torch.optim.__all__)
    with pytest.raises(ValueError, match=r"differentiable.*torch\.optim"):
        optim.SGD(weights(), differentiable=True)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.late = weights(F64, [(4, 3), (3,)])


@every_namesake
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("way", ["to torch", "from torch", "to us"])
def test_distributed_checkpoints_move_both_ways(name, way, flatten, tmp_path):
    """One parameter has its first gradient only after the checkpoint."""
    libraries = {"to torch": (optim, torch.optim), "from torch": (torch.optim, optim)}
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    (model, source), (resumed, target) = (
        (model := Branches(), getattr(it, name)(model.parameters(), **OPTIONS.get(name, {})))
        for it in libraries.get(way, (optim, optim))
    )
    for step in range(3):
        set_grads([model.used], step)
        source.step()
    source.zero_grad()

    def state(*pair):
        return dict(zip(("model", "optim"), get_state_dict(*pair, options=options), strict=True))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state(model, source), checkpoint_id=tmp_path)
        # PyTorch's own files lack such a parameter, so it too needs this to load them.
        planner = dcp.DefaultLoadPlanner(allow_partial_load=way == "from torch")
        dcp.load(loaded := state(resumed, target), checkpoint_id=tmp_path, planner=planner)
        set_state_dict(
            resumed,
            target,
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optim"],
            options=options,
        )
    assert_close(run(target, range(3)), run(source, range(3)), rtol=1e-7, atol=1e-7)


@every_namesake
def test_a_distributed_checkpoint_of_torchs_needs_no_partial_load(name, tmp_path):
    (model, source), (resumed, target) = (
        (model := Branches(), getattr(it, name)(model.parameters(), **OPTIONS.get(name, {})))
        for it in (torch.optim, optim)
    )
    run(source, range(3))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"both": list(get_state_dict(model, source))}, checkpoint_id=tmp_path)
        dcp.load(loaded := {"both": list(get_state_dict(resumed, target))}, checkpoint_id=tmp_path)
    model_state, optim_state = loaded["both"]
    set_state_dict(resumed, target, model_state_dict=model_state, optim_state_dict=optim_state)
    assert_close(run(target, range(3)), run(source, range(3)), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "options"), [("Rprop", {}), ("ASGD", {}), ("SGD", {"momentum": 0.9, "dampening": 0.9})]
)
@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_distributed_checkpoint_leaves_a_late_first_step_as_it_was(name, options, is_resumed):
    def late_weight(is_saved):
        optimizer = getattr(optim, name)((model := Branches()).parameters(), lr=0, **options)
        set_grads([model.used], 0)
        optimizer.step()
        if is_saved:
            saved = get_optimizer_state_dict(model, optimizer)
            if is_resumed:
                optimizer = getattr(optim, name)(model.parameters(), **options)
                set_optimizer_state_dict(model, optimizer, saved)
        optimizer.param_groups[0]["lr"] = 0.1
        return run(optimizer, range(2))[1]

    assert_same(late_weight(True), late_weight(False))


def test_adagrads_first_state_follows_copies_and_keeps_what_it_is_given():
    optimizer = optim.Adagrad(params := weights(shapes=[(2,), (2,)]))
    for param in params:
        param.data = param.data.double()
    optimizer.state[params[0]]["sum"] = torch.full((2,), 100.0, dtype=F64)
    run(optimizer := copy.deepcopy(optimizer), [0])
    assert [bool(it["sum"].min() > 100) for it in optimizer.state.values()] == [True, False]


@every_namesake
def test_state_that_is_reset_to_zeros_like_a_half_width_weight(name):
    def trained(reset):
        optimizer = getattr(optim, name)(weights(torch.bfloat16), **OPTIONS.get(name, {}))
        run(optimizer, range(2))
        for entry in optimizer.state.values():
            entry.update({key: reset(value) for key, value in entry.items() if value.ndim})
        return run(optimizer, range(2))

    assert_same(trained(lambda it: torch.zeros_like(it).bfloat16()), trained(torch.zeros_like))


@pytest.mark.parametrize("norm_type", [2, torch.inf])
def test_clipping_complex_gradients(norm_type):
    weight = nn.Parameter(torch.zeros(2, dtype=torch.complex128))
    weight.grad = torch.tensor([3 + 4j, 0], dtype=torch.complex128)
    assert_same(optim.clip_grad_norm_(weight, 1, norm_type), torch.tensor(5, dtype=F64))

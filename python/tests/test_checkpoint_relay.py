"""A run moves between PyTorch and plain Rust, and ends with the same bits as one that stayed."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

import surefoot
import surefoot.torch as optim
from support import FAMILY, assert_same, randoms

STEPS, HANDOVER = 9, 5
SHAPES = {"embedding": (6, 4), "conv": (3, 2, 2, 2), "fc.weight": (4, 5), "fc.bias": (4,)}
REFRESHING = {"precondition_frequency": 3, "precondition_warmup": 0}
METHODS = FAMILY | {
    optim.Muon: {},
    optim.NorMuon: {"cautious_weight_decay": True},
    optim.SOAPMuon: {},
    optim.SOAP: REFRESHING,
    optim.Shampoo: REFRESHING | {"block_size": 3},
    optim.Kron: REFRESHING,
    optim.Stiefel: {"momentum": 0.9},
}

with_and_without_a_schedule = pytest.mark.parametrize(
    "factors", [None, [0.9**step for step in range(STEPS + 1)]], ids=["constant", "scheduled"]
)


@pytest.fixture(scope="session")
def relay():
    """The Rust program. `scripts/test` names the one that it has built anyway."""
    if path := os.environ.get("SUREFOOT_RELAY"):
        return path
    build = "cargo build --release --locked -p surefoot --example relay --message-format json"
    output = subprocess.check_output(build.split(), cwd=Path(__file__).parent, text=True)
    return next(filter(None, (json.loads(line).get("executable") for line in output.splitlines())))


def spec(name, **options):
    return {"name": name, "options": options}


class Run:
    """Weights, and the fronts that take turns at them. Each leg has a new optimizer."""

    def __init__(self, relay, path, dtypes=(torch.float32,), poisoned=()):
        self.relay, self.path, self.poisoned, self.step = relay, path, poisoned, 0
        values = randoms(10_000, torch.float64, SHAPES.values())
        self.weights = {
            name: torch.nn.Parameter(values[index].to(dtypes[index % len(dtypes)]))
            for index, name in enumerate(SHAPES)
        }
        # Its state then has strides that the file does not.
        conv = self.weights["conv"]
        conv.data = conv.data.contiguous(memory_format=torch.channels_last)
        self.is_saved = False

    def grads(self, step):
        grads = dict(zip(SHAPES, randoms(step, torch.float64, SHAPES.values()), strict=True))
        if step in self.poisoned:
            grads["fc.bias"][1] = torch.nan
        # One parameter's first step comes after the handover.
        return grads | {"embedding": None} if step <= HANDOVER else grads

    def observation(self, step):
        return randoms(100 + step, shapes=[(2, 5), (2, 4)])

    def in_torch(self, end, make, factors=None):
        optimizer = make(self.weights)
        if factors:
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
            scheduler.last_epoch = self.step
        if self.is_saved:
            optimizer.load(self.path)
        for step in range(self.step, end):
            if isinstance(optimizer, optim.KFAC):
                inputs, grads = self.observation(step)
                optimizer._model.fc(inputs).backward(grads)
            scale = optimizer.scale(torch.tensor(1.0)).item()
            for name, grad in self.grads(step).items():
                dtype = self.weights[name].dtype
                wide = torch.promote_types(dtype, torch.float32)
                self.weights[name].grad = (
                    None if grad is None else (grad * scale).to(wide).to(dtype)
                )
            if isinstance(optimizer, optim.Sophia):
                optimizer.update_hessian()
            optimizer.step()
            if factors:
                scheduler.step()
        optimizer.save(self.path)
        self.step, self.is_saved, self.optimizer = end, True, optimizer
        return self

    def in_rust(self, end, **setup):
        def flat(tensor):
            return None if tensor is None else tensor.flatten().tolist()

        leg = setup | {
            "load": str(self.path) if self.is_saved else None,
            "save": str(self.path),
            "weights": [
                dict(name=name, dtype=str(it.dtype)[6:], shape=it.shape, values=flat(it))
                for name, it in self.weights.items()
            ],
            "steps": [list(map(flat, self.grads(it).values())) for it in range(self.step, end)],
        }
        if setup["algorithm"]["name"] == "kfac":
            observations = map(self.observation, range(self.step, end))
            leg["observations"] = [list(map(flat, pair)) for pair in observations]
        text = json.dumps(leg).replace("NaN", "null")
        result = json.loads(subprocess.check_output([self.relay], input=text, text=True))
        if isinstance(result, str):
            raise ValueError(result)
        for weight, values in zip(self.weights.values(), result, strict=True):
            weight.data.copy_(torch.tensor(values, dtype=torch.float64).view(weight.shape))
        self.step, self.is_saved = end, True
        return self


@pytest.fixture
def new_run(relay, tmp_path):
    return lambda **options: Run(relay, tmp_path / "optimizer.safetensors", **options)


def assert_relays(new_run, make, setup, *, factors=None, handover=HANDOVER, **options):
    """In both directions. Returns the optimizer that stayed, and the one that came from Rust."""
    stayed = new_run(**options).in_torch(STEPS, make, factors)
    assert not any(map(torch.equal, stayed.weights.values(), new_run(**options).weights.values()))
    setup = setup | {"schedule": factors}

    to_rust = new_run(**options).in_torch(handover, make, factors).in_rust(STEPS, **setup)
    assert_same(to_rust.weights, stayed.weights)
    to_torch = new_run(**options).in_rust(handover, **setup).in_torch(STEPS, make, factors)
    assert_same(to_torch.weights, stayed.weights)
    assert_same(to_torch.optimizer.state_dict()["state"], stayed.optimizer.state_dict()["state"])
    return stayed.optimizer, to_torch.optimizer


def test_every_class_is_listed():
    classes = [getattr(optim, name) for name in dir(optim)]
    assert {it for it in classes if hasattr(it, "_algorithm")} == {*METHODS, optim.KFAC}


@pytest.mark.parametrize("cls", METHODS, ids=lambda cls: cls.__name__)
@with_and_without_a_schedule
def test_every_method(new_run, cls, factors):
    decay = {} if cls in (optim.Rprop, optim.SparseAdam) else {"weight_decay": 0.02}
    options = METHODS[cls] | {"lr": 0.03} | decay
    assert_relays(
        new_run,
        lambda weights: cls(weights.items(), **options),
        {"algorithm": spec(cls._algorithm, **options)},
        factors=factors,
        dtypes=(torch.float32, torch.bfloat16, torch.float64),
    )


@with_and_without_a_schedule
def test_kfac(new_run, factors):
    def make(weights):
        model = torch.nn.ModuleDict({"fc": torch.nn.Linear(5, 4)})
        model.fc.weight, model.fc.bias = weights["fc.weight"], weights["fc.bias"]
        return optim.KFAC(model, params=weights.items(), **REFRESHING)

    assert_relays(new_run, make, {"algorithm": spec("kfac", **REFRESHING)}, factors=factors)


@pytest.mark.parametrize("rounding", ["stochastic", "split", "master", "nearest"])
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "8bit"])
def test_halves(new_run, rounding, state_dtype):
    precision = {"rounding": rounding, "seed": 2**64 - 1}
    assert_relays(
        new_run,
        lambda weights: optim.AdamW(weights.items(), 0.03, state_dtype=state_dtype, **precision),
        {"algorithm": spec("adamw", lr=0.03), "state_dtype": state_dtype} | precision,
        dtypes=(torch.bfloat16, torch.float16),
    )


def test_the_file_supplies_options_and_precision(new_run):
    def make(weights):
        return optim.AdamW(weights.items(), 0.03, (0.5, 0.6), state_dtype=torch.bfloat16, seed=7)

    def run():
        return new_run(dtypes=(torch.bfloat16,))

    moved = run().in_torch(3, make).in_rust(7, algorithm=spec("adamw"), rounding="master")
    moved.in_torch(STEPS, lambda weights: optim.AdamW(weights.items(), rounding="nearest"))
    assert_same(moved.weights, run().in_torch(STEPS, make).weights)


def test_guard_counters_and_loss_scale(new_run):
    guard = surefoot.Guard(max_norm=2.0, loss_scale="dynamic")
    stayed, moved = assert_relays(
        new_run,
        lambda weights: optim.AdamW(weights.items(), 0.03, guard=guard),
        {"algorithm": spec("adamw", lr=0.03), "max_norm": 2.0},
        dtypes=(torch.float16,),
        poisoned=(HANDOVER - 1, HANDOVER),
    )
    assert moved.param_groups[0]["guard_counters"] == stayed.param_groups[0]["guard_counters"]
    assert moved.loss_scale <= 2**12


def grouped(weights, *groups):
    return [it | {"params": [(name, weights[name]) for name in it["params"]]} for it in groups]


@pytest.mark.parametrize("handover", [0, HANDOVER])
def test_groups_need_not_be_spelled_alike(new_run, handover):
    def make(weights):
        plain = {"params": ["fc.bias", "embedding"], "weight_decay": 0.0}
        return optim.AdamW(grouped(weights, plain, {"params": ["fc.weight", "conv"]}), 0.03)

    plain, decayed = spec("adamw", lr=0.03, weight_decay=0.0), spec("adamw", lr=0.03)
    for setup in [
        {"algorithm": decayed, "groups": [(["embedding"], plain), (["fc.bias", "absent"], plain)]},
        {"algorithm": plain, "groups": [(["conv", "fc.weight"], decayed)]},
        {"algorithm": plain, "groups": [(["conv"], decayed), (["fc.weight"], decayed)]},
    ]:
        assert_relays(new_run, make, setup, handover=handover)


@pytest.mark.parametrize("factors", [None, [0.5, 1, 1, 1, 0.5, 0, 0.25, 0.5, 0.125, 0]])
def test_adamws_part_of_muon_can_be_spelled_in_three_ways(new_run, factors):
    def make(weights):
        outer = {"params": ["embedding", "fc.bias"], "use_muon": False}
        groups = grouped(weights, {"params": ["conv", "fc.weight"]}, outer)
        return optim.Muon(groups, lr=0.02, adamw_lr=0.003, adamw_betas=(0.8, 0.9))

    options = dict(lr=0.02, adamw_lr=0.003, adamw_betas=(0.8, 0.9))
    adamw = spec("adamw", lr=0.003, betas=(0.8, 0.9), weight_decay=0.1)
    for group in [
        (["embedding", "fc.bias"], spec("muon", use_muon=False, **options)),
        (["embedding"], spec("muon", use_muon=False, **options)),
        (["embedding"], adamw),
    ]:
        setup = {"algorithm": spec("muon", **options), "groups": [group]}
        assert_relays(new_run, make, setup, factors=factors)


def test_without_a_schedule_rust_goes_on_at_the_schedulers_rate(new_run):
    def make(weights):
        return optim.AdamW(weights.items(), 0.03)

    factors = [1, 0.9, 0.8] + [0.3] * STEPS
    moved = new_run().in_torch(HANDOVER, make, factors).in_rust(STEPS, algorithm=spec("adamw"))
    assert_same(moved.weights, new_run().in_torch(STEPS, make, factors).weights)


def test_a_rounding_that_reaches_no_weight_is_no_obstacle(new_run):
    def make(weights):
        halves = {"params": ["conv", "fc.bias"], "rounding": "master"}
        return optim.Lion(grouped(weights, {"params": ["embedding", "fc.weight"]}, halves), 0.03)

    setup = {"algorithm": spec("lion", lr=0.03), "rounding": "master"}
    assert_relays(new_run, make, setup, dtypes=(torch.float32, torch.bfloat16))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"weight_decay": 0.5}, '"fc.bias": its weight_decay is 0.5 in the checkpoint'),
        ({"rounding": "master"}, '"fc.bias": it has another rounding'),
        ({"state_dtype": torch.bfloat16}, '"fc.bias": it has another state dtype'),
        ({"seed": 1}, '"fc.bias": it has another seed'),
    ],
)
def test_a_real_difference_is_refused(new_run, other, message):
    def make(weights):
        rest = {"params": ["embedding", "conv", "fc.weight"]}
        return optim.Lion(grouped(weights, rest, {"params": ["fc.bias"]} | other))

    with pytest.raises(ValueError, match=message):
        new_run(dtypes=(torch.bfloat16,)).in_torch(1, make).in_rust(2, algorithm=spec("lion"))


@with_and_without_a_schedule
def test_for_model_spares_biases_in_rust_too(new_run, factors):
    def make(weights):
        model = torch.nn.ParameterDict({name: weights[name] for name in ("embedding", "conv")})
        model.fc = torch.nn.Linear(5, 4)
        model.fc.weight, model.fc.bias = weights["fc.weight"], weights["fc.bias"]
        return optim.Muon.for_model(model, head=[])

    rates = dict(lr=0.02, adamw_lr=0.003)
    groups = [
        (["embedding", "conv"], spec("muon", use_muon=False, **rates)),
        (["fc.bias"], spec("muon", use_muon=False, weight_decay=0.0, **rates)),
    ]
    setup = {"algorithm": spec("muon", **rates), "groups": groups}
    _, moved = assert_relays(new_run, make, setup, factors=factors)
    assert [group["base_lr"] for group in moved.param_groups] == [0.02, 0.02]

"""The matrix methods in PyTorch: against their oracles, and with the ecosystem around them."""

import copy
import math

import numpy as np
import pytest
import pytorch_optimizer
import torch
import transformers
from torch import nn

import surefoot
import surefoot.torch as optim
from support import assert_same, params_of, run, set_grads, snapshot, through_a_file, weights

FAMILY = {
    optim.Muon: {},
    optim.SOAP: {"precondition_frequency": 3},
    optim.Shampoo: {"precondition_frequency": 3, "precondition_warmup": 0, "block_size": 4},
    optim.Kron: {"precondition_frequency": 3, "precondition_warmup": 0},
    optim.Stiefel: {"momentum": 0.9},
}
every_class = pytest.mark.parametrize("cls", FAMILY, ids=lambda cls: cls.__name__)


def newton_schulz(x):
    x = x / np.linalg.norm(x)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


def movement(make, shapes, steps, dtype=torch.float32):
    start = weights(dtype, shapes)
    end = run(make(weights(dtype, shapes)), range(steps))
    return [(after - before).detach() for after, before in zip(end, start, strict=True)]


def assert_near(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("rule", [None, "original", "match_rms_adamw", "spectral_unclamped"])
def test_muon_follows_torch_as_closely_as_bf16_allows(rule, nesterov):
    options = dict(lr=0.02, weight_decay=0.3, momentum=0.9, nesterov=nesterov, adjust_lr_fn=rule)
    ours, theirs = (
        movement(lambda params, cls=cls: cls(params, **options), [(48, 16), (16, 48), (24, 24)], 5)
        for cls in (optim.Muon, torch.optim.Muon)
    )
    assert_near(ours, theirs, 0.03)


@pytest.mark.parametrize("shape", [(96, 32), (32, 96), (40, 40)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_muon_follows_numpy_closely(shape, dtype, tolerance):
    param = nn.Parameter(torch.zeros(shape, dtype=dtype))
    run(optim.Muon([param], lr=1.0), [0])
    expected = -math.sqrt(max(1, shape[0] / shape[1])) * newton_schulz(param.grad.double().numpy())
    assert_near([param.detach().double()], [torch.from_numpy(expected)], tolerance)


def test_muon_continues_from_a_checkpoint_of_torchs():
    theirs = torch.optim.Muon(weights(shapes=[(32, 16)]), lr=0.02)
    start = copy.deepcopy(run(theirs, range(3)))
    ours = optim.Muon(copy.deepcopy(start))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    moved = [[(run(it, [3])[0] - start[0]).detach()] for it in (ours, theirs)]
    assert_near(*moved, 0.03)


@pytest.mark.parametrize("options", [{}, {"shampoo_beta": 0.8, "max_precondition_dim": 8}])
def test_soap_follows_pytorch_optimizer(options):
    options = options | dict(lr=0.01, betas=(0.9, 0.95), weight_decay=0.1, precondition_frequency=4)
    shapes = [(8, 8), (12, 12), (3, 4, 5), (9,)] + [(6, 20)] * ("shampoo_beta" in options)
    ours, theirs = (
        movement(lambda params, cls=cls: cls(params, **options), shapes, 14, torch.float64)
        for cls in (optim.SOAP, pytorch_optimizer.SOAP)
    )
    # The oracle's QR is in f32 whatever the dtype.
    assert_near(ours, theirs, 2e-5)


def test_shampoo_follows_numpy():
    param = nn.Parameter(torch.zeros(12, 20, dtype=torch.float64))
    optimizer = optim.Shampoo([param], lr=0.1, betas=(0.0, 0.5), grafting="sgd", matrix_eps=1e-4)

    def root(covariance):
        values, vectors = np.linalg.eigh(covariance)
        return vectors * (values + 1e-4 * values[-1]) ** -0.25 @ vectors.T

    expected, left, right = 0, 0, 0
    for step in range(5):
        grad = run(optimizer, [step])[0].grad.numpy()
        left, right = (left + grad @ grad.T) / 2, (right + grad.T @ grad) / 2
        update = root(left) @ grad @ root(right)
        expected = expected - 0.1 * update * np.linalg.norm(grad) / np.linalg.norm(update)
    assert_near([param.detach()], [torch.from_numpy(expected)], 1e-11)


@every_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resume_is_exact_across_a_refresh(cls, dtype):
    steady = cls(weights(dtype), **FAMILY[cls])
    resumed = cls(copy.deepcopy(run(steady, range(2))))
    resumed.load_state_dict(through_a_file(steady.state_dict()))
    run(steady, range(2, 8))
    run(resumed, range(2, 8))
    assert_same(snapshot(resumed), snapshot(steady))


@every_class
def test_a_skipped_step_changes_nothing(cls):
    optimizer = cls(weights(), guard=surefoot.Guard(), **FAMILY[cls])
    params = run(optimizer, range(2))
    before = snapshot(optimizer)
    params[0].grad[0, 0] = math.nan
    optimizer.step()
    assert optimizer.last_step.skipped
    assert_same(snapshot(optimizer), before)


@every_class
def test_layout_changes_no_bit(cls):
    shapes = [(6, 6), (4, 3, 2, 2)]
    square, kernel = (param.detach() for param in weights(torch.bfloat16, shapes))
    strided = [square.T.contiguous().T, kernel.contiguous(memory_format=torch.channels_last)]
    dense = run(cls(weights(torch.bfloat16, shapes), **FAMILY[cls]), range(5))
    assert_same(run(cls([nn.Parameter(it) for it in strided], **FAMILY[cls]), range(5)), dense)


@every_class
def test_a_step_on_zeros_makes_every_slot_and_stays_finite(cls):
    template, trained = cls(weights(), lr=0.0, **FAMILY[cls]), cls(weights(), **FAMILY[cls])
    for param in params_of(template):
        param.grad = torch.zeros_like(param)
    template.step()
    run(trained, range(5))
    made, needed = (
        [(key, value) for entry in it.state.values() for key, value in entry.items()]
        for it in (template, trained)
    )
    assert [(k, np.shape(v)) for k, v in made] == [(k, np.shape(v)) for k, v in needed]
    assert all(torch.as_tensor(value).isfinite().all() for _, value in made)


@pytest.mark.parametrize(
    ("cls", "option", "value"),
    [
        (optim.Muon, "ns_steps", 100),
        (optim.Muon, "adjust_lr_fn", "other"),
        (optim.Muon, "adamw_lr", -1.0),
        (optim.SOAP, "precondition_frequency", 0),
        (optim.Shampoo, "block_size", 0),
        (optim.Shampoo, "grafting", "other"),
        (optim.Kron, "precondition_lr", 1.0),
    ],
)
def test_a_bad_option_is_a_value_error(cls, option, value):
    with pytest.raises(ValueError, match=f"{option}|other"):
        cls(weights(), **{option: value})


def test_schedulers_reach_the_adamw_part():
    def scheduled(optimizer):
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        for step in range(4):
            params = run(optimizer, [step])
            scheduler.step()
        return params

    shapes = [(5,), (4, 3), (2, 6)]
    bias, table, head = weights(shapes=shapes)
    groups = [
        {"params": [bias]},
        {"params": [table], "use_muon": False},
        {"params": [head], "use_muon": False, "lr": 0.25, "betas": (0.5, 0.6), "eps": 0.1},
    ]
    ours = optim.Muon(groups, lr=0.02, adamw_lr=0.125, adamw_betas=(0.8, 0.9), weight_decay=0.2)
    bias, table, head = weights(shapes=shapes)
    groups = [{"params": [bias, table]}, groups[2] | {"params": [head]}]
    theirs = optim.AdamW(groups, lr=0.125, betas=(0.8, 0.9), weight_decay=0.2)
    assert_same(scheduled(ours), scheduled(theirs))


def test_one_cycle_drives_muon():
    optimizer = optim.Muon.for_model(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.003], total_steps=10)
    for step in range(2):
        run(optimizer, [step])
        scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.02, 0.003])


def treatment(optimizer):
    def of(group):
        return (group["stack_axes"], group["output_axis"]) if group["use_muon"] else "adamw"

    return {name: of(group) for group in optimizer.param_groups for name in group["param_names"]}


def tiny_gpt2(cls=transformers.GPT2LMHeadModel, **options):
    torch.manual_seed(0)
    sizes = dict(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    return cls(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **options))


@pytest.mark.parametrize("tied", [True, False])
def test_for_model_sorts_gpt2(tied):
    model = tiny_gpt2(tie_word_embeddings=tied)
    found = treatment(optim.Muon.for_model(model))
    assert found.keys() == dict(model.named_parameters()).keys()
    layers = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    matrices = {name: kind for name, kind in found.items() if kind != "adamw"}
    assert matrices == {f"transformer.h.0.{layer}.weight": (0, 1) for layer in layers}


def test_for_model_sorts_other_layers():
    model = nn.Module()
    model.token = nn.Parameter(torch.zeros(1, 3, 4))
    model.up = nn.ConvTranspose2d(2, 3, 2, bias=False)
    model.down = nn.Conv1d(2, 3, 2, bias=False)
    model.experts = nn.ParameterDict({"weight": torch.zeros(2, 3, 4)})
    model.blocks = nn.ModuleList([nn.Linear(4, 4, bias=False)])
    expected = {"token": "adamw", "up.weight": (0, 1), "down.weight": (0, 0)}
    expected |= {"experts.weight": (1, 0), "blocks.0.weight": (0, 0)}
    assert treatment(optim.Muon.for_model(model)) == expected
    with_head = treatment(optim.Muon.for_model(model, head=model.down))
    assert with_head == expected | {"down.weight": "adamw"}
    with pytest.raises(ValueError, match="head"):
        optim.Muon.for_model(model, head=nn.Linear(2, 2))


def test_for_model_orthogonalises_only_matrices():
    model = nn.Module()
    model.gain = nn.Parameter(torch.ones(4, 1, 1))
    model.position_bias = nn.Parameter(torch.ones(4, 4))
    model.norm = nn.LayerNorm([4, 4])
    model.rms = nn.RMSNorm([4, 4])
    assert set(treatment(optim.Muon.for_model(model)).values()) == {"adamw"}


@pytest.mark.parametrize(
    ("make", "name", "expected"),
    [
        (lambda: nn.Conv1d(2, 3, 2), "weight", (0, 0)),
        (lambda: nn.ConvTranspose1d(2, 3, 2), "weight", (0, 1)),
        (lambda: transformers.pytorch_utils.Conv1D(3, 2), "weight", (0, 1)),
        (lambda: nn.LayerNorm([2, 3]), "weight", "adamw"),
        (lambda: nn.ParameterDict({"bias": torch.ones(2, 3)}), "bias", "adamw"),
    ],
)
def test_for_model_looks_through_parametrizations(make, name, expected):
    layer = nn.utils.parametrizations.weight_norm(make(), name)
    for model, prefix in [(layer, ""), (nn.Sequential(layer), "0.")]:
        found = treatment(optim.Muon.for_model(model))
        length, direction = (found[f"{prefix}parametrizations.{name}.original{i}"] for i in "01")
        assert (length, direction) == ("adamw", expected)


def test_one_cycle_takes_a_peak_for_each_group():
    optimizer = optim.Muon.for_model(tiny_gpt2(), lr=0.02, adamw_lr=0.003)
    peaks = [group["base_lr"] for group in optimizer.param_groups]
    optim.lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=10, div_factor=10)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.002, 0.0003])


def test_soap_takes_minus_one_for_the_default_shampoo_beta():
    assert_same(*(run(optim.SOAP(weights(), shampoo_beta=it), range(12)) for it in (-1, None)))


def test_a_conv1d_moves_as_the_same_linear_layer_would():
    stored, linear = transformers.pytorch_utils.Conv1D(12, 4), nn.Linear(4, 12)
    linear.weight.data = stored.weight.data.T.clone()
    set_grads([linear.weight], 0)
    stored.weight.grad = linear.weight.grad.T.contiguous()
    optim.Muon.for_model(stored, lr=0.1).step()
    optim.Muon(linear.parameters(), lr=0.1).step()
    torch.testing.assert_close(stored.weight.T, linear.weight)


def test_for_model_trains_under_trainer(tmp_path):
    model, tokens = tiny_gpt2(), torch.arange(8)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=20, use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True
    )
    optimizer = optim.Muon.for_model(model, lr=0.02, adamw_lr=0.02)
    data = [{"input_ids": tokens, "labels": tokens}] * 8
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()
    assert model.eval()(tokens[None], labels=tokens[None]).loss < 0.6 * math.log(32)
    assert [group["lr"] for group in optimizer.param_groups] == [0, 0]

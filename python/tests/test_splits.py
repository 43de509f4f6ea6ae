"""Fused weights as their separate matrices, cautious decay, and Muon's relatives."""

import copy
from inspect import signature

import pytest
import torch
import transformers
from torch import nn

import surefoot.torch as optim
from support import FAMILY, assert_same

RELATIVES = [optim.Muon, optim.NorMuon, optim.SOAPMuon]


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def train(cls, shape, cut=lambda tensor: [tensor], **options):
    params = [nn.Parameter(it.contiguous().clone()) for it in cut(noise(shape, 0))]
    optimizer = cls(params, lr=0.01, **options)
    for step in range(1, 13):
        for param, grad in zip(params, cut(noise(shape, step)), strict=True):
            param.grad = grad.contiguous()
        optimizer.step()
    return [it.detach() for it in params]


@pytest.mark.parametrize("cls", [*RELATIVES, optim.SOAP, optim.Shampoo, optim.Stiefel])
@pytest.mark.parametrize("splits", [(5, 5, 5), (6, 4, 4)])
def test_a_split_weight_moves_as_its_parts_would(cls, splits):
    shape = (sum(splits), 5)
    (fused,) = train(cls, shape, splits=splits)
    torch.testing.assert_close(fused, torch.cat(train(cls, shape, lambda it: it.split(splits))))


@pytest.mark.parametrize("cls", RELATIVES)
def test_splits_follow_the_output_axis_of_each_matrix_of_a_stack(cls):
    def cut(tensor):
        return [part.T for matrix in tensor for part in matrix.split((6, 4), 1)]

    (fused,) = train(cls, (2, 5, 10), splits=(6, 4), stack_axes=1, output_axis=1)
    torch.testing.assert_close(cut(fused), train(cls, (2, 5, 10), cut))


def test_kron_keeps_factors_for_each_split():
    param = nn.Parameter(noise((14, 5), 0))
    param.grad = noise((14, 5), 1)
    optimizer = optim.Kron([param], splits=(6, 4, 4))
    optimizer.step()
    assert optimizer.state[param]["factors"].numel() == 6**2 + 2 * 4**2 + 3 * 5**2


@pytest.mark.parametrize("cls", [*RELATIVES, optim.SOAP, optim.Shampoo, optim.Kron])
def test_splits_that_do_not_fit_are_refused(cls):
    with pytest.raises(ValueError, match=r"splits is \[4, 4\], but it has 9 outputs"):
        train(cls, (9, 4), splits=(4, 4))
    with pytest.raises(ValueError, match="splits must be"):
        train(cls, (9, 4), splits=(9, 0))
    assert_same(train(cls, (9,), splits=(4, 4)), train(cls, (9,)))


@pytest.mark.parametrize("cls", [optim.SOAPMuon, optim.SOAP, optim.Shampoo, optim.Kron])
@pytest.mark.parametrize("form", ["state dict", "checkpoint"])
def test_factors_bring_their_splits_along(cls, form, tmp_path):
    params = [nn.Parameter(noise((6, 4), 0)) for _ in range(2)]
    for param in params:
        param.grad = noise((6, 4), 1)
    # These splits have as many entries in their factors as the whole matrix has.
    first, second = cls([("w", params[0])]), cls([("w", params[1])], splits=[2, 4])
    first.step()
    params[1].data.copy_(params[0])
    if form == "state dict":
        second.load_state_dict(first.state_dict())
    else:
        first.save(tmp_path / "saved")
        second.load(tmp_path / "saved")
    first.step()
    second.step()
    assert_same(params[1], params[0])


def test_splits_cannot_be_edited_in_mid_run():
    param = nn.Parameter(noise((6, 4), 0))
    param.grad = noise((6, 4), 1)
    optimizer = optim.SOAP([param], splits=[2, 4])
    optimizer.step()
    optimizer.param_groups[0]["splits"].reverse()
    with pytest.raises(ValueError, match="splits cannot change"):
        optimizer.step()


def test_soap_muon_with_no_factors_is_muon():
    found = train(optim.SOAPMuon, (7, 5), max_precondition_dim=1, momentum=0.95)
    assert_same(found, train(optim.Muon, (7, 5)))


def phi3():
    sizes = dict(hidden_size=16, intermediate_size=20, num_attention_heads=4, num_key_value_heads=1)
    tokens = dict(vocab_size=30, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return transformers.Phi3ForCausalLM(
        transformers.Phi3Config(num_hidden_layers=1, **sizes, **tokens)
    )


def bigcode():
    sizes = dict(n_embd=24, n_head=4, n_layer=1, vocab_size=30)
    return transformers.GPTBigCodeForCausalLM(transformers.GPTBigCodeConfig(**sizes))


def gpt2():
    sizes = dict(n_embd=8, n_head=2, n_layer=1, vocab_size=30, add_cross_attention=True)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (phi3, {"self_attn.qkv_proj.weight": (16, 4, 4), "mlp.gate_up_proj.weight": (20, 20)}),
        (gpt2, {"attn.c_attn.weight": (8, 8, 8), "crossattention.c_attn.weight": (8, 8)}),
        (bigcode, {"attn.c_attn.weight": (24, 6, 6)}),
        (lambda: nn.TransformerEncoderLayer(8, 2, 12), {"self_attn.in_proj_weight": (8, 8, 8)}),
    ],
)
def test_for_model_finds_fused_weights(build, expected):
    def found(optimizer):
        groups = [it for it in optimizer.param_groups if it.get("splits")]
        return {".".join(it["param_names"][0].split(".")[-3:]): it["splits"] for it in groups}

    model = build()
    assert found(optim.SOAPMuon.for_model(model)) == expected
    assert found(optim.Muon.for_model(model, split_fused=True)) == expected
    assert not found(optim.Muon.for_model(model))


@pytest.mark.parametrize("cls", RELATIVES)
@pytest.mark.parametrize("form", ["state dict", "checkpoint"])
def test_a_split_model_resumes_exactly(cls, form, tmp_path):
    def steps(model, optimizer, numbers):
        for step in numbers:
            for param in model.parameters():
                param.grad = noise(param.shape, step).float()
            optimizer.step()
        return list(model.state_dict().values())

    model = phi3()
    first = cls.for_model(model, split_fused=True, cautious_weight_decay=True)
    steps(model, first, range(3))
    twin = copy.deepcopy(model)
    second = cls.for_model(twin, split_fused=True)
    if form == "state dict":
        second.load_state_dict(copy.deepcopy(first.state_dict()))
    else:
        first.save(tmp_path / "saved")
        second.load(tmp_path / "saved")
    assert_same(steps(twin, second, range(3, 6)), steps(model, first, range(3, 6)))


@pytest.mark.parametrize("cls", [optim.AdamW, optim.Lion, optim.Muon, optim.Shampoo])
def test_cautious_decay_spares_what_the_step_moves_away_from_zero(cls):
    def step(**options):
        param = nn.Parameter(noise((6, 5), 0))
        param.grad = noise((6, 5), 1)
        cls([param], lr=0.01, **options).step()
        return param.detach()

    start, spared, decayed = noise((6, 5), 0), step(weight_decay=0.0), step(weight_decay=0.5)
    is_outward = (spared - start) * start > 0
    assert 0 < is_outward.sum() < 30
    found = step(weight_decay=0.5, cautious_weight_decay=True)
    assert_same(found, torch.where(is_outward, spared, decayed))


@pytest.mark.parametrize("cls", [it for it in FAMILY if "weight_decay" in signature(it).parameters])
def test_cautious_decay_has_an_effect_or_is_refused(cls):
    plain = train(cls, (6, 5), weight_decay=0.1)
    try:
        assert not torch.equal(
            *plain, *train(cls, (6, 5), weight_decay=0.1, cautious_weight_decay=True)
        )
    except ValueError as error:
        assert "needs a decoupled decay" in str(error)  # noqa: PT017


@pytest.mark.parametrize("cls", [optim.SOAP, optim.Shampoo, optim.Kron, optim.Stiefel])
def test_the_other_matrix_methods_sort_a_model_too(cls):
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    optimizer = cls.for_model(model, weight_decay=0.1)
    group_of = {name: it for it in optimizer.param_groups for name in it["param_names"]}
    fused = group_of["transformer.h.0.attn.c_attn.weight"]
    assert (fused["splits"], fused["output_axis"], fused["weight_decay"]) == ((8, 8, 8), 1, 0.1)
    assert group_of["transformer.ln_f.weight"]["weight_decay"] == 0
    tokens = torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    if cls is optim.Stiefel:
        for part in model.transformer.h[0].attn.c_attn.weight.split(8, 1):
            torch.testing.assert_close(part.T @ part, torch.eye(8))
        assert model.transformer.wte.weight.norm() < 1


def test_a_load_brings_the_estimator_that_made_the_factors():
    plain, kl = (
        optim.SOAP([nn.Parameter(noise((3, 3), 0))], estimator=it) for it in ("shampoo", "kl")
    )
    kl.load_state_dict(plain.state_dict())
    assert "estimator" not in kl.param_groups[0]

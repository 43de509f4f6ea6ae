"""Which parameters `Muon.for_model` orthogonalises, and which of them decay."""

import argparse
import copy
import inspect
import math
import re
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers
from torch import nn

import surefoot.torch as optim
from support import set_grads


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


def module(**members):
    model = nn.Module()
    for name, member in members.items():
        setattr(model, name, member)
    return model


def raw(*shape):
    return nn.Parameter(torch.ones(shape))


def hf(name, **sizes):
    cls = getattr(transformers, name)
    return cls(cls.config_class(num_hidden_layers=2, **sizes))


def lora(name, **options):
    return peft.get_peft_model(hf(name), peft.LoraConfig(**options))


def tower():
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 8))


# Each model, and a pattern for exactly those of its matrices that go to AdamW.
MODELS = {
    "head first": (lambda: module(a=nn.Linear(8, 3), b=tower()), "^a"),
    "square head first": (lambda: module(head=nn.Linear(8, 8), b=tower()), "^head"),
    "hidden fc": (lambda: module(fc=nn.Linear(4, 8), b=nn.Linear(8, 8), z=nn.Linear(8, 4)), "^z"),
    "heads of attention": (
        lambda: module(heads=nn.ModuleList([module(query=nn.Linear(8, 8))]), z=nn.Linear(8, 3)),
        "^z",
    ),
    "list of layers": (lambda: nn.ModuleList(map(nn.Linear, (3, 8, 8), (8, 8, 3))), "^2"),
    "two heads": (lambda: module(pi=nn.Linear(8, 3), b=tower(), v=nn.Linear(8, 2)), "^(pi|v)"),
    "dict of heads": (
        lambda: module(heads=nn.ModuleDict({"x": nn.Linear(8, 8), "y": tower()}), b=tower()),
        r"^heads\.(x|y\.2)",
    ),
    "nested": (lambda: nn.Sequential(tower(), nn.Sequential(nn.Linear(8, 5))), "^1"),
    "convolutional": (
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 3, 1)),
        "^[12]",
    ),
    "flattened": (
        lambda: module(a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(4, 6, 3), c=nn.Linear(54, 2)),
        "^c",
    ),
    "recurrent": (lambda: module(c=nn.Linear(8, 3), a=nn.Linear(5, 6), b=nn.LSTM(6, 8)), "^c"),
    "attention": (lambda: module(table=raw(9, 8), a=nn.MultiheadAttention(8, 2)), "^table"),
    "mamba": (lambda: hf("MambaForCausalLM"), "embeddings|A_log|conv1d"),
    "experts": (lambda: hf("MixtralForCausalLM"), "embed_tokens|lm_head"),
    "qa": (lambda: hf("BertForQuestionAnswering"), "_embeddings|qa_outputs"),
    "deep head": (lambda: hf("RobertaForSequenceClassification"), "_embeddings|out_proj"),
    "pre_classifier": (
        lambda: hf("DistilBertForSequenceClassification"),
        "_embeddings|^classifier",
    ),
    "lora": (
        lambda: lora("LlamaForCausalLM", target_modules=["embed_tokens", "q_proj", "lm_head"]),
        "embed_tokens|lm_head",
    ),
    "lora score": (
        lambda: lora("LlamaForSequenceClassification", task_type="SEQ_CLS"),
        "embed_tokens|score",
    ),
    "deit": (lambda: timm.create_model("deit_tiny_distilled_patch16_224"), "pos_embed|^head"),
    "no head": (lambda: timm.create_model("vit_tiny_patch16_224", num_classes=0), "pos_embed"),
    "mobilenet": (lambda: timm.create_model("mobilenetv3_small_050"), "conv_dw|classifier"),
    "dla": (lambda: timm.create_model("dla34"), "^fc"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", MODELS)
def test_only_hidden_layers_that_mix_channels_are_orthogonalised(case):
    make, pattern = MODELS[case]
    with torch.device("meta"):
        model = make()
    found = treatment(optim.Muon.for_model(model))
    matrices = [name for name, it in model.named_parameters() if it.squeeze().ndim > 1]
    expected = [name for name in matrices if not re.search(pattern, name)]
    assert {name for name in found if found[name] != "adamw"} == set(expected)


def test_several_heads_can_be_named():
    model = module(a=nn.Linear(4, 4), b=nn.Linear(4, 4), head=nn.Linear(4, 4))
    found = treatment(optim.Muon.for_model(model, head=[model.a, model.b]))
    assert [name for name in found if found[name] != "adamw"] == ["head.weight"]


@pytest.mark.parametrize("copied", [False, True])
def test_gains_and_biases_do_not_decay(copied):
    model = module(gain=raw(4, 1, 1), A_log=raw(4, 4), table=nn.Embedding(3, 4))
    model.body = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm([2, 2]), nn.Linear(4, 1))
    optimizer = optim.Muon.for_model(model, lr=0.5, adamw_lr=0.25, weight_decay=0.5)
    if copied:
        model, optimizer = copy.deepcopy((model, optimizer))
    for param in model.parameters():
        param.grad = torch.zeros_like(nn.init.ones_(param))
    optimizer.step()
    found = {name: it.mean().item() for name, it in model.named_parameters()}
    decayed = {"body.0.weight": 0.75, "table.weight": 0.875, "body.2.weight": 0.875}
    assert found == dict.fromkeys(found, 1.0) | decayed


def test_printing_shows_the_routing():
    layers = [nn.Linear(4, 4) for _ in range(40)]
    printed = str(optim.Muon.for_model(nn.Sequential(*layers, nn.Linear(4, 2))))
    assert "Muon at lr=0.02, weight_decay=0.1:\n        *.weight (x40)\n" in printed
    assert "AdamW at lr=0.003, weight_decay=0:\n        *.bias (x41)\n" in printed
    assert "AdamW at lr=0.003, weight_decay=0.1:\n        40.weight\n" in printed


def test_for_models_default_rates_beat_adamw_on_a_small_gpt():
    windows = torch.tensor([*Path(inspect.getfile(argparse)).read_bytes()]).unfold(0, 32, 32)

    def loss_after_training(make):
        torch.manual_seed(0)
        sizes = dict(vocab_size=256, n_positions=32, n_embd=64, n_layer=2, n_head=2)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
        optimizer, (held_out, seen) = make(model), (windows[::10], windows[1::2])
        for _ in range(100):
            batch = seen[torch.randint(len(seen), (16,))]
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        return model(held_out, labels=held_out).loss.item()

    rivals = [lambda it, lr=lr: optim.AdamW(it.parameters(), lr) for lr in (1e-3, 3e-3, 1e-2)]
    ours, *theirs = map(loss_after_training, [optim.Muon.for_model, *rivals])
    print(ours, theirs)
    assert ours < min(theirs)

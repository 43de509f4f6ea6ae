"""An argument of the wrong type is a `TypeError` that names it, at every entry point."""

import numpy as np
import pytest
import torch
from torch import nn

import surefoot
import surefoot.torch as optim
from support import assert_same, weights
from surefoot import Guard

MODEL = nn.Sequential(nn.Linear(2, 2))


def minimize(fun=np.sum, **keywords):
    surefoot.minimize(fun, [1.0], **keywords)


CALLS = {
    "blocks must be a tensor, not ndarray": lambda: optim.block_inverse(np.eye(2)[None]),
    "each of parameters must be a tensor, not tuple": lambda: optim.clip_grad_norm_(
        MODEL.named_parameters(), 1
    ),
    "each optimizer must be": lambda: optim.step_together([optim.SGD(weights())]),
    "model must be a module, not generator": lambda: optim.Muon.for_model(MODEL.parameters()),
    "head must be a module, not str": lambda: optim.Muon.for_model(MODEL, head="0"),
    "each of exclude must be a module, not str": lambda: optim.KFAC(MODEL, exclude=["0"]),
    "grad_scaler must be a GradScaler, not float": lambda: optim.KFAC(MODEL, grad_scaler=8.0),
    "process_group must be a ProcessGroup, not str": lambda: optim.KFAC(MODEL, process_group="all"),
    "guard must be a surefoot.Guard": lambda: optim.SGD([{"params": weights(), "guard": 1.0}]),
    "PathLike object, not int": lambda: optim.SGD(MODEL.named_parameters()).load(0),
    "loss must be a tensor, not list": lambda: optim.SGD(weights()).scale([torch.ones(())]),
    "closure must be callable, not NoneType": lambda: optim.LBFGS(weights()).step(None),
    "closure's loss must be a number": lambda: optim.LBFGS(weights()).step(lambda: None),
    "lr must be a number, got 'fast'": lambda: optim.LBFGS(weights(), lr="fast"),
    "tolerance_grad must be a number": lambda: optim.LBFGS(weights(), tolerance_grad=None),
    "tolerance_change must be a number": lambda: optim.LBFGS(weights(), tolerance_change="0"),
    "max_norm must be a number, got '1'": lambda: Guard("1"),
    "eps must be a number, got None": lambda: Guard(eps=None),
    "loss_scale must be a number": lambda: Guard(loss_scale=[1]),
    "a number or 'dynamic', got True": lambda: Guard(loss_scale=True),
    "exclude must be a list of modules, not Linear": lambda: optim.KFAC(MODEL, exclude=MODEL[0]),
    "closure must be callable, not Tensor": lambda: optim.SGD(weights()).step(torch.ones(())),
    "fun must be callable, not float": lambda: minimize(1.0),
    "callback must be callable, not int": lambda: minimize(callback=1),
    "jac must be callable, not ndarray": lambda: minimize(jac=np.ones(2)),
    "options must be a dict, not list": lambda: minimize(options=["maxiter"]),
    "gtol must be a number": lambda: minimize(options={"gtol": "small"}),
    "^tol must be a number": lambda: minimize(tol="small"),
}


@pytest.mark.parametrize("message", CALLS)
def test_a_wrong_type_is_named(message):
    with pytest.raises(TypeError, match=message):
        CALLS[message]()


@pytest.mark.parametrize(
    "optimizer", [optim.SGD(weights()), optim.LBFGS(weights()), optim.KFAC(nn.Linear(2, 2))]
)
def test_what_is_no_optimizers_state_dict_is_refused(optimizer):
    with pytest.raises(TypeError, match="state_dict must be a dict, not str"):
        optimizer.load_state_dict("optimizer.pt")
    own = optimizer.state_dict()
    spoilt = [{"state": []}, {"state": {0: 1}}, {"param_groups": [1]}, {"param_groups": [{}]}]
    for saved in (MODEL.state_dict(), {"optimizer": own}, *(own | it for it in spoilt)):
        with pytest.raises(ValueError, match="not an optimizer's state dict"):
            optimizer.load_state_dict(saved)


def test_blocks_may_be_sparse():
    blocks = torch.eye(2)[None] * 4
    assert_same(optim.block_inverse(blocks.to_sparse()), blocks / 16)

"""Sparse gradients cost what they hold."""

import subprocess
import sys

import pytest
import torch
from torch.nn import Parameter

import surefoot.torch as optim
from support import assert_same, randoms
from surefoot import Guard

BY_ROWS = pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])


def sparse(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


@BY_ROWS
@pytest.mark.parametrize("sparse_axes", [1, 2, 3])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_any_sparse_axes_and_strides_follow_torch(name, sparse_axes, is_transposed):
    shape = (5, 4, 3)

    def trained(library, **options):
        [start] = randoms(0, torch.float64, [shape])
        weight = Parameter(start.mT.contiguous().mT if is_transposed and options else start)
        optimizer = getattr(library, name)([weight], lr=0.1, **options)
        for step in range(4):
            indices = torch.randint(3, (sparse_axes, 2 * step), generator=torch.manual_seed(step))
            [values] = randoms(step, torch.float64, [(2 * step, *shape[sparse_axes:])])
            weight.grad = sparse(indices, values, shape)
            if not options:
                weight.grad *= min(1, 1 / (weight.grad.to_dense().norm().item() + 1e-6))
            optimizer.step()
        return weight

    torch.testing.assert_close(trained(optim, guard=Guard(max_norm=1)), trained(torch.optim))


@BY_ROWS
def test_the_guard_sees_the_sums_of_repeated_rows(name):
    weight = Parameter(torch.zeros(4, 1))
    optimizer = getattr(optim, name)([weight], guard=Guard())
    weight.grad = sparse([[1, 2, 1]], [[1.0], [4.0], [2.0]], (4, 1))
    optimizer.step()
    assert optimizer.last_step.grad_norm == 5
    before, weight.grad = weight.clone(), sparse([[1, 1]], [[3e38], [3e38]], (4, 1))
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert_same(weight, before)


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_is_refused(index):
    weight = Parameter(torch.zeros(4, 2))
    weight.grad = sparse([[0, index]], torch.ones(2, 2), (4, 2))
    with pytest.raises(ValueError, match=f'"w".*index {index}'):
        optim.SGD([("w", weight)]).step()
    assert not weight.any()


PEAK = """
import sys, torch, surefoot, surefoot.torch as optim

def peak():
    return int(next(it for it in open("/proc/self/status") if it.startswith("VmHWM")).split()[1])

for name in ("SGD", "Adagrad", "SparseAdam"):
    table = torch.nn.Embedding(250_000, 64, sparse=True)
    optimizer = getattr(optim, name)(table.parameters(), guard=surefoot.Guard())
    table(torch.randint(250_000, (4096,))).sum().backward()
    optimizer.step()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = peak()
    optimizer.step()
    optim.clip_grad_norm_(table.parameters(), float("inf"))
    print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of memory")
def test_a_step_makes_no_dense_copy():
    rises = subprocess.check_output([sys.executable, "-c", PEAK], text=True).split()
    # In KiB. The gradient has 1 MiB, and the table 61.
    assert len(rises) == 3
    assert max(map(int, rises)) < 4096


@BY_ROWS
def test_an_emptied_gradient_can_grow_again(name):
    table = torch.nn.Embedding(6, 3, sparse=True)
    optimizer, before = getattr(optim, name)(table.parameters()), table.weight.clone()
    for row in range(3):
        table(torch.tensor([row])).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    assert (table.weight != before).all(1).tolist() == [True] * 3 + [False] * 3

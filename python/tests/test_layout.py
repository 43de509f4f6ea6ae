"""Any memory layout gives the right result, and an impossible tensor a clear error."""

import subprocess
import sys

import pytest
import torch
from torch.nn import Parameter

import surefoot.torch as optim
from support import assert_same, every_method, parameter, randoms, run, snapshot, weights
from surefoot import Guard

SHAPE = (2, 3, 4, 5)


def spaced(values):
    return torch.zeros(*values.shape, 2, dtype=values.dtype)[..., 0].copy_(values)


def unaligned(values):
    return torch.zeros(values.numel() + 1, dtype=values.dtype)[1:].view(values.shape).copy_(values)


def misaligned(values):
    """At an odd address, as weights can be in a safetensors file that was mapped into memory."""
    memory = torch.frombuffer(bytearray(values.nbytes + 1), dtype=values.dtype, offset=1)
    return memory.view(values.shape).copy_(values)


LAYOUTS = [
    torch.clone,
    lambda values: values.mT.contiguous().mT,
    lambda values: values.contiguous(memory_format=torch.channels_last),
    spaced,
    unaligned,
    misaligned,
]


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layout_changes_no_bit(make, dtype):
    def trained(weight_layout, grad_layout):
        start, *grads = randoms(0, dtype, [SHAPE] * 4)
        weight = Parameter(weight_layout(start))
        optimizer = make([weight], guard=Guard())
        for grad in grads:
            weight.grad = grad_layout(grad)
            optimizer.step()
        return weight

    expected = trained(torch.clone, torch.clone)
    for layout in LAYOUTS[1:]:
        for pair in [(layout, torch.clone), (torch.clone, layout), (layout, layout)]:
            assert_same(trained(*pair), expected)


def test_only_the_elements_of_a_view_change():
    buffer = torch.zeros(6)
    weight = Parameter(buffer[::2])
    weight.grad = torch.ones(1).expand(3)
    optim.SGD([weight], lr=1).step()
    assert buffer.tolist() == [-1, 0, -1, 0, -1, 0]


def test_interleaved_weights_do_not_overlap():
    buffer = torch.zeros(6)
    even, odd = Parameter(buffer[::2]), Parameter(buffer[1::2])
    even.grad, odd.grad = torch.ones(3), -torch.ones(3)
    optim.SGD([even, odd], lr=1).step()
    assert buffer.tolist() == [-1, 1] * 3


@every_method
@pytest.mark.parametrize("order", [1, -1])
def test_an_empty_tensor_beside_others(make, order):
    params = [parameter([1.0] * 3, [1.0] * 3), parameter([], []), parameter([[], []], [[], []])]
    make(params[::order], guard=Guard()).step()
    assert (params[0] < 1).all()


def test_state_that_shares_memory_is_refused():
    first, second = (parameter([1.0] * 3, [1.0] * 3) for _ in range(2))
    run(optimizer := optim.Adam([first, second]), [0])
    optimizer.state[second]["exp_avg"] = optimizer.state[first]["exp_avg"]
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="shares memory"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_an_expanded_weight_is_refused():
    weight = Parameter(torch.ones(1).expand(3))
    weight.grad = torch.ones(3)
    with pytest.raises(ValueError, match="several elements in one place"):
        optim.SGD([weight]).step()


@every_method
@pytest.mark.parametrize("tokens", [[1, 3, 1], []])
def test_a_sparse_gradient_acts_as_its_dense_form(make, tokens):
    def trained(sparse):
        table = torch.nn.Embedding.from_pretrained(randoms(0)[0], freeze=False, sparse=sparse)
        optimizer = make(table.parameters(), guard=Guard(), weight_decay=0.1)
        table(torch.tensor(tokens, dtype=torch.long)).square().sum().backward()
        optimizer.step()
        assert table.weight.grad.is_sparse == sparse
        return table.weight

    assert_same(trained(sparse=True), trained(sparse=False))


def test_a_lazily_negated_gradient_keeps_its_sign():
    weight = parameter([0.0])
    weight.grad = torch.tensor([1j]).conj().imag
    assert weight.grad.is_neg()
    optim.SGD([weight], lr=1).step()
    assert weight.item() == 1


def test_a_copy_on_write_weight_leaves_its_source():
    source = torch.zeros(2)
    weight = Parameter(torch._lazy_clone(source))
    weight.grad = torch.ones(2)
    optim.SGD([weight], lr=1).step()
    assert (weight.tolist(), source.tolist()) == ([-1, -1], [0, 0])


def test_a_subclass_with_its_own_memory_is_accepted():
    class Tagged(Parameter):
        pass

    weight = Tagged(torch.zeros(2))
    weight.grad = torch.ones(2)
    optim.SGD([weight], lr=1, momentum=0.9).step()
    assert weight.tolist() == [-1, -1]


def assert_refused(odd, message):
    good = weights()
    optimizer = optim.AdamW([("good", good[0]), ("odd", odd)])
    good[0].grad = torch.ones_like(good[0])
    optimizer.step()  # A parameter without a gradient may be anything.
    before = good[0].clone(), dict(optimizer.state[good[0]])
    odd.grad = odd.detach().clone()
    with pytest.raises(TypeError, match=f'parameter "odd": its weight is {message}'):
        optimizer.step()
    assert_same((good[0], optimizer.state[good[0]]), before)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(2).to(torch.float8_e4m3fn), "torch.float8_e4m3fn"),
        (torch.ones(2, device="meta"), "on meta"),
        (torch.ones(2).to_sparse(), "sparse"),
    ],
)
def test_an_unsupported_tensor_is_named_before_anything_changes(tensor, message):
    assert_refused(Parameter(tensor), message)


def test_memory_that_moves_between_steps_is_followed():
    optimizer = optim.AdamW(params := weights())
    run(optimizer, range(2))
    old = [param.data for param in params]
    kept = snapshot(optimizer)["weights"]
    for param in params:
        param.data = param.data.clone()
    assert_same(run(optimizer, range(2, 4)), run(optim.AdamW(weights()), range(4)))
    assert_same(old, kept)


def test_tensors_are_read_through_python_where_libtorch_cannot_be_asked():
    """As on Windows. Without `_cdata`, the binding cannot find the way to libtorch."""
    hide = (
        "import sys, pytest, torch; torch.Tensor._cdata = None; sys.exit(pytest.main(sys.argv[1:]))"
    )
    subprocess.run([sys.executable, "-c", hide, "-q", __file__, "-k", "not libtorch"], check=True)


def test_a_weight_without_a_version_counter_is_stepped():
    with torch.inference_mode():
        model = torch.nn.Linear(4, 4)
    model.to(torch.float64)
    model.weight.grad = torch.ones(4, 4, dtype=torch.float64)
    other, before = parameter([1.0], [1.0]), model.weight.tolist()
    optim.SGD([model.weight, other], lr=1).step()
    assert model.weight.tolist() == [[it - 1 for it in row] for row in before]
    assert other._version > 0

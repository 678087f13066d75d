"""A fused backward keeps only what it reads, and reads nothing that eager PyTorch would let change."""

import pytest
import torch
from models import rows
from support import DEVICE, FP32, randn
from test_observed_gradients import both, close, twins
from torch import nn

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")


def packed_bytes(function, *args):
    """Of the tensors that a call saves for its backward, without its arguments."""
    sizes, given = [], {x.untyped_storage().data_ptr() for x in args}

    def pack(x):
        sizes.append(0 if x.untyped_storage().data_ptr() in given else x.untyped_storage().nbytes())
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        function(*args)
    return sum(sizes)


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda x, table, places: (x + table[places]).sin(), (4096, 8)),
        (lambda x, table, places: (x + table[: x.shape[0]]).sin(), (4096, 8)),
        (lambda x, mask, places: (x[:, None] + mask).sin(), None),
    ],
)
def test_the_backward_keeps_only_what_it_reads_of_a_table_or_a_mask(function, other):
    def scenario():
        x = randn(3, 8, dtype=FP32).requires_grad_()
        table = randn(*other or (3, 1, 8), dtype=FP32)
        args = x, table if other else table.expand(3, 64, 8), torch.arange(3, device=DEVICE)
        y = fc.fuse(function)(*args)
        table.data.add_(1)
        return torch.autograd.grad(y.sum(), x), args

    _, args = both(scenario)
    assert 0 < packed_bytes(fc.fuse(function), *args) <= 2 * args[0].nbytes


def test_a_result_that_fed_another_is_saved_once():
    x, r = (randn(5, 64).requires_grad_() for _ in range(2))
    assert packed_bytes(fc.add_rms_norm, x, r) == x.nbytes


def centres(self, x):
    return (self.linear(x) - self.ema).tanh()


def centres_and_updates(self, x):
    y = (self.linear(x) - self.ema).tanh()
    torch._dynamo.graph_break()
    with torch.no_grad():
        self.ema += 1
    return y


def scales_by_a_copy(self, x):
    return (self.linear(x) * (1 + self.norm.weight) + self.norm.bias).sin()


CHANGES = {
    "a buffer through data": (centres, (32,), lambda model, x: model.ema.data.add_(1)),
    "a buffer in place": (centres, (32,), lambda model, x: model.ema.add_(1)),
    "a buffer as large as the rows": (centres, (2, 5, 32), lambda model, x: model.ema.data.add_(1)),
    "a buffer after a graph break": (centres_and_updates, (32,), lambda model, x: None),
    "parameters": (scales_by_a_copy, (), lambda model, x: [p.data.add_(1) for p in model.norm.parameters()]),
    "an argument": (lambda self, x: (x + self.norm.bias).sin() * 2, (), lambda model, x: x.add_(1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_patched_backward_reads_nothing_that_eager_pytorch_has_let_go(kernels, name):
    body, shape, change = CHANGES[name]

    def gradients(model):
        torch.manual_seed(1)
        model.register_buffer("ema", randn(*shape, dtype=FP32))
        leaf = rows().requires_grad_()
        y = model(x := leaf * 1)
        change(model, x)
        y.sum().backward()
        return leaf.grad, [p.grad for p in model.parameters()]

    model, patched, _ = twins(body)
    close(gradients(patched), gradients(model))
    assert any("backward" in kernel.name for kernel in kernels)


def test_a_fused_backward_reads_no_state_that_has_changed():
    def scenario():
        x, mean, mask = randn(3, 8, dtype=FP32).requires_grad_(), randn(8, dtype=FP32), randn(3, 8, dtype=FP32)
        y, h = fc.fuse(lambda x, mean, mask: (((h := x - mean + mask) * 2).tanh(), h))(x, mean, mask)
        mean.data.add_(1), mask.mul_(2), h.add_(1)
        y.sum().backward()
        return x.grad

    both(scenario)


def test_a_fused_backward_reads_no_parameter_or_activation_whose_data_has_changed():
    def scenario():
        x, p = randn(3, 8, dtype=FP32).requires_grad_(), nn.Parameter(randn(3, 8, dtype=FP32))
        y = fc.fuse(lambda h, p: (h - p).tanh())(h := x * 2, p)
        h.data = torch.zeros_like(h)
        p.data.mul_(3)
        return torch.autograd.grad(y.sum(), [x, p])

    both(scenario)

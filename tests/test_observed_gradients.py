"""What a caller can see of a fused backward's gradients is as in eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import Block, rows
from support import FP32, eager, randn, tensor
from torch.utils.checkpoint import checkpoint

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def both(scenario):
    """The scenario gives the same fused and unfused."""
    torch.manual_seed(1)
    ours = scenario()
    torch.manual_seed(1)
    close(ours, eager(scenario))
    return ours


def twins(body):
    model = Block(body)
    patched = copy.deepcopy(model)
    return model, patched, fc.patch(patched)


def by_grad(loss, h, leaves):
    return torch.autograd.grad(loss, [h, *leaves])


def by_grad_of_it_alone(loss, h, leaves):
    return torch.autograd.grad(loss, h)


def by_retain_grad(loss, h, leaves):
    h.retain_grad()
    loss.backward()
    return h.grad, *(leaf.grad for leaf in leaves)


def by_inputs(loss, h, leaves):
    loss.backward(inputs=[h])
    return h.grad


def by_a_hook_that_changes_it(loss, h, leaves):
    seen = []
    h.register_hook(lambda gradient: seen.append(gradient) or gradient * 3)
    loss.backward()
    return seen, [leaf.grad for leaf in leaves]


def by_a_prehook_on_its_node(loss, h, leaves):
    seen = []
    h.grad_fn.register_prehook(lambda gradients: seen.append(gradients[h.output_nr]))
    loss.backward()
    return seen


OBSERVERS = [
    by_a_prehook_on_its_node,
    by_grad,
    by_grad_of_it_alone,
    by_retain_grad,
    by_inputs,
    by_a_hook_that_changes_it,
]


@fc.fuse
def three_in_a_row(x, r, w):
    a = x * r
    b = a.tanh() * w
    return (a + b).sin() + x, b, a


CHAINS = {
    "add_rms_norm": fc.add_rms_norm,
    "sandwich": lambda x, r, w: fc.sandwich_rms_norm(x, r, w, w),
    "three in a row": three_in_a_row,
    "each from the last": fc.fuse(lambda x, r, w: (((b := (a := x * r).tanh() * w) * 2).sin(), b, a)),
    "a copy": fc.fuse(lambda x, r, w: (torch.empty_like(x).copy_(h := x * r * w), h)),
    "a module": lambda x, r, w: torch.func.functional_call(fc.nn.RMSNorm(24), {"weight": w}, (x, r)),
}


@pytest.mark.parametrize("observe", OBSERVERS)
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("which", [1, -1])
def test_the_gradient_at_a_result_includes_the_results_that_it_fed(name, observe, which):
    def scenario():
        leaves = [randn(*shape, dtype=FP32).requires_grad_() for shape in [(5, 24), (5, 24), (24,)]]
        results = CHAINS[name](*leaves)
        return observe(sum((y * randn(5, 24, dtype=FP32)).sum() for y in results), results[which], leaves)

    both(scenario)


def test_the_gradient_at_the_residual_sum_has_the_right_value():
    y, h = fc.add_rms_norm(tensor([[2.0, 3.0]]).requires_grad_(), tensor([[0.0, 0.0]]), eps=0.0)
    close(torch.autograd.grad(y.sum() + h.sum(), h)[0], tensor([[1.0905, 0.9397]]).round(decimals=4) + 1e-5)


def test_a_hook_outlives_its_tensor():
    def scenario():
        x = randn(3, 8, dtype=FP32).requires_grad_()
        y, h = fc.fuse(lambda x: ((h := x * 2).sin(), h))(x)
        h.register_hook(lambda gradient: gradient * 3)
        del h
        y.sum().backward()
        return x.grad

    both(scenario)


def test_an_ordinary_backward_keeps_its_one_kernel(kernels):
    x, r = (randn(5, 64).requires_grad_() for _ in range(2))
    y, h = fc.add_rms_norm(x, r)
    h.register_hook(torch.neg).remove()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.backward([y, h], [torch.ones_like(y)] * 2)
    assert len(kernels) == 2 and not [event for event in profile.events() if event.name.startswith("aten::add")]


def keeps_the_sum(self, x):
    self.h = x + self.linear(x)
    return self.norm(self.h)


def keeps_a_view_of_the_sum(self, x):
    self.h = (x + self.linear(x) * 2).flatten(0, 1)
    return self.norm(self.h) * 2


@pytest.mark.parametrize("observe", OBSERVERS)
@pytest.mark.parametrize("body", [keeps_the_sum, keeps_a_view_of_the_sum])
@pytest.mark.parametrize("way", ["patch", "backend"])
def test_the_gradient_at_what_a_block_keeps(kernels, body, observe, way):
    torch.compiler.reset()
    model, x = Block(body), rows()
    ours = copy.deepcopy(model)
    call = fc.patch(ours) and ours if way == "patch" else torch.compile(ours, backend="fusechain")
    found = [observe(run(x).sin().sum(), m.h, [m.linear.weight]) for run, m in ((call, ours), (model, model))]
    close(*found)
    assert kernels


@pytest.mark.parametrize("observe", OBSERVERS)
def test_the_gradient_at_a_returned_view_that_fed_another_result(observe):
    def scenario():
        x = randn(3, 8, dtype=FP32).requires_grad_()
        y, half = fc.fuse(lambda x: ((half := x[:, :4]).sin() * 2, half))(x)
        return observe(y.sum() + half.sum(), half, [x])

    both(scenario)


@pytest.mark.parametrize("observe", [by_grad, by_a_hook_that_changes_it])
def test_a_checkpoint_serves_each_stage_of_an_observed_backward(observe):
    def scenario():
        leaves = [randn(5, 24, dtype=FP32).requires_grad_() for _ in range(3)]
        results = checkpoint(three_in_a_row, *leaves, use_reentrant=False)
        return observe(sum(y.sin().sum() for y in results), results[2], leaves)

    both(scenario)


def test_a_batch_of_gradients_is_refused():
    x = randn(3, 8, dtype=FP32).requires_grad_()
    with pytest.raises(fc.UnsupportedError, match="a batch of gradients"):
        torch.autograd.grad(fc.rms_norm(x), x, randn(2, 3, 8, dtype=FP32), is_grads_batched=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda y, w: fc.rms_norm(y.transpose(1, 2), w) * 0.8,
        lambda y, w: (y.transpose(1, 2) * w).flatten(2),
        lambda y, w: F.silu(y * 2).transpose(1, 2).contiguous(),
    ],
)
@pytest.mark.parametrize("heads_first", [False, True])
def test_a_gradient_has_eagers_strides(function, heads_first):
    def strides(function):
        y = randn(2, 3, 5, 8) if heads_first else randn(2, 5, 3, 8).transpose(1, 2)
        result = function(y.requires_grad_(), randn(8))
        return torch.autograd.grad(result, y, randn(*result.shape))[0].stride()

    assert strides(fc.fuse(function)) == eager(strides, function)

"""What a caller can see of a fused backward, or do behind its back, goes as in eager PyTorch."""

import contextlib
import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from models import Block, residual, rows
from support import BF16, DEVICE, FP32, eager, needs_gpu, randn, tensor
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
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


class Attention(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.qkv, self.norm, self.out, self.after = nn.Linear(256, 768), nn.RMSNorm(64), nn.Linear(256, 256), after

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (4, 64)).transpose(1, 2).contiguous() for part in self.qkv(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        return x + self.out(self.after(self, y, x))


AFTER_ATTENTION = {
    "a norm for each head": lambda self, y, x: (self.norm(y) * 0.8).flatten(2),
    "a cat, whose gradient has gaps": lambda self, y, x: (torch.cat([y.flatten(2), x.tanh()], -1) * 2)[..., 128:384],
    "a norm over all heads": lambda self, y, x: F.layer_norm(y, (4, 64)).flatten(2).tanh(),
}


@needs_gpu
@pytest.mark.parametrize("name", AFTER_ATTENTION)
@pytest.mark.parametrize("how", ["whole", "one block", "hooked", "patched first"])
def test_cudnns_attention_is_right_beside_eager_steps(kernels, name, how):
    length = (
        128 + 8 * ["whole", "one block", "hooked", "patched first"].index(how) + 32 * list(AFTER_ATTENTION).index(name)
    )
    model = nn.Sequential(*(Attention(AFTER_ATTENTION[name]) for _ in range(2))).to(DEVICE, BF16)
    x, weights = randn(2, length, 256), randn(2, length, 256)

    def step(model):
        model.zero_grad()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if x.dtype == next(model.parameters()).dtype else SDPBackend.MATH):
            y = model(x.to(next(model.parameters()).dtype))
        y.backward(weights.to(y.dtype))
        return [block.qkv.weight.grad.float() for block in model]

    exact, found = step(copy.deepcopy(model).float()), [] if how == "patched first" else [step(model)]
    if how == "hooked":
        model[0].norm.register_forward_hook(lambda *unused: None)
    fc.patch(model[1] if how == "one block" else model)
    found += [step(model), eager(step, model), step(model)]
    assert any("backward" in kernel.name for kernel in kernels)
    for gradients in found:
        assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(gradients, exact))


def test_cudnns_attention_still_compiles_with_open_sizes():
    def attend(q):
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, q, q, None, True)[0]

    q = torch.empty(2, 4, 32, 64, device="meta", dtype=BF16, requires_grad=True)
    assert torch.compile(attend, backend="aot_eager", dynamic=True)(q).shape == q.shape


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


def in_a_thread(function):
    """As on a GPU, where autograd has a thread of its own."""
    errors = []

    def run():
        try:
            function()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert not errors, errors


@pytest.mark.parametrize("forward_is_unfused", [False, True])
@pytest.mark.parametrize("backward_is_unfused", [False, True])
@pytest.mark.parametrize("subject", ["function", "model", "both ways"])
def test_a_checkpoint_recomputes_as_it_ran_whatever_unfused_says(
    kernels, subject, forward_is_unfused, backward_is_unfused
):
    _, patched, _ = twins(residual)
    function = {
        "function": lambda x: fc.swiglu(fc.rms_norm(x)),
        "model": patched,
        "both ways": lambda x: fc.rms_norm(eager(fc.rms_norm, x * x)) * x,
    }[subject]
    x = rows().requires_grad_()
    (expected,) = torch.autograd.grad(eager(function, x).sin().sum(), x)
    with fc.unfused() if forward_is_unfused else contextlib.nullcontext():
        loss = checkpoint(function, x, use_reentrant=False).sin().sum()
    in_a_thread(lambda: eager(loss.backward) if backward_is_unfused else loss.backward())
    close(x.grad, expected)
    assert bool(kernels) != forward_is_unfused


@pytest.mark.parametrize("change", ["hook removed", "hook added", "unpatched", "other sizes"])
def test_a_checkpoint_recomputes_as_it_ran_though_the_model_has_changed(kernels, change):
    def body(self, x):
        return (x @ x.mT).softmax(-1).exp() @ (residual(self, x) * 2).tanh()

    model, patched, _ = twins(body)
    x = rows().requires_grad_()
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    hook = patched.norm.register_forward_hook(lambda *unused: None) if change == "hook removed" else None
    loss = checkpoint(patched, x, use_reentrant=False).sum()
    {
        "hook removed": lambda: hook.remove(),
        "hook added": lambda: patched.norm.register_forward_hook(lambda *unused: None),
        "unpatched": lambda: fc.unpatch(patched),
        "other sizes": lambda: checkpoint(patched, rows(3, 7).requires_grad_(), use_reentrant=False),
    }[change]()
    loss.backward()
    close(x.grad, expected)
    assert len(patched.norm._forward_hooks) == (change == "hook added")
    assert any("backward" in kernel.name for kernel in kernels)

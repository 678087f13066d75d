"""An activation checkpoint recomputes its forward in the way that it first ran."""

import contextlib
import threading

import pytest
import torch
from models import residual, rows
from support import eager
from test_observed_gradients import close, twins
from torch.utils.checkpoint import checkpoint

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")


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

"""`fc.verify` is true only when kernels ran and agreed, gradients included."""

import copy
import itertools
import random
import types

import numpy as np
import pytest
import torch
from models import Block, build, language_model, residual, rows, tokens
from support import BF16, DEVICE, FP32, randn
from torch import nn

import fusechain as fc
from fusechain.graph.nodes import STEPS
from fusechain.runtime.modes import UNFUSED
from fusechain.steps.arithmetic import mul


@pytest.fixture
def break_step(monkeypatch):
    def change(name, **fields):
        for field, value in fields.items():
            monkeypatch.setitem(vars(STEPS[name]), field, value)

    return change


def test_it_is_false_when_no_kernel_ran():
    for verification in (fc.verify(fc.rms_norm, torch.ones(2, 8)), fc.verify(Block(residual).cpu(), rows().cpu())):
        assert not verification and "Nothing was verified" in str(verification)


@pytest.mark.filterwarnings("ignore:fusechain has fused nothing")
def test_it_is_false_when_nothing_was_compared(kernels):
    assert not fc.verify(lambda x: x[:1], randn(2, 8)) and not fc.verify(fc.rms_norm, randn(0, 8))
    assert not fc.verify(nn.Linear(32, 32, device=DEVICE), rows())
    with fc.unfused():
        assert not fc.verify(Block(residual), rows()) and not fc.verify(fc.rms_norm, rows())


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_it_names_a_chain_with_wrong_values(kernels, break_step, dtype):
    model, ids = language_model("llama", dtype), tokens()
    assert fc.verify(model, **ids) and "_compiled_call_impl" not in vars(model)
    break_step("sigmoid", triton="device.sigmoid({0}, {native}) * 1.02")
    verification = fc.verify(model, **ids)
    wrong = [found.name for found in verification.differences if found.error > found.limit]
    assert not verification and any(name.startswith("silu mul (activations.py") for name in wrong)
    assert not fc.verify(lambda x: x.sigmoid(), randn(4, 64, dtype=dtype))


@pytest.mark.parametrize(("dtype", "gain"), [(BF16, 1.2), (FP32, 1.001)])
def test_it_finds_a_wrong_gradient(kernels, break_step, dtype, gain):
    model, ids, x = language_model("llama", dtype), tokens(), randn(4, 64, dtype=dtype).requires_grad_()
    assert fc.verify(lambda x: x.cos() * x, x)
    rule = STEPS["mul"].gradient
    break_step("mul", gradient=lambda g, *rest: rule(mul(g, gain), *rest))
    verification = fc.verify(model, **ids)
    assert not verification and str(verification).startswith("gradient of model.")
    assert not fc.verify(lambda x: x.sin() * x, x)
    with torch.no_grad():
        assert fc.verify(model, **ids)


def test_it_finds_a_model_that_differs_outside_its_chains(kernels):
    def body(self, x):
        return residual(self, x) + torch.compiler.disable(lambda: float(UNFUSED.get()))()

    verification = fc.verify(Block(body), rows())
    assert not verification and str(verification).startswith("output 0")


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss", "flux"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_training_model_passes_and_is_left_as_it_was(kernels, kind, reentrant):
    model, inputs = build(kind)
    model.train()
    if kind != "flux":
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    first, state = next(model.parameters()), copy.deepcopy(model.state_dict())
    first.grad = gradient = torch.ones_like(first)
    first.register_post_accumulate_grad_hook(lambda parameter: parameter.data.zero_() is None or None)
    verification = fc.verify(model, **inputs())
    assert verification and sum("gradient of" in found.name for found in verification.differences) > 10, verification
    assert first.grad is gradient and (gradient == 1).all() and sum(p.grad is not None for p in model.parameters()) == 1
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_model_with_state_starts_each_run_alike(kernels):
    def body(self, x):
        self.calls += 1
        self.mean = self.mean + 1
        return residual(self, x) * self.calls + self.mean

    model = Block(body)
    model.calls = 0
    model.register_buffer("mean", rows(1))
    mean = model.mean
    assert fc.verify(model, rows()) and model.calls == 0 and model.mean is mean


def test_a_model_that_has_no_backward_is_compared_without(kernels):
    verification = fc.verify(Block(lambda self, x: residual(self, x).cumsum(-1).exp().add_(1)), rows())
    assert verification and "No gradient was compared" in str(verification)


def test_a_result_in_a_plain_object_is_compared(kernels):
    found = fc.verify(Block(lambda self, x: types.SimpleNamespace(h=residual(self, x))), rows())
    assert found and "output 0" in {difference.name for difference in found.differences}
    assert not fc.verify(Block(lambda self, x: residual(self, x).sum().item()), rows())


@pytest.mark.parametrize("draw", [random.random, np.random.random])
def test_random_numbers_from_outside_pytorch_are_replayed(kernels, draw):
    state = random.getstate()
    found = fc.verify(Block(lambda self, x: residual(self, x) * draw()), rows())
    assert found and max(difference.limit for difference in found.differences) < 1e-3 and random.getstate() == state


def test_a_model_that_differs_from_itself_isnt_verified(kernels):
    gains = itertools.count(1)
    assert not fc.verify(Block(lambda self, x: residual(self, x) * next(gains)), rows())


def test_quantised_results_sparse_gradients_and_subclasses_of_dict_are_verified(kernels):
    class Batch(dict):
        first = property(lambda self: self["x"])

    assert fc.verify(fc.add_rms_norm, randn(4, 128).requires_grad_(), randn(4, 128), quant=fc.FP8_BLOCK)
    model = Block(lambda self, batch: residual(self, batch.first) + self.table(batch["places"]))
    model.table = torch.nn.Embedding(3, 32, sparse=True, device=DEVICE)
    assert fc.verify(model, Batch(x=rows(), places=torch.tensor([1], device=DEVICE)))

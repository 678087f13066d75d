"""Python in a fused function has eager's effects and gets eager's answers, or the function is refused."""

import dataclasses
import os
import random
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import FP32, check, randn, tensor
from torch.utils.checkpoint import checkpoint

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")

CALLS, LOG, settings = 0, [], types.ModuleType("settings")


@dataclasses.dataclass
class State:
    h: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    h: object = None


class Holder:
    h = None


def sets_a_field(x, state):
    state.h = x * 2
    return x + 1


def counts(x):
    global CALLS
    CALLS += 1
    return x + 1


def counter():
    count = 0

    def function(x):
        nonlocal count
        count = 1
        return x + 1

    return function


def marks(x):
    x.seen = True
    return x + 1


def catches(x):
    try:
        return x.cumsum(-1)
    except Exception:
        return x


def catches_a_mismatch(x, w):
    try:
        return x * w
    except RuntimeError:
        return x + 1


EFFECTS = {
    "a field": (sets_a_field, State, "changes a State"),
    "a slot": (sets_a_field, Slotted, "changes Slotted.h"),
    "a class": (sets_a_field, lambda: Holder, "changes Holder.h"),
    "a module": (sets_a_field, lambda: settings, "changes settings.h"),
    "a list": (lambda x, items: items.append(x * 2) or x + 1, list, "changes a list"),
    "a nested dict": (lambda x, items: items[0].update(h=x) or x + 1, lambda: [{}], "changes a dict"),
    "a global list": (lambda x: LOG.append(1) or x + 1, None, "changes a list"),
    "a global": (counts, None, "changes CALLS"),
    "a closure": (counter(), None, "changes count"),
    "a tensor's attribute": (marks, None, "can't set a tensor's seen"),
    "print": (lambda x: print("here") or x + 1, None, "calls print"),
    "random": (lambda x: x + random.random(), None, "calls Random.random"),
    "randint": (lambda x: x + random.randint(0, 9), None, "would run only once"),
    "numpy's random": (lambda x: x + np.random.rand(), None, "would draw only once"),
    "time": (lambda x: x + time.time(), None, "calls time"),
    "a caught refusal": (catches, None, "cumsum"),
    "a caught error": (catches_a_mismatch, lambda: randn(3), "catches an operation's error"),
    "type": (lambda x: x + (type(x) is torch.Tensor), None, "use isinstance"),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_is_refused_and_undone(name, kernels):
    function, make, message = EFFECTS[name]
    others = [make()] if make else []
    before = repr(others)
    with pytest.raises(fc.UnsupportedError, match=message):
        fc.fuse(function)(randn(2, 8), *others)
    assert (repr(others), CALLS, LOG, Holder.h, hasattr(settings, "h"), kernels) == (before, 0, [], None, False, [])


def test_local_effects_are_fine():
    def function(x, **options):
        parts, state = [], State()
        parts.append(x * options.pop("gain"))
        state.h = parts[0] + 1
        return state

    check(fc.fuse(function), randn(2, 8), gain=2.0)


def answers(function, *calls):
    """What the function adds to zeros, in each call and again, so that each meets the others' plans."""
    function = fc.fuse(function)
    return [check(function, tensor([[0.0, 0.0]]), *args)[0, 0].item() for args in calls * 2][len(calls) :]


def test_whether_two_tensors_are_one():
    q, k = randn(2, 8), randn(2, 8)
    assert answers(lambda x, a, b: x + (1 if a is b else 2), (q, q), (q, k), (q, q[:])) == [1, 2, 2]
    assert answers(lambda x, a, b: x + len({id(a), id(b)}), (q, k), (q, q)) == [2, 1]


def test_what_is_stored_on_a_tensor():
    plain, small, large, held = (randn(8) for _ in range(4))
    small.s, large.s, held.s = 2.0, 5.0, tensor([3.0])
    assert answers(lambda x, w: x + getattr(w, "s", 1.0), (plain,), (small,), (large,), (held,)) == [1, 2, 5, 3]


def test_whether_a_tensor_is_a_parameter_or_requires_a_gradient():
    w, parameter = randn(8), torch.nn.Parameter(randn(8))
    with torch.no_grad():
        assert answers(lambda x, w: x + (1 if isinstance(w, torch.nn.Parameter) else 2), (w,), (parameter,)) == [2, 1]
        assert answers(lambda x, w: x + (1 if w.requires_grad else 2), (w,), (w.clone().requires_grad_(),)) == [2, 1]


def test_the_environment_and_pytorchs_settings(monkeypatch):
    def function(x):
        flags = torch.backends.cudnn.benchmark + 2 * torch.is_anomaly_enabled()
        return F.relu(x + float(os.environ.get("FUSECHAIN_TEST_SHIFT", "0")) + flags)

    function, x = fc.fuse(function), tensor([[0.0, 0.0]])
    assert function(x)[0, 0] == 0
    monkeypatch.setenv("FUSECHAIN_TEST_SHIFT", "4")
    assert function(x)[0, 0] == 4
    with torch.backends.cudnn.flags(benchmark=True):
        assert function(x)[0, 0] == 5
    with torch.autograd.set_detect_anomaly(True):
        assert function(x)[0, 0] == 6
    monkeypatch.setattr(F, "relu", torch.neg)
    assert function(x)[0, 0] == -4


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("function", "others"),
    [
        (lambda x, custom: custom.apply(x) * 2, [Reverse]),
        (lambda x: Reverse.apply(x) * 2, []),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=True), []),
    ],
)
def test_a_custom_backward_is_not_dropped(function, others):
    with pytest.raises(fc.UnsupportedError):
        fc.fuse(function)(randn(2, 8, dtype=FP32).requires_grad_(), *others)

"""Python in a fused function has eager's effects and gets eager's answers, or the function is refused."""

import cProfile
import dataclasses
import os
import random
import threading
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


@dataclasses.dataclass
class Halved:
    x: torch.Tensor
    gain: float
    shift: float = dataclasses.field(init=False, default=1.0)

    def __post_init__(self):
        self.x, self.gain = self.x * 2, self.gain / 2
        self.twice = self.gain * 2


def test_a_dataclass_isnt_initialised_again():
    item = Halved(randn(3, 8), 8.0)
    item.shift = 5.0
    result = check(fc.fuse(lambda item: Halved(item.x * item.gain + item.shift + item.twice, 4.0)), item, exact=True)
    assert (result.gain, result.shift, result.twice) == (2.0, 1.0, 4.0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: x * s + 1 if type(s) is float else x * 3,
        lambda x, s: x * s + 1 if type(x.shape[0]) is int else x * 3,
        lambda x, s: x * np.sqrt(s) + 1,
        lambda x, s: (x.float() * s + 1).type(x.type()),
    ],
)
def test_numbers_and_types_are_what_they_are_in_eager(function):
    fused = fc.fuse(function)
    for rows, s in [(3, 0.25), (5, 4.0)]:
        check(fused, randn(rows, 8), s, exact=True)


def test_a_returned_shape_is_a_size():
    _, shape = check(fc.fuse(lambda x: (x * 2 + 1, x.shape)), randn(3, 8))
    assert type(shape) is torch.Size and shape == (3, 8)


def test_switching_gradients_on_is_refused():
    @fc.fuse
    def function(x):
        with torch.enable_grad():
            return x.tanh() * 2

    with torch.no_grad():
        check(function, randn(3, 8))
        with pytest.raises(fc.UnsupportedError, match="switches gradients on"):
            function(randn(3, 8).requires_grad_())


class Rounding(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


def test_a_custom_function_is_refused_under_a_profiler_too_and_runs_without_gradients():
    function, x = fc.fuse(lambda x: Rounding.apply(x) * 2 + x), randn(3, 8).requires_grad_()
    with pytest.raises(fc.UnsupportedError), cProfile.Profile():
        function(x)
    with torch.no_grad():
        check(function, x)


def test_a_tensor_method_that_is_replaced_takes_effect(monkeypatch):
    function, x = fc.fuse(lambda x: x.cos() * 2), randn(3, 8)
    check(function, x)
    monkeypatch.setattr(torch.Tensor, "cos", lambda x: x + 5, raising=False)
    check(function, x)


def test_another_threads_change_during_a_trace_is_kept():
    settings, started, done = {"gain": 2}, threading.Lock(), threading.Lock()
    start, wait = started.release, done.acquire
    started.acquire(), done.acquire()
    thread = threading.Thread(target=lambda: (started.acquire(), settings.update(step=1), done.release()))
    thread.start()

    @fc.fuse
    def function(x):
        if "step" not in settings:
            start(), wait()
        return x * settings["gain"] + 1

    x = randn(3, 8)
    assert torch.equal(function(x), x * 2 + 1) and settings == {"gain": 2, "step": 1}
    thread.join()


def test_a_first_call_works_where_saved_tensor_hooks_are_forbidden():
    with torch.autograd.graph.disable_saved_tensors_hooks("forbidden"):
        check(fc.fuse(lambda x: x * 2 + 1), randn(3, 8).requires_grad_())

"""A patched model does what its Python says, also where Dynamo would read that otherwise, or miss a change."""

import collections
import contextlib
import copy
import functools
import gc
import math
import os
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import Block, residual, rows
from support import DEVICE, FP32, randn
from torch import nn

import fusechain as fc


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        y = h * 2
        y += 1
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Counting(torch.autograd.Function):
    gain = 1.0

    @staticmethod
    def forward(ctx, h):
        return h.view_as(h)

    @staticmethod
    def backward(ctx, gradient):
        Counting.gain += 1
        return gradient * Counting.gain


def has_a_custom_function(self, x):
    return Twice.apply(residual(self, x)) * x + 1


def has_a_backward_with_state(self, x):
    return Counting.apply(residual(self, x)) * x + 1


def registers_a_hook(self, x):
    self.h = self.linear(x) * 2 + 1
    self.h.register_hook(lambda gradient: gradient * 3)
    self.h.retain_grad()
    return normed(self, self.h)


def normed(self, h):
    return self.norm(h) + h


def catches_an_error(self, x):
    y = residual(self, x)
    try:
        return y + torch.linalg.cholesky(-torch.eye(32, device=x.device))[0]
    except RuntimeError:
        return y * 2 + 1


def solved(x):
    with contextlib.suppress(RuntimeError):
        return torch.linalg.inv(torch.zeros(32, 32, device=x.device))[0]
    return 2


def calls_what_catches_an_error(self, x):
    return residual(self, x) * solved(x)


def uses_numpy(self, x):
    table = torch.from_numpy(np.linspace(0, 1, 32)).to(x.device)
    return residual(self, x) * table + np.float32(3) / 7


def asks_if_it_is_compiled(self, x):
    return residual(self, x) * (2 if torch.compiler.is_compiling() or torch.compiler.is_dynamo_compiling() else 3)


def changes_an_alias(alias):
    def body(self, x):
        h = residual(self, x) * 2
        k = alias(h)
        k += 1
        first = h * 3 + k
        h *= 2
        return first * k + h

    return body


ALIASES = {
    "dropout": lambda h: torch.dropout(h, 0.1, False),
    "feature dropout": lambda h: F.dropout1d(h, 0.1, False),
    "alpha dropout": lambda h: F.alpha_dropout(h, 0.1, False),
    "conj": lambda h: h.conj(),
    "einsum": lambda h: torch.einsum("abc->abc", h),
    "as_tensor": lambda h: torch.as_tensor(h),
}
BODIES = {
    body.__name__: body
    for body in (
        *(has_a_custom_function, has_a_backward_with_state, registers_a_hook, catches_an_error),
        *(calls_what_catches_an_error, uses_numpy, asks_if_it_is_compiled),
    )
}


def steps(call, model, x):
    Counting.gain, found = 1.0, []
    for _ in range(2):
        model.zero_grad()
        y = call(x)
        y.sin().sum().backward()
        found += [y, [p.grad for p in model.parameters()], model.h.grad if hasattr(model, "h") else None]
    return found


@pytest.mark.parametrize("name", BODIES)
def test_what_dynamo_would_misread_runs_as_python(kernels, name):
    model, x = Block(BODIES[name]), rows()
    patched = copy.deepcopy(model)
    fc.patch(patched)
    close(steps(patched, patched, x), steps(model, model, x))
    assert kernels


@pytest.mark.parametrize("body", [has_a_custom_function, registers_a_hook])
def test_the_backend_keeps_custom_backwards_and_hooks(kernels, body):
    torch.compiler.reset()
    model, x = Block(body), rows()
    ours = copy.deepcopy(model)
    close(steps(torch.compile(ours, backend="fusechain"), ours, x), steps(model, model, x))
    assert kernels


@pytest.mark.parametrize("name", ALIASES)
def test_a_change_in_place_shows_through_a_hidden_alias(kernels, name):
    model, x = Block(changes_an_alias(ALIASES[name])), rows()
    with torch.no_grad():
        expected = model(x)
        fc.patch(model)
        close(model(x), expected)
    assert kernels


def test_a_failed_assert_is_an_assertion_error(kernels):
    body = {}
    exec(
        "def checks(self, x):\n y = residual(self, x)\n assert (y < 50).all(), 'too large'\n return y", globals(), body
    )
    model = Block(body["checks"])
    fc.patch(model)
    model(rows())
    model.norm.bias.data += 100
    with pytest.raises(AssertionError, match="too large"):
        model(rows())
    assert len(kernels) == 2 and rows().sum().isfinite()


class Scale(nn.Module):
    def forward(self, x):
        return self.scaled(x) + 1

    def scaled(self, x, gain=2.0):
        return self.shifted(x * gain).cos()

    @classmethod
    def shifted(cls, x):
        return x + 1


class Subclass(Scale):
    pass


class Processor:
    def process(self, x):
        return x.tanh()


@pytest.mark.parametrize(
    ("owner", "name", "new"),
    [
        (Scale, "forward", lambda self, x: x * 5),
        (Subclass, "scaled", lambda self, x: x * 5),
        (Scale, "__call__", lambda self, x: x * 5),
        (Scale.scaled, "__defaults__", (5.0,)),
        (nn.LayerNorm, "forward", lambda self, x: x * 5),
        (Scale, "shifted", classmethod(lambda cls, x: x + 5)),
        (torch.Tensor, "cos", lambda x: x.sin() * 5),
        (F, "layer_norm", lambda *args, norm=F.layer_norm, **kwargs: norm(*args, **kwargs) + 1),
        (Processor, "process", lambda self, x: x * 5),
        (Block, "forward", lambda self, x: x * 5 + 1),
    ],
)
def test_a_method_replaced_after_the_first_call_takes_effect(kernels, monkeypatch, owner, name, new):
    model, x = Block(lambda self, x: self.processor.process(self.scale(residual(self, x)))), rows()
    model.scale, model.processor = Subclass(), Processor()
    plain = copy.deepcopy(model)
    fc.patch(model)
    before = model(x)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, new)
        close(model(x), plain(x))
        assert not torch.allclose(model(x), before)
    close(model(x), before)
    assert len(kernels) >= 4


def test_methods_that_keep_being_replaced_end_the_capturing(kernels, monkeypatch):
    model, x = Block(residual), rows()
    report, expected = fc.patch(model), residual(model, x)
    for gain in range(12):
        monkeypatch.setattr(Block, "forward", lambda self, x, gain=gain: residual(self, x) * gain)
        close(model(x), expected * gain)
    assert len(report.records) == 9 and "keep being replaced" in str(report)


@functools.lru_cache
def cached_zero():
    return torch.zeros((), device=DEVICE)


STATES = {
    "its own generator": lambda self: self.generator.random(),
    "a sample": lambda self: random.sample(range(99), 1)[0],
    "a seed": lambda self: random.seed(3) or random.random(),
    "a bounded deque": lambda self: self.queue.append(1) or sum(self.queue),
    "a reordered dict": lambda self: self.table.move_to_end(next(iter(self.table))) or next(iter(self.table.values())),
    "a cached tensor": lambda self: cached_zero().add_(1).clone(),
    "an unset variable": lambda self: float(os.environ.get("FUSECHAIN_TEST_GAIN", "1")),
}


@pytest.mark.parametrize("name", STATES)
def test_pythons_own_state_changes_as_it_does_unpatched(kernels, monkeypatch, name):
    def calls(model):
        random.seed(0), cached_zero.cache_clear(), monkeypatch.delenv("FUSECHAIN_TEST_GAIN", raising=False)
        model.generator, model.queue = random.Random(1), collections.deque(maxlen=2)
        model.table = collections.OrderedDict(a=1, b=2, c=3)
        return [(model(x), monkeypatch.setenv("FUSECHAIN_TEST_GAIN", "3"))[0] for _ in range(4)]

    read = STATES[name]
    model, x = Block(lambda self, x: residual(self, x) * read(self)), rows()
    with torch.no_grad():
        expected = calls(model)
        fc.patch(model)
        close(calls(model), expected)
    assert kernels


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast(DEVICE, torch.bfloat16)])
def test_an_error_in_a_block_leaves_the_modes_as_they_were(kernels, mode):
    def body(self, x):
        with mode():
            y = residual(self, x) + torch.linalg.cholesky(self.matrix)[0]
        return y * 2

    model = Block(body)
    model.register_buffer("matrix", torch.eye(32, device=DEVICE))
    fc.patch(model)
    model(rows())
    model.matrix.neg_()
    with pytest.raises(torch.linalg.LinAlgError):
        model(rows())
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled() and not torch.is_autocast_enabled(DEVICE)
    assert kernels


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_a_global_hook_added_after_the_first_call_fires(kernels, kind):
    def hook(module, *values):
        seen.append(type(module).__name__)
        return values[1] * 2 if kind == "forward" else None

    model, x, found = Block(residual), rows().requires_grad_(), []
    patched = copy.deepcopy(model)
    fc.patch(patched)
    patched(x)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(hook):
        for each in (patched, patched, model):
            seen = []
            y = each(x)
            found.append((y, torch.autograd.grad(y.sin().sum(), x), seen))
    for ours in found[:2]:
        close(ours[:2], found[2][:2])
        assert ours[2] == found[2][2] and len(ours[2]) == 3
    launches = len(kernels)
    close(patched(x), model(x))
    assert len(kernels) == launches + 1


def test_a_replica_runs_its_own_weights(kernels):
    model, x = Block(residual), rows()
    fc.patch(model)
    model(x)
    replica = model._replicate_for_data_parallel()
    replica.linear = nn.Linear(32, 32, device=DEVICE)
    close(replica(x), residual(replica, x))
    assert len(kernels) == 1


@pytest.mark.parametrize("are_dropped", [False, True])
def test_patched_models_leave_torch_compile_its_allowance(kernels, are_dropped):
    torch.compiler.reset()
    models = []
    for _ in range(10):
        models = [*models[: len(models) * (not are_dropped)], Block(residual)]
        fc.patch(models[-1])
        models[-1](rows())
    gc.collect()
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(Block.forward.__code__)
    assert sum(entry.code is not None for entry in entries) == len(models)
    graphs = []
    torch.compile(Block(residual), backend=lambda graph, inputs: graphs.append(graph) or graph)(rows())
    assert len(graphs) == 1 and len(kernels) == 10


@pytest.mark.parametrize("way", [fc.prewarm, lambda model, *args: fc.patch(model) and model(*args)])
def test_a_model_that_is_fused_already_gets_no_warning(kernels, way):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fusechain")
        way(fc.nn.MultiModalRMSNorm(32, 2, device=DEVICE), randn(5, 32, dtype=FP32), [2, 3])
    assert kernels


FLOAT_USES = {
    "infinity": lambda x, a: x.sin() * 2 if a == math.inf else (x / a).tanh() * a,
    "minus infinity": lambda x, a: x.sin() * 2 if a > -math.inf else x.cos() * 3,
    "max": lambda x, a: (x * 4).long() * max(a, 1),
    "min of a list": lambda x, a: (x * 4).long() * min([a, 0]),
    "text": lambda x, a: (x.sin() * a, f"{a:.2f}", f"{a}", f"{x.shape[1]}", str(a)),
}


@pytest.mark.parametrize("name", FLOAT_USES)
def test_a_float_that_changes_is_still_pythons(kernels, name):
    class Scaled(torch.nn.Module):
        def forward(self, x, a):
            return FLOAT_USES[name](x, a)

    fc.patch(model := Scaled())
    for length, a in enumerate((0.5, 0.7, math.inf, -math.inf, 2.5), 2):
        x = rows(2, length)
        ours, theirs = model(x, a), FLOAT_USES[name](x, a)
        assert name != "text" or ours[1:] == theirs[1:]
        torch.testing.assert_close(*((ours[0], theirs[0]) if name == "text" else (ours, theirs)), equal_nan=True)


def changes_an_expanded_row(self, x):
    y = self.linear(x[:1]).expand(3, -1, -1)
    y[0].add_(1)
    y[1, 0] = 1.0
    return y.tanh() * 2


def changes_the_index_of_a_view(self, x):
    y, index = self.linear(x) * 2, torch.tensor(0)
    part = y[index]
    index += 1
    part.add_(5)
    return y.tanh() * 2


@pytest.mark.parametrize("body", [changes_an_expanded_row, changes_the_index_of_a_view])
def test_a_part_that_is_changed_in_place(kernels, body):
    model, x = Block(body), rows()
    fc.patch(model)
    close(model(x), body(model, x))
    assert kernels


def test_a_default_device_costs_no_chain(kernels):
    report = fc.patch(model := Block(residual))
    with torch.device(DEVICE):
        close(model(x := rows()), residual(model, x))
    assert report.fused.total() == len(kernels) == 1


def test_an_installed_library_isnt_told_that_it_is_being_exported():
    from transformers.utils.import_utils import is_torchdynamo_exporting

    model, x = Block(lambda self, x: residual(self, x) * (2 if is_torchdynamo_exporting() else 3)), rows()
    report = fc.patch(patched := copy.deepcopy(model))
    close(patched(x), model(x))
    assert report.fused

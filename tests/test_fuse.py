"""What `fuse` promises: plans, guards, errors and `out=`."""

import dataclasses
import gc
import math
import random
import sys
import threading
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import BF16, E4M3, FP32, assert_same, check, compiled, eager, randn, refused

import fusechain as fc
from fusechain.runtime import overlap

pytestmark = pytest.mark.usefixtures("kernels")


def plans(function):
    return len(function.fused.plans.recent)


def test_sizes_and_floats_need_no_new_plan(kernels):
    @fc.fuse
    def function(x, scale, gain=2.0):
        return F.layer_norm(x.view(-1, x.shape[-1]), x.shape[-1:], eps=gain / 8).view_as(x) * scale * (1 + gain)

    for batch, tokens, gain in [(2, 3, 0.5), (1, 1, 1.0), (16, 1, 0.0), (1, 17, 3.0)]:
        check(function, randn(batch, tokens, 32, dtype=FP32), randn(batch, 1, 32, dtype=FP32), gain)
    assert plans(function) == 1
    check(function, randn(2, 2, 32, dtype=FP32), randn(2, 1, 32, dtype=FP32))
    assert len(compiled(kernels)) == 1


def test_a_size_that_is_read_traces_again_but_finds_its_kernel(kernels):
    function = fc.fuse(lambda x: (x.view(int(x.shape[0]) * int(x.shape[1]), 8) * 2, len(x)))
    for batch in (2, 1, 5):
        assert check(function, randn(batch, 3, 8))[1] == batch
    assert (plans(function), len(compiled(kernels))) == (3, 1)


def test_a_float_that_is_branched_on_or_converted_is_guarded():
    branching = fc.fuse(lambda x, a: x * a if a > 0 and isinstance(a, float) else x + 1)
    converting = fc.fuse(lambda x, a: x * math.sqrt(abs(a)))
    for a in (4.0, -1.0, 9.0, 4, True):
        check(branching, randn(2, 8), a)
        check(converting, randn(2, 8), a)
    assert (plans(branching), plans(converting)) == (4, 5)


def test_per_row_operands_keep_the_rows_dynamic(kernels):
    function = fc.fuse(lambda x, scale, keep: x * scale[:, None] * keep.view(-1, 1))
    for rows in (3, 1, 7):
        check(function, randn(rows, 8), randn(rows), randn(rows) > 0)
    assert plans(function) == 1


def test_rows_regrouped_into_frames(kernels):
    function = fc.fuse(lambda x, gate: (x.unflatten(1, (gate.shape[1], -1)) * gate[:, :, None]).flatten(1, 2))
    for frames, tokens in [(3, 12), (2, 10), (1, 1)]:
        check(function, randn(2, tokens, 16), randn(2, frames, 16))
    assert plans(function) == 1
    refused(RuntimeError, "multiply|invalid", function, randn(2, 7, 16), randn(2, 2, 16))


GAIN = 2.0
settings = types.ModuleType("settings")
settings.shift = 1.0


def helper(x):
    return x * GAIN


def test_globals_and_closures_never_go_stale(monkeypatch):
    activation, widths = torch.relu, [4, 4]

    @fc.fuse
    def function(x):
        return activation(helper(x)).split(widths, -1)[0] + settings.shift

    x, module = randn(2, 8), sys.modules[__name__]
    check(function, x)
    for change in [(module, "GAIN", 3.0), (settings, "shift", 0.5), (module, "helper", lambda x: -x)]:
        monkeypatch.setattr(*change)
        check(function, x)
    activation = torch.abs
    check(function, x)
    widths[:] = [2, 6]
    check(function, x)
    assert plans(function) == 6


def test_other_captured_objects_are_refused_by_name():
    weight, layer = randn(8), torch.nn.LayerNorm(8)
    for function, name in [(lambda x: x * weight, "weight"), (lambda x: layer(x), "layer"), (layer.forward, "method")]:
        with pytest.raises(fc.UnsupportedError, match=name):
            fc.fuse(function)(randn(2, 8))
    with pytest.raises(fc.UnsupportedError, match="the argument module is a LayerNorm"):
        fc.fuse(lambda x, module: module(x))(randn(2, 8), layer)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumsum(-1), "cumsum"),
        (lambda x: torch.bmm(x[None], x.T[None]), "bmm"),
        (lambda x: x - x.amax(0), "across rows"),
        (lambda x: x if x[0, 0] > 0 else -x, "__bool__"),
        (lambda x: x + torch.randn(8), "randn"),
        (lambda x: x.to("meta"), "meta"),
    ],
)
def test_an_unknown_operation_names_itself_and_the_line(function, message):
    with pytest.raises(fc.UnsupportedError, match=message) as raised:
        fc.fuse(function)(randn(2, 8))
    assert f"test_fuse.py, line {function.__code__.co_firstlineno}" in str(raised.value)


def test_a_chain_that_is_too_long_is_refused():
    def long(x, steps):
        for _ in range(steps):
            x = x * 0.5 + 1
        return x

    check(fc.fuse(long), randn(2, 8), 32)
    with pytest.raises(fc.UnsupportedError, match="too long"):
        fc.fuse(long)(randn(2, 8), 1000)


def test_names_cannot_put_code_into_a_kernel():
    def function(tl, **named):
        return tl + sum(named.values())

    function.__name__ = "f():\n    raise SystemExit #"
    check(fc.fuse(function), randn(2, 8), **{"a); raise SystemExit('": randn(8), "sigmoid": 1.0, "lambda": randn(8)})


@dataclasses.dataclass
class Pair:
    a: torch.Tensor
    gain: float


def test_nested_arguments_and_results():
    function = fc.fuse(
        lambda pair, extra: {"pair": Pair(pair.a * pair.gain, pair.gain + 1), "rest": [extra["b"], None]}
    )
    for gain in (2.0, 4.0):
        result = check(function, Pair(randn(2, 8), gain), {"b": (b := randn(3))})
        assert result["pair"].gain == gain + 1 and result["rest"][0] is b
    assert plans(function) == 1


def test_out_takes_buffers_and_returns_them():
    x, r, w = randn(5, 40), randn(5, 40), randn(40)
    y, scale = torch.empty_like(randn(5, 80), dtype=E4M3)[:, ::2], randn(5, 1, dtype=FP32)
    for out in [(y, None), ((y, scale), r), (fc.Quantized(y, scale, E4M3), r)]:
        quantized, h = check(fc.add_rms_norm, x, r, w, quant=E4M3, out=out)
        assert quantized.values is y and (h is r) == (out[1] is r)
    check(fc.add_rms_norm, x, r, w, out=(r, x))
    check(fc.add_rms_norm, x, r, w, out=(x.view(5, 40), r.view(5, 40)), post_norm=True)
    check(fc.fuse(lambda a, b: (b, a)), x, r, out=(x, r), exact=True)


def test_a_plan_in_place_is_not_used_for_other_buffers():
    x, y = randn(5, 40), randn(5, 40)
    for out in (x, y, x, y):
        check(fc.l2_norm, x, out=out)


def test_bad_buffers():
    packed, w = randn(6, 80), randn(40)
    x, y = packed[:5, :40], packed[:5, 40:]
    check(fc.rms_norm, x, w, out=y)
    refused(ValueError, "partly overlaps", fc.rms_norm, x, w, out=packed[1:, :40])
    refused(ValueError, "partly overlaps", fc.rms_norm, x, w, out=packed[:5, 32:72])
    refused(ValueError, "partly overlaps", fc.rms_norm, x, y[2], out=y)
    refused(ValueError, "share memory", fc.rms_norm, x, w, out=y[:1].expand(5, 40))
    refused(ValueError, r"out has shape \[4, 40\]", fc.rms_norm, x, w, out=y[:4])
    refused(TypeError, "out is torch.float32", fc.rms_norm, x, w, out=y.float())
    refused(ValueError, "out is a tensor, but the result is a tuple of 2", fc.add_rms_norm, x, y, out=x)
    refused(ValueError, "same tensor", fc.add_rms_norm, x, y, out=(x, x))
    refused(RuntimeError, "gradient is required", fc.rms_norm, x, w.requires_grad_(), out=y)


def test_overlap_is_exact():
    rng, memory = random.Random(0), torch.arange(600)

    def view():
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        return memory.as_strided(shape, [rng.choice([0, 1, 2, 5, 12, 24, 40]) for _ in shape], rng.randint(0, 40))

    for _ in range(3000):
        a, b = view(), view()
        assert overlap.overlap(a, b) == bool(set(a.flatten().tolist()) & set(b.flatten().tolist()))


def test_rows_that_other_rows_still_read_are_not_overwritten():
    @fc.fuse
    def shift(x):
        x[1:] = x[:-1] * 2

    with pytest.raises(fc.UnsupportedError, match="x is changed in place"):
        shift(randn(40, 8))


def test_a_write_in_place_is_noticed_by_autograd():
    w, x = randn(8).requires_grad_(), randn(2, 8)
    loss = (w * x).sum()
    fc.l2_norm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_subclass_takes_the_pytorch_path(kernels):
    class Marked(torch.Tensor):
        pass

    x = randn(2, 8)
    fc.l2_norm(x)
    result = fc.l2_norm(x.as_subclass(Marked))
    assert type(result) is Marked and len(kernels) == 1
    assert_same(result, eager(fc.l2_norm, x))


def test_explain_counts_launches_and_bytes(kernels):
    x, w = torch.empty(64, 512, dtype=BF16, device="meta"), torch.empty(512, dtype=BF16, device="meta")
    report = fc.explain(fc.add_rms_norm, x, x, w, quant=torch.int8)
    assert (report.launches, report.bytes_moved) == (1, 64 * 512 * 7 + 512 * 2 + 64 * 4)
    assert report.eager_launches > 10 and report.eager_bytes > 5 * report.bytes_moved
    assert "def add_rms_norm_kernel(x_ptr, residual_ptr, weight_ptr" in str(report) and not kernels


def test_verify_agrees_and_leaves_the_arguments(kernels):
    x, r = randn(4, 64), randn(4, 64)
    before = x.clone(), r.clone()
    result = fc.verify(fc.add_rms_norm, x, r, quant=fc.NVFP4, out=(None, r))
    assert result and result.ran_kernel and len(kernels) == 1 and "tensor argument 1: 100.0000% equal" in str(result)
    assert_same((x, r), before)


def test_after_prewarm_no_batch_size_compiles(kernels, monkeypatch):
    def operands(batch, tokens):
        return randn(batch, tokens, 64).requires_grad_(), *(randn(batch, 1, 64).requires_grad_() for _ in range(2))

    fc.prewarm(fc.ada_rms_norm, *operands(2, 3))
    assert not kernels
    monkeypatch.setattr("fusechain.kernel.launch.driver.load", None)
    for size in [(1, 1), (5, 1), (1, 33), (16, 16)]:
        y = fc.ada_rms_norm(*operands(*size))
        y.backward(torch.ones_like(y))
    assert len(kernels) == 4 * 3


def test_prewarm_on_a_batch_of_one_covers_shared_and_separate_tables(kernels, monkeypatch):
    def operands(batch, tables):
        return randn(batch, 5, 4, 16), randn(batch, 5, 2, 16), *randn(2, tables, 5, 8, dtype=FP32)

    fc.prewarm(fc.rope, *operands(1, 1))
    monkeypatch.setattr("fusechain.kernel.launch.driver.load", None)
    for sizes in [(1, 1), (3, 1), (3, 3)]:
        check(fc.rope, *operands(*sizes), exact=True)


def test_reading_the_shape_of_a_value_for_each_token_fixes_no_count(kernels):
    weigh = fc.fuse(lambda x, m: x * m.view(*m.shape, 1))
    for tokens in (3, 5, 8):
        check(weigh, randn(2, tokens, 8), randn(2, tokens), exact=True)
    assert len(compiled(kernels)) == 1


@pytest.mark.parametrize("is_training", [False, True])
def test_a_plan_keeps_none_of_its_first_calls_tensors(kernels, is_training):
    x = randn(3, 8).requires_grad_(is_training)
    fc.l2_norm(x)
    kept = weakref.ref(x)
    del x
    gc.collect()
    assert kernels and kept() is None


def test_many_row_counts_leave_nothing_behind():
    x = randn(200, 8)
    fc.l2_norm(x)
    gc.collect()
    before = len(gc.get_objects())
    for rows in range(200):
        fc.l2_norm(x[:rows])
    gc.collect()
    assert plans(fc.l2_norm) == 1 and len(gc.get_objects()) < before + 100


def test_threads_trace_at_once():
    sources, barrier = {}, threading.Barrier(4)

    def work(width):
        barrier.wait()
        sources[width] = [fc.explain(fc.layer_norm, torch.empty(2, width)).source for _ in range(10)]

    threads = [threading.Thread(target=work, args=(width,)) for width in (8, 24, 40, 56)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert all(
        set(found) == {fc.explain(fc.layer_norm, torch.empty(2, width)).source} for width, found in sources.items()
    )
    assert len(sources) == 4


def test_runs_of_rows_get_sections_of_their_own(kernels):
    @fc.fuse
    def by_runs(x, r, w, lengths):
        runs = fc.rms_norm(h := x + r).split(lengths)
        return torch.cat([run * weight for run, weight in zip(runs, w)]), h

    for lengths in ([3, 4, 5], [0, 1, 9], [70, 0, 2]):
        check(by_runs, randn(sum(lengths), 64), randn(sum(lengths), 64), randn(3, 64), lengths)
    (kernel,) = {kernel.source for kernel in kernels}
    assert kernel.count("tl.load(x_ptr") == 3 and "other=" not in kernel


def test_a_gradient_that_only_passes_through_is_not_copied(kernels):
    x, residual, gradient = randn(3, 8).requires_grad_(), randn(3, 8).requires_grad_(), randn(3, 8)
    found = torch.autograd.grad(fc.add_residual(x, residual, alpha=0.5), [x, residual], gradient)
    assert_same(found, [gradient / 2, gradient])
    assert found[1].data_ptr() == gradient.data_ptr() and kernels[-1].source.count("tl.store") == 1

"""Edges of eager PyTorch's behaviour that its own table of samples doesn't reach, with the right values."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    DEVICE,
    E4M3,
    FLOATS,
    FP32,
    assert_agrees,
    assert_same,
    check,
    eager,
    needs_gpu,
    randn,
    refused,
    tensor,
)
from test_backward import gradients

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")

FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
@pytest.mark.parametrize("value", [0.0, 0.7, -1000.1])
def test_the_deviation_of_a_constant_row_is_zero_and_so_is_its_slope(dtype, value):
    function = fc.fuse(lambda x, w: (x * w).std(-1))
    x, w = torch.full((2, 769), value, dtype=dtype, device=DEVICE), tensor([1.0] * 769, dtype)
    assert not function(x, w).any() and not any(map(torch.any, gradients(function, [x, w])))


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(("width", "value"), [(4096, 2.0**118), (769, 3e38), (769, 1000.1), (5120, -1e10)])
def test_the_layer_norm_of_a_constant_row_is_zero(dtype, width, value):
    x = torch.full((2, width), value, dtype=dtype, device=DEVICE)
    assert not fc.layer_norm(x).any() and not fc.fuse(lambda x: F.layer_norm(x, x.shape[-1:]))(x).any()


def test_values_on_a_limit_have_this_releases_slope():
    x = tensor([[7.0, 1.0, 8.0, 7.0, -7.0, 7.0]])
    function = lambda x: fc.swiglu(x, limit=7.0)  # noqa: E731
    assert_agrees(gradients(function, [x]), eager(gradients, function, [x]))
    x = tensor([[0.1, 0.3]], BF16)  # Only the rounded bound equals these.
    function = fc.fuse(lambda x: x.clamp(0.1, 0.3))
    assert_same(gradients(function, [x]), eager(gradients, function, [x]))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_shifts_beyond_the_width(dtype):
    x = tensor([[-100, 100, 1, -1]], torch.int64).to(dtype)
    check(fc.fuse(lambda x: (x >> 40, x << 40, x >> 70, x >> 3, x >> x, x << x)), x, exact=True)


def test_floats_out_of_an_integers_range_wrap_around():
    x = tensor([[-1.0, -3.7, 300.0, -300.0, 70000.0, 255.0]])
    function = fc.fuse(lambda x: [x.to(dtype) for dtype in (torch.uint8, torch.int8, torch.int16)])
    assert check(function, x, exact=True)[0].tolist() == [[255, 253, 44, 212, 112, 255]]


def test_numbers_beside_integers():
    x = tensor([[255, 0, 7]], torch.uint8)
    check(fc.fuse(lambda x: (-x, x == -1, x + -1, x * 300, x.addcmul(x, x, value=2))), x, exact=True)
    check(
        fc.fuse(lambda x, fill: (x.masked_fill(x > 5, fill), torch.full_like(x, fill), F.pad(x, (1, 1), value=fill))),
        x,
        2.7,
    )
    refused(RuntimeError, "overflow", fc.fuse(lambda x: x.clamp(max=1000)), x.to(torch.int8))


def test_calls_that_are_valid_at_the_edge():
    x = randn(3, 4, 8)
    check(fc.fuse(lambda x: (*(x > 0).max(-1), *x[0, 0, 0].max(0), x.movedim((0, 1), (2, 0)) + 1)), x, exact=True)
    check(fc.fuse(lambda x: torch.cat([torch.tensor([], device=x.device), x], -1)), x, exact=True)
    for shape in [(0, 32), (0, 2, 16), (4, 0)]:
        check(fc.fuse(lambda x, *shape: x.reshape(*shape) * 2), randn(0, 4, 8), *shape, launches=0)
    check(fc.fuse(lambda x: x.flatten(1).reshape(-1, 8) * 2), randn(0, 4, 8), launches=0)


def test_what_a_call_returns():
    cache, x = randn(5, 8), randn(2, 8)
    assert fc.fuse(lambda c, i, v: c.index_copy_(0, i, v))(cache, tensor([3, 0], torch.int64), x) is cache
    assert fc.fuse(lambda x: x.conj())(x) is x and fc.fuse(lambda x: x.real)(x) is x
    assert fc.fuse(lambda x: x * 2)(x.T).stride() == fc.fuse(lambda x: x.T * 2)(x).stride() == (1, 8)
    assert fc.fuse(lambda x: x.view(torch.int16))(x).data_ptr() == x.data_ptr()
    zeroed = fc.fuse(lambda x: (x * 2).zero_())(x.requires_grad_())
    assert not torch.autograd.grad(zeroed.sum(), x)[0].any()


def test_a_transposed_call_does_not_take_the_plan_of_a_strided_one():
    function = fc.fuse(lambda x: x * 2)
    for x in [randn(6, 16)[:, ::2], randn(16, 12).T[::2, ::2], randn(8, 6).T] * 2:
        assert check(function, x, exact=True).stride() == (x * 2).stride()


@pytest.mark.parametrize(
    "views",
    [
        lambda h: (h, h.view(-1, 4)),
        lambda h: (h[:, :5], h[:, 3:]),
        lambda h: (h.T, h[0]),
        lambda h: (h, h.detach()),
        lambda h: (h.view(torch.int16), h),
    ],
)
def test_results_that_are_views_of_each_other_share_their_memory(views):
    function, x = fc.fuse(lambda x: views(x * 2)), randn(3, 8)
    ours, theirs = check(function, x, exact=True), eager(function, x)
    for first, _ in (ours, theirs):
        first.zero_()
    assert_same(ours, theirs)


def test_results_that_are_apart_get_memory_of_their_own():
    assert all(y.is_contiguous() for y in check(fc.fuse(lambda x: (x * 2).chunk(2, -1)), randn(3, 8), exact=True))


def test_autocast_is_asked_and_not_listed():
    function = fc.fuse(
        lambda x: (torch.linalg.vector_norm(x, dim=-1), x.softmax(-1), torch.polar(x.float(), x.float()).real)
    )
    x = randn(3, 8)
    for enabled in (False, True, False):
        with torch.autocast(DEVICE, BF16, enabled):
            assert check(function, x)[0].dtype == (FP32 if enabled and DEVICE == "cuda" else BF16)


OUT_OF_RANGE = {
    "a read": "table[index] + 1",
    "a read of integers": "table.long().index_select(0, index)",
    "a write": "table.index_copy_(0, index, table.new_ones(3, 8))",
}
SCRIPT = """
import torch, fusechain as fc
table, index = torch.ones(5, 8, device="cuda"), torch.tensor([0, 5, 1], device="cuda")
fc.fuse(lambda table, index: {})(table, index).cpu()
"""


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_is_an_error_as_in_pytorch(name):
    function = fc.fuse(eval(f"lambda table, index: {OUT_OF_RANGE[name]}"))
    check(function, randn(5, 8), tensor([0, 4, 1], torch.int64), exact=True)
    if DEVICE == "cuda":  # It ends the process's use of the GPU.
        ended = subprocess.run(
            [sys.executable, "-c", SCRIPT.format(OUT_OF_RANGE[name])], capture_output=True, text=True
        )
        assert ended.returncode and "an index is out of range" in ended.stderr
    else:
        with pytest.raises(RuntimeError, match="an index is out of range"):
            function(randn(5, 8), tensor([0, 5, 1], torch.int64))


def test_small_tensors_on_the_host_become_numbers():
    x, w = torch.empty(5, 8, device="meta"), torch.empty(2, 8, device="meta")
    assert "segments_ptr" not in fc.explain(fc.rms_norm, x, w, segments=torch.tensor([2, 3])).source
    assert "s_ptr" not in fc.explain(lambda x, s: x * s, x, torch.tensor(2.0)).source
    assert "scale_ptr" not in fc.explain(fc.quantize, x, E4M3, torch.tensor(0.1)).source
    with pytest.raises(ValueError, match="add up"):
        fc.explain(fc.rms_norm, x, w, segments=torch.tensor([2, 2]))
    with pytest.raises(fc.UnsupportedError, match="on the host"):
        fc.explain(lambda x, count: x * count.add_(1), x, torch.tensor(2))


@needs_gpu
def test_small_tensors_on_the_host(kernels):
    x, w, (cos, sin) = randn(5, 2, 8), randn(2, 8), fc.rope_tables(9, 8, device=DEVICE)
    scaled, indexed = fc.fuse(lambda x, s: (x * s, x / s, x + s)), fc.fuse(lambda x, i: x[i] * 2)
    for first in (2, 7):
        check(fc.rms_norm, x, w, segments=torch.tensor([first, 10 - first]))
        check(scaled, x, torch.tensor(0.123 * first), exact=True)
        check(scaled, x, torch.tensor(first), exact=True)
        check(indexed, x, torch.arange(first) % 5, exact=True)
        check(fc.rope, x, None, cos, sin, positions=torch.arange(5) + first // 2)
        check(fc.write_cache, randn(9, 2, 8), torch.arange(5) + first, x)
        check(fc.quantize, x, E4M3, torch.tensor(0.1 * first), exact=True)
    assert len({kernel.key for kernel in kernels}) == 7
    gain = torch.tensor(2.0, requires_grad=True)
    fc.fuse(lambda x, s: x * s)(x.float(), gain).sum().backward()
    assert_agrees(gain.grad, x.float().sum().cpu())


@pytest.mark.parametrize("dtype", FNUZ)
def test_amds_fp8(dtype):
    codes = torch.arange(256, device=DEVICE, dtype=torch.uint8).view(dtype).view(4, 64)
    values = check(fc.fuse(lambda x: x.float()), codes, exact=True).flatten()
    ties = (values[:-1] + values[1:]) / 2
    x = torch.cat(
        [values, ties, ties.nextafter(values[1:]), values * 1.04, tensor([-0.0, -1e-30, 248, 61440, math.inf])]
    )
    check(fc.fuse(lambda x: x.to(dtype)), x[None], exact=True)
    for format in (dtype, fc.BlockFormat(dtype, 128)):
        y = check(fc.quantize, randn(3, 256), format, exact=True)
        assert y.values.float().abs().max() == torch.finfo(dtype).max
    assert fc.explain(fc.rms_norm, randn(3, 256), quant=dtype).compile("gfx942")[0].kernel


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_a_cache_with_a_scale_for_each_head(shape):
    cache, x, scale = torch.zeros(4, 3, 8, device=DEVICE).to(E4M3), tensor([[[8.0] * 8] * 3]), tensor([1.0, 2.0, 4.0])
    check(fc.write_cache, cache, tensor([2], torch.int64), x, scale=scale.view(shape), exact=True)
    assert cache.float()[2, :, 0].tolist() == [8, 4, 2]
    refused(ValueError, "one for each of 3 heads", fc.write_cache, cache, tensor([2], torch.int64), x, scale=scale[:2])

"""Rows too wide for one program: shared by a cluster, and looped over as on a GPU that has no clusters."""

import math

import pytest
import torch
from support import BF16, DEVICE, E4M3, FP32, assert_same, check, needs_gpu, randn
from test_backward import OPERATIONS, check_gradients, gradients

import fusechain as fc


@pytest.fixture(autouse=True, params=["cluster", "loop"])
def way(request, kernels):
    if request.param == "loop":
        request.getfixturevalue("without_clusters")
    return request.param


@pytest.mark.parametrize("width", [13652, 32768, 40001, 262144, 300000])
def test_widths(width, way, kernels):
    x, r, w = randn(3, width), randn(3, width), randn(width)
    check(fc.add_layer_norm, x, r, w, w, input_bias=w, quant=torch.int8)
    check(fc.add_rms_norm, x, r, w, out=(x, r))
    check(fc.rms_norm, x[:0], w, launches=0)
    assert all((kernel.cluster > 1) == (way == "cluster") for kernel in kernels)
    assert ("tl.range" in kernels[1].source) == (width > (131072 if way == "cluster" else 28672))


@pytest.mark.parametrize("format", [E4M3, fc.FP8_BLOCK, fc.MXFP8.with_layout("tiled"), fc.NVFP4.with_layout("tiled")])
@pytest.mark.parametrize("width", [18944, 36992])
def test_formats(format, width):
    check(fc.rms_norm, randn(3, width), randn(width), quant=format)


def test_a_row_with_many_values_alive_is_looped_over(way, kernels):
    def function(x):
        values = [x.abs(), x.relu(), x * x, x.clamp(-1, 1), -x]
        return sum(value * sum(values).amax(-1, keepdim=True) for value in values)

    check(fc.fuse(function), randn(2, 131072 if way == "cluster" else 16384, dtype=FP32), exact=True)
    assert "tl.range" in kernels[0].source


def test_pairs_groups_and_segments():
    x = randn(4, 70000)
    check(fc.swiglu, x, interleaved=True, quant=E4M3)
    check(fc.rms_norm, x, randn(70000), group_size=35000, quant=torch.int8)
    check(fc.rms_norm, x, randn(70000), group_size=35000)
    check(fc.layer_norm, x, randn(3, 70000), segments=(1, 0, 3))


@pytest.mark.parametrize("shape", [(2, 2052, 12), (2, 2048, 24), (2, 12, 2052)])
def test_a_norm_over_two_axes_that_lie_in_either_order(shape):
    function = fc.fuse(lambda x: torch.nn.functional.layer_norm(x, x.shape[1:]))
    check(function, randn(*shape))
    check(function, randn(*shape).mT)


def test_tensors_of_different_widths_in_one_launch():
    for widths in [(13000, 40000), (40000, 96), (20000, 20000)]:
        check(fc.fuse(lambda a, b: (fc.rms_norm(a), fc.l2_norm(b))), *(randn(3, width) for width in widths))


@pytest.mark.parametrize("dtype", [FP32, torch.float64, torch.int32, torch.int64])
def test_extremes_and_their_places_are_exact(dtype, way):
    x = (randn(4, 20001 if way == "cluster" else 40001, dtype=FP32) * 1e6).to(dtype) + (
        2**55 if dtype == torch.int64 else 0
    )
    x[0], x[1] = -x[0].abs() - 1, x[1].abs() + 1
    if dtype.is_floating_point:
        x[2, -1] = math.nan
    check(fc.fuse(lambda x: (x.amin(-1), *x.max(-1))), x, exact=True, launches=1 + (way == "loop"))


def test_a_scalar_for_each_row_is_updated_once():
    function = fc.fuse(lambda x, total: total.add_(x.sum(-1)))
    check(function, torch.randint(9, (3, 40000), device=DEVICE).float(), torch.ones(3, device=DEVICE), exact=True)


@pytest.mark.parametrize("name", ["rms_norm", "add_layer_norm", "modulation per sample"])
def test_gradients(name):
    function, kinds = OPERATIONS[name]
    shapes = {"x": (2, 3, 18946), "w": (18946,), "m": (2, 1, 18946)}
    check_gradients(function, *(randn(*shapes[kind]) for kind in kinds), launches=2)


def test_gradients_of_a_narrower_row_with_many_values_alive(way, kernels):
    x, r, w, v = randn(3, 7168), randn(3, 7168), randn(7168), randn(7168)
    check_gradients(lambda x, r, w, v: fc.rms_norm(r + fc.rms_norm(x, w), v) * x, x, r, w, v, launches=2)
    assert kernels[1].cluster == 2 if way == "cluster" else "for start in" in kernels[1].source


@pytest.mark.parametrize(("widths", "dtype"), [((5120, 5120), FP32), ((12288, 10240), BF16)])
def test_gradients_of_two_norms_in_one_launch(widths, dtype):
    operands = [randn(*shape, dtype=dtype) for width in widths for shape in [(5, width), (width,)]]
    check_gradients(lambda x, w, y, v: (fc.rms_norm(x, w), fc.rms_norm(y, v)), *operands, launches=2)


def test_gradients_of_many_segments():
    segments = (1, 0, 2, 1, 0, 0, 1, 2)
    check_gradients(lambda x, w: fc.rms_norm(x, w, segments=segments), randn(7, 5120), randn(8, 5120), launches=2)


def test_a_row_and_its_gradient_do_not_depend_on_the_batch():
    x, w = randn(9, 40000, dtype=FP32), randn(40000, dtype=FP32)
    assert_same(fc.layer_norm(x[:1], w), fc.layer_norm(x, w)[:1])
    assert_same(gradients(fc.layer_norm, (x[:1], w))[0], gradients(fc.layer_norm, (x, w))[0][:1])


@needs_gpu
@pytest.mark.parametrize("width", [9216, 20000, 131072])
def test_many_rows_give_the_same_bits_on_every_run(width):
    x, w = randn(2**25 // width, width), randn(width)
    first = check_gradients(lambda x, w: fc.layer_norm(x, w, w), x, w)
    function = fc.fuse(lambda x, w: fc.layer_norm(x, w, w))
    for _ in range(3):
        assert all(map(torch.equal, gradients(function, (x, w)), first))

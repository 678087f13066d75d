"""Each named operation, at narrow and wide rows: its result, its gradients, and what it does with a NaN."""

import math

import pytest
import torch
from support import DEVICE, E4M3, assert_same, check, eager, needs_gpu, randn, tensor, tensors
from test_backward import check_gradients
from test_numerics import runs_a_kernel  # noqa: F401

import fusechain as fc


def heads(x):
    return x.unflatten(-1, (-1, 32))


def tables(length, dim=32):
    angles = torch.arange(length * dim // 2, device=DEVICE).view(length, -1).float()
    return angles.cos(), angles.sin()


# On x and r of [2, 5, width], a weight w, and m of [2, 1, width].
DIFFERENTIABLE = {
    "rms_norm": lambda x, r, w, m: fc.rms_norm(x, torch.stack([w, -w]), segments=(3, 7)),
    "layer_norm": lambda x, r, w, m: fc.layer_norm(x, w, w),
    "l2_norm": lambda x, r, w, m: fc.l2_norm(x),
    "gated_rms_norm": lambda x, r, w, m: fc.gated_rms_norm(x, r, w, group_size=32),
    "add_residual": lambda x, r, w, m: fc.add_residual(x, r, input_bias=w),
    "add_rms_norm": lambda x, r, w, m: fc.add_rms_norm(x, r, w),
    "add_layer_norm": lambda x, r, w, m: fc.add_layer_norm(x, r, w, w),
    "sandwich_rms_norm": lambda x, r, w, m: fc.sandwich_rms_norm(x, r, w, w),
    "ada_layer_norm": lambda x, r, w, m: fc.ada_layer_norm(x, m, r),
    "ada_rms_norm": lambda x, r, w, m: fc.ada_rms_norm(x, m, r),
    "add_ada_layer_norm": lambda x, r, w, m: fc.add_ada_layer_norm(x, r, m, m, w),
    "add_ada_rms_norm": lambda x, r, w, m: fc.add_ada_rms_norm(x, r, m, m, w),
    "swiglu": lambda x, r, w, m: fc.swiglu(x, limit=1.1),
    "geglu": lambda x, r, w, m: fc.geglu(x, r, approximate="tanh"),
    "bias_gelu": lambda x, r, w, m: fc.bias_gelu(x, w, approximate="tanh"),
    "squared_relu": lambda x, r, w, m: fc.squared_relu(x),
    "rope": lambda x, r, w, m: fc.rope(heads(x), heads(r), *tables(5)),
    "rope_3d": lambda x, r, w, m: fc.rope_3d(heads(x)[:, :, None, None], None, [tables(5, 16), *[tables(1, 8)] * 2]),
    "qk_norm_rope": lambda x, r, w, m: fc.qk_norm_rope(heads(x), heads(r), w[:32], w[32:64], *tables(5)),
}
# The wide rows span several warps, which the interpreter doesn't have.
WIDTHS = [96, *(pytest.param(width, marks=needs_gpu) for width in (2176, 13696))]


def operands(width):
    return [randn(2, 5, width), randn(2, 5, width), randn(width), randn(2, 1, width)]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_every_operation_forward_and_backward(name, width):
    inputs = operands(width)
    check(fc.fuse(DIFFERENTIABLE[name]), *inputs)
    check_gradients(DIFFERENTIABLE[name], *inputs)


@pytest.mark.parametrize("width", WIDTHS)
def test_every_operation_without_a_gradient(width):
    x, r, w, _ = operands(width)
    for format in (torch.int8, E4M3, fc.FP8_BLOCK, fc.MXFP8.with_layout("tiled"), fc.NVFP4):
        y = check(fc.quantize, x, format, exact=True)
        assert_same(y.dequantize(), eager(y.dequantize))
    check(fc.add_rms_norm, x, r, w, out=(x, r))
    q, k, v, *caches = heads(randn(5, 10, width))
    slots = tensor([7, -1, 9, 0, 10, 1, 2, 3, 4, 5], torch.int64)
    check(fc.write_cache, caches[0], slots, v, exact=True)
    options = {"positions": slots.clamp(0, 9), "out": q}
    check(fc.qk_norm_rope_cache, q, k, v, w[:32], w[32:64], *tables(10), *caches, slots, **options)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_no_operation_hides_a_nan_or_spreads_a_bad_value(name):
    function, inputs = fc.fuse(DIFFERENTIABLE[name]), operands(96)
    clean = tensors(function(*inputs))
    for bad in (math.inf, -math.inf, math.nan):
        inputs[0][1, 4, 7] = bad
        for ours, expected in zip(tensors(function(*inputs)), clean, strict=True):
            assert_same(ours.flatten(0, 1)[:-1], expected.flatten(0, 1)[:-1])
    assert tensors(check(function, *inputs))[0][1, 4].isnan().any()

import math

import pytest
import torch
from support import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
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

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")

BLOCK_FORMATS = [fc.FP8_BLOCK, fc.MXFP8, fc.NVFP4]
TOPS = {torch.int8: 127, E4M3: 448, E5M2: 57344}


def spread(*shape, dtype=BF16):
    """Rows of very different sizes."""
    return (randn(*shape, dtype=FP32) * 10 ** randn(*shape[:-1], 1, dtype=FP32)).to(dtype)


def narrowed(x, dtype):
    x = x.clamp(-TOPS[dtype], TOPS[dtype])
    return (x.round() if dtype == torch.int8 else x).to(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("format", TOPS)
def test_static_and_per_token_are_exact(dtype, format):
    x, scale = spread(40, 33, dtype=dtype), tensor([0.037])
    assert_same(check(fc.quantize, x, format, scale, exact=True).values, narrowed(x.float() / scale, format))
    assert_same(check(fc.quantize, x, format, 0.037, exact=True).values, narrowed(x.float() / scale, format))
    y = check(fc.quantize, x, format, exact=True)
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / tensor(TOPS[format])
    assert_same((y.values, y.scale), (narrowed(x.float() / scales, format), scales))
    assert_same(y.dequantize(), y.values.float() * scales)


@pytest.mark.parametrize("scale", [1.0, 3.0, -0.7, 1e-42, 3e38, 0.0, float("inf")])
@pytest.mark.parametrize("format", [E4M3, E5M2, BF16])
def test_every_bf16_value_divides_exactly(scale, format):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(BF16).view(-1, 2048)
    check(fc.quantize, x, format, tensor(scale), exact=True)


@pytest.mark.parametrize("format", [E4M3, E5M2, torch.int8])
def test_rounding_without_hoppers_instructions(format, monkeypatch):
    monkeypatch.setattr("fusechain.kernel.target.Target.is_hopper_or_later", False)
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).view(-1, 2048)
    x = x.nan_to_num() if format == torch.int8 else x
    y = check(fc.quantize, x, format, tensor(1.0), exact=True)
    assert_same(y.dequantize(), y.values.float())


def test_smoothing():
    x, smooth = randn(6, 50), randn(50, dtype=FP32)
    assert_same(
        check(fc.quantize, x, torch.int8, smooth=smooth, exact=True), eager(fc.quantize, x * smooth, torch.int8)
    )


@pytest.mark.parametrize("format", [*BLOCK_FORMATS, fc.BlockFormat(torch.int8, 64)])
@pytest.mark.parametrize("layout", ["row", "column", "tiled"])
@pytest.mark.parametrize("width", [384, 330, 6])
def test_block_formats(format, layout, width):
    x = randn(2, 3, width)
    y = check(fc.quantize, x, format.with_layout(layout), exact=True)
    assert y.scale.squeeze().stride() == eager(fc.quantize, x, y.format).scale.squeeze().stride()
    back = y.dequantize()
    assert_same(back, eager(y.dequantize))
    assert_same(back, eager(lambda: fc.quantize(x, format).dequantize()))
    assert (back - x).norm() < (0.15 if format is fc.NVFP4 else 0.04) * x.norm()


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_block_formats_after_a_chain(format):
    x, r, w = randn(5, 1024), randn(5, 1024), randn(1024)
    check(fc.add_rms_norm, x, r, w, quant=format.with_layout("tiled"))
    check(fc.swiglu, x, quant=format.with_layout("column"))
    check(fc.rms_norm, randn(2, 65536), randn(65536, dtype=FP32), quant=format)


def test_block_fp8_is_its_formula():
    x = spread(5, 512)
    blocks = x.float().view(5, 4, 128)
    scales = blocks.abs().amax(-1).clamp(min=1e-6) / tensor(448)
    y = check(fc.quantize, x, fc.FP8_BLOCK.with_layout("column"), exact=True)
    assert_same((y.values, y.scale), (narrowed(blocks / scales[..., None], E4M3).view(5, 512), scales))
    assert y.scale.stride() == (1, 5)


def test_scales_go_to_a_padded_buffer():
    x, padded = randn(5, 256), randn(2, 8, dtype=FP32)
    y = check(fc.quantize, x, fc.FP8_BLOCK, out=(None, padded[:, :5].T), exact=True)
    assert y.scale.stride() == (1, 8)


def raw(x):
    return x.view(torch.uint8).flatten().cpu()


@pytest.mark.parametrize("rows", [3, 130])
def test_mxfp8_equals_torchao_byte_for_byte(rows):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = spread(rows, 224)
    scale, values = mx.to_mx(x.cpu(), E4M3, 32, mx.ScaleCalculationMode.RCEIL)
    y, tiled = (check(fc.quantize, x, fc.MXFP8.with_layout(layout), exact=True) for layout in ("row", "tiled"))
    assert_same([raw(y.values), raw(y.scale), raw(tiled.scale)], [raw(values), raw(scale), raw(mx.to_blocked(scale))])


@pytest.mark.parametrize("global_scale", [None, 2.0**-4, 0.0123])
def test_nvfp4_equals_torchao_byte_for_byte(global_scale):
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x, given = spread(130, 112, dtype=FP32), global_scale and tensor(global_scale)
    scale, values = nv.nvfp4_quantize(x.cpu(), 16, given and given.cpu())
    y, tiled = (check(fc.quantize, x, fc.NVFP4.with_layout(layout), given, exact=True) for layout in ("row", "tiled"))
    assert_same([raw(y.values), raw(y.scale), raw(tiled.scale)], [raw(values), raw(scale), raw(nv.to_blocked(scale))])
    assert y.global_scale is given


def test_fp4_ties_go_to_even():
    x = tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0, -0.0, -0.26, -0.74, -1.26, -2.4, -3.6, -5.1, 0.1]])
    y = check(fc.quantize, x, fc.NVFP4, exact=True)
    assert y.dequantize().tolist() == [[0, 1, 1, 2, 2, 4, 4, 6, 0, -0.5, -0.5, -1.5, -2, -4, -6, 0]]


@needs_gpu
def test_results_feed_matrix_products_as_they_are():
    x, w = randn(64, 512), randn(256, 512)
    a, b = fc.rms_norm(x, quant=E4M3), fc.quantize(w, E4M3)
    product = torch._scaled_mm(a.values, b.values.T, a.scale, b.scale.T, out_dtype=BF16)
    assert (product - a.dequantize() @ b.dequantize().T).norm() < 0.005 * product.norm()
    a, b = fc.rms_norm(x, quant=(format := fc.FP8_BLOCK.with_layout("column"))), fc.quantize(w, format)
    product = torch._scaled_mm(a.values, b.values.T, a.scale, b.scale.T, out_dtype=BF16)
    assert (product - a.dequantize() @ b.dequantize().T).norm() < 0.005 * product.norm()
    a, b = fc.rms_norm(x, quant=torch.int8), fc.quantize(w, torch.int8)
    assert_agrees(torch._int_mm(a.values, b.values.T) * a.scale * b.scale.T, a.dequantize() @ b.dequantize().T)


def test_bad_formats():
    x = randn(4, 32)
    refused(TypeError, "without a scale it must be", fc.quantize, x, BF16)
    refused(TypeError, "the format is torch.float32", fc.quantize, x, FP32, tensor(1.0))
    refused(TypeError, "the format is int8", fc.quantize, x, "int8")
    refused(ValueError, "only NVFP4 takes one", fc.quantize, x, fc.MXFP8, tensor(1.0))
    refused(ValueError, "x has 31 columns", fc.quantize, x[:, 1:], fc.NVFP4)
    with pytest.raises(ValueError, match="layout is 'swizzled'"):
        fc.MXFP8.with_layout("swizzled")


def test_groups_that_blocks_do_not_divide_are_each_reduced_once(kernels):
    check(fc.rms_norm, randn(3, 1280), randn(1280), group_size=320, quant=fc.FP8_BLOCK)
    assert "tl.range" not in kernels[0].source and kernels[0].source.count("tl.sum") == 4


@pytest.mark.parametrize("width", [18944, 28672])
def test_two_wide_rows_stay_in_registers(width, kernels):
    x, r, w = randn(3, width), randn(3, width), randn(width)
    check(fc.swiglu, randn(3, 2 * width), quant=E4M3)
    check(fc.add_layer_norm, x, r, w, w, quant=fc.FP8_BLOCK)
    check(fc.add_rms_norm, x, r, w, out=(x, r))
    assert not any("tl.range" in kernel.source for kernel in kernels)


@needs_gpu
@pytest.mark.parametrize("rows", [5, 8, 130])
def test_rows_padded_in_the_chain_go_into_a_block_scaled_product(rows, kernels):
    format = fc.FP8_BLOCK.with_layout("column")
    padded = fc.fuse(lambda x: fc.quantize(torch.nn.functional.pad(x, (0, 0, 0, -x.shape[0] % 4)), format))
    a, b = check(padded, randn(rows, 512), exact=True), fc.quantize(randn(256, 512), format)
    product = torch._scaled_mm(a.values, b.values.T, a.scale, b.scale.T, out_dtype=torch.bfloat16)
    expected = a.dequantize() @ b.dequantize().T
    assert (product - expected).norm() < 0.005 * expected.norm() and not product[rows:].any()


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_a_quantisation_in_plain_pytorch_is_exact_without_its_clamps(kernels, dtype):
    limit = torch.finfo(dtype).max
    x = torch.arange(2**16, device=DEVICE).to(torch.int16).view(BF16).float().expand(10, -1).reshape(-1, 4096)
    scales = tensor([1, 3, -0.7, 1e-5, 7e20, 1e-35, 3e37, 0, math.inf, math.nan]).repeat_interleave(16)[:, None]
    check(fc.fuse(lambda x, scale: (x / scale).clamp(-limit, limit).to(dtype)), x, scales, exact=True)
    assert "divide_by_shared" in kernels[0].source and "minimum" not in kernels[0].source


@pytest.mark.parametrize("format", [fc.MXFP8, fc.NVFP4])
def test_tiled_scales_of_a_value_with_a_gradient(format):
    x, w = randn(5, 64), randn(64).requires_grad_()
    y = check(fc.fuse(lambda x, w: fc.quantize(x * w, format.with_layout("tiled"))), x, w, exact=True)
    with pytest.raises(fc.UnsupportedError, match="gradient"):
        y.dequantize().sum().backward()


def test_int8_with_tiled_scales_is_not_silently_detached():
    x, format = randn(5, 64), fc.BlockFormat(torch.int8, 32, layout="tiled")
    check(fc.quantize, x, format, exact=True)
    with pytest.raises(fc.UnsupportedError, match="gradient"):
        fc.quantize(x.requires_grad_(), format)

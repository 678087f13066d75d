"""Inputs on which kernels of this kind have failed, with the right values.

Dropped operands and odd widths are in test_norms, the number of scales in test_quantization, RoPE's forms and indexes
out of range in test_rope, and the backward's manners and empty segments in test_backward.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FP16,
    FP32,
    assert_agrees,
    assert_same,
    check,
    eager,
    needs_gpu,
    randn,
    tensor,
    tensors,
)
from test_backward import check_gradients

import fusechain as fc


@pytest.fixture(autouse=True)
def runs_a_kernel(kernels):
    yield
    assert kernels, "PyTorch would give the right values too"


def near(values, within):
    return pytest.approx(values, abs=within)


def test_padding_stays_out_of_the_variance():
    assert fc.layer_norm(tensor([1, 2, 3]), eps=0.0).tolist() == near([-1.2247, 0, 1.2247], 1e-4)


def test_the_variance_is_taken_after_centring():
    assert fc.layer_norm(tensor([9999, 10001])).tolist() == near([-0.999995, 0.999995], 2e-7)


def test_squares_do_not_overflow_fp16():
    assert fc.rms_norm(tensor([300, 400], FP16), eps=0.0).tolist() == near([0.8486, 1.1318], 1e-4)


def test_where_the_rounding_falls():
    x, w = tensor([3, 4], BF16), tensor([3, 3], BF16)
    assert fc.rms_norm(x, w, eps=0.0).tolist() == [2.546875, 3.390625]
    assert fc.fuse(lambda x, w: w * fc.rms_norm(x, eps=0.0))(x, w).tolist() == [2.546875, 3.40625]


def test_the_dtype_of_one_plus_weight():
    x, w = tensor([1, 2], BF16), tensor([2**-8] * 2, BF16)
    assert fc.rms_norm(x, w, eps=0.0, weight_offset=1).tolist() == [0.63671875, 1.2734375]
    assert fc.fuse(lambda x, w: fc.rms_norm(x, w + 1, eps=0.0))(x, w).tolist() == [0.6328125, 1.265625]


def test_the_norm_sees_the_rounded_sum():
    assert fc.add_rms_norm(tensor([1, 5], BF16), tensor([2**-8, 0], BF16), eps=0.0)[0].tolist() == [
        0.27734375,
        1.390625,
    ]


def test_where_l2s_eps_sits():
    assert fc.l2_norm(tensor([1e-4] * 128)).tolist() == near([0.066227] * 128, 1e-6)


def test_rounding_to_int8():
    y = fc.quantize(tensor([127, 0.6, -0.6, 2.5, 3.5, 127.6, -200]), torch.int8, tensor(1))
    assert y.values.tolist() == [127, 1, -1, 2, 4, 127, -127]


@pytest.mark.parametrize("format", [torch.int8, E4M3, E5M2, fc.FP8_BLOCK, fc.MXFP8, fc.NVFP4])
def test_a_row_of_zeros(format):
    y = fc.quantize(torch.zeros(2, 128, device=DEVICE), format)
    assert not y.values.view(torch.uint8).any() and y.scale.float().isfinite().all() and not y.dequantize().any()


def test_e5m2_keeps_its_range():
    assert fc.quantize(tensor([1024]), E5M2, tensor(1)).values.float().item() == 1024


def test_power_of_two_scales_round_up():
    y = fc.quantize(tensor([672] + [0] * 31), fc.MXFP8)
    assert (y.scale.float().item(), y.values.float()[0].item()) == (2, 320)


def test_swiglus_limit():
    assert fc.swiglu(tensor([20, -20]), limit=10).item() == near(-99.9955, 1e-4)


@pytest.mark.parametrize("activation", [F.silu, F.gelu, lambda x: F.gelu(x, approximate="tanh")])
def test_activations_far_out(activation):
    assert fc.fuse(lambda x: activation(x))(tensor([1e4, -1e4])).tolist() == [1e4, 0]


CALLS = {
    "rms_norm": lambda x, w: fc.rms_norm(x, w),
    "layer_norm to fp8": lambda x, w: fc.layer_norm(x, w, w, quant=E4M3),
    "add_rms_norm": lambda x, w: fc.add_rms_norm(x, x, w),
    "swiglu with a limit": lambda x, w: fc.swiglu(x, limit=1.0, quant=E5M2, quant_scale=w[0]),
    "block fp8": lambda x, w: fc.quantize(x, fc.FP8_BLOCK),
    "mxfp8": lambda x, w: fc.quantize(x, fc.MXFP8),
    "int8's scale": lambda x, w: fc.quantize(x, torch.int8).scale,
    "rope": lambda x, w: fc.rope(x.unflatten(-1, (2, 32)), None, w[:16], w[16:32], interleaved=True)[0],
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_value_stays_in_its_row(name, bad):
    x, w, function = randn(5, 64), randn(64), fc.fuse(CALLS[name])
    x[2, 7] = bad
    check(function, x, w)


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


LAYOUTS = {
    "transposed": lambda: randn(64, 6).T,
    "expanded rows": lambda: randn(1, 64).expand(6, 64),
    "expanded columns": lambda: randn(6, 1).expand(6, 64),
    "packed": lambda: randn(6, 192)[:, 64:128],
    "odd stride": lambda: randn(6, 65)[:, :64],
    "offset by one": lambda: randn(6 * 64 + 1)[1:].view(6, 64),
    "offset by four": lambda: randn(6 * 64 + 4)[4:].view(6, 64),
    "every other": lambda: randn(12, 128)[::2, ::2],
    "permuted": lambda: randn(3, 4, 2, 64).permute(2, 0, 1, 3)[:, 1:],
    "one axis": lambda: randn(64),
}


@pytest.mark.parametrize("name", CALLS)
def test_layouts_after_an_aligned_call(name):
    function = fc.fuse(CALLS[name])
    check(function, randn(6, 64), randn(64))
    for make in [*LAYOUTS.values(), *LAYOUTS.values()]:
        x, w = make(), randn(65)[1:]
        assert_agrees(check(function, x, w), eager(function, x.contiguous(), w))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 64)])
def test_no_rows(name, shape):
    function = fc.fuse(CALLS[name])
    check(function, randn(*shape), randn(64), launches=0)
    check(function, randn(*(size or 2 for size in shape)), randn(64))
    check(function, randn(*shape), randn(64), launches=0)


def test_no_columns():
    check(fc.add_layer_norm, randn(3, 0), randn(3, 0), randn(0), launches=0)
    assert check(fc.quantize, randn(3, 0), torch.int8).scale.isfinite().all()


@pytest.mark.parametrize("width", [128, 769, 4096])
def test_a_rows_result_does_not_depend_on_its_batch(width):
    x, w = randn(37, width, dtype=FP32), randn(width, dtype=FP32)
    assert_same(torch.cat([fc.layer_norm(part, w) for part in x.split([1, 5, 31])]), fc.layer_norm(x, w))


def test_weights_are_read_on_every_call():
    x, layer = randn(3, 64), torch.nn.RMSNorm(64, device=DEVICE, dtype=BF16)
    with torch.no_grad():
        for change in (
            lambda: None,
            lambda: layer.weight.data.mul_(2),
            lambda: layer.load_state_dict({"weight": x[0]}),
            # The two ways in which LoRA merges.
            lambda: layer.weight.data.add_(x[1]),
            lambda: setattr(layer.weight, "data", layer.weight + x[2]),
        ):
            change()
            check(fc.rms_norm, x, layer.weight, weight_offset=1.0)


def test_inference_tensors():
    with torch.inference_mode():
        x, r, w = randn(3, 64), randn(3, 64), randn(64)
        check(fc.add_rms_norm, x, r, w, out=(x, r))
    expected = eager(fc.add_rms_norm, x, r, w)
    assert_agrees(fc.add_rms_norm(x, r, w, out=(x, r)), expected)
    eager(fc.add_rms_norm, x, r, w, out=(x, r))


def test_operands_on_two_devices():
    x = randn(3, 64)
    fc.rms_norm(x, x[0])
    with pytest.raises(ValueError, match="move them to one device"):
        fc.rms_norm(x, x[0].to("meta" if DEVICE == "cpu" else "cpu"))


def test_a_huge_stride_on_a_small_view():
    x = torch.empty(2**31 + 64, dtype=BF16, device=DEVICE).as_strided((3, 64), (2**30, 1)).copy_(randn(3, 64))
    expected = eager(fc.l2_norm, x), eager(fc.l2_norm, x.T)
    assert_agrees((fc.l2_norm(x), fc.l2_norm(x.T)), expected)
    assert_agrees(fc.l2_norm(x, out=x), expected[0])


def test_counts_in_64_bits(monkeypatch):
    monkeypatch.setattr("fusechain.kernel.build.INT32_COUNT", 0)
    check(fc.ada_layer_norm, randn(3, 70, 16), randn(3, 1, 16), randn(70, 16))


@needs_gpu
@pytest.mark.parametrize("shape", [(2**19 + 3, 4096), (2**24 + 3, 128), (2**31 + 3, 1), (70000, 3, 8), (2, 70000, 8)])
def test_past_32_bits_and_grid_limits(shape):
    x = torch.empty(shape, dtype=BF16, device=DEVICE)
    x[-2:] = randn(2, *shape[1:])
    assert_agrees(fc.l2_norm(x)[-2:], eager(fc.l2_norm, x[-2:]))
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize("rows", [5, pytest.param(2**19 + 3, marks=needs_gpu)])
def test_gradients_and_scales_at_the_far_end(rows):
    x, w = torch.zeros(rows, 4096, dtype=BF16, device=DEVICE), randn(4096)
    x[-2:] = randn(2, 4096)
    y = fc.quantize(x, fc.FP8_BLOCK)
    assert_same((y.values[-2:], y.scale[-2:]), eager(fc.quantize, x[-2:], fc.FP8_BLOCK))

    def backward(x):
        leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
        for_x, for_w = torch.autograd.grad(fc.rms_norm(*leaves), leaves, x)
        return for_x[-2:].clone(), for_w

    assert_agrees(backward(x), eager(backward, x[-2:]))


@pytest.mark.parametrize("shape", [(70000, 2, 1), (1, 2, 70000)])
def test_long_axes_that_do_not_merge(shape):
    x, gate = randn(*shape, 2), randn(shape[0], 1, shape[2], 2)
    check(fc.fuse(lambda x, gate: x * gate), x, gate, exact=True)


@needs_gpu
def test_a_side_stream():
    x, stream = randn(64, 4096), torch.cuda.Stream()
    expected = fc.l2_norm(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        late = torch.zeros_like(x)
        torch.cuda._sleep(50_000_000)
        result = fc.l2_norm(late.copy_(x))
    stream.synchronize()
    assert_same(result, expected)


@needs_gpu
def test_each_kernel_waits_for_the_one_before():
    x, step = torch.zeros(4096, 1024, device=DEVICE), fc.fuse(lambda x: (x + 1).contiguous())
    for _ in range(200):
        x = step(x.view(1024, 4096).T).view(4096, 1024)
    assert (x == 200).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    check(fc.l2_norm, randn(3, 64).to("cuda:1"))
    assert torch.cuda.current_device() == 0


def test_empty_strided_operands():
    check(fc.rms_norm, randn(2, 0, 4, 16).transpose(1, 2), launches=0)
    check(fc.swiglu, randn(3, 0, 64)[..., :32], launches=0)
    check(fc.swiglu, randn(3, 2, 64)[..., :32])


def test_constants_keep_the_sign_of_zero():
    check(fc.fuse(lambda x: torch.cat([x[..., :8] * 0.0, x[..., 8:] * -0.0], -1)), randn(3, 16), exact=True)


def test_norms_and_softmax_give_contiguous_results():
    x = randn(2, 3, 16).transpose(0, 1)
    for function in (lambda x: F.layer_norm(x, (16,)), lambda x: x.softmax(-1)):
        assert check(fc.fuse(function), x).is_contiguous()


def test_packed_heads_decode_with_the_prefill_kernel(kernels):
    for shape in [(2, 3), (4, 1), (1, 5)]:
        q = randn(*shape, 128).split([64, 32, 32], -1)[0].unflatten(-1, (-1, 16))
        check(fc.rms_norm, q)
    assert len({kernel.key for kernel in kernels}) == 1


@pytest.mark.parametrize("format", [fc.MXFP8, fc.NVFP4])
def test_tiled_scales_go_to_the_callers_buffer(format):
    x, format = randn(5, 96), format.with_layout("tiled")
    buffers = fc.quantize(randn(5, 96), format)
    buffers.scale.view(torch.uint8).fill_(1)
    assert fc.quantize(x, format, out=buffers).scale is buffers.scale
    assert_same(buffers, eager(fc.quantize, x, format))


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


def test_one_value_joined_to_the_rows():
    check(fc.fuse(lambda x, s: torch.cat([x, (s * 2).expand(1, 8)])), randn(5, 8), randn(1), exact=True)


@pytest.mark.parametrize("function", [lambda x, w: (x + w).sum(-1), lambda x, w: (x + w)[:, 1500:]])
def test_a_weights_gradient_that_loads_little_of_a_row(function):
    x, w = randn(3, 4096, dtype=FP32), randn(4096, dtype=FP32).requires_grad_()
    ours, theirs = (torch.autograd.grad(y, w, torch.ones_like(y)) for y in (fc.fuse(function)(x, w), function(x, w)))
    assert_same(ours, theirs)


def test_a_few_bytes_beside_a_wide_row_are_not_prefetched():
    function, args = fc.fuse(lambda x, y: fc.rms_norm(x) * y.sum(-1, keepdim=True)), (randn(3, 8192), randn(3, 4))
    check(function, *args)
    assert "prefetch(y_ptr" not in fc.explain(function, *args).source


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_fp8_from_a_tile_of_two_rows(dtype):
    function, x = fc.fuse(lambda x: x.amax(-1).to(dtype)), randn(5, 1024)
    check(function, x, exact=True)
    assert fc.explain(function, x).compile("sm_90")[0].kernel


def test_a_named_part_of_a_complex_number_and_named_results(kernels):
    @fc.fuse
    def function(x, y):
        real = torch.complex(x, y).real
        return (real * 2).max(-1)

    x, y = randn(3, 8, dtype=FP32), randn(3, 8, dtype=FP32)
    found = check(function, x, y)
    assert type(found) is type(eager(function, x, y, out=found)) is torch.return_types.max


def test_pairs_that_are_loaded_under_a_condition(kernels):
    @fc.fuse
    def function(x):
        pairs = torch.stack([(x - x.sum(-1, keepdim=True))[:, 1::2], -x[:, ::2]], -1).flatten(1)
        return pairs.view(-1, 3, 22).transpose(1, 2).flatten(1).roll(-17, -1)

    check(function, randn(2, 66, dtype=FP32))

"""Values on which kernels of this kind have failed, with the right results."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, E4M3, E5M2, FP16, check, randn, tensor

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


def test_constants_keep_the_sign_of_zero():
    check(fc.fuse(lambda x: torch.cat([x[..., :8] * 0.0, x[..., 8:] * -0.0], -1)), randn(3, 16), exact=True)

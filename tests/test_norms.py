import itertools

import numpy as np
import pytest
import torch
from support import (
    BF16,
    E4M3,
    FLOATS,
    FP16,
    FP32,
    assert_agrees,
    assert_same,
    check,
    check_formula,
    compiled,
    eager,
    randn,
    refused,
    rms,
    standard,
    tensor,
)

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [64, 769, 5120])
def test_norms_are_their_formulas(dtype, width):
    x, w, b = randn(2, 3, width, dtype=dtype), randn(width, dtype=dtype), randn(width, dtype=dtype)
    check_formula(fc.rms_norm, lambda x, w, b: rms(x) * (w + 0.5) + b, x, w, b, weight_offset=0.5)
    check_formula(fc.layer_norm, lambda x, w, b: standard(x) * w + b, x, w, b)
    check_formula(fc.l2_norm, lambda x: x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt(), x)


@pytest.mark.parametrize("width", [1, 2, 3, 768, 770, 771, 5124, 5125, 5126, 8192, 8199, 12288])
def test_any_width(width):
    x, r, w = randn(3, width), randn(3, width), randn(width)
    check(fc.add_layer_norm, x, r, w, w, input_bias=w, quant=torch.int8)
    check(fc.add_rms_norm, x, r, w, out=(x, r))


@pytest.mark.parametrize("width", [32, 42, 110, 138, 237, 288, 4096, 16384])
def test_narrow_and_misaligned_rows(width):
    x, w = randn(37 if width < 1000 else 3, width + 1)[:, 1:], randn(width)
    for rows in (x, x.contiguous()):
        check(fc.layer_norm, rows, w, w, quant=torch.int8)
        check(fc.geglu, rows, rows)
        check(fc.fuse(lambda x: x.float().amax(-1)), rows, exact=True)
        check(fc.rms_norm, rows, w, out=rows)


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "out_dtype"), [(BF16, FP32, None), (FP32, FP16, BF16), (FP16, BF16, FP32)]
)
def test_mixed_dtypes(x_dtype, w_dtype, out_dtype):
    x, w = randn(5, 96, dtype=x_dtype), randn(96, dtype=w_dtype)
    assert check_formula(fc.rms_norm, lambda x, w: rms(x) * w, x, w, out_dtype=out_dtype).dtype == (
        out_dtype or x_dtype
    )
    assert check(fc.l2_norm, x, out_dtype=out_dtype).dtype == (out_dtype or x_dtype)


@fc.fuse
def magi_norm(x, w, lengths):
    return fc.rms_norm(x, w + 1, segments=lengths)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("lengths", [(5, 1, 3), (9,), (0, 9, 0), (4, 0, 5)])
@pytest.mark.parametrize("on_device", [False, True])
def test_segments_match_the_model(dtype, lengths, on_device):
    x, w = randn(3, 3, 5120, dtype=dtype), randn(len(lengths) * 5120, dtype=dtype)
    runs = zip(rms(x.float().flatten(0, 1)).split(lengths), w.chunk(len(lengths)))
    expected = torch.cat([run * (weight + 1) for run, weight in runs]).to(dtype).view(x.shape)
    assert_agrees(check(magi_norm, x, w, tensor(lengths, torch.int32) if on_device else lengths), expected)


def test_segments_with_bias_on_narrow_rows():
    x, w, b = randn(70, 24), randn(3, 24), randn(3 * 24)
    run = torch.arange(3).repeat_interleave(torch.tensor([33, 1, 36]))
    formula = lambda x, w, b: standard(x) * (w[run] + 1) + b.view(3, 24)[run]  # noqa: E731
    check_formula(fc.layer_norm, formula, x, w, b, segments=[33, 1, 36], weight_offset=1.0)
    check_formula(fc.layer_norm, formula, x, w, b, segments=list(np.array([33, 1, 36])), weight_offset=1.0)


def test_new_lengths_rows_and_floats_reuse_the_plan(kernels):
    w = randn(3, 64)
    for lengths, eps in [((5, 1, 3), 1e-6), ((1, 0, 0), 1e-3), ((16, 16, 1), 0.0), ((0, 2, 40), 1.0)]:
        check(fc.rms_norm, randn(sum(lengths), 64), w, segments=lengths, eps=eps)
    assert len(fc.rms_norm.fused.plans.recent) == 1
    check(fc.rms_norm, randn(2, 4, 64), w, segments=(3, 3, 2))
    assert len(compiled(kernels)) == 1


def test_l2_norm_compiles_once(kernels):
    for shape, options in [((1,), {}), ((16,), {"eps": 1e-3}), ((2, 33, 4), {"eps": 0.5}), ((1, 1, 1), {})]:
        check(fc.l2_norm, randn(*shape, 128), **options)
    assert len(compiled(kernels)) == 1


@pytest.mark.parametrize("lengths", [(3, 3), (9, -2), (4, 4)])
def test_wrong_lengths_raise_or_poison(lengths):
    x, w = randn(7, 32), randn(2, 32)
    fc.rms_norm(x, w, segments=(3, 4))
    refused(ValueError, "add up to x's 7 rows", fc.rms_norm, x, w, segments=lengths)
    assert check(fc.rms_norm, x, w, segments=tensor(lengths, torch.int64)).isnan().all()


QUANTS = [{}, {"quant": torch.int8}, {"quant": torch.int8, "quant_scale": 0.03}, {"quant": E4M3, "quant_scale": 0.01}]


@pytest.mark.parametrize(("op", "norm"), [(fc.add_rms_norm, rms), (fc.add_layer_norm, standard)])
@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("post_norm", [False, True])
def test_every_combination_of_the_residual_family(op, norm, quant, post_norm):
    quant = {key: tensor([value]) if key == "quant_scale" else value for key, value in quant.items()}
    x, r1, r2, w, b, ib = *(randn(5, 72) for _ in range(3)), *(randn(72) for _ in range(3))
    for residual, (weight, bias), input_bias in zip(
        [r1, (r1, r2), (r1, r2), (r1,), None],
        itertools.cycle([(w, b), (None, None), (w, None), (None, b)]),
        [ib, None] * 3,
    ):
        options = {"input_bias": input_bias, "alpha": 0.75, "post_norm": post_norm, **quant}
        first, second = check(op, x, residual, weight, bias, **options)
        terms = [input_bias, *(residual if isinstance(residual, tuple) else [residual])]
        h = sum((term.float() for term in terms if term is not None), 0.75 * x.float()).to(BF16)
        y = norm(h.double()) * (1 if weight is None else weight) + (0 if bias is None else bias)
        assert_agrees(second, y.to(BF16) if post_norm else h)
        if not quant:
            assert_agrees(first, y.to(BF16))
        elif quant["quant"] == torch.int8:
            assert (
                (first.dequantize() - y.clamp(-127 * first.scale, 127 * first.scale)).abs() <= 0.501 * first.scale
            ).all()
        else:
            assert_agrees(first.values, (y / 0.01).clamp(-448, 448).float().to(E4M3))


def test_the_sum_has_the_first_residuals_dtype():
    x, r1, r2 = randn(4, 40), randn(4, 40, dtype=FP32), randn(4, 40, dtype=FP16)
    assert_same(check(fc.add_residual, x, (r1, r2), exact=True), x.float() + r1 + r2)
    y, h = check(fc.add_rms_norm, x, r1)
    assert (y.dtype, h.dtype) == (BF16, FP32)
    assert_same(check(fc.add_residual, x, alpha=2.0), x * 2)


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("group_size", [None, 48, 1])
def test_gated_and_grouped_norms(gate_first, group_size):
    def norm(x):
        return rms(x.unflatten(-1, (-1, group_size or 144))).flatten(-2)

    def formula(x, g, w):
        return norm(x * g * g.sigmoid()) * w if gate_first else norm(x) * w * g * g.sigmoid()

    x, g, w = randn(2, 3, 144), randn(2, 3, 144), randn(144)
    check_formula(fc.gated_rms_norm, formula, x, g, w, gate_first=gate_first, group_size=group_size)
    check_formula(fc.rms_norm, lambda x, w: norm(x) * w, x, w, group_size=group_size)


def test_groups_too_wide_for_registers():
    check(fc.rms_norm, randn(2, 2 * 40000), randn(2 * 40000), group_size=40000, quant=torch.int8)


def test_sandwich_norm_is_gemmas_three_operations():
    x, r, w1, w2 = randn(6, 288), randn(6, 288), randn(288), randn(288)
    h = r + (rms(x.float()) * (1 + w1.float())).to(BF16)
    y = (rms(h.float()) * (1 + w2.float())).to(BF16)
    assert_agrees(check(fc.sandwich_rms_norm, x, r, w1, w2, weight_offset=1.0), (y, h))


@pytest.mark.parametrize("per", [(2, 1, 1), (2, 3, 1), (2, 3, 5), (1, 1, 1)])
@pytest.mark.parametrize(
    ("op", "add_op", "norm"),
    [(fc.ada_layer_norm, fc.add_ada_layer_norm, standard), (fc.ada_rms_norm, fc.add_ada_rms_norm, rms)],
)
def test_modulation_from_one_packed_tensor(per, op, add_op, norm):
    x, r = randn(2, 3, 5, 80), randn(2, 3, 5, 80)
    shift, scale, gate, *_ = randn(*per, 6, 80, dtype=FP32).unbind(-2)
    check_formula(op, lambda x, scale, shift: norm(x, 1e-6) * (1 + scale) + shift, x, scale, shift)
    y, h = check(add_op, x, r, gate, scale, shift, quant=E4M3)
    assert_same(h, (r + x * gate).to(BF16))
    assert_agrees(y, eager(op, h, scale, shift, quant=E4M3))


def test_bad_operands():
    x, w = randn(4, 32), randn(32)
    fc.rms_norm(x, w)
    refused(ValueError, "weight has 16 values, but x has 32 columns", fc.rms_norm, x, w[:16])
    refused(ValueError, "weight has 1 values", fc.rms_norm, x, w[:1])
    refused(ValueError, r"bias has shape \[4, 32\]", fc.layer_norm, x, w, x)
    refused(TypeError, "x is torch.int32", fc.l2_norm, x.int())
    refused(TypeError, "x is torch.float64", fc.rms_norm, x.double())
    refused(TypeError, "weight is a float", fc.rms_norm, x, 1.0)
    refused(TypeError, "out_dtype is torch.int8", fc.rms_norm, x, out_dtype=torch.int8)
    refused(ValueError, "at least 1 axes", fc.rms_norm, w[0])
    refused(ValueError, r"residual has shape \[2, 32\], but x has \[4, 32\]", fc.add_rms_norm, x, x[:2])
    refused(ValueError, r"2 segments of 32 columns need \[2, 32\] or \[64\]", fc.rms_norm, x, w, segments=(1, 3))
    refused(TypeError, "segments is", fc.rms_norm, x, w, segments=(4.0,))
    refused(TypeError, "segments is torch.float32", fc.rms_norm, x, w, segments=tensor([4.0]))
    refused(ValueError, "segments is empty", fc.rms_norm, x, w, segments=())
    refused(ValueError, "group_size is 5", fc.rms_norm, x, group_size=5)
    refused(ValueError, "doesn't broadcast", fc.ada_rms_norm, x, x[:2], x)
    refused(ValueError, "quant_scale is given, but quant isn't", fc.rms_norm, x, quant_scale=1.0)
    refused(TypeError, "unexpected keyword", fc.rms_norm, x, epsilon=1.0)

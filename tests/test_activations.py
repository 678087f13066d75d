import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    E4M3,
    E5M2,
    FLOATS,
    FP16,
    assert_agrees,
    check,
    check_formula,
    compiled,
    randn,
    refused,
    tensor,
)

import fusechain as fc

pytestmark = pytest.mark.usefixtures("kernels")


def gated(g, u, alpha=1.0, limit=torch.inf, up_offset=0.0):
    g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    return g * torch.sigmoid(alpha * g) * (u + up_offset)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 45, 2880])
@pytest.mark.parametrize("options", [{}, {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0}])
def test_swiglu_in_each_layout(dtype, width, options):
    x = randn(3, 2 * width + 16, dtype=dtype)[:, : 2 * width]
    check_formula(fc.swiglu, lambda x: gated(*x.chunk(2, -1), **options), x, **options)
    check_formula(fc.swiglu, lambda x: gated(x[:, ::2], x[:, 1::2], **options), x, interleaved=True, **options)
    check_formula(fc.swiglu, lambda g, u: gated(g, u, **options), *x.chunk(2, -1), **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("quant", "top"), [(E4M3, 448), (E5M2, 57344), (FP16, 65504), (BF16, torch.finfo(BF16).max), (torch.int8, 127)]
)
def test_static_quantisation_saturates(dtype, quant, top):
    x = randn(4, 512, dtype=dtype)
    x[0, :2], x[0, 256:258] = 100, tensor([100, -100])
    for scale in (0.02, 1e-36):
        y = check(fc.swiglu, x, quant=quant, quant_scale=tensor(scale))
        assert y.values.dtype == quant
    assert y.values[0, :2].float().tolist() == [top, -top]


def test_the_scale_is_read_on_each_call(kernels):
    x, scale = randn(4, 128), tensor([0.5])
    for value in (0.5, 0.01):
        y = fc.swiglu(x, quant=E4M3, quant_scale=scale.fill_(value))
        assert y.scale is scale
        assert_agrees(y.values, (gated(*x.float().chunk(2, -1)) / scale).clamp(-448, 448).to(E4M3))
    assert len(compiled(kernels)) == 1


def test_limits_compile_nothing(kernels):
    for limit in (7.0, 0.5, 0.0):
        check(fc.swiglu, randn(3, 64), limit=limit, alpha=1 + limit)
    assert len(compiled(kernels)) == len(fc.swiglu.fused.plans.recent) == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_and_relu(dtype, approximate):
    def gelu(x):
        return F.gelu(x, approximate=approximate)

    x, b = randn(5, 200, dtype=dtype), randn(200, dtype=dtype)
    check_formula(fc.geglu, lambda x: gelu(x[:, :100]) * x[:, 100:], x, approximate=approximate)
    check_formula(fc.bias_gelu, lambda x, b: gelu(x + b), x, b, approximate=approximate)
    check_formula(fc.squared_relu, lambda x: x.clamp(min=0) ** 2, x)


def test_bad_operands():
    x = randn(4, 32)
    fc.swiglu(x, limit=1.0)
    refused(ValueError, "x has 31 columns", fc.swiglu, x[:, :31])
    refused(ValueError, r"up has shape \[4, 16\]", fc.swiglu, x, x[:, :16])
    refused(ValueError, "limit is -1.0", fc.swiglu, x, limit=-1.0)
    refused(ValueError, "interleaved", fc.swiglu, x, x, interleaved=True)
    refused(ValueError, "approximate is 'fast'", fc.geglu, x, approximate="fast")
    refused(ValueError, "must hold one value", fc.swiglu, x, quant=E4M3, quant_scale=tensor([1.0, 2.0]))

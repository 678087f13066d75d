"""The attention kernel of a replayed step."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, FP16, FP32, assert_accurate, randn

from fusechain.kernel.launch import driver
from fusechain.kernel.target import Target
from fusechain.runtime import attention


def operands(batch, heads, key_heads, length, size=32, value_size=None, dtype=BF16):
    query = randn(batch, 1, heads, size, dtype=dtype).transpose(1, 2)
    value = randn(batch, length, key_heads, value_size or size, dtype=dtype).transpose(1, 2)
    return query, randn(batch, key_heads, length, size, dtype=dtype), value


def check(query, key, value, mask, scale=None):
    def pytorch(dtype):
        cast = [x if x is None or x.dtype == torch.bool else x.to(dtype) for x in (query, key, value, mask)]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(*cast, scale=scale, enable_gqa=True)

    assert attention.suits(query, key, value, mask)
    ours = attention.prepare(query, key, value, mask, scale)(query, key, value, mask)
    assert_accurate(ours, pytorch(query.dtype), pytorch(torch.float64))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("length", "launches"), [(1, 1), (70, 1), (256, 2), (333, 2)])
def test_lengths_and_splits(kernels, length, launches, dtype):
    mask = torch.rand(2, 1, 1, length, device=DEVICE) < 0.7
    mask[0, ..., :130] = False  # A whole split is hidden, and in the shorter ones every key.
    check(*operands(2, 4, 2, length, dtype=dtype), mask)
    assert len(kernels) == launches


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "value_size"), [(3, 3, 8, 8), (18, 1, 80, 48), (2, 1, 256, 256)]
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_heads_and_biases(kernels, heads, key_heads, size, value_size, has_bias):
    bias = randn(1, heads, 1, 130, dtype=FP16)
    bias[..., :70] = torch.finfo(FP16).min
    check(*operands(2, heads, key_heads, 130, size, value_size, FP16), bias if has_bias else None, scale=0.1)
    assert kernels


@pytest.mark.parametrize("mask_shape", [(2, 1, 1), (1, 1, 3), (2, 4, 3)])
def test_several_queries_for_each_head(kernels, mask_shape):
    _, key, value = operands(2, 4, 2, 40)
    check(randn(2, 4, 3, 32), key, value, torch.rand(*mask_shape, 40, device=DEVICE) < 0.7)
    assert kernels


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx942"])
@pytest.mark.parametrize(("size", "dtype"), [(128, BF16), (256, FP16)])
def test_it_compiles_and_fits(target, size, dtype):
    mask, gpu = torch.ones(1, 1, 1, 256, dtype=torch.bool), Target.named(target)
    kernel = attention.kernel_for(*operands(1, 8, 2, 256, size, dtype=dtype), mask, FP32, gpu)
    assert driver.compile(kernel, gpu).metadata.shared <= gpu.shared_bytes

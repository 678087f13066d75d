"""Unusual chains, each of which takes a rare path through the code generator."""

import pytest
import torch
from support import E4M3, E5M2, FP32, assert_same, check, eager, randn
from test_numerics import runs_a_kernel  # noqa: F401

import fusechain as fc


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

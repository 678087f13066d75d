"""Empty, huge and strided operands, and the layouts of results."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, FP32, assert_agrees, assert_same, check, eager, needs_gpu, randn
from test_numerics import CALLS, runs_a_kernel  # noqa: F401

import fusechain as fc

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


def test_empty_strided_operands():
    check(fc.rms_norm, randn(2, 0, 4, 16).transpose(1, 2), launches=0)
    check(fc.swiglu, randn(3, 0, 64)[..., :32], launches=0)
    check(fc.swiglu, randn(3, 2, 64)[..., :32])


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


@pytest.mark.parametrize("width", [3, 35, 333])
@pytest.mark.parametrize("gap", [0, 5])
def test_narrow_odd_rows_run_as_one_flat_row(kernels, width, gap):
    x, table = randn(41, width + gap)[:, :width], randn(width)
    check(fc.fuse(lambda x, table: (x + table).relu() * x), x, table, exact=True)
    assert not any(tiling.blocks for tiling in kernels[0].tilings.values())

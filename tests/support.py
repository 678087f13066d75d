"""What the tests share: random operands, and the comparison of a kernel with its function and with float64."""

import pytest
import torch

import fusechain as fc
from fusechain.graph.tree import map_leaves
from fusechain.graph.tree import tensors_in as tensors
from fusechain.tools.sandbox import copied

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16, FP16, FP32 = FLOATS = (torch.bfloat16, torch.float16, torch.float32)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LAUNCHES = []

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def randn(*shape, dtype=BF16):
    return torch.randn(shape).to(DEVICE, dtype)


def tensor(values, dtype=FP32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def eager(function, *args, **kwargs):
    with fc.unfused():
        return function(*args, **kwargs)


def numbers(x):
    if x.dtype == torch.float4_e2m1fn_x2:
        return torch.stack([x.view(torch.uint8) & 15, x.view(torch.uint8) >> 4]).double()
    return torch.view_as_real(x).double() if x.is_complex() else x.double()


def assert_same(ours, theirs):
    """Equal values, zeros of the same sign, and NaN in the same places."""
    for a, b in zip(tensors(ours), tensors(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = numbers(a), numbers(b)
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(a.signbit() & (a == 0), b.signbit() & (b == 0))


def assert_agrees(ours, theirs):
    """Equal but for the last fp32 bits of sums and transcendentals, which tip a rare rounding in narrower types."""
    for a, b in zip(tensors(ours), tensors(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        dtype, a, b = a.dtype, numbers(a), numbers(b)
        size = b.nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
        if dtype in (FP32, torch.float64):
            torch.testing.assert_close(a, b, rtol=1e-5, atol=2e-6 * size, equal_nan=True)
            continue
        step = torch.finfo(dtype).eps * size if dtype in (BF16, FP16, E4M3, E5M2) else 1
        torch.testing.assert_close(a, b, rtol=0, atol=step, equal_nan=True)
        assert ((a != b) & ~b.isnan()).sum() <= 2 + b.numel() * (2e-3 if dtype == FP16 else 5e-4)


def check(function, *args, exact=False, launches=1, **kwargs):
    """Run the kernel, and compare its results and what it changes with the function in PyTorch."""
    theirs = copied([args, kwargs])
    expected = eager(function, *theirs[0], **theirs[1])
    before = len(LAUNCHES)
    result = function(*args, **kwargs)
    assert len(LAUNCHES) - before == launches
    (assert_same if exact else assert_agrees)([result, args, kwargs], [expected, theirs])
    return result


def assert_accurate(ours, pytorch, exact):
    """Against float64, our error is at most twice PyTorch's in the same dtype, or two units of fp32."""
    for a, b, c in zip(tensors(ours), tensors(pytorch), tensors(exact), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        ours_off, theirs_off = ((x.double() - c).norm() for x in (a, b))
        assert ours_off <= max(2 * theirs_off, 2 * torch.finfo(FP32).eps * c.norm()), (ours_off, theirs_off)


def check_formula(function, formula, *args, **kwargs):
    """As `check`, and also against `formula`, which gets the tensors in float64."""
    wide = map_leaves(lambda x: x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x, args)
    expected, exact = eager(function, *args, **kwargs), formula(*wide)
    result = check(function, *args, **kwargs)
    assert_accurate(result, expected, exact)
    # The function itself must be the formula, rounded.
    for ours, wanted in zip(tensors(result), tensors(exact), strict=True):
        assert (ours.double() - wanted).norm() <= max(torch.finfo(ours.dtype).eps, 1e-6) * wanted.norm()
    return result


def refused(error, match, function, *args, **kwargs):
    """The kernel path and the PyTorch path raise the same error, launch nothing, and change nothing."""
    original, before = copied([args, kwargs]), len(LAUNCHES)
    with pytest.raises(error, match=match):
        function(*args, **kwargs)
    with pytest.raises(error, match=match):
        eager(function, *args, **kwargs)
    assert len(LAUNCHES) == before
    assert_same([args, kwargs], original)


def compiled(launches):
    """The distinct kernels among some launches."""
    return {kernel.key for kernel in launches}


def rms(x, eps=1e-6):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def standard(x, eps=1e-5):
    return rms(x - x.mean(-1, keepdim=True), eps)

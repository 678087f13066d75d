"""The Triton functions that steps call. This module is imported only when a kernel is built."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which Triton's ``/`` is only in fp64."""
    if (a * b).dtype == tl.float64:
        return a / b
    else:
        return tl.div_rn(a, b)


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return tl.sqrt(x)
    else:
        return tl.sqrt_rn(x)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Python's ``//``. Triton's rounds towards zero."""
    return tl.where((a % b != 0) & ((a ^ b) < 0), a // b - 1, a // b)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return 1 / (1 + libdevice.exp(-x))
    else:
        return 1 / (1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def divide_by_shared(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """``x / scale`` for a scale that many values share: one reciprocal, then a Newton step for each value."""
    # The reciprocal of a subnormal scale would overflow, and that of a huge one would lose bits.
    boost = tl.where(tl.abs(scale) < 1e-30, 4294967296.0, tl.where(tl.abs(scale) > 1e30, 0.25, 1.0))
    boost = tl.where(scale < 0, -boost, boost)  # The step keeps the sign of zero only for a positive scale.
    inverse = tl.div_rn(1.0, scale * boost)
    estimate = x * boost * inverse
    excess = tl.fma(estimate, scale * boost, x * boost * -1)
    quotient = tl.fma(excess, inverse * -1, estimate)
    # With an infinity or a zero scale the step gives NaN, and the estimate is right as it is.
    return tl.where(quotient == quotient, quotient, estimate)


@triton.jit
def _small_float(x: tl.tensor, fraction: tl.constexpr, bias: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    """The code of ``|x|`` in a format with `fraction` bits: saturating, ties to even."""
    size = tl.where(tl.abs(x) < largest, tl.abs(x), largest)
    bits = size.to(tl.int32, bitcast=True)
    dropped: tl.constexpr = 23 - fraction
    normal = (bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1) - ((127 - bias) << 23)) >> dropped
    # Adding 2²³ rounds to an integer, and leaves it in the low bits.
    subnormal = (size * (1 << (bias - 1 + fraction)) + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
    return tl.where(bits < ((128 - bias) << 23), subnormal, normal)


@triton.jit
def _signed(code: tl.tensor, x: tl.tensor, sign: tl.constexpr) -> tl.tensor:
    """Add the sign bit. NaN takes the highest code below it."""
    return tl.where(x == x, tl.where(x.to(tl.int32, bitcast=True) < 0, code + sign, code), sign - 1).to(tl.uint8)


@triton.jit
def to_e4m3(x: tl.tensor, native: tl.constexpr) -> tl.tensor:
    if native:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        return _signed(_small_float(x, 3, 7, 448.0), x, 0x80)


@triton.jit
def to_e5m2(x: tl.tensor, native: tl.constexpr) -> tl.tensor:
    if native:
        return x.to(tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        return _signed(_small_float(x, 2, 15, 57344.0), x, 0x80)


@triton.jit
def to_e2m1(x: tl.tensor) -> tl.tensor:
    return _signed(_small_float(x, 1, 1, 6.0), x, 0x8)


@triton.jit
def from_e4m3(code: tl.tensor) -> tl.tensor:
    bits = code.to(tl.uint16)
    half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


@triton.jit
def from_e5m2(code: tl.tensor) -> tl.tensor:
    return (code.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_e8m0(code: tl.tensor) -> tl.tensor:
    bits = code.to(tl.int32) << 23
    return tl.where((code == 0) | (code == 255), bits | 0x400000, bits).to(tl.float32, bitcast=True)

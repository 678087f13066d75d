"""The Triton functions that steps call. This module is imported only when a kernel is built.

`native` says that the GPU has Hopper's instructions.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def wide_square(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float64) * x.to(tl.float64)


@triton.jit
def welford(count: tl.tensor, mean: tl.tensor, squares: tl.tensor, x: tl.tensor, is_there: tl.tensor) -> tuple:
    """Add `x` to a running count, mean and sum of squares around that mean, by Welford's method."""
    count += is_there
    x = tl.where(is_there, x, mean)
    distance = x - mean
    mean += distance * (1 / tl.maximum(count, 1))
    return count, mean, squares + distance * (x - mean)


@triton.jit
def by_warps(x: tl.tensor, warps: tl.constexpr, per_warp: tl.constexpr) -> tl.tensor:
    """A tile that lies in `warps` warps, in runs of `per_warp`, with the warp as the middle of three sides."""
    return tl.reshape(x, [x.numel // (warps * per_warp), warps, per_warp])


@triton.jit
def join_warps(parts: tl.tensor, join: tl.constexpr) -> tl.tensor:
    """Fold one value from each warp.

    A split needs both values in one thread, so each thread fetches all the warps' values after one barrier.
    `tl.reduce` would take two barriers, and shuffles between them.
    """
    warps: tl.constexpr = parts.numel
    for level in tl.static_range(1, 5):
        if warps >> level > 1:
            even, odd = tl.split(tl.reshape(parts, [warps >> level, 2]))
            parts = join(even, odd)
    last, other = tl.split(parts)
    return join(last, other)


# Two mailboxes of 72 bytes in shared memory: eight slots, then a barrier that counts the bytes that arrive. They are
# used in turn. A program sends only when all its warps have read the last exchange, so one that is ahead overwrites
# nothing. With cluster-wide barriers in their place, a backward loses 10 points of copy speed.
_OPEN_MAILBOXES = tl.constexpr(""".shared .align 8 .b64 mailboxes[18]; .reg .b32 exchanges;
{.reg .pred p; mov.u32 exchanges, 0; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;
@p mbarrier.init.shared.b64 [mailboxes + 64], 1; @p mbarrier.init.shared.b64 [mailboxes + 136], 1;
fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;}""")
# Thread n sends the value $1 to program n of $3. When all values are in, each thread reads that of program $2.
_EXCHANGE = tl.constexpr("""{.reg .pred p; .reg .b32 box, phase, thread, a, b;
setp.eq.u32 p, exchanges, 0; @p barrier.cluster.wait.aligned; bar.sync 0;
and.b32 a, exchanges, 1; mov.u32 box, mailboxes; mad.lo.u32 box, a, 72, box;
bfe.u32 phase, exchanges, 1, 1; add.u32 exchanges, exchanges, 1;
mov.u32 thread, %tid.x; setp.eq.u32 p, thread, 0; shl.b32 a, $3, 3;
@p mbarrier.arrive.expect_tx.shared.b64 _, [box + 64], a;
setp.lt.u32 p, thread, $3; @p mapa.shared::cluster.u32 a, box, thread;
mov.u32 b, %cluster_ctarank; mad.lo.u32 b, b, 8, a;
@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [b], $1, [a + 64];
again: mbarrier.try_wait.parity.shared.b64 p, [box + 64], phase; @!p bra again;
mad.lo.u32 a, $2, 8, box; ld.shared.b64 $0, [a];}""")


@triton.jit
def join_cluster() -> None:
    """Call this once, at the top of a kernel that uses `from_cluster`."""
    tl.inline_asm_elementwise(_OPEN_MAILBOXES, "=r", [], tl.int32, False, 1)


@triton.jit
def from_cluster(x: tl.tensor, programs: tl.constexpr, identity: tl.constexpr) -> tl.tensor:
    """A scalar from each of a cluster's `programs`, padded to 8 with `identity`, or else with the last."""
    ranks, wide = tl.arange(0, 8), x.to(tl.float64 if x.dtype.is_floating() else tl.int64)
    operands = wide, tl.minimum(ranks, programs - 1), tl.full([], programs, tl.int32)
    parts = tl.inline_asm_elementwise(_EXCHANGE, "=l,l,r,r", operands, wide.dtype, False, 1).to(x.dtype)
    return parts if identity is None else tl.where(ranks < programs, parts, identity)


@triton.jit
def issue_loads() -> None:
    """Keep the loads above this line there. To save registers, ptxas would start some only when others have arrived."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; mov.u32 $0, %ctaid.y; setp.ne.u32 p, $0, 0; @p trap;}", "=r", [], tl.int32, False, 1
    )


_PREFETCH = tl.constexpr("""{.reg .pred p; mov.u32 $0, %tid.x; setp.lt.u32 p, $0, $3;
@p cp.async.bulk.prefetch.L2.global [$1], $2;}""")


@triton.jit
def prefetch(start: tl.tensor, length: tl.constexpr, is_there: tl.tensor) -> None:
    """Have one thread bring `length` bytes into the L2 cache, as far as they are whole runs of 16."""
    operands = start.to(tl.int64) & -16, tl.full([], length & -16, tl.int32), is_there.to(tl.int32)
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r,r", operands, tl.int32, False, 1)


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
def inverse_root(x: tl.tensor, native: tl.constexpr) -> tl.tensor:
    """`tl.rsqrt` gives the same, but links libdevice, which takes a fifth of the time to compile."""
    if native and x.dtype == tl.float32:
        return tl.inline_asm_elementwise("rsqrt.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return tl.rsqrt(x)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Python's ``//``. Triton's rounds towards zero."""
    return tl.where((a % b != 0) & ((a ^ b) < 0), a // b - 1, a // b)


@triton.jit
def rough_exp(x: tl.tensor, native: tl.constexpr) -> tl.tensor:
    """Two instructions in place of eight. Its error is a few ulps near 0, and grows with `x`."""
    if x.dtype == tl.float64:
        return libdevice.exp(x)
    elif native:  # The same approximation as below, less three instructions that only subnormal results need.
        return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x * _LOG2_E], tl.float32, True, 1)
    else:
        return tl.exp2(x * _LOG2_E)


@triton.jit
def sigmoid(x: tl.tensor, native: tl.constexpr) -> tl.tensor:
    divisor = 1 + rough_exp(x * -1, native)
    if native and x.dtype == tl.float32:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [divisor], tl.float32, True, 1)
    else:
        return 1 / divisor


@triton.jit
def rough_tanh(x: tl.tensor, native: tl.constexpr) -> tl.tensor:
    """libdevice's formula for large values, without its polynomial for small ones. The error is absolute, near 1e-7."""
    if x.dtype == tl.float64:
        return libdevice.tanh(x)
    else:
        size = tl.fma(sigmoid(tl.abs(x) * -2, native), -2.0, 1.0)
        return tl.where(x < 0, size * -1, size)


@triton.jit
def _inverse(scale: tl.tensor) -> tl.tensor:
    """The hardware's estimate, refined. Unlike a full division it has no branch, which would hold up the loads."""
    rough = 1 / scale
    refined = tl.fma(rough, tl.fma(rough, scale * -1, 1.0), rough)
    return tl.where(refined == refined, refined, rough)


@triton.jit
def _excess(estimate: tl.tensor, scale: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.fma(estimate, tl.where(scale == float("inf"), 0.0, scale), x * -1)


@triton.jit
def divide_by_bound(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """``x / scale`` for a positive scale that many values share, and that keeps the quotient from overflowing.

    One reciprocal, then a Newton step for each value, which rounds as a true division does.
    """
    inverse = _inverse(scale)
    estimate = x * inverse
    return tl.fma(_excess(estimate, scale, x), inverse * -1, estimate)


@triton.jit
def divide_by_shared(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The same for any scale."""
    # The reciprocal of a subnormal scale would overflow, and that of a huge one would lose bits.
    boost = tl.where(tl.abs(scale) < 1e-30, 4294967296.0, tl.where(tl.abs(scale) > 1e30, 0.25, 1.0))
    boost = tl.where(scale < 0, -boost, boost)
    x, scale = x * boost, scale * boost
    inverse = _inverse(scale)
    estimate = x * inverse
    # After an overflow or for a zero scale, the estimate is right as it is, and any finite step leaves it so. These
    # bounds drop a NaN too. A comparison would take a predicate for each value, and those spill.
    excess = tl.minimum(tl.maximum(_excess(estimate, scale, x), -3e38), 3e38)
    return tl.fma(excess, tl.minimum(inverse, 3e38) * -1, estimate)


# The Newton step of `divide_by_bound`, four at a time. Unless each quotient reaches `least`, or is that of a zero, all
# four are divided in full. Written in Triton, all the steps would run before the first branch, and fill the registers.
_NEWTON = """mul.rn.f32 {q}, {x}, {inverse}; neg.f32 a, {x}; fma.rn.f32 a, {q}, {divisor}, a;
neg.f32 a, a; fma.rn.f32 {q}, a, {inverse}, {q}; mul.rn.f32 a, {least}, 0.0; setp.eq.f32 p, {x}, a;
abs.f32 a, {q}; setp.ge.or.f32 p, a, {least}, p; and.pred all, all, p;"""
_PLACES = [dict(zip(["q", "x", "divisor", "inverse", "least"], (f"${n}" for n in range(k, 20, 4)))) for k in range(4)]
_DIVIDE_FOUR = tl.constexpr(
    "{.reg .pred p, all; .reg .f32 a; mov.pred all, 1;"
    + "".join(map(_NEWTON.format_map, _PLACES))
    + "@all bra done;"
    + "".join(map("div.rn.f32 {q}, {x}, {divisor};".format_map, _PLACES))
    + "done:}"
)


@triton.jit
def divide_row(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`divide`, in half the instructions if a row shares a positive divisor. Any other takes both ways."""
    inverse, is_ordinary = _inverse(divisor), (divisor > 1e-37) & (divisor < 1e37)
    # Below this, the quotient or its remainder could be subnormal.
    least = tl.where(is_ordinary, tl.maximum(1e-30 * inverse, 1e-37), float("nan"))
    operands = x, divisor, inverse, least
    return tl.inline_asm_elementwise(_DIVIDE_FOUR, "=&f," * 4 + "f," * 15 + "f", operands, tl.float32, True, 4)


@triton.jit
def round_pairs(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """``x.to(dtype)``. Left alone, the compiler rounds a value that is widened again in a slow unit."""
    if dtype == tl.bfloat16:
        return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, True, 2)
    else:
        return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.float16, True, 2)


@triton.jit
def _to_fp8(x: tl.tensor, fraction: tl.constexpr, bias: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    """The code of `x` in a format with `fraction` bits: saturating, ties to even."""
    size = tl.where(tl.abs(x) < largest, tl.abs(x), largest)
    bits = size.to(tl.int32, bitcast=True)
    dropped: tl.constexpr = 23 - fraction
    normal = (bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1) - ((127 - bias) << 23)) >> dropped
    # Adding 2²³ rounds to an integer, and leaves it in the low bits.
    subnormal = (size * (1 << (bias - 1 + fraction)) + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(bits < ((128 - bias) << 23), subnormal, normal) | (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(x == x, code, 0x7F).to(tl.uint8)


# ptxas 12.8 miscompiles arithmetic on the byte pair that Triton's own cast gives, and a plain `mov` of two equal pairs.
_FOUR = """{{.reg .b16 low, high, zero; .reg .b32 a, b;
cvt.rn.satfinite.{0}x2.f32 low, $2, $1; cvt.rn.satfinite.{0}x2.f32 high, $4, $3;
mov.b16 zero, 0; mov.b32 a, {{low, zero}}; mov.b32 b, {{high, zero}}; prmt.b32 $0, a, b, 0x5410;}}"""
_FOUR_E4M3, _FOUR_E5M2 = (tl.constexpr(_FOUR.format(name)) for name in ("e4m3", "e5m2"))


@triton.jit
def to_e4m3(x: tl.tensor, native: tl.constexpr) -> tl.tensor:
    if native and x.numel % 4 == 0:
        return tl.inline_asm_elementwise(_FOUR_E4M3, "=r,r,r,r,r", [x], tl.uint8, True, 4)
    else:
        return _to_fp8(x, 3, 7, 448.0)


@triton.jit
def to_e5m2(x: tl.tensor, native: tl.constexpr) -> tl.tensor:
    if native and x.numel % 4 == 0:
        return tl.inline_asm_elementwise(_FOUR_E5M2, "=r,r,r,r,r", [x], tl.uint8, True, 4)
    else:
        return _to_fp8(x, 2, 15, 57344.0)


@triton.jit
def _to_fnuz(x: tl.tensor, fraction: tl.constexpr, bias: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    """AMD's fp8 has no negative zero. That code is its NaN."""
    code = _to_fp8(x, fraction, bias, largest)
    return tl.where(x == x, tl.where(code == 0x80, 0, code), 0x80).to(tl.uint8)


@triton.jit
def to_e4m3fnuz(x: tl.tensor, native: tl.constexpr) -> tl.tensor:
    return _to_fnuz(x, 3, 8, 240.0)


@triton.jit
def to_e5m2fnuz(x: tl.tensor, native: tl.constexpr) -> tl.tensor:
    return _to_fnuz(x, 2, 16, 57344.0)


@triton.jit
def to_e5m2_or_inf(x: tl.tensor) -> tl.tensor:
    return _to_fp8(x, 2, 15, 65536.0)


@triton.jit
def to_e2m1(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    size = tl.abs(divide_by_bound(x, scale))
    size = tl.where(size < 6.0, size, 6.0)  # An overflow gives NaN, which this saturates too.
    # Codes rise by 1 for each 0.5 up to 2, each 1 up to 4, and each 2 beyond. Adding 2²³ rounds, ties to even.
    code = tl.minimum(tl.fma(size, 2.0, 8388608.0), tl.minimum(size + 8388610.0, tl.fma(size, 0.5, 8388612.0)))
    return code.to(tl.int32, bitcast=True) & 7 | (x.to(tl.int32, bitcast=True) >> 28) & 8


@triton.jit
def from_e4m3(code: tl.tensor, native: tl.constexpr) -> tl.tensor:
    if native:
        return code.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = code.to(tl.int32)
        tiny = (((bits & 0x80) << 24) | ((bits & 0x7F) << 20)).to(tl.float32, bitcast=True)
        return tl.where((bits & 0x7F) == 0x7F, float("nan"), tiny * 2.0**120)


@triton.jit
def from_e5m2(code: tl.tensor, native: tl.constexpr) -> tl.tensor:
    if native:
        return code.to(tl.float8e5, bitcast=True).to(tl.float32)
    else:
        return (code.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _from_fnuz(code: tl.tensor, fraction: tl.constexpr, bias: tl.constexpr) -> tl.tensor:
    bits = code.to(tl.int32)
    tiny = (((bits & 0x80) << 24) | ((bits & 0x7F) << (23 - fraction))).to(tl.float32, bitcast=True)
    return tl.where(bits == 0x80, float("nan"), tiny * 2.0 ** (127 - bias))


@triton.jit
def from_e4m3fnuz(code: tl.tensor, native: tl.constexpr) -> tl.tensor:
    return _from_fnuz(code, 3, 8)


@triton.jit
def from_e5m2fnuz(code: tl.tensor, native: tl.constexpr) -> tl.tensor:
    return _from_fnuz(code, 2, 16)


@triton.jit
def from_e8m0(code: tl.tensor, native: tl.constexpr) -> tl.tensor:
    bits = tl.maximum(code.to(tl.int32) << 23, 0x400000)
    return tl.where(bits == 0x7F800000, float("nan"), bits.to(tl.float32, bitcast=True))

"""Arithmetic, comparisons and selection. On a GPU these match eager PyTorch bit for bit."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..graph import expr
from ..graph.chain import topological
from ..graph.errors import UnsupportedError
from ..graph.nodes import Constant, Node, Operand, Step, expand
from ..graph.sizes import broadcast_shapes
from ..internals import pytorch
from .casts import as_eager, as_node, cast, complex_pair, complex_parts, is_host_scalar, result_type, wide
from .registry import decomposes, static


def libdevice_step(name: str, gradient: Callable[..., Any]) -> Step:
    return Step(name, f"libdevice.{name}({{0}})", gradient, is_costly=True)


def _largest(dtype: torch.dtype) -> float:
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def _lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def _comparison(name: str, symbol: str) -> Callable[..., Node]:
    step = functools.partial(Step(name, f"{{0}} {symbol} {{1}}"), dtype=torch.bool)

    @decomposes(name, f"__{name}__")
    def compare(a: Operand, other: Operand) -> Node:
        dtype = result_type(a, other)
        return step(*(cast(as_node(operand, dtype), wide(dtype)) for operand in (a, other)))

    return step


equal, not_equal = _comparison("eq", "=="), _comparison("ne", "!=")
less, less_equal = _comparison("lt", "<"), _comparison("le", "<=")
greater, greater_equal = _comparison("gt", ">"), _comparison("ge", ">=")

add: Step = Step("add", "{0} + {1}", lambda g, y, a, b: (g, g), identity=lambda dtype: 0)
sub: Step = Step("sub", "{0} - {1}", lambda g, y, a, b: (g, neg(g)))
mul: Step = Step("mul", "{0} * {1}", lambda g, y, a, b: (mul(g, b), mul(g, a)))
fma: Step = Step("fma", "tl.fma({0}, {1}, {2})", lambda g, y, a, b, c: (mul(g, b), mul(g, a), g))
div: Step = Step("div", "device.divide({0}, {1})", lambda g, y, a, b: (div(g, b), neg(mul(div(g, b), y))))
divide_row = Step("divide_row", "device.divide_row({0}, {1})")
# Triton's unary minus is 0 - x, which loses the sign of zero.
neg: Step = Step("neg", "{0} * -1", lambda g, y, x: (neg(g),))
absolute: Step = Step("abs", "tl.abs({0})", lambda g, y, x: (mul(g, sign(x)),))
sqrt: Step = Step("sqrt", "device.square_root({0})", lambda g, y, x: (div(g, mul(y, 2)),))
rsqrt: Step = Step(
    "rsqrt", "device.inverse_root({0}, {native})", lambda g, y, x: (mul(mul(mul(mul(g, y), y), y), -0.5),)
)
power: Step = Step(
    "pow",
    "libdevice.pow({0}, {1})",
    lambda g, y, a, b: (
        where(equal(b, 0), 0, mul(g, mul(b, power(a, sub(b, 1))))),
        where(both(equal(a, 0), greater_equal(b, 0)), 0, mul(g, mul(y, log(a)))),
    ),
    is_costly=True,
)
log: Step = libdevice_step("log", lambda g, y, x: (div(g, x),))
where: Step = Step("where", "tl.where({0}, {1}, {2})", lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)))
floor_divide = Step("floor_divide", "device.floor_divide({0}, {1})")


def _no_slope(g: Node, y: Node, x: Node) -> tuple[Node]:
    return (expand(as_node(0, g.dtype), g.shape),)


rint = Step("round", "libdevice.nearbyint({0})", _no_slope, is_costly=True)
floor = Step("floor", "tl.floor({0})", _no_slope)
ceil = Step("ceil", "tl.ceil({0})", _no_slope)
sign: Step = Step("sign", "({0} > 0).to({dtype}) - ({0} < 0).to({dtype})", _no_slope)


def _extreme_gradient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    shared = where(equal(a, b), mul(g, 0.5), g)
    loses = less if maximum.made(y) else greater  # Beside a NaN, neither does.
    return where(loses(a, b), 0, shared), where(loses(b, a), 0, shared)


maximum: Step = Step("maximum", "device.maximum({0}, {1})", _extreme_gradient, identity=_lowest)
minimum = Step("minimum", "device.minimum({0}, {1})", _extreme_gradient, identity=_largest)


@functools.cache
def _slopes(function: Callable[..., torch.Tensor], *point: float) -> list[float]:
    """PyTorch's own gradient at a point. Where a clamp's operands are equal, it differs between releases."""
    # No dispatch mode, and no checkpoint, may see this.
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    with torch.inference_mode(False), torch.enable_grad(), pytorch.without_dispatch_modes(), hooks:
        operands = [torch.tensor(float(value), device="cpu", requires_grad=True) for value in point]
        return list(map(float, torch.autograd.grad(function(*operands), operands, materialize_grads=True)))


def _clamp_to_zero(x: torch.Tensor, unused: torch.Tensor) -> torch.Tensor:
    return x.clamp(min=0.0)


def _bound_gradient(g: Node, y: Node, x: Node, bound: Node) -> list[Node]:
    is_number = all(isinstance(x, Constant) and x.on_host is None for x in topological([bound]) if not x.operands)
    passes, stops = (greater, less) if clamp_min.made(y) else (less, greater)
    return [
        where(wins(x, bound), g, where(equal(x, bound), mul(g, slope), 0) if slope else 0)
        for wins, slope in zip((passes, stops), _slopes(_clamp_to_zero if is_number else torch.clamp, 0, 0))
    ]


clamp_min: Step = Step("clamp_min", "device.maximum({0}, {1})", _bound_gradient)
clamp_max = Step("clamp_max", "device.minimum({0}, {1})", _bound_gradient)


def _two_bounds_gradient(g: Node, y: Node, *operands: Node) -> list[Node]:
    """One term for each order of the three operands, ties included."""
    gradients = [expand(as_node(0, g.dtype), g.shape)] * 3
    for ranks in itertools.product(range(3), repeat=3):
        if set(ranks) == set(range(max(ranks) + 1)):
            pairs = itertools.combinations(zip(ranks, operands), 2)
            tests = [(less if m < n else greater if m > n else equal)(a, b) for (m, a), (n, b) in pairs]
            holds, slopes = functools.reduce(both, tests), _slopes(torch.clamp, *ranks)
            gradients = [where(holds, mul(g, slope), rest) if slope else rest for slope, rest in zip(slopes, gradients)]
    return gradients


_clamp_between = Step("clamp", "device.minimum(device.maximum({0}, {1}), {2})", _two_bounds_gradient)


def _shift(step: Step, a: Node, count: Node) -> Node:
    """A count out of range, which a GPU leaves undefined, shifts all bits out."""
    bits = torch.iinfo(a.dtype).bits
    if isinstance(count, Constant) and count.value in range(bits):
        return step(a, count)
    emptied = step(a, bits - 1) if step.name == "rshift" and a.dtype.is_signed else 0
    return where(both(greater_equal(count, 0), less(count, bits)), step(a, both(count, bits - 1)), emptied)


def _bitwise(name: str, symbol: str, *aliases: str) -> Step:
    step = Step(name, f"{{0}} {symbol} {{1}}")

    def combine(a: Operand, other: Operand) -> Node:
        dtype = result_type(a, other)
        if dtype.is_floating_point or (dtype == torch.bool and "shift" in name):
            raise TypeError(f"{symbol} needs integers, but got {dtype}")
        operands = as_node(a, dtype), as_node(other, dtype)
        return _shift(step, *operands) if "shift" in name else step(*operands)

    decomposes(f"__{name}__", *aliases)(combine)
    decomposes(f"__i{name}__", kind="update")(combine)
    return step


both: Step = _bitwise("and", "&", "bitwise_and", "__rand__")
either = _bitwise("or", "|", "bitwise_or", "__ror__")
exclusive = _bitwise("xor", "^", "bitwise_xor", "__rxor__")
_bitwise("lshift", "<<", "bitwise_left_shift")
_bitwise("rshift", ">>", "bitwise_right_shift")
decomposes("logical_and")(lambda a, other: both(cast(a, torch.bool), cast(other, torch.bool)))
decomposes("logical_or")(lambda a, other: either(cast(a, torch.bool), cast(other, torch.bool)))
decomposes("logical_xor")(lambda a, other: exclusive(cast(a, torch.bool), cast(other, torch.bool)))
decomposes("logical_not")(lambda x: exclusive(cast(x, torch.bool), True))
decomposes("bitwise_not", "__invert__")(lambda x: exclusive(x, 255 if x.dtype == torch.uint8 else -1))
decomposes("isnan")(lambda x: not_equal(*[cast(x, wide(x.dtype))] * 2))
decomposes("isinf")(lambda x: equal(absolute(cast(x, wide(result_type(x, 0.0)))), math.inf))
decomposes("isfinite")(lambda x: less(absolute(cast(x, wide(result_type(x, 0.0)))), math.inf))


def _simple(formula: Callable[..., Node], *, floating: bool = False) -> Callable[..., Node]:
    return lambda *operands: as_eager(formula, *operands, floating=floating)


decomposes("neg", "negative", "__neg__")(_simple(lambda x: neg(x) if x.dtype.is_floating_point else sub(0, x)))
decomposes("abs", "absolute", "__abs__")(_simple(absolute))
decomposes("sign")(_simple(sign))
decomposes("square")(_simple(lambda x: mul(x, x)))
decomposes("sqrt")(_simple(sqrt, floating=True))
decomposes("rsqrt")(_simple(rsqrt, floating=True))
decomposes("log")(_simple(log, floating=True))
decomposes("maximum")(_simple(maximum))
decomposes("minimum")(_simple(minimum))
reciprocal = decomposes("reciprocal")(_simple(lambda x: div(1, x), floating=True))
for _step in (rint, floor, ceil):
    decomposes(_step.name)(
        lambda x, *, step=_step: as_eager(step, x) if x.dtype.is_floating_point else as_eager(add, x, 0)
    )


@decomposes("add", "__add__", "__radd__")
def _add(a: Operand, other: Operand, *, alpha: Any = 1) -> Node:
    if alpha == 1:
        return as_eager(add, a, other)
    return as_eager(lambda a, b: fma(b, alpha, a) if a.dtype.is_floating_point else add(a, mul(b, alpha)), a, other)


@decomposes("sub", "subtract", "__sub__")
def _sub(a: Operand, other: Operand, *, alpha: Any = 1) -> Node:
    return as_eager(sub, a, other) if alpha == 1 else _add(a, other, alpha=expr.apply("mul", alpha, -1))


@decomposes("mul", "multiply", "__mul__", "__rmul__")
def multiply(a: Operand, other: Operand) -> Node:
    if not (dtype := result_type(a, other)).is_complex:
        return as_eager(mul, a, other)
    (p, q), (r, s) = (complex_parts(operand, dtype.to_real()) for operand in (a, other))
    return complex_pair(fma(p, r, neg(mul(q, s))), fma(p, s, mul(q, r)), dtype=dtype)


@decomposes("div", "divide", "true_divide", "__truediv__")
def _div(a: Operand, other: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return _floor_divide(a, other)
    if rounding_mode is not None:
        raise UnsupportedError(f"rounding_mode={rounding_mode!r}")
    dtype = result_type(a, other, 0.0)
    if is_host_scalar(a):
        return as_eager(div, as_node(a, dtype), other)
    # PyTorch's CUDA kernel multiplies by the reciprocal of a Python number, or of a scalar on the host.
    if not isinstance(other, Node):
        return as_eager(mul, a, expr.apply("reciprocal", other))
    if is_host_scalar(other):
        inverse = div(1, cast(other, torch.promote_types(other.dtype, wide(dtype))))
        return as_eager(lambda a: mul(a, cast(inverse, a.dtype)), as_node(a, dtype))
    return as_eager(div, a, other, floating=True)


@decomposes("floor_divide", "__floordiv__")
def _floor_divide(a: Operand, other: Operand) -> Node:
    if result_type(a, other).is_floating_point:
        raise UnsupportedError("floor division of floats")
    return as_eager(floor_divide, a, other)


@decomposes("pow", "__pow__")
def _pow(x: Operand, exponent: Operand) -> Node:
    # PyTorch special-cases these exponents, and rounds each of their products.
    special: dict[Any, Callable[[Any], Node]] = {
        1: lambda x: as_eager(mul, x, 1),
        2: lambda x: as_eager(mul, x, x),
        3: lambda x: as_eager(mul, as_eager(mul, x, x), x),
        -1: reciprocal,
        -2: lambda x: reciprocal(as_eager(mul, x, x)),
        0.5: _simple(sqrt),
        -0.5: _simple(rsqrt),
    }
    dtype = result_type(x, exponent)
    if (formula := special.get(static(exponent))) is not None:
        return formula(as_node(x, dtype))
    if not dtype.is_floating_point:
        raise UnsupportedError("a general power of integers")
    return as_eager(power, cast(x, dtype) if isinstance(x, Node) else x, as_node(exponent, dtype))


decomposes("remainder", "__mod__")(lambda a, other: _sub(a, as_eager(mul, _floor_divide(a, other), other)))
decomposes("rsub", "__rsub__")(lambda a, other: _sub(other, a))
decomposes("__rtruediv__", "__rdiv__")(lambda a, other: as_eager(mul, reciprocal(a), other))
decomposes("__rpow__")(lambda a, other: _pow(other, a))
decomposes("__iadd__", kind="update")(_add)
decomposes("__isub__", kind="update")(_sub)
decomposes("__imul__", kind="update")(multiply)
decomposes("__itruediv__", "__idiv__", kind="update")(_div)
decomposes("__ipow__", kind="update")(_pow)


@decomposes("addcmul")
def _addcmul(x: Node, tensor1: Node, tensor2: Node, *, value: Any = 1) -> Node:
    def formula(x: Node, a: Node, b: Node) -> Node:
        if not x.dtype.is_floating_point:
            return add(x, mul(mul(a, b), as_node(value, x.dtype)))
        return fma(a, b, x) if value == 1 else fma(mul(a, b), value, x)

    return as_eager(formula, x, tensor1, tensor2)


@decomposes("lerp")
def _lerp(x: Node, end: Node, weight: Operand) -> Node:
    def formula(a: Node, b: Node, t: Node) -> Node:
        return where(less(absolute(t), 0.5), fma(t, sub(b, a), a), fma(sub(t, 1), sub(b, a), b))

    return as_eager(formula, x, end, weight)


@decomposes("clamp", "clip")
def clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if isinstance(min, Node) and isinstance(max, Node):
        return as_eager(_clamp_between, x, min, max)
    dtype = result_type(x, *(bound for bound in (min, max) if bound is not None))
    for step, bound in ((clamp_min, min), (clamp_max, max)):
        # Rounding a bound changes no result, but decides which values lie on it.
        x = x if bound is None else as_eager(step, cast(x, dtype), as_node(bound, dtype))
    return x


decomposes("clamp_min")(lambda x, min: clamp(x, min, None))
decomposes("clamp_max")(lambda x, max: clamp(x, None, max))


@decomposes("torch.where")
def _where(condition: Node, input: Operand, other: Operand) -> Node:
    if condition.dtype != torch.bool:
        raise TypeError(f"the condition of where must be bool, but is {condition.dtype}")
    return as_eager(lambda a, b: where(condition, a, b), input, other)


decomposes("Tensor.where")(lambda x, condition, other: _where(condition, x, other))
decomposes("masked_fill")(lambda x, mask, value: _where(mask, as_node(value, x.dtype), x))


@decomposes("nan_to_num")
def _nan_to_num(x: Node, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Node:
    def formula(value: Node) -> Node:
        largest = torch.finfo(x.dtype).max
        result = where(equal(value, math.inf), largest if posinf is None else posinf, value)
        result = where(equal(value, -math.inf), -largest if neginf is None else neginf, result)
        return where(equal(value, value), result, 0 if nan is None else nan)

    return as_eager(formula, x) if x.dtype.is_floating_point else as_eager(add, x, 0)


@decomposes("Tensor.copy_", kind="update", probe=False)
@decomposes("Tensor.fill_", kind="update")
def assign(x: Node, src: Operand, non_blocking: bool = False) -> Node:
    value = as_node(src, x.dtype)
    return expand(value, broadcast_shapes(x.shape, value.shape))


decomposes("Tensor.zero_", kind="update")(lambda x: assign(x, 0))

"""Transcendental functions and activations. These may differ from eager PyTorch in the last fp32 bits."""

from __future__ import annotations

import functools
import math

import torch
import torch.nn.functional as F

from ..graph import sizes
from ..graph.errors import UnsupportedError
from ..graph.nodes import Node, Step
from .arithmetic import (
    absolute,
    add,
    clamp_min,
    div,
    fma,
    greater,
    greater_equal,
    less,
    libdevice_step,
    minimum,
    mul,
    neg,
    sub,
    where,
)
from .casts import as_eager
from .registry import axis_of, decomposes, static
from .views import split

exp: Step = libdevice_step("exp", lambda g, y, x: (mul(g, y),))
exp2: Step = libdevice_step("exp2", lambda g, y, x: (mul(mul(g, y), math.log(2)),))
log2: Step = libdevice_step("log2", lambda g, y, x: (div(g, mul(x, math.log(2))),))
log1p: Step = libdevice_step("log1p", lambda g, y, x: (div(g, add(x, 1)),))
sin: Step = libdevice_step("sin", lambda g, y, x: (mul(g, cos(x)),))
cos: Step = libdevice_step("cos", lambda g, y, x: (neg(mul(g, sin(x))),))
tanh: Step = libdevice_step("tanh", lambda g, y, x: (mul(g, fma(neg(y), y, 1)),))
erf: Step = libdevice_step("erf", lambda g, y, x: (mul(g, mul(exp(neg(mul(x, x))), 2 / math.sqrt(math.pi))),))
sigmoid: Step = Step("sigmoid", "device.sigmoid({0}, {native})", lambda g, y, x: (mul(g, mul(y, sub(1, y))),))
_rough_tanh = Step("rough_tanh", "device.rough_tanh({0}, {native})", tanh.gradient)  # For a value that is added to 1.
relu: Step = Step("relu", clamp_min.triton, lambda g, y, x, zero: (where(greater(x, 0), g, 0), None))

for _step in (exp, exp2, log2, log1p, sin, cos, tanh, erf, sigmoid):
    decomposes(_step.name)(functools.partial(as_eager, _step, floating=True))

decomposes("relu")(lambda x: as_eager(relu, x, 0))
decomposes("silu")(lambda x: as_eager(lambda x: mul(x, sigmoid(x)), x))
decomposes("leaky_relu")(
    lambda x, negative_slope=0.01: as_eager(lambda x: where(greater(x, 0), x, mul(x, negative_slope)), x)
)


@decomposes("gelu")
def _gelu(x: Node, approximate: str = "none") -> Node:
    def exact(x: Node) -> Node:
        return mul(mul(x, 0.5), add(erf(mul(x, math.sqrt(0.5))), 1))

    def by_tanh(x: Node) -> Node:
        inner = mul(fma(mul(mul(x, x), x), 0.044715, x), math.sqrt(2 / math.pi))
        return mul(mul(x, 0.5), add(_rough_tanh(inner), 1))

    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', but is {approximate!r}")
    return as_eager(exact if approximate == "none" else by_tanh, x)


@decomposes("softplus")
def _softplus(x: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    def formula(x: Node) -> Node:
        linear = greater(mul(x, beta), threshold)
        # The inner where keeps an overflow in the unused branch out of the gradient.
        return where(linear, x, div(log1p(exp(where(linear, 0, mul(x, beta)))), beta))

    return as_eager(formula, x)


def _relu6(x: Node) -> Node:
    return where(greater_equal(x, 6), 6, relu(x, 0))


def _hardtanh(x: Node, low: Node, high: Node) -> Node:
    """Unlike `clamp`, it has no slope at its bounds."""
    if not x.dtype.is_floating_point:
        raise UnsupportedError(f"hardtanh of {x.dtype}")
    return where(greater_equal(x, high), high, where(greater_equal(low, x), low, x))


def _expm1(x: Node) -> Node:
    # Near zero, exp(x) - 1 cancels. It equals this product, which doesn't.
    return where(less(absolute(x), 1), mul(tanh(mul(x, 0.5)), add(exp(x), 1)), sub(exp(x), 1))


decomposes("expm1")(lambda x: as_eager(_expm1, x, floating=True))
decomposes("relu6")(lambda x: as_eager(_relu6, x))
decomposes("hardtanh")(lambda x, min_val=-1.0, max_val=1.0: as_eager(_hardtanh, x, min_val, max_val))
decomposes("mish")(lambda x: as_eager(lambda x: mul(x, tanh(_softplus(x))), x))
decomposes("logsigmoid")(lambda x: as_eager(lambda x: sub(minimum(x, 0), log1p(exp(neg(absolute(x))))), x))


@decomposes("hardswish")
def _hardswish(x: Node) -> Node:
    if x.dtype == torch.float64:
        raise UnsupportedError("hardswish in float64, where PyTorch's GPU kernel has fp32's value of 1/6")
    return as_eager(lambda x: mul(mul(x, _relu6(add(x, 3))), 1 / 6), x)


@decomposes("F.glu", probe=lambda x, dim=-1: F.silu(x))
def _glu(x: Node, dim: int = -1) -> Node:
    if (size := sizes.current().pin(x.shape[axis_of(dim, x.ndim)])) % 2:
        raise RuntimeError(f"glu halves axis {static(dim)}, but its size is {size}")
    return as_eager(lambda a, b: mul(a, sigmoid(b)), *split(x, [size // 2] * 2, dim))


@decomposes("F.dropout", kind="maybe view")
def _dropout(x: Node, p: float = 0.5, training: bool = True) -> Node:
    if training and static(p) != 0:
        raise UnsupportedError("dropout while training, unless p is 0")
    return x

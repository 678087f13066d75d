"""What PyTorch builds from reductions: variances, norms and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..graph import sizes
from ..graph.errors import UnsupportedError
from ..graph.nodes import Node, Reducer, Reduction, State, Step, detach
from .activations import exp
from .arithmetic import (
    absolute,
    add,
    clamp,
    div,
    equal,
    fma,
    log,
    maximum,
    mul,
    rsqrt,
    sqrt,
    sub,
    where,
)
from .casts import as_eager, cast, convert, result_type, wide
from .moments import moments
from .reductions import (
    Folder,
    amax,
    count_of,
    inverse_count,
    kept,
    mean_of,
    open_axes,
    reduced,
    row_axes,
    total,
)
from .registry import decomposes, static, varargs


def _row_mean(x: Node, axes: Sequence[int]) -> Node:
    """As with PyTorch's running mean, no sum overflows, and that of a constant row is exact."""
    count = sizes.current().pin(count_of(x, axes))
    shrink = 2.0 ** -count.bit_length()
    shrunk = total(mul(x, shrink), axes)
    average = _quotient(shrunk, count * shrink)
    if convert.made(x) and x.operands[0].dtype.itemsize == 2:  # Equal values of so few bits have an exact sum.
        return average
    rough = detach(average)
    return add(rough, _quotient(total(sub(x, rough), axes), count))


def _quotient(x: Node, divisor: float) -> Node:
    """It is exact where a quotient can be. A real division is a subroutine, whose call costs 20 registers."""
    inverse = 1 / divisor if divisor else math.nan
    rough = mul(x, inverse)
    return rough if math.frexp(divisor)[0] == 0.5 else fma(detach(fma(rough, -divisor, x)), inverse, rough)


def _root(x: Node) -> Node:
    """The square root, with a slope of 0 at 0, as PyTorch gives its norms."""
    return sqrt(where(equal(x, 0), 0, x))


def mean_and_squares(x: Node, axes: Sequence[int]) -> Sequence[Node]:
    """The mean, and the sum of squares around it."""
    if open_axes(x, axes):
        return moments(x, axes)
    centred = sub(x, average := _row_mean(x, axes))
    return average, total(mul(centred, centred), axes)


def _variance(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    if not x.dtype.is_floating_point:
        raise TypeError(f"a variance needs floats, but got {x.dtype}")
    return mul(mean_and_squares(x, axes)[1], inverse_count(x, axes, correction))


def _safe_mean(x: Node, axes: Sequence[int]) -> Node:
    """Beside a variance, PyTorch's mean is a running one, which doesn't overflow."""
    return cast(mean_of(cast(x, torch.float64), axes), x.dtype) if open_axes(x, axes) else _row_mean(x, axes)


def _decompose_spread(name: str, finish: Any) -> None:
    @decomposes(name, probe=False)  # PyTorch warns of too few values.
    def spread(
        x: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Node:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        correction = int(unbiased) if correction is None else static(correction)
        return reduced(lambda x, axes: finish(_variance(x, axes, correction)), x, dim, keepdim, across_rows=True)

    @decomposes(f"{name}_mean", probe=False)
    def with_mean(
        x: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> tuple[Node, Node]:
        found, dim = spread(x, dim, unbiased, keepdim, correction=correction), None if isinstance(dim, bool) else dim
        return found, reduced(_safe_mean, x, dim, keepdim, across_rows=True)


_decompose_spread("var", lambda variance: variance)
_decompose_spread("std", _root)


@decomposes("linalg.vector_norm")
def _vector_norm(x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    formulas = {
        1: lambda x, axes: total(absolute(x), axes),
        2: lambda x, axes: _root(total(mul(x, x), axes)),
        math.inf: lambda x, axes: amax(absolute(x), axes=axes)[0],
    }
    if static(ord) not in formulas:
        raise UnsupportedError(f"a norm of order {static(ord)}")
    return reduced(formulas[static(ord)], x, dim, keepdim, dtype)


@decomposes("norm")
def _norm(x: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return _vector_norm(x, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@decomposes("F.normalize")
def _normalize(x: Node, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Node:
    return as_eager(div, x, clamp(_vector_norm(x, p, dim, True), eps))


# For a term of a sum, in which only those near exp(0) count. With the exact one, a row is no longer bound by memory.
_term = Step("rough_exp", "device.rough_exp({0}, {native})")


def _combine_softmax(fold: Folder, peak: Node, sums: Any) -> State:
    """Each state stands for ``sums · exp(peak)``. A peak of -inf is raised, so that its terms are 0 and not NaN."""
    highest = detach(maximum(fold(maximum, peak), torch.finfo(peak.dtype).min))
    return highest, fold(add, mul(_term(sub(peak, highest)), sums))


def _softmax_gradient(g: Node, y: Reduction, x: Node) -> list[Node]:
    """The peak counts as a constant, as it cancels in all that is computed from both."""
    return [mul(g, exp(sub(x, y.reducer(x, axes=y.axes)[0])))]


# A row's peak, and its sum of ``exp(x - peak)``.
_online_softmax = Reducer("online_softmax", _combine_softmax, _softmax_gradient, start=lambda x: (x, 1))


def _decompose_softmax(name: str, finish: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    def formula(x: Node, axes: Sequence[int]) -> Node:
        peak, sums = _online_softmax(x, axes=axes)
        return finish(sub(x, detach(peak)), sums)

    @decomposes(name)
    def decompose(x: Node, dim: Any, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Node:
        if not (dtype or x.dtype).is_floating_point:
            raise UnsupportedError(f"{name} of {dtype or x.dtype}")
        return reduced(formula, x, dim, True, dtype)

    return decompose


_decompose_softmax("softmax", lambda shifted, sums: div(exp(shifted), sums))
log_softmax = _decompose_softmax("log_softmax", lambda shifted, sums: sub(shifted, log(sums)))


def _logsumexp_gradient(g: Node, y: Reduction, x: Node) -> list[Node]:
    return [mul(g, exp(sub(cast(x, g.dtype), cast(y, g.dtype))))]


def _rounding_each_step(fold: Folder, x: Node) -> State:
    """PyTorch computes `logsumexp` by several operations, and in 16 bits each of them rounds."""
    peak = fold(maximum, cast(x, torch.float32))
    peak = detach(cast(where(equal(absolute(peak), math.inf), 0, peak), x.dtype))
    sums = fold(add, cast(as_eager(exp, as_eager(sub, x, peak)), torch.float32))
    return [as_eager(add, as_eager(log, cast(sums, x.dtype)), peak)]


_narrow_logsumexp = Reducer("narrow_logsumexp", _rounding_each_step, _logsumexp_gradient)
_wide_logsumexp = Reducer(
    "logsumexp",
    _combine_softmax,
    _logsumexp_gradient,
    start=_online_softmax.start,
    finish=lambda peak, sums: [add(peak, where(equal(peak, math.inf), 0, log(sums)))],
)


@decomposes("logsumexp", torch.special.logsumexp)
def _logsumexp(x: Node, dim: Any, keepdim: bool = False) -> Node:
    x, axes = cast(x, result_type(x, 0.0)), row_axes(x, dim)
    return kept((_wide_logsumexp if x.dtype == wide(x.dtype) else _narrow_logsumexp)(x, axes=axes)[0], axes, keepdim)


def _normalized(x: Node, shape: Any, weight: Node | None, bias: Node | None, eps: Any, *, centre: bool) -> Node:
    known, shape = sizes.current(), varargs([shape])
    axes = row_axes(x, list(range(-len(shape), 0)))
    expected = [known.read(size) for size in shape]
    shapes: dict[str, Any] = {
        "input": x.shape[-len(shape) :],
        "weight": weight and weight.shape,
        "bias": bias and bias.shape,
    }
    for name, given in shapes.items():
        if given is not None and (found := [known.pin(size) for size in given]) != expected:
            raise RuntimeError(f"normalized_shape is {expected}, but {name} has {found}")
    if not x.dtype.is_floating_point:
        raise UnsupportedError(f"a norm of {x.dtype}")
    row = cast(x, wide(x.dtype))
    eps = torch.finfo(row.dtype).eps if eps is None else eps
    if centre:
        row = sub(row, _row_mean(row, axes))
    row = mul(row, rsqrt(add(mean_of(mul(row, row), axes), eps)))
    scale, shift = (None if operand is None else cast(operand, row.dtype) for operand in (weight, bias))
    if scale and shift:
        row = fma(scale, row, shift)
    elif scale or shift:
        row = mul(row, scale) if scale else add(row, shift or 0)
    return cast(row, x.dtype)


def _over_last_axes(norm: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, normalized_shape, *args, **kwargs: norm(
        x, x.shape[-len(varargs([normalized_shape])) :], *args, **kwargs
    )


@decomposes("layer_norm", probe=_over_last_axes(torch.layer_norm))
def _layer_norm(
    x: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn_enable: bool = True
) -> Node:
    return _normalized(x, normalized_shape, weight, bias, eps, centre=True)


@decomposes("rms_norm", probe=_over_last_axes(torch.rms_norm))
def _rms_norm(x: Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Node:
    return _normalized(x, normalized_shape, weight, None, eps, centre=False)

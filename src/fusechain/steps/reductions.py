"""Reductions along a row, and the norms that PyTorch builds from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..graph import expr, sizes
from ..graph.chain import Node, UnsupportedError
from .activations import exp
from .arithmetic import absolute, add, clamp, div, equal, fma, maximum, minimum, mul, rsqrt, sqrt, sub, where
from .casts import as_node, cast, detach, rounded, wide
from .step import Step, axis_of, decomposes, expand, static, varargs


def _extreme_gradient(g: Node, y: Node, x: Node) -> tuple[Node]:
    hits = cast(equal(x, y), g.dtype)
    return (mul(hits, div(g, reduce(total, hits, y.attrs))),)


total = Step("sum", "tl.sum({0}, {axis})", lambda g, y, x: (expand(g, x.shape),))
amax = Step("amax", "tl.reduce({0}, {axis}, maximum)", _extreme_gradient)
amin = Step("amin", "tl.reduce({0}, {axis}, minimum)", _extreme_gradient)

# The pointwise step that joins two partial results.
COMBINE = {total.name: add, amax.name: maximum, amin.name: minimum}


def neutral(op: str, dtype: torch.dtype) -> float:
    if op == total.name:
        return 0.0 if dtype.is_floating_point else 0
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if op == amax.name else high


def reduce(step: Step, x: Node, axes: Sequence[int]) -> Node:
    """Reduce `axes` to size 1."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return x if shape == x.shape else Node(step.name, (x,), shape, x.dtype, tuple(axes))


def _row_axes(x: Node, dim: Any) -> tuple[int, ...]:
    """The axes that `dim` names, made static: one program holds a whole reduction."""
    dims = () if dim is None else varargs([dim])
    axes = tuple(sorted({axis_of(dim, x.ndim) for dim in dims} or range(x.ndim)))[: x.ndim]
    known = sizes.current()
    is_list = x.ndim == 1 and not x.dtype.is_floating_point
    if 0 in axes and not is_list and set(expr.symbols(known.resolve(x.shape[0]))) - known.widths:
        raise UnsupportedError("a reduction across rows")
    for axis in axes:
        known.pin(x.shape[axis])
    return axes


def _count(x: Node, axes: Sequence[int]) -> int:
    return math.prod(sizes.current().pin(x.shape[axis]) for axis in axes)


def _mean(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    return mul(reduce(total, x, axes), expr.reciprocal(max(_count(x, axes) - correction, 0)))


def _reduction(formula: Any, x: Node, dim: Any, keepdim: bool, dtype: torch.dtype | None = None) -> Node:
    axes = _row_axes(x, dim)
    result = rounded(lambda x: formula(x, axes), cast(x, dtype or x.dtype))
    shape = tuple(size for axis, size in enumerate(result.shape) if keepdim or axis not in axes)
    return result if keepdim else Node("reshape", (result,), shape, result.dtype)


@decomposes("sum")
def _sum(x: Node, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Node:
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    return _reduction(lambda x, axes: reduce(total, x, axes), x, dim, keepdim, dtype)


@decomposes("mean")
def _average(x: Node, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Node:
    if not (dtype or x.dtype).is_floating_point:
        raise TypeError(f"mean needs floats, but got {x.dtype}")
    return _reduction(_mean, x, dim, keepdim, dtype)


class Extreme(NamedTuple):
    values: Node
    indices: Node


def _spell_extreme(step: Step, name: str) -> None:
    @decomposes(step.name)
    def values(x: Node, dim: Any = None, keepdim: bool = False) -> Node:
        if not _count(x, _row_axes(x, dim)):
            raise IndexError(f"{step.name} of an empty axis")
        return _reduction(lambda x, axes: reduce(step, x, axes), x, dim, keepdim)

    @decomposes(name)
    def with_indices(x: Node, dim: Any = None, keepdim: bool = False) -> Node | Extreme:
        if dim is None or isinstance(dim, Node):
            return values(x) if dim is None else rounded(COMBINE[step.name], x, dim)
        if not x.ndim:
            return Extreme(x, as_node(axis_of(dim, 0), torch.int64))
        (axis,), exact = _row_axes(x, dim), torch.int32 if x.dtype == torch.bool else wide(x.dtype)
        row, column = cast(x, exact), cast(Node("iota", (), x.shape, torch.int64, (axis,)), torch.int32)
        # As in PyTorch, the first extreme or NaN wins, and takes the whole gradient.
        is_best = where(equal(row, row), equal(row, reduce(step, detach(row), [axis])), True)
        first = reduce(amin, where(is_best, column, _count(x, [axis])), [axis])
        best = where(equal(column, first), row, neutral(step.name, row.dtype))
        return Extreme(cast(values(best, axis, keepdim), x.dtype), cast(values(first, axis, keepdim), torch.int64))


_spell_extreme(amax, "max")
_spell_extreme(amin, "min")


def _centred(x: Node, axes: Sequence[int]) -> Node:
    """``x - mean``. As with PyTorch's running mean, no sum overflows, and a constant row gives exactly 0."""
    count = _count(x, axes)
    shrink = 2.0 ** -count.bit_length()
    mean = div(reduce(total, mul(x, shrink), axes), count * shrink)
    if x.op == "cast" and x.operands[0].dtype.itemsize == 2:  # Equal values of so few bits have an exact sum.
        return sub(x, mean)
    rough = sub(x, detach(mean))
    return sub(rough, div(reduce(total, rough, axes), count))


def _root(x: Node) -> Node:
    """The square root, with a slope of 0 at 0, as PyTorch gives its norms."""
    return sqrt(where(equal(x, 0), 0, x))


def _variance(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    if not x.dtype.is_floating_point:
        raise TypeError(f"a variance needs floats, but got {x.dtype}")
    centred = _centred(x, axes)
    return _mean(mul(centred, centred), axes, correction)


def _spell_spread(name: str, finish: Any) -> None:
    @decomposes(name, probe=False)  # PyTorch warns of too few values.
    def spread(
        x: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Node:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        correction = int(unbiased) if correction is None else static(correction)
        return _reduction(lambda x, axes: finish(_variance(x, axes, correction)), x, dim, keepdim)

    @decomposes(f"{name}_mean", probe=False)
    def with_mean(
        x: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> tuple[Node, Node]:
        mean = _average(x, None if isinstance(dim, bool) else dim, keepdim)
        return spread(x, dim, unbiased, keepdim, correction=correction), mean


_spell_spread("var", lambda variance: variance)
_spell_spread("std", _root)


@decomposes("linalg.vector_norm")
def _vector_norm(x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    formulas = {
        1: lambda x, axes: reduce(total, absolute(x), axes),
        2: lambda x, axes: _root(reduce(total, mul(x, x), axes)),
        math.inf: lambda x, axes: reduce(amax, absolute(x), axes),
    }
    if static(ord) not in formulas:
        raise UnsupportedError(f"a norm of order {static(ord)}")
    return _reduction(formulas[static(ord)], x, dim, keepdim, dtype)


@decomposes("norm")
def _norm(x: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return _vector_norm(x, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@decomposes("F.normalize")
def _normalize(x: Node, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Node:
    return rounded(div, x, clamp(_vector_norm(x, p, dim, True), eps))


@decomposes("softmax")
def _softmax(x: Node, dim: Any, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Node:
    def formula(x: Node, axes: Sequence[int]) -> Node:
        powers = exp(sub(x, reduce(amax, detach(x), axes)))
        return div(powers, reduce(total, powers, axes))

    return _reduction(formula, x, dim, True, dtype)


def _normalized(x: Node, shape: Any, weight: Node | None, bias: Node | None, eps: Any, *, centre: bool) -> Node:
    known, shape = sizes.current(), varargs([shape])
    axes = _row_axes(x, list(range(-len(shape), 0)))
    expected = [known.read(size) for size in shape]
    shapes: dict[str, Any] = {
        "input": x.shape[-len(shape) :],
        "weight": weight and weight.shape,
        "bias": bias and bias.shape,
    }
    for name, given in shapes.items():
        if given is not None and (found := [known.pin(size) for size in given]) != expected:
            raise RuntimeError(f"normalized_shape is {expected}, but {name} has {found}")
    row = cast(x, wide(x.dtype))
    if centre:
        row = _centred(row, axes)
    row = mul(row, rsqrt(add(_mean(mul(row, row), axes), eps)))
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
    eps = torch.finfo(wide(x.dtype)).eps if eps is None else eps
    return _normalized(x, normalized_shape, weight, None, eps, centre=False)

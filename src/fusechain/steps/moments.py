"""The mean and the variance across rows, as of an image's pixels. They take one pass, since each costs a launch.

The deviations from the first value, and their squares, are summed in float64. That has digits to spare for whatever
cancels between the two sums. The kernel's loop still runs in fp32: see `Emitter._totals`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ..graph import expr, sizes
from ..graph.nodes import Node, Reducer, Reduction, State, Step, expand
from .arithmetic import add, less, mul, sub, where
from .casts import cast
from .reductions import Folder, count_of, mean_of, sum_of
from .views import narrow

deviation = Step("deviation", "device.deviation({0}, {1})")
squared_deviation = Step("squared_deviation", "device.squared_deviation({0}, {1})")


def moments(x: Node, axes: Sequence[int]) -> Sequence[Node]:
    """The mean, and the sum of squares around it. Some of the axes are open."""
    if sizes.current().holds("lt", 0, count_of(x, axes)):
        return _moments(x, axes=axes)
    return mean_of(x, axes), sum_of(x, axes)  # There is no first value.


def is_moment(node: Node) -> bool:
    return isinstance(node, Reduction) and node.reducer is _moments


def _combine(fold: Folder, x: Node) -> State:
    axes = [axis for axis, (before, after) in enumerate(zip(x.shape, fold(add, x).shape)) if before != after]
    first = functools.reduce(lambda part, axis: narrow(part, axis, 0, 1), axes, x)
    sums, squares = (fold(add, step(x, first, dtype=torch.float64)) for step in (deviation, squared_deviation))
    offset = _shared(sums, x, axes)
    squares = sub(squares, mul(sums, offset))
    return cast(add(cast(first, torch.float64), offset), x.dtype), cast(where(less(squares, 0), 0, squares), x.dtype)


def _gradient(g: Node, y: Reduction, x: Node) -> list[Node]:
    if y.result:
        return [mul(mul(g, 2), sub(x, y.reducer(x, axes=y.axes)[0]))]
    return [expand(_shared(g, x, y.axes), x.shape)]


def _shared(total: Node, x: Node, axes: Sequence[int]) -> Node:
    """Divided by the number of values that the axes hold."""
    return mul(total, expr.apply("reciprocal", expr.product(*(x.shape[axis] for axis in axes))))


_moments = Reducer("moments", _combine, _gradient)

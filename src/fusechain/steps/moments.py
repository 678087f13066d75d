"""The mean and the variance across rows, as of an image's pixels. They take one pass, since each costs a launch.

Subtracting the first value removes a large mean. The differences and their squares are then summed in float64, which
has digits to spare if that value is an outlier. Where it can, the emitter keeps the loop in fp32 all the same.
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

first_power = Step("first_power", "{0}.to(tl.float64)")
second_power = Step("second_power", "device.wide_square({0})")


def moments(x: Node, axes: Sequence[int]) -> Sequence[Node]:
    """The mean, and the sum of squares around it. Some of the axes are open."""
    if sizes.current().holds("lt", 0, count_of(x, axes)):
        return _moments(x, axes=axes)
    return mean_of(x, axes), sum_of(x, axes)  # There is no first value.


def is_moment(node: Node) -> bool:
    return isinstance(node, Reduction) and node.reducer is _moments


def _combine(fold: Folder, x: Node) -> State:
    # `fold` doesn't tell its axes, but its result's shape does.
    axes = [axis for axis, (before, after) in enumerate(zip(x.shape, fold(add, x).shape)) if before != after]
    first = functools.reduce(lambda part, axis: narrow(part, axis, 0, 1), axes, x)
    moved = sub(x, first)
    sums, squares = (fold(add, power(moved, dtype=torch.float64)) for power in (first_power, second_power))
    offset = _shared(sums, x, axes)
    squares = sub(squares, mul(sums, offset))
    return cast(add(cast(first, torch.float64), offset), x.dtype), cast(where(less(squares, 0), 0, squares), x.dtype)


def _gradient(g: Node, y: Reduction, x: Node) -> list[Node]:
    if y.result:
        return [mul(mul(g, 2), sub(x, y.reducer(x, axes=y.axes)[0]))]
    return [expand(_shared(g, x, y.axes), x.shape)]


def _shared(total: Node, x: Node, axes: Sequence[int]) -> Node:
    """Divided by the number of values that the axes hold. Unlike `inverse_count`, this works after the trace too."""
    return mul(total, expr.apply("reciprocal", expr.product(*(x.shape[axis] for axis in axes))))


_moments = Reducer("moments", _combine, _gradient)

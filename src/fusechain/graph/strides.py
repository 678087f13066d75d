"""How eager PyTorch lays out a tensor's axes in memory, in terms of symbolic sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import expr
from .chain import reshape_groups
from .expr import Expr, Order, Shape, Size
from .nodes import Expand, Node, Permute, Reshape, Slice


class Strides(NamedTuple):
    """Each step is 0, follows from the sizes within it, or has a factor that is known only at call time."""

    steps: tuple[Size, ...]
    order: Order


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """An expanded axis has no place in memory, so it keeps its own. So does the last axis, unless it is transposed."""
    is_transposed = (
        len(shape) > 1 and shape[-1] > 1 and any(n > 1 and 0 < s < strides[-1] for n, s in zip(shape, strides))
    )
    movable = [axis for axis in range(len(shape) - (not is_transposed)) if strides[axis]]
    if is_transposed:
        movable = [axis for axis in movable if shape[axis] > 1]
        *outer, innermost = sorted(movable, key=lambda axis: -strides[axis])
        if outer == sorted(outer):  # As in channels-last, where an axis of size 1 would lie among the others.
            return *(axis for axis in range(len(shape)) if axis != innermost), innermost
    moved = dict(zip(movable, sorted(movable, key=lambda axis: -strides[axis])))
    return tuple(moved.get(axis, axis) for axis in range(len(shape)))


def dense(shape: Shape, order: Order | None = None) -> Strides:
    """Those of a new tensor."""
    order = tuple(range(len(shape))) if order is None else order
    spans: Any = itertools.accumulate((shape[axis] or 1 for axis in reversed(order)), expr.product, initial=1)  # type: ignore[arg-type]
    steps = dict(zip(reversed(order), spans))
    return Strides(tuple(steps[axis] for axis in range(len(shape))), order)


def of_tensor(shape: Shape, sizes: Sequence[int], strides: Sequence[int], slot: int) -> Strides:
    """Those of an argument with these real `sizes` and `strides`. A stride that leaves gaps becomes a symbol."""
    order = memory_order(sizes, strides)
    steps: list[Size] = [0] * len(shape)
    span: Size = 1
    real_span = 1
    for axis in reversed(order):
        size, stride = sizes[axis], strides[axis]
        # The stride of an axis of size 1 is arbitrary. Believe it if more rows could plausibly lie there.
        if stride == real_span or (size <= 1 and (shape[axis] == 1 or stride < real_span)):
            steps[axis], stride = span, real_span
        elif stride:
            steps[axis] = Expr("stride", (slot, axis))
        if stride:
            span, real_span = expr.product(steps[axis], shape[axis] or 1), stride * max(size, 1)
    return Strides(tuple(steps), order)


def of_view(view: Node, source: Strides, resolve: Callable[[Any], Any] = lambda sizes: sizes) -> Strides | None:
    """Those of a view step, from its operand's. None for a reshape that may have to copy."""
    (steps, order), old = source, view.operands[0].shape
    match view:
        case Permute(axes=axes):
            return Strides(tuple(steps[axis] for axis in axes), tuple(map(axes.index, order)))
        case Slice(axis=axis, step=step):
            return Strides((*steps[:axis], expr.product(steps[axis], step), *steps[axis + 1 :]), order)
        case Expand():
            new = view.ndim - len(old)
            kept = (0 if a == 1 != b else step for step, a, b in zip(steps, resolve(old), resolve(view.shape[new:])))
            return Strides((*[0] * new, *kept), (*range(new), *(axis + new for axis in order)))
        case Reshape():
            return _reshaped(resolve(old), resolve(view.shape), Strides(resolve(steps), order))
    return source


def _reshaped(old: Shape, new: Shape, source: Strides) -> Strides | None:
    if 0 in old:
        return dense(new)
    steps, positions = list(dense(new).steps), {}
    for before, after in reshape_groups(old, new):
        if any(source.steps[a] != expr.product(source.steps[b], old[b]) for a, b in itertools.pairwise(before)):
            return None
        if before:
            for axis, step in zip(after, dense(tuple(new[axis] for axis in after)).steps):
                steps[axis], positions[axis] = (
                    expr.product(step, source.steps[before[-1]]),
                    source.order.index(before[-1]),
                )
    moved = dict(zip(positions, sorted(positions, key=positions.__getitem__)))
    return Strides(tuple(steps), tuple(moved.get(axis, axis) for axis in range(len(new))))


def is_contiguous(shape: Shape, strides: Strides) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides.steps, dense(shape).steps))

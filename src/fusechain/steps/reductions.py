"""Reductions along a row, and sums across rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..graph import expr, sizes
from ..graph.errors import UnsupportedError
from ..graph.expr import Expr, Size
from ..graph.nodes import Node, Reducer, Reduction, Reshape, Slice, State, Step, expand, iota
from .arithmetic import add, div, equal, maximum, minimum, mul, neg, where
from .casts import as_eager, as_node, cast, convert, wide
from .registry import axis_of, decomposes, varargs, with_size

Folder = Callable[[Step, Node], Node]

_sum = Reducer("sum", lambda fold, x: [fold(add, x)], lambda g, y, x: [expand(g, x.shape)])


# A value at one position of an axis, with zeros around it, as in the gradient of `gather`.
placed = Step("placed", "tl.where({0} == {1}, {2}, 0.0)")

SHORT_AXIS = 64  # A longer axis that isn't the columns is summed like rows, and its size compiles nothing.
LONG_ROW = 32_768


def total(x: Node, axes: Sequence[int]) -> Node:
    return (len(axes) == 1 and _placed_total(x, axes[0])) or _sum(x, axes=axes)[0]


def is_sum(node: Node) -> bool:
    return isinstance(node, Reduction) and node.reducer is _sum


def _placed_total(x: Node, axis: int) -> Node | None:
    """The sum of a few placed values needs no pass over their row. None for any other kind of value."""

    def first(node: Node) -> Node:
        return Slice((node,), with_size(node.shape, axis, 1), node.dtype, axis, 0, 1)

    if placed.made(x):
        return first(x.operands[2]) if getattr(x.operands[0], "axis", None) == axis else None
    if not any(step.made(x) for step in (add, neg, convert)):
        return None
    parts: Any = [_placed_total(operand, axis) for operand in x.operands]
    return replace(x, operands=tuple(parts), shape=parts[0].shape) if all(parts) else None


def _shared_by_ties(g: Node, y: Reduction, x: Node) -> list[Node]:
    hits = cast(equal(x, y), g.dtype)
    return [mul(hits, div(g, total(hits, y.axes)))]


amax = Reducer("amax", lambda fold, x: [fold(maximum, x)], _shared_by_ties)
amin = Reducer("amin", lambda fold, x: [fold(minimum, x)], _shared_by_ties)


def _first_extreme(step: Step, fold: Folder, x: Node, column: Node) -> State:
    """As in PyTorch, the first extreme or NaN wins. Its own value is taken, since 0 and -0 tie."""
    is_best = where(equal(x, x), equal(x, fold(step, x)), True)
    first = fold(minimum, where(is_best, column, minimum.neutral(column.dtype)))
    return fold(step, where(equal(column, first), x, step.neutral(x.dtype))), first


def _taken_by_the_first(g: Node, y: Reduction, x: Node, column: Node) -> list[Node | None]:
    return [where(equal(column, y.reducer(x, column, axes=y.axes)[1]), g, 0), None]


_argmax = Reducer("argmax", functools.partial(_first_extreme, maximum), _taken_by_the_first)
_argmin = Reducer("argmin", functools.partial(_first_extreme, minimum), _taken_by_the_first)


def row_axes(x: Node, dim: Any, *, across_rows: bool = False) -> tuple[int, ...]:
    """The axes that `dim` names. They become static, as the kernel is tiled for their sizes, unless they count rows."""
    dims = () if dim is None else varargs([dim])
    axes = tuple(sorted({axis_of(dim, x.ndim) for dim in dims} or range(x.ndim)))[: x.ndim]
    known = sizes.current()
    is_list = x.ndim == 1 and x.dtype in (torch.int32, torch.int64)  # Such as segments' lengths, which are no rows.
    # The last few axes together may be a row, as in a norm over two axes.
    is_one_row = len(axes) > 1 and axes[0] == x.ndim - len(axes) > 0 and known.hint(count_of(x, axes)) <= LONG_ROW
    known.reduced.update(expr.symbols(tuple(x.shape[axis] for axis in axes)))
    for axis in axes:
        size = known.resolve(x.shape[axis])
        symbols = set(expr.symbols(size))
        is_first = axis == 0 and not is_list and bool(symbols - known.widths)
        if is_first and not across_rows:
            raise UnsupportedError("a reduction across rows, other than a sum, a mean or a variance")
        has_columns = expr.factors(size)[0] != 1 or not symbols.isdisjoint(known.widths)
        is_long = known.hint(size) > SHORT_AXIS and not (is_list or has_columns or is_one_row)
        if across_rows and (is_first or is_long or known.counts_rows(size) or symbols & known.doubtful):
            known.note_rows(tuple(symbols - (known.widths - known.doubtful)))
            known.pin_widths(size)
        else:
            known.pin(size)
    return axes


def open_axes(x: Node, axes: Sequence[int]) -> list[int]:
    return [axis for axis in axes if isinstance(sizes.current().resolve(x.shape[axis]), Expr)]


def count_of(x: Node, axes: Sequence[int]) -> Size:
    return sizes.current().resolve(expr.product(*(x.shape[axis] for axis in axes)))


def sum_of(x: Node, axes: Sequence[int]) -> Node:
    """Within each row first, and then across rows."""
    across = open_axes(x, axes)
    return total(total(x, [axis for axis in axes if axis not in across]), across) if across else total(x, axes)


def inverse_count(x: Node, axes: Sequence[int], correction: float = 0) -> Any:
    return expr.apply("reciprocal", expr.apply("max", expr.apply("sub", count_of(x, axes), correction), 0))


def mean_of(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    return mul(sum_of(x, axes), inverse_count(x, axes, correction))


def reduced(
    formula: Any, x: Node, dim: Any, keepdim: bool, dtype: torch.dtype | None = None, *, across_rows: bool = False
) -> Node:
    axes = row_axes(x, dim, across_rows=across_rows)
    return kept(as_eager(lambda x: formula(x, axes), cast(x, dtype or x.dtype)), axes, keepdim)


def kept(x: Node, axes: Sequence[int], keepdim: bool) -> Node:
    return (
        x if keepdim else Reshape((x,), tuple(size for axis, size in enumerate(x.shape) if axis not in axes), x.dtype)
    )


@decomposes("sum")
def _sum_of(x: Node, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Node:
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    return reduced(sum_of, x, dim, keepdim, dtype, across_rows=True)


@decomposes("mean")
def mean(x: Node, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Node:
    if not (dtype or x.dtype).is_floating_point:
        raise TypeError(f"mean needs floats, but got {x.dtype}")
    return reduced(mean_of, x, dim, keepdim, dtype, across_rows=True)


def _decompose_extreme(name: str, step: Step, reducer: Reducer, with_column: Reducer) -> None:
    pair = getattr(torch.return_types, name)

    def nonempty_axes(x: Node, dim: Any) -> tuple[int, ...]:
        if not count_of(x, axes := row_axes(x, dim)):
            raise IndexError(f"{name} of an empty axis")
        return axes

    @decomposes(reducer.name)
    def values(x: Node, dim: Any = None, keepdim: bool = False) -> Node:
        return reduced(lambda x, axes: reducer(x, axes=axes)[0], x, nonempty_axes(x, dim), keepdim)

    @decomposes(name)
    def with_indices(x: Node, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None or isinstance(dim, Node):
            return values(x) if dim is None else as_eager(step, x, dim)
        if not x.ndim:
            return pair([x, as_node(axis_of(dim, 0), torch.int64)])
        (axis,), row = nonempty_axes(x, dim), cast(x, torch.int32 if x.dtype == torch.bool else wide(x.dtype))
        best, first = with_column(row, cast(iota(x.shape, axis), torch.int32), axes=[axis])
        return pair([kept(cast(best, x.dtype), [axis], keepdim), kept(cast(first, torch.int64), [axis], keepdim)])

    @decomposes(with_column.name)
    def indices(x: Node, dim: Any = None, keepdim: bool = False) -> Node:
        if dim is None and x.ndim > 1:
            raise UnsupportedError("a reduction across rows")
        return with_indices(x, dim or 0, keepdim).indices


_decompose_extreme("max", maximum, amax, _argmax)
_decompose_extreme("min", minimum, amin, _argmin)

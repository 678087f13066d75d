"""Nodes that only move data. Kernels turn them into index arithmetic on loads and stores."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ..graph import expr, sizes
from ..graph.errors import UnsupportedError
from ..graph.expr import Shape, Size
from ..graph.nodes import Cat, Expand, Node, Permute, Reshape, Slice, Step, View, expand, iota, number, reshape
from ..graph.sizes import broadcast_shapes
from .arithmetic import equal, multiply, where
from .casts import bitcast, cast
from .reductions import total
from .registry import axis_of, decomposes, elements, gradients, static, traceable, varargs, with_size

# What is left of a reshape when no split of an axis avoids dividing the index.
quotient_step, remainder_step = Step("quotient", "{0} // {1}"), Step("remainder", "{0} % {1}")


def permute(x: Node, axes: Sequence[int]) -> Node:
    return Permute((x,), tuple(x.shape[axis] for axis in axes), x.dtype, tuple(axes))


def narrow(x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    if length == x.shape[axis]:
        return x
    return Slice((x,), with_size(x.shape, axis, length), x.dtype, axis, start, step)


def select(x: Node, axis: int, index: Size) -> Node:
    return reshape(narrow(x, axis, index, 1), with_size(x.shape, axis))


def cat(parts: Sequence[Node], axis: int, size: Size | None = None) -> Node:
    size = expr.total(*(part.shape[axis] for part in parts)) if size is None else size
    kept = tuple(part for part in parts if part.shape[axis] != 0) or (parts[0],)
    return Cat(kept, with_size(parts[0].shape, axis, size), parts[0].dtype, axis)


def write_through(view: Node, whole: Node, value: Node) -> Node:
    """`whole`, with `value` in the part that the view step `view` picks from it."""
    if isinstance(view, Permute):
        return permute(value, sorted(range(view.ndim), key=view.axes.__getitem__))
    if isinstance(view, Expand):
        raise RuntimeError("can't write to an expanded tensor: its elements share memory")
    if not isinstance(view, Slice):
        return reshape(value, whole.shape)
    axis, step = view.axis, view.step
    start, size, length = tuple[Any, ...]([view.start, whole.shape[axis], view.shape[axis]])  # Static if it has a step.
    if step > 1 and length != 0:
        # See the span as `length` groups of `step` values, and replace one value in each.
        first = start - start % step
        if (short := first + length * step - size) > 0:
            padded = cat([whole, zeros(with_size(whole.shape, axis, short), whole.dtype)], axis)
            return narrow(write_through(view, padded, value), axis, 0, size)
        span = narrow(whole, axis, first, length * step)
        groups = reshape(span, with_size(span.shape, axis, length, step))
        lane = narrow(groups, axis + 1, start % step, 1)
        value = reshape(write_through(lane, groups, reshape(value, lane.shape)), span.shape)
        start, length = first, length * step
    stop = expr.total(start, length)
    return cat(
        [narrow(whole, axis, 0, start), value, narrow(whole, axis, stop, expr.apply("sub", size, stop))], axis, size
    )


def zeros(shape: Shape, dtype: torch.dtype) -> Node:
    return expand(cast(number(0, torch.float32), dtype), shape)


@gradients.register(View)
def _view_gradient(y: View, g: Node) -> tuple[Node]:
    (x,) = y.operands
    if isinstance(y, Expand):
        new = y.ndim - x.ndim
        return (reshape(total(g, [a for a in range(y.ndim) if a < new or x.shape[a - new] == 1]), x.shape),)
    if isinstance(y, Slice) and y.shape[y.axis] == 1 and isinstance(size := x.shape[y.axis], int) and size > 16:
        # Cutting a long axis around single columns would multiply the kernel's pieces.
        return (where(equal(iota(x.shape, y.axis), y.start), g, 0),)
    return (write_through(y, zeros(x.shape, g.dtype), g),)


gradients.register(Cat, lambda y, g: _runs(g, y.axis, [part.shape[y.axis] for part in y.operands]))


def _fit(old: Shape, wanted: Shape) -> Shape:
    """Complete a new shape for the sizes `old`, assuming as little as possible about them."""
    known = sizes.current()
    new = [known.read(size) if known.hint(size) < 0 else size for size in wanted]
    count, given = known.hint(expr.product(*old)), known.hint(expr.product(*(size for size in new if size != -1)))
    if new.count(-1) > 1 or min(known.hint(tuple(new)), default=0) < -1:
        raise RuntimeError(f"shape {list(known.hint(wanted))} is invalid")
    if (not given or count % given) if -1 in new else count != given:
        raise RuntimeError(f"shape {list(known.hint(wanted))} is invalid for a size of {count}")

    def totals() -> tuple[Size, Size]:
        return known.resolve((expr.product(*old), expr.product(*(size for size in new if size != -1))))

    def is_exact() -> bool:
        return expr.divide(*totals()) is not None if -1 in new else expr.cancel(*totals()) in ((1, 1), (0, 0))

    def is_open() -> bool:
        return -1 in new or not is_exact()

    if not is_exact():
        known.pin_widths(old)
    # A plain int may be leading sizes that the function has read. Put them back, or they would become static.
    hints = known.hint(tuple(count // given if size == -1 else size for size in new))
    for axis, size in enumerate(new):
        spare = set(expr.factors(expr.cancel(*totals())[0])[1])
        for start, stop in itertools.combinations(range(len(old) + 1), 2):
            run = known.resolve(expr.product(*old[start:stop]))
            aligned = known.hint(expr.product(*old[stop:])) == expr.product(*hints[axis + 1 :])
            if aligned and size == known.hint(run) and spare >= set(expr.factors(run)[1]) > set() and is_open():
                known.read(run)
                new[axis] = run
                break
    if -1 in new:
        new[new.index(-1)] = known.quotient(*totals())
    elif not is_exact():
        for own, size in zip(old, new) if count else ():  # Leading axes that stay as they are needn't be regrouped.
            if known.hint(own) != known.hint(size) or (isinstance(size, int) and known.resolve(own) != size):
                break
            known.unify(own, size)
        known.unify(*totals())
        if not any(expr.symbols(known.resolve(tuple(new)))):  # Only with plain sizes is it known whether it is a view.
            known.pin(expr.product(*old))
    return known.resolve(tuple(new))


@decomposes("Tensor.view", kind="view")
def _view(x: Node, *args: Any, **kwargs: Any) -> Node:
    shape = varargs([*args, *kwargs.values()])
    if not (shape and isinstance(shape[0], torch.dtype)):
        return Reshape((x,), _fit(x.shape, shape), x.dtype)
    if shape[0].itemsize != x.dtype.itemsize or shape[0].is_complex or torch.bool in (shape[0], x.dtype):
        raise UnsupportedError(f"a view of {x.dtype} as {shape[0]}")
    return x if shape[0] == x.dtype else bitcast(x, dtype=shape[0])


decomposes("reshape", kind="maybe view", probe=False)(_view)
decomposes("view_as", kind="view")(lambda x, other: _view(x, other.shape))
decomposes("reshape_as", kind="maybe view", probe=False)(lambda x, other: _view(x, other.shape))


@decomposes("flatten", kind="maybe view", probe=False)
def _flatten(x: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    start, stop = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim) + 1
    return reshape(x, (*x.shape[:start], expr.product(*x.shape[start:stop]), *x.shape[stop:]))


@decomposes("unflatten", kind="view")
def _unflatten(x: Node, dim: int, sizes: Sequence[Size]) -> Node:
    axis = axis_of(dim, x.ndim)
    return reshape(x, with_size(x.shape, axis, *_fit(x.shape[axis : axis + 1], tuple(sizes))))


@decomposes("unsqueeze", kind="view")
def unsqueeze(x: Node, dim: int) -> Node:
    axis = axis_of(dim, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@decomposes("outer")
def _outer(x: Node, vec2: Node) -> Node:
    if x.ndim != 1 or vec2.ndim != 1:
        raise RuntimeError(f"outer needs two tensors of one axis, but got {x.ndim} and {vec2.ndim} axes")
    return multiply(unsqueeze(x, 1), vec2)


@decomposes("squeeze", kind="view")
def _squeeze(x: Node, dim: Any = None) -> Node:
    known = sizes.current()
    axes = range(x.ndim) if dim is None else [axis_of(dim, x.ndim) for dim in varargs([dim])]
    dropped = [axis for axis in axes[: x.ndim] if known.holds("eq", x.shape[axis], 1) and known.pin(x.shape[axis])]
    return reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


@decomposes("permute", kind="view")
def _permute(x: Node, *args: Any, dims: Any = None) -> Node:
    axes = [axis_of(dim, x.ndim) for dim in varargs(args or [dims])]
    if sorted(axes) != list(range(x.ndim)):
        raise RuntimeError(f"{axes} is no order of a tensor's {x.ndim} axes")
    return permute(x, axes)


@decomposes("transpose", "swapaxes", kind="view")
def _transpose(x: Node, dim0: int, dim1: int) -> Node:
    a, b = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return permute(x, [b if axis == a else a if axis == b else axis for axis in range(x.ndim)])


decomposes("t", kind="view")(lambda x: _transpose(x, 0, -1))


@decomposes("movedim", kind="view")
def _movedim(x: Node, source: Any, destination: Any) -> Node:
    old, new = ([axis_of(dim, x.ndim) for dim in varargs([dims])] for dims in (source, destination))
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise RuntimeError(f"can't move the axes {old} to {new}")
    moved, others = dict(zip(new, old)), (axis for axis in range(x.ndim) if axis not in old)
    return permute(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


@decomposes("expand", "broadcast_to", kind="view")
def _expand(x: Node, *args: Any, size: Any = None) -> Node:
    wanted = varargs(args or [size])
    known = sizes.current()
    wanted = tuple(known.read(size) if known.hint(size) < 0 else size for size in wanted)
    shape = tuple(x.shape[axis - len(wanted)] if size == -1 else size for axis, size in enumerate(wanted))
    result = broadcast_shapes(x.shape, shape)
    if known.hint(result) != known.hint(shape):
        raise RuntimeError(f"can't expand {list(known.hint(x.shape))} to {list(known.hint(shape))}")
    return expand(x, tuple(map(known.unify, result, shape)))


decomposes("expand_as", kind="view")(lambda x, other: _expand(x, other.shape))


@traceable
def static_axis(x: torch.Tensor, axis: int) -> torch.Tensor:
    """`x` itself. Under fuse the axis becomes static, so that one program can hold many heads, say."""
    return x


@decomposes(static_axis, kind="maybe view")
def _static_axis(x: Node, axis: int) -> Node:
    sizes.current().pin(x.shape[axis])
    return x


def axis_size(x: Node, axis: int) -> Size:
    """The size of an axis that is about to be cut. Columns become static; leading axes needn't."""
    known = sizes.current()
    coefficient, atoms = expr.factors(size := known.resolve(x.shape[axis]))
    is_regrouped = coefficient != 1 and not known.counts_rows(size)
    return known.pin(size) if is_regrouped or known.widths.intersection(atoms) else size


def _runs(x: Node, axis: int, lengths: Sequence[Size]) -> tuple[Node, ...]:
    starts = expr.boundaries(lengths)
    return tuple(narrow(x, axis, start, length) for start, length in zip(starts, lengths))


@decomposes("split", kind="view")
def split(x: Node, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None) -> tuple[Node, ...]:
    known, axis = sizes.current(), axis_of(dim, x.ndim)
    lengths, size = split_size if split_size_or_sections is None else split_size_or_sections, axis_size(x, axis)
    if not isinstance(lengths, list | tuple):
        size, length = known.pin(size), known.read(lengths)
        lengths = [min(length, size - start) for start in range(0, size, max(length, 1))] or [0]
    if not known.holds("eq", expr.total(*lengths), size) or not all(known.holds("le", 0, n) for n in lengths):
        raise RuntimeError(f"lengths {list(known.hint(tuple(lengths)))} don't split a size of {known.hint(size)}")
    if isinstance(joined := expr.total(*lengths), expr.Expr) and not isinstance(size, int):
        known.unify(size, joined)  # A cat of the runs then has the rows of `x` again.
    return _runs(x, axis, [known.read(length) for length in lengths] if isinstance(size, int) else lengths)


decomposes("split_with_sizes", kind="view")(lambda x, split_sizes, dim=0: split(x, split_sizes, dim))


@decomposes("chunk", kind="view")
def _chunk(x: Node, chunks: int, dim: int = 0) -> tuple[Node, ...]:
    known, axis, chunks = sizes.current(), axis_of(dim, x.ndim), static(chunks)
    size = axis_size(x, axis)
    if known.hint(size) % chunks == 0 and (axis == 0 or known.hint(size) != chunks):
        return _runs(x, axis, [known.quotient(size, chunks)] * chunks)
    return split(x, -(-known.pin(size) // chunks), axis)


@decomposes("unbind", kind="view")
def _unbind(x: Node, dim: int = 0) -> tuple[Node, ...]:
    axis = axis_of(dim, x.ndim)
    return tuple(select(x, axis, index) for index in range(sizes.current().pin(x.shape[axis])))


@decomposes("cat", "concat", "concatenate")
def concatenate(tensors: Sequence[Node], dim: int = 0) -> Node:
    known, dtype = sizes.current(), functools.reduce(torch.promote_types, {part.dtype for part in tensors})
    if any(part.ndim != 1 for part in tensors):  # PyTorch then skips `tensor([])`.
        tensors = [part for part in tensors if part.ndim != 1 or known.pin(part.shape[0])]
    first = tensors[0]
    axis = axis_of(dim, first.ndim)
    known.joins_channels |= axis == 1 and first.ndim >= 4
    for part in tensors:
        if known.hint(with_size(part.shape, axis, 0)) != known.hint(with_size(first.shape, axis, 0)):
            listed = " and ".join(str(list(known.hint(node.shape))) for node in (first, part))
            raise RuntimeError(f"shapes {listed} can't be joined along axis {axis}")
        for a, b in zip(with_size(first.shape, axis), with_size(part.shape, axis)):
            known.unify(a, b)
    size = expr.total(*(axis_size(part, axis) for part in tensors))
    return cat([cast(part, dtype) for part in tensors], axis, size)


@decomposes("stack")
def stack(tensors: Sequence[Node], dim: int = 0) -> Node:
    return concatenate([unsqueeze(part, dim) for part in tensors], dim)


@decomposes("Tensor.repeat", probe=False)
def _repeat(x: Node, *repeats: Any) -> Node:
    counts = varargs(repeats)
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    spaced = reshape(x, tuple(size for own in shape for size in (1, own)))
    tiled = expand(spaced, tuple(size for pair in zip(counts, shape) for size in pair))
    return Reshape((tiled,), tuple(map(expr.product, counts, shape)), x.dtype)


@decomposes("tile", probe=False)
def _tile(x: Node, *args: Any, dims: Any = None) -> Node:
    counts = varargs(args if dims is None else [dims])
    return _repeat(x, (1,) * (x.ndim - len(counts)) + counts)


@decomposes("roll", asks_device=True)
def _roll(x: Node, shifts: Any, dims: Any = None) -> Node:
    if dims is None:
        raise UnsupportedError("a roll without dims")
    for shift, dim in zip(varargs([shifts]), varargs([dims]), strict=True):
        axis = axis_of(dim, x.ndim)
        size = sizes.current().pin(x.shape[axis])
        moved = static(shift) % max(size, 1)
        x = cat(_runs(x, axis, [size - moved, moved])[::-1], axis)
    return x


@decomposes("flip")
def _flip(x: Node, *args: Any, dims: Any = None) -> Node:
    for dim in varargs(args if dims is None else [dims]):
        axis = axis_of(dim, x.ndim)
        if (size := sizes.current().pin(x.shape[axis])) > 16:
            raise UnsupportedError(f"a flip of an axis of size {size}; it may be at most 16")
        x = cat(_runs(x, axis, [1] * size)[::-1], axis) if size else x
    return x


@decomposes("repeat_interleave", probe=False)
def repeat_interleave(x: Node, repeats: Any, dim: int | None = None, *, output_size: Any = None) -> Node:
    if isinstance(repeats, Node):
        raise UnsupportedError("a tensor of repeat counts")
    x, axis = (reshape(x, (elements(x),)), 0) if dim is None else (x, axis_of(dim, x.ndim))
    repeated = expand(unsqueeze(x, axis + 1), with_size(x.shape, axis, x.shape[axis], repeats))
    return reshape(repeated, with_size(x.shape, axis, expr.product(x.shape[axis], repeats)))

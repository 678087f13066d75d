"""Choosing columns within each row: `gather`, `scatter` and `topk`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..graph import sizes
from ..graph.errors import UnsupportedError
from ..graph.nodes import Node, Pick, Step, expand, iota
from .arithmetic import add, both, either, equal, exclusive, floor_divide, less, maximum, mul, sub, where
from .casts import as_node, bitcast, cast
from .reductions import amax, placed, row_axes
from .registry import axis_of, decomposes, gradients, static, with_size
from .views import narrow

MOST_PLACES = 64  # In a row, for a gradient or a scatter: each is compared with every column.
MOST_CHOSEN, MOST_COLUMNS = 32, 1024  # For `topk`.


def pick(x: Node, axis: int, index: Node) -> Node:
    return Pick((x, cast(index, torch.int64)), index.shape, x.dtype, axis)


def _places(index: Node, axis: int, count: Any) -> list[Node]:
    if not isinstance(count, int) or count > MOST_PLACES:
        raise UnsupportedError(f"a scatter, or the gradient of a gather, with more than {MOST_PLACES} places in a row")
    return [narrow(index, axis, place, 1) for place in range(count)]


@gradients.register(Pick)
def _pick_gradient(y: Pick, g: Node) -> tuple[Node, None]:
    (x, index), count = y.operands, y.shape[y.axis]
    pairs = zip(_places(index, y.axis, count), _places(g, y.axis, count))
    parts = [placed(iota(x.shape, y.axis), expand(place, x.shape), expand(part, x.shape)) for place, part in pairs]
    return functools.reduce(add, parts) if parts else expand(as_node(0, g.dtype), x.shape), None


def _fitted(x: Node, dim: int, index: Node) -> tuple[Node, int]:
    """`x` without what lies beyond the index along the other axes, and the axis that `dim` names."""
    known, axis = sizes.current(), axis_of(dim, x.ndim)
    if index.dtype not in (torch.int32, torch.int64) or index.ndim != x.ndim or not x.ndim:
        raise UnsupportedError(f"an index of dtype {index.dtype} with {index.ndim} axes, for {x.ndim}")
    if not known.holds("lt", 0, x.shape[axis]):
        raise UnsupportedError("an index into an empty axis")
    if known.hint(index.shape[axis]) <= MOST_PLACES:
        known.pin(index.shape[axis])
    for other, (own, wanted) in enumerate(zip(x.shape, index.shape)):
        if other != axis and known.hint(own) == known.hint(wanted):
            known.unify(own, wanted)
        elif other != axis and known.holds("lt", wanted, own):
            x = narrow(x, other, 0, known.pin(wanted) if isinstance(known.resolve(own), int) else wanted)
        elif other != axis:
            raise UnsupportedError(f"an index that is longer than its tensor along axis {other}")
    return x, axis


@decomposes("gather", probe=False)
def _gather(x: Node, dim: int, index: Node, *, sparse_grad: bool = False) -> Node:
    if sparse_grad:
        raise UnsupportedError("sparse_grad")
    return pick(*_fitted(x, dim, index), index)


@decomposes("take_along_dim", probe=False)
def _take_along_dim(x: Node, indices: Node, dim: int | None = None) -> Node:
    if dim is None or indices.ndim != x.ndim or indices.dtype != torch.int64:
        raise UnsupportedError("take_along_dim without dim, or without int64 indices that have as many axes")
    axis = axis_of(dim, x.ndim)
    shape = sizes.broadcast_shapes(with_size(x.shape, axis, 1), with_size(indices.shape, axis, 1))
    x, indices = (expand(each, with_size(shape, axis, each.shape[axis])) for each in (x, indices))
    size = as_node(x.shape[axis], torch.int64)  # PyTorch wraps any index around.
    return _gather(x, axis, sub(indices, mul(floor_divide(indices, size), size)))


# As `where`. In PyTorch's scatter, a value that a later one overwrites still gets the gradient of its place.
_overwrite = Step("overwrite", where.triton, lambda g, y, hit, new, old: (None, where(hit, g, 0), g))


@decomposes("scatter", probe=False)
def _scatter(x: Node, dim: int, index: Node, src: Any = None, *, value: Any = None) -> Node:
    source, known = value if src is None else src, sizes.current()
    fitted, axis = _fitted(x, dim, index)
    if fitted is not x or (
        isinstance(source, Node) and (known.hint(source.shape), source.dtype) != (known.hint(index.shape), x.dtype)
    ):
        raise UnsupportedError("a scatter into a part of a tensor, or from a part of one")
    column, count = iota(x.shape, axis), known.resolve(index.shape[axis])
    values = expand(as_node(source, x.dtype), sizes.broadcast_shapes(getattr(source, "shape", ()), index.shape))
    checked = pick(column, axis, index)  # The same positions, once they are asserted to be in range.
    hits = [equal(column, place) for place in _places(checked, axis, count)]
    x = where(functools.reduce(either, hits), 0, x) if hits else x
    for hit, part in zip(hits, _places(values, axis, count)):
        x = _overwrite(hit, part, x)
    return x


@decomposes("topk", probe=False)
def _topk(x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Each value and its column make one integer key, so that a single fold finds the next best."""
    if not x.ndim or x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise UnsupportedError(f"topk of {x.dtype} with {x.ndim} axes")
    (axis,), k, last = row_axes(x, dim), static(k), MOST_COLUMNS - 1
    if not 0 < k <= min(MOST_CHOSEN, columns := sizes.current().pin(x.shape[axis])) or columns > MOST_COLUMNS:
        raise UnsupportedError(f"topk of other than 1 to {MOST_CHOSEN}, from up to {MOST_COLUMNS} columns")
    rank = _rank(cast(x, torch.float32))
    rank = rank if largest else exclusive(rank, -1)
    # A 16-bit value leaves the last bits free for the column. Among equals, the first column has the highest key.
    key = either(rank, last) if x.dtype.itemsize == 2 else add(mul(cast(rank, torch.int64), MOST_COLUMNS), last)
    key = sub(key, cast(iota(x.shape, axis), key.dtype))
    shape = with_size(x.shape, axis, k)
    best = amax(key, axes=[axis])[0]
    chosen = expand(best, shape)
    for place in range(1, k):
        best = amax(where(less(key, best), key, maximum.neutral(key.dtype)), axes=[axis])[0]
        chosen = where(equal(iota(shape, axis), place), best, chosen)
    indices = cast(sub(last, both(chosen, last)), torch.int64)
    results: Any = pick(x, axis, indices), indices
    return torch.return_types.topk(results)


def _rank(x: Node) -> Node:
    """An int32 that orders as PyTorch orders these floats: NaN is the largest, and the two zeros are equal."""
    bits, highest = bitcast(where(equal(x, 0), 0, x), dtype=torch.int32), 2**31 - 1
    return where(equal(x, x), where(less(bits, 0), exclusive(bits, highest), bits), highest)

"""Subscripts: slices, table look-ups and indexed writes. An index out of range never touches memory.

In PyTorch's functions it stops the kernel with an assertion. In `look_up` it reads NaN, and `write_slots` skips it.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from ..graph import expr, sizes
from ..graph.chain import Store
from ..graph.errors import UnsupportedError
from ..graph.expr import Size
from ..graph.nodes import Gather, Node, iota, reshape
from .arithmetic import add, assign, equal, less, where
from .casts import cast
from .reductions import total
from .registry import axis_of, decomposes, gradients, static, traceable, with_size
from .views import axis_size, narrow, select, unsqueeze

TABLE_GRADIENT = "an indexed table has no gradient under fuse: detach it, or index it outside the fused function"


@gradients.register(Gather)
def _gather_gradient(y: Gather, g: Node) -> tuple[Node, None]:
    """A masked sum for each of the table's rows, which suits only a few of them."""
    if not y.is_learned:
        raise UnsupportedError(TABLE_GRADIENT)
    table, index = y.operands
    chosen = equal(iota((*index.shape, *table.shape), index.ndim), reshape(index, index.shape + (1,) * table.ndim))
    spread = where(chosen, reshape(g, (*index.shape, 1, *table.shape[1:])), 0)
    return reshape(total(spread, range(index.ndim)), table.shape), None


def take(table: Node, axis: int, index: Node, *, learned: bool = False, asserted: bool = True) -> Node:
    """Pick along one axis."""
    if index.dtype not in (torch.int32, torch.int64):
        raise UnsupportedError(f"an index of dtype {index.dtype}")
    if not table.ndim:
        raise UnsupportedError("an index into a tensor that has no axes")
    shape = with_size(table.shape, axis, *index.shape)
    return Gather((table, cast(index, torch.int64)), shape, table.dtype, axis, learned, asserted)


def _bound(value: Size | None, size: Size, default: Size) -> Size:
    known = sizes.current()
    if value is None:
        return default
    if isinstance(size, int):
        value = known.read(value)
    if known.holds("lt", value, 0):
        value = expr.total(value, size)
        return 0 if known.holds("lt", value, 0) else value
    return value if known.holds("le", value, size) else size


def _slice(x: Node, axis: int, item: slice) -> Node:
    if item == slice(None):
        return x
    known, step = sizes.current(), static(1 if item.step is None else item.step)
    if step < 1:
        raise ValueError(f"a slice's step must be positive, but is {step}")
    size = axis_size(x, axis) if step == 1 else known.pin(x.shape[axis])
    start, stop = _bound(item.start, size, 0), _bound(item.stop, size, size)
    length = expr.ceil_divide(expr.apply("sub", stop, start), step) if known.holds("le", start, stop) else 0
    return narrow(reshape(x, with_size(x.shape, axis, size)), axis, start, length, step)


@decomposes("select", kind="view")
def _select(x: Node, dim: int, index: Size) -> Node:
    known, axis = sizes.current(), axis_of(dim, x.ndim)
    size = axis_size(x, axis)
    position = expr.total(index, size) if known.holds("lt", index, 0) else index
    if not (known.holds("le", 0, position) and known.holds("lt", position, size)):
        raise IndexError(f"index {known.hint(index)} is out of range for a size of {known.hint(size)}")
    return select(x, axis, position)


@decomposes("narrow", kind="view")
def _narrow(x: Node, dim: int, start: Size, length: Size) -> Node:
    known, axis = sizes.current(), axis_of(dim, x.ndim)
    start = expr.total(start, x.shape[axis]) if known.holds("lt", start, 0) else start
    result = _slice(x, axis, slice(start, expr.total(start, length)))
    if not known.holds("eq", result.shape[axis], length):
        raise RuntimeError(f"{known.hint(length)} values from {known.hint(start)} exceed the axis")
    return result


@decomposes("__getitem__", kind="view")
def subscript(x: Node, key: Any) -> Node:
    items = list(key) if isinstance(key, tuple) else [key]
    unnamed = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if unnamed < 0:
        raise IndexError(f"too many indices for a tensor with {x.ndim} axes")
    axis, lookups = 0, []
    for item in items:
        if item is Ellipsis:
            axis += unnamed
        elif item is None or isinstance(item, slice):
            x = unsqueeze(x, axis) if item is None else _slice(x, axis, item)
            axis += 1
        elif isinstance(item, Node):
            lookups.append((axis, item))
            axis += 1
        elif isinstance(item, int | expr.Expr) and not isinstance(item, bool):
            x = _select(x, axis, item)
        else:
            raise UnsupportedError(f"an index of type {type(item).__name__}")
    if len(lookups) > 1:
        raise UnsupportedError("more than one index tensor")
    for axis, index in lookups:
        x = take(x, axis, where(less(index, 0), add(index, x.shape[axis]), index))
    return x


def _along(x: Node, dim: int, index: Node) -> Node:
    if index.ndim > 1:
        raise IndexError(f"the index has {index.ndim} axes, but may have at most one")
    return take(x, axis_of(dim, x.ndim), index if index.ndim else unsqueeze(index, 0))


decomposes("index_select", probe=False)(_along)


@decomposes("F.embedding", probe=False)
def _embedding(input: Node, weight: Node, padding_idx: Any = None, max_norm: Any = None, **unused: Any) -> Node:
    if max_norm is not None:
        raise UnsupportedError("max_norm")
    return take(weight, 0, input)


def _store(target: Node, value: Any) -> Store:
    return Store(target, assign(target, value))


decomposes("__setitem__", kind="write")(lambda x, key, value: _store(subscript(x, key), value))
decomposes("index_copy_", kind="write")(lambda x, dim, index, source: _store(_along(x, dim, index), source))


@traceable
def look_up(table: Tensor, index: Tensor, *, learned: bool = False) -> Tensor:
    """``table[index]``, with NaN where the index is negative or too large. Only a `learned` table has a gradient."""
    valid = (index >= 0) & (index < table.shape[0])
    poison = table.new_full((1, *table.shape[1:]), math.nan)
    return torch.cat([table, poison])[torch.where(valid, index, -1)]


@decomposes(look_up, probe=False)
def _look_up(table: Node, index: Node, *, learned: bool = False) -> Node:
    if learned:
        sizes.current().pin(table.shape[0])
    return take(table, 0, index, learned=learned, asserted=False)


def writable(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Only inference mode may change an inference tensor. A kernel can, so the PyTorch path must too."""
    needs_mode = not torch.compiler.is_compiling() and sizes.ACTIVE.get() is None and tensor.is_inference()
    return torch.inference_mode() if needs_mode else contextlib.nullcontext()


@traceable
def write_slots(cache: Tensor, slots: Tensor, values: Tensor, *, slot_axes: int = 1) -> None:
    """``cache[slots] = values``, skipping slots out of range. Slots count through the first one or two axes."""
    if not slots.numel() or not cache.numel():
        return
    if cache.dtype.itemsize == 1:  # PyTorch can't index every fp8 dtype.
        cache, values = cache.view(torch.uint8), values.view(torch.uint8)
    slots, values = slots.flatten().long(), values.reshape(-1, *cache.shape[slot_axes:])
    valid = (slots >= 0) & (slots < math.prod(cache.shape[:slot_axes]))
    # A skipped row repeats a valid one, or else rewrites what is there. Filtering would make the host wait.
    row = torch.where(valid, torch.arange(slots.shape[0], device=slots.device), valid.int().argmax())
    kept = torch.where(valid, slots, 0)[row]
    place = (kept,) if slot_axes == 1 else (kept // cache.shape[1], kept % cache.shape[1])
    with writable(cache):
        cache[place] = torch.where(valid.any(), values[row], cache[place])


@decomposes(write_slots, kind="write")
def _write_slots(cache: Node, slots: Node, values: Node, *, slot_axes: int = 1) -> Store:
    flat = reshape(cache, (expr.product(*cache.shape[:slot_axes]), *cache.shape[slot_axes:]))
    return _store(take(flat, 0, slots, asserted=False), values)

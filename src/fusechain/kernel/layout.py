"""How a tensor lies in memory, as far as a kernel is specialised on it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from ..graph import expr
from ..graph.chain import Node, memory_order
from ..graph.expr import Expr, Size

WIDEST_ACCESS = 16  # Bytes.


@dataclass(frozen=True)
class Layout:
    """Each stride is 0, follows from the sizes within it, or is a run-time symbol."""

    strides: tuple[Size, ...]
    order: tuple[int, ...]
    alignment: int  # The bytes that divide the address of every row.
    # What `alignment` would be for a perfectly aligned pointer and run-time strides.
    best_alignment: int


def of_buffer(node: Node) -> Layout:
    """The layout of a tensor that a call allocates."""
    order, dense = node.attrs[1], {}
    stride: Size = 1
    for axis in reversed(order):
        dense[axis], stride = stride, expr.product(stride, node.shape[axis] or 1)
    strides = [dense[axis] for axis in range(node.ndim)]
    alignment = _best_alignment(node, strides, order)
    return Layout(tuple(strides), order, alignment, alignment)


def of_tensor(node: Node, tensor: torch.Tensor, slot: int) -> Layout:
    order, itemsize = memory_order(tensor.stride()), node.dtype.itemsize
    strides: list[Size] = [0] * node.ndim
    dense: Size = 1
    actual_dense, offsets = 1, [tensor.data_ptr()]
    for axis in reversed(order):
        size, stride = tensor.shape[axis], tensor.stride(axis)
        # The stride of an axis of size 1 is arbitrary. Believe it if more rows could plausibly lie there.
        if stride == actual_dense or (size <= 1 and (node.shape[axis] == 1 or stride < actual_dense)):
            strides[axis], stride = dense, actual_dense
        elif stride:
            strides[axis] = Expr("stride", (slot, axis))
            offsets.append(stride * itemsize)
        if stride:
            dense, actual_dense = expr.product(strides[axis], node.shape[axis] or 1), stride * max(size, 1)
    best = _best_alignment(node, strides, order)
    return Layout(tuple(strides), order, max(math.gcd(best, *offsets), itemsize), best)


def _best_alignment(node: Node, strides: list[Size], order: tuple[int, ...]) -> int:
    itemsize = node.dtype.itemsize
    columns = node.shape[order[-1]] if order else 1
    if not isinstance(columns, int) or columns == 1 or strides[order[-1]] != 1:
        return itemsize
    # Within the static axes at the end, a kernel knows each offset exactly. Only the rows around them matter.
    first = max((place + 1 for place, axis in enumerate(order) if not isinstance(node.shape[axis], int)), default=0)
    steps = [expr.factors(strides[axis]) for axis in order[: first or -1] if node.shape[axis] != 1]
    static = [step * itemsize for step, atoms in steps if not any(atom.op == "stride" for atom in atoms)]
    return math.gcd(WIDEST_ACCESS, *static)

"""How a tensor lies in memory, as far as a kernel is specialised on it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from ..graph import expr, strides
from ..graph.expr import Expr, Size
from ..graph.nodes import Buffer, Node

WIDEST_ACCESS = 16  # Bytes.


@dataclass(frozen=True)
class Layout:
    """Each stride is 0, follows from the sizes within it, or is a run-time symbol."""

    strides: tuple[Size, ...]
    order: tuple[int, ...]
    alignment: int  # The bytes that divide the address of every row.
    # What `alignment` would be for a perfectly aligned pointer and run-time strides.
    best_alignment: int


def is_image(node: Node) -> bool:
    """Whether it has channels, with a height and a width after them that are open."""
    return node.ndim >= 4 and isinstance(node.shape[1], int) and isinstance(node.shape[-1], Expr)


def of_buffer(node: Buffer) -> Layout:
    """The layout of a tensor that a call allocates."""
    steps, order = strides.dense(node.shape, node.order)
    alignment = _best_alignment(node, steps, order)
    return Layout(steps, order, alignment, alignment)


def of_tensor(node: Node, tensor: torch.Tensor, slot: int) -> Layout:
    steps, order = strides.of_tensor(node.shape, tensor.shape, tensor.stride(), slot)
    best, itemsize = _best_alignment(node, steps, order), node.dtype.itemsize
    free = [tensor.stride(axis) * itemsize for axis, step in enumerate(steps) if step == Expr("stride", (slot, axis))]
    return Layout(steps, order, max(math.gcd(best, tensor.data_ptr(), *free), itemsize), best)


def _best_alignment(node: Node, steps: tuple[Size, ...], order: tuple[int, ...]) -> int:
    itemsize = node.dtype.itemsize
    columns = node.shape[order[-1]] if order else 1
    is_open = isinstance(columns, Expr) and expr.factors(columns)[0] == 1 and steps[order[-1]] == 1
    if is_open and node.ndim >= 3 and any(isinstance(size, int) and size > 1 for size in node.shape):
        return WIDEST_ACCESS  # Of its start and its gaps. The build finds out what divides the open sizes.
    if not isinstance(columns, int) or columns == 1 or steps[order[-1]] != 1:
        return itemsize
    # Within the static axes at the end, a kernel knows each offset exactly. Only the rows around them matter.
    first = max(
        (position + 1 for position, axis in enumerate(order) if not isinstance(node.shape[axis], int)), default=0
    )
    rows = [expr.factors(steps[axis]) for axis in order[: first or -1] if node.shape[axis] != 1]
    static = [step * itemsize for step, atoms in rows if not any(atom.op == "stride" for atom in atoms)]
    return math.gcd(WIDEST_ACCESS, *static)

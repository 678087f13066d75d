"""Values, stores, and the chain that holds them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from . import expr
from .expr import Expr, Size

Shape = tuple[Size, ...]


class UnsupportedError(NotImplementedError):
    """The function is valid PyTorch, but can't become one kernel."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A tensor value: the step named `op`, applied to `operands`. A ``buffer`` node is a tensor in memory."""

    op: str
    operands: tuple[Node, ...]
    shape: Shape
    dtype: torch.dtype
    attrs: tuple[Any, ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"


@dataclass(frozen=True)
class Store:
    """Write `value` to `target`, a view of a buffer with the same shape."""

    target: Node
    value: Node


@dataclass(frozen=True, eq=False)
class Chain:
    """Every value is computed from the inputs as they were before any store."""

    name: str
    symbols: tuple[Expr, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]  # The buffers that a call allocates.
    stores: tuple[Store, ...]

    @functools.cached_property
    def written(self) -> tuple[Node, ...]:
        """The inputs that the chain changes."""
        targets = {base(store.target) for store in self.stores}
        return tuple(node for node in self.inputs if node in targets)

    def nodes(self) -> list[Node]:
        roots = [node for store in self.stores for node in (store.target, store.value)]
        return topological([*self.inputs, *self.outputs, *roots])

    def mapped(self, new: dict[Node, Node]) -> Chain:
        inputs, outputs = (tuple(new[node] for node in nodes) for nodes in (self.inputs, self.outputs))
        stores = tuple(Store(new[store.target], new[store.value]) for store in self.stores)
        return replace(self, inputs=inputs, outputs=outputs, stores=stores)


def buffer(name: str, shape: Shape, dtype: torch.dtype, order: Sequence[int] | None = None) -> Node:
    """A tensor in memory. `order` lists its axes from the outermost to the innermost."""
    return Node("buffer", (), shape, dtype, (name, tuple(range(len(shape)) if order is None else order)))


@functools.lru_cache(maxsize=1024)
def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """A reshape as the shortest runs of old and new axes that hold the same elements. Axes of size 1 are left out."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while left or right:
        cuts = itertools.product(range(1, len(left) + 1), range(1, len(right) + 1))
        m, n = next(
            (
                (m, n)
                for m, n in cuts
                if expr.product(*(old[axis] for axis in left[:m])) == expr.product(*(new[axis] for axis in right[:n]))
            ),
            (len(left), len(right)),
        )
        groups.append((left[:m], right[:n]))
        left, right = left[m:], right[n:]
    return groups


def base(view: Node) -> Node:
    while view.op != "buffer":
        view = view.operands[0]
    return view


def topological(roots: Iterable[Any], operands: Callable[[Any], Iterable[Any]] = lambda node: node.operands) -> list:
    """Everything that the roots depend on, each after its operands."""
    done: dict[Any, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((operand, False) for operand in reversed(list(operands(node))))]
    return list(done)


def rewrite(nodes: Iterable[Node], change: Callable[[Node, Node], Node]) -> dict[Node, Node]:
    """Rebuild sorted nodes. `change` gets each old node, and the same on its new operands."""
    new: dict[Node, Node] = {}
    for node in nodes:
        operands = tuple(new[operand] for operand in node.operands)
        new[node] = change(node, node if operands == node.operands else replace(node, operands=operands))
    return new

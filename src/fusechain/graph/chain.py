"""A chain: the stores of one call, and the nodes that they are computed from."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from . import expr
from .expr import Expr, Shape
from .nodes import Buffer, Expand, Node, Reduction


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
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]  # The buffers that a call allocates.
    stores: tuple[Store, ...]

    @functools.cached_property
    def written(self) -> tuple[Buffer, ...]:
        """The inputs that the chain changes."""
        targets = {base(store.target) for store in self.stores}
        return tuple(node for node in self.inputs if node in targets)

    def nodes(self) -> list[Node]:
        roots = [node for store in self.stores for node in (store.target, store.value)]
        return topological([*self.inputs, *self.outputs, *roots])

    def mapped(self, new: dict[Node, Any]) -> Chain:
        inputs, outputs = (tuple(new[node] for node in nodes) for nodes in (self.inputs, self.outputs))
        stores = tuple(Store(new[store.target], new[store.value]) for store in self.stores)
        return replace(self, inputs=inputs, outputs=outputs, stores=stores)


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


def base(view: Node) -> Buffer:
    while not isinstance(view, Buffer):
        view = view.operands[0]
    return view


def topological(roots: Iterable[Any], operands: Callable[[Any], Iterable[Any]] = lambda node: node.operands) -> list:
    """Everything that the roots depend on, each after its operands."""
    done: dict[Any, None] = {}
    stack = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in done:
                stack.append((node, iter(operands(node))))
                break
        else:
            if (node := stack.pop()[0]) is not None:
                done[node] = None
    return list(done)


def rewrite(nodes: Iterable[Node], change: Callable[[Node, Node], Node]) -> dict[Node, Node]:
    """Rebuild sorted nodes. `change` gets each old node, and the same on its new operands."""
    new: dict[Node, Node] = {}
    for node in nodes:
        operands = tuple(new[operand] for operand in node.operands)
        new[node] = change(node, node if operands == node.operands else replace(node, operands=operands))
    return new


def sums_rows(node: Node) -> bool:
    return isinstance(node, Reduction) and any(isinstance(node.operands[0].shape[axis], Expr) for axis in node.axes)


def after_row_sums(nodes: Iterable[Node]) -> tuple[set[Node], set[Node]]:
    """The values that come from a sum across rows, and those of them that are broadcast to rows again."""

    def open_axes(node: Node) -> int:
        return sum(isinstance(size, Expr) for size in node.shape)

    summed, spread = set[Node](), set[Node]()
    for node in nodes:
        if isinstance(node, Expand) and node.operands[0] in summed and open_axes(node) > open_axes(node.operands[0]):
            spread.add(node.operands[0])
        elif sums_rows(node) or not summed.isdisjoint(node.operands):
            summed.add(node)
    return summed, spread

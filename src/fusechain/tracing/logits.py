"""Logits: the result of a product that is too large to hold, and that the chain only reduces.

Such a chain runs over chunks of rows (`runtime/chunks.py`). This file finds the logits, and rewrites what is computed
from them for one chunk.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..graph import expr
from ..graph.chain import Chain, rewrite
from ..graph.expr import Expr, Shape, Size
from ..graph.nodes import (
    Cat,
    Copy,
    Detach,
    Expand,
    Node,
    Permute,
    Pick,
    Pointwise,
    Product,
    Reduction,
    Reshape,
    Slice,
    expand,
    reshape,
)
from ..steps.reductions import is_sum
from ..steps.registry import with_size
from ..steps.views import narrow

LEAST_OUTPUTS = 16_384  # Of a product whose result counts as logits.


class NotByRowsError(Exception):
    """A value from the logits needs other rows than its own."""


class Logits(NamedTuple):
    products: list[Node]
    wide: set[Node]  # With the values that are computed from them column by column.
    ends: list[Node]  # The reductions, picks and products that read those.
    dependent: set[Node]  # All that is computed from them.


def rows_of(product: Node) -> Size:
    return expr.product(*product.shape[:-1])


def find(chain: Chain) -> Logits | None:
    """None unless the chain has logits, and stores nothing as wide."""
    found = _walk(chain)
    if not found.products or chain.written or any(store.value in found.wide for store in chain.stores):
        return None
    weights = [product.operands[1] for product in found.products]
    for end in (end for end in found.ends if isinstance(end, Product)):  # Only a gradient may be a product again.
        is_inputs = isinstance(end.operands[1], Permute) and end.operands[1].operands[0] in weights
        if len(end.operands) > 2 or end.operands[1] in found.dependent or not (is_inputs or crosses_rows(end)):
            return None
    return found


def _walk(chain: Chain) -> Logits:
    found = Logits([], set(), [], set())
    for node in chain.nodes():
        is_dependent = not found.dependent.isdisjoint(node.operands)
        if not found.wide.isdisjoint(node.operands):
            (found.ends.append if isinstance(node, Reduction | Pick | Product) else found.wide.add)(node)
        elif not is_dependent and _is_huge(node):
            found.products.append(node)
            found.wide.add(node)
        if is_dependent or node in found.wide:
            found.dependent.add(node)
    return found


def _is_huge(node: Node) -> bool:
    is_wide = isinstance(node, Product) and isinstance(outputs := node.shape[-1], int) and outputs >= LEAST_OUTPUTS
    return is_wide and isinstance(rows_of(node), Expr)


def spellings(rows: Size, nodes: Iterable[Node]) -> set[Size]:
    """The sizes that must equal `rows`, as the number of targets must, for these nodes to fit their operands."""
    pairs = [{a, b} for node in nodes for x in node.operands for a, b in _equal_counts(node, x) if a != b]
    found = {rows}
    for _ in pairs:
        found = found.union(*(pair for pair in pairs if pair & found))
    return found


def _equal_counts(node: Node, operand: Node) -> Iterator[tuple[Size, Size]]:
    """Pairs of products of their first few sizes."""
    ours, theirs = node.shape, operand.shape
    if isinstance(node, Reshape):
        for a, b in itertools.product(range(len(ours) + 1), range(len(theirs) + 1)):
            if isinstance(rest := expr.product(*ours[a:]), int) and rest == expr.product(*theirs[b:]) != 0:
                yield expr.product(*ours[:a]), expr.product(*theirs[:b])
    elif isinstance(node, Pointwise | Pick | Expand) and len(ours) == len(theirs):
        for axis in range(node.axis if isinstance(node, Pick) else len(ours)):
            if theirs[axis] == 1 != ours[axis]:
                return
            yield expr.product(*ours[: axis + 1]), expr.product(*theirs[: axis + 1])


def crosses_rows(end: Node) -> bool:
    """Whether it adds up all rows, as the gradients of the weight and the bias do."""
    summed = [end.operands[0].shape[axis] for axis in (end.axes if isinstance(end, Reduction) else [-1])]
    return not isinstance(end, Pick) and any(isinstance(size, Expr) for size in summed)


def with_slices_first(chain: Chain) -> Chain:
    """Slice the product's input in place of its logits, as in ``logits[:, :-1]``, and cancel pairs of transposes."""
    found, done = _walk(chain), dict[tuple[Node, tuple[object, ...]], Node]()
    results = {store.value for store in chain.stores}
    dependent = set(found.dependent)

    def moved(view: Slice, node: Node) -> Node:
        if (node, key := (view.axis, view.start, view.step, view.shape[view.axis])) not in done:
            done[node, key] = sliced(view, node)
            dependent.update([done[node, key]] if node in dependent else [])
        return done[node, key]

    def sliced(view: Slice, node: Node) -> Node:
        axis, shape = view.axis, with_size(node.shape, view.axis, view.shape[view.axis])
        is_aligned = isinstance(node, Pointwise | Copy | Detach | Reduction | Slice | Cat | Pick | Expand | Product)
        if node not in dependent:
            return replace(view, operands=(node,), shape=shape, dtype=node.dtype)
        if (
            not is_aligned
            or axis in node.own_axes
            or node in results
            or node.operands[0].shape[axis : axis + 1] != node.shape[axis : axis + 1]
        ):
            raise NotByRowsError
        count = 1 if isinstance(node, Product) else len(node.operands)
        return replace(
            node, operands=(*(moved(view, x) for x in node.operands[:count]), *node.operands[count:]), shape=shape
        )

    def change(old: Node, node: Node) -> Node:
        source = node.operands[0] if node.operands else node
        if old in found.wide and isinstance(node, Slice) and node.axis < node.ndim - 1:
            node = moved(node, source)
        elif old in found.wide and isinstance(node, Permute) and isinstance(source, Permute):
            is_undone = [source.axes[axis] for axis in node.axes] == list(range(node.ndim))
            node = source.operands[0] if is_undone else node
        dependent.update([node] if old in found.dependent else [])
        return node

    try:
        changed = chain.mapped(rewrite(chain.nodes(), change)) if found.products else chain
    except NotByRowsError:
        return chain
    return changed if find(changed) else chain


class Chunk:
    """Rewrites values for `count` of the `rows` from `start` on. Each then has the rows as its one leading axis."""

    def __init__(
        self, rows: set[Size], start: Expr, count: Expr, dependent: Collection[Node], given: Mapping[Node, Node]
    ) -> None:
        """`rows` has each spelling of their number. Values that are `given` are read from there."""
        self._rows, self._start, self._count, self._dependent = rows, start, count, dependent
        self._done = {node: reshape(value, self.shape(node)) for node, value in given.items()}

    def shape(self, node: Node) -> Shape:
        return (self._count, *node.shape[self._leading(node.shape) :])

    def part(self, whole: Node) -> Node:
        rows = expr.product(*whole.shape[: self._leading(whole.shape)])
        return narrow(reshape(whole, (rows, *self.shape(whole)[1:])), 0, self._start, self._count)

    def __call__(self, node: Node) -> Node:
        if node not in self._done:
            try:
                self._done[node] = self._rewritten(node)
            except NotByRowsError:
                if node in self._dependent:
                    raise
                self._done[node] = self.part(node)
        return self._done[node]

    def summed(self, node: Node) -> Node:
        """The chunk's share of a sum over all rows."""
        source, leading = node.operands[0], self._leading(node.operands[0].shape)
        if not (isinstance(node, Reduction) and is_sum(node) and node.shape[:leading] == (1,) * leading):
            raise NotByRowsError
        axes = (0, *(axis - leading + 1 for axis in node.axes if axis >= leading))
        return replace(node, operands=(self(source),), shape=(1, *node.shape[leading:]), axes=axes)

    def _leading(self, shape: Shape) -> int:
        """How many axes the rows take."""
        for count, size in enumerate(itertools.accumulate(shape, expr.product), 1):
            if size in self._rows and not any(expr.symbols(shape[count:])):
                return count
        raise NotByRowsError

    def _rewritten(self, node: Node) -> Node:
        shape, leading = self.shape(node), self._leading(node.shape)

        def inner(axis: int) -> int:
            if axis < leading:
                raise NotByRowsError
            return axis - leading + 1

        match node:
            case Reshape():
                return reshape(self(node.operands[0]), shape)
            case Expand() if node.operands[0].ndim == node.ndim:
                return expand(self(node.operands[0]), shape)
            case Reduction():
                node = replace(node, axes=tuple(map(inner, node.axes)))
            case Slice() | Cat() | Pick():
                node = replace(node, axis=inner(node.axis))
            case Permute() if node.axes[:leading] == tuple(range(leading)):
                node = replace(node, axes=(0, *map(inner, node.axes[leading:])))
            case _ if not isinstance(node, Pointwise | Copy | Detach):
                raise NotByRowsError
        return replace(node, operands=tuple(map(self, node.operands)), shape=shape)

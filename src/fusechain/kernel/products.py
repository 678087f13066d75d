"""How a chain's matrix products run, and which values must therefore pass through memory.

With few rows, a product is *thin*: a kernel of ours, which spends its time reading the weight, and carries the chain
before and after it. With more, it goes to cuBLAS.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..graph import expr
from ..graph.chain import Chain, Store, topological
from ..graph.expr import Expr
from ..graph.nodes import Buffer, Cat, Expand, Gather, Node, Pick, Product, Reduction, Reshape, Slice, View
from .target import Target

LEAST_SIDE = 16  # Of a matrix that `tl.dot` takes.


class Products:
    def __init__(self, chain: Chain, values: Mapping[Expr, Any], target: Target) -> None:
        self.rows: dict[Node, int] = {}  # For each thin product, how many rows its kernel takes at once.
        self.stored: set[Node] = set()  # What an earlier launch must leave in memory.
        self.guards: dict[Expr, None] = {}  # The counts of rows for which all this holds.
        self._chain, self._nodes, self._users = chain, chain.nodes(), defaultdict[Node, list[Any]](list)
        for node in self._nodes:
            for operand in node.operands:
                self._users[operand].append(node)
        for store in chain.stores:
            for node in (store.value, store.target):
                self._users[node].append(store)
        for node in self._nodes:
            if isinstance(node, Product):
                self._place(node, self._rows_at_once(node, values, target.tuning.plain.thin_rows))

    def _rows_at_once(self, product: Product, values: Mapping[Expr, Any], most: int) -> int:
        """It is 0 for a product that goes to cuBLAS."""
        x, weight = product.operands[:2]
        is_matrix = all(isinstance(size, int) and size >= LEAST_SIDE for size in weight.shape)
        if not is_matrix or any(isinstance(size, int) and size != 1 for size in x.shape[:-1]):
            return 0
        rows = expr.product(*x.shape[:-1])
        count = expr.substitute(rows, values)
        for limit in (1, most):
            if isinstance(fits := expr.apply("le", rows, limit), Expr):
                self.guards[fits if count <= limit else expr.apply("not", fits)] = None
        return 1 if count <= 1 else most if count <= most else 0

    def _place(self, product: Product, rows: int) -> None:
        x, weight = product.operands[:2]
        if not rows:
            return self._store(product, *product.operands)
        self.rows[product] = rows
        # Each program computes the input again for itself. That pays for one row, but not for several.
        if rows > 1 or not self._is_plain(x):
            self._store(x)
        if not self._is_plain(weight):
            self._store(weight)
        if last := self._last_carried(product):
            self._store(last)

    def _store(self, *nodes: Node) -> None:
        for node in nodes:
            while isinstance(node, View):
                node = node.operands[0]
            self.stored |= set() if isinstance(node, Buffer) else {node}

    def _computed(self, node: Node) -> list[Node]:
        """What a kernel that needs this value goes through."""
        return topological([node], lambda each: () if each in self.stored else each.operands)

    def _is_plain(self, operand: Node) -> bool:
        """Whether its columns lie along one axis throughout, so that a program can step through them."""

        def is_plain(node: Node) -> bool:
            source = node.operands[0] if node.operands else node
            if isinstance(node, Reduction):
                return node.axes == (node.ndim - 1,) and source.shape == operand.shape
            if isinstance(node, Reshape):
                return node.shape[-1:] == source.shape[-1:] or 1 in (node.shape[-1:] or (1,)) + source.shape[-1:]
            return not isinstance(node, Cat | Pick) and not (isinstance(node, Slice) and node.step > 1)

        return all(node in self.stored or is_plain(node) for node in self._computed(operand))

    def _is_overwritten_too_soon(self, product: Product) -> bool:
        """Whether other programs of the product's launch would still read a tensor that the chain changes in place."""
        written = set(self._chain.written)
        for store in self._chain.stores:
            if (written & set(self._computed(store.value))) - set(topological([store.target])):
                return True
        return not written.isdisjoint(self._computed(product))

    def _is_stored_and_sliced(self, product: Product) -> bool:
        """As a joint product for q, k and v is. Each slice would read its part of the weight a second time."""
        views: list[Node] = [product]
        for view in views:
            views += [user for user in self._users[view] if isinstance(user, Reshape)]
        users = [user for view in views for user in self._users[view]]
        return any(isinstance(user, Slice) for user in users) and any(isinstance(user, Store) for user in users)

    def _last_carried(self, product: Product) -> Node | None:
        """The value at which the product's kernel must end, or None if it can carry all that follows.

        A program has only a few of the product's columns, so it can't reduce, broadcast or multiply them. The kernel
        ends at the last value through which all the product's uses pass, and which takes no more bytes than it does.
        """
        if self._is_overwritten_too_soon(product) or self._is_stored_and_sliced(product):
            return product
        last: Node = product
        # Each value made from it, with its uses that are yet to come.
        pending: dict[Node, int] = {product: len(self._users[product])}
        for node in self._nodes[self._nodes.index(product) + 1 :]:
            others = [operand for operand in node.operands if operand not in pending]
            if len(others) == len(node.operands):
                continue
            beside = topological(others, lambda x: () if x in self.stored or isinstance(x, Product) else x.operands)
            is_reduced = any(isinstance(x, Reduction) and x not in self.stored for x in (node, *beside))
            is_spread = isinstance(node, Expand) and node.shape != node.operands[0].shape
            # As in a KV cache, whose old rows would each get a program that reads the weight.
            has_other_rows = isinstance(node, Cat) and isinstance(node.shape[node.axis], Expr)
            if is_reduced or is_spread or has_other_rows or isinstance(node, Product | Gather | Pick):
                return last
            for operand in node.operands:
                if operand in pending:
                    pending[operand] -= 1
            is_only = not any(pending.values())
            pending[node] = len(self._users[node])
            last = node if is_only and node.dtype.itemsize <= product.dtype.itemsize else last
        return None

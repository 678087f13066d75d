"""Sums across rows, as in a weight's gradient: each program adds up its share, and a second kernel adds the shares.

No atomics are involved, so the result is the same on every run.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.chain import Node, Store, buffer, rewrite, topological
from ..graph.expr import Expr
from ..steps.reductions import reduce, total
from ..steps.views import reshape


def _outer(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if isinstance(size, Expr)]


def stages(stores: Sequence[Store]) -> tuple[list[list[Store]], list[Node]]:
    """The stores of each kernel, and the buffers that carry the shares between them."""
    nodes = topological(store.value for store in stores)
    sums: list[Node] = []
    late: set[Node] = set()
    for node in nodes:
        if not late.isdisjoint(node.operands):
            late.add(node)
        elif node.op == total.name and set(node.attrs) & set(_outer(node.operands[0])):
            sums.append(node)
            late.add(node)
    if not sums:
        return [list(stores)], []

    def rows(node: Node) -> tuple[object, ...]:
        return tuple(node.operands[0].shape[axis] for axis in _outer(node.operands[0]))

    first, finished = [store for store in stores if store.value not in late], {}
    for place, node in enumerate(sums):
        source = reduce(total, node.operands[0], [axis for axis in node.attrs if axis not in _outer(node.operands[0])])
        # Sums over the same rows share one pass, which loops over the axes that all of them remove.
        peers = [(other.attrs, _outer(other.operands[0])) for other in sums if rows(other) == rows(node)]
        looped = [a for n, a in enumerate(_outer(source)) if all(outer[n] in axes for axes, outer in peers)]
        kept = tuple(1 if axis in looped else size for axis, size in enumerate(source.shape))
        shares = buffer("shares", (Expr("chunks", (place,)) if looped else 1, *kept), node.dtype)
        partial = Node("partial_sum", (source,), shares.shape, node.dtype, tuple(looped))
        first.append(Store(shares, partial if looped else reshape(source, shares.shape)))
        finished[node] = reshape(reduce(total, shares, [0, *(axis + 1 for axis in node.attrs)]), node.shape)
    new = rewrite(nodes, lambda old, node: finished.get(old, node))
    second = [Store(store.target, new[store.value]) for store in stores if store.value in late]
    return [first, second], [store.target for store in first[-len(sums) :]]

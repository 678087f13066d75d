"""Which axes of a chain's tensors are the same axis, and whether the chain can run on each part of it alone."""

from __future__ import annotations

from ..graph import expr
from ..graph.chain import Node, reshape_groups, topological
from ..steps.reductions import COMBINE
from .trace import Trace, leaves

Place = tuple[Node, int]


class Axes:
    def __init__(self, traced: Trace) -> None:
        self._parents: dict[Place, Place] = {}
        self._whole: list[Place] = []  # Cut, joined, counted or reduced.
        self._regrouped: list[Place] = []  # Merged with the axes within them.
        results = leaves(traced.result)
        nodes = topological([*traced.chain.nodes(), *(leaf for leaf in results if isinstance(leaf, Node))])
        for node in nodes:
            self._relate(node)
        for store in traced.chain.stores:
            self._join_all(store.target, store.value)
        # A size that the function uses as a number would be a part's size.
        numbers = (*results, *(node.attrs for node in nodes if node.op == "number"))
        read = [guard for guard in traced.guards if guard.op == "eq" and isinstance(guard.args[1], int)]
        used = set(expr.symbols((numbers, *read)))
        self._whole += [
            (n, a) for n in nodes for a, size in enumerate(n.shape) if used.intersection(expr.symbols(size))
        ]

    def find(self, node: Node, axis: int) -> Place:
        place = (node, axis)
        while place in self._parents:
            place = self._parents[place]
        return place

    def places(self, node: Node, axes: set[Place]) -> list[int]:
        """Where `node` has any of these axes."""
        return [own for own in range(node.ndim) if self.find(node, own) in axes]

    def can_divide(self, axis: Place, *, evenly: bool) -> bool:
        return all(self.find(*place) != axis for place in self._whole + ([] if evenly else self._regrouped))

    def _join(self, a: Place, b: Place) -> None:
        if (first := self.find(*a)) != (second := self.find(*b)):
            self._parents[first] = second

    def _join_all(self, node: Node, source: Node, skip: tuple[int, ...] = ()) -> None:
        for axis, size in enumerate(source.shape):
            if axis in skip:
                self._whole += [(node, axis), (source, axis)]
            elif size != 1:
                self._join((node, axis + node.ndim - source.ndim), (source, axis))

    def _relate(self, node: Node) -> None:
        source = node.operands[0] if node.operands else node
        if node.op == "iota":
            self._whole.append((node, node.attrs[0]))
        elif node.op == "permute":
            for axis, old in enumerate(node.attrs):
                self._join((node, axis), (source, old))
        elif node.op == "reshape":
            for old, new in reshape_groups(source.shape, node.shape):
                places = [[(source, axis) for axis in old], [(node, axis) for axis in new]]
                self._whole += [*places[0][1:], *places[1][1:]]
                if old and new:
                    self._join(places[0][0], places[1][0])
                    self._regrouped += places[0][:1] if len(old) + len(new) > 2 else []
        elif node.op == "take":
            axis, index = node.attrs[0], node.operands[1]
            self._whole.append((source, axis))
            before, after = ([(source, own) for own in part] for part in (range(axis), range(axis + 1, source.ndim)))
            for own, place in enumerate([*before, *((index, own) for own in range(index.ndim)), *after]):
                self._join((node, own), place)
        else:
            skip = node.attrs if node.op in COMBINE else node.attrs[:1] if node.op in ("slice", "cat") else ()
            for operand in node.operands[: 1 if node.op == "refuse_gradient" else None]:
                self._join_all(node, operand, skip)

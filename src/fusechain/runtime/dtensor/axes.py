"""Which axes of a chain's tensors are the same axis, and whether the chain can run on each part of it alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from ...graph import expr
from ...graph.chain import reshape_groups, topological
from ...graph.expr import Expr
from ...graph.nodes import (
    Constant,
    Copy,
    Expand,
    Gather,
    Iota,
    Node,
    Permute,
    Product,
    Reshape,
)
from ...graph.tree import leaves
from ...tracing.trace import Trace

NodeAxis = tuple[Node, int]


class Axes:
    def __init__(self, traced: Trace) -> None:
        self._traced = replace(traced, operands=())  # It outlives the call, whose tensors mustn't.
        self._parents: dict[NodeAxis, NodeAxis] = {}
        self._whole: list[NodeAxis] = []  # Cut, joined, counted or reduced.
        self._regrouped: list[NodeAxis] = []  # Merged with the axes within them.
        results = leaves(traced.result)
        nodes, first_with = _nodes(traced), dict[Expr, NodeAxis]()
        for node in nodes:
            self._relate(node)
            for axis, size in enumerate(node.shape):
                if isinstance(size, Expr):
                    self._join((node, axis), first_with.setdefault(size, (node, axis)))
        for store in traced.chain.stores:
            self._join_all(store.target, store.value)
        # A size that the function uses as a number would be a part's size.
        numbers = (*results, *(node.value for node in nodes if isinstance(node, Constant)))
        read = [guard for guard in traced.guards if guard.op == "eq" and isinstance(guard.args[1], int)]
        used = set(expr.symbols((numbers, *read)))
        self._whole += [
            (n, a) for n in nodes for a, size in enumerate(n.shape) if used.intersection(expr.symbols(size))
        ]

    def find(self, node: Node, axis: int) -> NodeAxis:
        place = (node, axis)
        while place in self._parents:
            place = self._parents[place]
        return place

    def places(self, node: Node, axes: set[NodeAxis]) -> list[int]:
        """Where `node` has any of these axes."""
        return [own for own in range(node.ndim) if self.find(node, own) in axes]

    def can_divide(self, axis: NodeAxis, *, evenly: bool) -> bool:
        return all(self.find(*place) != axis for place in self._whole + ([] if evenly else self._regrouped))

    def shape(self, node: Node, values: Mapping[Expr, Any], shares: Mapping[NodeAxis, Fraction]) -> tuple[Any, ...]:
        """The shape of a part that has these shares of the divided axes. Its sizes needn't be whole numbers."""
        sizes = expr.substitute(node.shape, values)
        return tuple(size * shares.get(self.find(node, axis), 1) for axis, size in enumerate(sizes))

    def is_part(self, part: Trace, values: Mapping[Expr, Any], shares: Mapping[NodeAxis, Fraction]) -> bool:
        """Whether `part` takes the same steps with the same numbers, and only the divided axes shrink."""
        steps: dict[Any, int] = {}
        ours = _outline(self._traced, values, lambda node: self.shape(node, values, shares), steps)
        return ours == _outline(part, part.values, lambda node: expr.substitute(node.shape, part.values), steps)

    def _join(self, a: NodeAxis, b: NodeAxis) -> None:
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
        match node:
            case Iota():
                self._whole.append((node, node.axis))
            case Permute():
                for axis, old in enumerate(node.axes):
                    self._join((node, axis), (source, old))
            case Reshape():
                for olds, news in reshape_groups(source.shape, node.shape):
                    places: Any = [[(source, axis) for axis in olds], [(node, axis) for axis in news]]
                    self._whole += [*places[0][1:], *places[1][1:]]
                    if olds and news:
                        self._join(places[0][0], places[1][0])
                        self._regrouped += places[0][:1] if len(olds) + len(news) > 2 else []
            case Gather(operands=(_, index), axis=axis):
                self._whole.append((source, axis))
                matched = [(source, own) for own in range(source.ndim) if own != axis]
                matched[axis:axis] = [(index, own) for own in range(index.ndim)]
                for own, other in enumerate(matched):
                    self._join((node, own), other)
            case Product(operands=(_, *others)):
                self._join_all(node, source, (source.ndim - 1,))
                self._whole += [(other, axis) for other in others for axis in range(other.ndim)]
            case _:
                for operand in node.operands[: 1 if isinstance(node, Copy) else None]:
                    self._join_all(node, operand, node.own_axes)


def _nodes(traced: Trace) -> list[Node]:
    return topological([*traced.chain.nodes(), *(leaf for leaf in leaves(traced.result) if isinstance(leaf, Node))])


def _outline(
    traced: Trace, values: Mapping[Expr, Any], shape_of: Callable[[Node], Any], steps: dict[Any, int]
) -> tuple[Any, ...]:
    """What a trace stores and returns. Equal values get equal numbers in `steps`, whichever trace they are from."""
    chain, found = traced.chain, dict[Node, int]()
    slots: dict[Node, int] = {node: slot for slot, node in enumerate((*chain.inputs, *chain.outputs))}
    for node in _nodes(traced):
        shape = shape_of(node)
        # Whether a trace has such an idle step depends on layouts, and on which sizes are 1.
        if type(node) in (Reshape, Expand, Copy) and shape == shape_of(node.operands[0]):
            found[node] = found[node.operands[0]]
            continue
        fields = slots[node] if node in slots else repr(expr.substitute(tuple(node.fields.values()), values))
        step = (type(node), fields, shape, node.dtype, *(found[operand] for operand in node.operands))
        found[node] = steps.setdefault(step, len(steps))
    return (
        [(found[store.target], found[store.value]) for store in chain.stores],
        [found[x] if isinstance(x, Node) else repr(expr.substitute(x, values)) for x in leaves(traced.result)],
    )

"""Cut a captured graph into groups of row operations.

Each row operation waits until its first user needs it. Those that then meet, and share a value, form a group. All
other operations keep their order, so no group can depend on itself, and random numbers are drawn as before.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from ..graph.chain import topological
from ..graph.tree import tensors_in
from ..internals.dynamo import value_of
from ..tracing.arguments import example_value
from .roles import Operation, Role, is_product, name_of

# When a node runs: before the node at this place in the graph, and earlier the lower the second number is.
Slot = tuple[int, int]
_ONLY_COPY = ("clone", "cat", "contiguous", "permute")


class Feed(NamedTuple):
    """From the node `start` on, a `result` stands for one of the graph's arguments."""

    start: fx.Node
    argument: fx.Node
    result: fx.Node


@dataclass(frozen=True)
class Group:
    rows: tuple[fx.Node, ...]
    nodes: tuple[fx.Node, ...]  # With the views and sizes that it computes itself, in the graph's order.
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    fed: Feed | None = None


class Ends(NamedTuple):
    """A block's first group and its last, and the two as one, where the block's result is the next one's argument."""

    first: Group
    last: Group
    joined: Group


def slots(operations: Mapping[fx.Node, Operation]) -> dict[fx.Node, Slot]:
    found: dict[fx.Node, Slot] = {}
    spread: set[fx.Node] = set()  # Values that many rows share.
    readers: dict[fx.Node, set[Slot]] = {}
    limit = (0, 0)
    for position, (node, operation) in reversed(list(enumerate(operations.items()))):
        if operation.role in (Role.FIXED, Role.BARRIER):
            found[node] = (position, 1)
            limit = (position, 0) if operation.role is Role.BARRIER else limit
            continue
        readers[node] = set().union(
            *(readers[u] if operations[u].role is Role.FREE else [found[u]] for u in node.users)
        )
        slot = min([limit, *(min(found[user], (found[user][0], 0)) for user in node.users)])
        if any(found[user] == slot and (user in spread or _spreads(node, user, operations)) for user in node.users):
            spread.add(node)
            # Each row would compute it again. That pays only for a cheap value that needn't be stored anyway.
            if operation.role is Role.ROW and (operation.reduces or len(readers[node]) > 1):
                slot = (slot[0], slot[1] - 1)
                spread.remove(node)
        if operation.ends_chain and slot in readers[node]:
            slot = (slot[0], slot[1] - 1)
        found[node] = slot
    return found | _early(operations, found)


def _early(operations: Mapping[fx.Node, Operation], found: Mapping[fx.Node, Slot]) -> dict[fx.Node, Slot]:
    """Two kinds of operation don't wait, and join the chain that makes their source.

    One is a copy that only the caller needs, such as a cache's frames. The other is the rest of a router, whose
    weights are needed later than its choice.
    """
    barriers = [found[node] for node, operation in operations.items() if operation.role is Role.BARRIER]
    moved, routed = dict[fx.Node, Slot](), {node for node in operations if name_of(node) == "topk"}
    last, _ = max(barriers)
    for position, (node, operation) in enumerate(operations.items()):
        is_last_copy = found[node] == (last, 0) and name_of(node) in _ONLY_COPY
        if operation.role is not Role.ROW or not (is_last_copy or routed):
            continue
        inputs = topological(node.all_input_nodes, lambda x: x.all_input_nodes * (operations[x].role is Role.FREE))
        sources = [x for x in inputs if operations[x].role is not Role.FREE and x.op != "placeholder"]
        slots = [moved.get(x, found[x]) for x in sources]
        slot = max(slots, default=found[node])
        is_routed = not routed.isdisjoint(sources) and len(set(slots)) == 1 and not is_product(node)
        is_clear = not slot[1] and not any(slot < barrier < (position, 0) for barrier in barriers)
        if (is_last_copy or is_routed) and is_clear:
            moved[node] = slot
            routed.update([node] * is_routed)
    return moved


def _spreads(node: fx.Node, user: fx.Node, operations: Mapping[fx.Node, Operation]) -> bool:
    """Whether the user broadcasts the node's value over rows, and not only along one."""
    small, large = value_of(node), value_of(user)
    if not operations[user].broadcasts or not (isinstance(small, Tensor) and isinstance(large, Tensor)):
        return False
    own, wanted = ([example_value(size) for size in x.shape] for x in (small, large))
    own = [1] * (len(wanted) - len(own)) + own
    while own and own[-1] == 1:
        own.pop()
    return any(size == 1 != other for size, other in zip(own, wanted))


def groups(operations: Mapping[fx.Node, Operation], when: Mapping[fx.Node, Slot]) -> list[Group]:
    @functools.cache
    def sources(node: fx.Node) -> frozenset[fx.Node]:
        """The tensors of which it is a view or a size."""
        if operations[node].role is Role.FREE:
            return frozenset().union(*map(sources, node.all_input_nodes))
        return frozenset([node] if isinstance(value_of(node), Tensor | tuple) else [])

    members: dict[tuple[Slot, fx.Node], list[fx.Node]] = {}  # For a slot and a tensor, the rows that touch it then.
    touched: dict[int, set[Any]] = {}  # The other way round, for each such list.
    for node, operation in operations.items():
        if operation.role is Role.ROW:
            keys = [(when[node], x) for other in (node, *node.all_input_nodes) for x in sources(other)]
            joined = {id(rows): rows for key in keys if (rows := members.get(key))}
            rows = [*(row for part in joined.values() for row in part), node]
            touched[id(rows)] = {*keys, *(key for part in joined for key in touched.pop(part))}
            members |= dict.fromkeys(touched[id(rows)], rows)
    order = {node: position for position, node in enumerate(operations)}.__getitem__

    def group(rows: list[fx.Node]) -> Group:
        inside = set(rows)
        feeding = topological(rows, lambda node: [x for x in node.all_input_nodes if operations[x].role is Role.FREE])
        # A view that others share stays outside: the gradient of a part would be padded to the whole. So does one
        # that a product reads, whose columns are then one axis.
        for node in sorted(set(feeding) - inside, key=order, reverse=True):
            is_own = (
                tensors_in(value_of(node)) and inside.issuperset(node.users) and not any(map(is_product, node.users))
            )
            if not sources(node).isdisjoint(rows) or (is_own and not _makes_batch(node)):
                inside.add(node)
        inside -= {x for x in inside if operations[x].role is Role.FREE and not inside.issuperset(_tuples(x))}

        def escapes(node: fx.Node) -> bool:
            return any(u not in inside or (operations[u].role is Role.FREE and escapes(u)) for u in node.users)

        nodes = sorted(inside, key=order)
        inputs = dict.fromkeys(other for node in nodes for other in node.all_input_nodes if other not in inside)
        rows = sorted(rows, key=order)
        return Group(tuple(rows), tuple(nodes), tuple(inputs), tuple(filter(escapes, rows)))

    found = map(group, {id(rows): rows for rows in members.values()}.values())
    return sorted(found, key=lambda each: order(each.rows[0]))


def _makes_batch(node: fx.Node) -> bool:
    """Whether it expands a table to a batch whose size it spells out. Within a chain, each size would compile."""
    if name_of(node) != "expand":
        return False
    table, result = value_of(node.all_input_nodes[0]), value_of(node)
    return table.ndim == result.ndim > 1 and isinstance(result.shape[0], int) and result.shape[0] != table.shape[0]


def _tuples(node: fx.Node) -> list[fx.Node]:
    return [other for other in node.all_input_nodes if isinstance(value_of(other), tuple | list)]


def ends_of(operations: Mapping[fx.Node, Operation], when: Mapping[fx.Node, Slot], found: list[Group]) -> Ends | None:
    *barriers, output = (node for node, operation in operations.items() if operation.role is Role.BARRIER)
    if len(found) < 2:
        return None
    first, last = found[0], found[-1]
    if not all(when[first.rows[0]] < when[barrier] < when[last.rows[0]] for barrier in barriers):
        return None
    tensors = [node for node in first.inputs if tensors_in(value_of(node))]
    weights = {node for node in tensors if isinstance(value_of(node), nn.Parameter)}
    streams = [node for node in tensors if node not in weights]
    is_plain = not any(is_product(node) or operations[node].updates for node in (*first.rows, *last.rows))
    is_apart = weights.isdisjoint(last.inputs) and set(first.nodes).isdisjoint([*last.nodes, *last.inputs])
    if not (is_plain and is_apart and len(streams) == 1 and all(node.op == "placeholder" for node in tensors)):
        return None
    for result in last.outputs:
        if output in result.users and _kind(result) == _kind(streams[0]):
            inputs = tuple(dict.fromkeys([*last.inputs, *(node for node in first.inputs if node not in streams)]))
            parts = last.rows + first.rows, last.nodes + first.nodes, inputs, last.outputs + first.outputs
            return Ends(first, last, Group(*parts, Feed(first.nodes[0], streams[0], result)))
    return None


def _kind(node: fx.Node) -> str:
    return repr([(x.dtype, x.device, x.shape, x.stride()) for x in tensors_in(value_of(node))])

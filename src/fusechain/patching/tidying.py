"""Changes to a captured graph that keep its meaning, and give the cut more room."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from .operations import Operation, Role, name_of, storages_of, symbol_of, value_of


def name_sizes(graph: fx.Graph) -> None:
    """A tensor that is asked only for its size or dtype would have to be stored. Ask the graph's inputs instead."""
    known: dict[Any, fx.Node] = {}

    def simplest(size: Any) -> Any:
        symbol = symbol_of(size)
        return size if isinstance(size, int) else int(symbol) if symbol.is_number else known.get(symbol)

    for node in graph.nodes:
        value = value_of(node)
        if isinstance(value, torch.SymInt) and simplest(value) is None:
            known[symbol_of(value)] = node
        elif isinstance(value, torch.SymInt):
            _replace(node, simplest(value))
        elif isinstance(value, torch.Size) and None not in (sizes := tuple(map(simplest, value))):
            _replace(node, sizes, keep=lambda user: user.op == "output" or user.args[:1] == (node,))  # noqa: B023
        elif node.target == "type_as" and len(node.args) == 2:
            own, other = map(value_of, node.args)
            if isinstance(other, Tensor) and own.device == other.device:
                node.target, node.args = "to", (node.args[0], other.dtype)


def _replace(node: fx.Node, new: Any, keep: Any = lambda user: False) -> None:
    for user in [user for user in node.users if not keep(user)]:
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda old: new if old is node else old)


def drop_unused(graph: fx.Graph, operations: dict[fx.Node, Operation]) -> None:
    for node, operation in reversed(list(operations.items())):
        if not node.users and operation.role in (Role.FREE, Role.ROW) and not operation.updates:
            graph.erase_node(node)
            del operations[node]


def unite_storages(operations: dict[fx.Node, Operation]) -> None:
    """Dynamo takes a dropout that is switched off for a copy, but it returns its argument."""
    united: dict[Any, Any] = {}
    for node, operation in operations.items():
        node.meta["united"] = united
        if operation.role is Role.FREE and len(node.all_input_nodes) == 1:
            own, given = storages_of(node), storages_of(node.all_input_nodes[0])
            united |= dict(zip(own - given, given))


def pin_views(operations: dict[fx.Node, Operation]) -> None:
    """A view is made when it is first needed. Beyond a barrier, the grad mode or its base's shape may be another."""
    stretch, barriers = {}, 0
    for node, operation in operations.items():
        stretch[node] = barriers
        barriers += operation.role is Role.BARRIER
    for node, operation in operations.items():
        if operation.role is Role.FREE and storages_of(node) and any(stretch[u] > stretch[node] for u in node.users):
            operations[node] = Operation(Role.FIXED)


def redirect_updates(operations: dict[fx.Node, Operation]) -> None:
    """Let later readers of a tensor that is changed in place read the node that changes it.

    A piece can then compute a new tensor instead. That isn't so if the caller, or a view, could see the old one.
    """
    order = {node: place for place, node in enumerate(operations)}
    holders: dict[Any, list[fx.Node]] = {}
    switch = -1  # The last change of the grad mode. A new tensor would lack the history of one from before it.
    for node, operation in operations.items():
        switch = order[node] if name_of(node) == "_set_grad_enabled" else switch
        if operation.updates:
            target: Any = node.args[0]
            aliases = [alias for storage in storages_of(target) for alias in holders.get(storage, ())]
            is_seen = any(order[user] > order[node] for alias in aliases if alias is not target for user in alias.users)
            if is_seen or any(alias.op in ("placeholder", "get_attr") or order[alias] < switch for alias in aliases):
                operations[node] = Operation(Role.BARRIER, "it changes an argument or a view in place", 1)
            else:
                _replace(target, node, keep=lambda user: order[user] <= order[node])  # noqa: B023
                node.meta["example_value"] = value_of(target)
        for storage in storages_of(node):
            holders.setdefault(storage, []).append(node)

"""Changes to a captured graph that keep its meaning, and give the cut more room."""

from __future__ import annotations

import functools
import operator
import re
import sys
import types
from typing import Any

import torch
from torch import Tensor, fx

from ..graph.tree import tensors_in
from ..internals.dynamo import is_plain_function, set_value, value_of
from ..tracing.arguments import example_value
from .roles import Operation, Role, is_product, name_of, storages_of, symbol_of, update_part

_RESHAPING = (
    r"(\w*squeeze|t|transpose|swap\w+|resize\w*|as_strided|set|detach|requires_grad)_|.*(grad_enabled|inference).*"
)
_AUGMENTED = (operator.iadd, operator.isub, operator.imul, operator.itruediv)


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


def drop_logging(graph: fx.Graph) -> None:
    """Slicing a list of modules makes a new one, which PyTorch counts. No chain could reach across that call."""
    for node in [node for node in graph.nodes if name_of(node) == "_log_api_usage_once" and node.op != "placeholder"]:
        graph.erase_node(node)


def bind_replaced(graph: fx.Graph) -> None:
    """A graph calls PyTorch's functions by name. If a user's wrapper has taken that name, it would be applied twice."""
    for node in graph.nodes:
        if node.op == "call_function" and is_plain_function(function := node.target):
            named = getattr(sys.modules.get(function.__module__), function.__name__, function)
            if named is not function and isinstance(named, types.FunctionType | functools.partial):
                node.target = lambda *args, original=function, **kwargs: original(*args, **kwargs)


def _replace(node: fx.Node, new: Any, keep: Any = lambda user: False) -> None:
    for user in [user for user in node.users if not keep(user)]:
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda old: new if old is node else old)


def name_updated_parts(graph: fx.Graph) -> None:
    """Write ``x[index].add_(y)`` as one change to `x`, which a chain can follow."""
    # The part is taken again where it is changed, so no shape, history or mode may have changed in between.
    is_plain = not any(re.fullmatch(_RESHAPING, name_of(node)) for node in graph.nodes if node.op.startswith("call"))
    for node in list(graph.nodes) if is_plain else ():
        is_method = node.op == "call_method" and re.fullmatch(r"[a-z]\w*[^_]_", str(node.target))
        part: Any = node.args[0] if is_method or node.target in _AUGMENTED else None
        if getattr(part, "target", None) is not operator.getitem or not isinstance(value_of(part.args[0]), Tensor):
            continue
        whole, index = part.args
        if tensors_in([value_of(other) for other in part.all_input_nodes[1:]]):  # The index could change in between.
            continue
        if whole.op == "placeholder" or not storages_of(part) & storages_of(whole):
            continue
        with graph.inserting_before(node):
            method = node.target if is_method else f"__{node.target.__name__}__"
            update = graph.call_function(update_part, (whole, index, method, *node.args[1:]), node.kwargs)
            again = graph.call_function(operator.getitem, (whole, index))
        update.meta, again.meta = node.meta | {"name": method}, dict(part.meta)
        set_value(update, None)
        node.replace_all_uses_with(again)
        graph.erase_node(node)


def drop_unused(graph: fx.Graph, operations: dict[fx.Node, Operation]) -> None:
    for node, operation in reversed(list(operations.items())):
        if not node.users and operation.role in (Role.FREE, Role.ROW) and not operation.updates:
            graph.erase_node(node)
            del operations[node]


def unite_storages(operations: dict[fx.Node, Operation]) -> None:
    """An operation may return its argument where Dynamo takes it for a copy, as a dropout that is switched off does.

    So any whose result could be its first argument is taken to share that memory, unless the tracer knows better.
    """
    united: dict[Any, Any] = {}
    for node, operation in operations.items():
        node.meta["united"] = united
        is_unknown = operation.role in (Role.FIXED, Role.BARRIER) and (
            name_of(node) == "einsum" or not (is_product(node) or name_of(node) == "sort")
        )
        if node.op.startswith("call") and node.all_input_nodes and (operation.role is Role.FREE or is_unknown):
            source = node.all_input_nodes[0]
            kinds = [{(x.dtype, symbol_of(x.numel())) for x in tensors_in(value_of(n))} for n in (node, source)]
            if kinds[0] & kinds[1]:
                own, given = storages_of(node), storages_of(source)
                united |= dict(zip(own - given, given))


def visible_storages(operations: dict[fx.Node, Operation]) -> set[Any]:
    """The memory that code outside the graph can reach, to change it or to observe its gradient."""
    nodes = [node for node in operations if node.op in ("placeholder", "get_attr")]
    nodes += [x for node, found in operations.items() if found.role is Role.BARRIER for x in node.all_input_nodes]
    return {storage for node in nodes for storage in storages_of(node)}


def pin_views(operations: dict[fx.Node, Operation]) -> None:
    """A view is made when it is first needed. Beyond a barrier, the grad mode or its base's shape may be another.

    A view whose gradient can be observed must exist before its users, or theirs would go round it.
    """
    stretch, barriers = {}, 0
    for node, operation in operations.items():
        stretch[node] = barriers
        barriers += operation.role is Role.BARRIER
    for node, operation in operations.items():
        if operation.role is Role.FREE and storages_of(node):
            is_tracked = any(x.requires_grad for x in tensors_in(value_of(node)))
            is_observed = (
                is_tracked and len(node.users) > 1 and any(operations[u].role is Role.BARRIER for u in node.users)
            )
            if is_observed or any(stretch[user] > stretch[node] for user in node.users):
                operations[node] = Operation(Role.FIXED)


def redirect_updates(operations: dict[fx.Node, Operation]) -> None:
    """Let later readers of a tensor that is changed in place read the node that changes it.

    A subgraph can then compute a new tensor instead. That isn't so if the caller, or a view, could see the old one.
    """
    order = {node: position for position, node in enumerate(operations)}
    holders: dict[Any, list[fx.Node]] = {}
    switch = (
        -1
    )  # The last change of a mode, such as the grad mode. A new tensor would lack the history of one from before it.
    for node, operation in operations.items():
        switch = order[node] if operation.is_switch(node) else switch
        if operation.updates:
            target: Any = node.args[0]
            aliases = [alias for storage in storages_of(target) for alias in holders.get(storage, ())]
            is_seen = any(order[user] > order[node] for alias in aliases if alias is not target for user in alias.users)
            is_seen |= any(map(_may_overlap, tensors_in(value_of(target))))
            if is_seen or any(alias.op in ("placeholder", "get_attr") or order[alias] < switch for alias in aliases):
                operations[node] = Operation(
                    Role.BARRIER, "it changes an argument or a view in place; make a new tensor instead", 1
                )
            else:
                _replace(target, node, keep=lambda user: order[user] <= order[node])  # noqa: B023
                set_value(node, value_of(target))
        for storage in storages_of(node):
            holders.setdefault(storage, []).append(node)


def _may_overlap(tensor: Tensor) -> bool:
    """Whether several of its elements may share memory, as after `expand` or `unfold`."""
    span = 1
    for stride, size in sorted(zip(map(example_value, tensor.stride()), map(example_value, tensor.shape))):
        if size > 1 and stride < span:
            return True
        span += stride * max(size - 1, 0)
    return False

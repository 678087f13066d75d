"""How eager PyTorch lays out each tensor of a captured graph, and putting a tensor back into that layout.

Its choice can turn on the device, and on the stride of an axis of size 1. Fake tensors don't always get that right. So
each operation that has no effect is run by itself, on zeros of this call's sizes.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ..graph.expr import Order
from ..graph.strides import memory_order
from ..graph.tree import map_leaves, tensors_in
from ..internals import pytorch
from ..internals.dynamo import set_value, value_of
from ..tracing.arguments import example_value
from ..tracing.memory_format import exact_order, may_be_channels_last
from .roles import Operation, Role, adopted, example, is_known, is_ordinary, name_of, symbol_of

COPIES_BY_LAYOUT = ("reshape", "reshape_as", "flatten", "contiguous")
_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "unflatten")


def eager_orders(operations: Mapping[fx.Node, Operation]) -> dict[fx.Node, Order]:
    found, answers = dict[fx.Node, Any](), dict[Any, Any]()
    for node, operation in operations.items():
        found[node] = map_leaves(_outline, value_of(node))
        if not (node.all_input_nodes and tensors_in(value_of(node))):
            continue
        call: Any = fx.node.map_arg((node.args, node.kwargs), found.__getitem__)
        (args, kwargs), first = call, node.all_input_nodes[0]
        if node.target is operator.getitem and isinstance(args[0], tuple | list):
            found[node] = args[0][args[1]]
        elif operation.updates:
            found[node] = found[first]
        elif operation.role is not Role.BARRIER and is_known(node) and not tensors_in([args, kwargs]):
            if (key := (node.target, repr([args, kwargs]))) not in answers:
                answers[key] = _tried(node, args, kwargs, may_draw=operation.role is Role.FIXED)
            # One that can't run, such as dropout, keeps its input's layout if it does so for fake tensors.
            is_alike = found[node] == map_leaves(_outline, value_of(first))
            found[node] = answers[key] or found[first if is_alike else node]
        if name_of(node) in _RESHAPES and isinstance(x := found[node], _Outline) and x.may_be_channels_last:
            bool(value_of(node).shape[0] == 1)  # Dynamo guards this, as a reshape gives a batch of one another stride.
    return {node: _order(x, value_of(node)) for node, x in found.items() if isinstance(x, _Outline)}


def _order(eager: _Outline, fake: Tensor) -> Order:
    """Later layouts can depend on where an image's axes of size 1 lie, if those are sure to stay so."""
    ones = [symbol_of(size) for size, value in zip(fake.shape, eager.shape) if value == 1]
    is_exact = eager.may_be_channels_last and all(eager.strides) and all(size == 1 for size in ones)
    return (exact_order if is_exact else memory_order)(eager.shape, eager.strides)


def put_back(node: fx.Node, eager: Tensor, order: Order) -> None:
    """From now on, the node's users read a copy that lies in memory as `eager` does, in this `order`."""
    users, add = list(node.users), adder(node)
    # `contiguous` would leave the strides of axes of size 1 as they are.
    method = "clone" if name_of(node) in COPIES_BY_LAYOUT or order[0] else "contiguous"
    with node.graph.inserting_before(node.next):
        is_plain = order == tuple(range(eager.ndim))
        result = add(method, node if is_plain else add("permute", node, order), memory_format=torch.contiguous_format)
        result = result if is_plain else add("permute", result, tuple(map(order.index, range(eager.ndim))))
    for user in users:
        user.replace_input_with(node, result)
    set_value(result, eager)
    result.meta["takes_any_layout"] = True  # It is spelled out, and the fake's may be wrong.


def adder(origin: fx.Node) -> Callable[..., fx.Node]:
    """A function that adds the call of a method to the graph, at the place in the model of `origin`."""
    return lambda method, *args, **kwargs: adopted(origin.graph.call_method(method, args, kwargs), origin)


@dataclass(frozen=True)
class _Outline:
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def may_be_channels_last(self) -> bool:
        return may_be_channels_last(self.shape, self.strides)

    @property
    def span(self) -> int:
        return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides))


def _outline(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return example(value)
    if not is_ordinary(value):
        return value
    shape, strides = (tuple(map(example_value, sizes)) for sizes in (value.shape, value.stride()))
    return _Outline(shape, strides, value.dtype, value.device)


def _tried(node: fx.Node, args: Any, kwargs: Any, *, may_draw: bool) -> Any:
    """The results' outlines. None if it would draw random numbers, if there is no memory, or if zeros won't do."""

    def zeros(x: Any) -> Any:
        if not isinstance(x, _Outline):
            return x
        if len(shared.get((x.dtype, x.device), ())) < x.span:
            shared[x.dtype, x.device] = torch.zeros(x.span, dtype=x.dtype, device=x.device)
        return shared[x.dtype, x.device].as_strided(x.shape, x.strides)

    def refuse_draws(facts: pytorch.OperatorFacts) -> None:
        if facts.is_random:
            raise RuntimeError("it draws random numbers")

    shared: dict[Any, Tensor] = {}  # The slices of one tensor would otherwise take its memory each.
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    with contextlib.suppress(RuntimeError, IndexError, ValueError), torch.no_grad():
        args, kwargs = map_leaves(zeros, (args, kwargs))
        with pytorch.watching_operators(refuse_draws) if may_draw else contextlib.nullcontext():
            return map_leaves(_outline, function(*args, **kwargs))
    return None

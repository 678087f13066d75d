"""How eager PyTorch lays out each tensor of a captured graph.

Its choice can turn on the device, and on the stride of an axis of size 1. Fake tensors don't always get that right. So
each harmless operation is run by itself, on zeros of this call's sizes.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from ..graph.expr import Order
from ..graph.strides import memory_order
from ..graph.tree import map_leaves, tensors_in
from ..internals.dynamo import value_of
from ..tracing.arguments import example_value
from .roles import Operation, Role, example, is_known, is_ordinary, name_of


def eager_orders(operations: Mapping[fx.Node, Operation], harmless: re.Pattern[str]) -> dict[fx.Node, Order]:
    """`harmless` matches the names of those that may run, beside views and row operations."""
    blanks, answers = dict[fx.Node, Any](), dict[Any, Any]()
    for node, operation in operations.items():
        blanks[node] = map_leaves(_blank, value_of(node))
        if not (node.all_input_nodes and tensors_in(value_of(node))):
            continue
        call, first = fx.node.map_arg((node.args, node.kwargs), blanks.__getitem__), node.all_input_nodes[0]
        may_run = operation.role in (Role.ROW, Role.FREE) or harmless.fullmatch(name_of(node))
        if may_run and is_known(node) and not tensors_in(call):
            if (key := (node.target, repr(call))) not in answers:
                answers[key] = _tried(node, call)
            blanks[node] = answers[key] or blanks[node]
        elif repr(blanks[node]) == repr(map_leaves(_blank, value_of(first))):  # As dropout does, it keeps the layout.
            blanks[node] = blanks[first]
    return {node: memory_order(x.shape, x.strides) for node, x in blanks.items() if isinstance(x, _Blank)}


class _Blank:
    """All of a tensor but its values."""

    def __init__(self, x: Tensor) -> None:
        self.shape, self.strides = (list(map(example_value, each)) for each in (x.shape, x.stride()))
        self.dtype, self.device = x.dtype, x.device

    def __repr__(self) -> str:
        return repr(vars(self))

    def zeros(self) -> Tensor:
        x = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        x.untyped_storage().fill_(0)
        return x


def _blank(value: Any) -> Any:
    return example(value) if not isinstance(value, Tensor) else _Blank(value) if is_ordinary(value) else value


def _tried(node: fx.Node, call: Any) -> Any:
    """The results' blanks. None if there is no memory for them, or if zeros won't do, as for a divisor."""
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    with contextlib.suppress(RuntimeError), torch.no_grad():
        args, kwargs = map_leaves(lambda x: x.zeros() if isinstance(x, _Blank) else x, call)
        return map_leaves(_blank, function(*args, **kwargs))
    return None

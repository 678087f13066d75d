"""Calling a function or a model so that the call leaves no trace."""

from __future__ import annotations

import contextlib
import copy
import types
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.tree import map_leaves


class _Detaching(torch.overrides.TorchFunctionMode):
    """`deepcopy` refuses tensors that have a history, as a cache holds after a call outside `no_grad`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[1].setdefault(
                id(args[0]), copy.deepcopy(args[1].setdefault(object(), args[0].detach()), args[1])
            )
        return function(*args, **(kwargs or {}))


def copied(arguments: Any) -> Any:
    """A deep copy keeps strides, alignment, which tensors share memory, and which require a gradient."""
    memo: dict[Any, Any] = {}

    def copy_of(leaf: Any) -> Any:
        if callable(leaf) or isinstance(leaf, types.ModuleType):
            return leaf
        result = copy.deepcopy(leaf, memo)
        return result.requires_grad_() if isinstance(leaf, Tensor) and leaf.requires_grad else result

    with _Detaching():
        return map_leaves(copy_of, arguments)


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Afterwards the model has the buffers and attributes that it had before, and so has the random state."""
    tables = [table for module in model.modules() for table in (vars(module), *vars(module).values())]
    contents = [(table, table.copy()) for table in tables if type(table) in (dict, OrderedDict, list)]
    buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers() if not buffer.is_meta]
    try:
        with torch.random.fork_rng({parameter.device for parameter in model.parameters() if parameter.is_cuda}):
            yield
    finally:
        for table, before in contents:
            if isinstance(table, list):
                table[:] = before
            else:
                for key in table.keys() - before.keys():
                    del table[key]
                table.update(before)
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.data.copy_(before)

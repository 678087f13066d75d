"""Tensors made from nothing: constants and ranges."""

from __future__ import annotations

from typing import Any

import torch

from ..graph import expr, sizes
from ..graph.chain import Node, Shape, UnsupportedError
from .arithmetic import add, mul
from .casts import as_node, cast, result_type
from .step import Step, expand, spells, varargs
from .views import stack

for _name in ("buffer", "number", "iota"):
    Step(_name)
empty = Step("empty")


def _full(shape: Shape, value: Any, dtype: torch.dtype) -> Node:
    return Node(empty.name, (), shape, dtype) if value is None else expand(as_node(value, dtype), shape)


def _spell_constant(name: str, value: int | None) -> None:
    @spells(f"torch.{name}")
    def make(*args: Any, size: Any = None, dtype: torch.dtype | None = None) -> Node:
        return _full(varargs(args or [size]), value, dtype or torch.get_default_dtype())

    spells(f"new_{name}")(lambda x, *size, dtype=None: make(*size, dtype=dtype or x.dtype))
    spells(f"{name}_like")(lambda x, *, dtype=None: make(x.shape, dtype=dtype or x.dtype))


_spell_constant("empty", None)
_spell_constant("zeros", 0)
_spell_constant("ones", 1)
spells("full")(lambda size, fill_value, *, dtype=None: _full(tuple(size), fill_value, dtype or result_type(fill_value)))
spells("new_full")(lambda x, size, fill_value, *, dtype=None: _full(tuple(size), fill_value, dtype or x.dtype))
spells("full_like")(lambda x, fill_value, *, dtype=None: _full(x.shape, fill_value, dtype or x.dtype))


@spells("torch.tensor", "torch.scalar_tensor")
def _tensor(data: Any, *, dtype: torch.dtype | None = None) -> Node:
    if isinstance(data, Node):
        raise UnsupportedError("a tensor as data")
    if isinstance(data, list | tuple):
        return stack([_tensor(item, dtype=dtype) for item in data])
    return as_node(data, dtype or result_type(data))


@spells("arange")
def _arange(*args: Any, dtype: torch.dtype | None = None) -> Node:
    start, stop, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
    known = sizes.current()
    if any(map(expr.is_float, args)) or known.read(step) < 1:
        raise UnsupportedError("a range that isn't of rising integers")
    count = expr.ceil_divide(expr.apply("sub", stop, start), known.read(step))
    if not known.holds("le", 0, count):
        raise RuntimeError(f"the range from {known.hint(start)} to {known.hint(stop)} runs backwards")
    index = Node("iota", (), (count,), torch.int64, (0,))
    index = index if (start, step) == (0, 1) else add(mul(index, step), start)
    return cast(index, dtype or torch.int64)

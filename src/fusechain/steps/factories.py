"""Tensors made from nothing: constants and ranges."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..graph import expr, sizes
from ..graph.errors import UnsupportedError
from ..graph.nodes import Empty, Node, expand, iota
from .arithmetic import add, mul
from .casts import as_node, cast, clone, placed, result_type
from .registry import decomposes, traceable, varargs
from .views import stack


def _full(size: Any, fill_value: Any, *, dtype: torch.dtype | None = None, on_host: bool = False) -> Node:
    shape, dtype = tuple(size), dtype or result_type(fill_value)
    if fill_value is None:
        return Empty((), shape, dtype)
    value = as_node(fill_value, dtype)
    if not isinstance(fill_value, Node):
        value = placed(value, on_host and torch.get_default_device().type == "cpu")
    return expand(value, shape)


def _full_like(x: Node, fill_value: Any, *, dtype: Any = None, memory_format: Any = None) -> Node:
    result = _full(x.shape, fill_value, dtype=dtype or x.dtype)
    return result if memory_format in (None, torch.preserve_format) else clone(result, memory_format=memory_format)


def _decompose_constant(name: str, value: int | None) -> None:
    @decomposes(f"torch.{name}")
    def make(*args: Any, size: Any = None, dtype: torch.dtype | None = None, on_host: bool = False) -> Node:
        return _full(varargs(args or [size]), value, dtype=dtype or torch.get_default_dtype(), on_host=on_host)

    decomposes(f"new_{name}", kind="factory", probe=False)(
        lambda x, *size, dtype=None: make(*size, dtype=dtype or x.dtype)
    )
    decomposes(f"{name}_like", kind="factory")(functools.partial(_full_like, fill_value=value))


_decompose_constant("empty", None)
_decompose_constant("zeros", 0)
_decompose_constant("ones", 1)
decomposes("full", probe=False)(_full)
decomposes("new_full", kind="factory", probe=False)(
    lambda x, size, fill_value, *, dtype=None: _full(size, fill_value, dtype=dtype or x.dtype)
)
decomposes("full_like", kind="factory")(_full_like)


@traceable
def to_fill(like: torch.Tensor, *size: int) -> torch.Tensor:
    """``like.new_empty(size)``, for indexed writes. On the PyTorch path those read it too, so there it is zeros."""
    return like.new_zeros(size, dtype=torch.uint8 if like.itemsize == 1 else like.dtype).view(like.dtype)


decomposes(to_fill, kind="factory", probe=False)(lambda like, *size: _full(size, None, dtype=like.dtype))


@decomposes("torch.tensor", "torch.scalar_tensor")
def _tensor(data: Any, *, dtype: torch.dtype | None = None, on_host: bool = False) -> Node:
    if isinstance(data, Node):
        raise UnsupportedError("a tensor as data")
    if isinstance(data, list | tuple) and not data:
        return _full((0,), 0.0, dtype=dtype)
    if isinstance(data, list | tuple):
        return stack([_tensor(item, dtype=dtype, on_host=on_host) for item in data])
    return _full((), data, dtype=dtype, on_host=on_host)


decomposes("new_tensor", kind="factory", probe=False)(
    lambda x, data, *, dtype=None: _tensor(data, dtype=dtype or x.dtype)
)


@decomposes("arange")
def _arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: torch.dtype | None = None) -> Node:
    start, stop = (0, start) if end is None else (start, end)
    known = sizes.current()
    if any(map(expr.is_float, (start, stop, step))) or known.read(step) < 1:
        raise UnsupportedError("a range that isn't of rising integers")
    count = expr.ceil_divide(expr.apply("sub", stop, start), known.read(step))
    if not known.holds("le", 0, count):
        raise RuntimeError(f"the range from {known.hint(start)} to {known.hint(stop)} runs backwards")
    index: Node = iota((count,), 0)
    index = index if (start, step) == (0, 1) else add(mul(index, step), start)
    return cast(index, dtype or torch.int64)

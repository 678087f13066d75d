"""Checks on operands. They are part of each function, so every device gives the same errors."""

from __future__ import annotations

import torch
from torch import Tensor

from ..steps.registry import keep_for_backward

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def floats(name: str, tensor: Tensor) -> Tensor:
    """The operand in fp32."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {tensor.__class__.__name__}, but must be a tensor")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} is {tensor.dtype}, but must be bfloat16, float16 or float32")
    keep_for_backward(tensor)
    return tensor.float()


def rows(name: str, tensor: Tensor, axes: int = 1) -> Tensor:
    """The operand in fp32, with at least `axes` axes."""
    values = floats(name, tensor)
    if values.ndim < axes:
        raise ValueError(f"{name} has shape {list(values.shape)}, but needs at least {axes} axes")
    return values


def per_column(name: str, vector: Tensor, x: Tensor, of: str = "x") -> Tensor:
    """The operand in fp32, with one value for each column of `x`."""
    values = floats(name, vector)
    if values.ndim != 1:
        raise ValueError(f"{name} has shape {list(values.shape)}, but must be [{x.shape[-1]}], as {of} has columns")
    if values.shape[0] != x.shape[-1]:
        raise ValueError(f"{name} has {values.shape[0]} values, but {of} has {x.shape[-1]} columns")
    return values


def like(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """The operand in fp32, with the shape of `x`."""
    values = floats(name, tensor)
    if values.shape != x.shape:
        raise ValueError(f"{name} has shape {list(values.shape)}, but x has {list(x.shape)}")
    return values


def fits(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether `tensor` broadcasts to `shape`. Comparing sizes with 1 would give a batch of one its own trace."""
    try:
        tensor.expand(shape)
    except RuntimeError:
        return False
    return True


def broadcast(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """The operand in fp32, with a shape that broadcasts to that of `x`."""
    values = floats(name, tensor)
    if not fits(values, x.shape):
        raise ValueError(f"{name} has shape {list(values.shape)}, which doesn't broadcast to x's {list(x.shape)}")
    return values


def indexes(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """The operand on the device of `x`. As in PyTorch, it may come from the host."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        found = tensor.dtype if isinstance(tensor, Tensor) else f"a {tensor.__class__.__name__}"
        raise TypeError(f"{name} is {found}, but must be a tensor of int32 or int64")
    keep_for_backward(tensor)
    return tensor.to(x.device)


def as_output(y: Tensor, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    """The fp32 result in `out_dtype`, by default that of `x`."""
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {out_dtype}, but must be bfloat16, float16 or float32; quant= takes the others")
    return y.to(out_dtype or x.dtype)

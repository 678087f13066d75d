"""The activations of feed-forward blocks."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.fuse import fuse
from . import checks
from .formats import Format
from .quantization import finish


def _gate_and_up(x: Tensor, up: Tensor | None, interleaved: bool) -> tuple[Tensor, Tensor]:
    row = checks.rows("x", x)
    if up is not None:
        if interleaved:
            raise ValueError("interleaved says how x holds both halves, but up is given; pass one or the other")
        return row, checks.like("up", up, x)
    half = row.shape[-1] // 2
    if row.shape[-1] % 2:
        raise ValueError(f"x has {row.shape[-1]} columns, but without up it holds two halves and needs an even number")
    return (row[..., ::2], row[..., 1::2]) if interleaved else (row[..., :half], row[..., half:])


def _gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")
    return F.gelu(x, approximate=approximate)


@fuse
def swiglu(
    x: Tensor,
    up: Tensor | None = None,
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> Any:
    """``g · sigmoid(alpha · g) · (u + up_offset)``. `limit` caps `g` above, and `u` on both sides.

    Without `up`, `g` and `u` are the halves of `x`, or its even and odd columns if `interleaved`.
    """
    g, u = _gate_and_up(x, up, interleaved)
    if limit is not None:
        if not limit >= 0:
            raise ValueError(f"limit is {limit}, but must not be negative")
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    return finish(g * torch.sigmoid(alpha * g) * (u + up_offset), x, out_dtype, quant, quant_scale)


@fuse
def geglu(
    x: Tensor,
    up: Tensor | None = None,
    *,
    approximate: str = "none",
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> Any:
    """``gelu(g) · u``, with `g` and `u` as in `swiglu`."""
    g, u = _gate_and_up(x, up, interleaved)
    return finish(_gelu(g, approximate) * u, x, out_dtype, quant, quant_scale)


@fuse
def bias_gelu(
    x: Tensor,
    bias: Tensor,
    *,
    approximate: str = "none",
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> Any:
    """``gelu(x + bias)``."""
    y = _gelu(checks.rows("x", x) + checks.per_column("bias", bias, x), approximate)
    return finish(y, x, out_dtype, quant, quant_scale)


@fuse
def squared_relu(
    x: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> Any:
    """``relu(x)²``."""
    return finish(checks.rows("x", x).relu().square(), x, out_dtype, quant, quant_scale)

"""Norms along the last axis, and over groups of channels."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.fuse import fuse
from . import checks
from .formats import Format
from .quantization import finish
from .segments import Segments, per_run, run_of_each_row


def unit_rms(row: Tensor, eps: float, group_size: int | None = None) -> Tensor:
    if group_size is None:
        return row * torch.rsqrt(row.square().mean(-1, keepdim=True) + eps)
    if group_size < 1 or row.shape[-1] % group_size:
        raise ValueError(f"group_size is {group_size}, but must divide x's {row.shape[-1]} columns")
    return unit_rms(row.unflatten(-1, (row.shape[-1] // group_size, group_size)), eps).flatten(-2)


def standardized(row: Tensor, eps: float) -> Tensor:
    return F.layer_norm(row, row.shape[-1:], eps=eps)


def affine(
    y: Tensor, weight: Tensor | None, bias: Tensor | None, weight_offset: float, segments: Segments | None = None
) -> Tensor:
    run = None if segments is None else run_of_each_row(segments, y)

    def columns(name: str, values: Tensor) -> Tensor:
        if segments is None or run is None:
            return checks.per_column(name, values, y)
        return per_run(name, values, run, len(segments), y)

    if weight is None:
        return y if bias is None else y + columns("bias", bias)
    gain = columns("weight", weight) + weight_offset
    return y * gain if bias is None else torch.addcmul(columns("bias", bias), y, gain)


@fuse
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    segments: Segments | None = None,
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> Any:
    """``x · rsqrt(mean(x²) + eps) · (weight + weight_offset) + bias``.

    `weight_offset` is added in fp32. To add 1 in the weight's dtype, pass ``weight + 1`` inside a fused function.
    `segments` gives runs of rows their own weight and bias; `group_size` takes the mean over groups of columns.
    """
    y = affine(unit_rms(checks.rows("x", x), eps, group_size), weight, bias, weight_offset, segments)
    return finish(y, x, out_dtype, quant, quant_scale)


@fuse
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    segments: Segments | None = None,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> Any:
    """`rms_norm` of ``x − mean(x)``."""
    y = affine(standardized(checks.rows("x", x), eps), weight, bias, weight_offset, segments)
    return finish(y, x, out_dtype, quant, quant_scale)


@fuse
def l2_norm(
    x: Tensor,
    *,
    eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> Any:
    """Scale each row to unit length: ``x · rsqrt(Σx² + eps)``."""
    row = checks.rows("x", x)
    return finish(row * torch.rsqrt(row.square().sum(-1, keepdim=True) + eps), x, out_dtype, quant, quant_scale)


@fuse
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    gate_first: bool = False,
    weight_offset: float = 0.0,
    group_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> Any:
    """``rms_norm(x) · silu(gate)``, or with `gate_first`, ``rms_norm(x · silu(gate))``."""
    row = checks.rows("x", x)
    opening = F.silu(checks.like("gate", gate, x))
    y = affine(unit_rms(row * opening if gate_first else row, eps, group_size), weight, None, weight_offset)
    return finish(y if gate_first else y * opening, x, out_dtype, quant, quant_scale)


@fuse
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.group_norm` for ``[batch, channels, …]``, in fp32. The result lies in memory as `x` does."""
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"x has shape {list(x.shape)}, but needs channels along axis 1 that {groups} groups divide")

    def per_channel(name: str, table: Tensor | None) -> Tensor | None:
        if table is not None and table.shape != x.shape[1:2]:
            raise ValueError(f"{name} has shape {list(table.shape)}, but x has {x.shape[1]} channels")
        return None if table is None else checks.floats(name, table)

    y = torch.group_norm(checks.floats("x", x), groups, per_channel("weight", weight), per_channel("bias", bias), eps)
    y = checks.as_output(y, x, out_dtype)
    return torch.empty_like(x, dtype=y.dtype).copy_(y)

"""Residual adds, alone and before a norm. The norm sees the rounded sum, as it does in the unfused model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.fuse import fuse
from . import checks
from .formats import Format
from .norms import layer_norm, rms_norm
from .quantization import finish
from .segments import Segments

Residual = Tensor | Sequence[Tensor] | None


@fuse
def add_residual(
    x: Tensor,
    residual: Residual = None,
    *,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``alpha · x + input_bias + residual``, in the dtype of the first residual. There may be a tuple of them."""
    h = checks.rows("x", x)
    # Unscaled, x shares the residual's gradient, which saves the backward a store.
    if not (torch.is_grad_enabled() and h.requires_grad and alpha == 1):
        h = h * alpha
    if input_bias is not None:
        h = h + checks.per_column("input_bias", input_bias, x)
    residuals: Any = () if residual is None else residual if isinstance(residual, list | tuple) else (residual,)
    for term in residuals:
        h = h + checks.like("residual", term, x)
    return checks.as_output(h, residuals[0] if residuals else x, out_dtype)


def _both(
    y: Tensor, h: Tensor, x: Tensor, post_norm: bool, out_dtype: torch.dtype | None, *quant: Any
) -> tuple[Any, Tensor]:
    result = finish(y, x, out_dtype, *quant)
    if not post_norm:
        return result, h
    return result, result if isinstance(result, Tensor) else checks.as_output(y, x, out_dtype)


@fuse
def add_rms_norm(
    x: Tensor,
    residual: Residual,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    post_norm: bool = False,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    segments: Segments | None = None,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> tuple[Any, Tensor]:
    """``(rms_norm(h), h)`` for ``h = add_residual(x, residual)``. With `post_norm`, ``h`` gives way to the norm."""
    h = add_residual(x, residual, input_bias=input_bias, alpha=alpha)
    y = rms_norm(h, weight, bias, eps=eps, weight_offset=weight_offset, segments=segments, out_dtype=torch.float32)
    return _both(y, h, x, post_norm, out_dtype, quant, quant_scale)


@fuse
def add_layer_norm(
    x: Tensor,
    residual: Residual,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    post_norm: bool = False,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    segments: Segments | None = None,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> tuple[Any, Tensor]:
    """`add_rms_norm` with `layer_norm`."""
    h = add_residual(x, residual, input_bias=input_bias, alpha=alpha)
    y = layer_norm(h, weight, bias, eps=eps, weight_offset=weight_offset, segments=segments, out_dtype=torch.float32)
    return _both(y, h, x, post_norm, out_dtype, quant, quant_scale)


@fuse
def sandwich_rms_norm(
    x: Tensor,
    residual: Tensor,
    post_weight: Tensor | None,
    pre_weight: Tensor | None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> tuple[Any, Tensor]:
    """Gemma's two norms: ``(rms_norm(h, pre_weight), h)`` for ``h = residual + rms_norm(x, post_weight)``.

    Each of the three operations rounds its result.
    """
    h = add_residual(rms_norm(x, post_weight, eps=eps, weight_offset=weight_offset), residual)
    y = rms_norm(h, pre_weight, eps=eps, weight_offset=weight_offset, out_dtype=torch.float32)
    return finish(y, x, out_dtype, quant, quant_scale), h

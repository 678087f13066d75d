"""The adaptive norms of diffusion transformers. `gate`, `scale` and `shift` broadcast: per sample, frame or token."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..runtime.fuse import fuse
from . import checks
from .formats import Format
from .norms import standardized, unit_rms
from .quantization import finish


def _modulated(y: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    gain = 1 + checks.broadcast("scale", scale, y)
    return torch.addcmul(checks.broadcast("shift", shift, y), y, gain)


def _gated_sum(x: Tensor, residual: Tensor, gate: Tensor) -> Tensor:
    update = checks.rows("x", x) * checks.broadcast("gate", gate, x)
    return (checks.like("residual", residual, x) + update).to(residual.dtype)


@fuse
def ada_layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> Any:
    """``layer_norm(x) · (1 + scale) + shift``."""
    return finish(_modulated(standardized(checks.rows("x", x), eps), scale, shift), x, out_dtype, quant, quant_scale)


@fuse
def ada_rms_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> Any:
    """``rms_norm(x) · (1 + scale) + shift``."""
    return finish(_modulated(unit_rms(checks.rows("x", x), eps), scale, shift), x, out_dtype, quant, quant_scale)


@fuse
def add_ada_layer_norm(
    x: Tensor,
    residual: Tensor,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> tuple[Any, Tensor]:
    """``(ada_layer_norm(h), h)`` for ``h = residual + x · gate``, rounded to the residual's dtype."""
    h = _gated_sum(x, residual, gate)
    return ada_layer_norm(
        h, scale, shift, eps=eps, out_dtype=out_dtype or x.dtype, quant=quant, quant_scale=quant_scale
    ), h


@fuse
def add_ada_rms_norm(
    x: Tensor,
    residual: Tensor,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
    quant: Format | None = None,
    quant_scale: Tensor | float | None = None,
) -> tuple[Any, Tensor]:
    """`add_ada_layer_norm` with `ada_rms_norm`."""
    h = _gated_sum(x, residual, gate)
    return ada_rms_norm(
        h, scale, shift, eps=eps, out_dtype=out_dtype or x.dtype, quant=quant, quant_scale=quant_scale
    ), h

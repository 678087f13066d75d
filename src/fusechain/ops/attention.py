"""What comes before attention: per-head norms, RoPE, and the write to a paged KV cache."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime.fuse import fuse
from ..steps.indexing import write_slots
from ..steps.quantization import saturate, unscale
from ..steps.views import static_axis
from . import checks
from .norms import rms_norm
from .quantization import STATIC, as_scale, single
from .rope import rope


@fuse
def qk_norm_rope(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    **rope_options: Any,
) -> tuple[Tensor, Any]:
    """`rms_norm` of each head, then `rope` with its options. RoPE sees the rounded norm, as in the unfused model."""

    def normed(name: str, x: Tensor, weight: Tensor | None) -> Tensor:
        checks.rows(name, x, 2)
        if weight is not None:
            checks.per_column(f"{name}_weight", weight, x, name)
        return rms_norm(x, weight, eps=eps, weight_offset=weight_offset)

    q, k = normed("q", q, q_weight), None if k is None else normed("k", k, k_weight)
    return rope(q, k, cos, sin, **rope_options)


def _for_each_head(scale: Tensor, heads: int) -> Tensor:
    if scale.numel() == 1:
        return single(scale)
    if scale.shape not in ((heads,), (heads, 1)):
        raise ValueError(
            f"the scale has shape {list(scale.shape)}, but must hold one value, or one for each of {heads} heads"
        )
    return checks.floats("the scale", scale).detach().reshape(heads, 1)


@fuse
def write_cache(cache: Tensor, slots: Tensor, x: Tensor, *, scale: Tensor | float | None = None) -> None:
    """``cache[slots] = x``, where slots count through all pages, and one that is out of range, such as −1, is skipped.

    `x` is ``[..., heads, D]`` and `cache` is ``[slots, heads, D]`` or ``[pages, page size, heads, D]``.
    A cache of fp8 or int8 holds ``x / scale``, saturated. The scale is one value, or one for each head.
    """
    values = checks.rows("x", x, 2)
    if not isinstance(cache, Tensor) or cache.dtype not in (*STATIC, torch.float32):
        raise TypeError("cache must be a tensor of bfloat16, float16, float32, an fp8 dtype or int8")
    if cache.ndim not in (3, 4) or cache.shape[-2:] != x.shape[-2:]:
        raise ValueError(f"cache has shape {list(cache.shape)}, but needs one or two axes before {list(x.shape[-2:])}")
    slots = checks.indexes("slots", slots, x)
    if slots.shape != x.shape[:-2]:
        raise ValueError(f"slots has shape {list(slots.shape)}, but the tokens have {list(x.shape[:-2])}")
    if torch.is_grad_enabled() and (x.requires_grad or cache.requires_grad):
        raise RuntimeError("a cache can't be written while a gradient is required; use torch.no_grad()")
    if scale is not None or cache.dtype.itemsize == 1:
        scale = as_scale(1.0 if scale is None else scale, x)
        values = saturate(unscale(values, _for_each_head(scale, x.shape[-2])), cache.dtype)
    write_slots(cache, slots, static_axis(values, -2).to(cache.dtype), slot_axes=cache.ndim - 2)


@fuse
def qk_norm_rope_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    **options: Any,
) -> Tensor:
    """`qk_norm_rope` with its options, then `write_cache` of k and v. Returns q, NaN if its slot is too large."""
    q, k = qk_norm_rope(q, k, q_weight, k_weight, cos, sin, eps=eps, weight_offset=weight_offset, **options)
    axis = options.get("heads_axis", -2)
    write_cache(k_cache, slots, k.movedim(axis, -2), scale=k_scale)
    write_cache(v_cache, slots, v.movedim(axis, -2), scale=v_scale)
    slots = slots.to(q.device)
    lost = (slots >= math.prod(k_cache.shape[:-2])) | (slots >= math.prod(v_cache.shape[:-2]))
    return q.masked_fill(lost[..., None, None].movedim(-2, axis), math.nan)

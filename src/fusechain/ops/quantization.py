"""Quantisation: static, per token and per block."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..graph.errors import UnsupportedError
from ..internals.pytorch import register_pytree
from ..runtime.fuse import fuse
from ..steps.quantization import fp4_codes, largest, refuse_gradient, saturate, unscale
from . import checks, formats
from .formats import BlockFormat, Format, blocks_of, laid_out, row_numbers, tiled_places

FP4 = torch.float4_e2m1fn_x2
DYNAMIC = (torch.int8, *formats.FP8)
STATIC = (*DYNAMIC, torch.float16, torch.bfloat16)


@dataclass(slots=True, eq=False)
class Quantized:
    """``x ≈ values · scale``, times `global_scale` where there is one."""

    values: Tensor
    scale: Tensor
    format: Format
    global_scale: Tensor | None = None

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return dequantize(self, dtype)


register_pytree(
    Quantized,
    ["values", "scale", "global_scale"],
    lambda item: formats.to_text(item.format),
    lambda text, values, scale, global_scale: Quantized(values, scale, formats.from_text(text), global_scale),
)


@fuse
def quantize(
    x: Tensor, format: Format, scale: Tensor | float | None = None, *, smooth: Tensor | None = None
) -> Quantized:
    """``clamp(x · smooth / scale)`` in a narrower format.

    With a dtype, `scale` is one given value, or else ``max(amax, 1e-6) / largest`` of each row. A block format
    has such a scale for each block; NVFP4 also takes a global `scale`.
    """
    source = checks.rows("x", x)
    if smooth is not None:
        source = source * checks.per_column("smooth", smooth, x)
    row = source.detach()
    scale = None if scale is None else as_scale(scale, x)
    if isinstance(format, BlockFormat):
        result = _by_blocks(row, format, scale)
    elif format not in (allowed := DYNAMIC if scale is None else STATIC):
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in allowed)
        given = "without" if scale is None else "with"
        raise TypeError(f"the format is {format}, but {given} a scale it must be a block format or one of {names}")
    elif scale is None:
        scale = _scale(row, largest(format))
        result = Quantized(saturate(unscale(row, scale, bounds=True), format), scale, format)
    else:
        result = Quantized(saturate(unscale(row, single(scale)), format), scale, format)
    if torch.is_grad_enabled() and source.requires_grad:
        # Tiled scales come from indexed writes, which a chain can't read back.
        is_tiled = isinstance(format, BlockFormat) and format.layout == "tiled"
        if not is_tiled:
            result.scale = refuse_gradient(result.scale, source)
        elif result.values.dtype == torch.int8:  # Neither part could stay in autograd's graph.
            raise UnsupportedError("int8 with tiled scales has no gradient: detach the input, or use torch.no_grad()")
        if result.values.dtype in STATIC[1:] or (is_tiled and result.values.dtype == FP4):
            result.values = refuse_gradient(result.values, source)
    return result


def finish(
    y: Tensor, x: Tensor, out_dtype: torch.dtype | None, quant: Format | None, quant_scale: Tensor | float | None
) -> Tensor | Quantized:
    """An operation's fp32 result, quantised or rounded."""
    if quant is not None:
        return quantize(y, quant, quant_scale)
    if quant_scale is not None:
        raise ValueError("quant_scale is given, but quant isn't; name the format too")
    return checks.as_output(y, x, out_dtype)


def as_scale(scale: Tensor | float, x: Tensor) -> Tensor:
    if not isinstance(scale, Tensor):
        return torch.full((), scale, dtype=torch.float32, device=x.device)
    return scale if scale.device == x.device else scale.to(x.device)


def single(scale: Tensor, name: str = "the scale") -> Tensor:
    value = checks.floats(name, scale)
    if value.numel() != 1:
        raise ValueError(f"{name} has shape {list(value.shape)}, but must hold one value")
    return value.detach().reshape(())


def _amax(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True) if x.shape[-1] else x.sum(-1, keepdim=True)


def _scale(x: Tensor, top: float) -> Tensor:
    return unscale(_amax(x).clamp(min=1e-6), top)


def _block_scale(block: Tensor, format: BlockFormat, global_scale: Tensor | None) -> Tensor:
    top = 6.0 if format.dtype == FP4 else largest(format.dtype)
    if format.scale_dtype == torch.float32:
        return _scale(block, top)
    exact = unscale(_amax(block), top)
    if format.scale_dtype == torch.float8_e4m3fn:
        exact = exact if global_scale is None else unscale(exact, global_scale)
        return saturate(exact.clamp(min=2.0**-6), format.scale_dtype)
    # The next power of two up, so that no value saturates. Code 0 is the subnormal 2⁻¹²⁷, and 255 is NaN.
    bits = exact.view(torch.int32)
    exponent = torch.where(bits <= 0x400000, 0, (bits + 0x7FFFFF) >> 23).clamp(max=254)
    return torch.where(exact.isnan(), 255, exponent).to(torch.uint8).view(format.scale_dtype)


def _by_blocks(x: Tensor, format: BlockFormat, given: Tensor | None) -> Quantized:
    if given is not None and format.scale_dtype != torch.float8_e4m3fn:
        raise ValueError("a scale is given, but only NVFP4 takes one; the other block formats compute theirs")
    if format.dtype == FP4 and x.shape[-1] % 2:
        raise ValueError(f"x has {x.shape[-1]} columns, but fp4 packs two to a byte and needs an even number")
    global_scale = None if given is None else single(given)
    values, scales = [], []
    for block in blocks_of(x, format.block):
        scale = _block_scale(block, format, global_scale)
        whole = scale.float() if global_scale is None else scale.float() * global_scale
        if format.dtype == FP4:
            codes = fp4_codes(block, whole)
            values.append((codes[..., ::2] + codes[..., 1::2] * 16).to(torch.uint8))
        elif format.scale_dtype == torch.float8_e8m0fnu:  # The reciprocal of a power of two is exact.
            values.append(saturate(block * (254 - scale.view(torch.uint8)).view(scale.dtype).float(), format.dtype))
        else:
            values.append(saturate(unscale(block, whole, bounds=format.scale_dtype == torch.float32), format.dtype))
        scales.append(scale[..., 0])
    packed = torch.cat([part.flatten(-2) for part in values], -1).view(format.dtype)
    return Quantized(packed, laid_out(torch.cat(scales, -1), format.layout), format, given)


@fuse
def dequantize(quantized: Quantized, dtype: torch.dtype) -> Tensor:
    scale = quantized.scale
    x = _product(quantized.values.detach(), scale.detach(), quantized.format, quantized.global_scale).to(dtype)
    source = scale if scale.requires_grad else quantized.values
    return refuse_gradient(x, source) if torch.is_grad_enabled() and source.requires_grad else x


def _product(values: Tensor, scale: Tensor, format: Format, global_scale: Tensor | None) -> Tensor:
    x = _from_fp4(values.view(torch.uint8)) if values.dtype == FP4 else values.float()
    if not isinstance(format, BlockFormat):
        return x * (scale.float() if scale.ndim == x.ndim else single(scale))
    scale, blocks = scale.float(), blocks_of(x, format.block)
    counts = [block.shape[-2] for block in blocks]
    if format.layout == "tiled":
        scale = scale.flatten()[tiled_places(row_numbers(x), torch.arange(sum(counts), device=x.device), sum(counts))]
    if global_scale is not None:
        scale = scale * single(global_scale)
    parts = [(block * part[..., None]).flatten(-2) for block, part in zip(blocks, scale.split(counts, -1))]
    return torch.cat(parts, -1)


def _from_fp4(packed: Tensor) -> Tensor:
    code = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    size = (code & 7).float()
    size = torch.where(size < 4, size * 0.5, torch.where(size < 7, size - 2, 6.0))
    return torch.where(code < 8, size, -size)

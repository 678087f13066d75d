"""Block-scaled formats and smoothing, at the end of a chain. A size is tokens x width."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusechain as fc

from .. import reference as ref
from ..case import Job
from ..peers import flashinfer, sglang
from ..reference import EPS, FP8
from .core import ADD_RMS_NORM, RMS_NORM, SWIGLU


def block_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scale = ref.quantize(x.unflatten(-1, (-1, 128)), FP8)
    return values.flatten(-2), scale.squeeze(-1)


def add_rms_norm_block_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    h = x + residual
    values, scale = block_fp8(ref.rms_norm(h.float(), weight.float()))
    return values, scale.t().contiguous().t(), h


ADD_RMS_NORM_BLOCK_FP8 = Job(
    "add_rms_norm_block_fp8",
    inputs=ADD_RMS_NORM.inputs,
    reference=add_rms_norm_block_fp8,
    ours=lambda *inputs: partial(fc.add_rms_norm, *inputs, eps=EPS, quant=fc.FP8_BLOCK.with_layout("column")),
    peers=[flashinfer.add_rms_norm_block_fp8],
    out=lambda x, residual, _: (None, residual),
    operations=3,
)

SWIGLU_BLOCK_FP8 = Job(
    "swiglu_block_fp8",
    inputs=SWIGLU.inputs,
    reference=lambda x: block_fp8(ref.swiglu_fp32(x)),
    ours=lambda x: partial(fc.swiglu, x, quant=fc.FP8_BLOCK),
    peers=[sglang.swiglu_block_fp8],
    operations=2,
)


def tiled(scale: Tensor) -> Tensor:
    """Scale bytes as tensor cores read them: padded, in tiles of 128 rows and 4 columns."""
    rows, columns = scale.shape
    padded = F.pad(scale, (0, -columns % 4, 0, -rows % 128))
    return padded.view(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten()


def rms_norm_mxfp8(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = ref.rms_norm(x.float(), weight.float()).unflatten(-1, (-1, 32))
    least_scale = blocks.abs().amax(-1, keepdim=True) / 448
    exponent = (least_scale.view(torch.int32) + 0x7FFFFF) >> 23  # Any mantissa carries, which rounds up.
    values, _ = ref.quantize(blocks, FP8, (exponent << 23).view(torch.float32))
    return values.flatten(-2), tiled(exponent.squeeze(-1).to(torch.uint8))


RMS_NORM_MXFP8 = Job(
    "rms_norm_mxfp8",
    inputs=RMS_NORM.inputs,
    reference=rms_norm_mxfp8,
    ours=lambda x, weight: partial(fc.rms_norm, x, weight, eps=EPS, quant=fc.MXFP8.with_layout("tiled")),
    operations=2,
)


def fp4_codes(x: Tensor) -> Tensor:
    """e2m1 holds 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Count the midpoints passed; a tie goes to the even code."""
    size, codes = x.abs(), (x < 0).to(torch.uint8) * 8
    for code, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes = codes + (size >= midpoint if code % 2 else size > midpoint)
    return codes


def quantize_nvfp4(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, 16))
    scale, _ = ref.quantize(blocks.abs().amax(-1, keepdim=True) / 6, FP8, global_scale)
    codes = fp4_codes(blocks / (scale.float() * global_scale)).flatten(-2)
    return codes[:, ::2] + 16 * codes[:, 1::2], tiled(scale.squeeze(-1).view(torch.uint8))


QUANTIZE_NVFP4 = Job(
    "quantize_nvfp4",
    inputs=lambda draw, *size: (draw(*size), draw.scalar(0.00237)),
    reference=quantize_nvfp4,
    ours=lambda x, global_scale: partial(fc.quantize, x, fc.NVFP4.with_layout("tiled"), global_scale),
)

SMOOTH_INT8 = Job(
    "quantize_smooth_int8",
    inputs=RMS_NORM.inputs,
    reference=lambda x, smooth: ref.quantize(x.float() * smooth, torch.int8),
    ours=lambda x, smooth: partial(fc.quantize, x, torch.int8, smooth=smooth),
    operations=2,
)


def gelu_fp8_plain(x: Tensor) -> tuple[Tensor, Tensor]:
    y = F.gelu(x, approximate="tanh").float()
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 448
    return (y / scale).clamp(-448, 448).to(FP8), scale


@fc.fuse
def gelu_fp8(x: Tensor) -> fc.Quantized:
    return fc.quantize(F.gelu(x, approximate="tanh"), FP8)


GELU_FP8 = Job("gelu_fp8", lambda draw, *size: (draw(*size),), gelu_fp8_plain, partial(partial, gelu_fp8), operations=2)
GELU_FP8_PLAIN = replace(GELU_FP8, name="gelu_fp8_plain", ours=partial(partial, fc.fuse(gelu_fp8_plain)))

CASES = [
    *GELU_FP8.cases(large=[(7800, 8960)]),
    *GELU_FP8_PLAIN.cases(large=[(7800, 8960)]),
    *ADD_RMS_NORM_BLOCK_FP8.cases(small=[(32, 7168)], medium=[(1024, 7168)], large=[(16384, 7168)]),
    *SWIGLU_BLOCK_FP8.cases(large=[(8192, 14336)]),
    *RMS_NORM_MXFP8.cases(large=[(16384, 7168)]),
    *QUANTIZE_NVFP4.cases(large=[(16384, 7168)]),
    *SMOOTH_INT8.cases(large=[(16384, 4096)]),
]

"""Norms, residual norms, SwiGLU, 3D RoPE and quantisation. A size is tokens x width unless its job says more."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusechain as fc

from .. import reference as ref
from ..case import Job
from ..inputs import Draw
from ..peers import fla, flashinfer, liger, quack, sglang
from ..reference import EPS, FP8

RMS_NORM = Job(
    "rms_norm",
    inputs=lambda draw, tokens, width: (draw(tokens, width), draw.near(1, width)),
    reference=ref.rms_norm,
    ours=lambda x, weight: partial(fc.rms_norm, x, weight, eps=EPS),
    peers=[liger.rms_norm, fla.rms_norm, flashinfer.rms_norm, sglang.rms_norm, quack.rms_norm],
)


def segments(x: Tensor, weight: Tensor, lengths: tuple[int, ...]) -> Tensor:
    parts = x.split(lengths)
    return torch.cat([ref.rms_norm(part, weight[i] + 1) for i, part in enumerate(parts) if lengths[i]])


@fc.fuse
def multimodal_norm(x: Tensor, weight: Tensor, lengths: tuple[int, ...]) -> Any:
    return fc.rms_norm(x, weight + 1, eps=EPS, segments=lengths)


SEGMENTS = Job(  # video x audio x text tokens x width
    "segments",
    inputs=lambda draw, *size: (draw(sum(size[:-1]), size[-1]), draw.near(0, len(size) - 1, size[-1]), size[:-1]),
    reference=segments,
    ours=lambda *inputs: partial(multimodal_norm, *inputs),
    peers=[flashinfer.segments, sglang.segments],
)


def l2_norm(x: Tensor) -> Tensor:
    row = x.float()
    return (row * torch.rsqrt((row * row).sum(-1, keepdim=True) + EPS)).to(x.dtype)


L2_NORM = Job(  # tokens x heads x head size
    "l2_norm",
    inputs=lambda draw, *size: (draw(*size),),
    reference=l2_norm,
    ours=lambda x: partial(fc.l2_norm, x, eps=EPS),
    peers=[fla.l2_norm],
)

SWIGLU = Job(  # The width is the result's.
    "swiglu",
    inputs=lambda draw, tokens, width: (draw(tokens, 2 * width),),
    reference=lambda x: ref.swiglu_fp32(x).to(x.dtype),
    ours=lambda x: partial(fc.swiglu, x),
    peers=[liger.swiglu, fla.swiglu, flashinfer.swiglu, sglang.swiglu],
)

SWIGLU_FP8 = Job(
    "swiglu_fp8",
    inputs=lambda draw, tokens, width: (draw(tokens, 2 * width), draw.scalar(0.02)),
    reference=lambda x, scale: ref.quantize(ref.swiglu_fp32(x), FP8, scale),
    ours=lambda x, scale: partial(fc.swiglu, x, quant=FP8, quant_scale=scale),
    operations=2,
)


def gpt_oss_swiglu(x: Tensor) -> Tensor:
    gate, up = x[..., ::2].float().clamp(max=7.0), x[..., 1::2].float().clamp(-7.0, 7.0)
    return (gate * torch.sigmoid(1.702 * gate) * (up + 1)).to(x.dtype)


SWIGLU_GPT_OSS = Job(
    "swiglu_gpt_oss",
    inputs=SWIGLU.inputs,
    reference=gpt_oss_swiglu,
    ours=lambda x: partial(fc.swiglu, x, alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True),
)


ADD_RESIDUAL = Job(
    "add_residual",
    inputs=lambda draw, tokens, width: (draw(tokens, width), draw(tokens, width), draw.near(0, width)),
    reference=lambda x, residual, bias: (0.5 * x.float() + bias + residual).to(x.dtype),
    ours=lambda x, residual, bias: partial(fc.add_residual, x, residual, input_bias=bias, alpha=0.5),
    operations=2,
)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return ref.rms_norm(h, weight), h


ADD_RMS_NORM = Job(
    "add_rms_norm",
    inputs=lambda draw, tokens, width: (draw(tokens, width), draw(tokens, width), draw.near(1, width)),
    reference=add_rms_norm,
    ours=lambda x, residual, weight: partial(fc.add_rms_norm, x, residual, weight, eps=EPS),
    peers=[liger.add_rms_norm, fla.add_rms_norm, flashinfer.add_rms_norm, sglang.add_rms_norm, quack.add_rms_norm],
    out=lambda x, residual, _: (x, residual),
    operations=2,
)


def add_rms_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor) -> Any:
    h = x + residual
    return ref.quantize(ref.rms_norm(h.float(), weight.float()), FP8, scale), h


ADD_RMS_NORM_FP8 = Job(
    "add_rms_norm_fp8",
    inputs=lambda draw, *size: (*ADD_RMS_NORM.inputs(draw, *size), draw.scalar(0.02)),
    reference=add_rms_norm_fp8,
    ours=lambda x, residual, w, scale: partial(fc.add_rms_norm, x, residual, w, eps=EPS, quant=FP8, quant_scale=scale),
    peers=[flashinfer.add_rms_norm_fp8, sglang.add_rms_norm_fp8],
    out=lambda x, residual, *_: (None, residual),
    operations=3,
)

LAYER_NORM = Job(
    "layer_norm",
    inputs=lambda draw, tokens, width: (draw(tokens, width), draw.near(1, width), draw.near(0, width)),
    reference=ref.layer_norm,
    ours=lambda x, weight, bias: partial(fc.layer_norm, x, weight, bias, eps=EPS),
    peers=[liger.layer_norm, fla.layer_norm, flashinfer.layer_norm, quack.layer_norm],
)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return ref.layer_norm(h, weight, bias), h


ADD_LAYER_NORM = Job(
    "add_layer_norm",
    inputs=lambda draw, *size: (draw(*size), *LAYER_NORM.inputs(draw, *size)),
    reference=add_layer_norm,
    ours=lambda *inputs: partial(fc.add_layer_norm, *inputs, eps=EPS),
    peers=[fla.add_layer_norm],
    operations=2,
)


def bias_add_layer_norm_int8(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor) -> Any:
    h = (x.float() + input_bias + residual).to(x.dtype)
    return ref.quantize(ref.layer_norm(h.float(), weight.float(), bias.float()), torch.int8), h


BIAS_ADD_LAYER_NORM_INT8 = Job(
    "bias_add_layer_norm_int8",
    inputs=lambda draw, tokens, width: (*ADD_LAYER_NORM.inputs(draw, tokens, width), draw.near(0, width)),
    reference=bias_add_layer_norm_int8,
    ours=lambda *xs: partial(fc.add_layer_norm, *xs[:4], input_bias=xs[4], eps=EPS, quant=torch.int8),
    operations=4,
)


def post_norm_int8(x: Tensor, residuals: tuple[Tensor, Tensor], weight: Tensor, bias: Tensor) -> Any:
    h = (0.5 * x.float() + residuals[0] + residuals[1]).to(x.dtype)
    y = ref.layer_norm(h.float(), weight.float(), bias.float())
    return ref.quantize(y, torch.int8), y.to(x.dtype)


POST_NORM_INT8 = Job(
    "two_residuals_post_norm_int8",
    inputs=lambda draw, m, n: (draw(m, n), (draw(m, n), draw(m, n)), draw.near(1, n), draw.near(0, n)),
    reference=post_norm_int8,
    ours=lambda *inputs: partial(fc.add_layer_norm, *inputs, alpha=0.5, post_norm=True, eps=EPS, quant=torch.int8),
    operations=4,
)

AXIS_COLUMNS = (16, 24, 24)


def video_inputs(draw: Draw, *size: int) -> tuple[Any, ...]:
    tables = tuple(draw.angles(length, columns // 2) for length, columns in zip(size[:3], AXIS_COLUMNS, strict=True))
    return draw(1, *size), draw(1, *size), tables


def rope_3d(q: Tensor, k: Tensor, tables: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        parts = []
        for axis, part in enumerate(x.split(AXIS_COLUMNS, -1)):
            cos, sin = (table.view(len(table), *[1] * (3 - axis), -1) for table in tables[axis])
            parts.append(ref.rotate_neighbours(part, cos, sin))
        return torch.cat(parts, -1)

    return rotate(q), rotate(k)


ROPE_3D = Job(  # frames x height x width x heads x head size
    "rope_3d",
    inputs=video_inputs,
    reference=rope_3d,
    ours=lambda *inputs: partial(fc.rope_3d, *inputs),
    peers=[sglang.rope_3d],
    exact=True,
)

QUANTIZE_STATIC = Job(
    "quantize_static_fp8",
    inputs=lambda draw, *size: (draw(*size), draw.scalar(0.01)),
    reference=lambda x, scale: ref.quantize(x, FP8, scale),
    ours=lambda x, scale: partial(fc.quantize, x, FP8, scale),
    peers=[sglang.quantize_static],
)

QUANTIZE_FP8 = Job(
    "quantize_fp8",
    inputs=L2_NORM.inputs,
    reference=lambda x: ref.quantize(x, FP8),
    ours=lambda x: partial(fc.quantize, x, FP8),
    peers=[sglang.quantize_fp8],
)

QUANTIZE_INT8 = Job(
    "quantize_int8",
    inputs=L2_NORM.inputs,
    reference=lambda x: ref.quantize(x, torch.int8),
    ours=lambda x: partial(fc.quantize, x, torch.int8),
    peers=[sglang.quantize_int8],
)

CASES = [
    *RMS_NORM.cases(small=[(1, 4096), (128, 4096)], medium=[(2048, 4096)], large=[(32768, 5120)], first_call=True),
    *RMS_NORM.cases(large=[(16384, 4096)], dtype=torch.float16),
    *SEGMENTS.cases(
        small=[(24, 3, 5, 5120)],
        medium=[(2048, 0, 0, 5120)],
        large=[(2912, 101, 384, 5120), (14336, 126, 384, 5120), (65280, 126, 640, 5120)],
    ),
    *L2_NORM.cases(small=[(32, 16, 128)], medium=[(2048, 16, 128)], large=[(32768, 16, 128), (32768, 32, 64)]),
    *L2_NORM.cases(large=[(16384, 8, 256)], dtype=torch.float32),
    *SWIGLU.cases(small=[(32, 14336)], large=[(8192, 14336)]),
    *SWIGLU_FP8.cases(small=[(1, 14336), (128, 14336)], medium=[(2048, 4096)], large=[(8192, 14336)]),
    *SWIGLU_GPT_OSS.cases(large=[(16384, 2880)]),
    *ADD_RMS_NORM.cases(small=[(32, 4096)], medium=[(1536, 4096)], large=[(16384, 4096)]),
    *ADD_RMS_NORM_FP8.cases(small=[(32, 4096)], large=[(16384, 4096)]),
    *LAYER_NORM.cases(medium=[(2048, 768)], large=[(65536, 769), (16384, 5124), (8192, 8199)]),
    *ADD_LAYER_NORM.cases(large=[(65536, 771), (8192, 5125), (8192, 5126)]),
    *BIAS_ADD_LAYER_NORM_INT8.cases(small=[(32, 4096)], medium=[(2048, 4096)], large=[(16384, 4096)], first_call=True),
    *POST_NORM_INT8.cases(large=[(8192, 8192)]),
    *ROPE_3D.cases(
        small=[(2, 4, 4, 32, 64)],
        large=[(18, 17, 30, 32, 64), (16, 68, 96, 8, 64), (31, 136, 192, 4, 64)],
        first_call=True,
    ),
    *QUANTIZE_STATIC.cases(large=[(16384, 4096)]),
    *QUANTIZE_FP8.cases(small=[(32, 4096)], large=[(16384, 4096)]),
    *QUANTIZE_INT8.cases(large=[(16384, 4096)]),
]

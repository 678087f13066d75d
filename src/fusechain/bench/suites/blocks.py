"""Modulation, gates and very wide rows. A size is tokens x width unless its job says more."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusechain as fc

from .. import reference as ref
from ..case import Job
from ..inputs import Draw
from ..peers import fla, flashinfer, liger, sglang
from ..reference import EPS, FP8, GROUP_SIZE
from .core import ADD_RMS_NORM, LAYER_NORM, RMS_NORM, SWIGLU


def modulation(draw: Draw, count: int, *shape: int) -> tuple[Tensor, ...]:
    """Views of the one tensor into which a diffusion block projects its six vectors."""
    return draw.near(0, *shape[:-1], 6, shape[-1]).unbind(-2)[:count]


def modulate(normed: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return normed * (1 + scale.float()) + shift


ADA_LAYER_NORM = Job(
    "ada_layer_norm_per_token",
    inputs=lambda draw, *size: (draw(1, *size), *modulation(draw, 2, 1, *size)),
    reference=lambda x, scale, shift: modulate(ref.layer_norm(x.float()), scale, shift).to(x.dtype),
    ours=lambda *inputs: partial(fc.ada_layer_norm, *inputs, eps=EPS),
    peers=[sglang.ada_layer_norm],
    operations=2,
)

ADA_RMS_NORM = Job(  # tokens x samples x width
    "ada_rms_norm_per_sample",
    inputs=lambda draw, tokens, samples, n: (draw(samples, tokens, n), *modulation(draw, 2, samples, 1, n)),
    reference=lambda x, scale, shift: modulate(ref.rms_norm(x.float()), scale, shift).to(x.dtype),
    ours=lambda *inputs: partial(fc.ada_rms_norm, *inputs, eps=EPS),
    peers=[liger.ada_rms_norm],
    operations=2,
)


def add_ada_layer_norm(x: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
    h = (residual + x.float() * gate).to(x.dtype)
    return modulate(ref.layer_norm(h.float()), scale, shift).to(x.dtype), h


ADD_ADA_LAYER_NORM = Job(
    "add_ada_layer_norm",
    inputs=lambda draw, *size: (draw(1, *size), draw(1, *size), *modulation(draw, 3, 1, 1, size[-1])),
    reference=add_ada_layer_norm,
    ours=lambda *inputs: partial(fc.add_ada_layer_norm, *inputs, eps=EPS),
    peers=[sglang.add_ada_layer_norm],
    operations=4,
)


def add_ada_rms_norm_fp8(x: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
    h = (residual + x.float() * gate).to(x.dtype)
    return ref.quantize(modulate(ref.rms_norm(h.float()), scale, shift), FP8), h


ADD_ADA_RMS_NORM_FP8 = Job(  # tokens x frames x width
    "add_ada_rms_norm_fp8_per_frame",
    inputs=lambda draw, t, f, n: (draw(1, f, t, n), draw(1, f, t, n), *modulation(draw, 3, 1, f, 1, n)),
    reference=add_ada_rms_norm_fp8,
    ours=lambda *inputs: partial(fc.add_ada_rms_norm, *inputs, eps=EPS, quant=FP8),
    operations=5,
)


def geglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return (F.gelu(gate, approximate="tanh") * up).to(x.dtype)


GEGLU = Job(  # The width is the result's.
    "geglu",
    inputs=SWIGLU.inputs,
    reference=geglu,
    ours=lambda x: partial(fc.geglu, x, approximate="tanh"),
    peers=[liger.geglu, flashinfer.geglu, sglang.geglu],
)

BIAS_GELU = Job(
    "bias_gelu",
    inputs=lambda draw, tokens, width: (draw(tokens, width), draw.near(0, width)),
    reference=lambda x, bias: F.gelu(x.float() + bias, approximate="tanh").to(x.dtype),
    ours=lambda x, bias: partial(fc.bias_gelu, x, bias, approximate="tanh"),
    peers=[sglang.bias_gelu],
    operations=2,
)

SQUARED_RELU = Job(
    "squared_relu",
    inputs=lambda draw, *size: (draw(*size),),
    reference=lambda x: F.relu(x).square(),
    ours=lambda x: partial(fc.squared_relu, x),
    peers=[liger.squared_relu, sglang.squared_relu],
)

GATED_RMS_NORM = Job(  # tokens x heads x head size
    "gated_rms_norm",
    inputs=lambda draw, *size: (draw(*size), draw(*size), draw.near(1, size[-1])),
    reference=lambda x, gate, w: (ref.rms_norm(x.float(), w.float()) * F.silu(gate.float())).to(x.dtype),
    ours=lambda *inputs: partial(fc.gated_rms_norm, *inputs, eps=EPS),
    peers=[fla.gated_rms_norm],
    operations=2,
)


def gated_group_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    groups = (x.float() * F.silu(gate.float())).unflatten(-1, (-1, GROUP_SIZE))
    return (ref.rms_norm(groups).flatten(-2) * weight).to(x.dtype)


GATED_GROUP_NORM = Job(
    "gated_group_norm",
    inputs=GATED_RMS_NORM.inputs,
    reference=gated_group_norm,
    ours=lambda *inputs: partial(fc.gated_rms_norm, *inputs, eps=EPS, gate_first=True, group_size=GROUP_SIZE),
    peers=[fla.gated_group_norm],
    operations=2,
)


def gemma_norm(x: Tensor, weight: Tensor) -> Tensor:
    return (ref.rms_norm(x.float()) * (1 + weight.float())).to(x.dtype)


def sandwich(x: Tensor, residual: Tensor, post_weight: Tensor, pre_weight: Tensor) -> tuple[Tensor, Tensor]:
    h = residual + gemma_norm(x, post_weight)
    return gemma_norm(h, pre_weight), h


SANDWICH = Job(
    "sandwich_rms_norm",
    inputs=lambda draw, m, n: (draw(m, n), draw(m, n), draw.near(0, n), draw.near(0, n)),
    reference=sandwich,
    ours=lambda *inputs: partial(fc.sandwich_rms_norm, *inputs, eps=EPS, weight_offset=1.0),
    operations=3,
)


def custom_chain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A chain that no library has, in the spellings that models use."""
    row = x.float()
    row = torch.where(row > 0, row.pow(2), 0.1 * row)
    row = row - row.mean(-1, keepdim=True)
    row.mul_(torch.rsqrt(row.var(-1, keepdim=True, unbiased=False) + EPS))
    return torch.addcmul(bias, row.type_as(x), weight)


CUSTOM_CHAIN = Job(
    "custom_chain",
    inputs=LAYER_NORM.inputs,
    reference=custom_chain,
    ours=partial(partial, fc.fuse(custom_chain)),
    operations=3,
)

CASES = [
    *ADA_LAYER_NORM.cases(large=[(16384, 3072)]),
    *ADA_RMS_NORM.cases(large=[(4096, 4, 3072)]),
    *ADD_ADA_LAYER_NORM.cases(small=[(128, 5120)], large=[(32760, 5120)], first_call=True),
    *ADD_ADA_RMS_NORM_FP8.cases(large=[(1560, 21, 1536)]),
    *GEGLU.cases(large=[(4096, 14336)]),
    *BIAS_GELU.cases(large=[(8192, 12288)]),
    *SQUARED_RELU.cases(large=[(8192, 12288)]),
    *GATED_RMS_NORM.cases(large=[(16384, 32, 128)]),
    *GATED_GROUP_NORM.cases(large=[(8192, 8192)]),
    *SANDWICH.cases(small=[(32, 5376)], large=[(16384, 5376)]),
    *CUSTOM_CHAIN.cases(large=[(16384, 4096)]),
    *ADD_RMS_NORM.cases(large=[(3072, 18432)]),
    *RMS_NORM.cases(large=[(2048, 65536)]),
    *LAYER_NORM.cases(large=[(512, 262144)]),
]

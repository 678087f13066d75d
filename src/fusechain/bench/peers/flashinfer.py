"""FlashInfer, whose dependent launch is on by default. Its CuTe kernels compile quickly, and its CUDA ones don't."""

from functools import partial

import torch
from torch import Tensor

from ..case import SLOW_TO_BUILD, Call
from ..inputs import Rotary
from ..reference import EPS, FP8
from . import load, peer, returning, runs

cute, cuda = partial(peer, "flashinfer"), partial(peer, SLOW_TO_BUILD)


@cute()
def rms_norm(x: Tensor, weight: Tensor) -> Call:
    return partial(load("flashinfer.norm.rmsnorm"), x, weight, EPS)


@cute()
def segments(x: Tensor, weight: Tensor, lengths: tuple[int, ...]) -> Call:
    norm, y = load("flashinfer.norm.rmsnorm"), torch.empty_like(x)
    return returning(y, *(partial(norm, part, w, EPS, out) for part, w, out in runs(x, weight + 1, y, lengths)))


@cute(in_place=True)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    return returning((x, residual), partial(load("flashinfer.norm.fused_add_rmsnorm"), x, residual, weight, EPS))


@cute(in_place=True)
def add_rms_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor) -> Call:
    norm, y = load("flashinfer.norm.fused_add_rmsnorm_quant"), torch.empty_like(x, dtype=FP8)
    return returning((y, scale, residual), partial(norm, y, x, residual, weight, scale, EPS))


@cute()
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Call:
    return partial(load("flashinfer.norm.layernorm"), x, weight.float(), bias.float(), EPS)


@cuda()
def swiglu(x: Tensor) -> Call:
    return partial(load("flashinfer.activation.silu_and_mul"), x)


@cuda()
def geglu(x: Tensor) -> Call:
    return partial(load("flashinfer.activation.gelu_tanh_and_mul"), x)


@cuda(in_place=True)
def rope(q: Tensor, k: Tensor, rotary: Rotary) -> Call:
    rotate = load("flashinfer.rope.apply_rope_with_cos_sin_cache_inplace")
    operands = rotary.positions.int(), q.flatten(1), k.flatten(1), q.shape[-1], rotary.packed()
    return returning((q, k), partial(rotate, *operands))


@cuda(in_place=True)
def add_rms_norm_block_fp8(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    """It also writes the norm unquantised, and has no way to leave that out."""
    norm = load("flashinfer.norm.fused_add_rmsnorm_fp8_block_quant")
    tokens, width = x.shape
    y, scale = torch.empty_like(x, dtype=FP8), x.new_empty(width // 128, tokens + -tokens % 4, dtype=torch.float32)
    call = partial(norm, y, scale, torch.empty_like(x), x, residual, weight, EPS)
    return returning((y, scale.t()[:tokens], residual), call)

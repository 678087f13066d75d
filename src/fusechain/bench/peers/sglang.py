"""SGLang's kernels, which use dependent launch wherever the GPU has it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusechain.bench.case import Call
from fusechain.bench.peers import load, peer, returning, runs
from fusechain.bench.reference import EPS, FP8

sglang = partial(peer, "sglang")
NORM_WIDTHS = range(32, 16385, 16)


def _op(path: str, *args: Any, **kwargs: Any) -> Call:
    return partial(load(f"sglang.kernels.ops.{path}"), *args, **kwargs)


@sglang(widths=NORM_WIDTHS)
def rms_norm(x: Tensor, weight: Tensor) -> Call:
    y = torch.empty_like(x)
    return returning(y, _op("layernorm.norm.rmsnorm", x, weight, y, EPS))


@sglang(widths=NORM_WIDTHS)
def segments(x: Tensor, weight: Tensor, lengths: tuple[int, ...]) -> Call:
    y = torch.empty_like(x)
    return returning(y, *(_op("layernorm.norm.rmsnorm", *run, EPS) for run in runs(x, weight + 1, y, lengths)))


@sglang(in_place=True, widths=NORM_WIDTHS)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    return returning((x, residual), _op("layernorm.norm.fused_add_rmsnorm", x, residual, weight, EPS))


@sglang(in_place=True, widths=NORM_WIDTHS)
def add_rms_norm_fp8(x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor) -> Call:
    y = torch.empty_like(x, dtype=FP8)
    norm = _op("layernorm.norm.fused_add_rmsnorm_quant", x, residual, weight, scale, y, EPS)
    return returning((y, scale, residual), norm)


@sglang()
def swiglu(x: Tensor) -> Call:
    return _op("activation.activation.silu_and_mul", x)


@sglang()
def rope_3d(q: Tensor, k: Tensor, tables: Sequence[tuple[Tensor, Tensor]]) -> Call:
    flat = [table for axis in tables for table in axis]
    frame_columns, height_columns, _ = (2 * cos.shape[1] for cos, _ in tables)
    path = "diffusion.rope.ltx25_decoder_rope_jit.fused_ltx25_decoder_rope"
    return _op(path, q, k, *flat, frame_columns, height_columns)


@sglang()
def quantize_static(x: Tensor, scale: Tensor) -> Call:
    y = torch.empty_like(x, dtype=FP8)
    return returning((y, scale), _op("quantization.per_tensor_quant_fp8.per_tensor_quant_fp8", x, y, scale, True))


@sglang()
def quantize_fp8(x: Tensor) -> Call:
    y, scale = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)
    return returning((y, scale), _op("quantization.per_token_quant_fp8.per_token_quant_fp8", x, y, scale))


@sglang()
def quantize_int8(x: Tensor) -> Call:
    return _op("quantization.int8_kernel.per_token_quant_int8", x)

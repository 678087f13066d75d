"""SGLang's kernels, which use dependent launch wherever the GPU has it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..case import Call
from ..inputs import Rotary
from ..reference import EPS, FP8, POSITION_SECTIONS
from . import load, peer, returning, runs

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


@sglang(in_place=True)
def rope(q: Tensor, k: Tensor, rotary: Rotary) -> Call:
    rotate = _op("attention.rope.apply_rope_inplace", q, k, rotary.packed(), rotary.positions, is_neox=True)
    return returning((q, k), rotate)


@sglang(in_place=True)
def rope_multi_axis(q: Tensor, k: Tensor, rotary: Rotary) -> Call:
    size = q.shape[-1]
    operands = q.flatten(1), k.flatten(1), rotary.packed(), rotary.positions, POSITION_SECTIONS, size, size
    layout = {"mrope_interleaved": False, "mrope_interleaved_glm": False, "is_neox_style": True, "axis_map": None}
    return returning((q, k), _op("attention.rotary_triton.triton_mrope_fused", *operands, **layout))


@sglang(in_place=True)
def qk_norm_rope(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, rotary: Rotary) -> Call:
    path = "diffusion.rope.qknorm_rope_jit.fused_inplace_qknorm_rope"
    rotate = _op(path, q, k, q_weight, k_weight, rotary.packed(), rotary.positions, is_neox=True, eps=EPS)
    return returning((q, k), rotate)


@sglang(in_place=True)
def qk_norm_rope_cache(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Call:
    """Two launches: its one-launch kernels each serve a single model."""
    *weights_and_tables, k_cache, v_cache, slots = others
    rows = (tensor.view(-1, k[0].numel()) for tensor in (k, v, k_cache, v_cache))
    store = _op("kvcache.kvcache.store_cache", *rows, slots, reserved_skip_index=-1)
    return returning(q, qk_norm_rope.bind(q, k, *weights_and_tables), store)


@sglang()
def ada_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Call:
    path = "diffusion.norm.scale_residual_norm_cutedsl.fused_norm_scale_shift"
    return _op(path, x, None, None, scale, shift, "layer", EPS)


@sglang()
def add_ada_layer_norm(x: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Call:
    path = "diffusion.norm.scale_residual_norm_cutedsl.fused_scale_residual_norm_scale_shift"
    return _op(path, residual, x, gate, None, None, scale, shift, "layer", EPS)


@sglang()
def geglu(x: Tensor) -> Call:
    return _op("activation.activation.gelu_tanh_and_mul", x)


@sglang()
def bias_gelu(x: Tensor, bias: Tensor) -> Call:
    return _op("activation.bias_gelu.bias_gelu_tanh", x, bias)


@sglang()
def squared_relu(x: Tensor) -> Call:
    return _op("activation.activation.relu2", x)


@sglang()
def swiglu_block_fp8(x: Tensor) -> Call:
    tokens, width = len(x), x.shape[1] // 2
    y, scale = x.new_empty(tokens, width, dtype=FP8), x.new_empty(tokens, width // 128, dtype=torch.float32)
    return _op("quantization.per_token_group_quant.per_token_group_quant", x, y, scale, 128, fuse_silu_and_mul=True)

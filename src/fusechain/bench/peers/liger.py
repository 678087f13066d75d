"""Liger Kernel. Its backwards are told to leave the incoming gradient alone, which moves the same bytes."""

from functools import partial

import torch
from torch import Tensor

from ..case import Call
from ..reference import EPS
from . import load, peer

liger = partial(peer, "liger", widths=range(65537))


def _apply(path: str, *args: object) -> Call:
    return partial(load(f"liger_kernel.ops.{path}").apply, *args)


@liger()
def rms_norm(x: Tensor, weight: Tensor) -> Call:
    return _apply("rms_norm.LigerRMSNormFunction", x, weight, EPS, 0.0, "llama", False)


@liger()
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    return _apply("fused_add_rms_norm.LigerFusedAddRMSNormFunction", x, residual, weight, EPS, 0.0, "llama", False)


@liger()
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Call:
    return _apply("layer_norm.LigerLayerNormFunction", x, weight, bias, EPS)


@liger()
def swiglu(x: Tensor) -> Call:
    return _apply("swiglu.LigerFusedGateUpSiLUMulFunction", x, False)


@liger()
def geglu(x: Tensor) -> Call:
    return _apply("geglu.LigerGELUMulFunction", *(half.contiguous() for half in x.chunk(2, -1)))


@liger()
def squared_relu(x: Tensor) -> Call:
    return _apply("relu_squared.LigerReLUSquaredFunction", x)


@liger()
def ada_rms_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Call:
    modulation = scale.contiguous(), shift.contiguous()
    return _apply("modulated_rms_norm.LigerModulatedRMSNormFunction", x, None, *modulation, EPS, 0.0, "llama", False)


@liger(in_place=True)
def rope_transformers(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Call:
    return _apply("rope.LigerRopeFunction", q, k, cos, sin)


@liger(widths=None)
def cross_entropy(logits: Tensor, target: Tensor) -> Call:
    return partial(
        load("liger_kernel.transformers.functional.liger_cross_entropy"), logits, target, loss_dtype=torch.float32
    )

"""Flash Linear Attention."""

from functools import partial

from torch import Tensor

from ..case import Call
from ..reference import EPS, GROUP_SIZE
from . import load, peer

fla = partial(peer, "fla", widths=range(32769))


@fla()
def rms_norm(x: Tensor, weight: Tensor) -> Call:
    return partial(load("fla.modules.norm.layernorm.rms_norm"), x, weight, None, eps=EPS)


@fla()
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    return partial(load("fla.modules.norm.layernorm.rms_norm"), x, weight, None, residual, EPS, prenorm=True)


@fla()
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Call:
    return partial(load("fla.modules.norm.layernorm.layer_norm"), x, weight, bias, eps=EPS)


@fla()
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Call:
    return partial(load("fla.modules.norm.layernorm.layer_norm"), x, weight, bias, residual, EPS, prenorm=True)


@fla()
def l2_norm(x: Tensor) -> Call:
    return partial(load("fla.modules.norm.l2norm.l2norm"), x, EPS)


@fla()
def swiglu(x: Tensor) -> Call:
    return partial(load("fla.modules.activations.swiglu"), *x.chunk(2, -1))


@fla()
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Call:
    return partial(load("fla.modules.norm.fused_norm_gate.rms_norm_gated"), x, gate, weight, None, eps=EPS)


@fla()
def gated_group_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Call:
    norm = load("fla.modules.norm.layernorm_gated.rmsnorm_fn")
    return partial(norm, x, weight, None, gate, EPS, GROUP_SIZE, norm_before_gate=False)

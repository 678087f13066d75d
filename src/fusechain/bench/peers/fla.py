"""Flash Linear Attention."""

from functools import partial

from torch import Tensor

from fusechain.bench.case import Call
from fusechain.bench.peers import load, peer
from fusechain.bench.reference import EPS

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

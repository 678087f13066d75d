"""quack."""

from functools import partial

from torch import Tensor

from ..case import Call
from ..reference import EPS
from . import load, peer


@peer("quack")
def rms_norm(x: Tensor, weight: Tensor) -> Call:
    return partial(load("quack.rmsnorm.rmsnorm"), x, weight, eps=EPS)


@peer("quack")
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    return partial(load("quack.rmsnorm.rmsnorm"), x, weight, residual=residual, eps=EPS, prenorm=True)


@peer("quack")
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Call:
    return partial(load("quack.rmsnorm.layernorm_fwd"), x, weight.float(), bias.float(), EPS)

"""Forward + backward of the other suites' jobs, with a gradient for every input but the rotary tables."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusechain as fc

from ..case import Job
from ..peers import fla, liger, quack
from ..reference import EPS
from . import attention, blocks, core


def training(job: Job, **changes: Any) -> Job:
    """Peers are named anew, since most have no backward."""
    return replace(job, **{"backward": True, "out": None, "peers": (), **changes})


def llama_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    row = x.to(torch.float32)
    row = row * torch.rsqrt(row.pow(2).mean(-1, keepdim=True) + EPS)
    return weight * row.to(x.dtype)


RMS_NORM = training(core.RMS_NORM, peers=[liger.rms_norm, fla.rms_norm, quack.rms_norm])
LLAMA_RMS_NORM = replace(
    RMS_NORM, name="llama_rms_norm", reference=llama_rms_norm, ours=partial(partial, fc.fuse(llama_rms_norm))
)
ADD_RMS_NORM = training(
    core.ADD_RMS_NORM, peers=[liger.add_rms_norm, fla.add_rms_norm, quack.add_rms_norm], spared=(1, 1)
)
LAYER_NORM = training(core.LAYER_NORM, peers=[liger.layer_norm, fla.layer_norm])
SWIGLU = training(core.SWIGLU, peers=[liger.swiglu])
L2_NORM = training(core.L2_NORM, peers=[fla.l2_norm])

# All that the sweep draws from.
JOBS = [
    *(RMS_NORM, LLAMA_RMS_NORM, ADD_RMS_NORM, LAYER_NORM, SWIGLU, L2_NORM),
    training(core.ADD_RESIDUAL, spared=(0, 1, 1)),
    training(core.ADD_LAYER_NORM, peers=[fla.add_layer_norm], spared=(1, 1)),
    training(blocks.ADA_LAYER_NORM, spared=(2, 2)),
    training(blocks.GATED_RMS_NORM, peers=[fla.gated_rms_norm]),
    training(blocks.SQUARED_RELU, peers=[liger.squared_relu]),
    training(attention.ROPE, spared=(0, 1)),
    training(core.ROPE_3D, spared=(0, 1), exact=False),
    *map(training, (core.SEGMENTS, attention.QK_NORM_ROPE, blocks.ADA_RMS_NORM, blocks.ADD_ADA_LAYER_NORM)),
    *map(training, (blocks.GEGLU, blocks.BIAS_GELU, blocks.SANDWICH)),
]

CASES = [
    *LLAMA_RMS_NORM.cases(large=[(16384, 4096)], first_call=True),
    *RMS_NORM.cases(medium=[(2048, 2048)], large=[(524288, 128)]),
    *ADD_RMS_NORM.cases(large=[(16384, 4096)]),
    *LAYER_NORM.cases(large=[(16384, 4096)]),
    *training(blocks.ADD_ADA_LAYER_NORM).cases(large=[(32760, 5120)]),
    *SWIGLU.cases(large=[(8192, 14336)]),
    *training(core.SEGMENTS).cases(large=[(14336, 126, 384, 5120)]),
    *training(attention.QK_NORM_ROPE).cases(large=[attention.PREFILL], first_call=True),
    *L2_NORM.cases(large=[(32768, 16, 128)]),
]

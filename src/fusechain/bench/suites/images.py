"""Images, contiguous and channels-last, and a transposed stream. A size is height x width x channels."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import fusechain as fc

from ..case import Job
from ..inputs import Draw
from .backward import training
from .losses import plain

GROUPS = 32


def images(count: int, draw: Draw, height: int, width: int, channels: int, *, is_last: bool = True) -> tuple[Any, ...]:
    """That many of them, and then a weight and a bias."""

    def image() -> Tensor:
        return draw(1, height, width, channels).movedim(-1, 1) if is_last else draw(1, channels, height, width)

    return *(image() for _ in range(count)), draw.near(1, channels), draw.near(0, channels)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.group_norm(x.float(), GROUPS, weight.float(), bias.float()).to(x.dtype)


def channel_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As in Wan's VAE."""
    normed = F.normalize(x.float(), dim=1).to(x.dtype)
    return F.silu(normed * 8 * weight[:, None, None] + bias[:, None, None])


def add_and_upsample(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.interpolate(x + bias[:, None, None] + residual, scale_factor=2.0)


def transposed_add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """As in Whisper, whose residual stream comes from a convolution."""
    h = residual + x
    return F.layer_norm(h, weight.shape, weight, bias), h


def stream(draw: Draw, tokens: int, samples: int, width: int) -> tuple[Tensor, ...]:
    return draw(samples, tokens, width), draw(samples, width, tokens).mT, draw.near(1, width), draw.near(0, width)


def contiguous(job: Job) -> Job:
    return replace(job, name=f"{job.name}_contiguous", inputs=partial(images, 1, is_last=False))


GROUP_NORM = Job(
    "group_norm", partial(images, 1), group_norm, lambda x, *rest: partial(fc.group_norm, x, GROUPS, *rest)
)
CHANNEL_NORM = plain(channel_norm_silu, partial(images, 1), operations=2)
UPSAMPLE = plain(add_and_upsample, partial(images, 2), operations=2)
TRANSPOSED = plain(transposed_add_layer_norm, stream, operations=2)
JOBS = [GROUP_NORM, contiguous(GROUP_NORM), CHANNEL_NORM, contiguous(CHANNEL_NORM), UPSAMPLE]

CASES = [
    *(case for job in JOBS[:2] for case in job.cases(medium=[(96, 96, 512)], large=[(768, 768, 128), (384, 384, 320)])),
    *(case for job in JOBS[2:4] for case in job.cases(large=[(960, 416, 96), (240, 416, 384)])),
    *UPSAMPLE.cases(large=[(384, 384, 256)]),
    *training(GROUP_NORM, name="group_norm_backward").cases(large=[(768, 768, 128)]),
    *TRANSPOSED.cases(large=[(1500, 8, 1280), (7800, 1, 3072)]),
]

"""The decoders of image and video VAEs, at their real sizes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

from ..case import COMPILE, allow_recompiles
from ..inputs import Draw
from ..peers import load
from .cases import DECODER, Constructor, ModelCase, Shape, Step

WHOLE = Shape(layers=0, heads=0, mlp=0)  # Any other shape stands for a tiny model.


def autoencoder_kl(shape: Shape) -> Constructor:
    """As in Flux."""
    widths = (128, 256, 512, 512) if shape == WHOLE else (32, 32)
    blocks = {
        f"{way}_block_types": (f"{name}Block2D",) * len(widths)
        for way, name in [("down", "DownEncoder"), ("up", "UpDecoder")]
    }
    model = load("diffusers.AutoencoderKL")
    return partial(
        model, block_out_channels=widths, layers_per_block=1 + (shape == WHOLE), latent_channels=16, **blocks
    )


def wan(shape: Shape) -> Constructor:
    tiny = {"base_dim": 8, "dim_mult": [1, 2], "num_res_blocks": 1, "temperal_downsample": [True]}
    return partial(load("diffusers.AutoencoderKLWan"), **{} if shape == WHOLE else tiny)


def ltx(shape: Shape) -> Constructor:
    tiny: dict[str, Any] = dict.fromkeys(["block_out_channels", "decoder_block_out_channels"], (8,) * 4)
    tiny |= dict.fromkeys(["layers_per_block", "decoder_layers_per_block"], (1,) * 5)
    return partial(load("diffusers.AutoencoderKLLTXVideo"), **{} if shape == WHOLE else tiny)


def decode(model: Any, draw: Draw, *size: int) -> Step:
    channels = model.config.get("latent_channels") or model.config.z_dim
    return partial(model.decode, draw(1, channels, *size), return_dict=False)


def _compile_channels_last(model: Any) -> None:
    allow_recompiles()
    for layer in model.decoder.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layer.to(memory_format=torch.channels_last if isinstance(layer, nn.Conv2d) else torch.channels_last_3d)  # type: ignore[call-overload]
    model.decoder.compile(dynamic=False)


# Sizes are the latent's axes after its channels.
CASES = [
    ModelCase(
        f"{model.__name__}_decoder",
        DECODER,
        model,
        WHOLE,
        decode,
        size,
        gigabytes=4,
        ways={COMPILE: _compile_channels_last},
    )
    for model, size in [(autoencoder_kl, (96, 96)), (wan, (3, 30, 52)), (ltx, (4, 16, 24))]
]

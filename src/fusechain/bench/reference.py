"""Steps in plain PyTorch that several jobs' references share. Nothing here calls fusechain."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6
FP8 = torch.float8_e4m3fn
GROUP_SIZE = 1024  # Mamba2: the columns that are normalised together.
POSITION_SECTIONS = (16, 24, 24)  # Qwen-VL: the pairs that follow the frame, the row and the column.


def rms_norm(x: Tensor, weight: Tensor | None = None) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def swiglu_fp32(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return F.silu(gate) * up


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), -1).to(x.dtype)


def rotate_neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2).to(x.dtype)


def quantize(x: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Values and scale, which is per row unless it is given."""
    x = x.float()
    limit = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    if scale is None:
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / limit
    values = (x / scale).clamp(-limit, limit)
    return (values.round() if dtype == torch.int8 else values).to(dtype), scale

"""Random inputs with the shapes and magnitudes that models have."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

STRIDED, MISALIGNED = "strided", "misaligned"


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    positions: Tensor

    def packed(self) -> Tensor:
        """The one table that serving libraries take."""
        return torch.cat((self.cos, self.sin), -1)


@dataclass(frozen=True)
class Draw:
    device: str
    dtype: torch.dtype
    view: str = ""

    def __call__(self, *shape: int) -> Tensor:
        """An activation. Strided, it has a gap after each row; misaligned, it starts one element into its buffer."""
        randn = partial(torch.randn, device=self.device, dtype=self.dtype)
        if self.view == STRIDED:
            return randn(*shape[:-1], shape[-1] + 64)[..., : shape[-1]]
        return randn(math.prod(shape) + 1)[1:].view(shape) if self.view == MISALIGNED else randn(shape)

    def near(self, centre: float, *shape: int) -> Tensor:
        """A parameter: weights lie near 1, biases near 0."""
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(centre, 0.25)

    def scalar(self, value: float) -> Tensor:
        return torch.full((1,), value, device=self.device)

    def targets(self, count: int, classes: int) -> Tensor:
        return torch.randint(classes, (count,), device=self.device)

    def distinct(self, count: int, stop: int) -> Tensor:
        return torch.randperm(stop, device=self.device)[:count]

    def angles(self, *shape: int) -> tuple[Tensor, Tensor]:
        """The fp32 cosines and sines of random angles."""
        angles = torch.empty(shape, device=self.device).uniform_(-torch.pi, torch.pi)
        return angles.cos(), angles.sin()

    def rotary(self, tokens: int, columns: int) -> Rotary:
        length = max(tokens, 4096)
        return Rotary(*self.angles(length, columns // 2), self.distinct(tokens, length))

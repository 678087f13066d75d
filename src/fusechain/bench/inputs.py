"""Random inputs with the shapes and magnitudes that models have."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Draw:
    device: str
    dtype: torch.dtype

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def near(self, centre: float, *shape: int) -> Tensor:
        """A parameter: weights lie near 1, biases near 0."""
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(centre, 0.25)

    def scalar(self, value: float) -> Tensor:
        return torch.full((1,), value, device=self.device)

    def distinct(self, count: int, stop: int) -> Tensor:
        return torch.randperm(stop, device=self.device)[:count]

    def angles(self, *shape: int) -> tuple[Tensor, Tensor]:
        """The fp32 cosines and sines of random angles."""
        angles = torch.empty(shape, device=self.device).uniform_(-torch.pi, torch.pi)
        return angles.cos(), angles.sin()

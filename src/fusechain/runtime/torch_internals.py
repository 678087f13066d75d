"""PyTorch's private functions that a plan calls, where the public ones cost microseconds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

bump_versions = torch._C._increment_version
forward_ad = torch.autograd.forward_ad  # Its `_current_level` is negative unless forward-mode AD is on.
transforms_active = torch._C._are_functorch_transforms_active


class Device(NamedTuple):
    allocate: Callable[..., torch.Tensor]  # (shape, strides, dtype), on the current device.
    stream: Callable[[int], Any]
    current: Callable[[], int] | None  # None where there is only one.


def device_functions(device: torch.device) -> Device:
    current = torch._C._cuda_getDevice if torch.cuda.device_count() > 1 else None
    return Device(torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getCurrentRawStream, current)  # type: ignore[attr-defined]

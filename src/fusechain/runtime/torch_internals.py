"""PyTorch's private functions, where it has no public ones or those cost microseconds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._subclasses import functional_tensor
from torch.fx import _symbolic_trace
from torch.utils import _python_dispatch, _pytree

bump_versions = torch._C._increment_version
forward_ad = torch.autograd.forward_ad  # Its `_current_level` is negative unless forward-mode AD is on.
transforms_active = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing  # type: ignore[attr-defined]
dispatch_modes = torch._C._len_torch_dispatch_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
is_zero_tensor = torch.Tensor._is_zerotensor
below_autograd = torch._C._AutoDispatchBelowAutograd


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is on."""
    return transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether a dispatch mode, a transform or another tracer is watching."""
    return bool(dispatch_modes() or is_transformed() or is_jit_tracing() or _symbolic_trace._is_fx_tracing_flag)


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones too."""
    return tensor.untyped_storage()._cdata


def tracer_tensors() -> set[type]:
    """The subclasses that `torch.compile` and `torch.export` trace with."""
    return {torch._subclasses.FakeTensor, functional_tensor.FunctionalTensor}


def register_pytree(kind: type, fields: list[str], describe: Callable[[Any], str], build: Callable[..., Any]) -> None:
    """Let an exported program return a `kind`, and save it: as its tensor `fields`, and a text for the rest."""
    _pytree.register_pytree_node(
        kind,
        lambda item: ([getattr(item, name) for name in fields], describe(item)),
        lambda values, text: build(text, *values),
        serialized_type_name=f"fusechain.{kind.__name__}",
        flatten_with_keys_fn=lambda item: ([(_pytree.GetAttrKey(n), getattr(item, n)) for n in fields], describe(item)),
    )


class Device(NamedTuple):
    allocate: Callable[..., torch.Tensor]  # (shape, strides, dtype), on the current device.
    stream: Callable[[int], Any]
    current: Callable[[], int] | None  # None where there is only one.


def device_functions(device: torch.device) -> Device:
    current = torch._C._cuda_getDevice if torch.cuda.device_count() > 1 else None
    return Device(torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getCurrentRawStream, current)  # type: ignore[attr-defined]

"""Modules over the named operations. Those with a twin in `torch.nn` take its arguments and load its state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .ops import activations, norms, residuals
from .ops.segments import Segments
from .runtime.fuse import fuse

__all__ = ["GatedRMSNorm", "GeGLU", "GroupNorm", "L2Norm", "LayerNorm", "MultiModalRMSNorm", "RMSNorm", "SwiGLU"]


@fuse
def _norm_over(
    x: Tensor, residual: Tensor | None, shape: tuple[int, ...], *affine: Any, centre: bool, eps: float
) -> Any:
    if x.shape[x.ndim - len(shape) :] != shape:
        raise ValueError(f"x has shape {list(x.shape)}, but must end in the module's {list(shape)}")
    weight, bias = (None if values is None else values.flatten() for values in affine)

    h = x if residual is None else residuals.add_residual(x, residual)
    rows = (h[None] if h.ndim == len(shape) else h).flatten(-len(shape))
    y = (norms.layer_norm if centre else norms.rms_norm)(rows, weight, bias, eps=eps, out_dtype=x.dtype).view_as(x)
    return y if residual is None else (y, h)


def _by_twin(norm: Callable[[Tensor], Tensor], x: Tensor, residual: Tensor | None) -> Any:
    """The named operations compute in fp32, so float64 is left to PyTorch."""
    return norm(x) if residual is None else (norm(h := x + residual), h)


class RMSNorm(torch.nn.RMSNorm):
    """`rms_norm`. Given a residual too, it returns ``(rms_norm(h), h)`` for their sum ``h``."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if x.dtype == torch.float64:
            return _by_twin(super().forward, x, residual)
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        return _norm_over(x, residual, self.normalized_shape, self.weight, None, centre=False, eps=eps)


class LayerNorm(torch.nn.LayerNorm):
    """`layer_norm`. Given a residual too, it returns ``(layer_norm(h), h)`` for their sum ``h``."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        if input.dtype == torch.float64:
            return _by_twin(super().forward, input, residual)
        return _norm_over(input, residual, self.normalized_shape, self.weight, self.bias, centre=True, eps=self.eps)


class GroupNorm(torch.nn.GroupNorm):
    """`group_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == torch.float64:
            return super().forward(input)
        return norms.group_norm(input, self.num_groups, self.weight, self.bias, eps=self.eps)


@fuse
def _zero_centred_norm(x: Tensor, weight: Tensor, segments: Segments | None, eps: float, out_dtype: Any) -> Any:
    return norms.rms_norm(x, weight + 1, eps=eps, segments=segments, out_dtype=out_dtype)


class MultiModalRMSNorm(torch.nn.Module):
    """MagiHuman's norm: a flat, zero-centred weight for each of `modalities`, with the 1 added in its dtype."""

    def __init__(
        self,
        width: int,
        modalities: int = 1,
        eps: float = 1e-6,
        *,
        out_dtype: torch.dtype | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.width, self.modalities, self.eps, self.out_dtype = width, modalities, eps, out_dtype
        self.weight = torch.nn.Parameter(torch.zeros(modalities * width, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.weight)

    def forward(self, x: Tensor, segments: Segments | None = None) -> Tensor:
        """`segments` has the number of rows of each modality. With one modality, it isn't needed."""
        if segments is None and self.modalities > 1:
            raise ValueError(f"segments is missing, but must give the rows of each of {self.modalities} modalities")
        return _zero_centred_norm(x, self.weight, segments if self.modalities > 1 else None, self.eps, self.out_dtype)

    def extra_repr(self) -> str:
        return f"{self.width}, modalities={self.modalities}, eps={self.eps}"


class GatedRMSNorm(torch.nn.Module):
    """`gated_rms_norm` with a weight of its own, and that operation's options."""

    def __init__(self, width: int, *, device: Any = None, dtype: torch.dtype | None = None, **options: Any) -> None:
        super().__init__()
        self.options = options
        self.weight = torch.nn.Parameter(torch.ones(width, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)

    def forward(self, x: Tensor, gate: Tensor) -> Any:
        return norms.gated_rms_norm(x, gate, self.weight, **self.options)


class _Stateless(torch.nn.Module):
    operation: Callable[..., Any]

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    def forward(self, *tensors: Tensor) -> Any:
        return self.operation(*tensors, **self.options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class L2Norm(_Stateless):
    """`l2_norm`, with that operation's options."""

    operation = staticmethod(norms.l2_norm)


class SwiGLU(_Stateless):
    """`swiglu`, with that operation's options."""

    operation = staticmethod(activations.swiglu)


class GeGLU(_Stateless):
    """`geglu`, with that operation's options."""

    operation = staticmethod(activations.geglu)

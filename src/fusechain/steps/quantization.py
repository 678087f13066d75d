"""What quantisation needs beyond plain PyTorch: a cheap exact division, fp4 codes, and a loud end to gradients."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..graph.errors import UnsupportedError
from ..graph.nodes import Constant, Expand, Node, RefuseGradient, Step
from .arithmetic import clamp, clamp_max, clamp_min, div, rint
from .casts import cast, convert, encode, nan_from, to_e5m2_or_inf
from .registry import decomposes, gradients, traceable

NO_GRADIENT = "a quantised result has no gradient: detach it, or call the operation without quant="

shared_divide = Step("scaled", "device.divide_by_shared({0}, {1})")
bound_divide = Step("normalized", "device.divide_by_bound({0}, {1})")
to_e2m1 = Step("to_e2m1", "device.to_e2m1({0}, {1})")


def largest(dtype: torch.dtype) -> float:
    """The largest magnitude that quantisation to `dtype` gives."""
    return torch.finfo(dtype).max if dtype.is_floating_point else float(torch.iinfo(dtype).max)


@traceable
def unscale(x: Tensor, scale: Tensor | float, *, bounds: bool = False) -> Tensor:
    """``x / scale`` in fp32, by true division on every device, for a scale that many values share.

    If it `bounds` them, so that it is a normal positive number and no quotient overflows, a kernel has less to check.
    """
    return x / (scale if isinstance(scale, Tensor) else x.new_full((), scale))


decomposes(unscale)(lambda x, scale, *, bounds=False: (bound_divide if bounds else shared_divide)(x, scale))


@traceable
def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """fp32 values clamped to the finite range of `dtype` and rounded to it, ties to even."""
    clamped = x.clamp(-largest(dtype), largest(dtype))
    return (clamped if dtype.is_floating_point else clamped.round()).to(dtype)


@decomposes(saturate)
def _saturate(x: Node, dtype: torch.dtype) -> Node:
    if dtype in encode:
        return encode[dtype](x, dtype=dtype)
    clamped = x if bound_divide.made(x) else clamp(x, -largest(dtype), largest(dtype))
    return cast(clamped, dtype) if dtype.is_floating_point else convert(rint(clamped), dtype=dtype)


def as_saturation(node: Node) -> Node:
    """``(x / scale).clamp(-448, 448).to(fp8)`` as `saturate` of `unscale`, which takes half the instructions.

    The conversion clamps by itself, and hides the last bits of a tiny quotient. Any other node stays as it is.
    """
    if node.dtype not in encode or not (encode[node.dtype].made(node) or to_e5m2_or_inf.made(node)):
        return node
    x, limit = node.operands[0], largest(node.dtype)
    x = x.operands[0] if nan_from.made(x) else x
    for step, wanted in ((clamp_max, limit), (clamp_min, -limit)):
        bound = x.operands[1].operands[0] if step.made(x) and isinstance(x.operands[1], Expand) else None
        if not (isinstance(bound, Constant) and bound.value == wanted):
            return node
        x = x.operands[0]
    if div.made(x) and isinstance(scale := x.operands[1], Expand) and scale.operands[0].shape[-1:] == (1,):
        x = shared_divide(*x.operands)
    return replace(node, operands=(x,), step=encode[node.dtype])  # type: ignore[call-arg]


@traceable
def for_thin_product(values: Tensor) -> Tensor:
    """Quantised values in fp16, which holds them exactly. A patched model's chain ends here."""
    return values.half()


decomposes(for_thin_product)(lambda values: cast(values, torch.float16))


@traceable
def fp4_codes(x: Tensor, scale: Tensor) -> Tensor:
    """``x / |scale|`` as e2m1 codes in int32: saturating, ties to even. NaN becomes a largest code."""
    # The values are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A tie goes down from an even code, and up from an odd one.
    size, ties = (x / scale).abs(), [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]
    below = torch.stack([size < tie if code % 2 else size <= tie for code, tie in enumerate(ties)]).sum(0)
    return (7 - below + 8 * x.signbit()).int()


decomposes(fp4_codes)(lambda x, scale: to_e2m1(x, scale, dtype=torch.int32))


_library = torch.library.Library("fusechain", "FRAGMENT")
_library.define("zero_or_refuse(Tensor gradient, str reason) -> Tensor")
_library.impl("zero_or_refuse", lambda gradient, reason: gradient.new_empty((), dtype=torch.float32), "Meta")
zero_or_refuse = torch.ops.fusechain.zero_or_refuse


@torch.library.impl(_library, "zero_or_refuse", "CompositeExplicitAutograd")
def _zero_or_refuse(gradient: Tensor, reason: str) -> Tensor:
    """For a compiled backward, where a gradient that never arrived is zeros. It waits for the device."""
    if gradient.float().any():
        raise UnsupportedError(reason)
    return gradient.new_zeros((), dtype=torch.float32)


class _RefuseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = source.shape, source.dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, zero_or_refuse(gradient, NO_GRADIENT).to(ctx.dtype).expand(ctx.shape)


@traceable
def refuse_gradient(value: Tensor, source: Tensor) -> Tensor:
    """A copy of `value` that is in the autograd graph if `source` is, and raises if a gradient arrives."""
    return _RefuseGradient.apply(value, source)


@gradients.register(RefuseGradient)
def _refuse(y: Node, g: Node) -> Any:
    raise UnsupportedError(NO_GRADIENT)


decomposes(refuse_gradient)(lambda value, source: RefuseGradient((value, source), value.shape, value.dtype))

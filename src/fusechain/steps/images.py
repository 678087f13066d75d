"""What lies between convolutions: norms over channels, upsampling and padding. The channels are axis 1."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..graph import expr, sizes
from ..graph.errors import UnsupportedError
from ..graph.expr import Size
from ..graph.nodes import Node, detach, expand, reshape
from ..internals import pytorch
from .arithmetic import add, fma, mul, rsqrt, sub
from .casts import as_node, cast, wide
from .norms import mean_and_squares
from .reductions import inverse_count, mean_of
from .registry import decomposes, static, varargs, with_size
from .views import concatenate, narrow, permute, repeat_interleave

MOST_SCALE = 8  # Up to it, PyTorch's rounded ``index / scale`` is the exact quotient.


def _channels(x: Node, *tables: Node | None) -> int:
    """Their number, which becomes static. The axes after them stay open."""
    known = sizes.current()
    if x.ndim < 2:
        raise UnsupportedError(f"this needs a batch and channels, but got a tensor with {x.ndim} axes")
    known.meets_image = True
    known.note_rows(x.shape[2:])
    count = known.pin(x.shape[1])
    for table in filter(None, tables):
        if (shape := list(map(known.pin, table.shape))) != [count]:
            raise RuntimeError(f"there are {count} channels, but a weight or a statistic has shape {shape}")
    return count


def _normalized(x: Node, mean: Node, scale: Node, weight: Node | None, bias: Node | None) -> Node:
    """`mean` and `scale` have one value for each channel, and perhaps for each sample."""

    def spread(table: Node) -> Node:
        return reshape(table, (*table.shape, *[1] * (x.ndim - 2)))

    centred = sub(cast(x, mean.dtype), spread(mean))
    scale = spread(mul(scale, cast(weight, scale.dtype)) if weight else scale)
    # With a bias for each sample, its gradient is one of the sums that the backward makes anyway.
    shift = bias and spread(expand(cast(bias, scale.dtype), mean.shape))
    return cast(fma(centred, scale, shift) if shift else mul(centred, scale), x.dtype)


@decomposes(
    "group_norm", probe=lambda x, num_groups, *args, **kwargs: F.group_norm(x, 1, *args[:3], **kwargs), asks_device=True
)
def _group_norm(
    x: Node, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn_enabled: bool = True
) -> Node:
    """The passes over the image keep the channels apart, so that a group's size doesn't limit their loads."""
    channels, groups, space = _channels(x, weight, bias), static(num_groups), range(2, x.ndim)
    if groups < 1 or channels % groups:
        raise RuntimeError(f"{channels} channels can't be divided into {groups} groups")
    if not x.dtype.is_floating_point:
        raise UnsupportedError(f"a norm of {x.dtype}")
    grouped = x.shape[0], groups, channels // groups
    means, squares = (reshape(each, grouped) for each in mean_and_squares(cast(x, wide(x.dtype)), space))
    mean = mean_of(means, [2])
    apart = sub(means, mean)
    variance = mean_of(fma(squares, inverse_count(x, space), mul(apart, apart)), [2])
    mean, scale = (reshape(expand(each, grouped), x.shape[:2]) for each in (mean, rsqrt(add(variance, eps))))
    return _normalized(x, mean, scale, weight, bias)


@decomposes("F.batch_norm", asks_device=True)
def _batch_norm(
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Node:
    if training or not (running_mean and running_var and input.dtype.is_floating_point):
        raise UnsupportedError("a batch norm that doesn't use its running statistics")
    _channels(input, running_mean, running_var, weight, bias)
    mean, variance = (detach(cast(each, wide(input.dtype))) for each in (running_mean, running_var))
    return _normalized(input, mean, rsqrt(add(variance, eps)), weight, bias)


def _interpolate_by_two(x: Any, size: Any = None, scale_factor: Any = None, *args: Any, **kwargs: Any) -> Any:
    """For the probe."""
    return F.interpolate(x, None, 2.0, *args, **kwargs)


@decomposes("F.interpolate", probe=_interpolate_by_two, asks_device=True)
def _interpolate(
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Node:
    known, x, given = sizes.current(), input, varargs([scale_factor if size is None else size])
    _channels(x)
    wanted = given * (x.ndim - 2) if not isinstance(scale_factor or size, list | tuple) else given
    if (
        mode not in ("nearest", "nearest-exact")
        or (size is None) == (scale_factor is None)
        or len(wanted) != x.ndim - 2
    ):
        raise UnsupportedError("an interpolation other than the nearest, with one size or scale for each axis")
    for axis, each in enumerate(wanted, 2):
        own = x.shape[axis]
        scale = static(each) if size is None else known.hint(each) // max(known.hint(own), 1)
        is_whole = size is None or known.holds("eq", each, expr.product(own, scale))
        if not (is_whole and scale in range(1, MOST_SCALE + 1) and known.holds("lt", 0, own)):
            raise UnsupportedError(f"an interpolation whose scale isn't a whole number up to {MOST_SCALE}")
        x = repeat_interleave(x, int(scale), axis)
    return x


@decomposes("pixel_shuffle", probe=lambda x, upscale_factor: F.pixel_shuffle(x, 1), asks_device=True)
def _pixel_shuffle(x: Node, upscale_factor: Any) -> Node:
    if x.ndim != 4:
        raise UnsupportedError(f"a pixel shuffle of a tensor with {x.ndim} axes")
    channels, scale, (batch, _, height, width) = _channels(x), static(upscale_factor), x.shape
    if scale < 1 or channels % scale**2:
        raise RuntimeError(f"{channels} channels can't be divided by the square of {scale}")
    channels //= scale**2
    moved = permute(reshape(x, (batch, channels, scale, scale, height, width)), (0, 1, 4, 2, 5, 3))
    return reshape(moved, (batch, channels, expr.product(height, scale), expr.product(width, scale)))


@decomposes("pixel_unshuffle", probe=lambda x, downscale_factor: F.pixel_unshuffle(x, 1), asks_device=True)
def _pixel_unshuffle(x: Node, downscale_factor: Any) -> Node:
    known, scale = sizes.current(), static(downscale_factor)
    if x.ndim != 4:
        raise UnsupportedError(f"a pixel shuffle of a tensor with {x.ndim} axes")
    if scale < 1 or any(known.hint(size) % scale for size in x.shape[2:]):
        raise RuntimeError(f"an image of {list(known.hint(x.shape[2:]))} can't be divided by {scale}")
    channels, (height, width) = _channels(x), (known.quotient(size, scale) for size in x.shape[2:])
    moved = permute(reshape(x, (x.shape[0], channels, height, scale, width, scale)), (0, 1, 3, 5, 2, 4))
    return reshape(moved, (x.shape[0], channels * scale**2, height, width))


def _pad_by_one(x: Any, pad: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    return F.pad(x, [min(amount, 1) for amount in pad], *args, **kwargs)


@decomposes("F.pad", pytorch.pad, probe=_pad_by_one, asks_device=True)
def _pad(x: Node, pad: Sequence[Size], mode: str = "constant", value: Any = None) -> Node:
    known = sizes.current()
    if mode not in ("constant", "replicate", "reflect") or not all(known.holds("le", 0, amount) for amount in pad):
        raise UnsupportedError("circular or negative padding")
    if mode != "constant" and x.dtype == torch.bool:
        raise UnsupportedError(f"{mode} padding of truth values")
    if x.ndim >= 4 and any(known.hint(tuple(pad[:2]))) and any(known.hint(tuple(pad[2:4]))):
        known.meets_image = True
        pad = list(map(static, pad))
    fill = as_node(0 if value is None else value, x.dtype)
    for axis, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2]):
        if mode == "constant":
            left, right = ([expand(fill, with_size(x.shape, axis, amount))] for amount in (before, after))
        else:
            left, right = _borders(x, axis, static(before), static(after), mode)
        x = concatenate([*left, x, *right], axis)
    return x


def _borders(x: Node, axis: int, before: int, after: int, mode: str) -> tuple[list[Node], list[Node]]:
    size, step = x.shape[axis], int(mode == "reflect")
    if not sizes.current().holds("lt", step * max(before, after), size):
        raise RuntimeError(f"an axis of size {sizes.current().hint(size)} is too short for this padding")
    line = functools.partial(narrow, x, axis, length=1)
    if step:
        return [line(n) for n in range(before, 0, -1)], [line(expr.total(size, -2 - n)) for n in range(after)]
    ends = [(0, before), (expr.total(size, -1), after)]
    left, right = ([expand(line(place), with_size(x.shape, axis, count))] for place, count in ends)
    return left, right

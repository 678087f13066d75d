"""Whether two strided tensors share memory, also where they interleave as the views of a packed QKV do."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

Axes = tuple[tuple[int, int], ...]  # Stride in bytes and size, from the longest stride down.


def _axes(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Axes:
    found = [(stride * itemsize, size) for stride, size in zip(strides, shape) if size > 1 and stride]
    merged = [(1, itemsize)]
    for stride, size in sorted(found):
        if stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0], merged[-1][1] * size)
        else:
            merged.append((stride, size))
    return tuple(reversed(merged))


def _span(axes: Axes) -> int:
    return 1 + sum(stride * (size - 1) for stride, size in axes)


def _meet(a: Axes, b: Axes, gap: int) -> bool:
    """Whether `a`, and `b` starting `gap` bytes after it, have a byte in common."""
    if gap >= _span(a) or -gap >= _span(b):
        return False
    if len(a) == len(b) == 1:
        return True
    if a[0] < b[0]:
        return _meet(b, a, -gap)
    # Only a few steps along the longest stride can bring the rest of one within reach of the other.
    (stride, size), a = a[0], a[1:]
    lowest, b = (1 - b[0][1], b[1:]) if b[0][0] == stride and len(b) > 1 else (0, b)
    steps = range(max(lowest, (gap - _span(a)) // stride + 1), min(size, -((-gap - _span(b)) // stride)))
    return any(_meet(a, b, gap - step * stride) for step in steps)


@functools.lru_cache(maxsize=4096)
def _overlap(gap: int, a: tuple, b: tuple) -> bool:
    return 0 not in (*a[0], *b[0]) and _meet(_axes(*a), _axes(*b), gap)


def overlap(a: Tensor, b: Tensor) -> bool:
    return _overlap(b.data_ptr() - a.data_ptr(), (a.shape, a.stride(), a.itemsize), (b.shape, b.stride(), b.itemsize))


def overlaps_itself(tensor: Tensor) -> bool:
    """True unless each stride steps over everything within it."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride < reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False


def check(written: dict[str, Tensor], others: dict[str, Tensor]) -> None:
    """Refuse a written tensor that shares memory with itself or with any other operand."""
    for name, tensor in written.items():
        if overlaps_itself(tensor):
            raise ValueError(f"{name} is written, but its elements share memory; pass a tensor that isn't expanded")
        for other_name, other in (written | others).items():
            if other_name != name and overlap(tensor, other):
                raise ValueError(
                    f"{name} is written, but partly overlaps {other_name}; pass the very same view, or separate memory"
                )

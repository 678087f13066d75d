"""Where PyTorch's layouts depend on more than the order of the axes.

`cat`, padding and the operations on images give a channels-last result if their operands pass a test of the strides.
That test also reads the strides of axes of size 1, and it fails for an empty image and for some slices with a step.
So ``pixels.permute(2, 0, 1)[None]`` has its channels last in memory, and is padded to a contiguous image all the same.
A trace follows the real strides of such tensors, and its plan serves only calls whose strides have the same pattern.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

IMAGE_AXES = (4, 5)


def may_be_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    if len(shape) not in IMAGE_AXES:
        return False
    # With one channel or a width of 1, the two strides can be equal. With one pixel too, that is a contiguous table.
    return 0 < strides[1] < strides[-1] or (0 < strides[1] == strides[-1] and max(shape[2:]) > 1)


def exact_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from the outermost in memory, with those of size 1 where their strides put them."""
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] <= 1, axis)))


def resized(shape: Sequence[int], strides: Sequence[int], new_shape: Sequence[int]) -> tuple[int, ...]:
    """Strides for another shape, in the same order. They leave a gap, or fall short, wherever these do.

    For the shape (3, 8, 5), the strides (100, 1, 8) leave a gap outside the 40 inner elements. For (2, 2, 2), they
    become (5, 1, 2).
    """
    new, span, new_span = [0] * len(shape), 1, 1
    inner, new_inner = 0, 0  # The strides of the axis before.
    for axis in reversed(exact_order(shape, strides)):
        if stride := strides[axis]:
            if stride >= span:
                new[axis] = new_span + (stride > span)
            else:  # It falls short of the span within it, as after a slice with a step.
                new[axis] = max(new_span - 1, new_inner + (stride > inner))
            inner, new_inner = stride, new[axis]
            span, new_span = inner * max(shape[axis], 1), new_inner * max(new_shape[axis], 1)
    return tuple(new)


@functools.lru_cache(1024)
def pattern(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A shape with sizes of 2 at most, and its strides. PyTorch treats tensors of one pattern alike."""
    tiny = tuple(min(size, 2) for size in shape)
    return tiny, resized(shape, strides, tiny)

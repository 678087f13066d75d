"""Whether a contender computed the same thing as the reference.

This tells right work from wrong work across libraries that round at different points. It is no test of accuracy.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

CHUNK = 2**24  # Bounds the fp32 temporaries: many processes check large cases at once.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WrongResult(Exception):
    pass


def tensors(value: Any) -> list[Tensor]:
    """The tensors in nested tuples and lists; a quantised result counts as its values and its scale."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors(item)]
    return tensors((value.values, value.scale)) if hasattr(value, "dequantize") else []


def compare(results: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype, *, exact: bool = False) -> float:
    """The share of values that are equal bit for bit. Raises if rounding in `dtype` can't explain the rest."""
    if len(results) != len(expected):
        raise WrongResult(f"{len(results)} results, but the reference has {len(expected)}")
    equal = 0
    for index, (got, want) in enumerate(zip(results, expected, strict=True)):
        # References give packed fp4 and power-of-two scales as bytes, whose distance means nothing.
        is_code = want.dtype == torch.uint8 and got.itemsize == 1
        if got.numel() != want.numel() or (got.dtype != want.dtype and not is_code):
            raise WrongResult(f"result {index} is {_describe(got)}, but the reference is {_describe(want)}")
        bits = INTEGERS[want.itemsize]
        same = sum(int((a == b).count_nonzero()) for a, b in _chunks(got.view(bits), want.view(bits)))
        if same < want.numel():
            if exact or (is_code and same < 0.98 * want.numel()):
                raise WrongResult(f"result {index} differs from the reference in {want.numel() - same} values")
            if not is_code:
                _require_close(index, got, want, dtype)
        equal += same
    return equal / sum(want.numel() for want in expected)


def relative_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The RMS error of the worst result over its RMS value, for models, where rounding adds up over the layers."""
    pairs = zip(results, expected, strict=True)
    return float(torch.stack([(got.float() - want).norm() / want.float().norm() for got, want in pairs]).max())


def _require_close(index: int, got: Tensor, want: Tensor, dtype: torch.dtype) -> None:
    is_quantised = want.itemsize == 1
    tolerance = 2**-4 if is_quantised else max(2 * torch.finfo(dtype).eps, 1e-5)
    typical = math.sqrt(sum(float(b.float().square().sum()) for b in want.flatten().split(CHUNK)) / want.numel())
    squares, outliers = 0.0, 0
    for a, b in _chunks(got, want):
        error = (a.float() - b.float()).abs()
        squares += float(error.square().sum())
        outliers += int((error > 4 * tolerance * (b.float().abs() + typical)).count_nonzero())
    error_rms = math.sqrt(squares / want.numel())
    # A last-bit difference can tip a block's scale over a step, and move all the values of that block.
    allowed_outliers = want.numel() // 10_000 if is_quantised else 0
    if not error_rms <= tolerance * typical or outliers > allowed_outliers:
        raise WrongResult(f"result {index} is off by {error_rms:.3g} in {typical:.3g} (RMS), with {outliers} outliers")


def _chunks(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(a.flatten().split(CHUNK), b.flatten().split(CHUNK), strict=True)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"

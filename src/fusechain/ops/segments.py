"""Runs of rows with their own weights, as multi-modal models have for video, audio and text tokens."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from ..steps.indexing import look_up
from . import checks
from .formats import row_numbers

Segments = Sequence[int] | Tensor


def run_of_each_row(segments: Segments, x: Tensor) -> Tensor:
    """Lengths on the device can't be checked without waiting for it. If they are wrong, every row gets -1."""
    row = row_numbers(x)
    if isinstance(segments, Tensor):
        if checks.indexes("segments", segments, x).ndim != 1:
            raise ValueError(f"segments has shape {list(segments.shape)}, but must be a list of lengths")
        lengths: Sequence = segments.long().unbind() if segments.device == x.device else segments.tolist()
    elif isinstance(segments, list | tuple) and all(isinstance(n, Integral | torch.SymInt) for n in segments):
        lengths = [length if isinstance(length, int | torch.SymInt) else int(length) for length in segments]
    else:
        raise TypeError(f"segments is {segments!r}, but must be a list of ints or an integer tensor")
    if not lengths:
        raise ValueError("segments is empty, but needs at least one length")
    ends = list(itertools.accumulate(lengths))
    valid = ends[-1] == row.numel()
    for length in lengths:
        valid = valid & (length >= 0)
    run = sum((row >= end for end in ends[:-1]), torch.zeros_like(row))
    if isinstance(valid, Tensor):
        return torch.where(valid, run, -1)
    if not valid:
        raise ValueError(f"segments is {list(lengths)}, but must be lengths that add up to x's {row.numel()} rows")
    return run


def per_run(name: str, table: Tensor, run: Tensor, count: int, x: Tensor) -> Tensor:
    """Each row's own line of a ``[runs, columns]`` or flat table, in fp32."""
    values, width = checks.floats(name, table), x.shape[-1]
    if values.shape not in ((count, width), (count * width,)):
        raise ValueError(
            f"{name} has shape {list(values.shape)}, but {count} segments of {width} columns "
            f"need [{count}, {width}] or [{count * width}]"
        )
    return look_up(values.reshape(count, width), run, learned=True)

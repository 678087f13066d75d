"""Attention for one token of each sequence, in a replayed step.

For a few sequences it takes half of cuDNN's time, and on any GPU it reads shared heads of keys only once. The keys are
split among programs until the GPU is full, and a chain joins the splits.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..internals import pytorch
from ..kernel.codegen.parameters import pointer_type
from ..kernel.kernels import Kernel, Parameter
from ..kernel.launch import driver
from ..kernel.schedule.footprint import power_of_two
from ..kernel.schedule.tuning import H100
from ..kernel.target import Target
from ..tracing.trace import trace
from .fuse import fuse
from .routes import start_compiling

_SOURCE = """import triton
import triton.language as tl

from fusechain.steps.device_attention import attend


@triton.jit
def attention_kernel(query, key, value, mask, out, log_sums, {strides}, scale, length, splits):
    {wait}
    attend((query, key, value, mask), ({strides}), out, log_sums, scale, length, splits, {constants})
"""

_seen: set[Any] = set()
_started: set[Any] = set()  # The calls of `join_splits` whose kernels are compiling.


def suits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """For operands that `F.scaled_dot_product_attention` has taken. In fp32, PyTorch's sums are more exact."""
    tensors = [query, key, value, *([] if mask is None else [mask])]
    if any(x.ndim != 4 or x.stride(3) != 1 or not x.numel() for x in tensors) or query.itemsize > 2:
        return False
    is_whole = key.shape[:3] == value.shape[:3] and len(key) == len(query) and query.shape[1] % key.shape[1] == 0
    group, size = query.shape[1] // key.shape[1] * query.shape[2], max(key.shape[3], value.shape[3])
    fits = size <= 256 and power_of_two(group) * power_of_two(size) <= 8192  # A program holds its group's results.
    return is_whole and fits and (mask is None or mask.shape[3] == key.shape[2])


def prewarm() -> None:
    """Compile for every number of splits, with each kind of operands so far."""
    for (device, *kinds), count in itertools.product(list(_seen), range(H100.plain.most_splits.bit_length())):
        tensors: Any = [kind and torch.zeros(kind[0], dtype=kind[1], device=device) for kind in kinds]
        prepare(tensors[0], tensors[1], tensors[2], tensors[3], None, 2**count)(*tensors)


def prepare(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, splits: int = 0
) -> Callable[..., Any]:
    """Starts to compile, and returns a function of four operands like these."""
    shape = (*query.shape[:3], value.shape[3])
    query, mask = _one_token(query, mask)
    if not splits:
        _seen.add((query.device, *(x if x is None else (x.shape, x.dtype) for x in _small(query, key, value, mask))))
    target, (batch, heads, _, size) = driver.target_or_h100(query.device), query.shape
    splits = splits or _splits(batch * key.shape[1], key.shape[2], target)
    factor = size**-0.5 if scale is None else scale
    dtype = query.dtype if splits == 1 else torch.float32
    driver.start(kernel_for(query, key, value, mask, dtype, target), target, query.device)
    if splits > 1 and (kind := (query.device, batch, heads, splits, shape[3], query.dtype)) not in _started:
        _started.add(kind)
        blanks = (torch.empty(batch, heads, splits, width, dtype=dtype, device="meta") for width in (shape[3], 1))
        start_compiling(trace(join_splits.fused.function, (*blanks, query.dtype), {}, query.device))

    def plan(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        query, mask = _one_token(query, mask)
        out = query.new_empty((batch, heads, splits, value.shape[3]), dtype=dtype)
        log_sums = query.new_empty((batch, heads, splits, 1), dtype=torch.float32)
        operands = _operands(query, key, value, mask)
        arguments = [*(x.data_ptr() for x in (*operands, out, log_sums)), *_strides(operands), factor, key.shape[2]]
        loaded = driver.load(kernel_for(query, key, value, mask, dtype, target), target, query.device)
        stream = pytorch.device_functions(query.device).stream(query.device.index)
        loaded.run(batch * key.shape[1] * splits, 1, 1, stream, *loaded.leading, *arguments, splits)
        return (out if splits == 1 else join_splits(out, log_sums, query.dtype)).view(shape)

    return plan


@fuse
def join_splits(parts: Tensor, log_sums: Tensor, dtype: torch.dtype) -> Tensor:
    return (log_sums.softmax(2) * parts).sum(2, keepdim=True).to(dtype)


def _one_token(query: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """transformers may pass the heads that share their keys as several tokens of one head."""
    if mask is not None and mask.shape[1:3] != (1, 1):
        mask = mask.expand(-1, *query.shape[1:3], -1).flatten(1, 2).unsqueeze(2)
    return query.flatten(1, 2).unsqueeze(2), mask


def _small(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> list[Tensor | None]:
    """Operands that take the same kernel."""
    length = key.shape[2] % 16 or 16
    return [query[:2], key[:2, :, :length], value[:2, :, :length], mask if mask is None else mask[:2, ..., :length]]


def _splits(programs: int, length: int, target: Target) -> int:
    limits = target.tuning.plain
    if 2 * programs >= limits.attention_programs and length <= limits.unsplit_length:
        return 1
    most = min(limits.attention_programs // programs, length // limits.attention_block, limits.most_splits)
    return power_of_two(max(most, 1) + 1) // 2


def _operands(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Without a mask, the queries stand in for one that is never read."""
    return [query, key, value, query if mask is None else mask.expand(*query.shape[:3], -1)]


def _strides(operands: list[Tensor]) -> list[int]:
    return [stride * (size > 1) for x in operands for size, stride in zip(x.shape[:3], x.stride())]


def kernel_for(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dtype: torch.dtype, target: Target
) -> Kernel:
    """It serves any batch and length. `dtype` is that of its result."""
    operands, limits = _operands(query, key, value, mask), target.tuning.plain
    sizes = key.shape[3], value.shape[3]
    fitting = limits.attention_step_bytes // (2 * power_of_two(max(sizes)) * key.itemsize)
    masking = "none" if mask is None else "boolean" if mask.dtype == torch.bool else "additive"
    block, stages = min(limits.attention_block, fitting), 3 if target.is_hopper_or_later else 2
    strides = {f"stride_{n}": stride for n, stride in enumerate(_strides(operands))}
    source = _SOURCE.format(
        strides=", ".join(strides),
        wait="tl.extra.cuda.gdc_wait(); tl.extra.cuda.gdc_launch_dependents()" * target.is_hopper_or_later,
        constants=repr([key.shape[1], query.shape[1] // key.shape[1], *sizes, block, stages, masking])[1:-1],
    )
    pointers = zip(("query", "key", "value", "mask"), operands)
    parameters = [
        *((name, pointer_type(x.dtype), _divisor(x.data_ptr())) for name, x in pointers),
        ("out", pointer_type(dtype), 16),
        ("log_sums", "*fp32", 16),
        *((name, "i64", _divisor(stride)) for name, stride in strides.items()),
        ("scale", "fp32", 1),
        ("length", "i32", _divisor(key.shape[2])),
        ("splits", "i32", 1),
    ]
    return Kernel("attention_kernel", source, tuple(Parameter(*each) for each in parameters), 128, None, 1)


def _divisor(number: int) -> int:
    return 1 if number % 16 else 16

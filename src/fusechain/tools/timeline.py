"""Where a step's GPU time goes, from the intervals of its kernels."""

import re
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

LIBRARY = re.compile(r"nvjet|gemm|gemv|xmma|cutlass|cublas|splitk|cudnn|flash|fmha|convolve|vol2col|triton_tem_", re.I)
# Triton's kernels are named after the operations or modules around them, such as cuDNN's attention.
# Any kernel written in CuTe's Python, such as Liger's RoPE for training, is named after CUTLASS.
GENERATED = re.compile(r"triton_(?!tem_)\w+|\w+_kernel|kernel_cutlass_.*")
ATTENTION = re.compile(r"sdpa|flash|fmha|attention|attn", re.I)
CLOCK_MARGIN_S = 0.01  # The profiler drops a kernel that the GPU's clock puts outside the host's window.


class KernelTime(NamedTuple):
    """For each step."""

    name: str
    is_product: bool
    launches: float
    us: float


def record(call: Callable[[], Any], count: int) -> list[tuple[str, float, float]]:
    """The name, start and end, in µs, of every kernel and copy in `count` calls."""
    if not torch.cuda.is_available():
        raise RuntimeError("a profile needs a GPU; without one, the report of fc.patch shows what would be fused")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        time.sleep(CLOCK_MARGIN_S)
        for _ in range(count):
            call()
            torch.cuda.synchronize()
        time.sleep(CLOCK_MARGIN_S)
    on_gpu = [event for event in profiler.events() or () if event.device_type == torch.autograd.DeviceType.CUDA]
    if not on_gpu:
        raise RuntimeError("the profiler saw no kernel")
    return [(e.name, e.time_range.start, e.time_range.end) for e in on_gpu if not e.is_user_annotation]


def is_attention(name: str) -> bool:
    return bool(ATTENTION.search(name))


def is_product(name: str) -> bool:
    """Whether a kernel belongs to a matrix product, a convolution or attention."""
    return bool(LIBRARY.search(name)) and not GENERATED.fullmatch(name)


def summarise(intervals: Iterable[tuple[str, float, float]], steps: int) -> list[KernelTime]:
    """Each kernel's launches and µs per step, the longest first, from (name, start, end) on one stream.

    With dependent launch a kernel starts early and waits, so its time counts from the end of the one before.
    """
    times: dict[str, list[float]] = {}
    busy_until = float("-inf")
    for name, start, end in sorted(intervals, key=lambda interval: interval[1]):
        times.setdefault(name, []).append(max(end - max(start, busy_until), 0))
        busy_until = max(busy_until, end)
    kernels = [KernelTime(name, is_product(name), len(us) / steps, sum(us) / steps) for name, us in times.items()]
    return sorted(kernels, key=lambda kernel: -kernel.us)

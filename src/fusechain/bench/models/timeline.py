"""Where a step's GPU time goes, from the intervals of its kernels."""

import re
from collections.abc import Iterable

from ..record import KernelTime

LIBRARY = re.compile(r"nvjet|gemm|gemv|xmma|cutlass|cublas|splitk|cudnn|flash|fmha|convolve|vol2col|triton_tem_", re.I)
# Triton's kernels are named after the operations or modules around them, such as cuDNN's attention.
# Any kernel written in CuTe's Python, such as Liger's RoPE for training, is named after CUTLASS.
GENERATED = re.compile(r"triton_(?!tem_)\w+|\w+_kernel|kernel_cutlass_.*")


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

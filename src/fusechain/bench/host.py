"""The host's time per eager call."""

import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F

from .case import Call, Case
from .compare import tensors
from .gpu import Gpu
from .inputs import Draw

YARDSTICK = "F.rms_norm"
ROUNDS, CALLS = 9, 40
NEW_ROW_COUNTS = 24  # Fewer than lie between two small cases of a job, which may share a process.


def per_call(case: Case, calls: dict[str, Call], gpu: Gpu) -> dict[str, float]:
    """Median µs per call, taking turns with PyTorch's own RMSNorm."""
    draw = Draw(gpu.device, case.dtype)
    calls = {YARDSTICK: partial(F.rms_norm, draw(32, 4096), (4096,), draw(4096), 1e-6), **calls}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            gpu.synchronize()
            call()
            samples[name].append(_microseconds([call] * CALLS) / CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def new_rows(case: Case, gpu: Gpu) -> float:
    """How many µs longer our first call with a row count takes than our second."""
    calls = [case.job.ours(*case.with_more_tokens(n + 1).inputs(gpu.device)) for n in range(NEW_ROW_COUNTS)]
    gpu.synchronize()
    first, second = (statistics.median(_microseconds([call]) for call in calls) for _ in range(2))
    return first - second


def count_tensors(call: partial[Any]) -> tuple[int, int]:
    """A call's operands and results, which set its allowance. A static scale that is handed back is no result."""
    operands = tensors([call.args, [*call.keywords.values()]])
    addresses = {operand.data_ptr() for operand in operands}
    return len(operands), sum(result.data_ptr() not in addresses for result in tensors(call()))


def _microseconds(calls: Sequence[Call]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return 1e6 * (time.perf_counter() - start)

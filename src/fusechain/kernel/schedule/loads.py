"""When a program issues its loads, so that memory stays busy. None of this changes a result.

The percentages are shares of copy speed on an H100.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..lower.sections import Section
from ..target import REGISTERS, Target, share_of_registers
from .footprint import Footprint
from .schedules import THREADS

PREFETCHED_BYTES = 4 * 2**20  # From 3 to 5 MB serve alike. More is evicted before its turn.


def place_loads(tile: Footprint, target: Target, launch: Sequence[Section]) -> None:
    """Complete the tiling of one of the sections of a `launch`."""
    tiling, section = tile.tiling, tile.section
    is_alone = sum(bool(part.loads) for part in launch) == 1
    loads, streamed = section.loads, section.streamed_loads
    # Past the limit, an SM could hold only one program.
    registers = sum(tiling.filled(load.axes) * tile.element_bytes(load) // 4 for load in loads)
    tiling.late_tables = registers > 24000
    waits = bool(tile.reductions) and is_alone and target.is_hopper_or_later
    if waits and section.rows and tiling.programs_per_row == tiling.cluster:
        tiling.ahead = _tiles_ahead(tile)
    if tiling.looped:
        return
    if section.sums_rows:
        if tiling.clustered and any(load.reductions for load in loads):  # Triton can't move an exchange ahead.
            return
        in_loop = [load for load in loads if not load.axes.isdisjoint(section.rows)]
        # Triton doesn't reliably give two sections' pipelines the same memory, though a program runs only one.
        room = target.shared_bytes * 3 // 4 // sum(part.sums_rows for part in launch)
        fitting = room // (tile.moved(in_loop) * tiling.rows) + 1
        step = sum(tiling.filled(v.axes) * v.dtype.itemsize for v in streamed if not v.operands[1:]) * tiling.rows
        tiling.stages = min(fitting, 4 if step <= 24 * 1024 and not tiling.clustered else 3)
    elif waits and len(loads) > 1:
        # The fence saves a small batch 0.2 µs, but with more registers than this it costs a large one 3%.
        tiling.fence, tiling.bypass_l1 = registers <= 11000, tile.vector >= 8 and not tile.is_misaligned
        is_one_row = tile.vector >= 4 and len(streamed) == 1
        if is_one_row and 8192 < tile.width <= 16384 and tile.held(*tile.axes) < 17000:
            # Two programs then share an SM: 90% against 79% for an fp32 LayerNorm of width 131,072.
            tiling.late_tables, tiling.registers = True, share_of_registers(tiling.threads, programs=2)
        elif tiling.clustered:
            # 96% against 83% for a LayerNorm of width 65,536.
            tiling.late_tables |= is_one_row and registers > 40 * tiling.threads
        elif tiling.late_tables and tile.vector <= 2:  # Told how many it has, ptxas overlaps the weights' loads.
            needed = sum(tiling.filled(load.axes) for load in streamed) + 40 * tiling.threads
            tiling.registers, tiling.ahead = share_of_registers(tiling.threads, REGISTERS // needed), 0


def _tiles_ahead(tile: Footprint) -> int:
    """With few programs on an SM, memory would idle while they reduce. A prefetch gains up to 25 points."""
    tiling, spans = tile.tiling, tile.section.streamed_spans
    if tile.section.sums_rows:  # Triton's own pipeline takes only loads of 4 bytes or more.
        is_pipelined = all(tile.vector * buffer.dtype.itemsize >= 4 for buffer in spans)
        return int(tile.is_wide_sum and not is_pipelined and not tiling.looped)
    row_bytes = sum(length * buffer.dtype.itemsize for buffer, (_, length) in spans.items())
    is_wide = tiling.cluster > 1 or (tiling.threads >= 256 and (tile.width > 5120 or tile.vector < 8))
    # More tensors, or longer rows, keep memory busy as it is, and would crowd the cache.
    is_few = 0 < len(spans) <= (1 if tiling.looped else 2) and row_bytes <= 2**17 * min(tiling.cluster, 2)
    is_wanted = is_few and tiling.rows == 1 and (is_wide or (tile.is_sparse and tiling.threads >= THREADS))
    return min(PREFETCHED_BYTES // row_bytes, 64 if tiling.clustered else 256) if is_wanted else 0

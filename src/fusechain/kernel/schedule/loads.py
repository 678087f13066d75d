"""When a program issues its loads, so that memory stays busy. None of this changes a result."""

from __future__ import annotations

from dataclasses import replace

from ..target import REGISTERS, share_of_registers
from .footprint import Footprint
from .tiling import Tiling


def placed(tile: Footprint) -> Tiling:
    """The tile's tiling, completed."""
    tiling, section = tile.tiling, tile.section
    is_alone = sum(bool(part.loads) for part in tile.launch) == 1
    waits = bool(tile.section.folds) and is_alone and tile.target.is_hopper_or_later
    registers = sum(tiling.filled(load.axes) * tile.element_bytes(load) // 4 for load in section.loads)
    ahead = (
        _tiles_ahead(tile)
        if waits
        and section.rows
        and (section.sums_rows or not section.groups)
        and tiling.programs_per_row == tiling.cluster
        else 0
    )
    tile = tile.changed(late_tables=registers > tile.limits.late_tables_from, ahead=ahead)
    if tiling.looped:
        return tile.tiling
    if section.sums_rows:
        return replace(tile.tiling, stages=stages(tile))
    if waits and _is_busy(tile):
        tile = tile.changed(registers=share_of_registers(tiling.threads, tile.limits.busy_programs))
    return _overlapped(tile, registers) if waits and len(section.loads) > 1 else tile.tiling


def stages(tile: Footprint) -> int:
    """How many steps of a loop over rows are in flight."""
    tiling, section, limits = tile.tiling, tile.section, tile.limits
    if tiling.clustered and any(load.folds for load in section.loads):  # Triton can't move an exchange ahead.
        return 1
    in_loop = [load for load in section.loads if not load.axes.isdisjoint(section.rows)]
    # Triton doesn't reliably give two sections' pipelines the same memory, though a program runs only one.
    room = int(tile.target.shared_bytes * limits.pipeline_share) // sum(part.sums_rows for part in tile.launch)
    step = sum(tiling.filled(x.axes) * x.dtype.itemsize for x in section.streamed_loads if not x.conditions)
    is_deep = step * tiling.rows <= limits.deep_pipeline_bytes and not tiling.clustered
    most = limits.narrow_stages if tiling.threads < limits.threads and section.folds else 4 if is_deep else 3
    return min(room // (tile.moved(in_loop) * tiling.rows) + 1, most)


def _is_busy(tile: Footprint) -> bool:
    """Whether a small program has one 16-bit row, and waits or computes for long. More of them hide that."""
    tiling, limits = tile.tiling, tile.limits
    is_long = tile.only_quantises if tile.width > limits.wide_width else len(tile.section.folds) > 2
    is_small = tiling.threads == limits.threads and tiling.rows == 1 and not tiling.clustered
    return is_long and is_small and tile.inputs == 1 and tile.vector >= 8


def _overlapped(tile: Footprint, registers: int) -> Tiling:
    """For a row that is reduced, with other loads beside it. `registers` is what all its loads take."""
    limits, threads, streamed = tile.limits, tile.tiling.threads, tile.section.streamed_loads
    bypass_l1, spare = tile.vector >= 8 and not tile.is_misaligned, limits.spare_registers * threads
    tiling = replace(tile.tiling, fence=registers <= limits.most_fenced, bypass_l1=bypass_l1)
    is_one_row = tile.vector >= 4 and len(streamed) == 1
    is_wide = limits.wide_width < tile.width <= 2 * limits.wide_width
    if is_one_row and is_wide and tile.held(*tile.axes) < limits.paired_registers:
        return replace(tiling, late_tables=True, registers=share_of_registers(threads, programs=2))
    if tiling.clustered:  # Late weights reach 96% against 83% for a LayerNorm of width 65,536.
        return replace(tiling, late_tables=tiling.late_tables or (is_one_row and registers > spare))
    if tiling.late_tables and tile.vector <= 2:  # Told how many registers it has, ptxas overlaps the weights' loads.
        needed = sum(tiling.filled(load.axes) for load in streamed) + spare
        return replace(tiling, registers=share_of_registers(threads, REGISTERS // needed), ahead=0)
    return tiling


def _tiles_ahead(tile: Footprint) -> int:
    """With few programs on an SM, memory would idle while they reduce."""
    tiling, limits, spans = tile.tiling, tile.limits, tile.section.streamed_spans
    if tile.section.sums_rows:  # Triton's own pipeline takes only loads of 4 bytes or more.
        is_pipelined = all(tile.vector * buffer.dtype.itemsize >= 4 for buffer in spans)
        return int(tile.is_wide_sum and not is_pipelined and not tiling.looped)
    row_bytes = sum(length * buffer.dtype.itemsize for buffer, (_, length) in spans.items())
    is_large = tiling.threads >= 2 * limits.threads and (tile.width > limits.prefetch_from or tile.vector < 8)
    is_idle = tiling.cluster > 1 or is_large or (tile.is_padded and tiling.threads >= limits.threads)
    # More tensors keep memory busy as it is, and would crowd the cache.
    is_few = 0 < len(spans) <= (1 if tiling.looped else 2) and tiling.rows == 1
    if not (is_idle and is_few and row_bytes <= limits.prefetched_row_bytes * min(tiling.cluster, 2)):
        return 0
    return min(limits.prefetched_bytes // row_bytes, limits.prefetched_rows[bool(tiling.clustered)])

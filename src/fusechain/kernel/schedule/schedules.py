"""The schedules: how much of a section one program holds, and with how many threads.

They depend on widths and alignment alone, so a row's result never depends on how many rows there are. Each takes the
footprint of a tile, and returns a tiling. Their thresholds are in `tuning`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...graph.nodes import Node
from ..layout import Layout
from ..lower import hazards
from ..lower.sections import Section
from ..lower.values import Axis, Computed
from ..products import LEAST_SIDE
from ..target import Target
from . import loads
from .footprint import Footprint, power_of_two
from .tiling import Tiling
from .tuning import by_count


def schedule(sections: Sequence[Section], layouts: Mapping[Node, Layout], target: Target) -> dict[Section, Tiling]:
    """For one launch. All sections get the most threads that any wants, and no clusters unless they agree on a size."""
    rows = [Footprint.of_row(section, sections, layouts, target) for section in sections]
    threads = max(target.warp_size, *(_choose(row).wanted_threads for row in rows))
    found = {row.section: _choose(row.changed(threads=threads)) for row in rows}
    agree = len({tiling.cluster for tiling in found.values()} - {1}) <= 1
    return found if agree else schedule(sections, layouts, replace(target, cluster=1))


def _choose(row: Footprint) -> Tiling:
    if row.section.dots:
        return thin_product(row)
    if not all(axis.is_inner for axis in row.axes):
        return column_sum(row)
    if row.section.is_transposed:
        return transposed(row)
    tile = _clustered(_spread(row, row.budget))
    if any(_needs_loop(tile, axis) for axis in tile.axes):
        return looped(tile)
    if tile.tiling.clustered:
        return cluster(tile)
    return resident(tile) if tile.section.folds or tile.section.sums_rows else pointwise(tile)


def pointwise(tile: Footprint) -> Tiling:
    """No thread waits for another. A program takes a part of a row, or several rows."""
    tile, limits = _with_more_rows(tile), tile.limits
    threads = _within(_threads_by_width(tile), 2 * limits.threads, limits.most_threads)
    threads = threads if tile.only_streams else _threads_for_row(tile, is_halved=tile.is_padded)
    return replace(loads.placed(tile), schedule="pointwise", wanted_threads=threads)


def resident(tile: Footprint) -> Tiling:
    """A program keeps its rows in registers while it reduces them."""
    tile, limits = _with_more_rows(tile), tile.limits
    if tile.is_wide_sum:
        most = limits.most_threads // (2 if tile.width <= limits.wide_width else 1)
        threads = _within(power_of_two(tile.width // limits.summing_thread_elements), limits.threads, most)
    elif tile.section.has_wide_totals:  # They would spill with the rows that half as many threads take in a plain sum.
        threads = 2 * limits.threads
    elif tile.section.sums_rows:  # Half the threads reach 83% against 74% at width 384.
        threads = _threads_for_row(tile, is_halved=bool(tile.section.folds) and tile.vector >= 8)
    else:
        threads = _threads_for_row(tile, is_halved=tile.width > limits.narrow_width or tile.is_padded)
    return replace(loads.placed(tile), schedule="resident", wanted_threads=threads)


def cluster(tile: Footprint) -> Tiling:
    """Several programs keep a wide row in registers, and exchange their partial results through shared memory."""
    tile, limits, threads = _interleaved(tile), tile.limits, _threads_for_wide_row(tile)
    if tile.section.sums_rows:
        needed = power_of_two(tile.held(*tile.axes) // limits.cluster_thread_registers)
        threads = _within(max(_threads_by_width(tile), needed), limits.threads, limits.most_threads)
    return replace(loads.placed(tile), schedule="cluster", wanted_threads=threads)


def looped(tile: Footprint) -> Tiling:
    """A row is too wide for registers, so each fold, and then the stores, take a pass over it."""
    limits, is_clustered = tile.limits, bool(tile.tiling.clustered)
    step = by_count(limits.loop_steps, tile.inputs * (1 + tile.is_costly) * (1 + (tile.vector <= 2)))
    step = min(step, _resident_width(tile)) if is_clustered else step
    room = limits.registers // (2 if tile.vector == 1 else 1)  # Each lone value has an address of its own.
    for axis in tile.axes:
        if _needs_loop(tile, axis):
            tile = tile.changed(looped=(*tile.tiling.looped, axis))
            while _can_halve(tile, axis) and (tile.widest(axis) > step or tile.held(axis) > room):
                tile = tile.halved(axis)
    threads = limits.most_threads if is_clustered else limits.loop_threads
    return replace(loads.placed(_interleaved(tile)), schedule="looped", wanted_threads=threads)


def transposed(tile: Footprint) -> Tiling:
    """Some tensor lies along the rows, as a contiguous image does. A tile takes many, and as few columns as it can."""
    limits, section = tile.limits, tile.section
    turns = any(x.offset.coefficient(axis) == 1 for x in tile.per_row for axis in tile.axes)
    rows = limits.transposed_rows[turns]
    for axis in tile.axes:
        if tile.is_free(axis) and hazards.is_safe(section, [*tile.tiling.spread, axis]):
            while tile.tiling.blocks[axis] > 1 and rows * tile.largest > limits.transposed_tile:
                tile = tile.halved(axis)
            if (programs := math.ceil(axis.length / tile.tiling.blocks[axis])) > 1:
                tile = tile.changed(spread={**tile.tiling.spread, axis: programs})
    # What is left is reduced. Fewer rows make room for it, and then a loop.
    # In place, a loop may be impossible. Up to twice the width still fits then.
    must_loop = tile.largest > 2 * limits.widest_transposed
    if must_loop or (tile.largest > limits.widest_transposed and hazards.is_safe(section, tile.axes)):
        for axis in (axis for axis in tile.axes if axis not in tile.tiling.spread):
            while tile.tiling.blocks[axis] > 1 and tile.largest > limits.transposed_step:
                tile = tile.halved(axis).changed(looped=tuple(dict.fromkeys([*tile.tiling.looped, axis])))
    fewest = by_count(limits.fewest_transposed_rows, math.ceil(tile.largest / 1024))
    rows = min(
        rows,
        limits.looped_transposed_rows if tile.tiling.looped else max(limits.transposed_tile // tile.largest, fewest),
    )
    is_held = bool(section.folds) and not tile.tiling.looped
    each = limits.transposed_thread_elements if is_held else limits.thread_elements
    threads = _within(rows * tile.largest // each, limits.threads // (1 + is_held), limits.loop_threads)
    stages = loads.stages(tile.changed(rows=rows)) if section.sums_rows and not tile.tiling.looped else 1
    return replace(tile.tiling, schedule="transposed", rows=rows, stages=stages, wanted_threads=threads)


def column_sum(tile: Footprint) -> Tiling:
    """It adds up the partial sums that the programs of the kernel before it have left."""
    limits, splits = tile.limits, [axis for axis in tile.axes if not axis.is_inner]
    elements, fewest, most = limits.sample_tile if tile.section.outer else limits.column_tile
    firsts = [axis for shape in tile.shapes for axis in [split for split in splits if split in shape][:1]]
    blocks = {**tile.tiling.blocks, **dict.fromkeys(firsts, _within(elements // tile.largest, fewest, most))}
    tile = tile.changed(looped=tuple(splits), blocks=blocks)
    while any(tile.tiling.size(shape.intersection(splits)) > limits.nested_sums for shape in tile.shapes):
        tile = tile.halved(max(splits, key=tile.tiling.blocks.__getitem__))
    tile = _spread(tile, limits.column_vectors * 4 * tile.least)
    return replace(looped(_clustered(tile)), schedule="column_sum", wanted_threads=2 * limits.threads)


def thin_product(tile: Footprint) -> Tiling:
    """A program owns a few rows of each weight, and walks along them. It folds a norm before them again for itself."""
    section, limits, dots = tile.section, tile.limits, tile.section.dots
    # Rows that read different parts of a weight, as after some reshapes, form no matrix for `tl.dot`.
    share_weights = all(dot.operands[1].axes.isdisjoint(section.rows) for dot in dots)
    rows = max(dot.rows for dot in dots) if section.rows and share_weights else 1
    folded = {axis for fold in section.folds for axis in fold.reduced}
    free = [axis for axis in tile.axes if axis not in folded]
    innermost = {fold.reduced[-1] for fold in section.folds if fold.reduced}
    columns = max((axis.length for axis in innermost), default=1)
    if rows == 1:
        (threads, step), stages = limits.one_row_steps[columns > limits.short_product], 1
        weight_rows, elements = limits.one_row_tile
        outputs = max(weight_rows, elements // power_of_two(min(columns, step))) // power_of_two(len(dots)) or 1
        outputs *= 1 + any(load.dtype.itemsize == 1 for load in section.streamed_loads)  # For as many bytes in flight.
    else:
        is_tall = math.prod(axis.length for axis in free) >= limits.tall_product
        (step, stages), threads = limits.several_rows_steps[is_tall or len(dots) > 1], limits.several_rows_threads
        step, outputs = step * 2 // dots[0].operands[1].dtype.itemsize, LEAST_SIDE * (1 + is_tall)
    if free and any(read.offset.coefficient(free[-1]) == 1 and read.axes & folded for read in section.reads):
        step, outputs = max(step * outputs // limits.transposed_outputs, LEAST_SIDE), limits.transposed_outputs
    blocks = dict.fromkeys(tile.axes, 1) | {axis: _step_along(axis, step) for axis in innermost}
    for axis in free[-1:]:
        blocks[axis] = max(min(outputs, power_of_two(axis.length)), LEAST_SIDE if rows > 1 else 1)
    tiling = replace(
        tile.tiling,
        schedule="thin_product",
        wanted_threads=threads,
        blocks=blocks,
        rows=rows,
        spread={axis: math.ceil(axis.length / blocks[axis]) for axis in free if blocks[axis] < axis.length},
        looped=tuple(axis for axis in tile.axes if axis in folded and blocks[axis] < axis.length),
        hands_over=True,
    )
    in_loop = [load for load in section.loads if not load.axes.isdisjoint(folded)]
    staged = sum(tiling.size(x.axes) * (rows if x.axes & section.outer else 1) * x.dtype.itemsize for x in in_loop) or 1
    fitting = int(tile.target.shared_bytes * limits.pipeline_share) // staged
    return replace(tiling, stages=_within(fitting, 1, stages))


def _step_along(axis: Axis, most: int) -> int:
    """The whole axis if it fits. Otherwise a step that divides it, unless that would be short."""
    dividing = min(axis.length & -axis.length, most)
    is_good = axis.length > most and dividing >= most // 4
    return max(dividing if is_good else min(power_of_two(axis.length), most), LEAST_SIDE)


def _spread(tile: Footprint, budget: int) -> Footprint:
    """Divide each axis that nothing reduces among programs, until one moves at most `budget` bytes."""
    limits, section = tile.limits, tile.section
    # A costly table, such as of relative positions, is computed once for all the heads in a tile. So those go last.
    tables = [x.axes for x in section.values if isinstance(x, Computed) and x.step.is_costly]
    tables = [axes for axes in tables if len(axes.intersection(tile.axes)) > 1]
    for axis in sorted(tile.axes, key=lambda axis: any(axis not in axes for axes in tables)):
        whole = tile.tiling.blocks[axis]
        are_heads = whole != axis.extent and whole <= limits.most_heads and axis.rank > 0
        if are_heads and tile.moved(tile.streams) <= limits.heads_excess * budget:
            break
        if not (tile.is_free(axis) and hazards.is_safe(section, [*tile.tiling.spread, axis])):
            continue
        while tile.tiling.blocks[axis] > 1 and tile.moved(tile.streams) > budget and tile.largest > tile.least:
            tile = tile.halved(axis)
        is_long = whole > limits.most_heads and tile.vector >= 4  # Then padding costs instructions.
        while is_long and tile.largest > limits.threads and tile.tiling.fullness(axis) < limits.least_fullness:
            tile = tile.halved(axis)
        if (block := tile.tiling.blocks[axis]) < whole:
            tile = tile.changed(spread={**tile.tiling.spread, axis: math.ceil(axis.length / block)})
    return tile


def _clustered(tile: Footprint) -> Footprint:
    """Divide a wide reduced axis among a cluster of programs, if there is one."""
    limits, section = tile.limits, tile.section
    for axis in tile.axes if tile.target.cluster > 1 else ():
        # A backward that keeps a total for each segment holds less for each than for a row, so those count half.
        width = max(tile.width, tile.widest(axis) // 2) if section.sums_rows else tile.widest(axis)
        # A narrower row is divided only to fit: 86% against 78% for the sandwich norm's backward at 7168.
        is_wide = width > by_count(limits.widest_unclustered, len(section.streamed_loads))
        wanted = tile.widest(axis) / limits.cluster_part if is_wide else tile.held(axis) / limits.registers
        if wanted > 1 and axis.is_inner and axis.length > 3 and _can_cluster(tile, axis):
            programs = min(math.ceil(wanted), tile.target.cluster, axis.length // 2)
            blocks = {**tile.tiling.blocks, axis: power_of_two(math.ceil(axis.length / programs))}
            return tile.changed(clustered=axis, spread={**tile.tiling.spread, axis: programs}, blocks=blocks)
    return tile


def _can_cluster(tile: Footprint, axis: Axis) -> bool:
    """Only scalars are exchanged. Every program of the cluster stores them, so they can't be updated in place."""
    section, across = tile.section, [value for value in tile.section.folds if axis in value.reduced]
    results = [*(value.axes for value in across), *(write.axes for write in section.writes if axis not in write.axes)]
    return (
        bool(across)
        and all(tile.tiling.size(axes) == 1 for axes in results)
        and all(axis not in write.summed for write in section.writes)
        and all(axis in write.axes for _, write in hazards.conflicts(section, section))
        and hazards.is_safe(section, [*tile.tiling.spread, axis])
    )


def _interleaved(tile: Footprint) -> Footprint:
    """The programs of a cluster alternate along its axis, in runs of one vector for each thread."""
    tiling = tile.tiling
    if not (axis := tiling.clustered):
        return tile
    within = max(tiling.size(other for other in shape if other.rank < axis.rank) for shape in tile.shapes)
    return tile.changed(run=_within(tiling.threads * tile.vector // within, tiling.vectors[axis], tiling.blocks[axis]))


def _resident_width(tile: Footprint) -> int:
    width = by_count(tile.limits.resident_widths, tile.inputs)
    return min(width, tile.limits.most_cluster_part) if tile.tiling.clustered else width


def _can_halve(tile: Footprint, axis: Axis) -> bool:
    """A cluster's last program may run past the axis. That needs a mask, which a block of 1 can't have."""
    return tile.tiling.blocks[axis] > (2 if axis is tile.tiling.clustered else 1)


def _needs_loop(tile: Footprint, axis: Axis) -> bool:
    tiling, limits = tile.tiling, tile.limits
    most_held = limits.registers * (1 if tiling.clustered else limits.tolerated_spill)
    # Many values may be too much where one is not. In place, though, a spill is better than a refusal.
    is_crowded = tile.held(axis) > most_held and hazards.is_safe(tile.section, [*tiling.spread, *tiling.looped, axis])
    is_whole = axis.is_inner and (axis is tiling.clustered or axis not in tiling.spread)
    return is_whole and _can_halve(tile, axis) and (is_crowded or tile.widest(axis) > _resident_width(tile))


def _with_more_rows(tile: Footprint) -> Footprint:
    """Narrow rows share a program. Each gets few threads, where many would idle in padding or have much to exchange.

    That gives 94% against 75% for GeGLU of width 138, and 0.9 µs against 1.6 for RMSNorm of 41 by 110.
    """
    limits, threads, budget = tile.limits, tile.tiling.threads, tile.budget
    if not tile.section.rows:
        return tile
    if tile.is_wide_sum:
        budget = limits.summing_thread_bytes * threads if tile.fullness > limits.summing_fullness else 0
    elif tile.section.groups and not tile.section.sums_rows:  # More rows share the loads of their sample's tables.
        budget *= 2
    elif tile.is_three_quarters:  # Wrapped in quarters, its padding costs no instructions.
        budget = int(budget * limits.quarter_excess)
    # A tile may be far larger than what it loads, as where a row's one gradient is spread over its columns.
    fitting = budget // max(tile.moved(tile.streams), tile.largest)
    rows = max(power_of_two(fitting + 1) // 2, tile.least // tile.largest, 1)
    is_plain_sum = not (tile.section.stores or tile.is_wide_sum or tile.section.has_wide_totals)
    if is_plain_sum and 2 * rows * tile.largest <= limits.most_thread_elements * threads:
        rows *= 2  # It then leaves fewer partial sums.
    if len(tile.section.merged(tile.section.rows)) > 1:
        rows = min(rows, (limits.divided_rows if tile.axes else limits.flat_elements) * threads)
    # Wrapping costs a sum across rows more at its end, when the threads add up their totals.
    if tile.section.sums_rows:
        wraps = bool(tile.section.folds) and tile.vector < 8 and tile.width <= limits.threads
    else:
        wraps = tile.vector < 4 or tile.fullness < 1
    if not (wraps and rows > 1 and len(tile.axes) == 1):
        return tile.changed(rows=rows)
    (block,) = tile.tiling.blocks.values()
    side = max(max(threads // rows, 4) * tile.vector, min(limits.least_run, block // 4))
    return tile.changed(rows=rows, wraps=max(block // side, 1))


def _threads_by_width(tile: Footprint) -> int:
    section, limits = tile.section, tile.limits
    waits = len(tile.section.folds) > len(section.streamed_loads) == len(section.writes) == 1
    takes_more = tile.vector <= 2 or (waits and tile.width <= limits.short_width)
    return power_of_two(tile.width // (limits.waiting_thread_elements if takes_more else limits.thread_elements) + 1)


def _threads_for_row(tile: Footprint, *, is_halved: bool) -> int:
    limits = tile.limits
    if tile.width > limits.wide_width and not tile.section.sums_rows:
        return _threads_for_wide_row(tile)
    return _within(_threads_by_width(tile), limits.threads // (1 + is_halved), limits.most_threads)


def _threads_for_wide_row(tile: Footprint) -> int:
    """Short vectors need more registers, and fewer threads leave more for the row."""
    limits = tile.limits
    most = limits.most_threads // (1 if tile.vector >= 8 or tile.width > 2 * limits.wide_width else 2)
    threads = _within(power_of_two(tile.width // limits.wide_thread_elements), limits.threads, most)
    passes = tile.width / (threads * tile.vector)
    can_halve = tile.only_quantises and tile.width <= limits.most_thread_elements * threads // 2
    return threads // 2 if can_halve and passes < limits.least_pass_fullness * math.ceil(passes) else threads


def _within(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)

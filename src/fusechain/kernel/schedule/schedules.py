"""How much of a section one program holds.

It is a rule on widths and alignment alone, so a row's result never depends on how many rows there are.
The percentages below are shares of copy speed on an H100.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...graph.chain import Node
from ..layout import WIDEST_ACCESS, Layout
from ..lower import hazards
from ..lower.sections import Section
from ..lower.values import Address, Axis
from ..target import Target
from .footprint import Footprint, power_of_two

THREADS = 128
# The most, where the rows leave a choice. Under 4 KB, programs can't start fast enough; over 12, small batches wait.
PROGRAM_BYTES = 10_000
RESIDENT = 32768  # The most elements of one tensor that a program keeps in registers.


def tile(sections: Sequence[Section], layouts: Mapping[Node, Layout], target: Target) -> list[Tiler]:
    """For one launch. All sections get the most threads that any wants, and no clusters unless they agree on a size."""

    def tilers(cluster: int) -> list[Tiler]:
        wanted = [Tiler(section, layouts, THREADS, cluster).wanted_threads() for section in sections]
        return [Tiler(section, layouts, max(target.warp_size, *wanted), cluster) for section in sections]

    found = tilers(target.cluster)
    return found if len({tiler.tiling.cluster for tiler in found} - {1}) <= 1 else tilers(1)


class Tiler(Footprint):
    """Cuts a row, or adds more, until it suits a program."""

    def __init__(self, section: Section, layouts: Mapping[Node, Layout], threads: int, cluster: int) -> None:
        super().__init__(section, layouts, threads)
        # A program's least elements, so that each thread has a whole vector, and the bytes that it should move.
        served = threads // 2 if self.is_light else threads
        self.least, self.budget = served * self.vector, max(served // THREADS, 1) * PROGRAM_BYTES
        if any(map(_is_scattered, self.stores)):  # It takes more loads to hide such addresses, if there are any.
            self.budget = self.budget * 2 if section.loads else self.budget // WIDEST_ACCESS

        self.loop_over_shares()
        self.spread()
        self.form_cluster(cluster)
        self.loop()
        self.deal_runs()
        self.group_rows()
        self.fold()

    def loop_over_shares(self) -> None:
        """For the kernel that adds up the programs' shares of a sum across rows."""
        if shares := [axis for axis in self.axes if not axis.is_inner]:
            # Four vectors of fp32 for each thread, and the result. With more, ptxas has some loads wait for others.
            self.tiling.looped, self.budget = shares, (4 + 1) * 4 * self.least
            # A sum of wide rows, or one for each sample, has few shares.
            elements, most = (2**17, 64) if self.section.groups or self.section.rows else (2**20, 256)
            at_once = min(max(elements // self.largest, 8), most)
            for shape in self.shapes:
                self.tiling.blocks |= dict.fromkeys([axis for axis in shares if axis in shape][:1], at_once)

    def spread(self) -> None:
        """An axis that nothing reduces is divided among programs."""
        tiling, writes = self.tiling, self.section.writes
        for axis in self.axes:
            is_free = all(axis in v.axes for v in self.reductions) and all(axis in w.axes - w.summed for w in writes)
            whole = tiling.blocks[axis]
            # 28 heads in one program reach 99%, as 16 and 12, 96%, and in place with their columns halved, 68%.
            if whole != axis.extent and whole <= 64 and axis.rank > 0 and self.moved(self.streams) <= 1.5 * self.budget:
                return
            if is_free and isinstance(axis.extent, int) and hazards.is_safe(self.section, [*tiling.spread, axis]):
                while tiling.blocks[axis] > 1 and self.moved(self.streams) > self.budget and self.largest > self.least:
                    tiling.blocks[axis] //= 2
                # Padding costs instructions: NVFP4 at width 8768 reaches 47% in two blocks, and 79% in nine.
                while whole > 64 and self.vector >= 4 and self.largest > THREADS and tiling.fullness(axis) < 8 / 9:
                    tiling.blocks[axis] //= 2
                if tiling.blocks[axis] < whole:
                    tiling.spread[axis] = math.ceil(axis.extent / tiling.blocks[axis])

    def form_cluster(self, most: int) -> None:
        """A wide row is divided among a cluster of programs: 98% against 80% for add + RMSNorm of width 19,446."""
        tiling, section = self.tiling, self.section
        part = 2048 if section.sums_rows else 4096  # What THREADS hold with room for several programs on an SM.
        # Up to these widths, one program is as fast.
        limit = 8192 if section.sums_rows or len(section.streamed_loads) > 1 else 12288
        for axis in self.axes:
            # Totals, as for each of several segments, take less room than rows.
            width = max(self.width, self.widest(axis) // 2) if section.sums_rows else self.widest(axis)
            # A narrower row is divided only to fit: 86% against 78% for the sandwich norm's backward at 7168.
            wanted = self.widest(axis) / part if width > limit else self.held(axis) / self.room
            if wanted > 1 and most > 1 and isinstance(axis.extent, int) and axis.extent > 3 and self.can_cluster(axis):
                tiling.clustered, tiling.spread[axis] = axis, min(math.ceil(wanted), most, axis.extent // 2)
                tiling.blocks[axis] = power_of_two(math.ceil(axis.extent / tiling.cluster))
                return

    def can_cluster(self, axis: Axis) -> bool:
        """Only scalars are exchanged. Every program of the cluster stores them, so they can't be updated in place."""
        section, tiling = self.section, self.tiling
        across = [value for value in self.reductions if axis in value.reduced]
        results = [*(value.axes for value in across), *(w.axes for w in section.writes if axis not in w.axes)]
        return (
            bool(across)
            and all(tiling.size(axes) == 1 for axes in results)
            and all(axis not in write.summed for write in section.writes)
            and all(axis in write.axes for _, write in hazards.conflicts(section, section))
            and hazards.is_safe(section, [*tiling.spread, axis])
        )

    def loop(self) -> None:
        """What is still too wide for registers is looped over. A sum across rows needs registers for its totals too."""
        tiling = self.tiling
        rows = power_of_two(sum(map(self.element_bytes, self.section.streamed_loads)) // 2)  # Counted as if in bf16.
        # Two rows of 18,944 reach 100% in registers, and 50% looped. Wider than this, they would spill.
        two_rows = RESIDENT // 2 if self.section.sums_rows else RESIDENT * 7 // 8
        limit = RESIDENT if rows == 1 else two_rows if rows == 2 else RESIDENT // (2 if rows <= 8 else 4)
        weight = rows * (2 if self.is_heavy else 1) * (2 if self.vector <= 2 else 1)
        step = RESIDENT // (4 if self.section.sums_rows else min(weight, 8))
        if tiling.clustered:  # Its programs have at most 512 threads.
            limit = min(limit, RESIDENT // (4 if self.section.sums_rows else 2))
            step = min(step, limit)
        # With no cluster to turn to, a backward that spills a little beats a loop: 77% against 58% at width 8192.
        most_held = self.room * (1.75 if self.section.sums_rows and not tiling.clustered else 1)
        room = self.room // 2 if self.vector == 1 else self.room  # Each lone value has an address of its own.
        for axis in self.axes:
            is_whole = axis is tiling.clustered or axis not in tiling.spread
            smallest = 2 if axis is tiling.clustered else 1  # The cluster may overshoot, and a side of 1 has no mask.
            divided = [*tiling.spread, *tiling.looped, axis]
            # Many values may be too much where one is not. In place, though, a spill is better than a refusal.
            is_crowded = self.held(axis) > most_held and hazards.is_safe(self.section, divided)
            is_wide = is_crowded or self.widest(axis) > limit
            if axis.is_inner and is_whole and tiling.blocks[axis] > smallest and is_wide:
                tiling.looped.append(axis)
                while tiling.blocks[axis] > smallest and (self.widest(axis) > step or self.held(axis) > room):
                    tiling.blocks[axis] //= 2

    def deal_runs(self) -> None:
        """The programs of a cluster take turns along its axis, a vector for each thread."""
        tiling = self.tiling
        if axis := tiling.clustered:
            within = max(tiling.size(a for a in shape if a.rank < axis.rank) for shape in self.shapes)
            tiling.run = min(max(tiling.threads * self.vector // within, tiling.vectors[axis]), tiling.blocks[axis])

    def group_rows(self) -> None:
        """Narrow rows share a program."""
        if not self.section.rows or self.tiling.looped or self.tiling.clustered:
            return
        budget = self.budget
        if self.is_wide_sum:  # More rows hide the waits, 87% against 84%, unless they are padded: 74% against 87%.
            budget = 192 * self.tiling.threads if self.fullness > 0.8 else 0
        # A tile may be far larger than what it loads, as where a row's one gradient is spread over its columns.
        fitting = budget // max(self.moved(self.streams), self.largest)
        self.tiling.rows = max(power_of_two(fitting + 1) // 2, self.least // self.largest, 1)

    def fold(self) -> None:
        """Give each narrow row few threads, where many would idle in padding or have much to exchange.

        That gives 94% against 75% for GeGLU of width 138, and 0.9 µs against 1.6 for RMSNorm of 41 by 110.
        """
        tiling = self.tiling
        if self.section.sums_rows:  # In the end its totals have more threads to cross.
            is_wanted = bool(self.reductions) and self.vector < 8 and self.width <= 128
        else:
            is_wanted = self.vector < 4 or self.fullness < 1
        if is_wanted and tiling.rows > 1 and len(self.axes) == 1:
            (block,) = tiling.blocks.values()
            # Short runs are slow to load.
            side = max(max(tiling.threads // tiling.rows, 4) * self.vector, min(32, block // 4))
            tiling.folds = max(block // side, 1)

    def wanted_threads(self) -> int:
        """From 16 to 31 elements each. A few more pay where rows are unaligned, or are reduced more than loaded."""
        section, tiling, width = self.section, self.tiling, self.width
        waits_more = len(self.reductions) > len(section.streamed_loads) == len(section.writes) == 1 and width <= 4096
        wanted = power_of_two(width // (36 if self.vector <= 2 or waits_more else 32) + 1)
        if not all(axis.is_inner for axis in self.axes):
            return 2 * THREADS
        if self.is_light and not tiling.looped:
            return min(max(wanted, 2 * THREADS), 512)
        if tiling.looped:  # It fills its SM, so that few enough rows are in flight to stay in the L2 cache.
            return 512 if tiling.clustered else 1024
        if tiling.clustered and section.sums_rows:  # A thread has room for 128 values: 83% against 59% with 160.
            return min(max(wanted, THREADS, power_of_two(self.held(*self.axes) // 128)), 512)
        if tiling.clustered or (width > 8192 and not section.sums_rows):
            # With up to 48 elements each, more programs fit, and hide each other's waits. Short vectors need more
            # registers, and fewer threads leave more for the row.
            return min(max(power_of_two(width // 48), THREADS), 512 if self.vector >= 8 or width > 16384 else 256)
        if self.is_wide_sum:
            return min(max(power_of_two(width // 16), THREADS), 256 if width <= 8192 else 512)
        if section.sums_rows:  # 83% against 74% at width 384.
            is_halved = bool(self.reductions) and self.vector >= 8
        else:
            is_halved = (bool(self.reductions) and width > 512) or self.is_sparse
        return min(max(wanted, THREADS // 2 if is_halved else THREADS), 512)


def _is_scattered(address: Address) -> bool:
    return any(not isinstance(term, Axis) and term.axes == address.axes for term in address.operands)

"""How much of a section one program holds.

It is a rule on widths and alignment alone, so a row's result never depends on how many rows there are. A tile's sides
are powers of two, but the compiler drops each pass of the threads that lies wholly in the padding.
The percentages below are shares of copy speed on an H100.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..graph import expr
from ..graph.chain import Node
from . import hazards
from .layout import WIDEST_ACCESS, Layout
from .sections import Section
from .target import Target
from .values import Address, Axis, Value

THREADS = 128
# Where the rows leave a choice. With half as much, programs can't start fast enough; with twice, small batches wait.
THREAD_BYTES = 64
RESIDENT = 32768  # The most elements of one tensor that a program keeps in registers.


@dataclass(eq=False)
class Tiling:
    blocks: dict[Axis, int]  # The tile's side along each axis other than the rows.
    vectors: dict[Axis, int]  # How many neighbours along it a thread holds.
    spread: list[Axis] = field(default_factory=list)  # Axes whose blocks go to separate programs.
    looped: list[Axis] = field(default_factory=list)  # Axes whose blocks one program takes in turn.
    rows: int = 1
    threads: int = THREADS
    registers: int | None = None  # For each thread, if not the compiler's choice.
    stages: int = 1  # How many steps of a loop over rows are in flight.
    ahead: int = 0  # The tile that is this many programs, or steps of that loop, further on is prefetched.
    late_tables: bool = False  # Weights are loaded only when needed.
    fence: bool = False  # All loads are issued before anything waits for one.
    bypass_l1: bool = False  # Rows leave the L1 cache to the weights.

    @property
    def programs_per_row(self) -> int:
        return math.prod(map(self.steps, self.spread))

    def size(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.blocks.get(axis, 1) for axis in axes)

    def filled(self, axes: Iterable[Axis]) -> int:
        """The size less the padding."""
        sides = [(self.blocks[axis], axis.extent) for axis in axes if axis in self.blocks]
        return math.prod(min(block, extent) if isinstance(extent, int) else block for block, extent in sides)

    def steps(self, axis: Axis) -> int:
        assert isinstance(axis.extent, int)
        return -(-axis.extent // self.blocks[axis])


def outermost_first(axes: Iterable[Axis]) -> list[Axis]:
    return sorted(axes, key=lambda axis: (-axis.rank, axis.serial))


def tile(sections: Sequence[Section], layouts: Mapping[Node, Layout], target: Target) -> list[Tiler]:
    """For one launch, whose sections all get the most threads that any wants."""
    threads = max(target.warp_size, *(Tiler(section, layouts, THREADS).wanted_threads() for section in sections))
    return [Tiler(section, layouts, threads) for section in sections]


class Tiler:
    def __init__(self, section: Section, layouts: Mapping[Node, Layout], threads: int) -> None:
        self.section, outer = section, {*section.groups, *section.rows}
        self.reductions = [value for value in section.values if value.reduced]
        self.shapes = [write.axes for write in section.writes] + [v.axes | set(v.reduced) for v in self.reductions]
        self.axes = outermost_first(frozenset().union(*self.shapes) - outer)
        self.per_row = [address for address in section.addresses if outer <= address.axes] or section.addresses
        stores = [write.address for write in section.writes if not write.summed]
        self.streams = [*(section.streamed_loads or section.loads), *stores]
        blocks = {axis: _power_of_two(axis.extent) if isinstance(axis.extent, int) else 1 for axis in self.axes}
        self.tiling = Tiling(
            blocks, {axis: _vector(axis, self.per_row, layouts) for axis in self.axes}, threads=threads
        )
        self.vector = max([count for axis, count in self.tiling.vectors.items() if not axis.rank], default=1)
        # A program's least elements, so that each thread has a whole vector, and the bytes that it should move.
        self.least, self.budget = max(threads, THREADS) * self.vector, max(threads, THREADS) * THREAD_BYTES
        if any(map(_is_scattered, stores)):  # Computing such addresses takes more loads to hide, if there are any.
            self.budget = self.budget * 2 if section.loads else self.budget // WIDEST_ACCESS
        if shares := [axis for axis in self.axes if not axis.is_inner]:
            # This adds up the programs' shares of a sum across rows. A sum for each sample, or of wide rows, has few.
            self.tiling.looped, self.budget = shares, 2 * self.budget
            at_once = 16 if outer else min(max(2**20 // self.largest, 8), 256)
            for shape in self.shapes:
                blocks |= dict.fromkeys([axis for axis in shares if axis in shape][:1], at_once)
        self.spread()
        self.loop()
        self.group_rows()

    def moved(self, values: Iterable[Value]) -> int:
        return max(sum(self.tiling.size(value.axes) * value.dtype.itemsize for value in values), 1)

    @property
    def largest(self) -> int:
        return max(map(self.tiling.size, self.shapes))

    @property
    def width(self) -> int:
        """The most elements of a row that a program has in one tensor or value."""
        widths = Counter[Node]()
        for address in self.per_row:
            widths[address.buffer] += self.tiling.filled(address.axes)
        return max(1, *widths.values(), *(() if self.section.sums_rows else map(self.tiling.filled, self.shapes)))

    def spread(self) -> None:
        """An axis that nothing reduces is divided among programs."""
        tiling, writes = self.tiling, self.section.writes
        for axis in self.axes:
            is_free = all(axis in v.axes for v in self.reductions) and all(axis in w.axes - w.summed for w in writes)
            whole = tiling.blocks[axis]
            # 28 heads in one program reach 99%, as 16 and 12, 96%, and in place with their columns halved, 68%.
            if whole != axis.extent and whole <= 64 and axis.rank > 0 and self.moved(self.streams) <= 2 * self.budget:
                return
            if is_free and hazards.is_safe(self.section, [*tiling.spread, axis]):
                while tiling.blocks[axis] > 1 and self.moved(self.streams) > self.budget and self.largest > self.least:
                    tiling.blocks[axis] //= 2
                # Padding costs instructions: NVFP4 at width 8768 reaches 47% in two blocks, and 79% in nine.
                while whole > 64 and self.vector >= 4 and self.largest > THREADS and self.is_padded(axis):
                    tiling.blocks[axis] //= 2
                tiling.spread += [axis] * (tiling.blocks[axis] < whole)

    def is_padded(self, axis: Axis) -> bool:
        return isinstance(axis.extent, int) and self.tiling.steps(axis) * self.tiling.blocks[axis] > 1.125 * axis.extent

    def loop(self) -> None:
        """A row too wide for registers is looped over. A sum across rows needs registers for its totals too."""
        tiling = self.tiling
        streams = _power_of_two(sum(map(self.load_bytes, self.section.streamed_loads)) // 2)  # Counted in bf16 rows.
        # Two rows of 18,944 reach 100% in registers, and 50% looped. Wider than this, they would spill.
        two_rows = RESIDENT // 2 if self.section.sums_rows else RESIDENT * 7 // 8
        limit = RESIDENT if streams == 1 else two_rows if streams == 2 else RESIDENT // (2 if streams <= 8 else 4)
        quantises = any(write.address.dtype.itemsize == 1 for write in self.section.writes)
        step = RESIDENT // (4 if self.section.sums_rows else min(streams * (2 if quantises else 1), 8))

        def widest(axis: Axis) -> int:
            return max(tiling.filled(shape) for shape in self.shapes if axis in shape)

        for axis in self.axes:
            if axis.is_inner and axis not in tiling.spread and tiling.blocks[axis] > 1 and widest(axis) > limit:
                tiling.looped.append(axis)
                while tiling.blocks[axis] > 1 and widest(axis) > step:
                    tiling.blocks[axis] //= 2

    def load_bytes(self, load: Value) -> int:
        """In registers, for each element. A lone 16-bit value takes a whole register."""
        return max(load.dtype.itemsize, 4 // self.vector)

    @property
    def is_wide_sum(self) -> bool:
        """Its totals leave room for only a program or two on each processor."""
        return self.section.sums_rows and bool(self.reductions) and self.width >= 1024

    def group_rows(self) -> None:
        """Narrow rows share a program. So do those of a wide sum, to hide its waits: 93% against 87% for LayerNorm."""
        if self.section.rows and not self.tiling.looped:
            # A tile may be far larger than what it loads, as where a row's one gradient is spread over its columns.
            fitting = (48 * 1024 if self.is_wide_sum else self.budget) // max(self.moved(self.streams), self.largest)
            self.tiling.rows = max(_power_of_two(fitting + 1) // 2, self.least // self.largest, 1)

    def wanted_threads(self) -> int:
        """From 16 to 31 elements each. A few more pay where rows are unaligned, or are reduced more than loaded."""
        section, width = self.section, self.width
        waits_more = len(self.reductions) > len(section.streamed_loads) == len(section.writes) == 1 and width <= 4096
        wanted = _power_of_two(width // (36 if self.vector <= 2 or waits_more else 32) + 1)
        if self.is_wide_sum:
            return 1024 if self.tiling.looped else min(max(wanted, 256), 512)
        if section.sums_rows:  # 83% against 74% at width 384.
            is_halved = bool(self.reductions) and width <= 512 and self.vector >= 8
        else:
            is_halved = (bool(self.reductions) and width > 512) or self.is_sparse
        # A looped program fills its processor, so that few enough rows are in flight to stay in the L2 cache.
        return min(max(wanted, THREADS // 2 if is_halved else THREADS), 1024 if self.tiling.looped else 512)

    @property
    def is_sparse(self) -> bool:
        """Whether a third of the tile is padding. Half as many threads then reach 97% against 88%."""
        return max(map(self.tiling.filled, self.shapes)) <= 0.7 * self.largest and self.vector >= 4


def _power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def _is_scattered(address: Address) -> bool:
    return any(not isinstance(term, Axis) and term.axes == address.axes for term in address.operands)


def _vector(axis: Axis, addresses: list[Address], layouts: Mapping[Node, Layout]) -> int:
    """One count for all tensors, or values would have to change threads between a load and a store."""
    along = [address for address in addresses if address.offset.coefficient(axis) in (1, 2)]
    counts = []
    for address in along:
        if any(address.axes < other.axes for other in along):  # A table that several heads share.
            continue
        step = expr.factors(address.offset.coefficient(axis))[0]
        terms = [term for term in address.offset.terms if term[0] is not axis]
        # A run-time stride counts in the layout's alignment.
        others = [c for value, c in terms if isinstance(value, Axis) and value.is_inner and isinstance(c, int)]
        aligned = layouts[address.buffer].alignment // address.dtype.itemsize
        start = address.offset.offset // step * step
        counts.append(max(math.gcd(aligned, start, expr.factors(axis.extent)[0] * step, *others) // step, 1))
    return min(counts, default=1)

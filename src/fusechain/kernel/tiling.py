"""How much of a section one program holds. A rule on widths and alignment alone, so a row's result never depends on
how many rows there are.

A tile's sides are powers of two, but the compiler drops every pass of the threads that lies wholly in the padding.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..graph import expr
from ..graph.chain import Node
from . import hazards
from .layout import WIDEST_ACCESS, Layout
from .sections import Section
from .target import Target
from .values import Address, Axis, Value

KNOBS: dict = {}

THREADS = 128
THREAD_BYTES = 64  # What a thread moves, where rows are narrow or can be divided.
RESIDENT = 32768  # The most elements of one tensor that a program keeps in registers.


@dataclass(eq=False)
class Tiling:
    blocks: dict[Axis, int]  # The tile's side along each axis other than the rows.
    vectors: dict[Axis, int] = field(default_factory=dict)  # How many neighbours along it a thread holds.
    spread: list[Axis] = field(default_factory=list)  # Axes whose blocks go to separate programs.
    looped: list[Axis] = field(default_factory=list)  # Axes whose blocks one program takes in turn.
    rows: int = 1
    threads: int = THREADS
    late_tables: bool = False  # Weights are loaded when needed, since registers are short.
    stages: int = 1  # How many steps of a loop over rows are in flight.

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


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def outermost_first(axes: Iterable[Axis]) -> list[Axis]:
    return sorted(axes, key=lambda axis: (-axis.rank, axis.serial))


def tile(section: Section, layouts: Mapping[Node, Layout], target: Target, threads: int | None = None) -> Tiling:
    """The section's own tiling, or its tiling for a launch whose other sections need `threads`."""
    outer = {*section.groups, *section.rows}
    reductions = [value for value in section.values if value.reduced]
    shapes = [write.axes for write in section.writes] + [value.axes | set(value.reduced) for value in reductions]
    axes = outermost_first(frozenset().union(*shapes) - outer)
    tiling = Tiling({axis: power_of_two(axis.extent) if isinstance(axis.extent, int) else 1 for axis in axes})
    streamed = [address for address in section.addresses if outer <= address.axes] or section.addresses
    tiling.vectors = {axis: _vector(axis, streamed, layouts) for axis in axes}
    vector = max([count for axis, count in tiling.vectors.items() if not axis.rank], default=1)
    loads = [value for value in section.values if value.op == "load"]
    streams = [*(section.streamed_loads or loads), *(write.address for write in section.writes if not write.summed)]
    team = max(threads or KNOBS.get("threads", THREADS), THREADS)
    budget = team * KNOBS.get("bytes", THREAD_BYTES)

    def moved(values: Iterable[Value] = streams) -> int:
        return max(sum(tiling.size(value.axes) * _cost(value) for value in values), 1)

    def widest(axis: Axis) -> int:
        return max(tiling.filled(shape) for shape in shapes if axis in shape)

    # Dynamic axes add up the programs' shares of a sum across rows. A sum for each sample has only a few.
    tiling.looped = [axis for axis in axes if not axis.is_inner]
    if tiling.looped:
        tiling.blocks[tiling.looped[0]], budget = 16 if outer else 256, 2 * budget

    # An axis that nothing reduces is divided among programs, as long as each thread keeps a whole vector.
    for axis in axes:
        is_free = all(axis in item.axes for item in reductions) and all(axis in w.axes - w.summed for w in section.writes)
        if is_free and hazards.is_safe(section, [*tiling.spread, axis]):
            whole = tiling.blocks[axis]
            while tiling.blocks[axis] > 1 and moved() > budget and max(map(tiling.size, shapes)) > team * vector:
                tiling.blocks[axis] //= 2
            tiling.spread += [axis] * (tiling.blocks[axis] < whole)

    # A row too wide for registers is looped over. A sum across rows needs registers for its totals too.
    resident, step = (RESIDENT // 2, RESIDENT // 8) if section.sums_rows else (RESIDENT, RESIDENT * min(vector, 4) // 4)
    for axis in axes:
        if axis.is_inner and axis not in tiling.spread and widest(axis) > resident and tiling.blocks[axis] > 1:
            tiling.looped.append(axis)
            while tiling.blocks[axis] > 1 and widest(axis) > KNOBS.get("loop", step):
                tiling.blocks[axis] //= 2

    # Narrow rows share a program. A sum across rows has few programs, so each takes more to hide its waits.
    widths = Counter[Node]()
    for address in streamed:
        widths[address.buffer] += tiling.filled(address.axes)
    width = max(*widths.values(), *(tiling.filled(shape) for shape in shapes if not section.sums_rows), 1)
    is_wide_sum = section.sums_rows and width >= 1024
    if section.rows and not tiling.looped:
        fitting = power_of_two((KNOBS.get("sums", 48) * 1024 if is_wide_sum else budget) // moved() + 1) // 2
        tiling.rows = KNOBS.get("rows") or max(fitting, team * vector // max(map(tiling.size, shapes)), 1)

    # From 16 to 31 elements a thread. It pays to have more where rows are unaligned, or wait more than they load.
    waits_more = len(reductions) > len(section.streamed_loads) == 1 and len(section.writes) == 1
    per_thread = 36 if vector <= 2 or (waits_more and width <= 4096) else 32
    least, most = (THREADS // 2 if reductions and width > 512 else THREADS), 1024 if tiling.looped else 512
    if is_wide_sum:
        least, most = 256, 512
    own = min(max(power_of_two(width // per_thread + 1), least), most)
    tiling.threads = threads or KNOBS.get("threads") or own

    # A lone 16-bit value takes a whole register. Past this many, a processor could hold only one program.
    registers = sum(tiling.filled(load.axes) * max(load.dtype.itemsize, 4 // vector) // 4 for load in loads)
    tiling.late_tables = KNOBS.get("late", registers > 24000)
    if section.sums_rows and not tiling.looped:
        step = moved(section.streamed_loads) * tiling.rows
        tiling.stages = KNOBS.get("stages", min(target.shared_bytes * 3 // 4 // step + 1, 4 if step <= 24 * 1024 else 3))
    return tiling


def _cost(value: Value) -> int:
    """The bytes of one element. One that is scattered on its own is as much work as a whole vector."""
    is_scattered = isinstance(value, Address) and any(
        not isinstance(term, Axis) and term.axes == value.axes for term in value.operands
    )
    return WIDEST_ACCESS if is_scattered else value.dtype.itemsize


def _vector(axis: Axis, streamed: list[Address], layouts: Mapping[Node, Layout]) -> int:
    """One count for all tensors, or values would have to change threads between a load and a store."""
    along = [address for address in streamed if address.offset.coefficient(axis) in (1, 2)]
    counts = [WIDEST_ACCESS if along else 1]
    for address in along:
        if any(address.axes < other.axes for other in along):  # A table that several heads share.
            continue
        step = expr.factors(address.offset.coefficient(axis))[0]
        terms = [term for term in address.offset.terms if term[0] is not axis]
        others = [expr.factors(c)[0] for value, c in terms if isinstance(value, Axis) and value.is_inner]
        aligned = layouts[address.buffer].alignment // address.dtype.itemsize
        start = address.offset.offset // step * step
        counts.append(max(math.gcd(aligned, start, expr.factors(axis.extent)[0] * step, *others) // step, 1))
    return min(*counts, KNOBS.get("vector", 16))

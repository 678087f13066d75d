"""How much of a section one program holds. A rule on widths and alignment alone, so a row's result never depends on
how many rows there are.

A tile's sides are powers of two, but the compiler drops every pass of the threads that lies wholly in the padding.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..graph import expr
from ..graph.chain import Node
from . import hazards
from .layout import WIDEST_ACCESS, Layout
from .sections import Section
from .values import Address, Axis, Value

KNOBS: dict = {}

THREADS = 128
MAX_THREADS = 512
THREAD_BYTES = 64  # What a thread moves, where rows are narrow or can be divided.
RESIDENT = 32768  # The most elements of one tensor that a program keeps in registers.
LOOP_TILE = 32768


@dataclass(eq=False)
class Tiling:
    blocks: dict[Axis, int]  # The tile's side along each axis other than the rows.
    vectors: dict[Axis, int] = field(default_factory=dict)  # How many neighbours along it a thread holds.
    spread: list[Axis] = field(default_factory=list)  # Axes whose blocks go to separate programs.
    looped: list[Axis] = field(default_factory=list)  # Axes whose blocks one program takes in turn.
    rows: int = 1
    threads: int = THREADS
    late_tables: bool = False  # Weights are loaded when needed, since registers are short.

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


def tile(section: Section, layouts: Mapping[Node, Layout], threads: int | None = None) -> Tiling:
    """The section's own tiling, or its tiling for a launch whose other sections need `threads`."""
    outer = {*section.groups, *section.rows}
    reductions = [value for value in section.values if value.reduced]
    shapes = [write.axes for write in section.writes] + [value.axes | set(value.reduced) for value in reductions]
    axes = outermost_first(frozenset().union(*shapes) - outer)
    tiling = Tiling({axis: power_of_two(axis.extent) if isinstance(axis.extent, int) else 1 for axis in axes})
    # These add up the programs' shares of a sum across rows. A sum for each sample has only a few.
    tiling.looped = [axis for axis in axes if not axis.is_inner]
    tiling.blocks |= {axis: 16 if outer else KNOBS.get("shares", 256) for axis in tiling.looped[:1]}
    loads = [value for value in section.values if value.op == "load"]
    streams = [*(section.streamed_loads or loads), *(write.address for write in section.writes if not write.summed)]
    streamed = [address for address in section.addresses if outer <= address.axes] or section.addresses
    tiling.vectors = {axis: _vector(axis, streamed, layouts) for axis in axes}
    budget = (threads or KNOBS.get("threads", THREADS)) * KNOBS.get("bytes", THREAD_BYTES) * (2 if tiling.looped else 1)

    def moved() -> int:
        return sum(tiling.size(value.axes) * _cost(value) for value in streams)

    def widest(axis: Axis | None = None) -> int:
        return max(tiling.filled(shape) for shape in shapes if axis is None or axis in shape)

    # A thread must at least get one whole vector of each tensor.
    least = (threads or KNOBS.get("threads", THREADS)) * max([v for a, v in tiling.vectors.items() if not a.rank], default=1)
    for axis in axes:
        is_free = all(axis in item.axes for item in (*section.writes, *reductions))
        if is_free and hazards.is_safe(section, [*tiling.spread, axis]):
            whole = tiling.blocks[axis]
            while tiling.blocks[axis] > 1 and moved() > budget and max(map(tiling.size, shapes)) > least:
                tiling.blocks[axis] //= 2
            tiling.spread += [axis] * (tiling.blocks[axis] < whole)
    resident = KNOBS.get("resident", RESIDENT // (2 if section.sums_rows else 1))
    for axis in axes:
        if axis.is_inner and axis not in tiling.spread and widest(axis) > resident and tiling.blocks[axis] > 1:
            tiling.looped.append(axis)
            while tiling.blocks[axis] > 1 and widest(axis) > KNOBS.get("loop", 8192):
                tiling.blocks[axis] //= 2

    def registers(threads: int) -> float:
        """For each thread, to hold everything that is loaded. A lone 16-bit value takes a whole register."""
        return sum(tiling.filled(v.axes) * max(v.dtype.itemsize, 4 / vector) / 4 for v in loads) / threads

    vector = least // (threads or KNOBS.get("threads", THREADS))
    own = min(max(power_of_two(widest() // 32 + 1), THREADS), MAX_THREADS)
    # Fewer threads pay where they leave less of their last pass empty.
    passes = widest() / (own * vector)
    if own > THREADS and math.ceil(2 * passes) < 1.8 * math.ceil(passes) and registers(own // 2) <= 48:
        own //= 2
    tiling.threads = threads or KNOBS.get("threads") or own
    if section.rows and not tiling.looped:
        fill = tiling.threads * vector // max(map(tiling.size, shapes))
        tiling.rows = KNOBS.get("rows") or max(power_of_two(budget // moved() + 1) // 2 if streams else 1, fill, 1)
    tiling.late_tables = KNOBS.get("late", registers(tiling.threads) > (64 if vector > 2 else 32))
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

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
from .values import Address, Axis

KNOBS: dict = {}

MIN_THREADS = 128
MAX_THREADS = 512
PER_THREAD = 16  # Elements of the widest tensor.
RESIDENT = 32768  # The most elements of one tensor that a program keeps in registers.
LOOP_TILE = 8192


@dataclass(eq=False)
class Tiling:
    blocks: dict[Axis, int]  # The tile's side along each axis other than the rows.
    vectors: dict[Axis, int] = field(default_factory=dict)  # How many neighbours along it a thread holds.
    spread: list[Axis] = field(default_factory=list)  # Axes whose blocks go to separate programs.
    looped: list[Axis] = field(default_factory=list)  # Axes whose blocks one program takes in turn.
    rows: int = 1
    threads: int = MIN_THREADS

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
    outer = {*section.groups, *section.rows}
    reductions = [value for value in section.values if value.reduced]
    shapes = [write.axes for write in section.writes] + [value.axes | set(value.reduced) for value in reductions]
    axes = outermost_first(frozenset().union(*shapes) - outer)
    tiling = Tiling({a: power_of_two(a.extent) if isinstance(a.extent, int) else KNOBS.get("shares", 64) for a in axes})
    tiling.looped = [axis for axis in axes if not axis.is_inner]
    per_thread, least = KNOBS.get("per_thread", PER_THREAD), KNOBS.get("least", MIN_THREADS)

    def shrink(axis: Axis, limit: int) -> bool:
        whole = tiling.blocks[axis]
        while tiling.blocks[axis] > 1 and max(tiling.size(shape) for shape in shapes if axis in shape) > limit:
            tiling.blocks[axis] //= 2
        return tiling.blocks[axis] < whole

    for axis in axes:
        is_free = all(axis in item.axes for item in (*section.writes, *reductions))
        if is_free and hazards.is_safe(section, [*tiling.spread, axis]) and shrink(axis, KNOBS.get("spread", least * per_thread)):
            tiling.spread.append(axis)
    for axis in axes:
        too_wide = max(tiling.filled(shape) for shape in shapes if axis in shape) > KNOBS.get("resident", RESIDENT)
        if too_wide and axis not in tiling.spread and shrink(axis, KNOBS.get("loop", LOOP_TILE)) and axis.is_inner:
            tiling.looped.append(axis)

    streamed = [address for address in section.addresses if outer <= address.axes] or section.addresses
    for axis in axes:
        tiling.vectors[axis] = _vector(axis, streamed, layouts)
    by_buffer: dict[Node, int] = {}
    for address in streamed:
        by_buffer[address.buffer] = max(by_buffer.get(address.buffer, 0), tiling.filled(address.axes))
    width = max(*by_buffer.values(), *map(tiling.filled, shapes))
    tiling.threads = threads or KNOBS.get("threads") or min(max(power_of_two(width // per_thread), least), KNOBS.get("most", MAX_THREADS))
    if section.rows:
        tiling.rows = KNOBS.get("rows") or max(tiling.threads * per_thread // power_of_two(width), 1)
    return tiling


def _vector(axis: Axis, streamed: list[Address], layouts: Mapping[Node, Layout]) -> int:
    """One count for all tensors, or values would have to change threads between a load and a store."""
    counts = [WIDEST_ACCESS]
    along = [address for address in streamed if address.offset.coefficient(axis) in (1, 2)]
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

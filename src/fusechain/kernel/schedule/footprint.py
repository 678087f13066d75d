"""What a tile of a section moves and holds: the measures by which `tiler` and `loading` decide.

The percentages are shares of copy speed on an H100.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from ...graph import expr
from ...graph.chain import Node
from ...steps import STEPS
from ..layout import Layout
from ..lower.sections import Section
from ..lower.values import Address, Axis, Value
from .tiling import Tiling, outermost_first


class Footprint:
    """Its `tiling` starts as one whole row in a program. The measures follow any change to that."""

    def __init__(self, section: Section, layouts: Mapping[Node, Layout], threads: int) -> None:
        self.section, outer = section, {*section.groups, *section.rows}
        self.reductions = [value for value in section.values if value.reduced]
        self.shapes = [write.axes for write in section.writes] + [v.axes | set(v.reduced) for v in self.reductions]
        self.axes = outermost_first(frozenset().union(*self.shapes) - outer)
        self.per_row = [address for address in section.addresses if outer <= address.axes] or section.addresses
        self.stores = [write.address for write in section.writes if not write.summed]
        self.streams = [*(section.streamed_loads or section.loads), *self.stores]

        # A misaligned input is loaded value by value, while the other tensors keep their vectors: 93% against 80%.
        # That doesn't pay in the short runs of heads, nor in a sum across rows.
        inputs = {read.buffer for read in section.reads} - {store.buffer for store in self.stores}
        excused = inputs if len(self.axes) == 1 and not section.sums_rows else set()
        alignments = {node: layout.alignment for node, layout in layouts.items()}
        alignments |= {node: layouts[node].best_alignment for node in excused}
        self.is_misaligned = any(alignments[node] > layouts[node].alignment for node in excused)
        blocks = {axis: power_of_two(axis.extent) if isinstance(axis.extent, int) else 1 for axis in self.axes}
        self.tiling = Tiling(blocks, {axis: _vector(axis, self.per_row, alignments) for axis in self.axes}, threads)
        self.vector = max([count for axis, count in self.tiling.vectors.items() if not axis.rank], default=1)

    def moved(self, values: Iterable[Value]) -> int:
        """Bytes in a row of the tile. Padding counts in a sum across rows, where it takes room in the pipeline."""
        count = self.tiling.size if self.section.sums_rows else self.tiling.filled
        return max(sum(count(value.axes) * value.dtype.itemsize for value in values), 1)

    def element_bytes(self, value: Value) -> int:
        """In registers, for each element. A lone 16-bit value takes a whole register."""
        return max(value.dtype.itemsize, 4 // self.vector)

    def widest(self, axis: Axis) -> int:
        """The most elements that a program has of one value with this axis. A pair of neighbours counts as two."""
        is_paired = any(read.offset.coefficient(other) == 2 for read in self.section.reads for other in self.axes)
        return max(self.tiling.filled(shape) for shape in self.shapes if axis in shape) * (1 + is_paired)

    def held(self, *axes: Axis) -> int:
        """The most registers, in all threads together, that values along these axes take during a reduction."""
        tiling, one_pass = self.tiling, self.tiling.threads * self.vector

        def registers(value: Value) -> int:
            dealt = min(math.ceil(tiling.filled(value.axes) / one_pass) * one_pass, tiling.size(value.axes))
            return 0 if value.axes.isdisjoint(axes) else dealt * self.element_bytes(value) // 4

        return max((sum(map(registers, values)) for values in self.section.waiting), default=0)

    @property
    def room(self) -> int:
        """How many of an SM's registers can be `held` without a spill. Totals across rows take some too."""
        return 32768 if self.section.sums_rows else 40000

    @property
    def largest(self) -> int:
        """The size of a row's largest value, with its padding."""
        return max(map(self.tiling.size, self.shapes))

    @property
    def width(self) -> int:
        """The most elements of a row that a program has in one tensor or value."""
        widths = Counter[Node]()
        for address in self.per_row:
            widths[address.buffer] += self.tiling.filled(address.axes)
        return max(1, *widths.values(), *(() if self.section.sums_rows else map(self.tiling.filled, self.shapes)))

    @property
    def fullness(self) -> float:
        return max(map(self.tiling.filled, self.shapes)) / self.largest

    @property
    def is_sparse(self) -> bool:
        """Whether a third of the tile is padding. Half as many threads then reach 97% against 88%."""
        return self.fullness <= 0.7 and self.vector >= 4

    @property
    def is_wide_sum(self) -> bool:
        """Its totals leave room for only a few programs on each processor."""
        return self.section.sums_rows and bool(self.reductions) and self.width > 512

    @property
    def is_heavy(self) -> bool:
        """Whether values need registers for long computations, as to quantise or for a sine."""
        texts = [STEPS[value.op].triton or "" for value in self.section.values if value.op in STEPS]
        quantises = any(write.address.dtype.itemsize == 1 for write in self.section.writes)
        return quantises or any("libdevice" in text for text in texts)

    @property
    def is_light(self) -> bool:
        """With several loads in flight and no other wait, half a vector for each thread keeps memory busy.

        A small batch is then done sooner: 2.1 µs against 2.7 for GeGLU's forward and backward.
        """
        section = self.section
        waits = self.reductions or section.sums_rows or any(load.needs_load for load in section.loads)
        # Heads that are padding cost nothing only while no threads are dealt to them.
        is_padded = any(
            axis.rank and isinstance(axis.extent, int) and axis.extent.bit_count() > 1 for axis in self.axes
        )
        return len(section.streamed_loads) > 1 and not waits and not is_padded


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def _vector(axis: Axis, addresses: list[Address], alignments: Mapping[Node, int]) -> int:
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
        aligned = alignments[address.buffer] // address.dtype.itemsize
        start = address.offset.offset // step * step
        counts.append(max(math.gcd(aligned, start, expr.factors(axis.extent)[0] * step, *others) // step, 1))
    return min(counts, default=1)

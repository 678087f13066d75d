"""What a tile of a section moves and holds: the measures by which the schedules decide."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...graph import expr
from ...graph.nodes import Node
from ..layout import WIDEST_ACCESS, Layout
from ..lower.sections import Section
from ..lower.values import Address, Axis, Computed, Value
from ..target import Target
from .tiling import Tiling, outermost_first
from .tuning import Thresholds


@dataclass(frozen=True)
class Footprint:
    section: Section
    launch: Sequence[Section]  # All the sections of its kernel.
    target: Target
    tiling: Tiling
    shapes: list[frozenset[Axis]]  # The axes of each write, and of each value that is folded.
    per_row: list[Address]  # Those that differ from row to row.
    is_misaligned: bool

    @staticmethod
    def of_row(
        section: Section, launch: Sequence[Section], layouts: Mapping[Node, Layout], target: Target
    ) -> Footprint:
        """With one whole row in a program."""
        shapes = [write.axes for write in section.writes] + [fold.axes | {*fold.reduced} for fold in section.folds]
        axes = outermost_first(frozenset().union(*shapes) - section.outer)
        per_row = [address for address in section.addresses if section.outer <= address.axes] or section.addresses
        # A misaligned input is loaded value by value, while the other tensors keep their vectors: 93% of copy speed
        # against 80%. That doesn't pay in the short runs of heads, nor in a sum across rows.
        inputs = {read.buffer for read in section.reads} - {store.buffer for store in section.stores}
        excused = inputs if len(axes) == 1 and not section.sums_rows else set()
        alignments = {node: layout.alignment for node, layout in layouts.items()}
        alignments |= {node: layouts[node].best_alignment for node in excused}
        is_misaligned = any(alignments[node] > layouts[node].alignment for node in excused)
        blocks = {axis: power_of_two(axis.length) if axis.is_inner else 1 for axis in axes}
        vectors = {axis: _vector(axis, per_row, alignments) for axis in axes}
        tiling = Tiling(blocks, vectors, target.tuning.plain.threads)
        return Footprint(section, launch, target, tiling, shapes, per_row, is_misaligned)

    def changed(self, **fields: Any) -> Footprint:
        return replace(self, tiling=replace(self.tiling, **fields))

    def halved(self, axis: Axis) -> Footprint:
        return self.changed(blocks={**self.tiling.blocks, axis: self.tiling.blocks[axis] // 2})

    @property
    def limits(self) -> Thresholds:
        return self.target.tuning.across_rows if self.section.sums_rows else self.target.tuning.plain

    @property
    def axes(self) -> list[Axis]:
        """All but the rows, outermost first."""
        return list(self.tiling.blocks)

    @functools.cached_property
    def vector(self) -> int:
        """How many neighbouring columns a thread holds."""
        return max([count for axis, count in self.tiling.vectors.items() if not axis.rank], default=1)

    @property
    def streams(self) -> list[Value]:
        return [*(self.section.streamed_loads or self.section.loads), *self.section.stores]

    @property
    def inputs(self) -> int:
        """How many rows it loads, counted as if in bf16, and rounded up to a power of two."""
        return power_of_two(sum(map(self.element_bytes, self.section.streamed_loads)) // 2)

    @property
    def least(self) -> int:
        """The fewest elements that keep the threads busy."""
        return self.tiling.threads // (1 + self.only_streams) * self.vector

    @property
    def budget(self) -> int:
        """The bytes that a program should move. It takes more loads to hide scattered stores, if there are any."""
        budget = max(self.least // self.vector // self.limits.threads, 1) * self.limits.program_bytes
        if not any(store.is_scattered for store in self.section.stores):
            return budget
        return budget * 2 if self.section.loads else budget // WIDEST_ACCESS

    def is_free(self, axis: Axis) -> bool:
        """Whether programs can take parts of this axis without hearing from each other."""
        others = [fold for fold in self.section.folds if axis not in fold.axes]
        are_repeatable = all(
            axis not in fold.reduced and self.tiling.size(fold.reduced) <= self.limits.repeated_fold for fold in others
        )
        return axis.is_inner and are_repeatable and all(axis in w.axes - w.summed for w in self.section.writes)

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
            padded = min(math.ceil(tiling.filled(value.axes) / one_pass) * one_pass, tiling.size(value.axes))
            return 0 if value.axes.isdisjoint(axes) else padded * self.element_bytes(value) // 4

        return max((sum(map(registers, values)) for values in self.section.waiting), default=0)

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
    def is_padded(self) -> bool:
        """Whether much of the tile is padding."""
        return self.fullness <= self.limits.sparse_fullness and self.vector >= 4

    @property
    def is_three_quarters(self) -> bool:
        """Whether its kernel only reduces narrow rows that fill three quarters of their block, such as 96 channels."""
        is_narrow_norm = self.section.folds and not self.section.sums_rows and self.width < self.limits.narrow_width
        return bool(is_narrow_norm) and self.fullness == 3 / 4 and len(self.launch) == 1

    @property
    def is_wide_sum(self) -> bool:
        """Its totals leave room for only a few programs on each processor."""
        return self.section.sums_rows and bool(self.section.folds) and self.width > self.limits.narrow_width

    @property
    def is_costly(self) -> bool:
        """Whether values need registers for long computations, as to quantise or for a sine."""
        return self.quantises or any(isinstance(x, Computed) and x.step.is_costly for x in self.section.values)

    @property
    def quantises(self) -> bool:
        return any(write.address.dtype.itemsize == 1 for write in self.section.writes)

    @property
    def only_quantises(self) -> bool:
        """Whether it has one 16-bit row, and reduces that only for its scale."""
        return self.quantises and self.inputs == 1 and len(self.section.folds) == 1

    @property
    def only_streams(self) -> bool:
        """Whether it has several loads in flight, and no other wait. Half a vector for each thread then suffices.

        A small batch is done sooner so: 2.1 µs against 2.7 for GeGLU's forward and backward.
        """
        section = self.section
        waits = section.folds or section.sums_rows or section.groups or any(load.needs_load for load in section.loads)
        # More threads would put some on the heads that only pad the tile, where they'd idle.
        has_idle_heads = any(axis.rank and axis.is_inner and axis.length.bit_count() > 1 for axis in self.axes)
        return len(section.streamed_loads) > 1 and not waits and not has_idle_heads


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

"""The shape of each value in a program's tile, and the text for coordinates, masks and addresses."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

from ...graph import expr
from ...graph.code import Code
from ...graph.expr import Size
from ...internals import triton
from ..lower.sections import Section
from ..lower.values import Address, Axis, Index, SplitNumber, Value
from ..schedule.tiling import Tiling, outermost_first
from .parameters import Parameters

ROWS = Axis(0)  # Stands for all of a section's row axes, which share one side of the tile.
WRAPS = Axis(0)  # The side that columns add when they wrap around their threads.

Sides = tuple[Axis, ...]


class Tile:
    def __init__(self, code: Code, parameters: Parameters, section: Section, tiling: Tiling) -> None:
        self.code, self.parameters, self.section, self.tiling = code, parameters, section, tiling
        self.names: dict[Any, str] = {}  # The text of each value in scope.
        # A doubled axis runs over both values of each neighbour pair. These are keyed by the axis, and whether it is.
        self.coordinates: dict[tuple[Axis, bool], str] = {}
        self.counters: dict[Axis, str] = {}  # For an outer axis, the count through it and those outside it.
        self.masks: dict[tuple[Axis, bool], str] = {}

    def own(self, axes: Iterable[Axis]) -> set[Axis]:
        return {ROWS if axis in self.section.rows else axis for axis in axes}

    def block(self, axis: Axis) -> int:
        if axis in self.tiling.blocks:
            return self.tiling.blocks[axis] // self.tiling.wraps
        return {ROWS: self.tiling.rows, WRAPS: self.tiling.wraps}.get(axis, 1)

    def ordered(self, axes: Iterable[Axis]) -> list[Axis]:
        return sorted(outermost_first(axes), key=lambda axis: axis is not ROWS)

    def sides(self, axes: Iterable[Axis]) -> Sides:
        own = self.ordered(axis for axis in self.own(axes) if self.block(axis) > 1)
        if self.tiling.wraps == 1 or own in ([], [ROWS]):
            return tuple(own)
        # Wraps stay within a thread if Triton hands out their side to threads last. It starts with the last side. Then
        # 3.6 goes on from the first, and later releases go on backwards.
        return (*own[:-1], WRAPS, own[-1]) if triton.is_3_6() else (WRAPS, *own)

    def vector(self, sides: Sides) -> int:
        return self.tiling.vectors.get(sides[-1], 1) if sides else 1

    @property
    def row_count(self) -> str:
        return self.parameters.count(self.section.count(self.section.rows), "rows")

    def shape(self, sides: Sides) -> list[int]:
        return [self.block(side) for side in sides]

    def aligned(self, text: str, own: Sides, sides: Sides) -> str:
        """`text`, which has the sides `own`, ready to broadcast against `sides`."""
        if not own or own == sides:
            return text
        return f"{text}[{', '.join(':' if side in own else 'None' for side in sides)}]"

    def at(self, value: Value, sides: Sides) -> str:
        return self.aligned(self.names[value], self.sides(value.axes), sides)

    def bind(self, axis: Axis, start: list[str]) -> None:
        """Define the coordinates of a block of an axis other than the rows."""
        block, wanted = self.block(axis), "col" if axis.rank == 0 else "group"
        extent = self.parameters.count(axis.extent, "terms")
        for doubled in (False, True) if block > 1 and axis.is_inner else (False,):
            factor = 1 + doubled
            terms = [f"{term} * 2" if doubled else term for term in start]
            positions = f"tl.arange(0, {block * factor})"
            if axis is self.tiling.clustered and self.tiling.run < block:
                run, positions = self.tiling.run * factor, self.code.assign("lane", positions)
                positions = (
                    f"{positions} // {run} * {run * self.tiling.cluster} + {positions} % {run}"
                    if run > 1
                    else f"{positions} * {self.tiling.cluster}"
                )
            text = " + ".join([*terms, *([positions] if block > 1 else [])])
            if self._needs_cap(axis, factor):
                count = self.tiling.vectors[axis] * factor
                # With no contiguity at all, Triton would lay the threads along the rows.
                text = f"tl.max_contiguous({text}, {count})" if count > 1 else f"tl.multiple_of({text}, 1)"
            if self.tiling.wraps > 1:
                text = f"{text} + tl.arange(0, {self.tiling.wraps})[:, None] * {block * factor}"
            name = self.coordinates[axis, doubled] = self.code.assign("paired_col" if doubled else wanted, text)
            if not isinstance(axis.extent, int) or axis.extent % self.tiling.stride(axis):
                limit = int(extent) * 2 if doubled else extent
                self.masks[axis, doubled] = self.code.assign(f"{name}_ok", f"{name} < {limit}")
        self.names[axis] = self.coordinates[axis, False]

    def _needs_cap(self, axis: Axis, factor: int) -> bool:
        """Whether Triton, left alone, would give some tensor more neighbours per thread than the tiling has."""
        sizes = [a.dtype.itemsize for a in self.section.addresses if a.offset.coefficient(axis) == factor]
        return bool(sizes) and self.tiling.vectors[axis] * factor < min(16 // min(sizes), self.block(axis) * factor)

    def bind_outer(self, axes: Iterable[Axis], flat: str, wanted: str) -> None:
        """Define the coordinates of outer axes from one counter through all of them."""
        merged = self.section.merged(list(axes))
        for position, axis in reversed(list(enumerate(merged))):
            self.counters[axis] = self.code.assign(wanted if axis is merged[-1] else "outer", f"{flat}.to(tl.int64)")
            self.names[axis] = self.counters[axis]
            if position:
                size = self.parameters.count(self.section.extents[axis], "size")
                self.names[axis] = self.code.assign(f"{wanted}{position}", f"({flat} % {size}).to(tl.int64)")
                flat = self.code.assign("quotient", f"{flat} // {size}")
        for axis in axes:
            self.names.setdefault(axis, "")

    def bind_rows(self, start: str) -> None:
        flat = start
        if self.tiling.rows > 1:
            flat = self.code.assign("rows_here", f"{start} + tl.arange(0, {self.tiling.rows})")
            self.masks[ROWS, False] = self.code.assign("row_ok", f"{flat} < {self.row_count}")
        self.bind_outer(self.section.rows, flat, "row")

    def terms(self, index: Index, sides: Sides, doubled: Axis | None = None) -> list[str]:
        texts: dict[Value, str | None] = dict.fromkeys(self.section.outer - set(self.section.extents))
        # Where an operand is contiguous through outer axes, the innermost one's counter stands for them all.
        for axes in (self.section.groups, self.section.rows):
            pairs = itertools.takewhile(lambda pair: index.runs_through(*pair), itertools.pairwise(axes))
            if (run := [inner for _, inner in pairs]) and run[-1] in self.counters:
                texts |= dict.fromkeys([axes[0], *run])
                texts[run[-1]] = self.aligned(self.counters[run[-1]], self.sides(run), sides)
        terms = []
        for value, coefficient in sorted(index.terms, key=lambda term: self._inwardness(term[0])):
            if value is doubled:
                terms.append(self.aligned(self.coordinates[value, True], self.sides([value]), sides))
            elif text := texts[value] if value in texts else self.at(value, sides):
                wide = ".to(tl.int64)" if self._may_overflow(value, coefficient) else ""
                terms.append(" * ".join([text + wide, *self.parameters.step(coefficient)]))
        return terms + ([str(index.offset)] if index.offset else [])

    def _inwardness(self, value: Value) -> float:
        return -value.rank if isinstance(value, Axis) and value.is_inner else -math.inf

    def _may_overflow(self, value: Value, coefficient: Size) -> bool:
        """Whether a term that is counted in 32 bits needs more."""
        if isinstance(value, Axis) and value in self.tiling.blocks:
            return not value.is_inner or expr.factors(expr.product(coefficient, value.extent))[0] >= 2**28
        return isinstance(value, SplitNumber)

    def sum_of(self, index: Index, sides: Sides) -> str:
        return " + ".join(self.terms(index, sides)).replace("+ -", "- ")

    def address(self, address: Address, sides: Sides, doubled: Axis | None = None) -> str:
        terms = self.terms(address.offset, sides, doubled)
        return " + ".join([self.parameters.pointer(address.buffer), *terms]).replace("+ -", "- ")

    def mask(
        self, axes: Iterable[Axis], sides: Sides, conditions: Iterable[Value] = (), doubled: Axis | None = None
    ) -> str:
        keys = [(axis, axis is doubled) for axis in self.sides(axes)]
        parts = [self.aligned(self.masks[key], self.sides(key[:1]), sides) for key in keys if key in self.masks]
        return " & ".join([*parts, *(self.at(condition, sides) for condition in conditions)])

    def paired_axis(self, address: Value, conditions: Iterable[Value]) -> Axis | None:
        """The tile's last side, if the address takes every second element along it."""
        sides = self.sides(address.axes)
        if not (isinstance(address, Address) and sides and address.offset.coefficient(sides[-1]) == 2):
            return None
        others = [*conditions, *(value for value in address.operands if value is not sides[-1])]
        is_free = (sides[-1], True) in self.coordinates and all(sides[-1] not in value.axes for value in others)
        return sides[-1] if is_free else None

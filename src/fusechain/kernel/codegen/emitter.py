"""Write one section as Triton: in which order, and in which loops.

A value is written in the outermost scope that has its axes, so the same code gives resident, looped and persistent
kernels.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...graph import expr
from ...graph.chain import topological
from ...graph.nodes import Step
from ...steps.arithmetic import add
from ...steps.moments import first_power, second_power
from ..lower.values import Axis, Dot, Folded, Load, SplitNumber, Value, Write, choices, step_of
from ..schedule.tiling import outermost_first
from ..target import Target
from .coordinates import ROWS, Sides, Tile
from .dots import Dots
from .parameters import type_name
from .statements import Statements, literal


@dataclass(frozen=True, eq=False)
class Accumulate:
    """Join `value` into the variable `name`, which spans `axes`."""

    name: str
    step: Step
    value: Value
    axes: frozenset[Axis]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Multiply:
    """Add a block's share of a product to the variable `name`."""

    name: str
    dot: Dot

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.dot.operands

    @property
    def axes(self) -> frozenset[Axis]:
        return self.dot.axes.union(self.dot.reduced)


@dataclass(frozen=True, eq=False)
class Welford:
    """Join a value into the variables `names`: a count, a mean, and a sum of squares around it. They span `axes`."""

    names: tuple[str, ...]
    value: Value
    axes: frozenset[Axis]
    summed: frozenset[Axis]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value,)


Sink = Write | Accumulate | Multiply | Welford


class Emitter:
    def __init__(self, tile: Tile, target: Target) -> None:
        self.tile, self.target, self.write = tile, target, Statements(tile, target)
        self.code, self.section, self.tiling = tile.code, tile.section, tile.tiling
        self.dots = Dots(self.write)
        self._loops = {*self.tiling.looped, *([ROWS] if self.section.sums_rows else [])}
        self._passes = Counter[Axis]()
        first = self.section.streamed_loads if self.tiling.late_tables else self.section.loads
        self._early = set(topological(load for load in first if not load.folds))  # What is loaded before all else.
        self._parts: dict[Axis, str] = {}  # Which part of a spread axis this program takes.

    def emit(self, program: str, splits: str) -> None:
        """Write the section for the program numbered `program`. A sum across rows has `splits` partial sums."""
        code, section, tiling = self.code, self.section, self.tiling
        for axis, count in reversed(list(tiling.spread.items())):
            self._parts[axis] = code.assign("part", f"{program} % {count}")
            program = code.assign("program", f"{program} // {count}", is_temporary=True)
        if section.sums_rows:
            split = code.assign("split", f"{program} % {splits}") if section.groups else program
            self.tile.names |= {value: split for value in section.values if isinstance(value, SplitNumber)}
            self.tile.bind_outer(section.groups, f"({program} // {splits})", "sample")
            self._stride = _times(splits, tiling.rows)
            self._row_range = f"{_times(split, tiling.rows)}, {self.tile.row_count}, {self._stride}"
        elif section.rows:
            if section.groups:
                tiles = self.tile.parameters.count(expr.ceil_divide(section.count(section.rows), tiling.rows), "tiles")
                self.tile.bind_outer(section.groups, f"({program} // {tiles})", "sample")
                program = code.assign("tile", f"{program} % {tiles}")
            self.tile.bind_rows(_times(program, tiling.rows))
        for axis in outermost_first(set(tiling.blocks) - self._loops):
            self.tile.bind(axis, self._start(axis))
        if self.target.is_hopper_or_later:
            code.add("tl.extra.cuda.gdc_wait()", "{}  # The kernel before this one may still be running.")
            if tiling.hands_over:
                code.add("tl.extra.cuda.gdc_launch_dependents()")
        if tiling.ahead and not section.sums_rows:
            self._prefetch(f"{_times(program, tiling.rows)} + {tiling.ahead * tiling.rows}")
        code.add("", form="")
        self._sum_rows() if section.sums_rows else self._block(section.writes, set())
        if self.target.is_hopper_or_later and not tiling.hands_over:
            code.add("tl.extra.cuda.gdc_launch_dependents()")

    def _start(self, axis: Axis) -> list[str]:
        step = self.tiling.run if axis is self.tiling.clustered else self.tiling.blocks[axis]
        return [_times(self._parts[axis], step)] if axis in self._parts else []

    def _prefetch(self, first: str) -> None:
        """Bring the tile from the row `first` on into the L2 cache."""
        outside = self.tile.names, self.tile.counters
        for position in range(self.tiling.rows):
            self.tile.names, self.tile.counters = dict(outside[0]), dict(outside[1])
            row = self.code.assign("later", f"{first} + {position}" if position else first)
            self.tile.bind_outer(self.section.rows, row, "later_row")
            for buffer, (start, length) in self.section.streamed_spans.items():
                pointer = " + ".join([self.tile.parameters.pointer(buffer), *self.tile.terms(start, (ROWS,))])
                length //= self.tiling.cluster
                if self.tiling.clustered:
                    pointer += f" + {self._parts[self.tiling.clustered]} * {length}"
                if (size := length * buffer.dtype.itemsize) >= 16:  # It moves only whole runs of 16 bytes.
                    self.code.add(f"device.prefetch({pointer}, {size}, {row} < {self.tile.row_count})")
        self.tile.names, self.tile.counters = outside

    def _sum_rows(self) -> None:
        totals = [write for write in self.section.writes if write.summed]
        # The total for a row too wide for registers builds up in memory.
        in_memory = [write for write in totals if self._loops_of(write.address)]
        self._block([write.cleared() for write in in_memory], set())
        for value in topological(x for write in totals for x in write.address.operands):
            if value not in self.tile.names and not self._loops_of(value):  # The last stores come after the loop.
                self.write.define(value)
        held = self._totals([write for write in totals if write not in in_memory])
        self._block(list(dict.fromkeys(held.get(write, write) for write in self.section.writes)), set())
        for write, total in held.items():
            text, sides = self._total(write, total)
            self.write.store(write, self.write.folded(add, text, sides, self.tile.own(write.summed)))

    def _totals(self, writes: Sequence[Write]) -> dict[Write, Accumulate | Welford]:
        """The running total of each. A variance's two sums share one, in fp32, as many GPUs are slow in float64."""

        @functools.cache
        def shared(value: Value, axes: frozenset[Axis], summed: frozenset[Axis]) -> Welford:
            sides, kept = self.tile.sides(axes), axes - summed
            shapes = [[1 if side in kept else self.tile.block(side) for side in sides], *[self.tile.shape(sides)] * 2]
            texts = (f"tl.full({shape}, 0, {type_name(value.dtype)})" for shape in shapes)
            return Welford(tuple(map(self.code.assign, ("count", "mean", "squares"), texts)), value, axes, summed)

        return {
            write: shared(write.value.operands[0], write.axes, write.summed)
            if step_of(write.value) in (first_power, second_power)
            else self._accumulator(add, write.value, write.axes)
            for write in writes
        }

    def _total(self, write: Write, total: Accumulate | Welford) -> tuple[str, Sides]:
        """What each element of the tile has added up."""
        if isinstance(total, Accumulate):
            return total.name, self._kept(total.axes)
        count, mean, squares = total.names
        step: Any = step_of(write.value)
        text = f"{count} * {step.triton.format(mean)}"
        return text if step is first_power else f"{text} + {squares}", self.tile.sides(total.axes)

    def _loops_of(self, item: Value | Sink) -> set[Axis]:
        return self.tile.own(item.axes) & self._loops

    def _block(self, sinks: Sequence[Sink], entered: set[Axis]) -> None:
        """Write what the sinks need and this scope can compute, then the sinks, in further loops where they must be."""
        roots = [operand for sink in sinks for operand in sink.operands]
        pending = topological(roots, lambda value: () if value in self.tile.names else value.operands)
        ready = [value for value in pending if value not in self.tile.names and self._loops_of(value) <= entered]
        # Loads come first, so that their latencies overlap, and those that need no other lead.
        ready.sort(key=lambda value: 2 if value not in self._early else int(value.needs_load))
        fenced = [value for value in ready if value in self._early and isinstance(value, Load) and self.tiling.fence]
        here = [sink for sink in sinks if self._loops_of(sink) <= entered]
        waiting = here
        for value in ready:
            if fenced and all(load in self.tile.names for load in fenced):
                self.code.add("device.issue_loads()")
                fenced = []
            if value in self.tile.names:
                continue
            if value.reduced:  # A store that is ready can drain while the threads wait for each other.
                done = [sink for sink in waiting if isinstance(sink, Write) and self._can_store_now(sink)]
                self.write.store_all(done)
                waiting = [sink for sink in waiting if sink not in done]
            if self._loops.intersection(value.reduced):
                alike = [
                    x
                    for x in self.section.folds
                    if x in ready and x not in self.tile.names and x.reduced == value.reduced
                ]
                self._looped_folds([other for other in alike if other.folds == value.folds], entered)
            elif isinstance(value, Dot):
                self.write.name(value, self.dots.finished(value, self.dots.added(value, self.dots.zeros(value))))
            else:
                self.write.define(value)
        self._finish(waiting)
        rest = [sink for sink in sinks if sink not in here]
        firsts = [self.tile.ordered(self._loops_of(sink) - entered)[0] for sink in rest]
        for axis in dict.fromkeys(firsts):
            with self._loop(axis):
                self._block([sink for sink, first in zip(rest, firsts) if first is axis], entered | {axis})

    def _finish(self, sinks: Sequence[Sink]) -> None:
        stores = [sink for sink in sinks if isinstance(sink, Write) and not sink.summed]
        if not all(map(self._can_store_now, stores)):
            self.code.add("tl.debug_barrier()", "{}  # In place: every thread has loaded before any stores.")
        self.write.store_all(stores)
        for sink in sinks:
            if isinstance(sink, Multiply):
                self.code.add(self.dots.added(sink.dot, sink.name), f"{sink.name} = {{}}")
            elif isinstance(sink, Accumulate):
                sides = self.tile.sides(sink.axes)
                # Masked along the sides that it keeps too, a total takes no registers for its padding.
                text = self.write.padded(sink.step, sink.value, sides, sink.axes)
                if self._kept(sink.axes) != sides:
                    text = self.write.folded(sink.step, text, sides, [ROWS])
                self.code.add(sink.step.triton.format(sink.name, text), f"{sink.name} = {{}}")
            elif isinstance(sink, Welford):
                sides, names = self.tile.sides(sink.axes), ", ".join(sink.names)
                value, mask = self.tile.at(sink.value, sides), self.tile.mask(sink.summed, sides) or True
                self.code.add(f"device.welford({names}, {value}, {mask})", f"{names} = {{}}")
            elif sink.summed:
                self.write.add_in_memory(sink)

    def _can_store_now(self, write: Write) -> bool:
        """In place, that needs no barrier if each thread overwrites only what it alone has loaded, and waited for."""
        if write.summed or any(operand not in self.tile.names for operand in write.operands):
            return False
        lost = [load for load in self.section.loads if any(map(write.address.may_meet, choices(load.address)))]
        if not lost:
            return True
        sides, awaited = (
            self.tile.sides(write.axes),
            topological([write.value], lambda v: () if v.reduced else v.operands),
        )
        is_unshared = math.prod(self.tile.shape(sides)) >= self.tiling.threads * self.tile.vector(sides)
        return is_unshared and all(load.address is write.address and load in awaited for load in lost)

    @contextlib.contextmanager
    def _loop(self, axis: Axis) -> Iterator[None]:
        outside = self.tile.names, self.tile.coordinates, self.tile.masks
        self.tile.names = {
            value: name for value, name in self.tile.names.items() if axis not in self.tile.own(value.axes)
        }
        self.tile.coordinates, self.tile.masks = dict(self.tile.coordinates), dict(self.tile.masks)
        start = self.code.name("first_row" if axis is ROWS else "start")
        if axis is ROWS:
            with self.code.block(
                f"for {start} in {{}}", f"tl.range({self._row_range}, num_stages={self.tiling.stages})"
            ):
                if self.tiling.ahead:
                    self._prefetch(f"{start} + {_times(self._stride, self.tiling.ahead)}")
                self.tile.bind_rows(start)
                yield
        else:
            self._passes[axis] += 1
            extent, stride = self.tile.parameters.count(axis.extent, "terms"), self.tiling.stride(axis)
            # Unrolled, a long loop is no faster, and its passes share addresses until they spill.
            is_long = axis.length > 2 * stride and not self.section.dots
            stages = f", num_stages={self.tiling.stages}" if self.section.dots and self.tiling.rows > 1 else ""
            end = self.tile.parameters.hidden(int(extent), "columns") if is_long else extent
            with self.code.block(f"for {start} in {{}}", f"tl.range(0, {end}, {stride}{stages})"):
                if (
                    axis.is_inner and self._passes[axis] % 2 == 0 and not self.section.dots
                ):  # Go backwards, from where the cache is warmest.
                    start = f"({(int(extent) - 1) // stride * stride} - {start})"
                self.tile.bind(axis, [start, *self._start(axis)])
                yield
        self.tile.names, self.tile.coordinates, self.tile.masks = outside

    def _kept(self, axes: frozenset[Axis]) -> Sides:
        """The sides of a running total. Rows that lie in one thread are added up at once, to save registers."""
        sides = self.tile.sides(axes)
        is_in_thread = len(sides) == 2 and self.tile.block(sides[1]) >= self.tiling.threads * self.tile.vector(sides)
        return sides[1:] if is_in_thread and sides[0] is ROWS else sides

    def _accumulator(self, step: Step, value: Value, axes: frozenset[Axis]) -> Accumulate:
        shape, start = self.tile.shape(self._kept(axes)), literal(step.neutral(value.dtype))
        name = self.code.assign("running", f"tl.full({shape}, {start}, {type_name(value.dtype)})")
        return Accumulate(name, step, value, axes)

    def _looped_folds(self, values: Sequence[Folded], entered: set[Axis]) -> None:
        totals = [
            Multiply(self.code.assign("running", self.dots.zeros(value)), value)
            if isinstance(value, Dot)
            else self._accumulator(value.step, value.operands[0], value.axes.union(value.reduced))
            for value in values
        ]
        outside, self.write.eviction = self.write.eviction, "last"
        self._block(totals, entered - set(values[0].reduced))
        self.write.eviction = outside
        for value, total in zip(values, totals):
            if isinstance(value, Dot):
                self.write.name(value, self.dots.finished(value, total.name))
            else:
                self.write.name(value, self.write.folded(value.step, total.name, self._kept(total.axes), value.reduced))


def _times(text: str, factor: int) -> str:
    return text if factor == 1 else f"{text} * {factor}"

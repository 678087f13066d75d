"""Write one section as Triton.

Values are written in order of how many reductions they wait for. Those that don't depend on a loop are written before
it, so the same code gives resident, looped and persistent kernels.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..graph.chain import topological
from ..graph.code import Code
from ..graph.expr import Expr
from ..steps import STEPS
from ..steps.casts import BYTE_FLOATS, round_pairs
from ..steps.reductions import COMBINE, neutral
from . import hazards
from .parameters import Parameters, type_name
from .sections import Section
from .target import Target
from .tile import ROWS, Sides, Tile
from .tiling import Tiling, outermost_first
from .values import Address, Axis, Value, Write


@dataclass(frozen=True, eq=False)
class Accumulate:
    """Join `value`, wherever it lies within `over`, into the variable `name`."""

    name: str
    op: str
    value: Value
    over: frozenset[Axis]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value,)

    @property
    def axes(self) -> frozenset[Axis]:
        return self.value.axes | self.over


Sink = Write | Accumulate


class Emitter(Tile):
    def __init__(
        self, code: Code, parameters: Parameters, section: Section, tiling: Tiling, target: Target, names: dict[Expr, str]
    ) -> None:
        super().__init__(code, parameters, section, tiling)
        self.target, self.number_names = target, names
        self.loops = {*self.tiling.looped, *([ROWS] if section.sums_rows else [])}
        self.in_place = any(hazards.conflicts(section, section))
        self.uses = Counter(operand for item in (*section.values, *section.writes) for operand in item.operands)
        self.loads = {self._place(v.operands[0], v.operands[1:]): v for v in section.values if v.op == "load"}
        self.depth: dict[Value, int] = {}
        self.loaded: set[Value] = set()  # What has to wait for a load.
        for value in section.values:
            if any(operand.op == "load" or operand in self.loaded for operand in value.operands):
                self.loaded.add(value)
            self.depth[value] = max((self.depth[o] for o in value.operands), default=0) + bool(value.reduced)
        early = section.streamed_loads if self.tiling.late_tables else self.loads.values()
        self.early = set(topological(load for load in early if not self.depth[load]))
        self.is_reducing, self.passes = False, Counter[Axis]()
        self.row_loop = ("", "")  # Its range, and the number of rows.

    @staticmethod
    def _place(address: Value, conditions: Sequence[Value], shift: int = 0) -> Any:
        return (address.buffer, address.offset + shift, tuple(conditions)) if isinstance(address, Address) else address

    def emit(self, program: str, chunks: str) -> None:
        """Write the section for the program numbered `program`. A sum across rows is shared among `chunks`."""
        code, section, tiling = self.code, self.section, self.tiling
        starts = {}
        for axis in reversed(tiling.spread):
            block = f" * {self.block(axis)}" if self.block(axis) > 1 else ""
            starts[axis] = f"{program} % {tiling.steps(axis)}{block}"
            program = code.assign("program", f"{program} // {tiling.steps(axis)}")
        count = self.parameters.count(section.count(section.rows), "rows")
        times_rows = f" * {tiling.rows}" if tiling.rows > 1 else ""
        if section.sums_rows:
            chunk = code.assign("chunk", f"{program} % {chunks}") if section.groups else program
            self.names |= {value: chunk for value in section.values if value.op == "chunk"}
            self.bind_outer(section.groups, f"({program} // {chunks})", "sample")
            stages = f", num_stages={tiling.stages}"
            self.row_loop = (f"tl.range({chunk}{times_rows}, {count}, {chunks}{times_rows}{stages})", count)
        elif section.rows:
            self.bind_rows(program + times_rows, count)
        for axis in outermost_first(set(tiling.blocks) - self.loops):
            self.bind(axis, starts.get(axis))
        if self.target.is_hopper_or_later:
            code.add("tl.extra.cuda.gdc_wait()  # The kernel before this one may still be running.")
        code.add("")
        self._sum_rows() if section.sums_rows else self._block(section.writes, set())

    def _sum_rows(self) -> None:
        totals = [write for write in self.section.writes if write.summed]
        # The total for a row too wide for registers builds up in memory.
        in_memory = [write for write in totals if self._loops_of(write.address)]
        zeros = [Value("number", (), write.value.dtype, (0.0,)) for write in in_memory]
        self.depth |= dict.fromkeys(zeros, 0)
        domains = [tuple(axis for axis in write.domain if axis not in write.summed) for write in in_memory]
        self._block([Write(w.address, z, (), d, frozenset()) for w, z, d in zip(in_memory, zeros, domains)], set())
        held = {w: self._accumulator("sum", w.value, w.axes) for w in totals if w not in in_memory}
        self._block([held.get(write, write) for write in self.section.writes], set())
        for write, total in held.items():
            self._block([], set(), needed=[write.address])
            self._store(write, self._reduced("sum", total.name, self.sides(total.axes), self.own(write.summed)))

    def _loops_of(self, item: Value | Sink) -> set[Axis]:
        return self.own(item.axes) & self.loops

    def _block(self, sinks: Sequence[Sink], entered: set[Axis], needed: Sequence[Value] = ()) -> None:
        """Write what the sinks need and this scope can compute, then the sinks, in further loops where they must be."""
        roots = [*needed, *(operand for sink in sinks for operand in sink.operands)]
        pending = topological(roots, lambda value: () if value in self.names else value.operands)
        ready = [value for value in pending if value not in self.names and self._loops_of(value) <= entered]
        # Early loads come first, so that their latencies overlap. The rest keeps the order of the chain.
        ready.sort(key=lambda value: (value not in self.early, value in self.loaded or value not in self.early))
        for value in ready:
            if value in self.names:
                continue
            if self.loops.intersection(value.reduced):
                alike = [v for v in ready if v not in self.names and v.reduced == value.reduced and self.depth[v] == self.depth[value]]
                self._looped_reductions(alike, entered)
            else:
                self._define(value)
        here = [sink for sink in sinks if self._loops_of(sink) <= entered]
        if self.in_place and any(isinstance(sink, Write) for sink in here):
            self.code.add("tl.debug_barrier()  # In place: every thread has loaded before any stores.")
        self._finish(here)
        rest = [sink for sink in sinks if sink not in here]
        firsts = [min(self._loops_of(s) - entered, key=lambda a: (a is not ROWS, -a.rank, a.serial)) for s in rest]
        for axis in dict.fromkeys(firsts):
            with self._loop(axis):
                self._block([sink for sink, first in zip(rest, firsts) if first is axis], entered | {axis})

    @contextlib.contextmanager
    def _loop(self, axis: Axis) -> Iterator[None]:
        outside = self.names, self.coordinates, self.masks
        self.names = {value: name for value, name in self.names.items() if axis not in self.own(value.axes)}
        self.coordinates, self.masks = dict(self.coordinates), dict(self.masks)
        start = self.code.name("first_row" if axis is ROWS else "start")
        if axis is ROWS:
            with self.code.block(f"for {start} in {self.row_loop[0]}"):
                self.bind_rows(start, self.row_loop[1])
                yield
        else:
            extent = self.parameters.count(axis.extent, "terms")
            self.passes[axis] += 1
            with self.code.block(f"for {start} in tl.range(0, {extent}, {self.block(axis)})"):
                if axis.is_inner and self.passes[axis] % 2 == 0:  # Go backwards, from where the cache is warmest.
                    start = f"({(self.tiling.steps(axis) - 1) * self.block(axis)} - {start})"
                self.bind(axis, start)
                yield
        self.names, self.coordinates, self.masks = outside

    def _accumulator(self, op: str, value: Value, over: frozenset[Axis]) -> Accumulate:
        shape, start = self.shape(self.sides(value.axes | over)), _literal(neutral(op, value.dtype))
        return Accumulate(self.code.assign("running", f"tl.full({shape}, {start}, {type_name(value.dtype)})"), op, value, over)

    def _looped_reductions(self, values: Sequence[Value], entered: set[Axis]) -> None:
        totals = [self._accumulator(value.op, value.operands[0], frozenset(value.reduced)) for value in values]
        was_reducing, self.is_reducing = self.is_reducing, True
        self._block(totals, entered - set(values[0].reduced))
        self.is_reducing = was_reducing
        for value, total in zip(values, totals):
            text = self._reduced(value.op, total.name, self.sides(total.axes), value.reduced)
            self.names[value] = self.code.assign(value.op, text)

    def _padded(self, op: str, value: Value, over: frozenset[Axis]) -> tuple[str, Sides]:
        """The value on all sides that it is reduced along, with the neutral element in their padding."""
        sides = self.sides(value.axes | over)
        text = self.at(value, sides)
        if sides != self.sides(value.axes):
            text = f"tl.broadcast_to({text}, {self.shape(sides)})"
        mask = self.mask(over, sides)
        return f"tl.where({mask}, {text}, {_literal(neutral(op, value.dtype))})" if mask else text, sides

    def _reduced(self, op: str, text: str, sides: Sides, over: Collection[Axis]) -> str:
        places = [place for place, side in enumerate(sides) if side in over]
        # Only a whole tile is flattened. Triton 3.6 sums wrongly along a flattened side whose lanes interleave with rows.
        if len(places) == len(sides) > 1:
            text, places = f"tl.reshape({text}, [{math.prod(self.shape(sides))}])", [0]
        for place in reversed(places):
            text = str(STEPS[op].triton).format(text, axis=place)
        return text

    def _define(self, value: Value) -> None:
        sides = self.sides(value.axes)
        if value.op == "number":
            self.names[value] = self._number(value)
        elif isinstance(value, Address):
            self.names[value] = f"({self.address(value, sides)})"
        elif value.op == "load":
            self._load(value, sides)
        elif value.op == "index":
            text = " + ".join(self.terms(value.attrs[0], sides)).replace("+ -", "- ")
            text = text if text.isidentifier() else f"({text})"
            self.names[value] = self.code.assign("index", f"{text}.to(tl.int64)")
        elif value.reduced:
            text, sides = self._padded(value.op, value.operands[0], frozenset(value.reduced))
            self.names[value] = self.code.assign(value.op, self._reduced(value.op, text, sides, value.reduced))
        elif self._rounds_slowly(value):
            text = str(round_pairs.triton).format(self.names[value.operands[0]], dtype=type_name(value.dtype))
            self.names[value] = self.code.assign("rounded", text)
        elif value.op == "cast" and (line := self._own_line(value.operands[0])) is not None:
            name = self.names[value] = self.names[value.operands[0]]
            head, _, text = self.code.lines[line].partition(f"{name} = ")
            self.code.lines[line] = f"{head}{name} = {text if _is_call(text) else f'({text})'}.to({type_name(value.dtype)})"
        else:
            operands = [self._operand(operand, value, sides) for operand in value.operands]
            options = {"dtype": type_name(value.dtype), "native": self.target.is_hopper_or_later}
            wanted = self.names[value.operands[0]] if value.op == "cast" else value.op
            self.names[value] = self.code.assign(wanted, str(STEPS[value.op].triton).format(*operands, **options))

    def _rounds_slowly(self, value: Value) -> bool:
        if not (value.op == "cast" and value.dtype in (torch.float16, torch.bfloat16) and self.uses[value] > 1):
            return False
        # The compiler does one operation on two half floats in half precision, with no rounding of its own.
        source = value.operands[0]
        is_native = source.op in ("add", "sub", "mul") and all(
            term.op == "cast" and term.operands[0].dtype == value.dtype for term in source.operands
        )
        return self.target.is_hopper_or_later and bool(self.sides(value.axes)) and not is_native

    def _own_line(self, value: Value) -> int | None:
        """The line that defines a value with one user, which a cast can then join."""
        start = f"{self.names[value]} = "
        lines = (place for place, line in enumerate(self.code.lines) if line.lstrip().startswith(start))
        return next(lines, None) if self.uses[value] == 1 and value.op in (*STEPS, "load") else None

    def _number(self, value: Value) -> str:
        (number,) = value.attrs
        if isinstance(number, Expr):
            dtype = value.dtype if value.dtype.is_floating_point else torch.int64
            name = self.parameters.number(number, dtype, self.number_names.get(number, "number"))
            return name if dtype == value.dtype else f"{name}.to({type_name(value.dtype)})"
        if value.dtype in (torch.float16, torch.bfloat16):
            return f"tl.full([], {_literal(number)}, tl.float32).to({type_name(value.dtype)})"
        return f"tl.full([], {_literal(number)}, {type_name(value.dtype)})"

    def _operand(self, operand: Value, user: Value, sides: Sides) -> str:
        """A plain literal, where Triton would give it the right type."""
        if operand.op == "number" and not isinstance(number := operand.attrs[0], Expr):
            is_ordinary = number == 0 or 1e-37 < abs(number) < (1e38 if isinstance(number, float) else 2**31)
            has_tensor = any(other.op != "number" and other.dtype == operand.dtype for other in user.operands)
            if is_ordinary and has_tensor and operand.dtype in (torch.float32, torch.int32, torch.int64):
                return repr(number)
        return self.at(operand, sides)

    def _load(self, value: Value, sides: Sides) -> None:
        address, *conditions = value.operands
        wanted = topological([address], lambda v: v.operands[1:] if v.op == "where" else ())[0].buffer.attrs[0]
        pair = [self.loads.get(self._place(address, conditions, shift)) for shift in (-1, 1)]
        axis = self.paired_axis(address, conditions)
        even, odd = (pair[0], value) if pair[0] and pair[0] not in self.names else (value, pair[1])
        if not (axis and even and odd) or odd in self.names:
            axis, even = None, value
        start = even.operands[0]
        pointer = self.address(start, sides, axis) if isinstance(start, Address) else self.at(start, sides)
        options = [f"mask={mask}"] if (mask := self.mask(value.axes, sides, conditions, axis)) else []
        if conditions:  # What an index out of range reads.
            poison = "0xFF" if value.dtype in BYTE_FLOATS else 'float("nan")'
            options.append(f"other={poison if value.dtype.is_floating_point else 0}")
        if value in self.section.streamed_loads and any(axis.is_inner for axis in self._loops_of(value) - {ROWS}):
            # A looped row should stay in the L2 cache until its last pass, and no longer.
            options.append(f'eviction_policy="evict_{"last" if self.is_reducing else "first"}"')
        from .tiling import KNOBS
        if hint := KNOBS.get("x" if value in self.section.streamed_loads else "w"):
            options.append(hint)
        name = self.names[value] = self.code.assign(wanted, f"tl.load({', '.join([pointer, *options])})")
        if axis:
            self.names[even], self.names[odd] = halves = [self.code.name(f"{name}_{half}") for half in ("even", "odd")]
            self.code.add(f"{', '.join(halves)} = tl.split(tl.reshape({name}, {[*self.shape(sides), 2]}))")

    def _finish(self, sinks: Sequence[Sink]) -> None:
        writes = {self._place(sink.address, sink.conditions): sink for sink in sinks if isinstance(sink, Write)}
        done: set[Sink] = set()
        for sink in sinks:
            if isinstance(sink, Accumulate):
                text, _ = self._padded(sink.op, sink.value, sink.over)
                self.code.add(f"{sink.name} = {str(COMBINE[sink.op].triton).format(sink.name, text)}")
            elif sink.summed:
                text, sides = self._padded("sum", sink.value, sink.axes)
                kept = self.sides(sink.address.axes)
                mask = self.mask(sink.address.axes, kept) or None
                self.code.add("tl.debug_barrier()  # Another thread may have stored the total so far.")
                so_far = f"tl.load({self.address(sink.address, kept)}, mask={mask})"
                self._store(sink, f"{so_far} + {self._reduced('sum', text, sides, self.own(sink.summed))}")
            elif sink not in done:
                axis = self.paired_axis(sink.address, sink.conditions)
                odd = writes.get(self._place(sink.address, sink.conditions, 1))
                sides = self.sides(sink.address.axes | sink.axes)
                if axis and odd and odd not in done and not odd.summed and sides[-1] is axis:
                    halves = [self._padded_to(write.value, sides) for write in (sink, odd)]
                    shape = [*self.shape(sides)[:-1], 2 * self.block(axis)]
                    self._store(sink, f"tl.reshape(tl.join({', '.join(halves)}), {shape})", axis)
                    done.add(odd)
                else:
                    self._store(sink, self.at(sink.value, sides))
                done.add(sink)

    def _padded_to(self, value: Value, sides: Sides) -> str:
        text = self.at(value, sides)
        return text if self.sides(value.axes) == sides else f"tl.broadcast_to({text}, {self.shape(sides)})"

    def _store(self, write: Write, text: str, doubled: Axis | None = None) -> None:
        axes = write.axes - write.summed
        sides = self.sides(axes)
        pointer = self.address(write.address, sides, doubled)
        if self.sides(write.address.axes) != sides:
            pointer = f"tl.broadcast_to({pointer}, {self.shape(sides)})"
        mask = self.mask(axes, sides, write.conditions, doubled)
        self.code.add(f"tl.store({pointer}, {text}{f', mask={mask}' if mask else ''})")


def _literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def _is_call(text: str) -> bool:
    """Whether a method call can follow the expression without parentheses."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == " " and not depth:
            return False
    return True

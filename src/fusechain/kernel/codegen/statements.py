"""The Triton for one value, load or store."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ...graph.code import Code
from ...graph.expr import Expr
from ...steps import STEPS
from ...steps.arithmetic import divide_row
from ...steps.casts import BYTE_FLOATS, round_pairs
from ...steps.reductions import neutral
from ..lower.sections import Section
from ..lower.values import Address, Axis, Index, Value, Write, choices
from ..schedule.tiling import Tiling
from ..target import Target
from .coordinates import FOLDS, Sides, Tile
from .parameters import Parameters, type_name

_HALVES = (torch.float16, torch.bfloat16)


def literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def _place(address: Value, conditions: Sequence[Value], shift: int = 0) -> Any:
    """A key under which an access finds its neighbours."""
    return (address.buffer, address.offset + shift, tuple(conditions)) if isinstance(address, Address) else None


class Statements(Tile):
    def __init__(self, code: Code, parameters: Parameters, section: Section, tiling: Tiling, target: Target) -> None:
        super().__init__(code, parameters, section, tiling)
        self.target = target
        self.eviction = "first"  # Of a looped row from the L2 cache: "last" until its final pass.
        users: list[Value | Write] = [*section.values, *section.writes]
        self._uses = Counter(operand for user in users for operand in user.operands)
        self._widened = {value.operands[0] for value in section.values if value.op == "cast"}
        self._loads = {_place(load.operands[0], load.operands[1:]): load for load in section.loads}

    def define(self, value: Value) -> None:
        sides, source = self.sides(value.axes), value.operands[:1]
        if value.op == "number":
            self.names[value] = self._number(value)
        elif isinstance(value, Address):
            self.names[value] = f"({self.address(value, sides)})"
        elif value.op == "load":
            self._load(value, sides)
        elif value.op == "asserted":
            self.names[value] = self.code.assign("in_range", self._broadcast(source[0], sides))
            mask = self.mask(value.axes, sides, value.operands[1:]) or None
            self.code.add(f'tl.device_assert({self.names[value]}, "an index is out of range", mask={mask})')
        elif value.op == "index":
            self.names[value] = self.code.assign("index", _cast(self.sum_of(value.attrs[0], sides), torch.int64))
        elif value.reduced:
            sides = self.sides([*value.axes, *value.reduced])
            padded = self.padded(value.op, source[0], sides, value.reduced)
            self.names[value] = self.code.assign(value.op, self.reduced(value.op, padded, sides, value.reduced))
        elif value.op == "cast" and not self._rounds_slowly(value) and (line := self._own_line(*source)) is not None:
            name = self.names[value] = self.names[source[0]]
            head, _, text = self.code.lines[line].partition(f"{name} = ")
            self.code.lines[line] = f"{head}{name} = {_cast(text, value.dtype)}"
        else:
            step = round_pairs if self._rounds_slowly(value) else STEPS[value.op]
            step = divide_row if self._shares_divisor(value) else step
            operands = [self._operand(operand, value, sides) for operand in value.operands]
            text = step.text(*operands, dtype=type_name(value.dtype), native=self.target.is_hopper_or_later)
            wanted = (
                f"{operands[0]}_{str(value.dtype)[6:]}"
                if value.op == "cast" and operands[0].isidentifier()
                else value.op
            )
            self.names[value] = self.code.assign(wanted, text)

    def _shares_divisor(self, value: Value) -> bool:
        if not (value.op == "div" and value.dtype == torch.float32 and self.target.is_hopper_or_later):
            return False
        sides, divisor = self.sides(value.axes), value.operands[1]
        # Python would invert a literal before it is rounded to fp32.
        is_shared = bool(sides) and sides[-1] not in self.own(divisor.axes) and divisor.op != "number"
        return is_shared and self.block(sides[-1]) >= 4

    def _rounds_slowly(self, value: Value) -> bool:
        if not (value.op == "cast" and value.dtype in _HALVES and value in self._widened):
            return False
        # The compiler does one operation on two half floats in half precision, with no rounding of its own.
        source = value.operands[0]
        is_native = source.op in ("add", "sub", "mul") and all(
            term.op == "cast" and term.operands[0].dtype == value.dtype for term in source.operands
        )
        return self.target.is_hopper_or_later and bool(self.sides(value.axes)) and not is_native

    def _own_line(self, value: Value) -> int | None:
        """The line that defines a value with one user, which a cast can then join."""
        if self._uses[value] > 1 or not (value.op in STEPS or (value.op == "load" and not self.tiling.fence)):
            return None
        start = f"{self.names[value]} = "
        return next((place for place, line in enumerate(self.code.lines) if line.lstrip().startswith(start)), None)

    def _number(self, value: Value) -> str:
        (number,) = value.attrs
        if isinstance(number, Expr):
            dtype = value.dtype if value.dtype.is_floating_point else torch.int64
            name = self.parameters.number(number, dtype)
            return name if dtype == value.dtype else _cast(name, value.dtype)
        if repr(number) == "-0.0":  # Triton gives every zero literal a plus sign.
            return _cast("tl.full([], 0x80000000, tl.uint32).to(tl.float32, bitcast=True)", value.dtype)
        if value.dtype in _HALVES:
            return _cast(f"tl.full([], {literal(number)}, tl.float32)", value.dtype)
        return f"tl.full([], {literal(number)}, {type_name(value.dtype)})"

    def _operand(self, operand: Value, user: Value, sides: Sides) -> str:
        """A plain literal, where Triton would give it the right type."""
        if operand.op == "number" and not isinstance(number := operand.attrs[0], Expr):
            is_ordinary = repr(number) in ("0", "0.0") or 1e-37 < abs(number) < (
                1e38 if isinstance(number, float) else 2**31
            )
            has_tensor = any(other.op != "number" and other.dtype == operand.dtype for other in user.operands)
            if is_ordinary and has_tensor and operand.dtype in (torch.float32, torch.int32, torch.int64):
                return repr(number)
        return self.at(operand, sides)

    def _broadcast(self, value: Value, sides: Sides) -> str:
        text = self.at(value, sides)
        return text if self.sides(value.axes) == sides else f"tl.broadcast_to({text}, {self.shape(sides)})"

    def padded(self, op: str, value: Value, sides: Sides, over: Collection[Axis]) -> str:
        """The value on all `sides`, with the neutral element in the padding of those that it is reduced `over`."""
        text, mask = self._broadcast(value, sides), self.mask(over, sides)
        return f"tl.where({mask}, {text}, {literal(neutral(op, value.dtype))})" if mask else text

    def reduced(self, op: str, text: str, sides: Sides, over: Collection[Axis]) -> str:
        if FOLDS in sides and sides[-1] in over:
            text, sides = STEPS[op].text(text, axis=sides.index(FOLDS)), tuple(s for s in sides if s is not FOLDS)
        text = self._reduced_in_tile(op, text, sides, over)
        return f'reduce_cluster({text}, "{op}", {self.tiling.cluster})' if self.tiling.clustered in over else text

    def _reduced_in_tile(self, op: str, text: str, sides: Sides, over: Collection[Axis]) -> str:
        places, vector = [n for n, side in enumerate(sides) if side in over], self.vector(sides)
        # Triton 3.6 reduces wrongly along lanes that aren't adjacent, so only a tile known to be row-major is reshaped.
        if len(places) == len(sides) and (len(sides) == 1 or (len(sides) == 2 and self._is_row_major(sides))):
            size, warps = math.prod(self.shape(sides)), self.tiling.threads // self.target.warp_size
            if 1 < warps <= 16 and size >= self.tiling.threads * vector:
                return f'reduce_tile({text}, "{op}", {warps}, {self.target.warp_size * vector})'
            if len(sides) > 1:
                text, places = f"tl.reshape({text}, [{size}])", [0]
        for place in reversed(places):
            text = STEPS[op].text(text, axis=place)
        return text

    def _is_row_major(self, sides: Sides) -> bool:
        """Triton lays a tile out as its accesses suggest, and turns it if one of them has no neighbours in memory."""
        writes = {_place(write.address, write.conditions) for write in self.section.writes}
        accesses = [(load.operands[0], load.operands[1:], self._loads) for load in self.section.loads]
        accesses += [(write.address, write.conditions, writes) for write in self.section.writes]  # type: ignore[misc]

        def has_neighbours(address: Value, conditions: Sequence[Value], others: Collection[Any]) -> bool:
            if self.paired_axis(address, conditions):
                return any(_place(address, conditions, shift) in others for shift in (-1, 1))
            along = [term for term in getattr(address, "offset", Index()).terms if sides[-1] in term[0].axes]
            return along == [(sides[-1], 1)]

        whole = [access for access in accesses if set(sides) <= set(self.sides(access[0].axes))]
        return self.vector(sides) > 1 and all(has_neighbours(*access) for access in whole)

    def _load(self, value: Value, sides: Sides) -> None:
        """Two loads of alternate elements become one of both, and a split."""
        address, *conditions = value.operands
        axis, even, odd = self.paired_axis(address, conditions), value, None
        if axis:
            before, after = (self._loads.get(_place(address, conditions, shift)) for shift in (-1, 1))
            even, odd = (before, value) if before and before not in self.names else (value, after)
        if odd is None or odd in self.names:
            axis = None
        first = even.operands[0]
        arguments = [self.address(first, sides, axis) if isinstance(first, Address) else self.at(first, sides)]
        if mask := self.mask(value.axes, sides, conditions, axis):
            if sides and not self.sides(first.axes):  # Triton doesn't spread a lone pointer over its mask.
                arguments[0] = f"tl.broadcast_to({arguments[0]}, {self.shape(sides)})"
            arguments.append(f"mask={mask}")
        if conditions:  # What an index out of range reads.
            name = BYTE_FLOATS.get(value.dtype)
            poison = literal(math.nan) if not name else "0x80" if name.endswith("fnuz") else "0xFF"
            arguments.append(f"other={poison if value.dtype.is_floating_point else 0}")
        elif value in self.section.streamed_loads:
            if any(side.is_inner and side in value.axes for side in self.tiling.looped):
                arguments.append(f'eviction_policy="evict_{self.eviction}"')
            elif self.tiling.bypass_l1:
                arguments.append('cache_modifier=".cg"')
        name = self.code.assign(choices(address)[0].buffer.attrs[0], f"tl.load({', '.join(arguments)})")
        self.names[value] = name
        if axis:
            self.names[even], self.names[odd] = halves = [self.code.name(f"{name}_{half}") for half in ("even", "odd")]
            self.code.add(f"{', '.join(halves)} = tl.split(tl.reshape({name}, {[*self.shape(sides), 2]}))")

    def store_all(self, writes: Sequence[Write]) -> None:
        """Two stores of alternate elements become a join, and one of both."""
        waiting = {_place(write.address, write.conditions): write for write in writes}
        for write in sorted(writes, key=lambda write: write.address.offset.offset):
            if waiting.pop(_place(write.address, write.conditions), None) is None:
                continue
            axis, sides = self.paired_axis(write.address, write.conditions), self.sides(write.axes)
            if axis and sides[-1] is axis and (odd := waiting.pop(_place(write.address, write.conditions, 1), None)):
                halves = ", ".join(self._broadcast(half.value, sides) for half in (write, odd))
                self.store(
                    write, f"tl.reshape(tl.join({halves}), {[*self.shape(sides)[:-1], 2 * self.block(axis)]})", axis
                )
            else:
                self.store(write, self.at(write.value, sides))

    def store(self, write: Write, text: str, doubled: Axis | None = None) -> None:
        axes = write.axes - write.summed
        sides = self.sides(axes)
        pointer = self.address(write.address, sides, doubled)
        if self.sides(write.address.axes) != sides:
            pointer = f"tl.broadcast_to({pointer}, {self.shape(sides)})"
        mask = self.mask(axes, sides, write.conditions, doubled)
        self.code.add(f"tl.store({pointer}, {text}{f', mask={mask}' if mask else ''})")

    def add_in_memory(self, write: Write) -> None:
        sides = self.sides(write.axes)
        total = self.reduced("sum", self.padded("sum", write.value, sides, write.summed), sides, self.own(write.summed))
        sides = self.sides(write.address.axes)
        self.code.add("tl.debug_barrier()  # Another thread may have stored the total so far.")
        mask = self.mask(write.address.axes, sides) or None
        self.store(write, f"tl.load({self.address(write.address, sides)}, mask={mask}) + {total}")


def _cast(text: str, dtype: torch.dtype) -> str:
    depth, is_bare = 0, True
    for character in text:
        depth += (character in "([") - (character in ")]")
        is_bare &= character != " " or depth > 0
    return f"{text if is_bare else f'({text})'}.to({type_name(dtype)})"

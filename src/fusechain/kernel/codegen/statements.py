"""The Triton for one value, load or store."""

from __future__ import annotations

import ast
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ...graph.code import parse
from ...graph.expr import Expr
from ...graph.nodes import Step
from ...steps.arithmetic import add, div, divide_row, maximum, minimum, mul, sub
from ...steps.casts import BYTE_FLOATS, convert, round_pairs
from ..lower.values import (
    Address,
    Asserted,
    Axis,
    Computed,
    Folded,
    Index,
    Load,
    Position,
    Scalar,
    Value,
    Write,
    choices,
    step_of,
)
from ..target import Target
from .coordinates import WRAPS, Sides, Tile
from .parameters import type_name

_HALVES = (torch.float16, torch.bfloat16)
# The variable for a value that had none in the traced function. Other steps give their own names.
_NOUNS = {"add": "total", "sub": "difference", "mul": "product", "fma": "total", "div": "quotient", "where": "chosen"}
_NOUNS |= {"maximum": "highest", "minimum": "lowest", "cast": "converted", "exp": "power", "rsqrt": "inverse_root"}
_NOUNS |= {"and": "valid", "lt": "is_below", "gt": "is_above", "ge": "is_from", "eq": "is_equal", "abs": "size"}


def literal(number: float) -> str:
    if not math.isfinite(number):
        return f'float("{number}")'
    is_reciprocal = 1e-10 < number < 0.05 and 1 / round(1 / number) == number and len(repr(number)) > 7
    return f"(1 / {round(1 / number)})" if is_reciprocal else repr(number)


def _access(address: Value, conditions: Sequence[Value], shift: int = 0) -> Any:
    """A key under which a load or a store finds its neighbours."""
    return (address.buffer, address.offset + shift, tuple(conditions)) if isinstance(address, Address) else None


class Statements:
    def __init__(self, tile: Tile, target: Target) -> None:
        self.tile, self.target = tile, target
        self.code, self.section, self.tiling = tile.code, tile.section, tile.tiling
        self.eviction = "first"  # Of a looped row from the L2 cache: "last" until its final pass.
        users: list[Value | Write] = [*self.section.values, *self.section.writes]
        self._uses = Counter(operand for user in users for operand in user.operands)
        self._widened = {value.operands[0] for value in self.section.values if step_of(value) is convert}
        self._loads = {_access(load.address, load.conditions): load for load in self.section.loads}

    def define(self, value: Value) -> None:
        tile, sides = self.tile, self.tile.sides(value.axes)
        match value:
            case Scalar():
                tile.names[value] = self._number(value)
            case Address():
                tile.names[value] = f"({tile.address(value, sides)})"
            case Load():
                self._load(value, sides)
            case Asserted(operands=(valid, *conditions)):
                name = tile.names[value] = self.code.assign("in_range", self._broadcast(valid, sides))
                mask = tile.mask(value.axes, sides, conditions) or None
                self.code.add(f'tl.device_assert({name}, "an index is out of range", mask={mask})')
            case Position():
                tile.names[value] = self.code.assign("index", _cast(tile.sum_of(value.index, sides), torch.int64))
            case Folded(operands=(source,), step=step):
                sides = tile.sides([*value.axes, *value.reduced])
                self.name(
                    value, self.folded(step, self.padded(step, source, sides, value.reduced), sides, value.reduced)
                )
            case Computed() if self._joins_operand(value):
                name = tile.names[value] = tile.names[value.operands[0]]
                earlier = self.code.definitions[name]
                earlier.expression = parse(_cast(ast.unparse(earlier.expression), value.dtype))
                if value.label and earlier.is_temporary:
                    tile.names[value] = self.code.rename(name, value.label)
            case Computed():
                step = round_pairs if self._rounds_slowly(value) else value.step
                step = divide_row if self._shares_divisor(value) else step
                operands = [self._operand(operand, value, sides) for operand in value.operands]
                options = {"dtype": type_name(value.dtype), "native": self.target.is_hopper_or_later}
                self.name(value, step.triton.format(*operands, **options))

    def name(self, value: Computed | Folded, text: str) -> None:
        wanted = value.label or _NOUNS.get(value.step.name, value.step.name)
        if not value.label and value.step is convert and (source := self.tile.names[value.operands[0]]).isidentifier():
            wanted = (
                f"{re.sub(r'(_b?(float|int)[0-9]+)?(_[0-9]+)?$', '', source)}_{str(value.dtype).removeprefix('torch.')}"
            )
        self.tile.names[value] = self.code.assign(wanted, text, is_temporary=not value.label)

    def _shares_divisor(self, value: Computed) -> bool:
        if not (value.step is div and value.dtype == torch.float32 and self.target.is_hopper_or_later):
            return False
        sides, divisor = self.tile.sides(value.axes), value.operands[1]
        # Python would invert a literal before it is rounded to fp32.
        is_shared = bool(sides) and sides[-1] not in self.tile.own(divisor.axes) and not isinstance(divisor, Scalar)
        return is_shared and self.tile.block(sides[-1]) >= 4

    def _rounds_slowly(self, value: Computed) -> bool:
        if not (value.step is convert and value.dtype in _HALVES and value in self._widened):
            return False
        # The compiler does one operation on two half floats in half precision, with no rounding of its own.
        source = value.operands[0]
        is_native = step_of(source) in (add, sub, mul) and all(
            step_of(term) is convert and term.operands[0].dtype == value.dtype for term in source.operands
        )
        return self.target.is_hopper_or_later and bool(self.tile.sides(value.axes)) and not is_native

    def _joins_operand(self, value: Computed) -> bool:
        """A cast goes on the line of a value that nothing else uses. A fence must follow its loads directly, though."""
        source = value.operands[0]
        if value.step is not convert or self._rounds_slowly(value) or self._uses[source] > 1:
            return False
        is_own = self.tile.names[source] in self.code.definitions
        return is_own and (
            isinstance(source, Computed | Folded) or (isinstance(source, Load) and not self.tiling.fence)
        )

    def _number(self, value: Scalar) -> str:
        if isinstance(number := value.number, Expr):
            dtype = value.dtype if value.dtype.is_floating_point else torch.int64
            name = self.tile.parameters.number(number, dtype)
            return name if dtype == value.dtype else _cast(name, value.dtype)
        if repr(number) == "-0.0":  # Triton gives every zero literal a plus sign.
            return _cast("tl.full([], 1 << 31, tl.uint32).to(tl.float32, bitcast=True)", value.dtype)
        if value.dtype in _HALVES:
            return _cast(f"tl.full([], {literal(number)}, tl.float32)", value.dtype)
        return f"tl.full([], {literal(number)}, {type_name(value.dtype)})"

    def _operand(self, operand: Value, user: Value, sides: Sides) -> str:
        """A plain literal, where Triton would give it the right type."""
        if isinstance(operand, Scalar) and not isinstance(number := operand.number, Expr):
            largest = 1e38 if isinstance(number, float) else 2**31
            is_ordinary = repr(number) in ("0", "0.0") or 1e-37 < abs(number) < largest
            has_tensor = any(not isinstance(other, Scalar) and other.dtype == operand.dtype for other in user.operands)
            if is_ordinary and has_tensor and operand.dtype in (torch.float32, torch.int32, torch.int64):
                return literal(number)
        return self.tile.at(operand, sides)

    def _broadcast(self, value: Value, sides: Sides) -> str:
        text = self.tile.at(value, sides)
        return text if self.tile.sides(value.axes) == sides else f"tl.broadcast_to({text}, {self.tile.shape(sides)})"

    def padded(self, step: Step, value: Value, sides: Sides, over: Collection[Axis]) -> str:
        """The value on all `sides`, with the step's identity in the padding of those that it is folded `over`."""
        text, mask = self._broadcast(value, sides), self.tile.mask(over, sides)
        return f"tl.where({mask}, {text}, {literal(step.neutral(value.dtype))})" if mask else text

    def folded(self, step: Step, text: str, sides: Sides, over: Collection[Axis]) -> str:
        if WRAPS in sides and sides[-1] in over:
            text, sides = _along(step, text, sides.index(WRAPS)), tuple(side for side in sides if side is not WRAPS)
        text = self._folded_in_tile(step, text, sides, over)
        if self.tiling.clustered not in over:
            return text
        is_idempotent = step in (maximum, minimum)  # Then a value that comes twice does no harm.
        padding = None if is_idempotent else step.neutral(torch.int32)
        return _along(step, f"device.from_cluster({text}, {self.tiling.cluster}, {padding})", 0)

    def _folded_in_tile(self, step: Step, text: str, sides: Sides, over: Collection[Axis]) -> str:
        folded, vector = [n for n, side in enumerate(sides) if side in over], self.tile.vector(sides)
        # Triton 3.6 reduces wrongly along lanes that aren't adjacent, so only a tile known to be row-major is reshaped.
        if len(folded) == len(sides) and (len(sides) == 1 or (len(sides) == 2 and self._is_row_major(sides))):
            size, warps = math.prod(self.tile.shape(sides)), self.tiling.threads // self.target.warp_size
            if 1 < warps <= 16 and size >= self.tiling.threads * vector:
                runs = f"device.by_warps({text}, {warps}, {self.target.warp_size * vector})"
                return f"device.join_warps({_along(step, _along(step, runs, 0), 1)}, device.{step.name})"
            if len(sides) > 1:
                text, folded = f"tl.reshape({text}, [{size}])", [0]
        for side in reversed(folded):
            text = _along(step, text, side)
        return text

    def _is_row_major(self, sides: Sides) -> bool:
        """Triton lays a tile out as its accesses suggest, and turns it if one of them has no neighbours in memory."""
        writes = {_access(write.address, write.conditions) for write in self.section.writes}
        accesses = [(load.address, load.conditions, self._loads) for load in self.section.loads]
        accesses += [(write.address, write.conditions, writes) for write in self.section.writes]  # type: ignore[misc]

        def has_neighbours(address: Value, conditions: Sequence[Value], others: Collection[Any]) -> bool:
            if self.tile.paired_axis(address, conditions):
                return any(_access(address, conditions, shift) in others for shift in (-1, 1))
            along = [term for term in getattr(address, "offset", Index()).terms if sides[-1] in term[0].axes]
            return along == [(sides[-1], 1)]

        whole = [access for access in accesses if set(sides) <= set(self.tile.sides(access[0].axes))]
        return self.tile.vector(sides) > 1 and all(has_neighbours(*access) for access in whole)

    def _load(self, value: Load, sides: Sides) -> None:
        """Two loads of alternate elements become one of both, and a split."""
        address, conditions = value.address, value.conditions
        axis, even, odd = self.tile.paired_axis(address, conditions), value, None
        if axis and sides[-1] is axis:  # A condition may add a side after it.
            before, after = (self._loads.get(_access(address, conditions, shift)) for shift in (-1, 1))
            even, odd = (before, value) if before and before not in self.tile.names else (value, after)
        if odd is None or odd in self.tile.names:
            axis = None
        first = even.address
        arguments = [
            self.tile.address(first, sides, axis) if isinstance(first, Address) else self.tile.at(first, sides)
        ]
        if mask := self.tile.mask(value.axes, sides, conditions, axis):
            if sides and not self.tile.sides(first.axes):  # Triton doesn't spread a lone pointer over its mask.
                arguments[0] = f"tl.broadcast_to({arguments[0]}, {self.tile.shape(sides)})"
            arguments.append(f"mask={mask}")
        if conditions:  # What an index out of range reads.
            name = BYTE_FLOATS.get(value.dtype)
            poison = literal(math.nan) if not name else "0x80" if name.endswith("fnuz") else "0xFF"
            arguments.append(f"other={poison if value.dtype.is_floating_point else 0}")
        elif value in self.section.streamed_loads:
            if self.section.dots:
                arguments.append('eviction_policy="evict_first"')
            elif any(side.is_inner and side in value.axes for side in self.tiling.looped):
                arguments.append(f'eviction_policy="evict_{self.eviction}"')
            elif self.tiling.bypass_l1:
                arguments.append('cache_modifier=".cg"')
        name = self.code.assign(choices(address)[0].buffer.name, f"tl.load({', '.join(arguments)})")
        self.tile.names[value] = name
        if axis:
            self.tile.names[even], self.tile.names[odd] = halves = [
                self.code.name(f"{name}_{half}") for half in ("even", "odd")
            ]
            self.code.add(
                f"tl.split(tl.reshape({name}, {[*self.tile.shape(sides), 2]}))", f"{', '.join(halves)} = {{}}"
            )

    def store_all(self, writes: Sequence[Write]) -> None:
        """Two stores of alternate elements become a join, and one of both."""
        waiting = {_access(write.address, write.conditions): write for write in writes}
        for write in sorted(writes, key=lambda write: write.address.offset.offset):
            if waiting.pop(_access(write.address, write.conditions), None) is None:
                continue
            axis, sides = self.tile.paired_axis(write.address, write.conditions), self.tile.sides(write.axes)
            if axis and sides[-1] is axis and (odd := waiting.pop(_access(write.address, write.conditions, 1), None)):
                halves = ", ".join(self._broadcast(half.value, sides) for half in (write, odd))
                self.store(
                    write,
                    f"tl.reshape(tl.join({halves}), {[*self.tile.shape(sides)[:-1], 2 * self.tile.block(axis)]})",
                    axis,
                )
            else:
                self.store(write, self.tile.at(write.value, sides))

    def store(self, write: Write, text: str, doubled: Axis | None = None) -> None:
        axes = write.axes - write.summed
        sides = self.tile.sides(axes)
        pointer = self.tile.address(write.address, sides, doubled)
        if self.tile.sides(write.address.axes) != sides:
            pointer = f"tl.broadcast_to({pointer}, {self.tile.shape(sides)})"
        mask = self.tile.mask(axes, sides, write.conditions, doubled)
        self.code.add(f"tl.store({pointer}, {text}{f', mask={mask}' if mask else ''})")

    def add_in_memory(self, write: Write) -> None:
        sides = self.tile.sides(write.axes)
        total = self.folded(add, self.padded(add, write.value, sides, write.summed), sides, self.tile.own(write.summed))
        sides = self.tile.sides(write.address.axes)
        self.code.add("tl.debug_barrier()", "{}  # Another thread may have stored the total so far.")
        mask = self.tile.mask(write.address.axes, sides) or None
        self.store(write, f"tl.load({self.tile.address(write.address, sides)}, mask={mask}) + {total}")


def _along(step: Step, text: str, side: int) -> str:
    return f"tl.sum({text}, {side})" if step is add else f"tl.reduce({text}, {side}, device.{step.name})"


def _cast(text: str, dtype: torch.dtype) -> str:
    return f"({text}).to({type_name(dtype)})"

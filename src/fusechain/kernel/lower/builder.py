"""Making lowered values, each only once, and the arithmetic on indexes.

Triton can't slice or reshape registers freely. So where an index would need a division or a comparison, its axis is
split or cut instead, and lowering starts over with that refinement.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ...graph import expr
from ...graph.errors import UnsupportedError
from ...graph.expr import Shape, Size
from ...graph.nodes import Buffer, Step
from ...steps.arithmetic import absolute, both, mul, where
from ...steps.casts import convert
from ...steps.views import quotient_step, remainder_step
from .values import Address, Axis, Computed, Folded, Index, Position, Scalar, Value, axes_of, step_of

Point = tuple[Index, ...]
Conditions = tuple[Value, ...]
V = TypeVar("V", bound=Value)

# The kind of the axes that are folded beside a product. They are never those of a store, which programs divide.
APART = "apart"

MAX_PIECES = 256
MAX_WIDTH = 2**30  # Columns are counted in 32 bits.


@dataclass(frozen=True)
class Cut:
    at: Size


@dataclass(frozen=True)
class Split:
    inner: Size


class Refine(Exception):
    def __init__(self, axis: Axis, how: Cut | Split) -> None:
        self.key, self.how = axis.key, how


class Builder:
    def __init__(self, refinements: Mapping[Any, Cut | Split]) -> None:
        self._refinements = refinements
        self._made: dict[Any, Any] = {}

    def make(self, kind: type[V], *fields: Any, key: Any = None) -> V:
        key = (kind, key or fields)
        if key not in self._made:
            self._made[key] = kind(*fields)
        return self._made[key]

    def apply(self, step: Step, *operands: Value, dtype: torch.dtype | None = None) -> Value:
        if step is mul and isinstance(factor := operands[1], Scalar) and factor.number == 1:
            return operands[0]
        if step is convert and _is_narrowed_magnitude(operands[0]) and dtype == torch.float32:
            return operands[0].operands[0]
        return self.make(Computed, step, operands, dtype or operands[-1].dtype)

    def number(self, number: Any, dtype: torch.dtype = torch.int64) -> Value:
        return self.make(Scalar, number, dtype, key=(repr(number), dtype))  # Python takes 0.0 and -0.0 for equal.

    def folded(self, step: Step, parts: Iterable[tuple[Value, Sequence[Axis]]]) -> Value:
        """Fold each value over its axes, and join the results."""
        results = [self.make(Folded, step, value, tuple(axes)) if axes else value for value, axes in parts]
        return functools.reduce(functools.partial(self.apply, step), results)

    def select(self, conditions: Sequence[Value], values: Sequence[Value]) -> Value:
        """The value for the first condition that holds, or else the last one."""
        result = values[-1]
        for condition, value in zip(conditions[::-1], values[-2::-1]):
            result = value if value is result else self.apply(where, condition, value, result)
        return result

    def all_of(self, conditions: Conditions) -> Value:
        always = (self.number(True, torch.bool),)
        return functools.reduce(functools.partial(self.apply, both), conditions or always)

    def compare(self, step: Step, index: Index, size: Size) -> Value:
        return self.apply(step, self.integer(index), self.number(size), dtype=torch.bool)

    def domain(self, shape: Shape, taken: frozenset[Axis], *, kind: str = "") -> list[Point]:
        """Points that between them cover `shape`, on axes other than those `taken`."""
        if not shape:
            return [()]
        coefficient, atoms = expr.factors(shape[0])
        # In the last axis, as after flattening heads, the static factor is the columns.
        how = Split(coefficient) if len(shape) == 1 and atoms and coefficient > 1 and not kind else None
        points = [
            (first, *rest)
            for first in self.pieces(shape[0], taken, kind, how)
            for rest in self.domain(shape[1:], taken | axes_of(first.values), kind=kind)
        ]
        if len(points) > MAX_PIECES:
            raise UnsupportedError(f"the chain cuts a row into more than {MAX_PIECES} pieces")
        return points

    def pieces(self, extent: Size, taken: frozenset[Axis], kind: str, how: Cut | Split | None = None) -> list[Index]:
        if extent in (0, 1):
            return [Index()] if extent else []
        if isinstance(extent, int) and extent > MAX_WIDTH:
            raise UnsupportedError(f"a row has {extent:,} columns, but may have at most {MAX_WIDTH:,}; view it as rows")
        own = (extent, kind) if kind == APART else extent
        how = how or self._refinements.get(own)
        if isinstance(how, Cut):
            rest = self.pieces(expr.apply("sub", extent, how.at), taken, kind)
            return [*self.pieces(how.at, taken, kind), *(self.shift(piece, how.at) for piece in rest)]
        if isinstance(how, Split):
            return [
                self.scale(outer, how.inner) + inner
                for outer in self.pieces(expr.apply("floordiv", extent, how.inner), taken, kind)
                for inner in self.pieces(how.inner, taken | axes_of(outer.values), kind)
            ]
        # An axis that a reduction loops over must not be taken for the rows of the same count.
        keys = ((own, count, "" if isinstance(extent, int) else kind) for count in itertools.count())
        return [Index.of(next(axis for key in keys if (axis := self.make(Axis, extent, own, key=key)) not in taken))]

    def integer(self, index: Index) -> Value:
        if not index.terms:
            return self.number(index.offset)
        if index == Index.of(index.values[0]) and not isinstance(index.values[0], Axis):
            return index.values[0]
        return self.make(Position, index)

    def shift(self, index: Index, amount: Size, sign: int = 1) -> Index:
        """Term by term, so that shifts cancel however their amounts were added up."""
        for count, atoms in map(expr.factors, expr.terms(amount)):
            index += Index(((self.number(expr.product(*atoms)), sign * count),)) if atoms else sign * count
        return index

    def scale(self, index: Index, factor: Size) -> Index:
        terms = tuple((value, expr.product(coefficient, factor)) for value, coefficient in index.terms)
        if isinstance(factor, int) or not index.offset:
            return Index() + Index(terms, index.offset * expr.factors(factor)[0])
        return Index(terms) + Index(((self.number(index.offset), factor),))

    def divide(self, index: Index, size: Size) -> tuple[Index, Index]:
        """Quotient and remainder."""
        whole = {value: expr.divide(coefficient, size) for value, coefficient in index.terms}
        high, low = divmod(index.offset, size) if isinstance(size, int) else (0, index.offset)
        quotient = Index(tuple((value, part) for value, part in whole.items() if part is not None), high)
        rest = Index(tuple(term for term in index.terms if whole[term[0]] is None), low)
        if _is_below(rest, size):
            return quotient, rest
        for value, coefficient in rest.terms:
            if isinstance(value, Axis) and (inner := expr.divide(size, coefficient)) is not None:
                if expr.divide(value.extent, inner) not in (None, 1):
                    raise Refine(value, Split(inner))
                if isinstance(inner, int) and value.length > inner and not rest.offset:
                    raise Refine(value, Cut(value.length // inner * inner))
        operands = (self.integer(index), self.number(size))
        quotient, rest = (Index.of(self.apply(step, *operands)) for step in (quotient_step, remainder_step))
        return quotient, rest

    def address(self, buffer: Buffer, point: Point, strides: Sequence[Size]) -> Address:
        offset = sum(map(self.scale, point, strides), Index())
        for value, step in reversed(offset.terms):
            # A division that the layout undoes needn't happen.
            if step_of(value) is remainder_step and isinstance(size := value.operands[1], Scalar):
                quotient = self.apply(quotient_step, *value.operands)
                if offset.coefficient(quotient) == expr.product(step, size.number):  # type: ignore[arg-type]
                    rest = tuple(term for term in offset.terms if term[0] not in (value, quotient))
                    offset = Index(rest, offset.offset) + Index(((value.operands[0], step),))
        return self.make(Address, buffer, point, offset, key=(buffer, point))


def _is_narrowed_magnitude(value: Value) -> bool:
    """Whether it is `abs` of a 16-bit value, done in fp32 and cast back. That cast rounds nothing."""
    if not (value.dtype.is_floating_point and step_of(value) is convert and step_of(value.operands[0]) is absolute):
        return False
    widened = value.operands[0].operands[0]
    return widened.dtype == torch.float32 and step_of(widened) is convert and widened.operands[0].dtype == value.dtype


def _is_below(index: Index, size: Size) -> bool:
    """Whether the index is in ``range(size)`` for all values of the symbols."""
    highest = index.highest()
    if highest is not None and isinstance(size, int):
        return highest < size
    for value, coefficient in index.terms:
        fits = isinstance(value, Axis) and expr.divide(size, expr.product(coefficient, value.extent)) is not None
        if fits and _is_below(index + Index(((value, expr.product(coefficient, -1)),)), coefficient):
            return True
    return highest is not None and highest < expr.factors(size)[0]

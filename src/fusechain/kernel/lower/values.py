"""The lowered form: what one element of a result is, as a function of the axes that a kernel runs over."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ...graph import expr
from ...graph.chain import topological
from ...graph.expr import Number, Size
from ...graph.nodes import Buffer, Step

_serials = itertools.count()


class Value:
    """One element of something, for each point of its `axes`."""

    def __init__(self, operands: tuple[Value, ...], dtype: torch.dtype, reduced: tuple[Axis, ...] = ()) -> None:
        self.operands, self.dtype, self.reduced, self.serial = operands, dtype, reduced, next(_serials)
        self.axes: frozenset[Axis] = axes_of(operands).difference(reduced)
        self.label = ""
        # How many folds, one after another, and whether any load must come before it.
        self.folds: int = max((operand.folds for operand in operands), default=0) + bool(reduced)
        self.needs_load: bool = any(isinstance(operand, Load) or operand.needs_load for operand in operands)


class Axis(Value):
    """A counter from 0 to `extent`. Inner axes have static extents; outer ones count rows."""

    def __init__(self, extent: Size, key: Any = None) -> None:
        super().__init__((), torch.int32)
        self.key = key  # Axes with the same key are refined alike.
        self.extent, self.axes = extent, frozenset([self])
        self.is_inner, self.length = isinstance(extent, int), extent if isinstance(extent, int) else 0
        self.rank = 0  # The higher, the further out it lies in a tile.


class Scalar(Value):
    def __init__(self, number: Number, dtype: torch.dtype) -> None:
        super().__init__((), dtype)
        self.number = number


class Computed(Value):
    def __init__(self, step: Step, operands: tuple[Value, ...], dtype: torch.dtype) -> None:
        super().__init__(operands, dtype)
        self.step = step


class Folded(Value):
    def __init__(self, step: Step, operand: Value, reduced: tuple[Axis, ...]) -> None:
        super().__init__((operand,), operand.dtype, reduced)
        self.step = step


class Dot(Folded):
    """The sum in fp32 of the products of an input and a weight. A program takes `rows` rows of the input at once."""

    def __init__(self, step: Step, x: Value, weight: Value, reduced: tuple[Axis, ...], rows: int) -> None:
        Value.__init__(self, (x, weight), torch.float32, reduced)
        self.step, self.rows = step, rows


class Load(Value):
    """It reads an address, or a choice among addresses, where all its `conditions` hold."""

    def __init__(self, address: Value, conditions: tuple[Value, ...]) -> None:
        super().__init__((address, *conditions), address.dtype)
        self.address, self.conditions = address, conditions


class Position(Value):
    """An index as a number."""

    def __init__(self, index: Index) -> None:
        super().__init__(index.values, torch.int64)
        self.index = index


class Asserted(Value):
    """Its first operand, which must be true wherever the others are."""


class SplitNumber(Value):
    """Which of the partial sums across rows this program makes."""


def step_of(value: Value) -> Step | None:
    return value.step if isinstance(value, Computed) else None


def axes_of(values: Iterable[Value]) -> frozenset[Axis]:
    return frozenset().union(*(value.axes for value in values))


@dataclass(frozen=True)
class Index:
    """``offset + Σ coefficient·value``. A term is an axis, or a value that only the kernel knows."""

    terms: tuple[tuple[Value, Size], ...] = ()
    offset: int = 0

    @staticmethod
    def of(value: Value) -> Index:
        return Index(((value, 1),))

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        terms = dict(self.terms)
        for value, coefficient in other.terms:
            terms[value] = expr.total(terms.get(value, 0), coefficient)
        kept = sorted((term for term in terms.items() if term[1] != 0), key=lambda term: term[0].serial)
        return Index(tuple(kept), self.offset + other.offset)

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(value for value, _ in self.terms)

    def coefficient(self, value: Value) -> Size:
        return dict(self.terms).get(value, 0)

    def runs_through(self, outer: Axis, inner: Axis) -> bool:
        """Whether a step along `outer` is the same as a whole run along `inner`."""
        return self.coefficient(outer) == expr.product(self.coefficient(inner), inner.extent)

    def highest(self) -> int | None:
        """The largest value, where all terms are inner axes. The smallest is then the offset."""
        reach = self.offset
        for value, coefficient in self.terms:
            if not (isinstance(value, Axis) and isinstance(value.extent, int) and isinstance(coefficient, int)):
                return None
            reach += coefficient * (value.extent - 1)
        return reach

    def span(self) -> tuple[float, float]:
        if not all(isinstance(value, Axis) for value in self.values):
            return -math.inf, math.inf
        highest = self.highest()
        return self.offset, math.inf if highest is None else highest


class Address(Value):
    """The element of `buffer` at `indexes`, which lies `offset` elements from its start."""

    def __init__(self, buffer: Buffer, indexes: tuple[Index, ...], offset: Index) -> None:
        super().__init__(offset.values, buffer.dtype)
        self.buffer, self.indexes, self.offset = buffer, indexes, offset

    @property
    def is_scattered(self) -> bool:
        return any(not isinstance(term, Axis) and term.axes == self.axes for term in self.operands)

    def may_meet(self, other: Address) -> bool:
        spans = zip(map(Index.span, self.indexes), map(Index.span, other.indexes))
        return self.buffer is other.buffer and all(a[0] <= b[1] and b[0] <= a[1] for a, b in spans)


def choices(address: Value) -> list[Address]:
    """The addresses among which a load selects."""
    return [address] if isinstance(address, Address) else [*choices(address.operands[1]), *choices(address.operands[2])]


@dataclass(frozen=True, eq=False)
class Write:
    """Store `value` for every point of `domain` where `conditions` hold, after adding it up over `summed`."""

    address: Address
    value: Value
    conditions: tuple[Value, ...]
    domain: tuple[Axis, ...]
    summed: frozenset[Axis]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value, self.address, *self.conditions)

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset(self.domain)

    @property
    def summed_rows(self) -> frozenset[Axis]:
        return frozenset(axis for axis in self.summed if not axis.is_inner)

    @functools.cached_property
    def addresses(self) -> list[Address]:
        return [value for value in topological(self.operands) if isinstance(value, Address)]

    @functools.cached_property
    def has_dot(self) -> bool:
        return any(isinstance(value, Dot) for value in topological(self.operands))

    def cleared(self) -> Write:
        """The write that zeroes what this one adds to."""
        zero = Scalar(0.0, self.value.dtype)
        return Write(self.address, zero, (), tuple(a for a in self.domain if a not in self.summed), frozenset())

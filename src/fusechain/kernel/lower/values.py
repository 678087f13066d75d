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
from ...graph.chain import Node, topological
from ...graph.expr import Size

_serials = itertools.count()


class Value:
    """A step applied to other values, or one of:

    ``number``, whose attribute is the number; ``index``, an `Index` as a value; ``chunk``, the share of a sum over
    rows that this program holds; ``load``, of an address where all further operands are true.
    A reduction's attributes are the axes that it removes.
    """

    def __init__(self, op: str, operands: tuple[Value, ...], dtype: torch.dtype, attrs: tuple[Any, ...] = ()) -> None:
        self.op, self.operands, self.dtype, self.attrs = op, operands, dtype, attrs
        self.serial = next(_serials)
        self.reduced: tuple[Axis, ...] = tuple(attr for attr in attrs if isinstance(attr, Axis))
        self.axes: frozenset[Axis] = axes_of(operands).difference(self.reduced)
        # How many reductions, one after another, and whether any load must come before it.
        self.reductions: int = max((operand.reductions for operand in operands), default=0) + bool(self.reduced)
        self.needs_load: bool = any(operand.op == "load" or operand.needs_load for operand in operands)


class Axis(Value):
    """A counter from 0 to `extent`. Inner axes have static extents; outer ones count rows."""

    def __init__(self, extent: Size) -> None:
        super().__init__("axis", (), torch.int32)
        self.extent, self.axes = extent, frozenset([self])
        self.is_inner = isinstance(extent, int)
        self.rank = 0  # The higher, the further out it lies in a tile.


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

    def __init__(self, buffer: Node, indexes: tuple[Index, ...], offset: Index) -> None:
        super().__init__("address", offset.values, buffer.dtype)
        self.buffer, self.indexes, self.offset = buffer, indexes, offset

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

    def cleared(self) -> Write:
        """The write that zeroes what this one adds to."""
        zero = Value("number", (), self.value.dtype, (0.0,))
        return Write(self.address, zero, (), tuple(a for a in self.domain if a not in self.summed), frozenset())

"""Push views down to the loads and stores.

Each stored element is evaluated backwards from its index. Triton can't slice or reshape registers freely, so where an
index would need a division (a reshape) or a comparison (a cat), the axis is split or cut, and lowering starts over.
Refinements are kept by extent, so that a reduction runs over the same pieces as the stores, and shares their loads.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...graph import expr
from ...graph.chain import Node, Shape, Store, UnsupportedError, base, reshape_groups, topological
from ...graph.expr import Size
from ...steps.reductions import COMBINE, neutral
from ...steps.views import VIEWS
from ..layout import Layout
from .values import Address, Axis, Index, Value, Write, axes_of

Point = tuple[Index, ...]
Conditions = tuple[Value, ...]

MAX_PIECES = 256
MAX_PICKED = 16
MAX_WIDTH = 2**30  # Columns are counted in 32 bits.
MAX_EVALUATIONS = 50_000  # Steps times the pieces that they are cut into. It takes about two seconds to get there.


@dataclass(frozen=True)
class Cut:
    at: Size


@dataclass(frozen=True)
class Split:
    inner: Size


class _Refine(Exception):
    def __init__(self, axis: Axis, how: Cut | Split) -> None:
        self.extent, self.how = axis.extent, how


def lower(stores: Sequence[Store], layouts: Mapping[Node, Layout]) -> list[Write]:
    # The two values of a pair are always separate pieces: as an axis, they would limit loads to two values.
    refinements: dict[Size, Cut | Split] = {2: Cut(1)}
    nodes = topological(store.value for store in stores)
    # Runs of rows can be sections of their own, unless rows are summed or must see each other's writes.
    sums_rows = any(
        node.op in ("partial_sum", *COMBINE) and not all(isinstance(node.operands[0].shape[a], int) for a in node.attrs)
        for node in nodes
    )
    cuts_rows = not sums_rows and {base(store.target) for store in stores}.isdisjoint(nodes)
    for node in nodes:
        if node.op == "slice" and node.attrs[2] == 2 and (size := node.operands[0].shape[node.attrs[0]]) % 2 == 0:
            refinements.setdefault(size, Split(2))
        elif node.op == "reshape":
            for old, new in reshape_groups(node.operands[0].shape, node.shape):
                sizes = [node.shape[axis] for axis in new]
                if len(old) == 1 and all(isinstance(size, int) for size in sizes):
                    for axis in range(1, len(sizes)):
                        extent, inner = expr.product(*sizes[axis - 1 :]), expr.product(*sizes[axis:])
                        earlier = refinements.setdefault(extent, Split(inner))
                        # Of two groupings that don't nest, the stores follow the later one.
                        if isinstance(earlier, Split) and not _nest(earlier.inner, inner):
                            refinements[extent] = Split(inner)
    evaluations = itertools.count()
    while True:
        try:
            lowering = _Lowering(layouts, refinements, cuts_rows, evaluations)
            return [write for store in stores for write in lowering.writes(store)]
        except _Refine as refine:
            refinements[refine.extent] = refine.how


@dataclass
class _Lowering:
    layouts: Mapping[Node, Layout]
    refinements: Mapping[Size, Cut | Split]
    cuts_rows: bool
    evaluations: Iterator[int]  # Counted over all attempts.
    interned: dict[Any, Any] = field(default_factory=dict)
    evaluated: dict[tuple[Node, Point, Conditions], Value] = field(default_factory=dict)

    def writes(self, store: Store) -> Iterator[Write]:
        if store.value.op == "partial_sum":
            yield from self.shares(store)
            return
        for point in self.domain(store.value.shape, frozenset()):
            value, domain = self.value(store.value, point, ()), _ranked(point)
            address, conditions = self.locate(store.target, point, ())
            yield Write(address, value, conditions, domain, frozenset())

    def shares(self, store: Store) -> Iterator[Write]:
        """One program's share of a sum across rows."""
        (node,), axes = store.value.operands, store.value.attrs
        pieces: dict[Point, list[tuple[Value, tuple[Axis, ...], frozenset[Axis]]]] = {}
        for point in self.domain(node.shape, frozenset()):
            summed = axes_of(term for axis in axes for term in point[axis].values)
            pieces.setdefault(_cleared(point, axes), []).append((self.value(node, point, ()), _ranked(point), summed))
        for kept, ((value, domain, summed), *others) in pieces.items():
            if others:  # Pieces of the rows differ only in inner axes, and all add to one address.
                parts = [(v, [a for a in d if a in s and a.is_inner]) for v, d, s in pieces[kept]]
                value = self.combined("sum", parts, node.dtype)
                domain = tuple(axis for axis in domain if axis not in summed or not axis.is_inner)
                summed = summed.intersection(domain)
            # A sum over heads, say, needs the threads to talk, so it waits until after the rows.
            if value.op == "sum" and set(value.reduced).isdisjoint(domain):
                value, domain, summed = value.operands[0], domain + value.reduced, summed.union(value.reduced)
            address, conditions = self.locate(store.target, (Index.of(self.make("chunk", (), torch.int32)), *kept), ())
            yield Write(address, value, conditions, domain, summed)

    def combined(self, op: str, parts: Iterable[tuple[Value, Sequence[Axis]]], dtype: torch.dtype) -> Value:
        """Reduce each value over its axes, and join the results."""
        results = [self.make(op, (value,), dtype, *axes) if axes else value for value, axes in parts]
        return functools.reduce(lambda a, b: self.make(COMBINE[op].name, (a, b), dtype), results)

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
        how = how or self.refinements.get(extent)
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
        keys = (("axis", extent, count, "" if isinstance(extent, int) else kind) for count in itertools.count())
        key = next(key for key in keys if self.interned.get(key) not in taken)
        return [Index.of(self.intern(key, lambda: Axis(extent)))]

    def intern(self, key: Any, create: Any) -> Any:
        if key not in self.interned:
            self.interned[key] = create()
        return self.interned[key]

    def make(self, op: str, operands: tuple[Value, ...], dtype: torch.dtype, *attrs: Any) -> Value:
        return self.intern((op, operands, dtype, attrs), lambda: Value(op, operands, dtype, attrs))

    def number(self, number: Any, dtype: torch.dtype = torch.int64) -> Value:
        # Python takes 0.0 and -0.0 for equal.
        return self.intern(("number", dtype, repr(number)), lambda: Value("number", (), dtype, (number,)))

    def integer(self, index: Index) -> Value:
        if not index.terms:
            return self.number(index.offset)
        if index == Index.of(index.values[0]) and not isinstance(index.values[0], Axis):
            return index.values[0]
        return self.make("index", index.values, torch.int64, index)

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

    def compare(self, op: str, index: Index, size: Size) -> Value:
        return self.make(op, (self.integer(index), self.number(size)), torch.bool)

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
                    raise _Refine(value, Split(inner))
                if (
                    isinstance(value.extent, int)
                    and isinstance(inner, int)
                    and value.extent > inner
                    and not rest.offset
                ):
                    raise _Refine(value, Cut(value.extent // inner * inner))
        operands = (self.integer(index), self.number(size))
        quotient, rest = (Index.of(self.make(op, operands, torch.int64)) for op in ("quotient", "remainder"))
        return quotient, rest

    def step_down(self, view: Node, point: Point, conditions: Conditions) -> tuple[Point, Conditions]:
        """Where the element of a view lies in its operand."""
        source = view.operands[0]
        if view.op == "expand":
            return tuple(
                Index() if size == 1 else index for size, index in zip(source.shape, point[view.ndim - source.ndim :])
            ), conditions
        if view.op == "permute":
            return tuple(point[view.attrs.index(axis)] for axis in range(view.ndim)), conditions
        if view.op == "slice":
            axis, start, step = view.attrs
            return (*point[:axis], self.shift(self.scale(point[axis], step), start), *point[axis + 1 :]), conditions
        if view.op == "take":
            axis, picker = view.attrs[0], view.operands[1]
            index = Index.of(self.value(picker, point[axis : axis + picker.ndim], conditions))
            valid = self.all_of((self.compare("ge", index, 0), self.compare("lt", index, source.shape[axis])))
            if any(view.attrs[2:]):
                valid = self.make("asserted", (valid, *conditions), torch.bool)
            return (*point[:axis], index, *point[axis + picker.ndim :]), (*conditions, valid)
        if view.op != "reshape":
            return point, conditions
        result = [Index()] * source.ndim
        for old, new in reshape_groups(source.shape, view.shape):
            flat = Index()
            for axis in new:
                flat = self.scale(flat, view.shape[axis]) + point[axis]
            for axis in reversed(old):
                flat, result[axis] = self.divide(flat, source.shape[axis]) if axis != old[0] else (flat, flat)
        return tuple(result), conditions

    def locate(self, node: Node, point: Point, conditions: Conditions) -> tuple[Address, Conditions]:
        while node.op != "buffer":
            (point, conditions), node = self.step_down(node, point, conditions), node.operands[0]
        offset = sum(map(self.scale, point, self.layouts[node].strides), Index())
        for value, step in reversed(offset.terms):
            # A division that the layout undoes needn't happen.
            if value.op == "remainder":
                whole, size = value.operands
                quotient, stride = self.make("quotient", value.operands, value.dtype), expr.product(step, size.attrs[0])
                if offset.coefficient(quotient) == stride:
                    rest = Index(
                        tuple(term for term in offset.terms if term[0] not in (value, quotient)), offset.offset
                    )
                    offset = rest + Index(((whole, step),))
        return self.intern((node, point), lambda: Address(node, point, offset)), conditions

    def value(self, node: Node, point: Point, conditions: Conditions) -> Value:
        key = (node, point, conditions)
        if key not in self.evaluated:
            if next(self.evaluations) > MAX_EVALUATIONS:
                raise UnsupportedError("this is too long a chain for how it rearranges its values: split it in two")
            self.evaluated[key] = self.evaluate(node, point, conditions)
        return self.evaluated[key]

    def evaluate(self, node: Node, point: Point, conditions: Conditions) -> Value:
        if node.op == "buffer":
            return self.make("load", (self.locate(node, point, ())[0], *conditions), node.dtype)
        if node.op in ("number", "empty"):
            return self.number(node.attrs[0] if node.attrs else 0, node.dtype)
        if node.op == "iota":
            return self.integer(point[node.attrs[0]])
        if node.op in (*VIEWS, "take", "copy", "refuse_gradient"):
            return self.value(node.operands[0], *self.step_down(node, point, conditions))
        if node.op == "cat":
            return self.cat(node, point, conditions)
        if node.op in COMBINE:
            return self.reduce(node, point, conditions)
        operands = []
        for operand in node.operands:  # A comprehension would cost another frame for each step of a long chain.
            operands.append(self.value(operand, point, conditions))
        return self.make(node.op, tuple(operands), node.dtype)

    def cat(self, node: Node, point: Point, conditions: Conditions) -> Value:
        (axis,), index = node.attrs, point[node.attrs[0]]
        parts = [part for part in node.operands if part.shape[axis] != 0]
        starts: list[Any] = expr.boundaries(part.shape[axis] for part in parts)
        points = [(*point[:axis], self.shift(index, start, -1), *point[axis + 1 :]) for start in starts]
        # Cutting a row to suit small tables would narrow its loads. Select among their addresses instead.
        are_tables = node.shape[axis] != 2 and all(map(_is_table, parts))
        if (highest := index.highest()) is not None and all(isinstance(start, int) for start in starts):
            place = min(bisect.bisect(starts, max(index.offset, 0)), len(parts)) - 1
            if highest < starts[place + 1] or place == len(parts) - 1:
                return self.value(parts[place], points[place], conditions)
            if not are_tables:
                raise _cut_before(index, starts[place + 1])
        elif self.cuts_rows and not are_tables:
            for place, (part, inside) in enumerate(zip(parts, points)):
                if (extent := _extent(inside[axis])) == part.shape[axis]:
                    return self.value(part, inside, conditions)
                if extent == expr.total(*(later.shape[axis] for later in parts[place:])) and inside[axis].terms:
                    raise _Refine(inside[axis].values[0], Cut(part.shape[axis]))  # type: ignore[arg-type]
        before = [self.compare("lt", index, stop) for stop in starts[1:-1]]
        if are_tables:
            addresses, valid = zip(*(self.locate(part, inside, conditions) for part, inside in zip(parts, points)))
            masks = [self.select(before, list(map(self.all_of, valid)))] if any(valid) else []
            return self.make("load", (self.select(before, addresses), *masks), node.dtype)
        values = []
        for place, part in enumerate(parts):
            after = [self.compare("ge", index, starts[place])] if place else []
            values.append(self.value(part, points[place], (*conditions, *after, *before[place : place + 1])))
        return self.select(before, values)

    def select(self, conditions: Sequence[Value], values: Sequence[Value]) -> Value:
        """The value for the first condition that holds, or else the last one."""
        result = values[-1]
        for condition, value in zip(conditions[::-1], values[-2::-1]):
            result = value if value is result else self.make("where", (condition, value, result), value.dtype)
        return result

    def all_of(self, conditions: Conditions) -> Value:
        always = (self.number(True, torch.bool),)
        return functools.reduce(lambda *pair: self.make("and", pair, torch.bool), conditions or always)

    def reduce(self, node: Node, point: Point, conditions: Conditions) -> Value:
        (source,), combine = node.operands, COMBINE[node.op].name
        point = _cleared(point, node.attrs)
        for axis, (index, count) in enumerate(zip(point, node.shape)):
            # No axis counts these groups, so every element would reduce its group again. Reduce each once, and pick.
            is_divided = any(v.op == "quotient" and all(a.is_inner for a in v.axes) for v in index.values)
            if is_divided and isinstance(count, int) and count <= MAX_PICKED:
                groups = [(*point[:axis], Index(offset=group), *point[axis + 1 :]) for group in range(count)]
                before = [self.compare("lt", index, stop) for stop in range(1, count)]
                return self.select(before, [self.value(node, group, conditions) for group in groups])
        taken = axes_of([*conditions, *(value for index in point for value in index.values)])
        # Pieces of the same shape are joined first, since each reduction costs an exchange between threads.
        by_shape: dict[tuple[Axis, ...], Value] = {}
        for piece in self.domain(tuple(source.shape[axis] for axis in node.attrs), taken, kind="reduced"):
            inside = dict(zip(node.attrs, piece))
            whole = tuple(inside.get(axis, index) for axis, index in enumerate(point))
            value, axes = self.value(source, whole, conditions), tuple(a for a in _ranked(whole) if a not in taken)
            by_shape[axes] = self.make(combine, (by_shape[axes], value), node.dtype) if axes in by_shape else value
        if not by_shape:
            return self.number(neutral(node.op, node.dtype), node.dtype)
        return self.combined(node.op, zip(by_shape.values(), by_shape), node.dtype)


def _nest(a: Size, b: Size) -> bool:
    return expr.divide(a, b) is not None or expr.divide(b, a) is not None


def _extent(index: Index) -> Size | None:
    """How far the index counts, if it is just one axis."""
    if index == Index():
        return 1
    axis = next(iter(index.values), None)
    return axis.extent if isinstance(axis, Axis) and index == Index.of(axis) else None


def _cut_before(index: Index, stop: int) -> _Refine:
    """Cut the index's most significant axis where the index reaches `stop`, or as near as that axis can."""
    terms: Any = index.terms
    axis, step = max(terms, key=lambda term: term[1])
    below = (stop - index.offset + (step - 1 if len(terms) == 1 else 0)) // step
    return _Refine(axis, Cut(min(max(below, 1), axis.extent - 1)))


def _cleared(point: Point, axes: Sequence[int]) -> Point:
    return tuple(Index() if axis in axes else index for axis, index in enumerate(point))


def _ranked(point: Point) -> tuple[Axis, ...]:
    """The point's axes from the outermost in, each ranked at least that far out."""

    def significance(term: tuple[Value, Size]) -> tuple[int, int]:
        coefficient, atoms = expr.factors(term[1])
        return -len(atoms), -coefficient

    terms = [term for index in point for term in sorted(index.terms, key=significance)]
    axes = tuple(dict.fromkeys(value for value, _ in terms if isinstance(value, Axis)))
    for rank, axis in enumerate(reversed(axes)):
        axis.rank = max(axis.rank, rank)
    return axes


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


def _is_table(node: Node) -> bool:
    ops = []
    while node.op in (*VIEWS, "take"):
        ops.append(node.op)
        node = node.operands[0]
    return node.op == "buffer" and ("expand" in ops or "take" in ops)

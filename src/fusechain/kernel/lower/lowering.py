"""Push views down to the loads and stores: each stored element is evaluated backwards from its index.

Refinements of axes are kept by extent, so that a fold runs over the same pieces as the stores, and shares their loads.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...graph import expr
from ...graph.chain import Store, base, reshape_groups, topological
from ...graph.errors import UnsupportedError
from ...graph.expr import Expr, Size
from ...graph.nodes import (
    STEPS,
    Buffer,
    Cat,
    Constant,
    Empty,
    Expand,
    Fold,
    Gather,
    Iota,
    Node,
    Permute,
    Pick,
    Pointwise,
    Reshape,
    Slice,
    View,
)
from ...steps.arithmetic import add
from ...steps.registry import with_size
from ...steps.views import quotient_step
from ..layout import Layout, is_image
from ..partition import PartialSum, ThinProduct
from .builder import APART, Builder, Conditions, Cut, Point, Refine, Split
from .values import Address, Asserted, Axis, Dot, Folded, Index, Load, SplitNumber, Value, Write, axes_of, step_of

MAX_PICKED = 16
_BELOW, _FROM = STEPS["lt"], STEPS["ge"]
MAX_EVALUATIONS = 50_000  # Steps times the pieces that they are cut into. It takes about two seconds to get there.


def lower(stores: Sequence[Store], layouts: Mapping[Node, Layout]) -> list[Write]:
    nodes = topological(store.value for store in stores)
    # Runs of rows can be sections of their own, unless rows are summed or must see each other's writes.
    folds = [node for node in nodes if isinstance(node, Fold | PartialSum)]
    sums_rows = any(isinstance(node.operands[0].shape[axis], Expr) for node in folds for axis in node.axes)
    has_product = any(isinstance(node, ThinProduct) for node in nodes)
    cuts_rows = not (sums_rows or has_product) and {base(store.target) for store in stores}.isdisjoint(nodes)
    kind = APART if has_product else "reduced"
    refinements, evaluations = _foreseen(nodes), itertools.count()
    while True:
        try:
            lowering = _Lowering(Builder(refinements), layouts, cuts_rows, kind, evaluations)
            return [write for store in stores for write in lowering.writes(store)]
        except Refine as refine:
            refinements[refine.key] = refine.how


def _foreseen(nodes: Sequence[Node]) -> dict[Any, Cut | Split]:
    # The two values of a pair are always separate pieces: as an axis, they would limit loads to two values.
    refinements: dict[Size, Cut | Split] = {2: Cut(1)}
    for node in nodes:
        if isinstance(node, Slice) and node.step == 2 and (size := node.operands[0].shape[node.axis]) % 2 == 0:  # type: ignore[operator]
            refinements.setdefault(size, Split(2))
        for old, new in reshape_groups(node.operands[0].shape, node.shape) if isinstance(node, Reshape) else ():
            sizes = [node.shape[axis] for axis in new]
            for axis in range(1, len(sizes)) if len(old) == 1 and not any(expr.symbols(tuple(sizes))) else ():
                extent, inner = expr.product(*sizes[axis - 1 :]), expr.product(*sizes[axis:])
                earlier = refinements.setdefault(extent, Split(inner))
                # Of two groupings that don't nest, the stores follow the later one.
                if isinstance(earlier, Split) and not _nest(earlier.inner, inner):
                    refinements[extent] = Split(inner)
    return refinements


@dataclass
class _Lowering:
    build: Builder
    layouts: Mapping[Node, Layout]
    cuts_rows: bool
    folded_kind: str
    evaluations: Iterator[int]  # Counted over all attempts.
    evaluated: dict[tuple[Node, Point, Conditions], Value] = field(default_factory=dict)

    def writes(self, store: Store) -> Iterator[Write]:
        if isinstance(store.value, PartialSum):
            yield from self.partial_sums(store.target, store.value)
            return
        for point in self.build.domain(store.value.shape, frozenset()):
            value, domain = self.value(store.value, point, ()), _ranked(point)
            address, conditions = self.locate(store.target, point, ())
            yield Write(address, value, conditions, domain, frozenset())

    def partial_sums(self, target: Node, node: PartialSum) -> Iterator[Write]:
        (source,), build = node.operands, self.build
        pieces: dict[Point, list[tuple[Value, tuple[Axis, ...], frozenset[Axis]]]] = {}
        for point in build.domain(source.shape, frozenset()):
            summed = axes_of(term for axis in node.axes for term in point[axis].values)
            found = self.value(source, point, ()), _ranked(point), summed
            pieces.setdefault(_cleared(point, node.axes), []).append(found)
        for kept, ((value, domain, summed), *others) in pieces.items():
            if others:  # Pieces of the rows differ only in inner axes, and all add to one address.
                value = build.folded(add, [(v, [a for a in d if a in s and a.is_inner]) for v, d, s in pieces[kept]])
                domain = tuple(axis for axis in domain if axis not in summed or not axis.is_inner)
                summed = summed.intersection(domain)
            # A sum over heads, say, needs the threads to talk, so it waits until after the rows.
            if (
                isinstance(value, Folded)
                and value.step is add
                and all(a.is_inner and a not in domain for a in value.reduced)
            ):
                value, domain, summed = value.operands[0], domain + value.reduced, summed.union(value.reduced)
            address, conditions = self.locate(target, (Index.of(build.make(SplitNumber, (), torch.int32)), *kept), ())
            yield Write(address, value, conditions, domain, summed)

    def step_down(self, view: Node, point: Point, conditions: Conditions) -> tuple[Point, Conditions]:
        """Where the element of a view, a copy or a gather lies in its first operand."""
        source, build = view.operands[0], self.build
        match view:
            case Expand():
                own = point[view.ndim - source.ndim :]
                point = tuple(Index() if size == 1 else index for size, index in zip(source.shape, own))
            case Permute(axes=axes):
                point = tuple(point[axes.index(axis)] for axis in range(view.ndim))
            case Slice(axis=axis, start=start, step=step):
                point = (*point[:axis], build.shift(build.scale(point[axis], step), start), *point[axis + 1 :])
            case Gather(operands=(_, picker), axis=axis):
                index = Index.of(self.value(picker, point[axis : axis + picker.ndim], conditions))
                valid = self.in_range(index, source.shape[axis])
                valid = build.make(Asserted, (valid, *conditions), torch.bool) if view.is_asserted else valid
                point, conditions = (*point[:axis], index, *point[axis + picker.ndim :]), (*conditions, valid)
            case Reshape():
                result = [Index()] * source.ndim
                for old, new in reshape_groups(source.shape, view.shape):
                    flat = Index()
                    for axis in new:
                        flat = build.scale(flat, view.shape[axis]) + point[axis]
                    for axis in reversed(old):
                        flat, result[axis] = build.divide(flat, source.shape[axis]) if axis != old[0] else (flat, flat)
                point = tuple(result)
        return point, conditions

    def in_range(self, index: Index, size: Size) -> Value:
        return self.build.all_of((self.build.compare(_FROM, index, 0), self.build.compare(_BELOW, index, size)))

    def pick(self, node: Pick, point: Point, conditions: Conditions) -> Value:
        """The source is computed again for that one element. A bad position becomes 0, so that no load needs a mask."""
        (source, picker), build, axis = node.operands, self.build, node.axis
        wanted = self.value(picker, point, conditions)
        valid = build.make(Asserted, (self.in_range(Index.of(wanted), source.shape[axis]), *conditions), torch.bool)
        index = Index.of(build.select([valid], [wanted, build.number(0)]))
        return self.value(source, (*point[:axis], index, *point[axis + 1 :]), conditions)

    def locate(self, node: Node, point: Point, conditions: Conditions) -> tuple[Address, Conditions]:
        while not isinstance(node, Buffer):
            (point, conditions), node = self.step_down(node, point, conditions), node.operands[0]
        return self.build.address(node, point, self.layouts[node].strides), conditions

    def value(self, node: Node, point: Point, conditions: Conditions) -> Value:
        key = (node, point, conditions)
        if key not in self.evaluated:
            if next(self.evaluations) > MAX_EVALUATIONS:
                raise UnsupportedError("this is too long a chain for how it rearranges its values: split it in two")
            value = self.evaluated[key] = self.evaluate(node, point, conditions)
            value.label = value.label or node.label
        return self.evaluated[key]

    def evaluate(self, node: Node, point: Point, conditions: Conditions) -> Value:
        match node:
            case Pointwise():
                operands = []
                for operand in node.operands:  # A comprehension would cost another frame for each step of a long chain.
                    operands.append(self.value(operand, point, conditions))
                return self.build.apply(node.step, *operands, dtype=node.dtype)
            case Buffer():
                return self.build.make(Load, self.locate(node, point, ())[0], conditions)
            case Constant() | Empty():
                return self.build.number(node.value if isinstance(node, Constant) else 0, node.dtype)
            case Iota():
                return self.build.integer(point[node.axis])
            case Cat():
                return self.cat(node, point, conditions)
            case Pick():
                return self.pick(node, point, conditions)
            case ThinProduct():
                return self.product(node, point, conditions)
            case Fold():
                return self.fold(node, point, conditions)
        return self.value(node.operands[0], *self.step_down(node, point, conditions))

    def cat(self, node: Cat, point: Point, conditions: Conditions) -> Value:
        axis, index, build = node.axis, point[node.axis], self.build
        parts = [part for part in node.operands if part.shape[axis] != 0]
        starts: list[Any] = expr.boundaries(part.shape[axis] for part in parts)
        points = [(*point[:axis], build.shift(index, start, -1), *point[axis + 1 :]) for start in starts]
        # Cutting a row to suit small tables would narrow its loads. Select among their addresses instead.
        are_tables = node.shape[axis] != 2 and all(map(_is_table, parts))
        # A whole frame is worth a section. Selecting would compute each part everywhere.
        cuts_frames = self.cuts_rows and is_image(node) and (node.ndim, axis) == (5, 2)
        padded = None if cuts_frames else _padded(parts, axis)
        if (highest := index.highest()) is not None and all(isinstance(start, int) for start in starts):
            position = min(bisect.bisect(starts, max(index.offset, 0)), len(parts)) - 1
            if highest < starts[position + 1] or position == len(parts) - 1:
                return self.value(parts[position], points[position], conditions)
            if not are_tables:
                raise _cut_before(index, starts[position + 1])
        elif padded and all(padded in _viewed(part, axis) for part in parts):
            # The borders repeat the middle, so one index serves them all.
            places = [self.place_in(padded, part, inside)[axis] for part, inside in zip(parts, points)]
            before = [build.compare(_BELOW, index, stop) for stop in starts[1:-1]]
            chosen = Index.of(build.select(before, list(map(build.integer, places))))
            return self.value(padded, (*point[:axis], chosen, *point[axis + 1 :]), conditions)
        elif self.cuts_rows and not are_tables and not (padded and is_image(node)):
            for position, (part, inside) in enumerate(zip(parts, points)):
                extent = _extent(inside[axis])
                if extent == part.shape[axis] or _is_fixed_within(inside[axis], part.shape[axis]):
                    return self.value(part, inside, conditions)
                if extent == expr.total(*(later.shape[axis] for later in parts[position:])) and inside[axis].terms:
                    raise Refine(inside[axis].values[0], Cut(part.shape[axis]))  # type: ignore[arg-type]
        before = [build.compare(_BELOW, index, stop) for stop in starts[1:-1]]
        if are_tables:
            addresses, valid = zip(*(self.locate(part, inside, conditions) for part, inside in zip(parts, points)))
            masks = [build.select(before, list(map(build.all_of, valid)))] if any(valid) else []
            return build.make(Load, build.select(before, addresses), tuple(masks))
        values = []
        for position, part in enumerate(parts):
            after = [build.compare(_FROM, index, starts[position])] if position else []
            values.append(self.value(part, points[position], (*conditions, *after, *before[position : position + 1])))
        return build.select(before, values)

    def place_in(self, source: Node, view: Node, point: Point) -> Point:
        while view is not source:
            point, view = self.step_down(view, point, ())[0], view.operands[0]
        return point

    def product(self, node: ThinProduct, point: Point, conditions: Conditions) -> Value:
        (x, weight), build, terms = node.operands, self.build, list[Value]()
        taken = axes_of([*conditions, *(value for index in point for value in index.values)])
        for piece in build.domain(x.shape[-1:], taken, kind=APART):
            factors = (
                self.value(x, (*point[:-1], *piece), conditions),
                self.value(weight, (point[-1], *piece), conditions),
            )
            _ranked((*point, *piece))
            terms.append(build.make(Dot, add, *factors, _ranked(piece), node.rows))
        return functools.reduce(functools.partial(build.apply, add), terms)

    def fold(self, node: Fold, point: Point, conditions: Conditions) -> Value:
        (source,), build = node.operands, self.build
        point = _cleared(point, node.axes)
        for axis, (index, count) in enumerate(zip(point, node.shape)):
            # No axis counts these groups, so every element would reduce its group again. Reduce each once, and pick.
            is_divided = any(step_of(v) is quotient_step and all(a.is_inner for a in v.axes) for v in index.values)
            if is_divided and isinstance(count, int) and count <= MAX_PICKED:
                groups = [(*point[:axis], Index(offset=group), *point[axis + 1 :]) for group in range(count)]
                before = [build.compare(_BELOW, index, stop) for stop in range(1, count)]
                return build.select(before, [self.value(node, group, conditions) for group in groups])
        taken = axes_of([*conditions, *(value for index in point for value in index.values)])
        # Pieces of the same shape are joined first, since each reduction costs an exchange between threads.
        by_shape: dict[tuple[Axis, ...], Value] = {}
        for piece in build.domain(tuple(source.shape[axis] for axis in node.axes), taken, kind=self.folded_kind):
            inside = dict(zip(node.axes, piece))
            whole = tuple(inside.get(axis, index) for axis, index in enumerate(point))
            value, axes = self.value(source, whole, conditions), tuple(a for a in _ranked(whole) if a not in taken)
            by_shape[axes] = build.apply(node.step, by_shape[axes], value) if axes in by_shape else value
        if not by_shape:
            return build.number(node.step.neutral(node.dtype), node.dtype)
        return build.folded(node.step, zip(by_shape.values(), by_shape))


def _padded(parts: Sequence[Node], axis: int) -> Node | None:
    """The one part of open length, if the others are only its borders."""
    middles = [part for part in parts if isinstance(part.shape[axis], Expr)]
    return middles[0] if len(middles) == 1 < len(parts) else None


def _viewed(node: Node, axis: int) -> list[Node]:
    """The node, and those of which it is a slice or a repetition along this axis alone."""
    is_view = isinstance(node, Slice | Expand) and node.operands[0].ndim == node.ndim
    is_alike = is_view and with_size(node.operands[0].shape, axis) == with_size(node.shape, axis)
    return [node, *(_viewed(node.operands[0], axis) if is_alike else ())]


def _nest(a: Size, b: Size) -> bool:
    return expr.divide(a, b) is not None or expr.divide(b, a) is not None


def _extent(index: Index) -> Size | None:
    """How far the index counts, if it is just one axis."""
    if index == Index():
        return 1
    axis = next(iter(index.values), None)
    return axis.extent if isinstance(axis, Axis) and index == Index.of(axis) else None


def _is_fixed_within(index: Index, size: Size) -> bool:
    return not index.terms and isinstance(size, int) and 0 <= index.offset < size


def _cut_before(index: Index, stop: int) -> Refine:
    """Cut the index's most significant axis where the index reaches `stop`, or as near as that axis can."""
    terms: Any = index.terms
    axis, step = max(terms, key=lambda term: term[1])
    below = (stop - index.offset + (step - 1 if len(terms) == 1 else 0)) // step
    return Refine(axis, Cut(min(max(below, 1), axis.extent - 1)))


def _cleared(point: Point, axes: Sequence[int]) -> Point:
    return tuple(Index() if axis in axes else index for axis, index in enumerate(point))


def _ranked(point: Point) -> tuple[Axis, ...]:
    """The point's axes from the outermost in, each ranked at least that far out."""

    def significance(term: tuple[Value, Size]) -> tuple[int, int]:
        coefficient, atoms = expr.factors(term[1])
        return -len(atoms), -coefficient

    terms = [term for index in point for term in sorted(index.terms, key=significance)]
    axes = tuple(dict.fromkeys(value for value, _ in terms if isinstance(value, Axis)))
    # An image's channels are a tile's last side, though open axes follow them.
    for rank, axis in enumerate(itertools.dropwhile(lambda axis: not axis.is_inner, reversed(axes))):
        axis.rank = max(axis.rank, rank)
    return axes


def _is_table(node: Node) -> bool:
    """Whether it is a buffer that is broadcast or indexed."""
    kinds = set()
    while isinstance(node, View | Gather):
        kinds.add(type(node))
        node = node.operands[0]
    return isinstance(node, Buffer) and not kinds.isdisjoint([Expand, Gather])

"""Group writes into sections: those over the same rows share programs, and so loads."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ...graph import expr
from ...graph.chain import topological
from ...graph.expr import Size
from ...graph.nodes import Buffer, Node
from ..layout import Layout, is_image
from .values import Address, Axis, Dot, Folded, Index, Load, Position, Value, Write, choices

SMALL_RATIO = 16  # A tensor that is this many times narrower than its section's widest doesn't decide the tiling.
FLAT_WIDTH = 512  # Narrower rows than this may run as one flat row. In wider ones, a tile has little padding.


@dataclass(frozen=True, eq=False)
class Section:
    writes: tuple[Write, ...]
    values: tuple[Value, ...]  # Each after its operands.
    # The outer axes, outermost first. A tile, or a sum across rows, takes `rows` within one point of its `groups`.
    groups: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    # Where all addresses allow, an outer axis counts through those outside it as well. They are then missing here.
    extents: Mapping[Axis, Size]

    @property
    def sums_rows(self) -> bool:
        return any(write.summed for write in self.writes)

    @property
    def has_wide_totals(self) -> bool:
        """Whether it sums across rows in 64 bits, as for a variance."""
        return any(write.summed and write.value.dtype.itemsize == 8 for write in self.writes)

    @property
    def is_transposed(self) -> bool:
        """Whether some large tensor's neighbours in memory are rows, and not columns."""
        return bool(self.rows) and not self.dots and _lie_along(self.addresses, self.rows[-1])

    @property
    def addresses(self) -> list[Address]:
        return [value for value in self.values if isinstance(value, Address)]

    @functools.cached_property
    def loads(self) -> list[Load]:
        return [value for value in self.values if isinstance(value, Load)]

    @functools.cached_property
    def folds(self) -> list[Folded]:
        return [value for value in self.values if isinstance(value, Folded)]

    @property
    def dots(self) -> list[Dot]:
        return [value for value in self.folds if isinstance(value, Dot)]

    @property
    def stores(self) -> list[Address]:
        return [write.address for write in self.writes if not write.summed]

    @property
    def outer(self) -> frozenset[Axis]:
        return frozenset([*self.groups, *self.rows])

    @property
    def reads(self) -> list[Address]:
        return [address for load in self.loads for address in choices(load.address)]

    @functools.cached_property
    def streamed_loads(self) -> list[Load]:
        """The loads that differ for every row and head, unlike those of weights and tables. Or a product's weights."""
        if weights := set(topological(dot.operands[1] for dot in self.dots)):
            return [load for load in self.loads if load in weights]
        per_row = [load for load in self.loads if self.outer <= load.axes]
        return [load for load in per_row if not any(load.axes < other.axes for other in per_row)]

    @functools.cached_property
    def streamed_spans(self) -> dict[Buffer, tuple[Index, int]]:
        """For each tensor of which a row reads one run of memory, where that starts and how many elements it has."""
        parts: dict[Buffer, list[tuple[Index, Index]]] = {}
        for address, *conditions in (load.operands for load in self.streamed_loads):
            if isinstance(address, Address) and not conditions:
                inner = tuple(term for term in address.offset.terms if isinstance(term[0], Axis) and term[0].is_inner)
                outer = tuple(term for term in address.offset.terms if term not in inner)
                parts.setdefault(address.buffer, []).append((Index(outer), Index(inner, address.offset.offset)))
        spans = {}
        for buffer, found in parts.items():
            outers, inners = zip(*found)
            first, last = min(inner.offset for inner in inners), max(inner.span()[1] for inner in inners)
            read = sum(math.prod(axis.extent for axis in inner.values) for inner in inners)
            is_plain = len(set(outers)) == 1 and self.outer.issuperset(outers[0].values)
            if is_plain and last - first < read:
                spans[buffer] = outers[0] + first, last - first + 1
        return spans

    @functools.cached_property
    def waiting(self) -> list[set[Value]]:
        """For each reduction, the values of the row that exist before it and are needed after it."""
        steps: list[Value | Write] = [*self.values, *self.writes]
        born = {value: 0 if value in self.streamed_loads else position for position, value in enumerate(self.values)}
        last_use = {operand: position for position, step in enumerate(steps) for operand in step.operands}
        # A store is issued as soon as it can be, and whatever comes from no load is cheap to compute again.
        for write in self.writes:
            uses = (position for position, value in enumerate(self.values) if write.value in value.operands)
            last_use[write.value] = max(uses, default=0)
        kept = [v for v in self.values if (isinstance(v, Load) or v.needs_load) and not isinstance(v, Address)]
        positions = [position for position, value in enumerate(self.values) if value.reduced]
        return [{value for value in kept if born[value] < position < last_use[value]} for position in positions]

    def merged(self, axes: Sequence[Axis]) -> list[Axis]:
        return [axis for axis in axes if axis in self.extents]

    def count(self, axes: Sequence[Axis]) -> Size:
        return expr.product(*(axis.extent for axis in axes))


def sections(writes: Sequence[Write], layouts: Mapping[Node, Layout]) -> list[Section]:
    if columns := _flat_columns(writes, layouts):
        columns.is_inner, columns.length = False, 0
    grouped: list[list[Write]] = []
    for write in sorted(writes, key=lambda write: not write.summed):
        joined = [group for group in grouped if any(_belong_together(write, other) for other in group)]
        # One section can loop over only one set of rows.
        sums = [{other.summed_rows for other in group if other.summed} for group in joined]
        summed = {write.summed_rows} if write.summed else next(filter(None, sums), set())
        joined = [group for group, own in zip(joined, sums) if own <= summed]
        grouped = [group for group in grouped if group not in joined] + [[*itertools.chain(*joined), write]]
    position = {write: number for number, write in enumerate(writes)}
    ordered = sorted(
        (sorted(group, key=position.__getitem__) for group in grouped), key=lambda group: position[group[0]]
    )
    return [_section(group, frozenset().union(*(write.summed_rows for write in group)), layouts) for group in ordered]


def _flat_columns(writes: Sequence[Write], layouts: Mapping[Node, Layout]) -> Axis | None:
    """The one axis of narrow, unaligned rows that nothing reduces. Counted like rows, it needs no padding in a tile."""
    axes, addresses = {axis for x in writes for axis in x.axes}, {address for x in writes for address in x.addresses}
    inner, outer = ([axis for axis in axes if axis.is_inner is wanted] for wanted in (True, False))
    if len(inner) != 1 or not outer or any(write.summed or write.axes != axes for write in writes):
        return None
    (columns,), values = inner, topological(operand for write in writes for operand in write.operands)
    whole = [address for address in addresses if address.axes == axes]
    is_pointwise = not any(value.reduced for value in values) and all(write.address in whole for write in writes)
    is_plain = all(x.offset.coefficient(columns) == 1 and axes.issuperset(x.operands) for x in whole)
    is_plain &= all(x.axes <= {columns} for x in addresses if x not in whole)
    # In place, a row could be read at other columns, which another program would then have changed.
    is_plain &= all(x is y.address for x in addresses for y in writes if x.buffer is y.address.buffer)
    is_unaligned = any(layouts[x.address.buffer].alignment < 4 * x.address.dtype.itemsize for x in writes)
    is_narrow = columns.length < FLAT_WIDTH and columns.length.bit_count() > 1
    is_row = not any(is_image(x.buffer) for x in addresses)
    return columns if is_pointwise and is_plain and is_unaligned and is_narrow and is_row else None


def _belong_together(a: Write, b: Write) -> bool:
    """Writes over the same rows share a program if they have one shape, or if one touches the other's main operand."""
    outer_a, outer_b = ({axis for axis in write.domain if not axis.is_inner} for write in (a, b))
    if outer_a != outer_b or a.has_dot != b.has_dot:
        return False
    pairs = itertools.product(a.addresses, b.addresses)
    # Sums of different partial sums would only wait for each other.
    splits_a, splits_b = ({x for address in w.addresses for x in address.axes if not x.is_inner} for w in (a, b))
    is_alike = a.axes == b.axes and splits_a - outer_a == splits_b - outer_b
    if a.has_dot:  # Each program takes a few outputs, and with two sets of axes there would be one for each pair.
        return is_alike
    return is_alike or any(p.may_meet(q) and (_is_main(p, a) or _is_main(q, b)) for p, q in pairs)


def _is_main(address: Address, write: Write) -> bool:
    return address is write.address or _width(address) == max(map(_width, write.addresses))


def _width(address: Address) -> int:
    return math.prod(axis.extent for axis in address.axes if isinstance(axis.extent, int))


def _section(writes: list[Write], summed: frozenset[Axis], layouts: Mapping[Node, Layout]) -> Section:
    values = topological(operand for write in writes for operand in write.operands)
    outer = _memory_order(min(writes, key=lambda write: bool(write.summed)), layouts)
    groups = tuple(axis for axis in outer if summed and axis not in summed)
    addresses = [value for value in values if isinstance(value, Address)]
    indexes = [x.offset for x in addresses] + [value.index for value in values if isinstance(value, Position)]
    is_plain = not summed and not any(write.has_dot for write in writes)
    if outer and is_plain and (any(is_image(x.buffer) for x in addresses) or _lie_along(addresses, outer[-1])):
        # A tile then stays within one run of rows, and reads the tables of its sample only once.
        runs = list(_merge(outer, indexes))
        groups = tuple(outer[: outer.index(runs[-2]) + 1]) if len(runs) > 1 else ()
    rows = tuple(axis for axis in outer if axis not in groups)
    return Section(tuple(writes), tuple(values), groups, rows, _merge(groups, indexes) | _merge(rows, indexes))


def _lie_along(addresses: Sequence[Address], row: Axis) -> bool:
    """Whether a tensor's neighbours in memory lie along `row`. Small ones, such as a format's scales, don't count."""
    widest = max((_width(x) for x in addresses if row in x.axes), default=0)
    along = [x for x in addresses if x.offset.coefficient(row) == 1 and any(axis.is_inner for axis in x.axes)]
    return any(_width(x) * SMALL_RATIO > widest for x in along)


def _memory_order(write: Write, layouts: Mapping[Node, Layout]) -> list[Axis]:
    outer = [axis for axis in write.domain if not axis.is_inner]
    order = layouts[write.address.buffer].order
    positions = {value: position for position, axis in enumerate(order) for value in write.address.indexes[axis].values}
    return sorted(outer, key=positions.__getitem__) if positions.keys() >= set(outer) else outer


def _merge(axes: Sequence[Axis], indexes: Collection[Index]) -> dict[Axis, Size]:
    extents = {axis: axis.extent for axis in axes}
    for outer, inner in itertools.pairwise(axes):
        if all(index.runs_through(outer, inner) for index in indexes):
            extents[inner] = expr.product(extents.pop(outer), inner.extent)
    return extents

"""Group writes into sections: those over the same rows share programs, and so loads."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ..graph import expr
from ..graph.chain import Node, topological
from ..graph.expr import Size
from .layout import Layout
from .values import Address, Axis, Index, Value, Write


@dataclass(frozen=True, eq=False)
class Section:
    writes: tuple[Write, ...]
    values: tuple[Value, ...]  # Each after its operands.
    # The outer axes, outermost first. A section that sums across rows loops over `rows` within each of its `groups`.
    groups: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    # Where all addresses allow, an outer axis counts through those outside it as well. They are then missing here.
    extents: Mapping[Axis, Size]

    @property
    def sums_rows(self) -> bool:
        return any(write.summed for write in self.writes)

    @property
    def addresses(self) -> list[Address]:
        return [value for value in self.values if isinstance(value, Address)]

    @property
    def reads(self) -> list[Address]:
        loads = (value.operands[0] for value in self.values if value.op == "load")
        choices = topological(loads, lambda value: value.operands[1:] if value.op == "where" else ())
        return [value for value in choices if isinstance(value, Address)]

    def merged(self, axes: Sequence[Axis]) -> list[Axis]:
        return [axis for axis in axes if axis in self.extents]

    def count(self, axes: Sequence[Axis]) -> Size:
        return expr.product(*(axis.extent for axis in axes))


def sections(writes: Sequence[Write], layouts: Mapping[Node, Layout]) -> list[Section]:
    grouped: dict[tuple[frozenset[Axis], frozenset[Axis]], list[Write]] = {}
    for write in sorted(writes, key=lambda write: not write.summed):
        outer = frozenset(axis for axis in write.domain if not axis.is_inner)
        keys = (key for key in grouped if key[0] == outer and not write.summed)
        grouped.setdefault(next(keys, (outer, write.summed)), []).append(write)
    return [_section(members, summed, layouts) for (_, summed), members in grouped.items()]


def _section(writes: list[Write], summed: frozenset[Axis], layouts: Mapping[Node, Layout]) -> Section:
    values = topological(operand for write in writes for operand in write.operands)
    outer = _memory_order(min(writes, key=lambda write: bool(write.summed)), layouts)
    groups = tuple(axis for axis in outer if summed and axis not in summed)
    rows = tuple(axis for axis in outer if axis not in groups)
    indexes = [value.offset for value in values if isinstance(value, Address)]
    indexes += [value.attrs[0] for value in values if value.op == "index"]
    return Section(tuple(writes), tuple(values), groups, rows, _merge(groups, indexes) | _merge(rows, indexes))


def _memory_order(write: Write, layouts: Mapping[Node, Layout]) -> list[Axis]:
    outer = [axis for axis in write.domain if not axis.is_inner]
    order = layouts[write.address.buffer].order
    places = {value: place for place, axis in enumerate(order) for value in write.address.indexes[axis].values}
    return sorted(outer, key=places.__getitem__) if places.keys() >= set(outer) else outer


def _merge(axes: Sequence[Axis], indexes: Collection[Index]) -> dict[Axis, Size]:
    extents = {axis: axis.extent for axis in axes}
    for outer, inner in zip(axes, axes[1:]):
        if all(index.runs_through(outer, inner) for index in indexes):
            extents[inner] = expr.product(extents.pop(outer), inner.extent)
    return extents

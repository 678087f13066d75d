"""Divide a chain into kernels, with scratch buffers between them, and turn its reductions into folds.

Most chains are one kernel. Before it come kernels for what it would otherwise need several passes for. After it comes
one that finishes its sums across rows. No atomics are involved, so a result is the same on every run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..graph.chain import Store, rewrite, topological
from ..graph.expr import Expr, Shape
from ..graph.nodes import Buffer, Fold, Node, Reduction, State, buffer, fold, reshape
from ..steps.arithmetic import add
from ..steps.registry import with_size
from ..steps.views import narrow
from .target import Target


@dataclass(frozen=True, eq=False, repr=False)
class PartialSum(Node):
    """Along its new first axis, the sum over `axes` of the rows that each program takes."""

    axes: tuple[int, ...]


class Stage(NamedTuple):
    suffix: str  # Of its kernel's name.
    stores: list[Store]


class Partition:
    def __init__(self, stores: Sequence[Store], target: Target) -> None:
        self._target = target
        self.scratch: list[Buffer] = []
        self._ready: dict[Node, int] = {}  # For a scratch buffer, the first stage that can read it.
        self._early: dict[int, list[Store]] = defaultdict(list)
        self._results: dict[Any, State] = {}
        new = rewrite(topological(x for store in stores for x in (store.target, store.value)), self._folded)
        main, late = self._with_partial_sums([Store(new[store.target], new[store.value]) for store in stores])
        early = [Stage("_parts", self._early[number]) for number in sorted(self._early)]
        self.stages = [*early, Stage("", main), Stage("_sums", late)]

    def _buffer(self, name: str, shape: Shape, like: Node) -> Buffer:
        self.scratch.append(buffer(f"{name}_{len(self.scratch) + 1}" if self.scratch else name, shape, like.dtype))
        return self.scratch[-1]

    def _store_early(self, stores: list[Store], buffers: Sequence[Buffer]) -> None:
        """In the first stage in which all that they read is there."""
        stage = max(self._ready.get(node, 0) for node in topological(store.value for store in stores))
        self._early[stage] += stores
        self._ready |= dict.fromkeys(buffers, stage + 1)

    def _folded(self, old: Node, node: Node) -> Node:
        if not isinstance(node, Reduction):
            return node
        reducer, key = node.reducer, (node.reducer, node.operands, node.axes)
        if key not in self._results:
            state = reducer.start(*node.operands)
            state = self._combined_in_parts(node, state) if len(state) > 1 and self._is_long(node) else state
            self._results[key] = reducer.finish(*reducer.combined(state, node.axes))
        result = self._results[key][node.result]
        return replace(result, label=node.label) if node.label and isinstance(result, Fold) else result

    def _is_long(self, node: Reduction) -> bool:
        """Whether a kernel would loop over the row for each fold. A part of it must need no other whole row."""
        shape = node.operands[0].shape
        width = shape[node.axes[0]] if len(node.axes) == 1 else None
        if not isinstance(width, int) or width <= self._target.longest_row(sums_rows=False):
            return False
        folds = [x for x in topological(node.operands) if isinstance(x, Fold)]
        return not any(x.operands[0].shape[axis] == width for x in folds for axis in x.axes)

    def _combined_in_parts(self, node: Reduction, state: State) -> State:
        """An earlier kernel combines each part of the row while it is in registers. Returns the parts' states."""
        (axis,), shape, length = node.axes, node.operands[0].shape, self._target.tuning.plain.part_width
        whole, rest = divmod(shape[axis], length)  # type: ignore[operator]
        stores, buffers = [], list[Buffer]()
        for first, count, size in [(0, whole, length), (whole, 1, rest)][: 1 + bool(rest)]:
            parts = [
                reshape(narrow(x, axis, first * length, count * size), with_size(shape, axis, count, size))
                if isinstance(x, Node)
                else x
                for x in state
            ]
            values = node.reducer.combined(parts, [axis + 1])
            buffers = buffers or [self._buffer("parts", with_size(shape, axis, whole + bool(rest)), x) for x in values]
            targets = [narrow(each, axis, first, count) for each in buffers]
            stores += [Store(target, reshape(x, target.shape)) for target, x in zip(targets, values)]
        self._store_early(stores, buffers)
        return buffers

    def _with_partial_sums(self, stores: list[Store]) -> tuple[list[Store], list[Store]]:
        """For sums across rows, as in a weight's gradient: the stores with each program's sum, and those after it."""
        nodes = topological(store.value for store in stores)
        sums: list[Fold] = []
        late: set[Node] = set()
        for node in nodes:
            if not late.isdisjoint(node.operands):
                late.add(node)
            elif isinstance(node, Fold) and node.step is add and set(node.axes) & set(_row_axes(node.operands[0])):
                sums.append(node)
                late.add(node)

        def rows(node: Node) -> tuple[object, ...]:
            return tuple(node.operands[0].shape[axis] for axis in _row_axes(node.operands[0]))

        main, finished = [store for store in stores if store.value not in late], dict[Node, Node]()
        for number, node in enumerate(sums):
            source = fold(add, node.operands[0], [a for a in node.axes if a not in _row_axes(node.operands[0])])
            # Sums over the same rows share one pass, which loops over the axes that all of them remove.
            peers = [(other.axes, _row_axes(other.operands[0])) for other in sums if rows(other) == rows(node)]
            looped = [a for n, a in enumerate(_row_axes(source)) if all(outer[n] in axes for axes, outer in peers)]
            kept = tuple(1 if axis in looped else size for axis, size in enumerate(source.shape))
            partial = self._buffer("partial_sums", (Expr("splits", (number,)) if looped else 1, *kept), node)
            value = PartialSum((source,), partial.shape, node.dtype, tuple(looped))
            main.append(Store(partial, value if looped else reshape(source, partial.shape)))
            finished[node] = reshape(fold(add, partial, [0, *(axis + 1 for axis in node.axes)]), node.shape)
        new = rewrite(nodes, lambda old, node: finished.get(old, node))
        return main, [Store(store.target, new[store.value]) for store in stores if store.value in late]


def _row_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if isinstance(size, Expr)]

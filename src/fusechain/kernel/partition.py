"""Divide a chain into kernels, with scratch buffers between them, and turn its reductions into folds.

Most chains are one kernel. Before it come launches for the parts of long rows, for products, for turning a
transposed stream, and for sums across rows that it needs. After it comes one that finishes its other sums across rows.
No atomics are involved, so a result is the same on every run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

import torch

from ..graph import expr
from ..graph.chain import Chain, Store, after_row_sums, base, rewrite, sums_rows, topological
from ..graph.expr import Expr, Shape
from ..graph.nodes import Buffer, Fold, Node, Product, Reduction, State, buffer, fold, reshape
from ..steps.arithmetic import add
from ..steps.casts import cast
from ..steps.quantization import as_saturation
from ..steps.reductions import is_sum
from ..steps.registry import with_size
from ..steps.views import narrow
from . import early_values
from .products import Products
from .target import Target


@dataclass(frozen=True, eq=False, repr=False)
class PartialSum(Node):
    """Along its new first axis, the sum over `axes` of the rows that each program takes."""

    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class ThinProduct(Node):
    """``x @ weight.T`` in fp32, within a kernel."""

    rows: int  # That a program takes at once.


class Stage(NamedTuple):
    suffix: str  # Of its kernel's name.
    stores: list[Store]
    library: list[Store]  # Products of tensors in memory, for cuBLAS. They need nothing from the kernel.


class Partition:
    def __init__(self, chain: Chain, values: Mapping[Expr, Any], target: Target) -> None:
        self._target, self.products = target, Products(chain, values, target)
        self._outputs = {store.value: base(store.target) for store in chain.stores if store.target in chain.outputs}
        self.scratch: list[Buffer] = []
        self._ready: dict[Node, int] = {}  # For a buffer that is stored early, the first stage that can read it.
        self._early: dict[int, list[Store]] = defaultdict(list)
        self._results: dict[Any, State] = {}
        self._partials = list[Node]()  # The buffers of partial sums.
        nodes = chain.nodes()
        summed, spread = after_row_sums(nodes)
        self._stored = early_values.around_row_sums(chain, summed, spread)
        self._turned = early_values.turned(chain, target.tuning.plain.widest_unturned)
        self._early_sums = set(topological([*self._stored, *self.products.stored]))
        # An early sum of other sums reads them finished.
        self._stored |= summed.intersection(x.operands[0] for x in self._early_sums if sums_rows(x))
        self._widest_store = max((expr.factors(expr.product(*x.value.shape))[0] for x in chain.stores), default=0)
        self._has_long_state = any(isinstance(x, Reduction) and _has_state(x) and self._is_long(x) for x in nodes)
        new = rewrite(nodes, self._rewritten)
        stores = [Store(new[x.target], new[x.value]) for x in chain.stores if x.target not in self._ready]
        sums = {new[x] for x in early_values.before_second_pass(chain, summed, spread)}
        early = [store for store in stores if store.value in sums and isinstance(store.target, Buffer)]
        stores = self._read_back(stores, early, {store.value: store.target for store in early}) if early else stores
        stores = self._after_their_rows(stores)
        self.stages = []
        for number, early in sorted(self._early.items()):
            library = [store for store in early if isinstance(store.value, Product)]
            self.stages.append(Stage(f"_stage_{number + 1}", [x for x in early if x not in library], library))
        main, late = self._with_partial_sums(stores)
        self.stages += [Stage("", main, []), Stage("_sums", late, [])]

    def _rewritten(self, old: Node, node: Node) -> Node:
        if isinstance(node, Reduction):
            node = self._folded(node, is_early=old in self._early_sums)
        elif old in self.products.rows:
            x, weight, *bias = node.operands
            thin = ThinProduct((x, weight), node.shape, torch.float32, self.products.rows[old])
            node = replace(cast(add(thin, cast(bias[0], thin.dtype)) if bias else thin, node.dtype), label=node.label)
        node = as_saturation(node)
        if old not in self.products.stored and old not in self._stored and old not in self._turned:
            return node
        kept = output = self._outputs.get(old)
        is_plain = output and output.order == tuple(range(node.ndim))
        if not (kept and is_plain):
            kept = self._buffer(old.label or "kept", node.shape, node)
        # The launch that turns a transposed result stores it too, so that the main kernel has only plain rows.
        targets = [kept, output] if output and not is_plain and old in self._turned else [kept]
        self._store_early([Store(target, node) for target in targets], targets)
        return kept

    def _buffer(self, name: str, shape: Shape, like: Node) -> Buffer:
        self.scratch.append(buffer(f"{name}_{len(self.scratch) + 1}" if self.scratch else name, shape, like.dtype))
        return self.scratch[-1]

    def _store_early(self, stores: list[Store], buffers: Sequence[Node]) -> None:
        """In the first stage in which all that they read is there."""
        stage = max(self._ready.get(node, 0) for node in topological(store.value for store in stores))
        self._early[stage] += stores
        self._ready |= dict.fromkeys(buffers, stage + 1)

    def _folded(self, node: Reduction, *, is_early: bool) -> Node:
        reducer, key = node.reducer, (node.reducer, node.operands, node.axes)
        if key not in self._results:
            state = reducer.start(*node.operands)
            # A plain sum needs no parts, but beside a reduction that has them it would read the row again.
            if (len(state) > 1 or (self._has_long_state and is_sum(node))) and self._is_long(node):
                state = self._combined_in_parts(node, state)
            found = reducer.finish(*reducer.combined(state, node.axes))
            self._results[key] = self._summed_early(found, node.operands) if is_early else found
        result = self._results[key][node.result]
        return replace(result, label=node.label) if node.label and isinstance(result, Fold) else result

    def _summed_early(self, results: State, operands: Sequence[Node]) -> State:
        """A reduction's results, from partial sums across rows that an earlier launch stores."""

        def summed(old: Node, node: Node) -> Node:
            if old in before or not _crosses_rows(node):
                return node
            looped = [axis for axis in _row_axes(node.operands[0]) if axis in node.axes]
            store, total = self._partial_sum(node, looped, splits)
            self._store_early([store], [base(store.target)])
            return total

        before, splits = set(topological(operands)), self._new_splits()  # Equally many, for one loop to add up.
        new = rewrite(topological(results), summed)
        return [new[x] for x in results]

    def _read_back(self, stores: list[Store], early: list[Store], kept: Mapping[Node, Node]) -> list[Store]:
        """Make the `early` stores in an earlier launch. Returns the others, which read each `kept` value's buffer."""
        self._store_early(early, list(kept.values()))
        new = rewrite(topological(store.value for store in stores), lambda old, node: kept.get(old, node))
        return [Store(store.target, new[store.value]) for store in stores if store not in early]

    def _after_their_rows(self, stores: list[Store]) -> list[Store]:
        """Where each row comes down to a few values, as in a loss, an earlier launch stores those.

        The rows' kernel then has a program for each row, which is faster than a loop. Returns the stores left.
        """
        nodes = topological(store.value for store in stores)
        sums = [node for node in nodes if self._is_unfinished(node)]
        terms = {node.operands[0]: None for node in sums}
        is_narrow = all(expr.factors(expr.product(*x.shape))[0] == 1 for x in (*terms, *(x.value for x in stores)))
        if not (is_narrow and any(isinstance(x, Fold) for x in topological(terms))):
            return stores
        early = [store for store in stores if set(sums).isdisjoint(topological([store.value]))]
        is_nested, is_in_place = (
            not set(sums).isdisjoint(topological(terms)),
            any(base(x.target) in nodes for x in early),
        )
        if is_nested or is_in_place:
            return stores
        kept: dict[Node, Node] = {term: self._buffer("terms", term.shape, term) for term in terms}
        return self._read_back(stores, [*early, *(Store(target, term) for term, target in kept.items())], kept)

    def _is_unfinished(self, node: Node) -> TypeGuard[Fold]:
        return _crosses_rows(node) and node.operands[0] not in self._partials

    def _new_splits(self) -> Expr:
        """A symbol for a number of partial sums, which the tiling settles."""
        return Expr("splits", (len(self._partials),))

    def _partial_sum(self, node: Fold, looped: Sequence[int], splits: Expr) -> tuple[Store, Node]:
        """The store of each program's sum over the axes `looped`, and the value that adds those up."""
        source = fold(add, node.operands[0], [a for a in node.axes if a not in _row_axes(node.operands[0])])
        kept = tuple(1 if axis in looped else size for axis, size in enumerate(source.shape))
        partial = self._buffer("partial_sums", (splits if looped else 1, *kept), node)
        self._partials.append(partial)
        value = PartialSum((source,), partial.shape, node.dtype, tuple(looped))
        total = reshape(fold(add, partial, [0, *(axis + 1 for axis in node.axes)]), node.shape)
        return Store(partial, value if looped else reshape(source, partial.shape)), total

    def _is_long(self, node: Reduction) -> bool:
        """Whether to combine it in parts: its row is long, and each part can be computed alone."""
        shape, part = node.operands[0].shape, self._target.tuning.plain.part_width
        width = shape[node.axes[0]] if len(node.axes) == 1 else None
        if not isinstance(width, int):
            return False
        # If the chain stores nothing as wide, the row isn't read again, and parts pay sooner.
        is_only_reduced = width > max(self._target.tuning.plain.widest_only_reduced, self._widest_store)
        if width <= self._target.longest_row(sums_rows=False) and not is_only_reduced:
            return False
        # An earlier fold, as in a norm, must be of groups that lie within one part.
        folds = [x for x in topological(node.operands) if isinstance(x, Fold | Reduction)]
        return all(expr.divide(part, expr.product(*(x.operands[0].shape[a] for a in x.axes))) for x in folds)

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
            elif self._is_unfinished(node):
                sums.append(node)
                late.add(node)

        def rows(node: Node) -> tuple[object, ...]:
            return tuple(node.operands[0].shape[axis] for axis in _row_axes(node.operands[0]))

        main, finished = [store for store in stores if store.value not in late], dict[Node, Node]()
        for node in sums:
            # Sums over the same rows share one pass, which loops over the axes that all of them remove.
            peers = [(other.axes, _row_axes(other.operands[0])) for other in sums if rows(other) == rows(node)]
            own = enumerate(_row_axes(node.operands[0]))
            looped = [a for n, a in own if all(x[n] in axes for axes, x in peers)]
            store, finished[node] = self._partial_sum(node, looped, self._new_splits())
            main.append(store)
        new = rewrite(nodes, lambda old, node: finished.get(old, node))
        return main, [Store(store.target, new[store.value]) for store in stores if store.value in late]


def _row_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if isinstance(size, Expr)]


def _crosses_rows(node: Node) -> TypeGuard[Fold]:
    return isinstance(node, Fold) and node.step is add and not set(node.axes).isdisjoint(_row_axes(node.operands[0]))


def _has_state(node: Reduction) -> bool:
    return len(node.reducer.start(*node.operands)) > 1

"""Run a chain that has logits over chunks of rows, so that they never exist whole.

For each chunk, cuBLAS makes the logits, and one chain reduces them. If the chain has their gradient too, a second one
makes that in the logits' own buffer, and cuBLAS multiplies it. A last chain computes the results from all of this.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..graph import expr
from ..graph.chain import Chain, Store, topological
from ..graph.expr import Expr, Size
from ..graph.nodes import Buffer, Cat, Detach, Node, Permute, Product, Reshape, Slice, buffer, reshape
from ..steps.casts import cast, convert, wide
from ..tracing import logits
from ..tracing.logits import Chunk, Logits, NotByRowsError, crosses_rows, rows_of
from .plan import linear
from .runner import Runner

CHUNK_BYTES = 640 * 2**20  # Of a chunk's logits. Its products need about 2,000 rows to reach cuBLAS's speed.
GRADIENT_SHARE = 0.5  # They may also take this share of a weight's fp32 gradient, as the backward's result will.
ROW_UNIT = 256  # Chunks are multiples of cuBLAS's tiles.
FEW_ROWS = 16  # Up to this many, the product is thin, and the chain runs whole.


def runner_for(chain: Chain, names: dict[Expr, str]) -> Runner:
    try:
        return Chunked(chain, names, found) if (found := logits.find(chain)) else Runner(chain, names)
    except NotByRowsError:
        return Runner(chain, names)


def is_chunked(chain: Chain) -> bool:
    return isinstance(runner_for(chain, {}), Chunked)


def accumulate(total: Tensor, a: Tensor, b: Tensor, *, is_first: bool) -> None:
    """``total += a @ b`` in fp32, so that the error doesn't grow with the number of chunks."""
    options: Any = {} if a.dtype == total.dtype else {"out_dtype": total.dtype}
    torch.addmm(total, a, b, **options, beta=int(not is_first), out=total)


class _Call:
    """The tensors and sizes of one call. A dry one only compiles."""

    def __init__(self, chain: Chain, tensors: Sequence[Tensor], values: Sequence[Any], *, is_dry: bool) -> None:
        self.tensors: dict[Node, Tensor] = dict(zip(chain.inputs, tensors))
        self.values, self.is_dry, self._like = dict(zip(chain.symbols, values)), is_dry, tensors[0]

    def allocate(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.tensors[node] = self._like.new_empty(expr.substitute(node.shape, self.values), dtype=node.dtype)

    def run(self, runner: Runner) -> None:
        chain = runner.chain
        operands = [self.tensors[node] for node in chain.inputs], [self.values[symbol] for symbol in chain.symbols]
        if chain.stores and self.is_dry:
            runner.prepare(*operands)
            self.allocate(chain.outputs)
        elif chain.stores:
            self.tensors.update(zip(chain.outputs, runner(*operands)))

    def view(self, node: Node) -> Tensor:
        if node in self.tensors:
            return self.tensors[node]
        source = self.view(node.operands[0])
        return (
            source.permute(node.axes)
            if isinstance(node, Permute)
            else source.reshape(expr.substitute(node.shape, self.values))
        )


class Chunked(Runner):
    def __init__(self, chain: Chain, names: dict[Expr, str], found: Logits) -> None:
        super().__init__(chain, names)
        # Each end has a buffer for all rows. A sum over them builds up in fp32.
        self.kept = {x: buffer("kept", x.shape, wide(x.dtype) if crosses_rows(x) else x.dtype) for x in found.ends}
        self._operands: dict[Node, Buffer] = {}  # Those of the products that must be computed first.
        self._loops = [_Loop(self, found, rows) for rows in dict.fromkeys(map(rows_of, found.products))]
        stores = [Store(target, node) for node, target in self._operands.items()]
        self._first = self.part("_operands", stores, self._operands.values())
        self._results: dict[Node, Node] = {}  # The outputs that are such buffers themselves.
        self._last = self._from_ends()

    def _from_ends(self) -> Runner:
        chain = self.chain
        nodes = topological((x.value for x in chain.stores), lambda node: () if node in self.kept else node.operands)
        new = {node: cast(kept, node.dtype) for node, kept in self.kept.items()}
        for node in nodes:
            new[node] = new.get(node) or (
                replace(node, operands=tuple(new[x] for x in node.operands)) if node.operands else node
            )
        for store in chain.stores:
            source = store.value.operands[0] if convert.made(store.value) else store.value
            is_plain = isinstance(store.target, Buffer) and store.target.order == tuple(range(store.target.ndim))
            if is_plain and (kept := self.kept.get(source)) and kept.dtype == store.target.dtype:
                self._results |= {} if kept in self._results.values() else {store.target: kept}
        stores = [Store(x.target, new[x.value]) for x in chain.stores if x.target not in self._results]
        return self.part("", stores, [node for node in chain.outputs if node not in self._results])

    def part(
        self, suffix: str, stores: Sequence[Store], outputs: Iterable[Buffer] = (), symbols: Sequence[Expr] = ()
    ) -> Runner:
        outputs = tuple(outputs)
        nodes = topological(node for store in stores for node in (store.value, store.target))
        inputs = tuple(node for node in nodes if isinstance(node, Buffer) and node not in outputs) or self.chain.inputs
        chain = Chain(self.chain.name + suffix, (*self.chain.symbols, *symbols), inputs, outputs, tuple(stores))
        return Runner(chain, self.names)

    def operand(self, node: Node) -> Node:
        """The same value as a view of a tensor that is there before the first chunk."""
        if isinstance(node, Reshape | Permute | Detach):
            return replace(node, operands=(self.operand(node.operands[0]),))
        return (
            node
            if isinstance(node, Buffer)
            else self._operands.setdefault(node, buffer("operand", node.shape, node.dtype))
        )

    def __call__(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> tuple[Tensor, ...]:
        call = _Call(self.chain, tensors, values, is_dry=False)
        if any(expr.substitute(loop.rows, call.values) <= FEW_ROWS for loop in self._loops):
            return super().__call__(tensors, values)
        return self._run(call)

    def warm_up(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> None:
        self._run(_Call(self.chain, tensors, values, is_dry=True))

    def _run(self, call: _Call) -> tuple[Tensor, ...]:
        call.run(self._first)
        call.allocate(self.kept.values())
        for loop in self._loops:
            loop.run(call)
        call.run(self._last)
        return tuple(call.tensors[self._results.get(node, node)] for node in self.chain.outputs)


class _Loop:
    """For the products that have the same rows."""

    def __init__(self, whole: Chunked, found: Logits, rows: Size) -> None:
        self.rows, self._kept = rows, whole.kept
        taken = max((symbol.args[0] for symbol in whole.chain.symbols), default=0)
        symbols = self._start, self._count = Expr("int", (taken + 1,)), Expr("int", (taken + 2,))
        products = [product for product in found.products if rows_of(product) == rows]
        ends = [end for end in found.ends if not set(products).isdisjoint(topological([end]))]
        self._buffers = [buffer("logits", (self._count, x.shape[-1]), x.dtype) for x in products]
        self._products = [
            (target, whole.operand(reshape(x, (rows, x.shape[-1]))), list(map(whole.operand, others)))
            for target, (x, *others) in zip(self._buffers, (product.operands for product in products))
        ]
        chunk_of = functools.partial(Chunk, logits.spellings(rows, whole.chain.nodes()), *symbols, found.dependent)
        given: dict[Node, Node] = dict(zip(products, self._buffers))

        # The first chain stores the ends that are a few values for each row.
        chunk, by_row = chunk_of(given), [x for x in ends if not (isinstance(x, Product) or crosses_rows(x))]
        reduced = {end: chunk.part(self._kept[end]) for end in by_row}
        self._reduce = whole.part("_rows", [Store(target, chunk(end)) for end, target in reduced.items()], (), symbols)

        # The second reads those. It stores the logits' gradients, and the chunk's share of each sum over all rows.
        chunk, sources = chunk_of(given | reduced), {x: _multiplied_by(x) for x in ends if isinstance(x, Product)}
        gradients = self._buffers_for(list(dict.fromkeys(sources.values())), found)
        self._multiplied = [(end, gradients[x], whole.operand(end.operands[1])) for end, x in sources.items()]
        sums = {end: chunk.summed(end) for end in ends if end not in sources and end not in reduced}
        self._shares = {end: buffer("share", value.shape, value.dtype) for end, value in sums.items()}
        stores = [Store(target, reshape(chunk(source), target.shape)) for source, target in gradients.items()]
        stores += [Store(self._shares[end], value) for end, value in sums.items()]
        self._differentiate = whole.part("_gradient", stores, self._shares.values(), symbols)

    def _buffers_for(self, gradients: Sequence[Node], found: Logits) -> dict[Node, Buffer]:
        """Each overwrites some logits, unless a column is computed from other columns."""
        moves_columns = any(
            isinstance(x, Slice | Cat | Permute) for x in found.wide.intersection(topological(gradients))
        )
        free, chosen = [] if moves_columns else list(self._buffers), {}
        for node in gradients:
            if alike := [x for x in free if (x.shape[-1], x.dtype) == (node.shape[-1], node.dtype)]:
                chosen[node] = free.pop(free.index(alike[0]))
            else:
                chosen[node] = buffer("gradient", (self._count, node.shape[-1]), node.dtype)
                self._buffers.append(chosen[node])
        return chosen

    def run(self, call: _Call) -> None:
        rows = expr.substitute(self.rows, call.values)
        row_bytes = sum(expr.substitute(node.shape[-1], call.values) * node.dtype.itemsize for node in self._buffers)
        totals = sum(call.tensors[self._kept[end]].nbytes for end, *_ in self._multiplied if crosses_rows(end))
        most = max(max(CHUNK_BYTES, int(GRADIENT_SHARE * totals)) // row_bytes // ROW_UNIT, 1) * ROW_UNIT
        size = min(math.ceil(rows / max(math.ceil(rows / most), 1) / ROW_UNIT) * ROW_UNIT, rows)
        call.values[self._count] = size
        call.allocate(self._buffers)
        memory = [call.tensors[node] for node in self._buffers]
        products = [(target, call.view(x), list(map(call.view, others))) for target, x, others in self._products]
        multiplied = [(end, gradient, call.view(other)) for end, gradient, other in self._multiplied]
        for start in [0] if call.is_dry else range(0, rows, size):
            count = min(size, rows - start)
            call.values |= {self._start: start, self._count: count}
            call.tensors.update(zip(self._buffers, (each[:count] for each in memory)))
            for target, x, others in () if call.is_dry else products:
                linear(call.tensors[target], x[start : start + count], *others)
            call.run(self._reduce)
            call.run(self._differentiate)
            if not call.is_dry:
                self._multiply(call, multiplied, slice(start, start + count))
        for node in self._buffers:
            del call.tensors[node]

    def _multiply(self, call: _Call, multiplied: Sequence[tuple[Node, Buffer, Tensor]], rows: slice) -> None:
        for end, gradient, other in multiplied:
            result = call.tensors[self._kept[end]]
            if crosses_rows(end):
                accumulate(result, call.tensors[gradient].T, other.T[rows], is_first=not rows.start)
            else:
                linear(result.view(-1, result.shape[-1])[rows], call.tensors[gradient], other)
        for end, share in self._shares.items():
            total = call.tensors[self._kept[end]]
            (total.add_ if rows.start else total.copy_)(call.tensors[share].view(total.shape))


def _multiplied_by(end: Node) -> Node:
    """The gradient of the logits that this product reads, before it is transposed or its rows are flattened."""
    source = end.operands[0].operands[0] if crosses_rows(end) else end.operands[0]
    is_flattened = isinstance(source, Reshape) and source.shape[-1] == source.operands[0].shape[-1]
    return source.operands[0] if is_flattened else source

"""A chain's backward is another chain. It recomputes what it needs, and rounds gradients only to store them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from ..graph import expr, strides
from ..graph.chain import Chain, Store, after_row_sums, base, rewrite, sums_rows, topological
from ..graph.expr import Order
from ..graph.nodes import (
    Buffer,
    Detach,
    Gather,
    Node,
    Permute,
    Pointwise,
    Product,
    Reduction,
    Reshape,
    Slice,
    View,
    buffer,
)
from ..steps import gradients
from ..steps.arithmetic import add, equal, mul, where
from ..steps.casts import as_node, cast, convert, wide
from . import logits
from .trace import Trace


class Saving(NamedTuple):
    """How a chain's backward is kept safe from what the caller does after the forward."""

    reused: Collection[Node]  # The outputs that it may read in place of recomputing them.
    copied: frozenset[Node]  # The inputs of which it must keep a copy, if it reads them.
    observable: Collection[Node]  # The outputs whose gradients the caller can observe.
    longest_row: int  # That it reduces again. Of a longer one, it reads the forward's results.
    aliased: Collection[Node] = ()  # The inputs that it keeps under another name, as the caller may assign `.data`.

    @staticmethod
    def of_chain(chain: Chain, longest_row: int) -> Saving:
        """For a chain without its function. Like any operator, it keeps its operands."""
        return Saving(_worth_reading(chain), frozenset(), chain.outputs, longest_row)

    @staticmethod
    def of_trace(traced: Trace, longest_row: int, private: Collection[Node] | None = None) -> Saving:
        """A caller may change any tensor that eager PyTorch wouldn't have kept, unless it is `private` to a graph.

        Copying an activation would cost as much as the chain, so autograd's check of its version guards it instead.
        In a graph, whose author never asked for a kernel, that goes only for those that eager PyTorch keeps in fp32.
        """
        chain, safe = traced.chain, {*traced.saved, *(private or ())}
        rows = max((_rows(node) for node in (*chain.inputs, *chain.outputs)), key=len, default=())
        tracked = [x.node for x in traced.operands if x.tensor.requires_grad and not isinstance(x.tensor, Parameter)]
        activations = {node for node in tracked if rows and _rows(node) == rows}
        aliased = (activations if private is None else activations & traced.saved_as_copy) - safe
        safe |= aliased
        reused = [node for node in _worth_reading(chain) if node in safe or node in traced.saved_as_copy]
        return Saving(
            reused, frozenset(chain.inputs) - safe, set(chain.outputs).difference(private or ()), longest_row, aliased
        )


def parts_read(chain: Chain, tables: Collection[Node]) -> list[Node]:
    """For each of these inputs that the chain only slices or indexes, the parts that it takes."""
    users: dict[Node, list[Node]] = {}
    for node in chain.nodes():
        for operand in node.operands:
            users.setdefault(operand, []).append(node)

    def parts(node: Node) -> list[Node] | None:
        found: list[Node] = []
        for user in users.get(node, ()):
            is_look_up = isinstance(user, Gather) and user.operands[0] is node
            if is_look_up or (isinstance(user, Slice) and _rows(user) != _rows(node)):
                found.append(user)
            elif isinstance(user, Reshape | Permute | Detach) and (inner := parts(user)):
                found += inner
            else:
                return None
        return found

    return [part for table in chain.inputs if table in tables for part in parts(table) or ()]


def worth_saving(
    chain: Chain, wanted: Sequence[Buffer], given: Sequence[Buffer], longest_row: int, *, is_chunked: bool
) -> list[Node]:
    """The forward's values that a backward should read back.

    These are products, sums across rows and the tables made of them, and long reductions if that saves a pass. In
    place of logits, they are what those come down to.
    """

    def size(node: Node) -> expr.Size:
        return expr.product(*(node.operands[0].shape[a] for a in node.axes)) if isinstance(node, Reduction) else 0

    def is_long(node: Node) -> bool:
        return isinstance(count := size(node), int) and count > longest_row

    def is_costly(node: Node) -> bool:
        return node in kept or sums_rows(node) or (isinstance(node, Product) and node not in huge)

    def passes(saved: Collection[Any]) -> int:
        depths: dict[Node, int] = {}
        for node in nodes:
            before = max((depths[operand] for operand in node.operands), default=0)
            depths[node] = 0 if _identity(node) in saved else before + is_long(node)
        return max(depths.values())

    chunked = logits.find(chain) if is_chunked else None
    huge, ends = (chunked.products, chunked.ends) if chunked else ([], [])
    kept = {*ends, *after_row_sums(chain.nodes())[1]}
    found = {_identity(node): node for node in chain.nodes() if is_long(node) or is_costly(node)}
    nodes = backward(chain, wanted, dict.fromkeys(given), ())[0].nodes() if found else []
    used = found.keys() & map(_identity, nodes)
    saves_pass = bool(used) and passes(used) < passes(())
    return [node for key, node in found.items() if key in used and (saves_pass or is_costly(node))]


def for_a_gradient_of_one(chain: Chain, wanted: Sequence[Buffer], loss: Buffer) -> dict[Buffer, Node]:
    """The gradients of the inputs `wanted`, as values of the forward. That of a weight stays in fp32."""
    derived, _, reached = backward(chain, wanted, {loss: None}, ())
    new = rewrite(derived.nodes(), lambda old, node: as_node(1, loss.dtype) if old is derived.inputs[0] else node)
    values = [as_node(1, loss.dtype), *(new[store.value] for store in derived.stores)]
    found = {source: values[position] for source, position in reached.items()}
    return {
        x: cast(y, wide(y.dtype)) if isinstance(y, Product) and logits.crosses_rows(y) else y for x, y in found.items()
    }


def scaled(chain: Chain, loss: Buffer, made: Mapping[Buffer, Buffer]) -> tuple[Chain, list[Buffer], dict[Buffer, int]]:
    """As `backward`, for a forward that has `made` each input's gradient for a gradient of one."""
    incoming, outputs = _gradient_buffer(loss, None), tuple(_gradient_buffer(x, x.order) for x in made)
    # An ignored target has no gradient, even if the loss is then divided by a count of 0.
    widened = (cast(x, wide(x.dtype)) for x in made.values())
    products = (where(equal(x, 0), x, mul(x, cast(incoming, x.dtype))) for x in widened)
    stores = tuple(Store(output, cast(value, output.dtype)) for output, value in zip(outputs, products))
    result = Chain(f"{chain.name}_backward", chain.symbols, (incoming, *made.values()), outputs, stores)
    return result, list(made.values()), {source: position for position, source in enumerate(made, 1)}


def dependents(chain: Chain, inputs: Collection[Node]) -> set[Node]:
    """The nodes through which a gradient can reach `inputs`."""
    found = set(inputs)
    for node in chain.nodes():
        if node.dtype.is_floating_point and not isinstance(node, Detach) and not found.isdisjoint(node.operands):
            found.add(node)
    return found | {store.target for store in chain.stores if store.value in found}


def fed_results(
    chain: Chain, active: Collection[Node], observable: Collection[Node]
) -> Iterator[tuple[list[Node], list[Node]]]:
    """The outputs that are computed from `observable` ones, by depth, each group with the buffers that feed it."""
    values: dict[Node, Node] = {store.target: store.value for store in chain.stores if store.target in chain.outputs}
    stops = {value: output for output, value in values.items() if output in observable and output in active}

    def sources(output: Node) -> list[Node]:
        root = values[output]
        cone = topological([root], lambda x: () if x not in active or (x in stops and x is not root) else x.operands)
        return [
            stops.get(x, x) for x in cone if x in active and x is not root and (x in stops or isinstance(x, Buffer))
        ]

    @functools.cache
    def depth(output: Node) -> int:
        return max((depth(source) + 1 for source in sources(output) if source in values), default=0)

    tracked = [output for output in values if output in active]
    for level in sorted({depth(output) for output in tracked} - {0}):
        group = [output for output in tracked if depth(output) == level]
        yield group, list(dict.fromkeys(source for output in group for source in sources(output)))


def backward(
    chain: Chain, wanted: Sequence[Buffer], given: Mapping[Buffer, Order | None], saved: Collection[Node]
) -> tuple[Chain, list[Buffer], dict[Buffer, int]]:
    """The chain from the gradients of the outputs `given`, with their layouts, to those of the buffers `wanted`.

    A gradient stops at an output that is wanted. The chain may read the outputs in `saved`. Returns the chain, the
    forward buffers that it takes after the gradients, and for each buffer that it reaches, the position of its gradient
    among the given gradients and then the outputs. Two may share one.
    """
    incoming = [_gradient_buffer(output, order) for output, order in given.items()]
    values = {store.target: store.value for store in chain.stores}
    ends = {values[node] if node in chain.outputs else node: node for node in wanted}
    pending: dict[Node, list[Node]] = {}
    widened = [cast(gradient, wide(gradient.dtype)) for gradient in incoming]
    for output, gradient in zip(given, widened):
        pending.setdefault(values[output], []).append(gradient)
    active, reached, stores = dependents(chain, ends), {}, dict[Any, Store]()
    labels: dict[Node, str] = {}
    for node in reversed(chain.nodes()):
        if node not in pending or node not in active:
            continue
        gradient = functools.reduce(add, pending[node])
        if node in ends and gradient in widened and incoming[widened.index(gradient)].dtype == node.dtype:
            reached[ends[node]] = widened.index(gradient)  # As a residual's gradient is: it needs no copy.
        elif node in ends:
            order = _gradient_order(ends[node], gradient, incoming)
            key = (gradient, node.dtype, order)
            stores.setdefault(key, Store(_gradient_buffer(ends[node], order), _narrowed(gradient, node.dtype)))
            reached[ends[node]] = len(incoming) + list(stores).index(key)
        else:
            labels |= {gradient: f"d_{node.label}"} if node.label and isinstance(gradient, Pointwise) else {}
            for operand, part in zip(node.operands, gradients(node, gradient)):
                if part is not None:
                    pending.setdefault(operand, []).append(part)
    outputs = tuple(base(store.target) for store in stores.values())
    result = Chain(f"{chain.name}_backward", chain.symbols, (), outputs, tuple(stores.values()))
    stored = {_identity(values[output]): output for output in saved}

    def finished(old: Node, node: Node) -> Node:
        return stored.get(_identity(old)) or (replace(node, label=labels[old]) if old in labels else node)

    result = result.mapped(rewrite(result.nodes(), finished))
    used = set(result.nodes())
    read = [node for node in (*chain.inputs, *chain.outputs) if node in used]
    return replace(result, inputs=(*incoming, *read)), read, reached


def _narrowed(gradient: Node, dtype: torch.dtype) -> Node:
    """cuBLAS can then write a product straight to its place."""
    is_widened = convert.made(gradient) and isinstance(gradient.operands[0], Product)
    return cast(gradient.operands[0] if is_widened else gradient, dtype)


def _identity(node: Node) -> Any:
    """A gradient's formula may ask for a result of a forward's reduction anew."""
    return (node.key, node.operands) if isinstance(node, Reduction) else node


def _gradient_order(source: Buffer, gradient: Node, incoming: Sequence[Buffer]) -> Order:
    """As in PyTorch's formulas, an activation's gradient is laid out like the gradient that it comes from."""
    orders: dict[Node, Order] = {node: node.order for node in incoming if _rows(node) == _rows(source)}
    for node in topological([gradient]):
        if (first := next((operand for operand in node.operands if operand in orders), None)) is not None:
            found = strides.of_view(node, strides.dense(first.shape, orders[first])) if isinstance(node, View) else None
            is_pointwise = not isinstance(node, View | Product) and node.ndim == first.ndim
            orders[node] = found.order if found else orders[first] if is_pointwise else tuple(range(node.ndim))
    own, order = source.order, orders.get(gradient)
    return order if order and order[-1] == own[-1] else own  # Stores along another axis would be slow.


def _rows(node: Node) -> tuple[expr.Expr, ...]:
    """The sizes that count its rows."""
    return expr.factors(expr.product(*node.shape))[1]


def _worth_reading(chain: Chain) -> list[Node]:
    """The outputs that cost fewer bytes to read than to recompute, such as a residual sum."""

    def row_bytes(node: Node) -> int:
        return expr.factors(expr.product(*node.shape))[0] * node.dtype.itemsize

    worth = list[Node]()
    for store in chain.stores:
        sources = [node for node in topological([store.value]) if isinstance(node, Buffer)]
        streamed = [node for node in sources if _rows(node) == _rows(store.target)]
        if store.target in chain.outputs and row_bytes(store.target) < sum(map(row_bytes, streamed)):
            worth.append(store.target)
    return worth


def _gradient_buffer(node: Buffer, order: Order | None) -> Buffer:
    return buffer(f"d_{node.name}", node.shape, node.dtype, order)

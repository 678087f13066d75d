"""A chain's backward is another chain. It recomputes what it needs, and rounds gradients only to store them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ..graph import expr
from ..graph.chain import Chain, Node, Store, UnsupportedError, buffer, rewrite, topological
from ..steps import STEPS
from ..steps.arithmetic import add
from ..steps.casts import cast, wide


def dependents(chain: Chain, inputs: Collection[Node]) -> set[Node]:
    """The nodes through which a gradient can reach `inputs`."""
    found = set(inputs)
    for node in chain.nodes():
        if node.dtype.is_floating_point and node.op != "detach" and not found.isdisjoint(node.operands):
            found.add(node)
    return found | {store.target for store in chain.stores if store.value in found}


def backward(
    chain: Chain, wanted: Sequence[Node], given: Sequence[Node], saved: Collection[Node]
) -> tuple[Chain, list[Node], dict[Node, int]]:
    """The chain from the gradients of the outputs `given` to those of the inputs `wanted`.

    It may read the outputs in `saved`. Returns the chain, the forward buffers that it takes after the gradients,
    and for each input that it reaches, the place of its gradient among the given gradients and then the outputs.
    Two may share one.
    """
    incoming = [_gradient_buffer(output) for output in given]
    values = {store.target: store.value for store in chain.stores}
    pending: dict[Node, list[Node]] = {}
    widened = [cast(gradient, wide(gradient.dtype)) for gradient in incoming]
    for output, gradient in zip(given, widened):
        pending.setdefault(values[output], []).append(gradient)
    active, reached, stores = dependents(chain, wanted), {}, dict[Any, Store]()
    for node in reversed(chain.nodes()):
        if node not in pending or node not in active:
            continue
        gradient = functools.reduce(add, pending[node])
        if node.op == "buffer" and gradient in widened and incoming[widened.index(gradient)].dtype == node.dtype:
            reached[node] = widened.index(gradient)  # As a residual's gradient is: it needs no copy.
            continue
        if node.op == "buffer":
            key = (gradient, node.dtype, node.attrs[1])
            stores.setdefault(key, Store(_gradient_buffer(node), cast(gradient, node.dtype)))
            reached[node] = len(incoming) + list(stores).index(key)
            continue
        if (rule := STEPS[node.op].gradient) is None:
            raise UnsupportedError(f"{node.op} has no gradient")
        for operand, part in zip(node.operands, rule(gradient, node, *node.operands)):
            if part is not None:
                pending.setdefault(operand, []).append(part)
    outputs = tuple(store.target for store in stores.values())
    result = Chain(f"{chain.name}_backward", chain.symbols, (), outputs, tuple(stores.values()))
    stored = {values[output]: output for output in saved}
    result = result.mapped(rewrite(result.nodes(), lambda old, node: stored.get(old, node)))
    used = set(result.nodes())
    read = [node for node in (*chain.inputs, *chain.outputs) if node in used]
    return replace(result, inputs=(*incoming, *read)), read, reached


def worth_saving(chain: Chain) -> list[Node]:
    """The outputs that cost fewer bytes to read than to recompute, such as a residual sum."""

    def row_bytes(node: Node) -> int:
        return expr.factors(expr.product(*node.shape))[0] * node.dtype.itemsize

    worth = []
    for store in chain.stores:
        rows = expr.factors(expr.product(*store.target.shape))[1]
        sources = [node for node in topological([store.value]) if node.op == "buffer"]
        streamed = [node for node in sources if expr.factors(expr.product(*node.shape))[1] == rows]
        if store.target in chain.outputs and row_bytes(store.target) < sum(map(row_bytes, streamed)):
            worth.append(store.target)
    return worth


def _gradient_buffer(node: Node) -> Node:
    name, order = node.attrs
    return buffer(f"d_{name}", node.shape, node.dtype, order)

"""A group of a graph's operations as a fused function."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..graph import expr
from ..graph.code import execute
from ..graph.errors import UnsupportedError
from ..graph.nodes import Buffer, Node
from ..graph.tree import leaves, tensors_in
from ..internals.dynamo import value_of
from ..kernel import layout
from ..runtime.fuse import Fused, caller
from ..runtime.routes import Prepared, differentiable, start_compiling
from ..runtime.runner import Runner
from ..steps.registry import varargs
from ..steps.views import static_axis
from ..tracing.arguments import example_value
from ..tracing.trace import Trace, trace
from .cutting import Group
from .report import Record
from .roles import Operation, example, is_product, name_of, storages_of, symbol_of

PLANS = 8  # One serves all leading sizes. A subgraph that needs more has a width that keeps changing.
SHORT_AXIS = 16
LARGE_MASK = 2**16  # Elements. Fusing the work on fewer integers isn't worth a kernel's compilation.


class Source:
    """The group as Python. Its arguments are the `tensors`, then a tuple of the `numbers` if there are any."""

    def __init__(self, group: Group, operations: dict[fx.Node, Operation], visible: set[Any]) -> None:
        self.tensors = [node for node in group.inputs if tensors_in(value_of(node))]
        # For each tensor that it takes or returns, whether only the graph can see it.
        self.private = [
            [visible.isdisjoint(storages_of(node)) for node in nodes for _ in tensors_in(value_of(node))]
            for nodes in (self.tensors, group.outputs)
        ]
        graph, values = fx.Graph(), dict[fx.Node, Any]()
        axes: dict[Any, tuple[fx.Node, int]] = {}
        for count, node in enumerate(self.tensors):
            values[node] = graph.placeholder(f"x{count}")
            for axis, size in enumerate(getattr(value_of(node), "shape", ())):
                axes.setdefault(symbol_of(size), (values[node], axis))
                # Left open, a 1 could grow against a 1 that the model has spelled out, and a product can't broadcast.
                if symbol_of(size) == 1 and any(map(is_product, group.rows)):
                    graph.call_function(static_axis, (values[node], axis))
        # A size is read from a tensor where it can be, so that the trace knows the two for the same.
        others = [node for node in group.inputs if node not in values]
        self.numbers = [node for node in others if symbol_of(value_of(node)) not in axes]
        given = graph.placeholder("numbers") if self.numbers else None
        for node in others:
            if node in self.numbers:
                values[node] = graph.call_function(operator.getitem, (given, self.numbers.index(node)))
            else:
                values[node] = graph.call_method("size", axes[symbol_of(value_of(node))])
        for node in group.nodes:
            if group.fed and node is group.fed.start:
                values[group.fed.argument] = values[group.fed.result]
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if operations[node].updates:  # Later readers take this node for the tensor, so a copy can stand in.
                args = (graph.call_method("clone", args[:1]), *args[1:])
            if _keeps_batch(node):  # Spelled out, each batch size would need a function of its own.
                batch, (_, *rest) = graph.call_method("size", (args[0], 0)), varargs(args[1:])
                args = (args[0], batch, *rest)
            result = graph.create_node(node.op, node.target, args, kwargs)
            values[node] = args[0] if operations[node].updates else result
        graph.output(tuple(values[node] for node in group.outputs))
        code = graph.python_code("self")
        words = [name_of(node).strip("_") for node in group.rows]
        self.words, self.name = " ".join(words), "_".join(list(dict.fromkeys(words))[:6])
        self.text, self._globals = re.sub(r"def forward\(self,? ?", "def subgraph(", code.src), code.globals

    def function(self) -> Callable[..., Any]:
        function = execute(self.text, self._globals | {"__name__": "captured"}, keep_source=True)["subgraph"]
        function.__name__ = self.name
        return function

    def arguments(self, lookup: Callable[[fx.Node], Any]) -> list[Any]:
        return [*map(lookup, self.tensors), *([tuple(map(lookup, self.numbers))] if self.numbers else [])]


class TokenSizes:
    """Which of a graph's open sizes count tokens. Dynamo leaves others open too, such as widths."""

    def __init__(self, graph: fx.Graph) -> None:
        inputs = tensors_in([value_of(node) for node in graph.find_nodes(op="placeholder")])
        sizes = [size for x in inputs for size in x.shape]
        leading = _symbols(size for x in inputs if not isinstance(x, nn.Parameter) for size in x.shape[:-1])
        indices = (x for x in inputs if not (x.is_floating_point() or x.is_complex()))
        short = _symbols(size for size in sizes if example_value(size) <= SHORT_AXIS)
        self._long = (leading | _symbols(size for x in indices for size in x.shape)) - short
        self._short = leading & short

    def will_vary(self, size: Any, *, is_last: bool) -> bool:
        """A short axis is taken for part of the model, unless it counts rows in an input and columns here."""
        return bool(_symbols([size]) & self._long) or (is_last and symbol_of(size) in self._short)


def _symbols(sizes: Iterable[Any]) -> set[Any]:
    return {symbol for size in sizes for symbol in getattr(symbol_of(size), "free_symbols", ())}


class Subgraph(Fused):
    """A fused function that leaves to PyTorch the calls that it can't take, and says so in the record."""

    def __init__(self, source: Source, record: Record) -> None:
        super().__init__(source.function())
        self.call, self.record, self.label = caller(self), record, source.words
        self._plans_left, self._private = PLANS, source.private

    def private_buffers(self, traced: Trace) -> Collection[Node]:
        inputs, outputs = traced.chain.inputs, leaves(traced.result)
        if len(inputs) != len(self._private[0]):  # Some aren't buffers, such as scalars on the host.
            return ()
        return [node for pair in zip((inputs, outputs), self._private) for node, is_private in zip(*pair) if is_private]

    def prepare(self, *call: Any, **options: Any) -> Prepared | None:
        reason = f"it has met {PLANS} kinds of operands, and each would compile anew"
        try:
            if self._plans_left:
                prepared = super().prepare(*call, **options)
                self._plans_left -= prepared is not None
                return prepared
        except UnsupportedError as error:
            self._plans_left, reason = 0, str(error)
        self.record.declined.setdefault(self.label, reason)
        return None

    def dry_run(self, source: Source, group: Group, tokens: TokenSizes) -> None:
        """Raise unless it suits a kernel, and start to compile that."""
        results = tensors_in([value_of(node) for node in group.outputs])
        device, args = results[0].device, source.arguments(lambda node: example(value_of(node)))
        is_large = any(example(result).numel() >= LARGE_MASK or result.dtype == torch.int8 for result in results)
        if not source.tensors or not (is_large or any(result.is_floating_point() for result in results)):
            raise UnsupportedError("it works on a few masks or positions, or makes a constant")
        with torch.set_grad_enabled(any(result.requires_grad for result in results)):
            traced = trace(self.function, args, {}, device)
            tracked = differentiable(traced, partial(Runner, names=traced.names), self.private_buffers(traced))
        fakes = tensors_in([value_of(node) for node in source.tensors])
        for operand, fake in zip(traced.operands, fakes):
            for axis, (size, found) in enumerate(zip(operand.node.shape, fake.shape)):
                if isinstance(size, int) and tokens.will_vary(found, is_last=axis == fake.ndim - 1):
                    raise UnsupportedError("its rows are as long as a sequence, so each length would compile; try sdpa")
        is_free = [x.meta.get("takes_any_layout") for x in group.outputs for _ in tensors_in(value_of(x))]
        pairs = zip(leaves(traced.result), results, is_free)
        if not all(
            _lies_alike(node, fake, traced) or (free and node in traced.chain.outputs) for node, fake, free in pairs
        ):
            raise UnsupportedError("its result would lie in memory otherwise than PyTorch's")
        if tracked and tracked.gradients.refusals:
            raise UnsupportedError(next(iter(tracked.gradients.refusals.values())))
        start_compiling(traced, tracked)


def _keeps_batch(node: fx.Node) -> bool:
    """Whether it reshapes or expands a tensor, and gives its first size again as a number."""
    if (
        node.op != "call_method"
        or node.target not in ("view", "reshape", "expand")
        or not (wanted := varargs(node.args[1:]))
    ):
        return False
    own = value_of(node.all_input_nodes[0]).shape[:1]
    return isinstance(wanted[0], int) and wanted[0] > 1 and list(map(symbol_of, own)) == [wanted[0]]


def _lies_alike(node: Node, fake: Tensor, traced: Trace) -> bool:
    """The code after a subgraph may view its result in ways that only PyTorch's strides allow."""
    if not isinstance(node, Buffer) or node not in traced.chain.outputs:
        return node in traced.chain.written
    strides = expr.substitute(layout.of_buffer(node).strides, traced.values)
    axes = zip(map(example_value, fake.shape), map(example_value, fake.stride()), strides)
    return all(size <= 1 or theirs == ours for size, theirs, ours in axes)

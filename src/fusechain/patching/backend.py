"""A Dynamo backend: rebuild each graph with a fused function for each group, and leave the rest as it is."""

from __future__ import annotations

import operator
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.utils.checkpoint import checkpoint

from ..graph.errors import UnsupportedError
from ..graph.tree import tensors_in
from ..internals import dynamo, pytorch
from ..internals.dynamo import value_of
from ..kernel.launch import driver
from ..runtime.compiled import arguments_of, fused_function_of
from . import convolutions, cutting, handover, masks, quantized, tidying
from .cutting import Group
from .report import COMPILED, ONE_KERNEL, Entry, Record, Report
from .roles import (
    Operation,
    Role,
    bytes_moved,
    changed_by,
    classify,
    is_product,
    name_of,
    origin_of,
    places_of,
    storages_of,
)
from .subgraphs import Source, Subgraph, TokenSizes
from .watching import WATCHER

UNROLLED = 4  # The most different chains that one line of a model may start. More come from a loop over sizes.

Subgraphs = dict[Any, Subgraph | str]  # Equal groups share one, or the reason why there is none.


class Backend:
    def __init__(self, report: Report, *, is_one_step: bool = False) -> None:
        """If `is_one_step`, all its graphs are of the same step, at other sizes, and they share their subgraphs."""
        self.report = report
        self._shared: Subgraphs | None = {} if is_one_step else None

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        forward, record = self.rewrite(module)

        def run(*args: Any) -> Any:
            record.runs += 1
            return forward(*args)

        return run

    def rewrite(self, module: fx.GraphModule) -> tuple[Callable[..., Any], Record]:
        forward = _fused(module, record := Record(), self._shared)
        self.report.records.append(record)
        return forward, record


def _fused(module: fx.GraphModule, record: Record, shared: Subgraphs | None = None) -> Callable[..., Any]:
    rewritten, watcher = _Rewriter(module, record, shared).rewritten(), WATCHER.get
    forward = _leaving_modes(rewritten)
    return lambda *args: _Watched(rewritten).run(*args) if watcher() else forward(*args)


def _leaving_modes(module: fx.GraphModule) -> Callable[..., Any]:
    """In a graph, `with torch.no_grad()` and the like are two calls. An error between them mustn't skip the second."""
    switches: list[Any] = []
    for node in module.graph.nodes:
        if node.meta.get("is_switch") and all(other in switches for other in node.all_input_nodes):
            switches.append(node)
    forward = module.forward

    def run(*args: Any) -> Any:
        try:
            return forward(*args)
        except BaseException:
            done = dict(sys.exc_info()[2].tb_next.tb_frame.f_locals)  # type: ignore[union-attr]
            for node in (node for node in switches if node.name not in done):
                given, named = fx.node.map_arg((node.args, node.kwargs), lambda other: done[other.name])
                done[node.name] = node.target(*given, **named)
            raise

    return run if switches else forward


class _Watched(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        self.extra_traceback = False
        watch, (args, _) = WATCHER.get(), self.fetch_args_kwargs_from_env(node)
        if watch and "chain" in node.meta:
            watch(node.meta["chain"], node.target, args, {})  # type: ignore[arg-type]
        elif watch and (function := fused_function_of(node)):
            watch(f"{function.__name__} ({places_of(node)[-1]})", function, *arguments_of(args))
        return super().run_node(node)


def compile_backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """``torch.compile(model, backend="fusechain")``."""
    if not pytorch.CAN_FUSE:
        return module.forward
    dynamo.refuse_misread_backwards(module)
    run = Backend(COMPILED)(module, inputs)
    if all(entry.reason for record in COMPILED.records for entry in record.entries):
        COMPILED.warn()
    return run


class _Rewriter:
    def __init__(self, module: fx.GraphModule, record: Record, shared: Subgraphs | None) -> None:
        self.module, self.record = module, record
        tidying.drop_logging(module.graph)
        quantized.prepare(module.graph)
        tidying.name_sizes(module.graph)
        tidying.bind_replaced(module.graph)
        tidying.name_updated_parts(module.graph)
        convolutions.prepare(module.graph)
        masks.prepare(module.graph)
        self.operations = classify(module.graph)
        tidying.drop_unused(module.graph, self.operations)
        tidying.unite_storages(self.operations)
        tidying.redirect_updates(self.operations)
        tidying.pin_views(self.operations)
        convolutions.keep_sizes_open(self.operations)
        self.visible = tidying.visible_storages(self.operations)
        self.tokens = TokenSizes(module.graph)
        self._subgraphs, self._describe = ({}, _describe) if shared is None else (shared, _describe_any_size)
        self.fused: dict[Group, tuple[Source, Subgraph]] = {}
        self.refused: dict[Group, str] = {}
        while True:
            self.when = cutting.slots(self.operations)
            self._choose(cutting.groups(self.operations, self.when))
            refused = {node: reason for group, reason in self.refused.items() for node in group.rows}
            optional = [x for x in refused if self.operations[x].is_optional and not self.operations[x].updates]
            optional = [x for x in optional if name_of(x) not in ("gather", "topk")] or optional  # A router goes last.
            # Unfused, an operation in place changes its tensor for real, so the others must be cut around it.
            updates = [] if optional else [node for node in refused if self.operations[node].updates]
            for node in optional:
                is_row = not is_product(node)
                self.operations[node] = Operation(Role.FIXED, refused[node] * is_row, is_row)
            for node in updates:
                self.operations[node] = Operation(Role.BARRIER, refused[node], 1, updates=True)
            if not (optional or updates):
                break

    def _choose(self, groups: list[Group]) -> None:
        self.fused, self.refused, self.groups = {}, {}, groups
        sources = {group: Source(group, self.operations, self.visible) for group in groups}
        keys = {group: self._key(source) for group, source in sources.items()}
        starts = Counter(start for start, _ in {(_start(group), key) for group, key in keys.items()})
        for group, source in sources.items():
            reason = self._objection(group)
            if starts[_start(group)] > UNROLLED:
                reason = "it is in a loop whose sizes change, so each iteration would need a kernel"
            if isinstance(found := reason or self._subgraph(group, source, keys[group]), str):
                self.refused[group] = found
            else:
                self.fused[group] = source, found

    def _key(self, source: Source) -> Any:
        return source.text, repr([source.arguments(self._describe), source.private])

    def _subgraph(self, group: Group, source: Source, key: Any) -> Subgraph | str:
        if key not in self._subgraphs:
            self._subgraphs[key] = subgraph = Subgraph(source, self.record)
            try:
                subgraph.dry_run(source, group, self.tokens)
            except Exception as error:  # Whatever the tracer can't follow, PyTorch can run.
                self._subgraphs[key] = str(error) if isinstance(error, UnsupportedError) else repr(error)
        return self._subgraphs[key]

    def _with_handover(self) -> dict[Group, tuple[Callable[..., Any], list[Source]]]:
        """For a block's first and last groups, what to call instead, and whose arguments that takes."""
        ends = cutting.ends_of(self.operations, self.when, self.groups)
        if not ends or ends.first not in self.fused or self.refused.get(ends.last, ONE_KERNEL) != ONE_KERNEL:
            return {}
        sources = {group: Source(group, self.operations, self.visible) for group in ends}
        joined = self._subgraph(ends.joined, sources[ends.joined], self._key(sources[ends.joined]))
        if isinstance(joined, str):
            return {}
        calls = [self.fused[x][1].call if x in self.fused else sources[x].function() for x in (ends.first, ends.last)]
        *entries, both = (self._entry(group.rows, self.refused.get(group, "")) for group in ends)
        both = both._replace(where=f"{both.where}, into the next block")
        self.record.bytes[both] = self._bytes(ends.joined.rows)
        launches = map(handover.Launch, (*calls, joined.call), (*entries, both))
        made = handover.Handover(self.record, launches, ends, sources)
        return {ends.first: (made.take, [sources[ends.first]]), ends.last: (made.send, [*sources.values()])}

    def _objection(self, group: Group) -> str:
        results = tensors_in([value_of(node) for node in group.outputs])
        working = [node for node in group.rows if self.operations[node].launches or is_product(node)]
        if not results or not working or (len(working) == 1 and not self._gains_alone(working[0])):
            return ONE_KERNEL
        touched = {storage for node in (*group.inputs, *group.outputs) for storage in storages_of(node)}
        if any(result.requires_grad for result in results):
            for node, operation in self.operations.items():
                is_later = operation.role is Role.BARRIER and self.when[node] > self.when[group.rows[0]]
                if is_later and operation.launches and not touched.isdisjoint(changed_by(node)):
                    return "the backward would need a tensor that the model changes in place; make a new tensor there"
        return ""

    def _gains_alone(self, node: fx.Node) -> bool:
        """PyTorch's kernels reach copy speed only on contiguous operands of one shape, and without a reduction."""
        tensors = tensors_in([value_of(other) for other in (node, *node.all_input_nodes)])
        is_even = len({repr((x.shape, x.stride())) for x in tensors if x.ndim}) <= 1
        # In place, it would change a tensor that an earlier subgraph has saved for its backward.
        is_hazard = self.operations[node].updates and any(x.requires_grad for x in tensors)
        operation = self.operations[node]
        gains = is_product(node) if operation.is_optional else operation.reduces or not is_even
        return gains or is_hazard

    def rewritten(self) -> fx.GraphModule:
        graph, values = fx.Graph(), dict[fx.Node, Any]()
        self._record()
        ends = self._with_handover() if handover.is_wanted(dynamo.whole_function(self.module)) else {}
        owners = {node: group for group in (*self.fused, *ends) for node in group.rows}

        def emit(node: fx.Node) -> Any:
            if node in values:
                return values[node]
            if group := owners.get(node):
                if group in ends:
                    call = graph.call_function(ends[group][0], tuple(x.arguments(emit) for x in ends[group][1]))
                else:
                    source, subgraph = self.fused[group]
                    call = graph.call_function(subgraph.call, tuple(source.arguments(emit)))
                    call.meta["chain"] = f"{subgraph.label} ({_start(group)[-1]})"
                values.update(dict.fromkeys(group.rows))
                for place, output in enumerate(group.outputs):
                    values[output] = graph.call_function(operator.getitem, (call, place))
            else:
                copy = self._copy(graph, node, emit)
                is_barrier = self.operations[node].role is Role.BARRIER
                copy.meta["is_switch"] = is_barrier and node.op == "call_function" and not tensors_in(value_of(node))
                dynamo.set_value(copy, None)  # In a recorded step it is a real tensor.
                values[node] = copy.args[0] if self.operations[node].updates else copy
            return values[node]

        for node in sorted(self.operations, key=lambda node: (node.op != "placeholder", self.when[node])):
            if self.operations[node].role is not Role.FREE:
                emit(node)
        return fx.GraphModule(self.module, graph)

    def _copy(self, graph: fx.Graph, node: fx.Node, emit: Callable[[fx.Node], Any]) -> fx.Node:
        if not (found := dynamo.checkpoint_of(node, self.module)):
            return graph.node_copy(node, emit)
        # This is a note to Inductor. Run as it is, it would save everything, or draw other random numbers again.
        inner, options = found
        forward = _fused(inner, self.record)

        def checkpointed(*args: Any) -> Any:
            return checkpoint(forward, *args, use_reentrant=False, **options)

        return graph.call_function(checkpointed, fx.node.map_arg(node.args[1:], emit))

    def _entry(self, rows: Sequence[fx.Node], reason: str = "") -> Entry:
        launches = sum(bool(self.operations[node].launches) for node in rows)
        return Entry(" ".join(name_of(node).strip("_") for node in rows), places_of(rows[0])[-1], launches, reason)

    def _bytes(self, rows: Sequence[fx.Node]) -> int:
        total = 0
        for node in (node for node in rows if self.operations[node].launches):
            operands = tensors_in([value_of(other) for other in node.all_input_nodes])
            total += bytes_moved(operands, tensors_in(value_of(node)) or operands[:1])
        return total

    def _record(self) -> None:
        def add(rows: Sequence[fx.Node], reason: str) -> None:
            self.record.entries.append(entry := self._entry(rows, reason))
            self.record.bytes[entry] += self._bytes(rows)

        joined = {node for group in self.fused for node in group.rows}
        own = [node for node in self.operations if node not in joined and fused_function_of(node)]
        for group in (*self.fused, *self.refused):
            add(group.rows, self.refused.get(group, ""))
        for node, operation in self.operations.items():
            if operation.reason or node in own:
                add([node], operation.reason * (node not in own))
        results = [*own, *(group.outputs[0] for group in self.fused)]
        devices = {x.device for node in results for x in tensors_in(value_of(node))}
        self.record.is_on_gpu |= any(map(driver.target_of, devices))


def _start(group: Group) -> tuple[str, ...]:
    return origin_of(group.rows[0])


def _describe(node: fx.Node) -> Any:
    return [(x.dtype, x.device, x.shape, x.stride(), x.requires_grad) for x in tensors_in(value_of(node))]


def _describe_any_size(node: fx.Node) -> Any:
    return [(x.dtype, x.shape[-1:], [size == 1 for size in x.shape]) for x in tensors_in(value_of(node))]

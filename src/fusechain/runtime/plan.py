"""A plan is a generated Python function for one kind of call: it checks the call, allocates, and launches.

It returns MISS, having done nothing, if the call is of another kind. Sizes are checked by their relations, not their
values, so one plan serves every number of rows.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ..graph import expr
from ..graph.chain import Chain, Node, buffer
from ..graph.code import Code, execute
from ..graph.expr import Expr, Size, source
from ..internals import pytorch
from ..kernel import layout
from ..kernel.kernels import INT32_COUNT, RESIDENT_PROGRAMS, Build, Kernel
from ..kernel.launch import driver
from ..kernel.layout import WIDEST_ACCESS, Layout
from ..kernel.target import Target
from ..tracing.arguments import Input
from . import overlap

MISS: Any = object()

Plan = Callable[[Any, Any], Any]


class Plans:
    """A function's plans, the recently used first."""

    LIMIT = 128  # A function that reads a size gets a plan for each value. Its kernel outlives them.

    def __init__(self) -> None:
        self.recent: tuple[Plan, ...] = ()
        self._lock = threading.Lock()

    def promote(self, plan: Plan) -> None:
        with self._lock:
            self.recent = (plan, *(other for other in self.recent if other is not plan))[: self.LIMIT]


def build_for(
    chain: Chain, tensors: Sequence[torch.Tensor], values: Mapping[Expr, Any], target: Target, names: dict[Expr, str]
) -> Build:
    from ..kernel.build import build  # A third of the package's import time, which the PyTorch path never needs.

    return build(chain, tensors, values, target, names)


def _loaded(
    chain: Chain, tensors: Sequence[torch.Tensor], values: Mapping[Expr, Any], names: dict[Expr, str], device: Any
) -> tuple[Build, list[tuple[Kernel, driver.Loaded]]]:
    target = driver.target_of(device)
    assert target
    program = build_for(chain, tensors, values, target, names)
    for kernel in program.kernels[1:]:
        driver.start(kernel, target, device)
    try:
        return program, [(kernel, driver.load(kernel, target, device)) for kernel in program.kernels]
    except driver.NoClustersError:
        return _loaded(chain, tensors, values, names, device)


class PlanWriter:
    def __init__(self, code: Code, operands: Sequence[Input]) -> None:
        self.code, self.operands = code, operands
        self.variables = {operand.node: operand.variable for operand in operands}
        self._pointers: dict[Node, str] = {}
        self._bound: set[Expr] = set()

    def require(self, conditions: Iterable[str]) -> None:
        if text := " and ".join(conditions):
            self.code.add(f"if not ({text}): return MISS")

    def bind_sizes(self, numbers: Iterable[tuple[str, Size]]) -> None:
        """Give each symbol its value in this call, and check all sizes against them."""
        checks = list(numbers)
        self._bind(checks)
        for operand in self.operands:
            shape = operand.node.shape
            if all(symbol in self._bound for symbol in expr.symbols(shape)):
                self.require([f"{operand.variable}.shape == {_tuple(shape)}"])
                continue
            found, names = self.code.assign("shape", f"{operand.variable}.shape"), [self.code.name("n") for _ in shape]
            self.require([f"len({found}) == {len(shape)}"])
            self.code.add(f"[{', '.join(names)}] = {found}")
            checks += zip(names, shape)
            self._bind(checks)
        assert not checks, "a size follows from no argument"

    def _bind(self, checks: list[tuple[str, Size]]) -> None:
        while True:
            for text, size in checks:
                unknown = [symbol for symbol in expr.symbols(size) if symbol not in self._bound]
                if len(unknown) == 1 and (rest := expr.divide(size, unknown[0])) is not None:
                    self.code.add(f"{unknown[0]} = {text}" + (f" // ({source(rest)} or 1)" if rest != 1 else ""))
                    self._bound.add(unknown[0])
                    if rest == 1:
                        checks.remove((text, size))
                    break
            else:
                break
        ready = [check for check in checks if self._bound.issuperset(expr.symbols(check[1]))]
        self.require(f"{text} == {source(size)}" for text, size in ready)
        checks[:] = [check for check in checks if check not in ready]

    def pointer(self, node: Node) -> str:
        if node not in self._pointers:
            self._pointers[node] = self.code.assign("pointer", f"{self.variables[node]}.data_ptr()")
        return self._pointers[node]

    def check_layout(self, node: Node, found: Layout) -> None:
        variable, itemsize = self.variables[node], node.dtype.itemsize
        free = [stride for stride in found.strides if isinstance(stride, Expr) and stride.op == "stride"]
        if found.strides == layout.of_buffer(buffer("", node.shape, node.dtype)).strides:
            self.require([f"{variable}.is_contiguous()"] if node.shape else [])
        else:
            names = [source(stride) if stride in free else self.code.name("s") for stride in found.strides]
            self.code.add(f"[{', '.join(names)}] = {variable}.stride()")
            sized = [axis for axis in found.order if node.shape[axis] != 1]
            # The stride of an axis of size 1 is arbitrary. If the axis outside counts through it, that one knows.
            for outer, axis in itertools.pairwise(sized):
                stride, size = found.strides[axis], node.shape[axis]
                if stride in free and isinstance(size, Expr) and found.strides[outer] == expr.product(stride, size):
                    self.code.add(f"if {source(size)} == 1: {names[axis]} = {names[outer]}")
            self.require(
                f"({names[axis]} == {source(found.strides[axis])} or {source(node.shape[axis])} <= 1"
                f" or not {variable}.numel())"
                for axis in sized
                if found.strides[axis] not in free
            )
            # Results are laid out in the operands' order, so that is part of the plan too.
            rows = [axis for axis in found.order if found.strides[axis] != 0 and node.shape[axis] != 1]
            self.require(
                f"({names[a]} >= {names[b]} or {source(node.shape[a])} <= 1 or {source(node.shape[b])} <= 1)"
                for a, b in itertools.pairwise(rows)
                if found.strides[a] in free and (b != found.order[-1] or found.strides[b] in free)
            )
            self.require([f"not {variable}.is_neg()"] if found.strides[-1] != 1 else [])
        if found.best_alignment > itemsize:
            bits = " | ".join([self.pointer(node), *(f"{stride} * {itemsize}" for stride in free)])
            if found.alignment == found.best_alignment:
                self.require([f"not ({bits}) & {found.alignment - 1}"])
            else:  # A better aligned call must not share this kernel: its sums would depend on which call came first.
                self.require([f"({bits}) & {min(2 * found.alignment, WIDEST_ACCESS) - 1} == {found.alignment}"])

    def check_overlap(self, chain: Chain, layouts: Mapping[Node, Layout]) -> None:
        spans = {}
        for node in chain.inputs if chain.written else ():
            steps = [expr.product(expr.total(size, -1), step) for size, step in zip(node.shape, layouts[node].strides)]
            is_dense = layouts[node].strides == layout.of_buffer(node).strides
            span = expr.product(*node.shape) if is_dense else expr.total(1, *steps)
            spans[node] = self.code.assign(
                "end", f"{self.pointer(node)} + {source(expr.product(span, node.dtype.itemsize))}"
            )
            if node in chain.written and not is_dense:
                self.require([f"not {self.code.constant(overlap.overlaps_itself)}({self.variables[node]})"])
        for place, a in enumerate(chain.written):
            self.require(
                f"({spans[a]} <= {self.pointer(b)} or {spans[b]} <= {self.pointer(a)} or "
                f"not {self.code.constant(overlap.overlap)}({self.variables[a]}, {self.variables[b]}))"
                for b in chain.inputs
                if b not in chain.written[: place + 1]
            )

    def launch(self, chain: Chain, values: Mapping[Expr, Any], names: dict[Expr, str], device: torch.device) -> None:
        """Check the operands' layouts, allocate the outputs into `variables`, and run the kernels."""
        code, functions = self.code, pytorch.device_functions(device)
        program, kernels = _loaded(chain, [operand.tensor for operand in self.operands], values, names, device)
        for node in chain.inputs:
            self.check_layout(node, program.layouts[node])
        self.check_overlap(chain, program.layouts)
        self.require(f"{source(count)} < {INT32_COUNT}" for count in program.narrow)
        if functions.current:
            with code.block(f"if {code.constant(functions.current)}() != {device.index}"):
                code.add(f"with {code.constant(torch.cuda.device)}({device.index}): return plan(args, kwargs)")
        resident = kernels[0][1].resident if kernels else 1
        for symbol, size in program.chunks.items():
            code.add(f"{symbol} = {source(expr.substitute(size, {RESIDENT_PROGRAMS: resident}))}")
        for node in (*chain.outputs, *program.scratch):
            arguments = [_tuple(node.shape), _tuple(program.layouts[node].strides), code.constant(node.dtype)]
            self.variables[node] = code.assign("out", f"{code.constant(functions.allocate)}({', '.join(arguments)})")
        stream = code.assign("stream", f"{code.constant(functions.stream)}({device.index})")
        for kernel, loaded in kernels:
            given = [parameter.argument for parameter in kernel.parameters]
            texts = [self.pointer(item) if isinstance(item, Node) else source(item) for item in given]
            leading = ", ".join(map(code.constant, loaded.leading))
            grid = source(expr.ceil_divide(kernel.programs, kernel.cluster))
            code.add(f"{code.constant(loaded.run)}({grid}, 1, 1, {stream}, {leading}, {', '.join(texts)})")
        if chain.written:  # Autograd must learn that tensors which it may have saved have changed.
            written = "".join(f"{self.variables[node]}, " for node in chain.written)
            code.add(f"{code.constant(torch.autograd.graph.increment_version)}(({written}))")

    def finish(self, result: str) -> Plan:
        text = "\n".join(["def plan(args, kwargs):", *self.code.lines, f"    return {result}", ""])
        plan = execute(text, {"MISS": MISS, **expr.NAMESPACE, **self.code.constants})["plan"]
        plan.source = text
        return plan


def check_operands(chain: Chain, operands: Sequence[Input]) -> None:
    """Raise the errors for which a plan would only miss."""
    named: dict[str, torch.Tensor] = {}
    written: dict[str, torch.Tensor] = {}
    for operand in operands:
        name = operand.node.attrs[0]
        if operand.tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        (written if operand.node in chain.written else named)[name] = operand.tensor
    overlap.check(written, named)


def _tuple(sizes: Sequence[Size]) -> str:
    return f"({''.join(f'{source(size)}, ' for size in sizes)})"

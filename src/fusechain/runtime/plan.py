"""A plan is a generated Python function for one kind of call: it checks the call, allocates, and launches.

It returns MISS, having done nothing, if the call is of another kind. Sizes are checked by their relations, not their
values, so one plan serves every number of rows.
"""

from __future__ import annotations

import ast
import itertools
import math
import re
import reprlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ..graph import expr
from ..graph.chain import Chain, Store
from ..graph.code import Code, execute, parse
from ..graph.expr import Expr, Size, source
from ..graph.nodes import Node, buffer
from ..internals import pytorch
from ..kernel import layout
from ..kernel.kernels import RESIDENT_PROGRAMS, Build, Kernel
from ..kernel.launch import driver
from ..kernel.layout import WIDEST_ACCESS, Layout
from ..kernel.target import Target
from ..tracing.arguments import Input
from . import overlap, results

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

    def why_missed(self, args: Any, kwargs: Any) -> str:
        """For the log: the check that fails in the plan that gets furthest with a call."""
        if not self.recent:
            return "this is its first call"
        return max((_failed_check(plan, args, kwargs) for plan in self.recent), key=lambda found: found[0])[1]


def _failed_check(plan: Any, args: Any, kwargs: Any) -> tuple[int, str]:
    """Its line, and its words. The plan's checks are run alone, and return their own text and the variables."""
    checks = plan.source[: plan.source.rindex("return MISS")] + "return MISS"
    telling = re.sub(r"if (.*): return MISS", lambda x: f"if {x[1]}: return {x.start()}, {x[1]!r}, locals()", checks)
    position, text, variables = execute(telling, plan.__globals__)["plan"](args, kwargs) or (0, "True", {})
    test: Any = parse(text)
    tests = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or) else [test]
    failed = next(each for each in tests if eval(ast.unparse(each), plan.__globals__, variables))
    left = ast.unparse(failed.left) if isinstance(failed, ast.Compare) else ""
    value = f", as {left} is {reprlib.repr(eval(left, plan.__globals__, variables))}" if left else ""
    return position, f"in this call {ast.unparse(failed)}{value}"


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
    built = build_for(chain, tensors, values, target, names)
    for kernel in built.kernels[1:]:
        driver.start(kernel, target, device)
    try:
        return built, [(kernel, driver.load(kernel, target, device)) for kernel in built.kernels]
    except driver.NoClustersError:
        return _loaded(chain, tensors, values, names, device)


class PlanWriter:
    def __init__(self, code: Code, operands: Sequence[Input], names: dict[Expr, str]) -> None:
        self.code, self.operands, self._names = code, operands, names
        self.variables: dict[Node, str] = {operand.node: operand.variable for operand in operands}
        self._pointers: dict[Node, str] = {}
        self._bound: set[Expr] = set()

    def require(self, conditions: Iterable[str]) -> None:
        self.code.require(*conditions)

    def bind_sizes(self, numbers: Iterable[tuple[str, Size]]) -> None:
        """Give each symbol its value in this call, and check all sizes against them."""
        checks = list(numbers)
        self._bind(checks)
        for operand in self.operands:
            shape = operand.node.shape
            if all(symbol in self._bound for symbol in expr.symbols(shape)):
                self.require([f"{operand.variable}.shape == {_tuple(shape)}"])
                continue
            found = self.code.assign("shape", f"{operand.variable}.shape")
            names = [self.code.name(f"{operand.variable}_size{axis}") for axis in range(len(shape))]
            self.require([f"len({found}) == {len(shape)}"])
            self.code.unpack(names, found)
            checks += zip(names, shape)
            self._bind(checks)
        assert not checks, "a size follows from no argument"

    def _bind(self, checks: list[tuple[str, Size]]) -> None:
        while True:
            for text, size in checks:
                unknown = [symbol for symbol in expr.symbols(size) if symbol not in self._bound]
                if len(unknown) == 1 and (rest := expr.divide(size, unknown[0])) is not None:
                    self.code.add(text if rest == 1 else f"{text} // ({source(rest)} or 1)", f"{unknown[0]} = {{}}")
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
            self._pointers[node] = self.code.assign(f"{self.variables[node]}_ptr", f"{self.variables[node]}.data_ptr()")
        return self._pointers[node]

    def check_layout(self, node: Node, found: Layout) -> None:
        variable, itemsize = self.variables[node], node.dtype.itemsize
        free = [stride for stride in found.strides if isinstance(stride, Expr) and stride.op == "stride"]
        if found.strides == layout.of_buffer(buffer("", node.shape, node.dtype)).strides:
            self.require([f"{variable}.is_contiguous()"] if node.shape else [])
        else:
            names = [source(stride) if stride in free else self.code.name("step") for stride in found.strides]
            self.code.unpack(names, f"{variable}.stride()")
            sized = [axis for axis in found.order if node.shape[axis] != 1]
            # The stride of an axis of size 1 is arbitrary. If the axis outside counts through it, that one knows.
            for outer, axis in itertools.pairwise(sized):
                stride, size = found.strides[axis], node.shape[axis]
                if stride in free and isinstance(size, Expr) and found.strides[outer] == expr.product(stride, size):
                    self.code.add(f"{source(size)} == 1", f"if {{}}: {names[axis]} = {names[outer]}")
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
        for position, a in enumerate(chain.written):
            self.require(
                f"({spans[a]} <= {self.pointer(b)} or {spans[b]} <= {self.pointer(a)} or "
                f"not {self.code.constant(overlap.overlap)}({self.variables[a]}, {self.variables[b]}))"
                for b in chain.inputs
                if b not in chain.written[: position + 1]
            )

    def launch(self, chain: Chain, values: Mapping[Expr, Any], device: torch.device) -> None:
        """Check the operands' layouts, allocate the outputs into `variables`, and run the kernels."""
        code, functions = self.code, pytorch.device_functions(device)
        built, kernels = _loaded(chain, [operand.tensor for operand in self.operands], values, self._names, device)
        self.require(map(source, built.guards))
        for node in chain.inputs:
            self.check_layout(node, built.layouts[node])
        self.check_overlap(chain, built.layouts)
        if functions.current:
            with code.block("if {}", f"{code.constant(functions.current)}() != {device.index}"):
                code.add(f"{code.constant(torch.cuda.device)}({device.index})", "with {}: return plan(args, kwargs)")
        splits = {symbol: 1 for node in built.scratch for symbol in expr.symbols(node.shape) if symbol.op == "splits"}
        for kernel, loaded in kernels:
            splits |= {x: expr.substitute(n, {RESIDENT_PROGRAMS: loaded.resident}) for x, n in kernel.splits.items()}
        for symbol, size in splits.items():
            code.add(source(size), f"{symbol} = {{}}")
        for node in (*chain.outputs, *built.scratch):
            arguments = [_tuple(node.shape), _tuple(built.layouts[node].strides), code.constant(node.dtype)]
            self.variables[node] = code.assign(
                node.name, f"{code.constant(functions.allocate, 'allocate')}({', '.join(arguments)})"
            )
        stream = code.assign("stream", f"{code.constant(functions.stream, 'current_stream')}({device.index})")
        loads = iter(kernels)
        for launch in built.launches:
            if isinstance(launch, Store):
                operands = [
                    results.render(node, self.variables, code) for node in (launch.target, *launch.value.operands)
                ]
                code.add(f"{code.constant(linear)}({', '.join(operands)})")
                continue
            kernel, loaded = next(loads)
            given: list[Any] = [parameter.argument for parameter in kernel.parameters]
            texts = [self.pointer(item) if isinstance(item, Node) else source(item) for item in given]
            leading = [repr(x) if x is None or type(x) is bool else code.constant(x, "handle") for x in loaded.leading]
            grid = source(expr.ceil_divide(kernel.programs, kernel.cluster))
            code.add(f"{code.constant(loaded.run, kernel.name)}({grid}, 1, 1, {stream}, {', '.join(leading + texts)})")
        if chain.written:  # Autograd must learn that tensors which it may have saved have changed.
            written = "".join(f"{self.variables[node]}, " for node in chain.written)
            code.add(f"{code.constant(torch.autograd.graph.increment_version)}(({written}))")

    def finish(self, result: str) -> Plan:
        self.code.add(result, "return {}")
        names = {source(x): self.code.name(self._names[x]) for x in sorted(self._bound, key=source) if x in self._names}
        text = self.code.text("def plan(args, kwargs):", names)
        plan = execute(text, {"MISS": MISS, **expr.NAMESPACE, **self.code.constants})["plan"]
        plan.source = text
        return plan


def linear(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    """With `out=`, autocast leaves it alone."""
    if x.dtype != out.dtype:  # For `linear_in_fp32`.
        x, weight = x.to(out.dtype), weight.to(out.dtype)
    rows = math.prod(x.shape[:-1])
    x, out = x.reshape(rows, x.shape[-1]), out.view(rows, out.shape[-1])
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def check_operands(chain: Chain, operands: Sequence[Input]) -> None:
    """Raise the errors for which a plan would only miss."""
    named: dict[str, torch.Tensor] = {}
    written: dict[str, torch.Tensor] = {}
    for operand in operands:
        name = operand.node.name
        if operand.tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        (written if operand.node in chain.written else named)[name] = operand.tensor
    overlap.check(written, named)


def _tuple(sizes: Sequence[Size]) -> str:
    return f"({''.join(f'{source(size)}, ' for size in sizes)})"

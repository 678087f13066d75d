"""From a trace to a plan. All check the call alike, and differ in what then runs the chain."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.errors import UnsupportedError
from ..graph.expr import source
from ..graph.nodes import Node
from ..graph.tree import leaves
from ..internals import pytorch
from ..kernel import layout
from ..kernel.kernels import Kernel
from ..kernel.launch import driver
from ..tracing.gradient import Saving
from ..tracing.trace import Trace
from . import results
from .autograd import Differentiable, longest_row
from .chunks import Chunked, runner_for
from .custom_ops import Operator, empty
from .plan import Plan, PlanWriter, build_for, check_operands
from .runner import Runner

# In a kernel. 160 loads compile in 4 s, but among loops, 310 take over 100 s. So there each counts twice.
MOST_LOADS = 200


class Prepared(NamedTuple):
    plan: Plan
    traced: Trace
    differentiable: Differentiable | None = None


def direct(traced: Trace, device: torch.device, private: Collection[Node] | None) -> Prepared:
    """Launch the kernel, or where a gradient is required, have autograd's node launch it."""
    chain, code, operands = traced.chain, traced.code, traced.operands
    check_operands(chain, operands)
    writer = _checked(traced)
    writer.require([f"not {code.constant(pytorch.dispatch_modes)}()"])
    tracked = differentiable(traced, partial(runner_for, names=traced.names), private)
    if isinstance(run := tracked or runner_for(chain, traced.names), Differentiable | Chunked):
        for slot, operand in enumerate(operands):
            writer.check_layout(operand.node, layout.of_tensor(operand.node, operand.tensor, slot))
        _hand_over(writer, traced, run)
    else:
        writer.launch(chain, traced.values, device)
    return Prepared(writer.finish(results.render(traced.result, writer.variables, code)), traced, tracked)


def through_operator(traced: Trace, *, is_compiled: bool) -> Prepared:
    """For tracers and dispatch modes, which must see the call. On fake tensors, the checks become PyTorch's guards."""
    writer = _checked(traced)
    if pytorch.dispatch_modes():
        writer.require([f"{traced.code.constant(pytorch.dispatch_modes)}()"])
    _hand_over(writer, traced, (not is_compiled and differentiable(traced, Operator)) or Operator(traced.chain))
    return Prepared(writer.finish(results.render(traced.result, writer.variables, traced.code)), traced)


def in_pytorch(traced: Trace, function: Callable[..., Any]) -> Prepared:
    plan = _checked(traced).finish(f"{traced.code.constant(function)}(*args, **kwargs)")
    return Prepared(plan, replace(traced, chain=replace(traced.chain, stores=())))


def differentiable(traced: Trace, runner: Any, private: Collection[Node] | None = None) -> Differentiable | None:
    """None unless the call requires a gradient."""
    wanted = [operand.node for operand in traced.operands if operand.tensor.requires_grad]
    if not (wanted and torch.is_grad_enabled()):
        return None
    return Differentiable(
        traced.chain, wanted, Saving.of_trace(traced, longest_row(traced.device), private), runner, Operator
    )


def sharded(traced: Trace, call: Callable[..., Any]) -> Prepared:
    from .dtensor.sharded import Sharded  # It imports torch.distributed.

    writer = _checked(traced)
    shapes = [list(leaf.shape) for leaf in leaves(traced.result) if isinstance(leaf, Node)]
    run = Sharded(call, traced)
    arguments = f"{_inputs(traced)}, {run.symbols}, map(tuple, {shapes}), args, kwargs"
    return Prepared(writer.finish(f"{traced.code.constant(run)}({arguments})"), traced)


def _checked(traced: Trace) -> PlanWriter:
    code, writer = traced.code, PlanWriter(traced.code, traced.operands, traced.names)
    writer.bind_sizes(traced.numbers)
    writer.require(map(source, traced.guards))
    writer.require(f"not {code.constant(is_on)}()" for is_on in (pytorch.is_transformed, torch.jit.is_tracing))
    floats = [operand for operand in traced.operands if operand.node.dtype.is_floating_point]
    grad_mode = f"{code.constant(torch.is_grad_enabled)}()"
    if torch.is_grad_enabled() and any(operand.tensor.requires_grad for operand in floats):
        writer.require([grad_mode, *(f"{o.variable}.requires_grad is {o.tensor.requires_grad}" for o in floats)])
    elif floats:
        writer.require([f"not ({grad_mode} and ({' or '.join(f'{o.variable}.requires_grad' for o in floats)}))"])
    return writer


def _inputs(traced: Trace) -> str:
    return f"[{', '.join(operand.variable for operand in traced.operands)}]"


def _hand_over(writer: PlanWriter, traced: Trace, run: Callable[[Any, Any], Sequence[torch.Tensor]]) -> None:
    chain, code = traced.chain, traced.code
    outputs = [code.name("out") for _ in chain.outputs]
    if chain.stores or outputs:
        code.unpack(outputs, f"{code.constant(run)}({_inputs(traced)}, {list(chain.symbols)})")
    writer.variables |= dict(zip(chain.outputs, outputs))


def launches_of(
    traced: Trace, differentiable: Differentiable | None
) -> Iterator[tuple[Runner, list[Tensor], list[Any]]]:
    """The forward and the backward of a traced call, with operands like those that they will get."""
    values = [traced.values[symbol] for symbol in traced.chain.symbols]
    operands = {operand.node: operand.tensor for operand in traced.operands}
    runners = [differentiable.forward if differentiable else runner_for(traced.chain, traced.names)]
    if differentiable and (given := differentiable.gradients.usual_layouts()):
        with contextlib.suppress(UnsupportedError):  # A quantised result, say.
            runners.append(differentiable.gradients.backward(given).run)
    for runner in runners:
        assert isinstance(runner, Runner)
        blanks = {
            node: empty(node, traced.chain, values, traced.operands[0].tensor)
            for node in runner.chain.inputs
            if node not in operands
        }
        yield runner, [(operands | blanks)[node] for node in runner.chain.inputs], values


def start_compiling(traced: Trace, differentiable: Differentiable | None = None) -> None:
    """In the background. It raises if a chain suits no kernel or too large a one, even where none would run."""
    device, kernels = traced.device, list[Kernel]()
    for runner, tensors, _ in launches_of(traced, differentiable):
        kernels += build_for(runner.chain, tensors, traced.values, driver.target_or_h100(device), traced.names).kernels
    if any(_loads(kernel) > MOST_LOADS for kernel in kernels):
        raise UnsupportedError("it reads its tensors in so many pieces that it could take minutes to compile")
    if target := driver.target_of(device):
        for kernel in kernels:
            driver.start(kernel, target, device)


def _loads(kernel: Kernel) -> int:
    has_loops = any(tiling.looped or section.sums_rows for section, tiling in kernel.tilings.items())
    return sum(len(section.loads) for section in kernel.tilings) * (1 + has_loops)

"""From a trace to a plan. All check the call alike, and differ in what then runs the chain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..graph.chain import Node
from ..graph.expr import source
from ..kernel import layout
from ..kernel.target import Target
from ..tracing.trace import Trace, leaves
from . import results, torch_internals
from .autograd import Differentiable
from .operators import Operator
from .plan import Plan, PlanWriter, check_operands, program_for
from .runner import Runner


class Prepared(NamedTuple):
    plan: Plan
    traced: Trace
    differentiable: Differentiable | None = None


def direct(traced: Trace, target: Target, device: torch.device) -> Prepared:
    """Launch the kernel, or where a gradient is required, have autograd's node launch it."""
    chain, code, operands = traced.chain, traced.code, traced.operands
    check_operands(chain, operands)
    writer, differentiable = _checked(traced), None
    writer.require([f"not {code.constant(torch_internals.dispatch_modes)}()"])
    wanted = [place for place, operand in enumerate(operands) if operand.tensor.requires_grad]
    if wanted and torch.is_grad_enabled():
        differentiable = Differentiable(chain, wanted, partial(Runner, names=traced.names))
        for slot, operand in enumerate(operands):
            writer.check_layout(operand.node, layout.of_tensor(operand.node, operand.tensor, slot))
        _hand_over(writer, traced, differentiable)
    else:
        tensors = [operand.tensor for operand in operands]
        writer.launch(chain, program_for(chain, tensors, traced.values, target, traced.names), target, device)
    return Prepared(writer.finish(results.render(traced.result, writer.variables, code)), traced, differentiable)


def through_operator(traced: Trace) -> Prepared:
    """For tracers and dispatch modes, which must see the call. On fake tensors, the checks become PyTorch's guards."""
    writer = _checked(traced)
    if torch_internals.dispatch_modes():
        writer.require([f"{traced.code.constant(torch_internals.dispatch_modes)}()"])
    _hand_over(writer, traced, Operator(traced.chain))
    return Prepared(writer.finish(results.render(traced.result, writer.variables, traced.code)), traced)


def sharded(traced: Trace, call: Callable[..., Any]) -> Prepared:
    from .sharding import Sharded  # It imports torch.distributed.

    writer = _checked(traced)
    shapes = [list(leaf.shape) for leaf in leaves(traced.result) if isinstance(leaf, Node)]
    run = Sharded(call, traced)
    arguments = f"{_inputs(traced)}, {run.symbols}, map(tuple, {shapes}), args, kwargs"
    return Prepared(writer.finish(f"{traced.code.constant(run)}({arguments})"), traced)


def _checked(traced: Trace) -> PlanWriter:
    code, writer = traced.code, PlanWriter(traced.code, traced.operands)
    writer.bind_sizes(traced.numbers)
    writer.require(map(source, traced.guards))
    transforms, tracing = map(code.constant, (torch_internals.transforms_active, torch_internals.is_jit_tracing))
    writer.require(
        [f"not {transforms}()", f"not {tracing}()", f"{code.constant(torch_internals.forward_ad)}._current_level < 0"]
    )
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
        code.add(f"[{', '.join(outputs)}] = {code.constant(run)}({_inputs(traced)}, {list(chain.symbols)})")
    writer.variables |= dict(zip(chain.outputs, outputs))

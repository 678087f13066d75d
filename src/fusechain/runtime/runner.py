"""Run a chain that is given as such, without its function: a backward, or a chain in a compiled graph."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch

from ..graph import expr
from ..graph.chain import Chain
from ..graph.code import Code
from ..kernel.launch import driver
from ..tracing.arguments import Input
from ..tracing.trace import RESERVED
from .plan import MISS, Plan, Plans, PlanWriter, check_operands

_log = logging.getLogger(__name__)


class Runner:
    def __init__(self, chain: Chain, names: dict[expr.Expr, str]) -> None:
        self.chain, self.names, self._plans = chain, names, Plans()

    def __call__(self, tensors: Sequence[torch.Tensor], values: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        """The chain's outputs, from its inputs and the values of its symbols."""
        for plan in self._plans.recent:
            if (outputs := plan(tensors, values)) is not MISS:
                return outputs
        if (outputs := self.prepare(tensors, values)(tensors, values)) is MISS:
            raise RuntimeError(f"the tensors given to {self.chain.name} don't have the types and shapes that it needs")
        return outputs

    def warm_up(self, tensors: Sequence[torch.Tensor], values: Sequence[Any]) -> None:
        """Compile for calls like this one."""
        self.prepare(tensors, values)

    def prepare(self, tensors: Sequence[torch.Tensor], values: Sequence[Any]) -> Plan:
        chain, code, device = self.chain, Code(RESERVED), tensors[0].device
        if driver.target_of(device) is None:
            raise RuntimeError(f"the chain {chain.name} runs on a GPU, but its tensors are on {device}")
        if _log.isEnabledFor(logging.INFO):
            _log.info("planning %s: %s", chain.name, self._plans.why_missed(tensors, values))
        known = dict(zip(chain.symbols, values))
        for node, tensor in zip(chain.inputs, tensors, strict=True):
            if (tensor.shape, tensor.dtype) != (shape := expr.substitute(node.shape, known), node.dtype):
                raise ValueError(
                    f"{node.name} is {tensor.dtype} {list(tensor.shape)}, but must be {node.dtype} {list(shape)}"
                )
        operands = [Input(code.name(node.name), tensor, node) for tensor, node in zip(tensors, chain.inputs)]
        check_operands(chain, operands)
        writer = PlanWriter(code, operands, self.names)
        code.unpack([operand.variable for operand in operands], "args")
        for operand in operands:
            dtype, name = code.constant(operand.node.dtype), operand.variable
            writer.require([f"{name}.dtype is {dtype}", f"{name}.device == {code.constant(device)}"])
        writer.bind_sizes((f"kwargs[{position}]", symbol) for position, symbol in enumerate(chain.symbols))
        writer.launch(chain, known, device)
        plan = writer.finish(f"({''.join(f'{writer.variables[node]}, ' for node in chain.outputs)})")
        self._plans.promote(plan)
        return plan

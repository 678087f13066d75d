"""Looking at a call without making it: `explain` and `prewarm`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..graph import expr
from ..graph.chain import UnsupportedError
from ..kernel import driver
from ..kernel.program import Program
from ..kernel.target import Target
from ..tracing.trace import Trace, trace
from .autograd import Differentiable
from .fuse import Fused
from .operators import empty
from .plan import program_for
from .runner import Runner


def fused_of(function: Callable[..., Any]) -> Fused:
    return getattr(function, "fused", None) or Fused(function)


@dataclass(frozen=True)
class Explanation:
    """What a call does on a GPU. The eager figures count one launch for each PyTorch operation other than a view."""

    source: str
    launches: int
    bytes_moved: int
    eager_launches: int
    eager_bytes: int
    _build: Callable[[Target], Program] = field(repr=False)

    def compile(self, target: str = "sm_90") -> list[Any]:
        """Triton's compiled kernels for a GPU such as ``sm_90`` or ``gfx942``, which needn't be present."""
        named = Target.named(target)
        return [driver.compile(kernel, named) for kernel in self._build(named).kernels]

    def __str__(self) -> str:
        return (
            f"{self.source}\n# Launches: {self.launches} (eager: {self.eager_launches})\n"
            f"# Bytes moved: {self.bytes_moved:,} (eager: {self.eager_bytes:,})"
        )


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The kernel for this call, without running it. Tensors that aren't on a GPU get the kernel for an H100."""
    fused = fused_of(function)
    device = fused.device(args, kwargs)
    if device is None:
        raise ValueError(f"explain needs the arguments of a call to {fused.name}, with at least one tensor")
    with torch.no_grad():
        traced = trace(fused.function, args, kwargs, device)

    def build(target: Target) -> Program:
        return program_for(traced.chain, [o.tensor for o in traced.operands], traced.values, target, traced.names)

    program = build(driver.target_of(device) or Target.named("sm_90"))
    return Explanation(
        source="\n\n".join(kernel.source for kernel in program.kernels),
        launches=len(program.kernels),
        bytes_moved=expr.substitute(program.traffic, traced.values),
        eager_launches=len(traced.eager_traffic),
        eager_bytes=sum(traced.eager_traffic),
        _build=build,
    )


def prewarm(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    fused = fused_of(function)
    found = [fused.prepare(function, args, kwargs)]
    for unbatched in _shared_by_a_batch(found[0].traced) if found[0] else ():
        with contextlib.suppress(RuntimeError, ValueError):  # The function doesn't broadcast these.
            found.append(fused.prepare(function, args, kwargs, unbatched))
    for prepared in found:
        if prepared and prepared.differentiable:
            for runner, tensors, values in launches_of(prepared.traced, prepared.differentiable):
                runner.prepare(tensors, values)


def _shared_by_a_batch(traced: Trace) -> Iterator[list[int]]:
    """In a batch of one, the smaller operands may be tables that a larger batch would share. Yield their places."""
    batches: dict[Any, dict[int, int]] = {}
    for place, operand in enumerate(traced.operands):
        if operand.node.ndim > 1 and traced.values.get(operand.node.shape[0]) == 1:  # type: ignore[arg-type]
            batches.setdefault(operand.node.shape[0], {})[place] = operand.tensor.numel()
    for counts in batches.values():
        for limit in sorted(set(counts.values()))[:-1]:
            yield [place for place, count in counts.items() if count <= limit]


def launches_of(traced: Trace, differentiable: Differentiable) -> Iterator[tuple[Runner, list[Tensor], list[Any]]]:
    """The forward and the backward of a traced call, with operands like those that they will get."""
    values = [traced.values[symbol] for symbol in traced.chain.symbols]
    given = {operand.node: operand.tensor for operand in traced.operands}
    runners = [differentiable.forward]
    with contextlib.suppress(UnsupportedError):  # A quantised result, say.
        runners += [differentiable.backward(differentiable.tracked).run] if differentiable.tracked else []
    for runner in runners:
        assert isinstance(runner, Runner)
        blanks = {
            node: empty(node, traced.chain, values, traced.operands[0].tensor)
            for node in runner.chain.inputs
            if node not in given
        }
        yield runner, [(given | blanks)[node] for node in runner.chain.inputs], values

"""Looking at a call without making it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..graph import expr
from ..graph.chain import Chain
from ..graph.nodes import Node
from ..kernel.kernels import Build
from ..kernel.launch import driver
from ..kernel.target import Target
from ..runtime.custom_ops import empty
from ..runtime.fuse import fused_call
from ..runtime.plan import build_for
from ..steps.registry import elements
from ..tracing import gradient
from ..tracing.trace import Trace, trace


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a call does on a GPU. The eager figures count one launch for each PyTorch operation other than a view."""

    _traced: Trace
    _chain: Chain
    _target: Target

    @functools.cached_property
    def _built(self) -> Build:
        traced, values = self._traced, [self._traced.values[symbol] for symbol in self._chain.symbols]
        given, like = {x.node: x.tensor for x in traced.operands}, torch.empty(0, device="meta")
        tensors = [given[x] if x in given else empty(x, self._chain, values, like) for x in self._chain.inputs]
        return build_for(self._chain, tensors, traced.values, self._target, traced.names)

    def on(self, target: str) -> Explanation:
        """The same for a GPU such as ``sm_100`` or ``gfx942``, which needn't be present."""
        return replace(self, _target=Target.named(target))

    def backward(self) -> Explanation:
        """The same for the chain that gives the gradients of all floating operands. It has no eager figures."""
        chain, floats = self._chain, [x for x in self._chain.inputs if x.dtype.is_floating_point]
        given = dict.fromkeys(x for x in chain.outputs if x in gradient.dependents(chain, floats))
        return Explanation(
            replace(self._traced, eager_traffic=()), gradient.backward(chain, floats, given, ())[0], self._target
        )

    def compile(self, target: str = "sm_90") -> list[Any]:
        """Triton's compiled kernels for that GPU."""
        return [driver.compile(kernel, Target.named(target)) for kernel in self.on(target)._built.kernels]

    @property
    def source(self) -> str:
        return "\n\n".join(kernel.source for kernel in self._built.kernels)

    @property
    def launches(self) -> int:
        return len(self._built.launches)

    @property
    def bytes_moved(self) -> int:
        """A row that a kernel loops over several times counts once, as if it stayed in the cache."""
        traffic = self._built.traffic
        splits = {symbol: 1 for symbol in expr.symbols(traffic) if symbol.op == "splits"}  # So do partial sums.
        return expr.substitute(traffic, {**self._traced.values, **splits})

    @property
    def eager_launches(self) -> int:
        return len(self._traced.eager_traffic)

    @property
    def eager_bytes(self) -> int:
        def size(node: Node) -> int:
            return expr.substitute(elements(node), self._traced.values) * node.dtype.itemsize

        return sum(min(map(size, nodes)) for kernel in self._traced.eager_traffic for nodes in kernel)

    @property
    def stages(self) -> str:
        """The chain, then for each launch its lowered form, its tiling and its source."""
        from . import printing  # It imports the kernel compiler.

        return printing.with_names(printing.stages_text(self._chain, self._built), self._traced.names)

    def __repr__(self) -> str:
        return (
            f"{self.source}\n# Launches: {self.launches} (eager: {self.eager_launches})\n"
            f"# Bytes moved: {self.bytes_moved:,} (eager: {self.eager_bytes:,})"
        )


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The kernel for this call, without running it. Tensors that aren't on a GPU get the kernel for an H100."""
    call, arguments = fused_call(function, args)
    device = call.fused.device(arguments, kwargs)
    if device is None:
        raise ValueError(f"explain needs the arguments of a call to {call.fused.name}, with at least one tensor")
    with torch.no_grad():
        traced = trace(call.fused.function, arguments, kwargs, device)
    explanation = Explanation(traced, traced.chain, driver.target_or_h100(device))
    _ = explanation.launches  # A chain that can't become a kernel raises here.
    return explanation

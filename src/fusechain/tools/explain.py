"""Looking at a call without making it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..graph import expr
from ..kernel.kernels import Build
from ..kernel.launch import driver
from ..kernel.target import Target
from ..runtime.fuse import fused_of
from ..runtime.plan import build_for
from ..tracing.trace import trace


@dataclass(frozen=True)
class Explanation:
    """What a call does on a GPU. The eager figures count one launch for each PyTorch operation other than a view."""

    source: str
    launches: int
    bytes_moved: int
    eager_launches: int
    eager_bytes: int
    _build: Callable[[Target], Build] = field(repr=False)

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

    def build(target: Target) -> Build:
        return build_for(traced.chain, [o.tensor for o in traced.operands], traced.values, target, traced.names)

    program = build(driver.target_of(device) or Target.named("sm_90"))
    return Explanation(
        source="\n\n".join(kernel.source for kernel in program.kernels),
        launches=len(program.kernels),
        bytes_moved=expr.substitute(program.traffic, traced.values),
        eager_launches=len(traced.eager_traffic),
        eager_bytes=sum(traced.eager_traffic),
        _build=build,
    )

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
from . import printing


@dataclass(frozen=True)
class Explanation:
    """What a call does on a GPU. The eager figures count one launch for each PyTorch operation other than a view."""

    source: str
    launches: int
    bytes_moved: int
    eager_launches: int
    eager_bytes: int
    chain: str = field(repr=False)  # The stages on the way to the source, as text.
    lowered: str = field(repr=False)
    tiling: str = field(repr=False)
    _build: Callable[[Target], Build] = field(repr=False)

    def compile(self, target: str = "sm_90") -> list[Any]:
        """Triton's compiled kernels for a GPU such as ``sm_90`` or ``gfx942``, which needn't be present."""
        named = Target.named(target)
        return [driver.compile(kernel, named) for kernel in self._build(named).kernels]

    @property
    def stages(self) -> str:
        """The chain, its lowered form, its tiling and the source."""
        texts = {"Chain": self.chain, "Lowered": self.lowered, "Tiling": self.tiling, "Kernel": self.source}
        return "\n\n".join(f"# {title}\n{text}" for title, text in texts.items())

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

    built = build(driver.target_or_h100(device))
    sections = [item for kernel in built.kernels for item in kernel.tilings.items()]
    return Explanation(
        chain=printing.with_names(printing.chain_text(traced.chain), traced.names),
        lowered=printing.with_names("\n".join(printing.section_text(*item) for item in sections), traced.names),
        tiling=printing.with_names("\n".join(printing.tiling_text(*item) for item in sections), traced.names),
        source="\n\n".join(kernel.source for kernel in built.kernels),
        launches=len(built.kernels),
        bytes_moved=expr.substitute(built.traffic, traced.values),
        eager_launches=len(traced.eager_traffic),
        eager_bytes=sum(traced.eager_traffic),
        _build=build,
    )

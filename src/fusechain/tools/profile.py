"""Where a model's call spends the GPU's time, before patching and after."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..kernel.launch import driver
from ..patching.patch import ensure_patched
from ..runtime.modes import unfused
from . import timeline
from .sandbox import copied, model_of, preserved, run_with_backward
from .timeline import KernelTime

CALLS, LISTED = 3, 5
KINDS = ("products", "attention", "fusechain", "left")


@dataclass(frozen=True)
class Profile:
    """Each kernel's launches and µs in one call. `ms` adds them up by kind."""

    before: list[KernelTime]
    after: list[KernelTime]
    ours: frozenset[str]  # The names of fusechain's kernels.

    def kind_of(self, kernel: KernelTime) -> str:
        if kernel.name in self.ours:
            return "attention" if kernel.name == "attention_kernel" else "fusechain"
        return "left" if not kernel.is_product else "attention" if timeline.is_attention(kernel.name) else "products"

    @property
    def ms(self) -> dict[str, tuple[float, ...]]:
        """Before and after, for each kind of kernel and in all."""
        return {
            kind: tuple(
                sum(kernel.us for kernel in kernels if kind in ("all", self.kind_of(kernel))) / 1000
                for kernels in (self.before, self.after)
            )
            for kind in (*KINDS, "all")
        }

    def __repr__(self) -> str:
        lines = [f"{'GPU time, ms':12} {'before':>9} {'after':>9}"]
        lines += [f"{kind:12} {before:9.3f} {after:9.3f}" for kind, (before, after) in self.ms.items()]
        if left := [kernel for kernel in self.after if self.kind_of(kernel) == "left"][:LISTED]:
            lines.append("The longest that are left (ms, launches, kernel):")
            lines += [f"{kernel.us / 1000:9.3f} {kernel.launches:5.0f}  {kernel.name[:100]}" for kernel in left]
        return "\n".join(lines)


def profile(subject: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Profile a call of a model, or of a method such as `generate`, with the backward if gradients are on.

    The model is patched, and otherwise left as it was.
    """
    model: nn.Module | None = model_of(subject)
    if model is None:
        raise TypeError(f"profile takes a model or one of its methods, but got a {type(subject).__name__}")
    ensure_patched(model)
    found = []
    for mode in (unfused(), contextlib.nullcontext()):
        inputs = [copied([args, kwargs]) for _ in range(CALLS + 1)]  # Their copying mustn't be profiled.

        def call() -> None:
            run_with_backward(subject, model, *inputs.pop())  # noqa: B023

        with preserved(model, [args, kwargs]), mode:
            call()
            found.append(timeline.summarise(timeline.record(call, CALLS), CALLS))
    return Profile(found[0], found[1], driver.loaded_names())

"""Calling Triton's compiler. This imports no PyTorch, so that a worker process starts quickly."""

from __future__ import annotations

import re
import subprocess
from typing import Any, NamedTuple

from ..graph.code import execute
from . import cache
from .target import share_of_registers


class Job(NamedTuple):
    name: str
    source: str
    # Each with its type and divisor. An explicit signature keeps Triton from specialising on the first call's sizes.
    parameters: list[tuple[str, str, int]]
    target: tuple[str, int | str, int]
    options: dict[str, Any]

    def function(self) -> Any:
        return execute(self.source, {}, keep_source=True)[self.name]

    def syntax(self) -> Any:
        from triton.compiler import ASTSource

        signature = {name: kind for name, kind, _ in self.parameters}
        divisors = {(n,): [["tt.divisibility", by]] for n, (_, _, by) in enumerate(self.parameters) if by > 1}
        return ASTSource(self.function(), signature, {}, divisors)

    def compile(self) -> Any:
        """ptxas may spill a little to fit more programs on a processor. It is then told how many registers to use.

        Given the very number that it chose, it mostly finds another way. No limit changes a result.
        """
        compiled = self._compile(self.options)
        # An array in local memory, as the sine has, would be taken for a spill.
        if self.target[0] != "cuda" or ".local" in compiled.asm.get("ptx", ""):
            return compiled
        (chosen, spilled), most = usage(compiled), share_of_registers(32 * self.options["num_warps"], programs=1)
        for limit in sorted({chosen, min(chosen + 8, most), most}):
            if spilled:
                compiled = self._compile(self.options | {"maxnreg": limit})
                _, spilled = usage(compiled)
        return compiled

    def _compile(self, options: dict[str, Any]) -> Any:
        import triton
        from triton.backends.compiler import GPUTarget

        with cache.guarded():
            compiled = triton.compile(self.syntax(), GPUTarget(*self.target), options)
            cache.require_whole(compiled.kernel)
        return compiled


def usage(compiled: Any) -> tuple[int, int]:
    """The registers of each thread of a CUDA kernel, and the bytes that it spills."""
    import triton

    (cubin,) = (path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return max((int(registers), int(stack)) for registers, stack in re.findall(r"REG:(\d+) STACK:(\d+)", report))

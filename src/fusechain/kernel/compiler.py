"""Calling Triton's compiler. This imports no PyTorch, so that a worker process starts quickly."""

from __future__ import annotations

import math
import re
import subprocess
from typing import Any, NamedTuple

from ..graph.code import execute
from . import cache
from .target import share_of_registers


class Usage(NamedTuple):
    registers: int
    spilled: int  # Bytes.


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
        """A kernel that spills is given more registers, even past the tiling's limit. That changes no row's result.

        ptxas may spill by choice, to fit more programs on a processor. Told the very number of registers that it chose,
        it mostly finds another way.
        """
        attempts = [self._compile(self.options)]
        if self.target[0] != "cuda" or not (first := usage(attempts[0])).spilled:
            return attempts[0]
        most = share_of_registers(32 * self.options["num_warps"], programs=1)
        for limit in sorted({first.registers, min(first.registers + 8, most), most}):
            attempts.append(self._compile(self.options | {"maxnreg": limit}))
            if not usage(attempts[-1]).spilled:
                break
        return min(attempts, key=lambda attempt: usage(attempt).spilled)

    def _compile(self, options: dict[str, Any]) -> Any:
        import triton
        from triton.backends.compiler import GPUTarget

        with cache.guarded():
            compiled = triton.compile(self.syntax(), GPUTarget(*self.target), options)
            cache.require_whole(compiled.kernel)
        return compiled


def usage(compiled: Any) -> Usage:
    """Of each thread of a CUDA kernel."""
    import triton

    (cubin,) = (path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = (max(map(int, re.findall(rf"{name}:(\d+)", report))) for name in ("REG", "STACK"))
    # The stack also holds arrays, such as the sine's, in whole eights of bytes.
    arrays = re.findall(r"__local_depot\d+\[(\d+)\]", compiled.asm.get("ptx", ""))
    return Usage(registers, max(stack - sum(math.ceil(int(size) / 8) * 8 for size in arrays), 0))

"""Calling Triton's compiler. This imports no PyTorch, so that a worker process starts quickly."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...graph.code import despite_threads, execute
from ...internals import triton
from ...internals.triton import usage
from ..target import share_of_registers
from . import cache


class Job(NamedTuple):
    name: str
    source: str
    parameters: list[triton.Parameter]
    target: tuple[str, int | str, int]
    options: dict[str, Any]

    def function(self) -> Any:
        return execute(self.source, {}, keep_source=True)[self.name]

    def syntax(self) -> Any:
        return triton.syntax(self.function(), self.parameters)

    def compile(self) -> Any:
        """A kernel that spills is given more registers, even past the tiling's limit. That changes no row's result.

        ptxas may spill by choice, to fit more programs on an SM. Told the very number of registers that it chose,
        it mostly finds another way.
        """
        compiled = self._compile(self.options)
        if self.target[0] != "cuda" or not (first := usage(compiled)).spilled:
            return compiled
        attempts = [(first.spilled, compiled)]
        most = share_of_registers(32 * self.options["num_warps"], programs=1)
        for limit in dict.fromkeys([first.registers, min(first.registers + 8, most), None, most]):
            compiled = self._compile(self.options | {"maxnreg": limit})
            attempts.append((usage(compiled).spilled, compiled))
            if not attempts[-1][0]:
                break
        return min(attempts, key=lambda attempt: attempt[0])[1]

    def _compile(self, options: dict[str, Any]) -> Any:
        with cache.guarded():
            compiled = despite_threads(lambda: triton.compile(self.syntax(), self.target, options))
            cache.require_whole(triton.binary(compiled))
        return compiled

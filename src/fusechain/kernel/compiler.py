"""Calling Triton's compiler. This imports no PyTorch, so that a worker process starts quickly."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..graph.code import execute
from . import cache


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
        import triton
        from triton.backends.compiler import GPUTarget

        with cache.guarded():
            compiled = triton.compile(self.syntax(), GPUTarget(*self.target), self.options)
            cache.require_whole(compiled.kernel)
        return compiled

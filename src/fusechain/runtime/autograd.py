"""The bridge to autograd: one node for the whole chain, whose backward is another chain."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.chain import Chain, UnsupportedError
from ..tracing import gradient

Run = Callable[[Sequence[Tensor], Sequence[Any]], Sequence[Tensor]]


class Backward(NamedTuple):
    chain: Chain
    run: Run
    reads: list[int]  # Places among the saved tensors.
    reaches: dict[int, int]  # From a place among the inputs to that of its gradient.


class Differentiable:
    """A chain, with the gradients of the inputs at the places `wanted`. `runner` makes a chain callable."""

    def __init__(self, chain: Chain, wanted: Sequence[int], runner: Callable[[Chain], Run]) -> None:
        self.chain, self.forward, self._runner = chain, runner(chain), runner
        self._wanted = [chain.inputs[place] for place in wanted]
        active = gradient.dependents(chain, self._wanted)
        self.tracked = tuple(place for place, output in enumerate(chain.outputs) if output in active)
        self.untracked = [place for place in range(len(chain.outputs)) if place not in self.tracked]
        # A result that only its own gradient needs isn't saved: callers change such results in place.
        self._reused = gradient.worth_saving(chain)
        read = set()
        for place in self.tracked:
            with contextlib.suppress(UnsupportedError):  # Raised again if that gradient ever arrives.
                read.update(gradient.backward(chain, self._wanted, [chain.outputs[place]], self._reused)[1])
        self._saved = [node for node in (*chain.inputs, *chain.outputs) if node in read]
        self.saved = [(*chain.inputs, *chain.outputs).index(node) for node in self._saved]
        self._backwards: dict[tuple[int, ...], Backward] = {}

    def __call__(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> tuple[Tensor, ...]:
        return FusedChain.apply(self, values, *tensors)

    def backward(self, given: tuple[int, ...]) -> Backward:
        """The backward for gradients of the outputs at the places `given`."""
        if given not in self._backwards:
            outputs = [self.chain.outputs[place] for place in given]
            chain, read, reached = gradient.backward(self.chain, self._wanted, outputs, self._reused)
            reads = [self._saved.index(node) for node in read]
            reaches = {self.chain.inputs.index(node): place for node, place in reached.items()}
            self._backwards[given] = Backward(chain, self._runner(chain), reads, reaches)
        return self._backwards[given]


class FusedChain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Differentiable, values: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(chain.forward(tensors, values))
        everything = tensors + outputs
        ctx.save_for_backward(*[everything[place] for place in chain.saved])
        ctx.mark_non_differentiable(*[outputs[place] for place in chain.untracked])
        ctx.set_materialize_grads(False)
        ctx.chain, ctx.values = chain, values
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        chain: Differentiable = ctx.chain
        if torch.is_grad_enabled():
            raise UnsupportedError(f"{chain.chain.name} is fused, and has no second derivative: drop create_graph=True")
        results: list[Tensor | None] = [None] * len(chain.chain.inputs)
        if given := tuple(place for place in chain.tracked if gradients[place] is not None):
            backward, saved = chain.backward(given), ctx.saved_tensors
            tensors: list[Any] = [*(gradients[place] for place in given), *(saved[place] for place in backward.reads)]
            outputs = backward.run(tensors, ctx.values)
            for place, output in backward.reaches.items():
                results[place] = outputs[output]
        return (None, None, *results)

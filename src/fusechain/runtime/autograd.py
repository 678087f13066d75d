"""The bridge to autograd: one node for the whole chain, whose backward is another chain."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.chain import Chain, UnsupportedError
from ..steps.quantization import zero_or_refuse
from ..tracing import gradient
from ..tracing.arguments import PLAIN
from . import torch_internals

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
        read, self.refusals = set(), dict[int, str]()
        for place in self.tracked:
            try:
                read.update(gradient.backward(chain, self._wanted, [chain.outputs[place]], self._reused)[1])
            except UnsupportedError as error:  # Raised again if that gradient ever arrives.
                self.refusals[place] = str(error)
        if not read.isdisjoint(chain.written):
            raise UnsupportedError(f"{chain.name} changes an argument in place, but its gradient needs the old values")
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
        if chain.refusals:
            ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd.
            return torch.compiler.disable(_backward)(ctx, gradients)
        return _backward(ctx, gradients)


def _backward(ctx: Any, gradients: Sequence[Any]) -> tuple[Tensor | None, ...]:
    chain: Differentiable = ctx.chain
    if torch.is_grad_enabled():
        raise UnsupportedError(f"{chain.chain.name} is fused, and has no second derivative: drop create_graph=True")
    results: list[Any] = [None] * len(chain.chain.inputs)
    given = [place for place in chain.tracked if gradients[place] is not None]
    is_plain = all(type(gradients[place]) in PLAIN for place in given)
    # A compiler gives every result a gradient, so only the running graph can tell which of them are real.
    doubtful = [] if is_plain else [place for place in given if place in chain.refusals]
    if given := [place for place in given if place not in doubtful]:
        backward, saved = chain.backward(tuple(given)), ctx.saved_tensors
        tensors = [*(_in_memory(gradients[place]) for place in given), *(saved[place] for place in backward.reads)]
        found = tensors[: len(given)]
        if backward.chain.outputs:
            found += (backward.run if is_plain else _dispatched(backward.chain))(tensors, ctx.values)
        for place, own in backward.reaches.items():
            results[place] = found[own]
    for place in doubtful:
        zero = zero_or_refuse(gradients[place], chain.refusals[place])
        for own, (shape, dtype) in enumerate(ctx.kinds):
            if ctx.needs_input_grad[own + 2]:
                results[own] = zero.to(dtype).expand(shape) if results[own] is None else results[own] + zero
    return (None, None, *results)


def _in_memory(tensor: Tensor) -> Tensor:
    """Autograd may hand over zeros that have no memory, or values whose negation is still owed."""
    if torch_internals.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


@functools.lru_cache
def _dispatched(chain: Chain) -> Run:
    """A tensor subclass decides for itself what an operator does with it."""
    from .operators import Operator  # It imports this module.

    return Operator(chain)

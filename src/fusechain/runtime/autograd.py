"""The bridge to autograd: one node for the whole chain, whose backward is another chain.

Where one result fed another, as `h` feeds `y` in ``y, h = add_rms_norm(...)``, the gradient at `h` includes the path
through `y`. So `y` passes through a second node, a *tap*, with an edge to `h`. If a hook, `retain_grad` or
`autograd.grad` may observe `h`, the tap computes that path. Otherwise it hands its gradient to the first node, whose
one kernel does it all.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph import strides
from ..graph.chain import Chain, Store
from ..graph.errors import UnsupportedError
from ..graph.expr import Order
from ..graph.nodes import Buffer, Node, buffer
from ..internals import pytorch
from ..kernel.launch import driver
from ..steps.quantization import zero_or_refuse
from ..tracing import gradient
from ..tracing.arguments import PLAIN
from ..tracing.gradient import Saving
from . import modes
from .chunks import is_chunked

Run = Callable[[Sequence[Tensor], Sequence[Any]], Sequence[Tensor]]
Given = tuple[tuple[int, Order | None], ...]  # Which results have a gradient, each with its layout unless contiguous.

# Set where the caller gets another tensor in an output's place, as a DTensor for its local part. It takes the output's
# position and the output. It returns that tensor, and an alias of the output whose gradient flows through it.
PUBLISH = ContextVar[Callable[[int, Tensor], tuple[Tensor, Tensor]] | None]("publish", default=None)


class Backward(NamedTuple):
    chain: Chain
    run: Run
    reads: list[int]  # Positions among the saved tensors.
    reaches: dict[int, int]  # From a position among the sources to that of its gradient.


def longest_row(device: torch.device) -> int:
    target = driver.target_or_h100(device)
    return min(target.longest_row(sums_rows=True), target.tuning.plain.widest_only_reduced)


class Gradients:
    """What one autograd node computes: the gradients of its `sources` from those of its `results`."""

    def __init__(self, whole: Differentiable, results: Sequence[Any], sources: Sequence[Any]) -> None:
        self.chain, self.results, self.sources, self._whole = whole.extended, results, sources, whole
        self.tracked = [position for position, result in enumerate(results) if result in whole.active]
        self.read, self.refusals = set[Node](), dict[int, str]()
        for position in self.tracked:
            try:
                self.read.update(self._derive([(position, None)])[1])
            except UnsupportedError as error:  # Raised again if that gradient ever arrives.
                self.refusals[position] = str(error)
        self._backwards: dict[Given, Backward] = {}

    def _derive(self, given: Collection[tuple[int, Order | None]]) -> tuple[Chain, list[Buffer], dict[Buffer, int]]:
        if self._whole.made:
            return gradient.scaled(self.chain, self.results[self.tracked[0]], self._whole.made)
        wanted = [source for source in self.sources if source in self._whole.active]
        orders = {self.results[position]: order for position, order in given}
        return gradient.backward(self.chain, wanted, orders, self._whole.reused)

    def backward(self, given: Given) -> Backward:
        if given not in self._backwards:
            chain, read, reached = self._derive(given)
            reads = [self._whole.saved.index(node) for node in read]
            reaches = {self.sources.index(node): position for node, position in reached.items()}
            self._backwards[given] = Backward(chain, self._whole.runner(chain), reads, reaches)
        return self._backwards[given]

    def usual_layouts(self) -> Given:
        """Each result's gradient, laid out as that result is."""
        orders = ((position, self.results[position].order) for position in self.tracked)
        return tuple((position, None if order == tuple(sorted(order)) else order) for position, order in orders)

    def __call__(self, ctx: Any, first: Any, gradients: Sequence[Any]) -> list[Tensor | None]:
        """For the node `ctx`. The call's `first` node holds the saved tensors."""
        if torch.is_grad_enabled():
            raise UnsupportedError(f"{self.chain.name} is fused, and has no second derivative: drop create_graph=True")
        found: list[Any] = [None] * len(self.sources)
        arrived = [position for position in self.tracked if gradients[position] is not None]
        is_plain = all(type(gradients[position]) in PLAIN for position in arrived)
        # A compiler gives every result a gradient, so only the running graph can tell which of them are real.
        doubtful = [] if is_plain else [position for position in arrived if position in self.refusals]
        if arrived := [position for position in arrived if position not in doubtful]:
            tensors = [_in_memory(gradients[position]) for position in arrived]
            usual = {} if is_plain else dict(self.usual_layouts())
            backward = self.backward(tuple(zip(arrived, map(_order, tensors) if is_plain else map(usual.get, arrived))))
            # A checkpoint hands each saved tensor out only once, so a tap leaves them for the nodes after it.
            saved = first.unpacked or first.saved_tensors
            first.unpacked = [x.detach() for x in saved] if first.is_packed and ctx is not first else None
            if backward.chain.outputs:
                run = backward.run if is_plain else self._whole.dispatched(backward.chain)
                tensors += run([*tensors, *(saved[position] for position in backward.reads)], first.values)
            for position, own in backward.reaches.items():
                found[position] = tensors[own]
        for position in doubtful:
            zero = zero_or_refuse(gradients[position], self.refusals[position])
            for own, (shape, dtype) in enumerate(ctx.kinds):
                if self.sources[own] in self._whole.active:
                    found[own] = zero.to(dtype).expand(shape) if found[own] is None else found[own] + zero
        return found


class Differentiable:
    """A chain, with the gradients of the inputs `wanted`.

    `runner` makes a chain callable, and so does `operator`, for tensor subclasses, which must see each call.
    """

    def __init__(
        self,
        chain: Chain,
        wanted: Collection[Node],
        saving: Saving,
        runner: Callable[[Chain], Run],
        operator: Callable[[Chain], Run],
    ) -> None:
        self.chain, self.runner, self.dispatched = chain, runner, functools.cache(operator)
        self.active = gradient.dependents(chain, wanted)
        self.made: dict[Buffer, Buffer] = {}  # The gradients that the forward makes, by input.
        self._keep([], saving)
        # The forward stores the rows that it took from a table, to spare a copy of it, and what is costly to redo.
        kept = gradient.parts_read(chain, (saving.copied & self.gradients.read) - self.active)
        given = [chain.outputs[n] for n in self.gradients.tracked if n not in self.gradients.refusals]
        sources, has_logits = [x for x in chain.inputs if x in wanted], is_chunked(chain)
        if not (has_logits and self._make_gradients_at_once(sources, given)):
            kept += gradient.worth_saving(chain, sources, given, saving.longest_row, is_chunked=has_logits)
            if kept:
                self._keep(kept, saving)
        if not self.gradients.read.isdisjoint(chain.written):
            raise UnsupportedError(f"{chain.name} changes an argument in place, but its gradient needs the old values")
        self.forward, buffers = runner(self.extended), (*chain.inputs, *self.extended.outputs)
        self.saved = [node for node in buffers if node in self.gradients.read]
        keepers = dict.fromkeys(saving.copied, _copy) | dict.fromkeys(saving.aliased, Tensor.detach)
        self.keepers = [(buffers.index(node), keepers.get(node)) for node in self.saved]
        self.untracked = [position for position, node in enumerate(chain.outputs) if node not in self.active]
        self._taps: list[tuple[Gradients, list[int], list[int]]] = []
        watched = set[Node](chain.inputs)
        for results, fed in gradient.fed_results(chain, self.active, saving.observable):
            positions, feeders = ([buffers.index(x) for x in xs] for xs in (results + fed, set(fed) - watched))
            self._taps.append((Gradients(self, results, fed), positions, feeders))
            watched.update(fed)

    def _keep(self, values: Sequence[Node], saving: Saving) -> None:
        """Have the forward store these `values` for the backward, in outputs that the caller doesn't get."""
        self.extended, hidden = _storing(self.chain, values)
        self.reused = [*saving.reused, *hidden]
        self.gradients = Gradients(self, self.chain.outputs, self.chain.inputs)

    def _make_gradients_at_once(self, sources: Sequence[Buffer], given: Sequence[Buffer]) -> bool:
        """If the one result is a loss whose gradient each chunk can make for itself, the logits needn't be made twice.

        In fp16 they are, since their gradient would underflow without the factor that comes with the backward.
        """
        has_fp16 = any(node.dtype == torch.float16 for node in self.active)
        if len(self.gradients.tracked) != 1 or len(given) != 1 or given[0].shape or has_fp16:
            return False
        values = gradient.for_a_gradient_of_one(self.chain, sources, given[0])
        extended, hidden = _storing(self.chain, list(values.values()))
        if not (values and is_chunked(extended)):
            return False
        self.extended, self.made = extended, dict(zip(values, hidden))
        self.gradients = Gradients(self, self.chain.outputs, self.chain.inputs)
        return True

    def __call__(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> Sequence[Tensor]:
        modes.keep_for_recomputation()
        outputs = _apply_chain(self, values, *tensors)
        # A compiler makes one node of its whole graph, so nothing inside can be observed.
        if not self._taps or type(outputs[0]) not in PLAIN:
            return outputs
        buffers, count, publish = [*tensors, *outputs], len(tensors), PUBLISH.get()
        first, watched = outputs[self.gradients.tracked[0]].grad_fn, []
        for gradients, positions, feeders in self._taps:
            for position in feeders:
                seen = buffers[position]
                if publish:
                    seen, buffers[position] = publish(position - count, seen)
                watched.append(_Watch(weakref.ref(seen), pytorch.hook_table(seen), seen.grad_fn))
            tapped = _apply_tap(gradients, first, tuple(watched), *[buffers[position] for position in positions])
            for position, tensor in zip(positions, tapped):
                buffers[position] = tensor
        return buffers[count:]


def _storing(chain: Chain, values: Sequence[Node]) -> tuple[Chain, list[Buffer]]:
    hidden = [buffer("saved", value.shape, value.dtype) for value in values]
    return replace(
        chain, outputs=(*chain.outputs, *hidden), stores=(*chain.stores, *map(Store, hidden, values))
    ), hidden


class FusedChain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Differentiable, values: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = chain.forward(tensors, values)
        buffers = (*tensors, *outputs)
        ctx.save_for_backward(*[keep(buffers[n]) if keep else buffers[n] for n, keep in chain.keepers])
        ctx.values, ctx.unpacked, ctx.is_packed = values, None, bool(pytorch.saved_tensor_hooks(False))
        _set_up(ctx, chain.gradients, tensors)
        if chain.untracked:
            ctx.mark_non_differentiable(*[outputs[position] for position in chain.untracked])
        return tuple(outputs[: len(chain.chain.outputs)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, None, *_uncompiled(ctx.gradients)(ctx, ctx, gradients))


class Tap(torch.autograd.Function):
    """It takes some results of a `FusedChain`, then what they were computed from, and returns those results."""

    @staticmethod
    def forward(ctx: Any, gradients: Gradients, first: Any, watched: Any, *tensors: Tensor) -> Any:
        count, ctx.first, ctx.watched = len(gradients.results), first, watched
        _set_up(ctx, gradients, tensors[count:])
        return tuple([tensor.detach() for tensor in tensors[:count]])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, None, None, *_uncompiled(_tap_backward)(ctx, gradients))


# The Python around PyTorch's own `apply` costs 3 µs, and serves only `torch.func`, under which no plan runs.
_apply_chain, _apply_tap = (super(torch.autograd.Function, node).apply for node in (FusedChain, Tap))  # type: ignore[misc]

pytorch.note_prehooks(FusedChain, Tap)


def _tap_backward(ctx: Any, gradients: Sequence[Any]) -> list[Tensor | None]:
    if pytorch.is_plain_backward() and not any(ctx.watched):
        return [*gradients, *[None] * len(ctx.gradients.sources)]
    return [*[None] * len(gradients), *ctx.gradients(ctx, ctx.first, gradients)]


class _Watch(NamedTuple):
    """True if something observes a tensor's gradient. Its hooks outlive the tensor."""

    tensor: weakref.ref[Tensor]
    hooks: dict[int, Any]
    node: Any

    def __bool__(self) -> bool:
        return bool(self.hooks) or pytorch.has_prehook(self.node) or getattr(self.tensor(), "retains_grad", False)


def _set_up(ctx: Any, gradients: Gradients, sources: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.gradients = gradients
    if gradients.refusals:
        ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in sources]


def _copy(tensor: Tensor) -> Tensor:
    """An expanded tensor stays so."""
    if 0 not in tensor.stride():
        return tensor.clone()
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())].clone().expand(tensor.shape)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled autograd would trace into it."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function


def _order(tensor: Tensor) -> Order | None:
    if tensor.is_contiguous():
        return None
    order = strides.memory_order(tensor.shape, tensor.stride())
    return None if order == tuple(sorted(order)) else order


def _in_memory(tensor: Tensor) -> Tensor:
    """Autograd may hand over zeros that have no memory, or values whose negation is still owed."""
    try:
        if type(tensor) in PLAIN and not tensor.data_ptr():
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    except RuntimeError:
        raise UnsupportedError("a fused backward can't take a batch of gradients; run the forward unfused") from None
    return tensor.resolve_neg() if tensor.is_neg() else tensor

"""Compiling ahead of the first call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.tree import map_leaves, tensors_in
from ..patching.patch import ensure_patched, patch_of
from ..runtime import attention
from ..runtime.chunks import is_chunked
from ..runtime.fuse import fused_call
from ..runtime.routes import launches_of
from ..tracing.closure_scan import plain_function
from ..tracing.trace import Trace
from .sandbox import copied, model_of, preserved, run_with_backward

# These arguments of `generate` change no kernel or graph. They may have a state, or fit only the given batch.
_AROUND_THE_STEPS = ("streamer", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
SMALL_BATCHES = 15  # With the given one, and with padding and without, their graphs are as many as a model keeps.


def prewarm(subject: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Compile the kernels for calls like this one, with any number of rows, and for their backward.

    A function isn't run. A model is patched, and it or its method, such as `generate`, is run a few times on
    copies of the arguments, which leaves it as it was.
    """
    if (model := model_of(plain := plain_function(subject))) is not None:
        return _prewarm_model(plain, model, args, kwargs)
    subject, args = fused_call(subject, args)  # type: ignore[assignment]
    fused = subject.fused  # type: ignore[attr-defined]
    found = [fused.prepare(subject, args, kwargs)]
    for unbatched in _shared_by_a_batch(found[0].traced) if found[0] else ():
        with contextlib.suppress(RuntimeError, ValueError):  # The function doesn't broadcast these.
            found.append(fused.prepare(subject, args, kwargs, unbatched))
    for prepared in found:
        if prepared and (prepared.differentiable or is_chunked(prepared.traced.chain)):
            for runner, tensors, values in launches_of(prepared.traced, prepared.differentiable):
                runner.warm_up(tensors, values)


def _prewarm_model(subject: Callable[..., Any], model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    ensure_patched(model)
    if owner := patch_of(model):
        owner.open_sizes()
    is_replayed = getattr(subject, "__name__", "") == "generate"
    kwargs = {name: value for name, value in kwargs.items() if not (is_replayed and name in _AROUND_THE_STEPS)}
    for number, call in enumerate(_variants(args, kwargs, is_replayed=is_replayed)):
        # Only the call as it was given must be valid.
        with preserved(model, call), contextlib.suppress(*[Exception] * bool(number)):
            run_with_backward(subject, model, *copied(call))
    attention.prewarm()


def _variants(args: Any, kwargs: dict[str, Any], *, is_replayed: bool) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The call, then those that a model treats apart: other batches, and with padding or without."""
    size = next((len(x) for x in tensors_in([args, kwargs]) if x.ndim > 1 and len(x)), 0)

    def rebatched(batch: int, x: Any) -> Any:
        if batch == size or not (isinstance(x, Tensor) and x.shape[:1] == (size,)):
            return x
        return x[:batch].clone() if batch < size else torch.cat([x, x])

    for batch in _batches(size, is_replayed=is_replayed):
        given, named = map_leaves(partial(rebatched, batch), (args, kwargs))
        yield given, named
        if isinstance(mask := named.get("attention_mask"), Tensor) and mask.ndim == 2 and mask.numel():
            other = torch.ones_like(mask)
            other[0, 0] = not mask.all()
            yield given, named | {"attention_mask": other}


def _batches(size: int, *, is_replayed: bool) -> list[int]:
    """The given size first. A capture treats 1 apart from the others, and each size that is replayed has a graph."""
    if size == 1:
        return [1, 2, 1] if is_replayed else [1, 2]  # A larger batch may drop the graphs of the smaller ones.
    most = SMALL_BATCHES if is_replayed else 1
    return [size, *range(min(size - 1, most), 0, -1)]


def _shared_by_a_batch(traced: Trace) -> Iterator[list[int]]:
    """In a batch of one, the smaller operands may be tables that a larger batch would share. Yield their places."""
    batches: dict[Any, dict[int, int]] = {}
    for position, operand in enumerate(traced.operands):
        if operand.node.ndim > 1 and traced.values.get(operand.node.shape[0]) == 1:  # type: ignore[arg-type]
            batches.setdefault(operand.node.shape[0], {})[position] = operand.tensor.numel()
    for counts in batches.values():
        for limit in sorted(set(counts.values()))[:-1]:
            yield [position for position, count in counts.items() if count <= limit]

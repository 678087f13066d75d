"""Compiling ahead of the first call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..graph.tree import tensors_in
from ..patching.patch import patch, patch_of
from ..runtime.fuse import fused_call
from ..runtime.routes import launches_of
from ..tracing.closure_scan import plain_function
from ..tracing.trace import Trace
from .sandbox import copied, preserved


def prewarm(subject: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Compile the kernels for calls like this one, with any number of rows, and for their backward.

    A function isn't run. A model is patched, and run once on copies of the arguments, which leaves it as it was.
    """
    if isinstance(model := plain_function(subject), nn.Module):
        return _prewarm_model(model, *copied([args, kwargs]))
    subject, args = fused_call(subject, args)  # type: ignore[assignment]
    fused = subject.fused  # type: ignore[attr-defined]
    found = [fused.prepare(subject, args, kwargs)]
    for unbatched in _shared_by_a_batch(found[0].traced) if found[0] else ():
        with contextlib.suppress(RuntimeError, ValueError):  # The function doesn't broadcast these.
            found.append(fused.prepare(subject, args, kwargs, unbatched))
    for prepared in found:
        if prepared and prepared.differentiable:
            for runner, tensors, values in launches_of(prepared.traced, prepared.differentiable):
                runner.prepare(tensors, values)


def _prewarm_model(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    patch(model)
    if owner := patch_of(model):
        owner.open_sizes()
    with preserved(model):
        results = [result for result in tensors_in(model(*args, **kwargs)) if result.requires_grad]
        if results and (parameters := [parameter for parameter in model.parameters() if parameter.requires_grad]):
            # Only a real backward shows how its gradients lie in memory. A reentrant checkpoint allows none like this.
            with contextlib.suppress(RuntimeError):
                torch.autograd.grad(results, parameters, list(map(torch.ones_like, results)), allow_unused=True)


def _shared_by_a_batch(traced: Trace) -> Iterator[list[int]]:
    """In a batch of one, the smaller operands may be tables that a larger batch would share. Yield their places."""
    batches: dict[Any, dict[int, int]] = {}
    for position, operand in enumerate(traced.operands):
        if operand.node.ndim > 1 and traced.values.get(operand.node.shape[0]) == 1:  # type: ignore[arg-type]
            batches.setdefault(operand.node.shape[0], {})[position] = operand.tensor.numel()
    for counts in batches.values():
        for limit in sorted(set(counts.values()))[:-1]:
            yield [position for position, count in counts.items() if count <= limit]

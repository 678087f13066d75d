"""`verify` and `prewarm`, which take a function or a whole model."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import tools
from ..runtime.verify import Difference, Verification
from ..runtime.verify import verify as verify_function
from ..tracing.captured import plain_function
from ..tracing.trace import map_leaves, tensors_in
from .patch import patch, patch_of, unpatch

Watcher = Callable[[str, Callable[..., Any], Sequence[Any]], None]

# It is shown each chain's name, function and arguments, before the chain runs.
WATCHER = ContextVar[Watcher | None]("watcher", default=None)


def verify(subject: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Compare kernels with PyTorch on copies of these arguments. The result is true if they agree, and prints errors.

    A function is compared in all that it returns or changes. A model is run, and each of its chains is compared on the
    real activations; the worst comes first. A tensor agrees if NaNs and infinities coincide, and its relative error is
    within one unit in the last place of the coarsest float in the chain.
    """
    if not isinstance(model := plain_function(subject), nn.Module):
        return verify_function(subject, *args, **kwargs)
    worst: dict[str, Difference] = {}
    kernels = []

    def compare(name: str, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        found = verify_function(function, *operands)
        kernels.append(found.ran_kernel)
        for difference in found.differences:
            worst[name] = max(worst.get(name, difference), difference, key=_badness)

    with contextlib.ExitStack() as undo, torch.no_grad():
        if not patch_of(model):
            for module in model.modules():  # It may be a part of a patched model, or have patched parts.
                if call := module._compiled_call_impl:
                    undo.callback(setattr, module, "_compiled_call_impl", call)
            patch(model)
            undo.callback(unpatch, model)
        _run(model, args, kwargs, compare)
    differences = sorted((replace(found, name=name) for name, found in worst.items()), key=_badness, reverse=True)
    return Verification(tuple(differences), any(kernels))


def prewarm(subject: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Compile the kernels for calls like this one, with any number of rows, and for their backward.

    A function isn't run. A model is patched, and run once on copies of the arguments, which leaves it as it was.
    """
    if not isinstance(model := plain_function(subject), nn.Module):
        return tools.prewarm(subject, *args, **kwargs)
    patch(model)
    owner: Any = patch_of(model)
    for capture in owner.captures:
        capture.opens_sizes = True
    results = [result for result in tensors_in(_run(model, args, kwargs, None)) if result.requires_grad]
    if results and (parameters := [parameter for parameter in model.parameters() if parameter.requires_grad]):
        # Only a real backward shows how its gradients lie in memory. A reentrant checkpoint allows none like this.
        with contextlib.suppress(RuntimeError):
            torch.autograd.grad(results, parameters, list(map(torch.ones_like, results)), allow_unused=True)


def _badness(difference: Difference) -> tuple[float, float]:
    return difference.error / difference.limit, -difference.equal


class _Detaching(torch.overrides.TorchFunctionMode):
    """`deepcopy` refuses tensors that have a history, as a cache holds after a call outside `no_grad`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def _run(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], watcher: Watcher | None) -> Any:
    """Call the model, and keep it from changing its arguments, its buffers and the random state."""

    def spare(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return leaf if callable(leaf) else copy.deepcopy(leaf)

    with _Detaching():
        args, kwargs = map_leaves(spare, [args, kwargs])
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if model.training else []
    token = WATCHER.set(watcher)
    try:
        with torch.random.fork_rng({p.device for p in model.parameters() if p.is_cuda}):
            return model(*args, **kwargs)
    finally:
        WATCHER.reset(token)
        for buffer, before in buffers:
            buffer.data.copy_(before)

"""Calling a function or a model so that the call leaves no trace."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.tree import leaves, tensors_in
from ..internals import pytorch
from ..patching.replay.snapshot import Snapshot

_STATE_DEPTH = 8  # Of plain objects. diffusers keeps a cache's state five deep.


class _Detaching(torch.overrides.TorchFunctionMode):
    """`deepcopy` refuses tensors that have a history, as a cache holds after a call outside `no_grad`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            tensor, memo = args
            detached = memo.setdefault(object(), tensor.detach())  # It must outlive its id in the memo.
            return memo.setdefault(id(tensor), copy.deepcopy(detached, memo).requires_grad_())
        return function(*args, **(kwargs or {}))


def copied(arguments: Any) -> Any:
    """A deep copy keeps strides, alignment, which tensors share memory, and which require a gradient."""
    kept = {id(leaf): leaf for leaf in leaves(arguments) if callable(leaf) or isinstance(leaf, types.ModuleType)}
    with _Detaching():
        return copy.deepcopy(arguments, kept)


@contextlib.contextmanager
def preserved(model: nn.Module, arguments: Any) -> Iterator[None]:
    """Afterwards the model has the buffers and attributes that it had before, and so has the random state.

    So have the callable `arguments`, such as a logits processor, which aren't `copied`.
    """
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy modules, which a call would initialise; call it once first")
    snapshot, holders = Snapshot(_STATE_DEPTH), [model, *_holders(filter(callable, leaves(arguments)))]
    snapshot.add(holders)
    renormalised = [module.weight for module in model.modules() if getattr(module, "max_norm", None) is not None]
    changing: list[Any] = [
        *(x for each in holders if isinstance(each, nn.Module) for x in each.buffers()),
        *renormalised,
    ]
    buffers = [(buffer, buffer.detach().clone()) for buffer in changing if not buffer.is_meta]
    numpy = getattr(sys.modules.get("numpy"), "random", None)  # PyTorch has imported it, if it is installed.
    draws = random.getstate(), numpy and numpy.get_state()
    try:
        with torch.random.fork_rng({parameter.device for parameter in model.parameters() if parameter.is_cuda}):
            yield
    finally:
        random.setstate(draws[0])
        if numpy:
            numpy.set_state(draws[1])
        snapshot.restore()
        for buffer, before in buffers:
            if (buffer.shape, buffer.device) != (before.shape, before.device):
                buffer.data = before.to(buffer.device)
            elif not torch.equal(buffer, before):
                buffer.data.copy_(before)


def _holders(values: Iterable[Any]) -> Iterator[Any]:
    """The values, with the objects that their methods and partial functions are bound to."""
    for value in values:
        yield value
        if isinstance(value, types.MethodType):
            yield value.__self__
        elif isinstance(value, functools.partial):
            yield from _holders([value.func, *value.args, *value.keywords.values()])


def model_of(subject: Any) -> nn.Module | None:
    """The model itself, or the one whose method it is."""
    owner = getattr(subject, "__self__", subject) if isinstance(subject, types.MethodType) else subject
    return owner if isinstance(owner, nn.Module) and not hasattr(subject, "fused") else None


def run_with_backward(subject: Callable[..., Any], model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """It starts from the loss, if the call returns one. No parameter's gradient changes."""
    results = _roots(subject(*args, **kwargs))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if results and parameters:
        try:
            torch.autograd.grad(results, parameters, list(map(torch.ones_like, results)), allow_unused=True)
        except RuntimeError:  # A reentrant checkpoint allows only a plain backward.
            with contextlib.suppress(RuntimeError), fresh_gradients(parameters):
                again = _roots(subject(*args, **kwargs))
                torch.autograd.backward(again, list(map(torch.ones_like, again)))


def _roots(outputs: Any) -> list[Tensor]:
    return [x for x in tensors_in(getattr(outputs, "loss", None)) or tensors_in(outputs) if x.requires_grad]


@contextlib.contextmanager
def fresh_gradients(tensors: Collection[Tensor]) -> Iterator[None]:
    """A backward within it steps no optimizer, and each leaf then gets back the `grad` that it had."""
    before = [leaf.grad for leaf in tensors]
    try:
        for leaf in tensors:
            leaf.grad = None
        with pytorch.without_optimizer_hooks(tensors):
            yield
    finally:
        for leaf, gradient in zip(tensors, before):
            leaf.grad = gradient

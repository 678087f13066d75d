"""Ask eager PyTorch what one operation does, by running it on tiny tensors.

Its errors, its dtypes under autocast, the layout of its results and what its backward keeps all differ between
operations and between releases. Asking is shorter than a table of them, and can't go out of date.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph import sizes, strides
from ..graph.expr import Order
from ..graph.tree import map_leaves, tensors_in
from . import numbers
from .proxy import Memory, Proxy

_HOST = torch.device("cpu")
_MOST_AXES = 10  # With more, a size of 1 stays 1, or the tensor wouldn't be tiny.


class Answer(NamedTuple):
    dtypes: list[torch.dtype]  # Of each result.
    orders: list[Order]
    saved: list[Memory]  # The operands that its backward keeps.


def ask(function: Callable[..., Any], call: tuple[Any, Any], device: torch.device, *, needs_device: bool) -> Answer:
    """The host answers in microseconds and launches nothing. Only the `device` has its autocast, and all its dtypes."""
    if not needs_device:
        try:
            with _without_host_autocast():
                return _run(function, call, _HOST)
        except RuntimeError:
            if device.type != "cuda":
                raise
    return _run(function, call, device)


def _without_host_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext()


def _run(function: Callable[..., Any], call: tuple[Any, Any], device: torch.device) -> Answer:
    memories: dict[Any, Memory] = {}

    def tiny(leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            return sizes.current().hint(numbers.unwrap(leaf))
        tensor = _tiny_tensor(leaf, device)
        memories[tensor.untyped_storage()] = leaf.memory
        return tensor

    args, kwargs = map_leaves(tiny, call)
    with _saved_storages() as saved:
        results = tensors_in(function(*args, **kwargs))
    return Answer(
        [result.dtype for result in results],
        [_order(result) for result in results],
        [memories[storage] for storage in saved if storage in memories],
    )


def _tiny_tensor(proxy: Proxy, device: torch.device) -> Tensor:
    """Ones, laid out like the proxy. A size that may vary is 2, so that the answer holds for all sizes."""
    known = sizes.current()
    shape = known.resolve(proxy.node.shape) if proxy.ndim <= _MOST_AXES else known.hint(proxy.node.shape)
    shape = [min(size, 2) if isinstance(size, int) else 2 for size in shape]
    stored = tuple(size if step else min(size, 1) for size, step in zip(shape, proxy.strides.steps))
    is_byte = proxy.dtype.is_floating_point and proxy.dtype.itemsize == 1  # Some of these can't be filled.
    steps = strides.dense(stored, proxy.strides.order).steps
    tensor = torch.empty_strided(stored, steps, dtype=torch.uint8 if is_byte else proxy.dtype, device=device)  # type: ignore[arg-type]
    tensor = tensor.fill_(1).view(proxy.dtype) if is_byte else tensor.fill_(1)
    if proxy.tracked and torch.is_grad_enabled():
        tensor = tensor.requires_grad_().clone()  # A leaf couldn't be changed in place.
    return tensor if list(stored) == shape else tensor.expand(shape)


def _order(tensor: Tensor) -> Order:
    """Axes of size 1 have no place in memory, so they keep their own."""
    return strides.memory_order(tensor.shape, [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride())])


@contextlib.contextmanager
def _saved_storages() -> Iterator[list[Any]]:
    saved: list[Any] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.untyped_storage()), lambda x: x)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # The caller has forbidden such hooks. Then nothing counts as kept.
            stack.enter_context(hooks)
        yield saved

"""Ask eager PyTorch what one operation does, by running it on tiny tensors.

Its errors, its dtypes under autocast, the layout of its results and what its backward keeps all differ between
operations and between releases. Asking is shorter than a table of them, and can't go out of date.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph import sizes, strides
from ..graph.expr import Order
from ..graph.tree import map_leaves, tensors_in
from . import numbers
from .memory_format import IMAGE_AXES, may_be_channels_last, pattern, resized
from .proxy import Memory, Proxy

_HOST = torch.device("cpu")
_MOST_AXES = 10  # With more, a size of 1 stays 1, or the tensor wouldn't be tiny.


class Answer(NamedTuple):
    results: list[Tensor]  # Tiny ones.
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
    layout = _real_layout if any(map(has_real_layout, tensors_in(call))) else _general_layout

    def tiny(leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            return sizes.current().hint(numbers.unwrap(leaf))
        tensor = _tiny_tensor(leaf, *layout(leaf), device)
        memories[tensor.untyped_storage()] = leaf.memory
        return tensor

    args, kwargs = map_leaves(tiny, call)
    with _saved_storages() as saved:
        results = tensors_in(function(*args, **kwargs))
    return Answer(results, [memories[storage] for storage in saved if storage in memories])


def _tiny_tensor(proxy: Proxy, shape: Sequence[int], steps: Sequence[int], device: torch.device) -> Tensor:
    """Ones, with the proxy's dtype."""
    stored = [size if step else min(size, 1) for size, step in zip(shape, steps)]
    is_byte = proxy.dtype.is_floating_point and proxy.dtype.itemsize == 1  # Some of these can't be filled.
    tensor = torch.empty_strided(stored, steps, dtype=torch.uint8 if is_byte else proxy.dtype, device=device)
    tensor = tensor.fill_(1).view(proxy.dtype) if is_byte else tensor.fill_(1)
    if proxy.tracked and torch.is_grad_enabled():
        tensor.copy_(tensor.clone().requires_grad_())  # A leaf couldn't be changed in place.
    return tensor if stored == list(shape) else tensor.expand(shape)


def _general_layout(proxy: Proxy) -> tuple[Sequence[int], Sequence[int]]:
    """A tiny shape and its strides, in the proxy's order. A size that may vary is 2, so the answer holds for all."""
    known = sizes.current()
    shape = known.resolve(proxy.node.shape) if proxy.ndim <= _MOST_AXES else known.hint(proxy.node.shape)
    shape = [min(size, 2) if isinstance(size, int) else 2 for size in shape]
    stored = tuple(size if step else min(size, 1) for size, step in zip(shape, proxy.strides.steps))
    dense: Any = strides.dense(stored, proxy.strides.order).steps
    return shape, [step * (size == kept) for step, size, kept in zip(dense, shape, stored)]


def has_real_layout(proxy: Any) -> bool:
    """Whether the answer can depend on its sizes of 0 and 1, and on their strides: see `memory_format`."""
    is_ordered_so = proxy.ndim in IMAGE_AXES and proxy.strides.order[-1] == 1
    return is_ordered_so or may_be_channels_last(sizes.current().hint(proxy.node.shape), proxy.real_strides)


def _real_layout(proxy: Proxy) -> tuple[Sequence[int], Sequence[int]]:
    """The pattern in the traced call, with guards on the sizes."""
    known = sizes.current()
    for size in proxy.node.shape:
        if not known.holds("lt", 1, size):
            known.read(size)
    return pattern(known.hint(proxy.node.shape), proxy.real_strides)


def order_like(example: Tensor, shape: Sequence[int]) -> Order:
    """That of the result for which it stands. Axes of size 1 have no place in memory, so they keep their own."""
    shape = list(map(max, example.shape, shape))
    steps = resized(example.shape, example.stride(), shape)
    return strides.memory_order(shape, [step * (size > 1) for size, step in zip(shape, steps)])


def views_of(function: Callable[..., Any], call: tuple[Any, Any]) -> list[Tensor]:
    """The results of a view operation in the traced call, as meta tensors."""
    hint = sizes.current().hint

    def example(leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return slice(*map(example, (leaf.start, leaf.stop, leaf.step)))
        if isinstance(leaf, Proxy):
            return torch.empty_strided(hint(leaf.node.shape), leaf.real_strides, dtype=leaf.dtype, device="meta")
        return hint(numbers.unwrap(leaf))

    args, kwargs = map_leaves(example, call)
    return tensors_in(function(*args, **kwargs))


@contextlib.contextmanager
def _saved_storages() -> Iterator[list[Any]]:
    saved: list[Any] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.untyped_storage()), lambda x: x)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # The caller has forbidden such hooks. Then nothing counts as kept.
            stack.enter_context(hooks)
        yield saved

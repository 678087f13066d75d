"""What a function returns, as views of buffers. Results share memory where eager PyTorch's would overlap."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch

from ..graph import sizes, strides
from ..graph.chain import Store, topological
from ..graph.errors import UnsupportedError
from ..graph.expr import Order
from ..graph.nodes import Buffer, Detach, Expand, Node, Slice, buffer
from ..graph.tree import leaves, map_leaves
from ..steps import casts
from . import numbers
from .memory_format import exact_order, may_be_channels_last
from .proxy import Memory, Path, Proxy, follow


class Results:
    def __init__(self, name: str, returned: Any, inputs: Collection[Node], device: torch.device) -> None:
        self._name, self._inputs, self._device = name, inputs, device
        self._buffers: dict[Any, Buffer] = {}  # For a whole `Memory`, or for one proxy's part of it, by its id.
        self._proxies = list({id(leaf): leaf for leaf in leaves(returned) if isinstance(leaf, Proxy)}.values())
        self._paths: dict[Memory, list[Path]] = defaultdict(list)
        for proxy in self._proxies:
            original = _original(proxy)
            self._paths[original.memory].append(original.path)
        self.stores: list[Store] = []
        self.has_feeding_view = False
        self.tree = map_leaves(self._result, returned)
        self.outputs = tuple(self._buffers.values())

    def buffers_of(self, memory: Memory) -> list[Node]:
        """The arguments and results that lie in it."""
        keys = [memory, *(id(proxy) for proxy in self._proxies if proxy.memory is memory)]
        return [memory.buffer] if memory.buffer else [self._buffers[key] for key in keys if key in self._buffers]

    def is_visible(self, memory: Memory) -> bool:
        """Whether the caller sees changes to it in place."""
        return memory.buffer is not None and (memory.buffer in self._inputs or memory in self._buffers)

    def _result(self, leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            if isinstance(leaf, torch.Tensor):
                raise UnsupportedError(f"{self._name} returns a tensor that isn't an argument, or computed from one")
            return numbers.unwrap(leaf)
        if leaf.dtype.is_complex:
            raise UnsupportedError(f"{self._name} returns a complex tensor; return torch.view_as_real of it")
        if leaf.device != self._device or (casts.is_host_scalar(leaf.node) and self._device.type == "cuda"):
            raise UnsupportedError(f"{self._name} returns a tensor on the host; compute it outside the function")
        if not self._is_shared(_original(leaf).memory):
            if id(leaf) not in self._buffers:
                self._allocate(id(leaf), leaf.node, _order_of(leaf))
            return self._buffers[id(leaf)]
        self.has_feeding_view |= bool(leaf.path and leaf.tracked and self._feeds_another(leaf))
        return self._view(leaf)

    def _is_shared(self, memory: Memory) -> bool:
        if memory.twin and memory.twin[0].buffer and memory.value.dtype.is_complex:  # A complex argument.
            return True
        pairs = itertools.combinations(self._paths[memory], 2)
        return memory.buffer is not None or not all(itertools.starmap(_are_apart, pairs))

    def _view(self, proxy: Proxy) -> Node:
        memory = proxy.memory
        if memory.viewed is not None or memory.value.dtype.is_complex:
            if not casts.bitcast.made(memory.value) or memory.viewed is None:
                raise UnsupportedError(f"{self._name} returns a view of a complex tensor that others see; clone it")
            return follow(proxy.path, casts.bitcast(self._view(memory.viewed), dtype=memory.value.dtype))
        if memory.buffer is None and memory not in self._buffers:
            self._allocate(memory, memory.value, memory.order)
        elif memory.buffer is not None and memory.buffer not in self._inputs:
            self._buffers[memory] = memory.buffer
        return follow(proxy.path, memory.buffer or self._buffers[memory])

    def _allocate(self, key: Any, value: Node, order: Order) -> None:
        self._buffers[key] = buffer(
            f"out_{len(self._buffers) + 1}" if self._buffers else "out", value.shape, value.dtype, order
        )
        self.stores.append(Store(self._buffers[key], value))

    def _feeds_another(self, view: Proxy) -> bool:
        computed = [other.node for other in self._proxies if other.tracked and other.memory is not view.memory]
        return view.node in topological(computed, lambda node: () if isinstance(node, Detach) else node.operands)


def _order_of(result: Proxy) -> Order:
    """What the caller does with an image can depend on the strides of its axes of size 1, so they are eager's too."""
    known, real = sizes.current(), result.real_strides
    shape, order = known.hint(result.node.shape), result.strides.order
    if not (may_be_channels_last(shape, real) and all(real) and all(shape)):
        return order
    exact = exact_order(shape, real)
    if strides.dense(shape, exact).steps == strides.dense(shape, order).steps:
        return order
    for size, value in zip(result.node.shape, shape):
        if value == 1:
            known.pin(size)
    return exact


def _original(proxy: Proxy) -> Proxy:
    """The value of which this is a view in another dtype, or itself."""
    return proxy if proxy.memory.viewed is None else _original(proxy.memory.viewed)


def _are_apart(a: Path, b: Path) -> bool:
    """Whether two views take different ranges of one axis, as those of `chunk` do."""
    resolve = sizes.current().resolve
    for p, q in zip(a, b):
        if resolve(p.key) != resolve(q.key) or isinstance(p, Expand):
            if not (isinstance(p, Slice) and isinstance(q, Slice) and p.axis == q.axis):
                return False
            ends = [resolve((view.start, view.shape[view.axis], view.step)) for view in (p, q)]
            if not all(isinstance(number, int) for end in ends for number in end):
                return False
            first, second = (range(start, start + length * step, step) for start, length, step in ends)
            return (
                not first
                or not second
                or first[-1] < second[0]
                or second[-1] < first[0]
                or (first.step == second.step and (first.start - second.start) % first.step != 0)
            )
    return False

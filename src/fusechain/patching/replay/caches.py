"""A static twin of transformers' growing cache. A replay needs fixed addresses and sizes, but callers get their own."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from ...graph.tree import map_leaves, tensors_in
from .recording import NotReplayableError
from .snapshot import Snapshot

_GROWING = (DynamicLayer, DynamicSlidingWindowLayer)
_StaticLayer: Any = cache_utils.StaticLayer
_ALIGNMENT = 256  # Bytes.


def own_part(cache: Any) -> Any:
    """Without an encoder's keys and values."""
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def growing_layers(cache: Any) -> list[Any]:
    return [layer for layer in own_part(cache).layers if type(layer) in _GROWING and layer.is_initialized]


def has_recurrent_state(cache: Any) -> bool:
    return any(isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin) for layer in own_part(cache).layers)


def _fixed_layers(cache: Any) -> list[Any]:
    """Those whose tensors keep their sizes: a recurrent state, or an encoder's keys and values."""
    growing, encoders = growing_layers(cache), [] if cache is own_part(cache) else cache.cross_attention_cache.layers
    return [*(layer for layer in own_part(cache).layers if layer not in growing), *encoders]


def kind_of(cache: Any) -> Any:
    """Equal for caches that can share a twin. Raises if this one can have none."""
    own = own_part(cache)
    if type(own) is not DynamicCache or own.offloading:
        raise NotReplayableError(
            f"its cache is {'offloaded' if type(own) is DynamicCache else f'a {type(own).__name__}'}"
        )
    for layer in own.layers:
        if type(layer) not in _GROWING and isinstance(layer, cache_utils.CacheLayerMixin):
            raise NotReplayableError(f"its cache has a {type(layer).__name__}")
    if not (growing := growing_layers(cache)) or len({layer.get_seq_length() for layer in growing}) > 1:
        raise NotReplayableError("its cache has no layers of keys and values that are equally long")
    sizes = [(x.shape[:2], x.shape[3], x.dtype) for layer in growing for x in (layer.keys, layer.values)]
    states = map_leaves(
        lambda x: (x.shape, x.dtype) if isinstance(x, Tensor) else x, list(map(vars, _fixed_layers(cache)))
    )
    return *sizes, repr(states)


def bytes_for(cache: Any, capacity: int) -> int:
    return sum(size for _, _, size in _buffers(cache, capacity))


def _buffers(cache: Any, capacity: int) -> Iterator[tuple[tuple[int, ...], torch.dtype, int]]:
    for x in (x for layer in growing_layers(cache) for x in (layer.keys, layer.values)):
        shape = (*x.shape[:2], capacity, x.shape[3])
        yield shape, x.dtype, math.ceil(math.prod(shape) * x.itemsize / _ALIGNMENT) * _ALIGNMENT


class _Layer(_StaticLayer):
    """It holds all tokens. Where the model has a sliding window, its mask hides the older ones."""

    def __init__(self, keys: Tensor, values: Tensor, length: Tensor, position: Tensor, is_sliding: bool) -> None:
        super().__init__(keys.shape[2])
        self.keys, self.values, self.cumulative_length, self.is_sliding = keys, values, length, is_sliding
        self.batch_size, self.device, self.dtype, self.is_initialized = len(keys), keys.device, keys.dtype, True
        self._position, self.written = position, 0  # In the running step. The length grows only after it.

    def update(self, key_states: Tensor, value_states: Tensor, *unused: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if self.written or key_states.shape[2] != 1:
            raise NotReplayableError("its step adds more than one token to a layer of its cache")
        self.written, position = 1, self._position
        return self.keys.index_copy_(2, position, key_states), self.values.index_copy_(2, position, value_states)

    def get_seq_length(self) -> Tensor:
        return self.cumulative_length + 1 if self.written else self.cumulative_length


class Twin:
    """Its keys and values lie in `memory`, which it shares with the model's other twins."""

    def __init__(self, cache: Any, capacity: int, memory: Tensor) -> None:
        # The length is held twice, so that the masks, whose width is fixed, don't join the chain that writes a token.
        self.capacity, self.length = capacity, torch.zeros(2, dtype=torch.int64, device=memory.device)
        counters = self.length[0], self.length[1:]
        shapes, dtypes, sizes = zip(*_buffers(cache, capacity))
        self._memory = memory[: sum(sizes)]
        parts = zip(self._memory.split(sizes), dtypes, shapes)
        self.buffers = [part.view(dtype)[: math.prod(shape)].view(shape) for part, dtype, shape in parts]
        pairs = zip(growing_layers(cache), self.buffers[::2], self.buffers[1::2])
        layers = {id(layer): _Layer(keys, values, *counters, layer.is_sliding) for layer, keys, values in pairs}
        self._layers, copies = list(layers.values()), dict[int, Any](layers)
        self.cache = copy.deepcopy(cache, copies)
        self.states = tensors_in([vars(copies[id(layer)]) for layer in _fixed_layers(cache)])
        self.tensors = [*counters, *self.buffers, *self.states]
        self._snapshot = Snapshot()
        self._snapshot.add(self.cache)
        self.clear()

    def check_step(self) -> None:
        if not (self._snapshot.is_current(strictly=True) and all(layer.written for layer in self._layers)):
            raise NotReplayableError("its step changes its cache otherwise than by one token in each layer")

    def clear(self) -> None:
        """A mask would hide old values, but not old NaNs."""
        self._memory.zero_()
        self.length.zero_()

    def fill(self, cache: Any, length: int) -> None:
        """Move the cache's contents here. It keeps only its shapes, until `empty_into`."""
        self.clear()
        self.length.fill_(length)
        buffers = iter(self.buffers)
        for layer in growing_layers(cache):
            for name in ("keys", "values"):
                held = getattr(layer, name)
                next(buffers)[:, :, length - held.shape[2] : length] = held
                setattr(layer, name, held.new_empty((*held.shape[:2], 0, held.shape[3])))
        for state, held in zip(self.states, tensors_in(list(map(vars, _fixed_layers(cache))))):
            state.copy_(held)

    def empty_into(self, cache: Any, length: int) -> None:
        for layer, keys, values in zip(growing_layers(cache), self.buffers[::2], self.buffers[1::2]):
            first = max(length - layer.sliding_window + 1, 0) if layer.is_sliding else 0
            layer.keys, layer.values = (x[:, :, first:length].clone() for x in (keys, values))
            if layer.is_sliding:
                layer.cumulative_length = length
        if has_recurrent_state(cache):
            for state, held in zip(self.states, tensors_in(list(map(vars, _fixed_layers(cache))))):
                held.copy_(state)


def tell_length(cache: Any, length: Callable[[], int] | None) -> None:
    """While its twin has the contents, transformers still asks the cache how long it is."""
    for layer in growing_layers(cache):
        vars(layer).update(get_seq_length=functools.partial(length)) if length else vars(layer).pop(
            "get_seq_length", None
        )

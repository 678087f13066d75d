"""A static copy of transformers' growing cache. A replay needs fixed addresses and sizes, but callers get their own."""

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
_LARGE_KEY = 100.0
_HOLLOW: dict[int, tuple[Callable[[], int], Callable[[], None]]] = {}  # For each hollow layer, `length` and `refill`.


def own_part(cache: Any) -> Any:
    """Without an encoder's keys and values."""
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def growing_layers(cache: Any) -> list[Any]:
    return [layer for layer in own_part(cache).layers if type(layer) in _GROWING and layer.is_initialized]


def has_recurrent_state(cache: Any) -> bool:
    return any(isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin) for layer in own_part(cache).layers)


def _fixed_state(cache: Any) -> list[dict[str, Any]]:
    """The attributes of the layers that keep their sizes: a recurrent state, or an encoder's keys and values."""
    growing, encoders = growing_layers(cache), [] if cache is own_part(cache) else cache.cross_attention_cache.layers
    return [vars(layer) for layer in (*own_part(cache).layers, *encoders) if layer not in growing]


def kind_of(cache: Any) -> Any:
    """Equal for caches that can share a static copy. Raises if this one can have none."""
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
    sizes = [
        (x.shape[:2], x.shape[3], x.dtype, _window(layer)) for layer in growing for x in (layer.keys, layer.values)
    ]
    return *sizes, repr(map_leaves(lambda x: (x.shape, x.dtype) if isinstance(x, Tensor) else x, _fixed_state(cache)))


def _window(layer: Any) -> float:
    """How many tokens a step sees of it, its own included."""
    return layer.sliding_window if layer.is_sliding else math.inf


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
        self._position, self.has_new_token = position, False  # In the running step. The length grows only after it.

    def update(self, key_states: Tensor, value_states: Tensor, *unused: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if self.has_new_token or key_states.shape[2] != 1:
            raise NotReplayableError("its step adds more than one token to a layer of its cache")
        self.has_new_token, position = True, self._position
        return self.keys.index_copy_(2, position, key_states), self.values.index_copy_(2, position, value_states)

    def get_seq_length(self) -> Tensor:
        return self.cumulative_length + 1 if self.has_new_token else self.cumulative_length


class StaticCopy:
    """Its keys and values lie in `memory`, which it shares with the model's other static copies."""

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
        self.states = [copies[id(state)] for state in tensors_in(_fixed_state(cache))]
        self.tensors = [*counters, *self.buffers, *self.states]
        self._snapshot = Snapshot()
        self._snapshot.add(self.cache)
        self.clear()

    def check_step(self) -> None:
        if not (self._snapshot.is_current(strictly=True) and all(layer.has_new_token for layer in self._layers)):
            raise NotReplayableError("its step changes its cache otherwise than by one token in each layer")

    def clear(self) -> None:
        """A mask would hide old values, but not old NaNs."""
        self._memory.zero_()
        self.length.zero_()

    def load(self, cache: Any, length: int) -> None:
        self.clear()
        self.length.fill_(length)
        contents = [held for layer in growing_layers(cache) for held in (layer.keys, layer.values)]
        for buffer, held in zip(self.buffers, contents):
            buffer[:, :, length - held.shape[2] : length] = held
        for state, held in zip(self.states, tensors_in(_fixed_state(cache))):
            state.copy_(held)

    def lend(self, cache: Any, length: int) -> None:
        """Refill a cache that was hollow, with views of the buffers."""
        for layer, keys, values in zip(growing_layers(cache), self.buffers[::2], self.buffers[1::2]):
            layer.keys, layer.values = (x[:, :, max(length - _window(layer) + 1, 0) : length] for x in (keys, values))
            if layer.is_sliding:
                layer.cumulative_length = length
        if has_recurrent_state(cache):
            for state, held in zip(self.states, tensors_in(_fixed_state(cache))):
                held.copy_(state)

    def check_windows(self, cache: Any, step: Callable[[], Tensor]) -> None:
        """Each layer must see the first token for as long as it would in the growing cache.

        A model could rely on that cache to drop old tokens, or count its window back from the end of the buffer.
        """
        states = [state.clone() for state in self.states]
        layers = list(zip(map(_window, growing_layers(cache)), self.buffers[::2]))
        for values in self.buffers[1::2]:
            values[:, :, 0] = 1

        def logits(length: int, flipped: list[Tensor]) -> Tensor:
            """If the first token is seen, one sign of its key draws all of a head's attention, and the other none."""
            self.length.fill_(length)
            for state, saved in zip(self.states, states):
                state.copy_(saved)
            for keys in flipped:
                keys[:, :, 0] = -_LARGE_KEY
            found = step().nan_to_num()
            for keys in flipped:
                keys[:, :, 0] = _LARGE_KEY
            return found

        for _, keys in layers:
            keys[:, :, 0] = _LARGE_KEY
        plain = logits(1, [])
        is_right = torch.stack([(logits(1, [keys]) != plain).any() for _, keys in layers]).all()
        for window in {int(window) for window, _ in layers if window < self.capacity}:
            is_right &= (logits(window, []) == logits(window, [keys for own, keys in layers if own == window])).all()
        if not is_right:
            raise NotReplayableError("its window of attention depends on the size of its cache")


class Hollow:
    """It frees the contents of a cache that has a static copy. Touching a layer then calls `refill` first."""

    def __init__(self, cache: Any, length: Callable[[], int], refill: Callable[[], None]) -> None:
        for layer in growing_layers(cache):
            layer.keys, layer.values = (x.new_empty((*x.shape[:2], 0, x.shape[3])) for x in (layer.keys, layer.values))
        self._kinds: list[tuple[Any, Any]] = [(layer, type(layer)) for layer in own_part(cache).layers]
        for layer, kind in self._kinds:
            _HOLLOW[id(layer)], layer.__class__ = (length, refill), _hollow_class(kind)

    def end(self) -> None:
        for layer, kind in self._kinds:
            object.__setattr__(layer, "__class__", kind)
            del _HOLLOW[id(layer)]


@functools.cache
def _hollow_class(kind: type) -> type:
    def get(layer: Any, name: str) -> Any:
        length, refill = _HOLLOW[id(layer)]
        if name == "get_seq_length" and kind in _GROWING:
            return length
        if name not in ("__class__", "is_compileable", "is_sliding"):  # transformers asks for these in each step.
            refill()
        return object.__getattribute__(layer, name)

    def put(layer: Any, name: str, value: Any) -> None:
        _HOLLOW[id(layer)][1]()
        setattr(layer, name, value)

    return type(kind.__name__, (kind,), {"__getattribute__": get, "__setattr__": put})


def own_contents(cache: Any) -> None:
    for layer in growing_layers(cache):
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()

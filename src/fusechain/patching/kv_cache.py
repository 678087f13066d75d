"""Keeps transformers' growing KV cache from cutting a block.

Dynamo would capture ``cache.layers[layer_idx]`` anew for each layer. So while a block runs, that list is replaced by an
object that has the block's own layer as an attribute, and one capture with the cache's update in it serves all layers.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn


def layer_index(block: nn.Module) -> int | None:
    found = {index for module in block.modules() if type(index := vars(module).get("layer_idx")) is int}
    return found.pop() if len(found) == 1 else None


def find(arguments: Iterable[Any], index: int) -> Any:
    """The cache among a block's arguments, if it is of the default kind."""
    caches: Any = sys.modules.get("transformers.cache_utils")
    kind = getattr(caches, "DynamicCache", None)
    for cache in arguments:
        if type(cache) is kind and type(layers := getattr(cache, "layers", None)) is list and 0 <= index < len(layers):
            is_plain = type(layers[index]).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer")
            return cache if is_plain and not getattr(cache, "offloading", True) else None
    return None


class Layers:
    """Any use but of the block's own layer ends the graph, and goes to the real list."""

    def __init__(self, layers: list[Any], index: int) -> None:
        self.real, self.own, self.count = layers, layers[index], len(layers)
        self.layer_idx = index  # Under this name, it is left open like the block's.

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and index == self.layer_idx:
            return self.own
        return self.on_real("__getitem__", index)

    def __setitem__(self, index: Any, layer: Any) -> None:
        self.on_real("__setitem__", index, layer)

    def __iter__(self) -> Iterator[Any]:
        return self.on_real("__iter__")

    def __len__(self) -> int:
        return self.count

    def append(self, layer: Any) -> None:
        self.on_real("append", layer)

    def __reduce__(self) -> Any:
        return list, (self.real,)

    def on_real(self, method: str, *args: Any) -> Any:
        result = getattr(self.real, method)(*args)
        self.own, self.count = self.real[self.layer_idx], len(self.real)
        return result

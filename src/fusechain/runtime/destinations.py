"""`out=`, for every fused function. It is plain PyTorch, so the tracer sees it as stores."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..graph import sizes
from ..graph.tree import leaves
from ..steps.indexing import writable
from ..tracing.arguments import PLAIN, same_view
from . import overlap


def with_out(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with a keyword `out`, unless it has its own."""
    signature = inspect.signature(function)
    if "out" in signature.parameters:
        return function

    @functools.wraps(function)
    def deliver(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if out is None:
            return result
        pairs = list(_pairs(result, out, "out"))
        for name, value, buffer in pairs:
            _check(name, value, buffer)
        if len({id(buffer) for _, _, buffer in pairs}) < len(pairs):
            raise ValueError("out has the same tensor for two results; pass separate memory")
        if sizes.ACTIVE.get() is None:
            _check_overlap(pairs, signature.bind(*args, **kwargs).arguments)
        # A result may be an argument that an earlier copy overwrites.
        values = [value if value is buffer or len(pairs) == 1 else value.clone() for _, value, buffer in pairs]
        for value, (_, _, buffer) in zip(values, pairs):
            if value is not buffer:
                with writable(buffer):
                    buffer.copy_(value)
        return _replace(result, out)

    parameters = [
        *signature.parameters.values(),
        inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None),
    ]
    deliver.__signature__ = signature.replace(parameters=sorted(parameters, key=lambda p: p.kind))  # type: ignore[attr-defined]
    return deliver


def _parts(result: Any, out: Any, name: str) -> list[tuple[Any, Any, str]]:
    """Match one level. A dataclass such as `Quantized` takes another of its kind, or its first fields' buffers."""
    if dataclasses.is_dataclass(result):
        keys = [field.name for field in dataclasses.fields(result) if isinstance(getattr(result, field.name), Tensor)]
        given = [getattr(out, key) for key in keys] if type(out) is type(result) else out
        given = [given] if isinstance(given, Tensor) else given
        if isinstance(given, list | tuple) and len(given) <= len(keys):
            return [(getattr(result, key), buffer, key) for key, buffer in zip(keys, given)]
    elif isinstance(result, list | tuple) and isinstance(out, list | tuple) and len(out) == len(result):
        return [(value, buffer, str(place)) for place, (value, buffer) in enumerate(zip(result, out))]
    raise ValueError(f"{name} is {_describe(out)}, but the result is {_describe(result)}")


def _describe(item: Any) -> str:
    if isinstance(item, list | tuple):
        return f"a tuple of {len(item)}"
    return "None" if item is None else "a tensor" if isinstance(item, Tensor) else f"a {type(item).__name__}"


def _pairs(result: Any, out: Any, name: str) -> Iterator[tuple[str, Tensor, Tensor]]:
    if isinstance(result, Tensor) and isinstance(out, Tensor):
        yield name, result, out
    elif out is not None:
        for value, buffer, key in _parts(result, out, name):
            yield from _pairs(value, buffer, f"{name}[{key}]" if key.isdigit() else f"{name}.{key}")


def _replace(result: Any, out: Any) -> Any:
    if out is None or isinstance(result, Tensor):
        return result if out is None else out
    parts = {key: _replace(value, buffer) for value, buffer, key in _parts(result, out, "out")}
    if dataclasses.is_dataclass(result):
        return dataclasses.replace(result, **parts)  # type: ignore[type-var]
    values = iter(parts.values())
    return result._make(values) if hasattr(result, "_make") else type(result)(values)


def _check(name: str, value: Tensor, buffer: Tensor) -> None:
    if buffer.dtype != value.dtype:
        raise TypeError(f"{name} is {buffer.dtype}, but the result is {value.dtype}")
    if buffer.shape != value.shape:
        raise ValueError(f"{name} has shape {list(buffer.shape)}, but the result has {list(value.shape)}")
    if torch.is_grad_enabled() and (value.requires_grad or buffer.requires_grad):
        raise RuntimeError(f"{name} can't be written while a gradient is required; drop out=, or use torch.no_grad()")


def _check_overlap(pairs: list[tuple[str, Tensor, Tensor]], arguments: dict[str, Any]) -> None:
    written = {name: buffer for name, value, buffer in pairs if value is not buffer}
    others = {
        f"{name}[{place}]" if place else name: tensor
        for name, argument in arguments.items()
        for place, tensor in enumerate(leaves(argument))
        if isinstance(tensor, Tensor) and not any(same_view(tensor, buffer) for buffer in written.values())
    }
    if all(type(tensor) in PLAIN and not tensor.is_meta for tensor in (written | others).values()):
        overlap.check(written, others)

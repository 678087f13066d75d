"""`out=`, for every fused function. It is plain PyTorch, so the tracer sees it as stores."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..graph import sizes, tree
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
        pairs: list[tuple[str, Tensor, Tensor]] = []
        result = _matched(result, out, "out", pairs)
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
        return result

    parameters = [
        *signature.parameters.values(),
        inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None),
    ]
    deliver.__signature__ = signature.replace(parameters=sorted(parameters, key=lambda p: p.kind))  # type: ignore[attr-defined]
    return deliver


def _matched(result: Any, out: Any, name: str, pairs: list[tuple[str, Tensor, Tensor]]) -> Any:
    """The result with the caller's buffers in it. Each of those is added to `pairs`, with its name and value."""
    if out is None:
        return result
    if isinstance(result, Tensor) and isinstance(out, Tensor):
        pairs.append((name, result, out))
        return out
    found, given = tree.branch(result), [out] if isinstance(out, Tensor) else out
    if found and dataclasses.is_dataclass(result):  # It takes another of its kind, or its first tensors' buffers.
        keys = [key for key, item in zip(found.keys, found.items) if isinstance(item, Tensor)]
        given = [getattr(out, key) for key in keys] if type(out) is type(result) else given
        if isinstance(given, list | tuple) and len(given) <= len(keys):
            buffers, fields = dict(zip(keys, given)), zip(found.keys, found.items)
            return found.rebuild([_matched(item, buffers.get(key), f"{name}.{key}", pairs) for key, item in fields])
    elif found and isinstance(result, list | tuple) and isinstance(out, list | tuple) and len(out) == len(result):
        return found.rebuild([_matched(*both, f"{name}[{n}]", pairs) for n, both in enumerate(zip(result, out))])
    raise ValueError(f"{name} is {_describe(out)}, but the result is {_describe(result)}")


def _describe(item: Any) -> str:
    if isinstance(item, list | tuple):
        return f"a tuple of {len(item)}"
    return "None" if item is None else "a tensor" if isinstance(item, Tensor) else f"a {type(item).__name__}"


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
        f"{name}[{position}]" if position else name: tensor
        for name, argument in arguments.items()
        for position, tensor in enumerate(tree.leaves(argument))
        if isinstance(tensor, Tensor) and not any(same_view(tensor, buffer) for buffer in written.values())
    }
    if all(type(tensor) in PLAIN and not tensor.is_meta for tensor in (written | others).values()):
        overlap.check(written, others)

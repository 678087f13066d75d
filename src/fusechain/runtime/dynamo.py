"""A fused call under `torch.compile`. Importing this imports Dynamo, so only a call that Dynamo traces does.

Dynamo sees the call as one opaque function. That runs on fake tensors as any fused call does, and so leaves an
operator in the graph. Only tensors and plain values may cross into it or out, so trees cross as tagged tuples, and
classes and functions as tokens.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..tracing import captured

_VALUES = (torch.Tensor, int, float, str, torch.dtype, torch.device, torch.SymInt, torch.SymFloat)
_OBJECTS: dict[str, Any] = {}
_last = threading.local()


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = _encode((args, kwargs))
    tensors = _opaque(_token(function), arguments)
    result, references = _outcome()
    for holder, name in references:
        _depend_on(_OBJECTS[holder], name)
    return _decode(result, iter(tensors))


@torch.compiler.assume_constant_result
def _token(value: Any) -> str:
    token = f"{getattr(value, '__name__', 'object')} {id(value):x}"
    _OBJECTS[token] = value
    return token


@torch.compiler.assume_constant_result
def _outcome() -> Any:
    """The result's structure, and what the function read from outside, in the call that Dynamo has just run."""
    return _last.outcome


@torch.compiler.allow_in_graph
def _opaque(token: str, arguments: Any) -> tuple[Any, ...]:
    function, (args, kwargs) = _OBJECTS[token], _decode(arguments, iter(()))
    tensors: list[Any] = []
    result = _encode(function(*args, **kwargs), tensors)
    found = captured.references([function, *args, *kwargs.values()])
    _last.outcome = result, tuple((_token(holder), name) for holder, name, _ in found)
    return tuple(tensors)


def _depend_on(holder: Any, name: str) -> None:
    """Read a global, cell or attribute where Dynamo watches, so that a change makes it compile again."""
    _guard(holder[name] if isinstance(holder, dict) else getattr(holder, name))


def _guard(value: Any) -> None:
    if isinstance(value, int | float):
        guard_scalar(value)
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            _guard(part)


def _encode(tree: Any, taken: list[Any] | None = None) -> Any:
    """For a result, tensors and symbolic numbers go to `taken`. Its constants are tokens, which Dynamo can guard."""
    if taken is not None and isinstance(tree, torch.Tensor | torch.SymInt | torch.SymFloat):
        taken.append(tree)
        return ("taken",)
    if tree is None:
        return ("none",)
    if taken is None and isinstance(tree, _VALUES):
        return ("value", tree)
    if isinstance(tree, dict):
        return ("dict", tuple(tree), *[_encode(part, taken) for part in tree.values()])
    if isinstance(tree, list | tuple) and not hasattr(tree, "_fields"):
        return ("list" if isinstance(tree, list) else "tuple", None, *[_encode(part, taken) for part in tree])
    if isinstance(tree, tuple) or (dataclasses.is_dataclass(tree) and not isinstance(tree, type)):
        names = tree._fields if isinstance(tree, tuple) else [field.name for field in dataclasses.fields(tree)]  # type: ignore[attr-defined]
        return ("record", _token(type(tree)), _encode({name: getattr(tree, name) for name in names}, taken))
    return ("object", _token(tree))


def _decode(code: Any, taken: Iterator[Any]) -> Any:
    tag = code[0]
    if tag in ("none", "taken"):
        return next(taken) if tag == "taken" else None
    if tag in ("value", "object"):
        return code[1] if tag == "value" else _OBJECTS[code[1]]
    parts = [_decode(part, taken) for part in code[2:]]
    if tag == "record":
        return _OBJECTS[code[1]](**parts[0])
    return dict(zip(code[1], parts)) if tag == "dict" else parts if tag == "list" else tuple(parts)

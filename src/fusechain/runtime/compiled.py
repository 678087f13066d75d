"""A fused call under `torch.compile`. Importing this imports Dynamo, so only a call that Dynamo traces does.

Dynamo sees the call as one opaque function. That runs on fake tensors as any fused call does, and so leaves an
operator in the graph. Only tensors and plain values may cross into it or out, so trees cross as tagged tuples, and
classes and functions as tokens.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..graph.tree import build_record
from ..internals import dynamo
from ..internals.dynamo import graph_break, guard_scalar
from ..tracing import guards
from .modes import UNFUSED

_VALUES = (torch.Tensor, int, float, str, torch.dtype, torch.device, torch.SymInt, torch.SymFloat)
_ARRAYS = getattr(sys.modules.get("numpy"), "ndarray", ())  # PyTorch has imported NumPy, if it is installed.
_OBJECTS: dict[str, Any] = {}
_last = threading.local()


class _Mode(types.ModuleType):
    """Dynamo can't read a context variable, but it reads a module's attribute for real, and again in its guards."""

    @property
    def is_unfused(self) -> bool:
        return UNFUSED.get()


_mode = _Mode("mode")


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return _outside_graph(function, args, kwargs)
    if not dynamo.CAN_COMPILE:
        return function.fused.function(*args, **kwargs)  # type: ignore[attr-defined]
    _depend_on(_mode, "is_unfused")
    arguments = _encode((args, kwargs))
    tensors = _opaque(_token(function), arguments)
    result, references = _outcome()
    for holder, name in references:
        _depend_on(_OBJECTS[holder], name)
    return _decode(result, iter(tensors))


# `call` is right only when traced whole. After a graph break in it, Dynamo must run it, not compile it in pieces.
if dynamo.CAN_COMPILE:
    dynamo.skip_code(call.__code__)


@torch.compiler.disable
def _outside_graph(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*_with_scalars(args), **_with_scalars(kwargs))


def _with_scalars(tree: Any) -> Any:
    """Dynamo hands a NumPy scalar back as an array with no axes."""
    if type(tree) is dict:
        return {key: _with_scalars(part) for key, part in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(_with_scalars, tree))
    return tree[()] if isinstance(tree, _ARRAYS) and not tree.ndim else tree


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
    if dynamo.tracing_context():  # A backend that keeps Dynamo's graph calls this on every run.
        found = guards.references([function, *args, *kwargs.values()])
        _last.outcome = result, tuple((_token(holder), name) for holder, name, _ in found)
    return tuple(tensors)


def fused_function_of(node: torch.fx.Node) -> Any:
    """The fused function that a node of a captured graph calls, or None."""
    return _OBJECTS[str(node.args[0])] if node.target is _opaque else None


def arguments_of(node_args: Any) -> Any:
    """That function's `args` and `kwargs`, from the node's."""
    return _decode(node_args[1], iter(()))


def _depend_on(holder: Any, name: str) -> None:
    """Read a global, cell or attribute where Dynamo watches, so that a change makes it compile again."""
    _fixed(holder[name] if isinstance(holder, dict) else getattr(holder, name))


def _fixed(value: Any) -> Any:
    """The value with plain numbers for symbolic ones, and guarded."""
    if isinstance(value, int | float):
        return guard_scalar(value)
    if isinstance(value, dict):
        return {key: _fixed(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_fixed(part) for part in value]
        return type(value)(parts) if type(value) in (list, tuple) else value
    if isinstance(value, functools.partial):
        _fixed((value.func, value.args, value.keywords))
    if isinstance(value, str):
        _token(value)  # Dynamo guards a string only once something needs its value.
    for name in _field_names(type(value)):
        _fixed(getattr(value, name))
    if isinstance(value, types.FunctionType) and torch.compiler.is_dynamo_compiling():
        # Dynamo guards only a function's code, which all closures from one factory share.
        _mark(value)
        _fixed(getattr(value, "fusechain_id", None))
    return value


@torch.compiler.assume_constant_result
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()


@torch.compiler.assume_constant_result
def _mark(function: Any) -> None:
    function.fusechain_id = id(function)


def _encode(tree: Any, taken: list[Any] | None = None) -> Any:
    """For a result, tensors and symbolic numbers go to `taken`. Its constants are tokens, which Dynamo can guard."""
    if taken is not None and isinstance(tree, torch.Tensor | torch.SymInt | torch.SymFloat):
        taken.append(tree)
        return ("taken",)
    if tree is None:
        return ("none",)
    if taken is None and isinstance(tree, _ARRAYS):
        graph_break(msg="A fused call got a NumPy value, which Dynamo takes for a tensor. Pass a Python number.")
    if taken is None and isinstance(tree, _VALUES):
        return ("value", tree)
    if isinstance(tree, functools.partial):
        return ("partial", None, *[_encode(part, taken) for part in _fixed((tree.func, tree.args, tree.keywords))])
    if isinstance(tree, types.FunctionType | type):  # PyTorch 2.11 can't trace is_dataclass on a function.
        return ("object", _token(_fixed(tree)))
    if isinstance(tree, dict):
        return ("dict", tuple(tree), *[_encode(part, taken) for part in tree.values()])
    if isinstance(tree, list | tuple) and not hasattr(tree, "_fields"):
        return ("list" if isinstance(tree, list) else "tuple", None, *[_encode(part, taken) for part in tree])
    if isinstance(tree, tuple) or dataclasses.is_dataclass(tree):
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
    if tag == "partial":
        return functools.partial(parts[0], *parts[1], **parts[2])
    if tag == "record":
        return build_record(_OBJECTS[code[1]], list(parts[0]), list(parts[0].values()))
    return dict(zip(code[1], parts)) if tag == "dict" else parts if tag == "list" else tuple(parts)

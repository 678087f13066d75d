"""A fused call under `torch.compile`. Importing this imports Dynamo, so only a call that Dynamo traces does.

Dynamo sees the call as one opaque function. That runs on fake tensors as any fused call does, and so leaves an
operator in the graph. Only tensors and plain values may cross into it or out, so trees cross as tagged tuples, and
classes and functions as tokens.
"""

from __future__ import annotations

import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..graph import tree
from ..internals import dynamo
from ..internals.dynamo import graph_break, guard_scalar
from ..tracing import guards
from .modes import UNFUSED

_VALUES = (torch.Tensor, int, float, str, torch.dtype, torch.device, torch.SymInt, torch.SymFloat)
_ARRAYS = getattr(sys.modules.get("numpy"), "ndarray", ())  # PyTorch has imported NumPy, if it is installed.
# The fused functions in graphs, by token. Each holds the objects that the other tokens of its calls stand for.
_FUNCTIONS = weakref.WeakValueDictionary[str, Any]()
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
    token = _function_token(function)
    _depend_on(_mode, "is_unfused")
    tensors = _opaque(token, _encode((args, kwargs)))
    result, references = _outcome()
    objects = function.fused.objects  # type: ignore[attr-defined]
    for holder, name in references:
        _depend_on(getattr(objects, holder), name)
    return _decode(result, iter(tensors), objects)


torch.compiler.assume_constant_result(tree.field_names)
# `call` is right only when traced whole. After a graph break in it, Dynamo must run it, not compile it in pieces.
if dynamo.CAN_COMPILE:
    dynamo.skip_code(call.__code__)


@torch.compiler.disable
def _outside_graph(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo hands a NumPy scalar back as an array with no axes."""
    if any(isinstance(leaf, _ARRAYS) for leaf in tree.leaves((args, kwargs))):
        args, kwargs = tree.map_leaves(lambda x: x[()] if isinstance(x, _ARRAYS) else x, (args, kwargs))
    return function(*args, **kwargs)


@torch.compiler.assume_constant_result
def _function_token(function: Any) -> str:
    _FUNCTIONS[token := f"{function.__name__} {id(function):x}"] = function
    _last.objects = function.fused.objects
    return token


@torch.compiler.assume_constant_result
def _token(value: Any) -> str:
    setattr(_last.objects, token := f"object_{id(value):x}", value)
    return token


@torch.compiler.assume_constant_result
def _outcome() -> Any:
    """The result's structure, and what the function read from outside, in the call that Dynamo has just run."""
    return _last.outcome


@torch.compiler.allow_in_graph
def _opaque(token: str, arguments: Any) -> tuple[Any, ...]:
    if token not in _FUNCTIONS:
        raise RuntimeError(f"this graph calls the fused function {token}, which has been deleted; keep a reference")
    function, (args, kwargs) = _FUNCTIONS[token], arguments_of((token, arguments))
    result = function(*args, **kwargs)
    if dynamo.tracing_context():  # A backend that keeps Dynamo's graph calls this on every run.
        _last.objects, found = function.fused.objects, guards.references([function, *args, *kwargs.values()])
        _last.outcome = _encode(result, is_result=True), tuple((_token(holder), name) for holder, name, _ in found)
    return tuple(leaf for leaf in tree.leaves(result) if _crosses(leaf))


def fused_function_of(node: torch.fx.Node) -> Any:
    """The fused function that a node of a captured graph calls, or None."""
    return _FUNCTIONS[str(node.args[0])] if node.target is _opaque else None


def arguments_of(node_args: Any) -> Any:
    """That function's `args` and `kwargs`, from the node's."""
    return _decode(node_args[1], iter(()), _FUNCTIONS[node_args[0]].fused.objects)


def _depend_on(holder: Any, name: str) -> None:
    """Read a global, cell or attribute where Dynamo watches, so that a change makes it compile again."""
    _fixed(holder[name] if isinstance(holder, dict) else getattr(holder, name))


def _fixed(value: Any) -> Any:
    """Guard the value throughout. Returns it with plain numbers for symbolic ones."""
    if isinstance(value, int | float):
        return guard_scalar(value)
    if isinstance(value, str):
        _token(value)  # Dynamo guards a string only once something needs its value.
    elif isinstance(value, functools.partial):
        _fixed((value.func, value.args, value.keywords))
    elif isinstance(value, types.FunctionType) and torch.compiler.is_dynamo_compiling():
        # Dynamo guards only a function's code, which all closures from one factory share.
        _mark(value)
        _fixed(getattr(value, "fusechain_id", None))
    elif (found := tree.branch(value)) is not None:
        items = [_fixed(item) for item in found.items]
        return value if found.is_record else found.rebuild(items)
    return value


@torch.compiler.assume_constant_result
def _mark(function: Any) -> None:
    function.fusechain_id = id(function)


def _crosses(leaf: Any) -> bool:
    """Whether a leaf of a result is an output of the graph. The rest are tokens, which Dynamo can guard."""
    return isinstance(leaf, torch.Tensor | torch.SymInt | torch.SymFloat)


def _encode(value: Any, *, is_result: bool = False) -> Any:
    if is_result and _crosses(value):
        return ("output",)
    if not is_result and isinstance(value, _ARRAYS):
        graph_break(msg="A fused call got a NumPy value, which Dynamo takes for a tensor. Pass a Python number.")
    if value is None:
        return ("none",)
    if not is_result and isinstance(value, _VALUES):
        return ("value", value)
    if isinstance(value, functools.partial):
        return ("partial", _encode(_fixed((value.func, value.args, value.keywords))))
    if isinstance(value, types.FunctionType | type):
        return ("object", _token(_fixed(value)))
    if (found := tree.branch(value)) is None:
        return ("object", _token(value))
    items = [_encode(item, is_result=is_result) for item in found.items]
    return ("record" if found.is_record else "container", _token(found.kind), tuple(found.keys), *items)


def _decode(code: Any, outputs: Iterator[Any], objects: Any) -> Any:
    tag = code[0]
    if tag in ("none", "output"):
        return next(outputs) if tag == "output" else None
    if tag in ("value", "object"):
        return code[1] if tag == "value" else getattr(objects, code[1])
    if tag == "partial":
        function, args, keywords = _decode(code[1], outputs, objects)
        return functools.partial(function, *args, **keywords)
    items = [_decode(item, outputs, objects) for item in code[3:]]
    return tree.Branch(getattr(objects, code[1]), code[2], items, tag == "record").rebuild(items)

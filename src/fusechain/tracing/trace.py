"""Run a function on proxies, and collect its chain with everything that the chain assumes of the call."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..graph import expr, sizes
from ..graph.chain import Chain, Node, Store, UnsupportedError, buffer, rewrite, topological
from ..graph.code import Code
from ..graph.expr import Expr, Size
from . import captured, numbers
from .arguments import Arguments, Operand, same_view
from .proxy import UNREADABLE, Proxy, follow
from .tracer import Tracer

# The names that a plan's own text uses.
RESERVED = ("args", "kwargs", "MISS", *expr.NAMESPACE)


@dataclass(frozen=True)
class Trace:
    chain: Chain
    code: Code  # Unpacks `args` and `kwargs` into the operands' variables, and checks all but their sizes.
    operands: tuple[Operand, ...]  # One for each of the chain's inputs.
    numbers: tuple[tuple[str, Size], ...]  # Each number argument's source, and what it must equal.
    names: dict[Expr, str]  # The argument that a symbol stands for.
    guards: tuple[Expr, ...]
    values: dict[Expr, Any]  # The symbols in the traced call.
    result: Any  # What the function returned, with each tensor as a view of a buffer.
    eager_traffic: tuple[int, ...]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        parts = [map_leaves(function, part) for part in tree]
        return tree._make(parts) if hasattr(tree, "_make") else (list if isinstance(tree, list) else tuple)(parts)
    if isinstance(tree, dict):
        return {key: map_leaves(function, part) for key, part in tree.items()}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | Node | Expr) and not captured.is_constant(tree):
        return replace(tree, **{f.name: map_leaves(function, getattr(tree, f.name)) for f in dataclasses.fields(tree)})
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda leaf: found.append(leaf) or leaf, tree)  # type: ignore[func-returns-value]
    return found


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def trace(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device, unbatched: Collection[int] = ()
) -> Trace:
    """Sizes of 1 that meet are taken to grow together, except the first axis of the operands at `unbatched`."""
    traced = _trace(function, args, kwargs, Arguments(Code(RESERVED), device, (), unbatched))
    # A write must show in every argument that is the same view, so those become one operand.
    written = [operand.tensor for operand in traced.operands if operand.node in traced.chain.written]
    if sum(same_view(operand.tensor, tensor) for operand in traced.operands for tensor in written) > len(written):
        return _trace(function, args, kwargs, Arguments(Code(RESERVED), device, written, unbatched))
    return traced


def _trace(function: Any, args: Sequence[Any], kwargs: dict[str, Any], arguments: Arguments) -> Trace:
    known = sizes.Sizes()
    token = sizes.ACTIVE.set(known)
    try:
        args, kwargs = _stand_ins(function, args, kwargs, arguments)
        arguments.doubt_widths()
        survey = arguments.require_captured(function)
        with Tracer(arguments.device) as tracer:
            returned = function(*args, **kwargs)
        if survey.has_user_code:
            survey = arguments.require_captured(function)  # The call may have imported modules.
        # The named operations take their dtypes from their floating operands.
        is_named = not survey.has_user_code and str(function.__module__).startswith("fusechain.")
        has_floats = any(operand.node.dtype.is_floating_point for operand in arguments.operands)
        modes = survey.names if is_named and has_floats else {*survey.names, "get_default_dtype"}
        for condition in captured.mode_conditions(arguments.code, modes):
            arguments.require(condition)
        if tracer.reads_autocast:
            enabled = torch.is_autocast_enabled
            arguments.require(f"{arguments.code.constant(enabled)}('cuda') is {enabled('cuda')}")
        return _finish(getattr(function, "__name__", "chain"), returned, arguments, tracer, known)
    finally:
        sizes.ACTIVE.reset(token)


def _stand_ins(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], arguments: Arguments
) -> tuple[list[Any], dict[str, Any]]:
    code, signature = arguments.code, inspect.signature(function)
    if not isinstance(inspect.unwrap(function), types.FunctionType | types.BuiltinFunctionType | functools.partial):
        raise UnsupportedError(f"fuse takes a plain function, but got a {type(inspect.unwrap(function)).__name__}")
    given = signature.bind(*args, **kwargs).arguments
    positional = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    arguments.require(f"len(args) == {len(args)} and len(kwargs) == {len(kwargs)}")
    variables = [code.name("argument") for _ in args]
    code.add(f"[{', '.join(variables)}] = args")
    names = [*positional, *(f"arg{place}" for place in range(len(positional), len(args)))]
    new_args = [arguments.visit(*item) for item in zip(args, variables, names)]
    new_kwargs = {
        key: arguments.visit(value, code.assign("argument", f"kwargs.get({key!r}, MISS)"), key)
        for key, value in kwargs.items()
    }
    for name, parameter in signature.parameters.items():
        default = parameter.default
        if name in given or default is parameter.empty or parameter.kind == parameter.POSITIONAL_ONLY:
            continue
        # A default is a run-time value too, so that giving another one later compiles nothing.
        if type(default) is float:
            new_kwargs[name] = arguments.number(default, repr(default), name)
        elif not (captured.is_choice(default) or type(default) in (int, str)):
            new_kwargs[name] = arguments.visit(default, code.constant(default), name)
    return new_args, new_kwargs


def _finish(name: str, returned: Any, arguments: Arguments, tracer: Tracer, known: sizes.Sizes) -> Trace:
    inputs = tuple(operand.node for operand in arguments.operands)
    stores: list[Store] = []
    outputs: dict[Any, Node] = {}

    def settle(leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            if isinstance(leaf, torch.Tensor):
                raise UnsupportedError(f"{name} returns a tensor that isn't an argument, or computed from one")
            return numbers.unwrap(leaf)
        if leaf.dtype.is_complex:
            raise UnsupportedError(f"{name} returns a complex tensor; return torch.view_as_real of it")
        memory = leaf.memory
        if memory.buffer is not None:
            if memory.buffer not in inputs:
                outputs[memory] = memory.buffer
            return follow(leaf.path, memory.buffer)
        if id(leaf) not in outputs:
            outputs[id(leaf)] = buffer("out", leaf.node.shape, leaf.dtype, leaf.order)
            stores.append(Store(outputs[id(leaf)], leaf.node))
        return outputs[id(leaf)]

    result = map_leaves(settle, returned)
    stores += [
        store for memory in tracer.changed if memory.buffer in inputs or memory in outputs for store in memory.stores()
    ]
    for width in known.widths:
        known.pin_widths(width)
    chain = Chain(name, (), inputs, tuple(outputs.values()), tuple(stores))
    nodes = topological([*chain.nodes(), *(leaf for leaf in leaves(result) if isinstance(leaf, Node))])
    if any(node.op == UNREADABLE for node in nodes):
        raise UnsupportedError(f"{name} reads a tensor after an indexed write to it")
    new = rewrite(
        nodes, lambda _, node: replace(node, shape=known.resolve(node.shape), attrs=known.resolve(node.attrs))
    )
    used = set(expr.symbols(tuple((node.shape, node.attrs) for node in new.values())))
    return Trace(
        chain=replace(chain.mapped(new), symbols=tuple(symbol for symbol in known.hints if symbol in used)),
        code=arguments.code,
        operands=tuple(replace(operand, node=new[operand.node]) for operand in arguments.operands),
        numbers=tuple((source, known.resolve(symbol)) for source, symbol in arguments.numbers),
        names=arguments.names,
        guards=tuple(dict.fromkeys(g for g in known.resolve(tuple(known.guards)) if isinstance(g, Expr))),
        values=known.hints,
        result=map_leaves(lambda leaf: new[leaf] if isinstance(leaf, Node) else known.resolve(leaf), result),
        eager_traffic=known.hint(tuple(tracer.eager_traffic)),
    )

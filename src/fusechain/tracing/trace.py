"""Run a function on proxies, and collect its chain with everything that the chain assumes of the call."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..graph import expr, sizes, tree
from ..graph.chain import Chain, rewrite, topological
from ..graph.code import Code
from ..graph.errors import UnsupportedError
from ..graph.expr import Expr, Size
from ..graph.nodes import Node
from ..graph.tree import leaves, map_leaves
from . import effects, guards, logits
from .arguments import Arguments, Input, order_of, same_view
from .closure_scan import ClosureScan
from .proxy import Unreadable
from .results import Results
from .torch_mode import Tracer

# The names that a plan's own text uses.
RESERVED = ("plan", "args", "kwargs", "MISS", *expr.NAMESPACE)


@dataclass(frozen=True)
class Trace:
    chain: Chain
    device: torch.device
    code: Code  # Unpacks `args` and `kwargs` into the operands' variables, and checks all but their sizes.
    operands: tuple[Input, ...]  # One for each of the chain's inputs.
    numbers: tuple[tuple[str, Size], ...]  # Each number argument's source, and what it must equal.
    names: dict[Expr, str]  # The argument that a symbol stands for.
    guards: tuple[Expr, ...]
    values: dict[Expr, Any]  # The symbols in the traced call.
    result: Any  # What the function returned, with each tensor as a view of a buffer.
    # For each of eager PyTorch's kernels, the tensors that it moves. Of a view and its memory, the smaller counts.
    eager_traffic: Sequence[Sequence[tuple[Node, ...]]]
    # The buffers that eager PyTorch would keep for its backward, and those of which it would keep a converted copy.
    saved: frozenset[Node]
    saved_as_copy: frozenset[Node]
    needs_pytorch: bool  # A returned view has fed another result, and only PyTorch's graph gives its whole gradient.


def trace(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device, unbatched: Collection[int] = ()
) -> Trace:
    """Sizes of 1 that meet are taken to grow together, except the first axis of the operands at `unbatched`."""

    def attempt(merged: Sequence[torch.Tensor] = ()) -> Trace:
        arguments = functools.partial(Arguments, device=device, merged=merged, unbatched=unbatched)
        guess = any(map(_is_channels_last, tree.tensors_in([args, kwargs])))
        traced, has_images = _trace(function, args, kwargs, arguments(Code(RESERVED), has_images=guess))
        if has_images != guess:
            traced, _ = _trace(function, args, kwargs, arguments(Code(RESERVED), has_images=has_images))
        return traced

    traced = effects.unless_repeated(attempt)
    # A write must show in every argument that is the same view, so those become one operand.
    written = [operand.tensor for operand in traced.operands if operand.node in traced.chain.written]
    if sum(same_view(operand.tensor, tensor) for operand in traced.operands for tensor in written) > len(written):
        return attempt(written)
    return traced


def _trace(function: Any, args: Sequence[Any], kwargs: dict[str, Any], arguments: Arguments) -> tuple[Trace, bool]:
    """Also returns whether the operands have turned out to be images, whose height and width must stay open."""
    known = sizes.Sizes()
    token = sizes.ACTIVE.set(known)
    try:
        name, given = getattr(function, "__name__", "chain"), [function, *args, *kwargs.values()]
        scan = arguments.scan = ClosureScan(given)
        known.are_read = scan.tests_number_types
        args, kwargs = _stand_ins(function, args, kwargs, arguments)
        arguments.doubt_widths()
        arguments.require_captured(scan)
        variables: set[str] = set()
        with effects.refused(name, scan, [*args, *kwargs.values()], variables), Tracer(arguments.device) as tracer:
            returned = function(*args, **kwargs)
        if scan.has_user_code:
            arguments.require_captured(scan := ClosureScan(given))  # The call may have imported modules.
        for condition in _mode_conditions(function, scan, variables, arguments, tracer):
            arguments.code.require(condition)
        arguments.require_memory_formats()
        has_image = any(_is_image(operand, known) for operand in arguments.operands)
        return _finish(name, returned, arguments, tracer, known), has_image
    finally:
        sizes.ACTIVE.reset(token)


def _is_channels_last(x: torch.Tensor) -> bool:
    return x.ndim >= 4 and x.layout == torch.strided and not x.is_nested and order_of(x)[-1] == 1


def _is_image(operand: Input, known: sizes.Sizes) -> bool:
    """By its layout, and by what the function has done."""
    if len(shape := operand.node.shape) < 4:
        return False
    channels, *space = (size in known.reduced for size in shape[1:])
    if known.meets_image or (channels and not any(space) and known.hint(shape[-1]) > 1):
        return True
    has_rows = space[-1] and not space[-2]  # As in a norm of each head.
    return not has_rows and (known.meets_channel_table or _is_channels_last(operand.tensor))


def _mode_conditions(
    function: Any, scan: ClosureScan, variables: set[str], arguments: Arguments, tracer: Tracer
) -> Iterator[str]:
    code, kind = arguments.code, arguments.device.type
    # The named operations take their dtypes from their floating operands.
    is_named = not scan.has_user_code and str(function.__module__).startswith("fusechain.")
    has_floats = any(operand.node.dtype.is_floating_point for operand in arguments.operands)
    modes = scan.names if is_named and has_floats else {*scan.names, "get_default_dtype"}
    yield from guards.mode_conditions(code, modes)
    yield from guards.query_conditions(code, scan)
    yield from guards.method_conditions(code, scan)
    yield from guards.environment_conditions(code, variables)
    if tracer.reads_autocast:
        yield f"{code.constant(torch.is_autocast_enabled)}({kind!r}) is {torch.is_autocast_enabled(kind)}"
        if torch.is_autocast_enabled(kind):
            yield from guards.mode_conditions(code, ["get_autocast_dtype"])
    if switches_on := not scan.names.isdisjoint(["enable_grad", "set_grad_enabled"]):
        yield from guards.mode_conditions(code, ["is_grad_enabled"])
    if switches_on or "requires_grad" in scan.names:
        yield from (f"{x.variable}.requires_grad is {x.tensor.requires_grad}" for x in arguments.operands)


def _stand_ins(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], arguments: Arguments
) -> tuple[list[Any], dict[str, Any]]:
    code, signature = arguments.code, inspect.signature(function)
    if not isinstance(inspect.unwrap(function), types.FunctionType | types.BuiltinFunctionType | functools.partial):
        raise UnsupportedError(f"fuse takes a plain function, but got a {type(inspect.unwrap(function)).__name__}")
    given = signature.bind(*args, **kwargs).arguments
    positional = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    arguments.code.require(f"len(args) == {len(args)} and len(kwargs) == {len(kwargs)}")
    names = [*positional, *(f"arg{position}" for position in range(len(positional), len(args)))]
    variables = [code.name(name) for name in names[: len(args)]]
    code.unpack(variables, "args")
    new_args = [arguments.visit(*item) for item in zip(args, variables, names)]
    new_kwargs = {
        key: arguments.visit(value, code.assign(key, f"kwargs.get({key!r}, MISS)"), key)
        for key, value in kwargs.items()
    }
    for name, parameter in signature.parameters.items():
        default = parameter.default
        if name in given or default is parameter.empty or parameter.kind == parameter.POSITIONAL_ONLY:
            continue
        # A default is a run-time value too, so that giving another one later compiles nothing.
        if type(default) is float:
            new_kwargs[name] = arguments.number(default, repr(default), name)
        elif not (tree.is_singleton(default) or type(default) in (int, str)):
            new_kwargs[name] = arguments.visit(default, code.constant(default, name), name)
    return new_args, new_kwargs


def _finish(name: str, returned: Any, arguments: Arguments, tracer: Tracer, known: sizes.Sizes) -> Trace:
    results = Results(name, returned, {operand.node for operand in arguments.operands}, arguments.device)
    result, stores = results.tree, results.stores
    stores += [store for memory in tracer.changed if results.is_visible(memory) for store in memory.stores()]
    for width in known.widths:
        known.pin_widths(width)
    operands = arguments.on_device(topological(node for store in stores for node in (store.target, store.value)))
    chain = Chain(name, (), tuple(operand.node for operand in operands), results.outputs, tuple(stores))
    nodes = topological([*chain.nodes(), *(leaf for leaf in leaves(result) if isinstance(leaf, Node))])
    if any(isinstance(node, Unreadable) for node in nodes):
        raise UnsupportedError(f"{name} reads a tensor after an indexed write to it")
    new: dict[Node, Any] = rewrite(nodes, lambda _, node: node.with_numbers(known.resolve))
    used = set(expr.symbols(tuple(node.key for node in new.values())))
    copies = topological(tracer.saved, lambda memory: filter(None, [memory.copy_of]))
    return Trace(
        chain=replace(
            logits.with_slices_first(chain.mapped(new)),
            symbols=tuple(symbol for symbol in known.hints if symbol in used),
        ),
        device=arguments.device,
        code=arguments.code,
        operands=tuple(replace(operand, node=new[operand.node]) for operand in operands),
        numbers=tuple((source, known.resolve(symbol)) for source, symbol in arguments.numbers),
        names={known.resolve(symbol): name for symbol, name in reversed(arguments.names.items())},
        guards=tuple(dict.fromkeys(g for g in known.resolve(tuple(known.guards)) if isinstance(g, Expr))),
        values=known.hints,
        result=map_leaves(lambda leaf: new[leaf] if isinstance(leaf, Node) else known.resolve(leaf), result),
        needs_pytorch=results.has_feeding_view,
        eager_traffic=tracer.eager_traffic,
        saved=frozenset(new[x] for memory in tracer.saved for x in results.buffers_of(memory) if x in new),
        saved_as_copy=frozenset(new[x] for memory in copies for x in results.buffers_of(memory) if x in new),
    )

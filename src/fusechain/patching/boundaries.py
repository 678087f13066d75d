"""What a capture leaves out or open, so that one serves all layers and sizes."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import numbers
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch.nn import Module

from ..internals import dynamo, pytorch
from . import kv_cache
from .roles import origin_of
from .wrappers import wrappers_of

LINE_NODES = 64  # From one line, once sizes have changed. More come from a loop over tokens.
WRAPS = "it wraps a module's forward, which is captured apart"
_TRIES = (ast.Try, getattr(ast, "TryStar", ast.Try))


def layer_numbers(modules: list[Module]) -> set[str]:
    """The names of int attributes that differ in all modules of a class. Fixed, they would need a capture for each."""
    found: dict[tuple[type, str], list[int]] = defaultdict(list)
    for module in modules:
        for name, value in vars(module).items():
            if type(value) is int and name.isidentifier():
                found[type(module), name].append(value)
    # Widths may differ too, but a number counts layers only while it is below the number of modules.
    return {name for (_, name), seen in found.items() if 1 < len(seen) == len(set(seen)) and max(seen) < len(modules)}


def state_classes(values: Iterable[Any], depth: int = 2) -> Iterator[type]:
    """The classes of those objects that keep something for each layer, as a KV cache does."""
    for value in values:
        if isinstance(value, dict | list | tuple):
            yield from state_classes(value.values() if isinstance(value, dict) else value, depth - 1) if depth else ()
        elif not (callable(value) or isinstance(value, torch.Tensor | types.ModuleType | kv_cache.Layers)):
            held = getattr(value, "__dict__", {}).values()
            lists = [item.values() if isinstance(item, dict) else item for item in held if type(item) in (list, dict)]
            if any(not items or not all(isinstance(item, numbers.Number) for item in items) for items in lists):
                yield type(value)


def opaque_functions(modules: Iterable[Module], states: Iterable[type]) -> Iterator[tuple[Any, str]]:
    """The functions that run between captures, each with the reason."""
    calls = [(hook, "it is a hook") for table in pytorch.GLOBAL_HOOKS for hook in table.values()]
    calls.append((kv_cache.Layers.on_real, "it reads other layers of the KV cache"))
    for module in modules:
        calls += [(hook, "it is a hook") for table in pytorch.hook_tables(module) for hook in table.values()]
        calls += [(wrapper, WRAPS) for wrapper in wrappers_of(module)]
    for owner in (owner for kind in states for owner in kind.__mro__):
        methods = [method for name, method in vars(owner).items() if not name.startswith(("__getattr", "__setattr"))]
        calls += [(method, "its object keeps state for each layer") for method in methods]
    for call, reason in calls:
        while not isinstance(call, types.FunctionType) and (inner := _inner(call)):
            call = inner
        if isinstance(call, types.FunctionType):
            yield call, reason


def _inner(call: Any) -> Any:
    if isinstance(call, functools.partial | types.MethodType):
        return call.func if isinstance(call, functools.partial) else call.__func__
    method = inspect.getattr_static(type(call), "__call__", None)
    return method if isinstance(method, types.FunctionType) else None


def frame_objection(frame: Any) -> str:
    """Why a frame, and all that it calls, must run as it is."""
    is_custom = any(isinstance(value, torch.autograd.function.FunctionCtx) for value in frame.f_locals.values())
    return "it is a custom autograd.Function" if is_custom else ""


@functools.lru_cache(maxsize=4096)
def may_catch(code: types.CodeType, line: int) -> bool:
    """Whether an error at this line of a function may be caught in that function."""
    opnames = {instruction.opname for instruction in dis.get_instructions(code)}
    if "POP_EXCEPT" not in opnames:
        return False
    if (guarded := _guarded_lines("".join(linecache.getlines(code.co_filename)))) is None:
        return not opnames.isdisjoint(["CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH"])
    return any(line in lines and lines.start >= code.co_firstlineno for lines in guarded)


@functools.lru_cache(maxsize=16)
def _guarded_lines(source: str) -> list[range] | None:
    """The bodies of a file's `try` statements that have a handler, and of `with suppress(...)`. None without source."""
    try:
        nodes: list[Any] = list(ast.walk(ast.parse(source or "?")))
    except SyntaxError:
        return None
    tries = [node for node in nodes if isinstance(node, _TRIES) and node.handlers]  # type: ignore[attr-defined]
    withs = [node for node in nodes if isinstance(node, ast.With) and "suppress" in "".join(map(ast.dump, node.items))]
    return [range(node.lineno, (node.body[-1].end_lineno or 0) + 1) for node in (*tries, *withs)]


def screened(backend: Callable[..., Any], module: fx.GraphModule, inputs: Any) -> Any:
    """Refuse a graph that would run or start slower than the model's own code."""
    nodes = list(module.graph.nodes)
    for node in nodes:
        if dynamo.needs_inductor(node):
            raise NotImplementedError(f"it uses {dynamo.subgraph_name(node)}, which is fast only under Inductor")
    is_open = any(
        isinstance(size, torch.SymInt) for node in nodes for size in getattr(dynamo.value_of(node), "shape", ())
    )
    lines = Counter(origin_of(node) for node in nodes if node.op.startswith("call") and node.stack_trace)
    if is_open and max(lines.values(), default=0) > LINE_NODES:
        raise NotImplementedError("it has a long loop and changing sizes, so what it calls is captured apart")
    return backend(module, inputs)

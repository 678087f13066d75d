"""What a capture leaves out or open, so that one serves all layers and sizes."""

from __future__ import annotations

import functools
import inspect
import numbers
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch.nn import Module

from .operations import places_of, value_of

LINE_NODES = 64  # From one line, once sizes have changed. More come from a loop over tokens.
_EAGER = ("autograd_function_apply", "tag_activation_checkpoint", "triton_kernel_wrapper")  # Subgraphs that run well.


def hook_tables(module: Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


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
        elif not (callable(value) or isinstance(value, torch.Tensor | types.ModuleType)):
            held = getattr(value, "__dict__", {}).values()
            lists = [item.values() if isinstance(item, dict) else item for item in held if type(item) in (list, dict)]
            if any(not items or not all(isinstance(item, numbers.Number) for item in items) for items in lists):
                yield type(value)


def opaque_functions(modules: Iterable[Module], states: Iterable[type]) -> Iterator[tuple[Any, str]]:
    """The functions that run between captures, each with the reason."""
    shared: Any = torch.nn.modules.module
    calls = [
        (hook, "it is a hook") for hook in (shared._global_forward_pre_hooks | shared._global_forward_hooks).values()
    ]
    for module in modules:
        calls += [(hook, "it is a hook") for table in hook_tables(module) for hook in table.values()]
        if isinstance(forward := vars(module).get("forward"), functools.partial):
            calls.append((forward, "another library has taken over the module's forward"))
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


def screened(backend: Callable[..., Any], module: fx.GraphModule, inputs: Any) -> Any:
    """Refuse a graph that would run or start slower than the model's own code."""
    nodes = list(module.graph.nodes)
    for node in nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator) and not node.target.name().startswith(_EAGER):
            raise NotImplementedError(f"it uses {node.target.name()}, which is fast only under Inductor")
    is_open = any(isinstance(size, torch.SymInt) for node in nodes for size in getattr(value_of(node), "shape", ()))
    lines = Counter(places_of(node)[-1] for node in nodes if node.op.startswith("call") and node.stack_trace)
    if is_open and max(lines.values(), default=0) > LINE_NODES:
        raise NotImplementedError("it has a long loop and changing sizes, so what it calls is captured apart")
    return backend(module, inputs)

"""Guards on what a function takes from outside its arguments: globals, closures, attributes and PyTorch's modes."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from ..graph import tree
from ..graph.code import Code
from ..graph.errors import UnsupportedError
from ..graph.tree import is_constant
from .closure_scan import CALLABLES, ClosureScan, Reference, plain_function

# PyTorch's functions that tell a mode, and those that tell it for a kind of device.
_MODES = (
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "get_default_dtype",
    "are_deterministic_algorithms_enabled",
    "get_float32_matmul_precision",
)
_DEVICE_MODES: dict[Callable[[str], Any], set[str]] = {
    torch.is_autocast_enabled: {"is_autocast_enabled", "is_autocast_cpu_enabled"},
    torch.get_autocast_dtype: {"get_autocast_dtype", "get_autocast_cpu_dtype", "get_autocast_gpu_dtype"},
}


def _same(a: Any, b: Any) -> bool:
    """Equal, and of the same types throughout: 1 and 1.0 trace differently."""
    return type(a) is type(b) and is_constant(a) and repr(a) == repr(b)


def condition(code: Code, value: Any, source: str, name: str) -> str:
    """A Python expression that holds while `source` still means `value`."""
    kind = type(value)
    if kind in (types.MethodType, types.BuiltinMethodType) and isinstance(value.__self__, type):
        return f"{source} == {code.constant(value)}"  # Each look-up binds the method anew.
    if tree.is_singleton(value) or kind is object or isinstance(plain_function(value), (*CALLABLES, functools.partial)):
        return f"{source} is {code.constant(value)}"
    if kind in (int, str):
        same = code.constant(value)
        return f"{source} is {same} or (type({source}) is {code.constant(kind)} and {source} == {same})"
    if is_constant(value) and not tree.is_frozen(value):
        same = code.constant(copy.deepcopy(value))  # An immutable value is its own copy.
        return f"{source} is {same} or {code.constant(_same)}({source}, {same})"
    found = tree.branch(value)
    if found is None or not (kind in (dict, list) or isinstance(value, tuple) or tree.is_frozen(value)):
        raise UnsupportedError(
            f"{name} is a {kind.__name__}, which could change unnoticed between calls; "
            "pass its tensors and numbers as arguments"
        )
    checks = [same_structure(code, value, found, source)]
    for key, item in zip(found.keys, found.items):
        checks.append(f"({condition(code, item, item_source(code, found, source, key), f'an item of {name}')})")
    equal = " and ".join(checks)
    return equal if tree.is_mutable(value) else f"{source} is {code.constant(value)} or ({equal})"


def same_structure(code: Code, value: Any, found: tree.Branch, source: str) -> str:
    """An expression that holds while `source` is the same kind of container, with the same keys."""
    same_type = f"type({source}) is {code.constant(type(value))}"
    if found.kind is dict:
        return f"{same_type} and list({source}) == {code.constant(found.keys)}"
    if not found.is_record:
        return f"{same_type} and len({source}) == {len(found.keys)}"
    return f"{same_type} and len({source}.__dict__) == {len(vars(value))}" if hasattr(value, "__dict__") else same_type


def item_source(code: Code, found: tree.Branch, source: str, key: Any) -> str:
    if found.is_record:
        return f"getattr({source}, {key!r})"
    return f"{source}[{code.constant(key) if found.kind is dict else key}]"


def environment_conditions(code: Code, variables: Collection[str]) -> Iterator[str]:
    yield from (f"{code.constant(os.getenv)}({name!r}) == {os.getenv(name)!r}" for name in sorted(variables))


def method_conditions(code: Code, scan: ClosureScan) -> Iterator[str]:
    """Expressions that hold while nobody has replaced a method of tensors that the user's code may call."""
    for name in sorted(scan.names) if scan.has_user_code else ():
        if isinstance(method := getattr(torch.Tensor, name, None), types.FunctionType | types.MethodDescriptorType):
            yield f"{code.constant(torch.Tensor)}.{name} is {code.constant(method)}"


def query_conditions(code: Code, scan: ClosureScan) -> Iterator[str]:
    """Expressions that hold while PyTorch's other settings that the code asks for give the same answers."""
    for query in scan.queries:
        if query.__name__ not in {*_MODES, *set().union(*_DEVICE_MODES.values())}:
            with contextlib.suppress(Exception):  # It needs arguments, as `torch.is_tensor` does.
                if is_constant(answer := query()):
                    yield f"{code.constant(query)}() == {code.constant(answer)}"


def mode_conditions(code: Code, names: Collection[str]) -> Iterator[str]:
    """Expressions that hold while those of PyTorch's modes that `names` ask for stay as they are."""
    for mode in (getattr(torch, name) for name in _MODES if name in names):
        yield f"{code.constant(mode)}() == {code.constant(mode())}"
    for mode, aliases in _DEVICE_MODES.items():
        if not aliases.isdisjoint(names):
            yield from (f"{code.constant(mode)}({kind!r}) is {code.constant(mode(kind))}" for kind in ("cpu", "cuda"))


def references(values: Sequence[Any]) -> list[Reference]:
    """All that a function, given first, and its arguments read from outside."""
    return list(ClosureScan(values).references.values())

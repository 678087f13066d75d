"""Guards on what a function takes from outside its arguments: globals, closures and their attributes."""

from __future__ import annotations

import copy
import dataclasses
import dis
import enum
import functools
import numbers
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from ..graph.chain import UnsupportedError
from ..graph.code import Code

_TRUSTED = {"torch", "fusechain", "numpy", *sys.stdlib_module_names}
_SINGLETONS = (type(None), type(Ellipsis), bool, enum.Enum, torch.dtype, torch.memory_format)
_CALLABLES = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.ModuleType, type)


def is_choice(value: Any) -> bool:
    return isinstance(value, _SINGLETONS)


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple | list | frozenset | set):
        return all(map(is_constant, value))
    if isinstance(value, dict):
        return is_constant(list(value.items()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return value.__dataclass_params__.frozen and is_constant(fields)  # type: ignore[attr-defined]
    return is_choice(value) or isinstance(value, numbers.Number | str | slice | range | torch.device)


def plain_function(function: Any) -> Any:
    """The function inside a module that holds nothing else. transformers wraps its RoPE so, to swap in hub kernels."""
    if not isinstance(function, torch.nn.Module) or vars(function).keys() != vars(torch.nn.Module()).keys():
        return function
    held = [cell.cell_contents for cell in getattr(function.forward, "__closure__", None) or ()]
    inside = [item for item in held if isinstance(item, types.FunctionType)]
    is_bare = not [*function.parameters(), *function.buffers(), *function.children()]
    return inside[0] if is_bare and len(inside) == 1 else function


def _same(a: Any, b: Any) -> bool:
    """Equal, and of the same types throughout: 1 and 1.0 trace differently."""
    return type(a) is type(b) and is_constant(a) and repr(a) == repr(b)


def conditions(code: Code, value: Any, source: str, name: str, seen: set[Any] | None = None) -> Iterator[str]:
    """Python expressions that hold while `source` still means `value`."""
    if is_choice(value) or isinstance(plain_function(value), (*_CALLABLES, functools.partial)):
        yield f"{source} is {code.constant(value)}"
        yield from of_function(code, plain_function(value), seen)
    elif type(value) in (int, str) or (dataclasses.is_dataclass(value) and is_constant(value)):
        kind, same = code.constant(type(value)), code.constant(value)
        yield f"{source} is {same} or (type({source}) is {kind} and {source} == {same})"
    elif is_constant(value):
        try:
            hash(value)
        except TypeError:
            value = copy.deepcopy(value)
        yield f"{source} is {code.constant(value)} or {code.constant(_same)}({source}, {code.constant(value)})"
    else:
        raise UnsupportedError(
            f"{name} is a {type(value).__name__}, which could change unnoticed between calls; "
            "pass its tensors and numbers as arguments"
        )


def of_function(code: Code, function: Any, seen: set[Any] | None = None) -> Iterator[str]:
    """Conditions on everything that a function, and the functions that it names, read from outside."""
    seen = set() if seen is None else seen
    if isinstance(function, functools.partial):
        for part in (function.func, *function.args, *function.keywords.values()):
            yield from conditions(code, part, code.constant(part), f"a part of {function}", seen)
    if not isinstance(function, types.FunctionType) or function in seen:
        return
    seen.add(function)
    yield from of_function(code, getattr(function, "__wrapped__", None), seen)
    if _is_trusted(function.__globals__.get("__name__")):
        return
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    for is_global, name, *attributes in dict.fromkeys(_references(function.__code__)):
        if is_global and name in function.__globals__:
            value, source = function.__globals__[name], f"{code.constant(function.__globals__)}.get({name!r})"
        elif not is_global and name in cells:
            value, source = cells[name].cell_contents, f"{code.constant(cells[name])}.cell_contents"
        else:
            continue
        for attribute in [*attributes, None]:
            if (source, "guarded") not in seen:
                seen.add((source, "guarded"))
                yield from conditions(code, value, source, f"{name}, which {function.__name__} uses,", seen)
            owner = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
            if not (attribute and isinstance(value, _CALLABLES) and hasattr(value, attribute)) or _is_trusted(owner):
                break
            name, source = f"{name}.{attribute}", f"getattr({code.constant(value)}, {attribute!r}, None)"
            value = getattr(value, attribute)


def _is_trusted(module: str | None) -> bool:
    return module != "__main__" and (module or "").partition(".")[0] in _TRUSTED


def _references(code: types.CodeType) -> Iterator[tuple[Any, ...]]:
    """Whether it is a global, the name, and the attributes that follow, for each outer name that the code loads."""
    reference: tuple[Any, ...] = ()
    for instruction in dis.get_instructions(code):
        if reference and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            reference += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG":
            yield from [reference] if reference else []
            is_outer = instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
            reference = (instruction.opname == "LOAD_GLOBAL", instruction.argval) if is_outer else ()
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _references(constant)

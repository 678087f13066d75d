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
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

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


def condition(code: Code, value: Any, source: str, name: str) -> str:
    """A Python expression that holds while `source` still means `value`."""
    if is_choice(value) or isinstance(plain_function(value), (*_CALLABLES, functools.partial)):
        return f"{source} is {code.constant(value)}"
    if type(value) in (int, str) or (dataclasses.is_dataclass(value) and is_constant(value)):
        kind, same = code.constant(type(value)), code.constant(value)
        return f"{source} is {same} or (type({source}) is {kind} and {source} == {same})"
    if not is_constant(value):
        raise UnsupportedError(
            f"{name} is a {type(value).__name__}, which could change unnoticed between calls; "
            "pass its tensors and numbers as arguments"
        )
    same = code.constant(copy.deepcopy(value))  # An immutable value is its own copy.
    return f"{source} is {same} or {code.constant(_same)}({source}, {same})"


class Reference(NamedTuple):
    """A value that a function reads from outside: a key of its globals, or an attribute of anything else."""

    holder: Any
    key: str
    label: str

    @property
    def value(self) -> Any:
        return self.holder[self.key] if isinstance(self.holder, dict) else getattr(self.holder, self.key)

    def source(self, code: Code) -> str:
        holder = code.constant(self.holder)
        return (
            f"{holder}.get({self.key!r})" if isinstance(self.holder, dict) else f"getattr({holder}, {self.key!r}, None)"
        )


def references(values: Iterable[Any]) -> list[Reference]:
    """All that the functions among `values`, and the functions that those name, read from outside."""
    found: dict[tuple[int, str], Reference] = {}
    waiting, seen = list(values), set()
    while waiting:
        function = plain_function(waiting.pop())
        if isinstance(function, functools.partial):
            waiting += [function.func, *function.args, *function.keywords.values()]
            found |= {
                (id(function), key): Reference(function, key, f"what {function} holds") for key in ("args", "keywords")
            }
        elif isinstance(function, types.FunctionType) and function not in seen:
            seen.add(function)
            own = [] if _is_trusted(function.__globals__.get("__name__")) else list(_read_by(function))
            found |= {(id(reference.holder), reference.key): reference for reference in own}
            waiting += [getattr(function, "__wrapped__", None), *(reference.value for reference in own)]
    return list(found.values())


def _read_by(function: types.FunctionType) -> Iterator[Reference]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    for is_global, name, *attributes in dict.fromkeys(_names(function.__code__)):
        if name not in (function.__globals__ if is_global else cells):
            continue
        place: tuple[Any, str] = (function.__globals__, name) if is_global else (cells[name], "cell_contents")
        for attribute in [*attributes, ""]:
            yield (reference := Reference(*place, f"{name}, which {function.__name__} uses,"))
            value = reference.value
            owner = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
            if not (isinstance(value, _CALLABLES) and hasattr(value, attribute)) or _is_trusted(owner):
                break
            name, place = f"{name}.{attribute}", (value, attribute)


def _is_trusted(module: str | None) -> bool:
    return module != "__main__" and (module or "").partition(".")[0] in _TRUSTED


def _names(code: types.CodeType) -> Iterator[tuple[Any, ...]]:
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
            yield from _names(constant)

"""Find, from its bytecode, what a function reads outside its arguments."""

from __future__ import annotations

import dataclasses
import dis
import functools
import importlib.util
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..graph import tree
from ..graph.code import Code
from ..graph.errors import UnsupportedError

_TRUSTED = {"torch", "fusechain", "numpy", *sys.stdlib_module_names}
_NAMESPACES = (types.ModuleType, type)
CALLABLES = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, property, *_NAMESPACES)
_FIXED = (type(None), int, float, str, torch.dtype, torch.Tensor, *CALLABLES)
_NEVER_TRACED = {"__repr__", "__del__", "__annotate_func__"}
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_NUMPY = sys.modules.get("numpy", sys)  # PyTorch has imported it, if it is installed.
_GENERATED = {"__init__", "__eq__", "__hash__", "__setattr__", "__delattr__"}


def plain_function(function: Any) -> Any:
    """The function inside a module that holds nothing else. transformers wraps its RoPE so, to swap in hub kernels."""
    if not isinstance(function, torch.nn.Module) or vars(function).keys() != vars(torch.nn.Module()).keys():
        return function
    held = [cell.cell_contents for cell in getattr(function.forward, "__closure__", None) or ()]
    inside = [item for item in held if isinstance(item, types.FunctionType)]
    is_bare = not [*function.parameters(), *function.buffers(), *function.children()]
    return inside[0] if is_bare and len(inside) == 1 else function


def is_users(value: Any) -> bool:
    """Whether a function, class or module comes from outside PyTorch, NumPy, Python and this library."""
    if isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__")
    else:
        module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return is_users_module(module)


def is_users_module(name: str | None) -> bool:
    return name == "__main__" or (name or "").partition(".")[0] not in _TRUSTED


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


class ClosureScan:
    """All that a call can reach from `values`: the function that is called, then its arguments.

    A class or a module that is handed around can be read anywhere. So each of its attributes counts as read if any of
    the user's code mentions that name.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self.references: dict[tuple[int, str], Reference] = {}
        self.names = {"forward"}  # PyTorch calls it.
        self.has_user_code = False
        self.asks_identity = False  # Whether it may ask if two tensors are the same object.
        self.tests_number_types = False  # Whether it may ask ``type(eps) is float``.
        self.queries: dict[Any, None] = {}  # PyTorch's functions that tell a mode or a setting.
        self._assigned: list[Reference] = []
        self._attribute_names: set[str] = set()  # Those that are assigned or deleted.
        self._called = inspect.unwrap(values[0])
        while isinstance(self._called, functools.partial):
            self._called = inspect.unwrap(self._called.func)
        self._seen: dict[int, Any] = {}
        self._waiting = list(values)
        self._attributes: list[tuple[Any, str, Any]] = []
        while self._waiting:
            while self._waiting:
                self._visit(plain_function(self._waiting.pop()))
            self._read_attributes()

    @property
    def objects(self) -> list[Any]:
        return [reference.value for reference in self.references.values()]

    @property
    def reachable(self) -> list[Any]:
        return list(self._seen.values())

    def assignable(self) -> Iterator[Reference]:
        """The globals, closure variables and attributes of the user's own objects that the code may assign."""
        yield from self._assigned
        for holder in self._seen.values():
            if isinstance(holder, (types.FunctionType, *_NAMESPACES)) and is_users(holder):
                yield from (Reference(holder, key, f"{holder.__name__}.{key}") for key in self._attribute_names)

    def _add(self, holder: Any, key: str, label: str) -> Any:
        return self.references.setdefault((id(holder), key), Reference(holder, key, label)).value

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, torch.Tensor):
            return
        self._seen[id(value)] = value
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType) and _is_query(value):
            self.queries[value] = None
        if isinstance(value, str):
            self.names.add(value)
        elif isinstance(value, types.BuiltinFunctionType):
            self.names.add(value.__name__)
        elif isinstance(value, functools.partial):
            held = [self._add(value, key, f"what {value} holds") for key in ("args", "keywords")]
            self._waiting += [value.func, *held]
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._waiting += [value.__func__, getattr(value, "__self__", None)]
        elif isinstance(value, property | functools.cached_property):
            self._waiting.append(value.fget if isinstance(value, property) else value.func)
        elif isinstance(value, types.FunctionType):
            self._waiting.append(getattr(value, "__wrapped__", None))
            if is_users(value):
                self._read_function(value)
        elif isinstance(value, _NAMESPACES):
            owners = filter(is_users, value.__mro__ if isinstance(value, type) else [value])
            self._attributes += [(value, *item) for owner in owners for item in vars(owner).items()]
        else:
            self._waiting += [type(value), *tree.contents(value)]

    def _read_attributes(self) -> None:
        for holder, key, item in self._attributes:
            is_special = key.startswith("__") and key.endswith("__")
            if not (_is_special_method(holder, key, item) if is_special else key in self.names):
                continue
            if id(item) not in self._seen and not isinstance(item, torch.Tensor):
                self._waiting.append(item)
            # The tracer refuses a tensor where it is used. Other descriptors stand for an instance's fields.
            is_method = isinstance(item, (*CALLABLES, staticmethod, classmethod))
            if is_method or not (isinstance(item, torch.Tensor) or hasattr(type(item), "__get__")):
                self._add(holder, key, f"{holder.__name__}.{key}")

    def _read_function(self, function: types.FunctionType) -> None:
        self.has_user_code = True
        for key in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, key) or ()
            items = list(defaults.values() if isinstance(defaults, dict) else defaults)
            self._waiting += items
            # The called function's own defaults are checked as its arguments.
            if function is not self._called and not all(isinstance(item, _FIXED) for item in items):
                self._add(function, key, f"a default argument of {function.__name__}")
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        for code in _codes(function.__code__):
            self.names |= {*code.co_names, *(item for item in code.co_consts if isinstance(item, str))}
            self._read_statements(code, function, cells)
            self._waiting += _imports(code, function.__globals__.get("__package__"))
            for is_global, name, *attributes in dict.fromkeys(_loads(code)):
                if name in (function.__globals__ if is_global else cells):
                    place = (function.__globals__, name) if is_global else (cells[name], "cell_contents")
                    self._read_path(place, name, attributes, function.__name__)

    def _read_statements(self, code: types.CodeType, function: types.FunctionType, cells: dict[str, Any]) -> None:
        instructions = _instructions(code)
        if "setattr" in code.co_names:
            self._attribute_names |= {item for item in code.co_consts if isinstance(item, str)}
        for before, instruction in itertools.pairwise(instructions):
            action, _, place = instruction.opname.partition("_")
            name = instruction.argval
            if action in ("STORE", "DELETE") and place == "ATTR":
                self._attribute_names.add(name)
            elif action in ("STORE", "DELETE") and (place == "GLOBAL" or (place == "DEREF" and name in cells)):
                holder = (function.__globals__, name) if place == "GLOBAL" else (cells[name], "cell_contents")
                self._assigned.append(Reference(holder[0], holder[1], name))
            elif instruction.opname == "IS_OP":
                self.asks_identity |= before.opname != "LOAD_CONST"
        self.asks_identity |= not {"id", "is_", "is_not", "set"}.isdisjoint(code.co_names)
        # No stand-in can answer `type(x)` as a tensor does. This looks for the few instructions of such a test.
        for start, instruction in enumerate(instructions):
            if instruction.argval == "type" and instruction.opname == "LOAD_GLOBAL":
                following = instructions[start : start + 12]
                test = next((n for n, item in enumerate(following) if item.opname in _COMPARISONS), 0)
                if any(item.argval in ("Tensor", "Parameter") for item in following[:test]):
                    raise UnsupportedError(f"{function.__name__} tests a tensor's type(); use isinstance")
                self.tests_number_types |= any(item.argval in ("int", "float") for item in following[:test])

    def _read_path(self, place: tuple[Any, str], name: str, attributes: list[str], reader: str) -> None:
        value = self._add(*place, f"{name}, which {reader} uses,")
        for attribute in attributes:
            name, is_own = f"{name}.{attribute}", isinstance(value, CALLABLES) and is_users(value)
            if not ((is_own or _is_pytorchs_namespace(value) or value is _NUMPY) and hasattr(value, attribute)):
                break
            found = getattr(value, attribute)
            # In PyTorch, a setting may change, and a function may be replaced by another.
            is_setting = isinstance(found, bool | int | float | str | types.FunctionType | types.BuiltinFunctionType)
            value = self._add(value, attribute, f"{name}, which {reader} uses,") if is_own or is_setting else found
        # NumPy's generators are compiled code, whose calls no profiler sees.
        if str(getattr(value, "__name__" if isinstance(value, types.ModuleType) else "__module__", "")).startswith(
            "numpy.random"
        ):
            raise UnsupportedError(f"{reader} uses {name}, which would draw only once; draw outside the function")
        self._waiting.append(value)


def _is_pytorchs_namespace(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] == "torch"
    return type(value).__module__.startswith("torch.backends")


def _is_query(function: Any) -> bool:
    is_pytorchs = (function.__module__ or "").partition(".")[0] == "torch"
    return is_pytorchs and bool(re.fullmatch(r"(is|are|get|current)_\w+|\w+_enabled|initial_seed", function.__name__))


def _is_special_method(holder: Any, key: str, item: Any) -> bool:
    """Whether Python may call it without any code naming it. The methods that `dataclass` writes read only fields."""
    if not (isinstance(holder, type) and isinstance(item, types.FunctionType)) or key in _NEVER_TRACED:
        return False
    return not (dataclasses.is_dataclass(holder) and item.__code__.co_filename == "<string>" and key in _GENERATED)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=256)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]


def _imports(code: types.CodeType, package: str | None) -> Iterator[Any]:
    """The modules that the code imports, as far as they are loaded."""
    instructions = _instructions(code)
    for level, instruction in zip(instructions, instructions[2:]):
        if instruction.opname == "IMPORT_NAME" and (package or not level.argval):
            name = importlib.util.resolve_name("." * level.argval + instruction.argval, package)
            yield from (sys.modules.get(name), sys.modules.get(name.partition(".")[0]))


def _loads(code: types.CodeType) -> Iterator[tuple[Any, ...]]:
    """Whether it is a global, the name, and the attributes that follow, for each outer name that the code loads."""
    path: tuple[Any, ...] = ()
    for instruction in _instructions(code):
        if path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path += (instruction.argval,)
        else:
            yield from [path] if path else []
            is_outer = instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
            path = (instruction.opname == "LOAD_GLOBAL", instruction.argval) if is_outer else ()

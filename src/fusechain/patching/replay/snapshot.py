"""The Python state that a step may read. A replay runs no Python, so it is right only while all of that is the same."""

from __future__ import annotations

import array
import itertools
import operator
import os
import re
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from ...graph import tree
from ...tracing.arguments import PLAIN

_DEPTH = 4  # How far into plain objects, such as a config, to look.
_UNREAD = ("generation_config",)  # Users change it between calls, and no forward reads it.
_OPAQUE = ("fusechain", "logging", "threading", "torch")  # Objects of these packages count only by identity.
_MISSING = object()


class Snapshot:
    def __init__(self, depth: int = _DEPTH) -> None:
        self._depth = depth
        self.tensors: dict[int, Tensor] = {}  # All that it has come across.
        self._tables: list[Any] = []  # Dicts, lists, sets and deques.
        self._copies: list[Any] = []
        self._readings: list[
            tuple[Callable[[], Any], Any]
        ] = []  # State that has no name: how to read it, and its value.
        self._names: dict[tuple[int, str], tuple[Any, str, Any]] = {}  # A holder, a name in it, and its value.
        self._read: dict[int, tuple[Any, ...]] = {}  # Where each tensor that a step reads lies in memory.
        self._seen: dict[int, Any] = {}
        self._calls: set[tuple[types.CodeType, type]] = set()

    def add(self, value: Any, depth: int = _DEPTH) -> None:
        """Watch all that the value holds."""
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
            self.add(None if type(value) in PLAIN else vars(value), depth)  # A quantised weight holds tensors.
        elif value is None or isinstance(value, int | float | str) or id(value) in self._seen or not depth:
            return
        elif isinstance(value, dict | list | set | deque | tuple):
            self._seen[id(value)] = value
            if not isinstance(value, tuple):
                self._tables.append(value)
                self._copies.append(dict(value) if isinstance(value, dict) else list(value))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self.add(None if key in _UNREAD else item, depth)
        elif isinstance(value, types.FunctionType | types.MethodType):
            for cell in getattr(value, "__closure__", None) or ():
                self._add_name(cell, "cell_contents", depth - 1)
        elif isinstance(value, nn.Module):
            if id(vars(value)) not in self._seen:
                module = weakref.ref(value)
                self._add_reading(lambda: type(module()), 0)
            self.add(vars(value), self._depth)
        elif isinstance(value, ContextVar):
            self._add_reading(lambda: value.get(None), depth - 1)
        elif isinstance(value, array.array | bytearray) or hasattr(type(value), "__array_interface__"):
            self._add_reading(lambda: bytes(value) if isinstance(value, bytearray) else value.tobytes(), 0)
        elif not isinstance(value, type | types.ModuleType) and not type(value).__module__.startswith(_OPAQUE):
            self.add(getattr(value, "__dict__", None), depth - 1)
            for name in (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())):
                self._add_name(value, name, depth - 1)

    def _add_reading(self, read: Callable[[], Any], depth: int) -> None:
        self._readings.append((read, value := read()))
        self.add(value, depth)

    def add_call(self, frame: types.FrameType) -> None:
        """Watch what a function that is about to run may read: its globals, and attributes of classes and modules."""
        code, instance = frame.f_code, frame.f_locals.get("self")
        if isinstance(instance, Mapping) and not isinstance(instance, dict):  # A registry, such as of attentions.
            self.add(instance)
            for name in code.co_names:
                self.add(getattr(type(instance), name, None))
        if (code, type(instance)) in self._calls:
            return
        self._calls.add((code, type(instance)))
        # A library's own globals hold caches and loggers, which change though no result does.
        depth = 0 if re.search(r"(site|dist)-packages", code.co_filename) else _DEPTH
        found = [self._add_name(frame.f_globals, name, depth) for name in code.co_names if name in frame.f_globals]
        holders = [type(instance), *(item for item in found if isinstance(item, type | types.ModuleType))]
        for holder in holders:
            for name in {code.co_name, *code.co_names} - {"__dict__"}:
                if name in vars(holder) or (isinstance(holder, type) and hasattr(holder, name)):
                    value = self._add_name(holder, name, depth)
                    holders += [value] if isinstance(value, types.ModuleType) and value not in holders else []
        if {"environ", "getenv"} & {*code.co_names}:
            for text in code.co_consts:
                if isinstance(text, str) and text.isidentifier():
                    self._add_name(os.environ, text, 0)

    def _add_name(self, holder: Any, name: str, depth: int) -> Any:
        if (id(holder), name) not in self._names:
            self._names[id(holder), name] = holder, name, (value := _value(holder, name))
            self.add(value, depth)
        return self._names[id(holder), name][2]

    def note_read(self, tensors: Iterable[Tensor]) -> None:
        self._read |= {id(tensor): (tensor, *_position(tensor)) for tensor in tensors if id(tensor) in self.tensors}

    def is_current(self, *, strictly: bool = False) -> bool:
        """Unless `strictly`, a tensor that no step reads may have been replaced by one like it."""
        lengths = list(map(len, self._tables))
        if lengths != list(map(len, self._copies)):
            return False
        filled = (map(_items, itertools.compress(tables, lengths)) for tables in (self._tables, self._copies))
        now, before = (list(itertools.chain.from_iterable(items)) for items in filled)
        now += [_value(holder, name) for holder, name, _ in self._names.values()]
        before += [value for _, _, value in self._names.values()]
        now += [read() for read, _ in self._readings]
        before += [value for _, value in self._readings]
        changed = itertools.compress(zip(now, before), map(operator.is_not, now, before))
        if not all(self._is_as_good(*pair, strictly) for pair in changed):
            return False
        return all(_position(tensor) == tuple(position) for tensor, *position in self._read.values())

    def _is_as_good(self, new: Any, old: Any, strictly: bool) -> bool:
        if isinstance(old, Tensor):
            is_alike = isinstance(new, Tensor) and (new.shape, new.dtype, new.device) == (
                old.shape,
                old.dtype,
                old.device,
            )
            return is_alike and not strictly and type(old) in PLAIN and id(old) not in self._read
        is_comparable = isinstance(old, types.MethodType | types.BuiltinMethodType | bytes) or tree.is_constant(
            [new, old]
        )
        return type(new) is type(old) and is_comparable and new == old

    def restore(self) -> None:
        for table, copy in zip(self._tables, self._copies):
            if list(map(id, _items(table))) != list(map(id, _items(copy))):
                table.clear()
                (table.extend if isinstance(table, list | deque) else table.update)(copy)
        for holder, name, value in self._names.values():
            now = _value(holder, name)
            if not (value is _MISSING or now is value or self._is_as_good(now, value, strictly=True)):
                (operator.setitem if isinstance(holder, dict) else setattr)(holder, name, value)


def _items(table: Any) -> Collection[Any]:
    return table.values() if isinstance(table, dict) else table


def _value(holder: Any, name: str) -> Any:
    if isinstance(holder, dict) or holder is os.environ:
        return holder.get(name, _MISSING)
    try:
        return getattr(holder, name, _MISSING)
    except ValueError:  # An empty cell.
        return _MISSING


def _position(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

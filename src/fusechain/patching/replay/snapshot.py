"""The Python state that a step may read. A replay runs no Python, so it is right only while all of that is the same."""

from __future__ import annotations

import itertools
import operator
import os
import re
import types
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn

from ...graph import tree

_DEPTH = 4  # How far into plain objects, such as a config, to look.
_UNREAD = ("generation_config",)  # Users change it between calls, and no forward reads it.
_OPAQUE = ("fusechain", "logging", "threading", "torch")  # Objects of these packages count only by identity.
_MISSING = object()


class Snapshot:
    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}  # All that it has come across.
        self._tables: list[Any] = []  # Dicts, lists and sets.
        self._copies: list[Any] = []
        self._names: dict[tuple[int, str], tuple[Any, str, Any]] = {}  # A holder, a name in it, and its value.
        self._read: dict[int, tuple[Any, ...]] = {}  # Where each tensor that a step reads lies in memory.
        self._seen: dict[int, Any] = {}

    def add(self, value: Any, depth: int = _DEPTH) -> None:
        """Watch all that the value holds."""
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
        elif id(value) in self._seen or not depth:
            return
        elif isinstance(value, dict | list | set | tuple):
            self._seen[id(value)] = value
            if not isinstance(value, tuple):
                self._tables.append(value)
                self._copies.append(dict(value) if isinstance(value, dict) else list(value))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self.add(None if key in _UNREAD else item, depth)
        elif isinstance(value, types.FunctionType | types.MethodType):
            for cell in value.__closure__ or ():
                self._add_name(cell, "cell_contents", depth - 1)
        elif isinstance(value, nn.Module):
            self.add(vars(value))
        elif hasattr(value, "__dict__") and not isinstance(value, type | types.ModuleType):
            self.add(None if type(value).__module__.startswith(_OPAQUE) else vars(value), depth - 1)

    def add_call(self, frame: types.FrameType) -> None:
        """Watch what a function that is about to run may read: its globals, and attributes of classes and modules."""
        code, owner = frame.f_code, type(frame.f_locals.get("self"))
        if (id(code), id(owner)) in self._names:
            return
        self._names[id(code), id(owner)] = code, "co_name", code.co_name  # type: ignore[index]
        # A library's own globals hold caches and loggers, which change though no result does.
        depth = 0 if re.search(r"(site|dist)-packages", code.co_filename) else _DEPTH
        found = [self._add_name(frame.f_globals, name, depth) for name in code.co_names if name in frame.f_globals]
        for holder in (owner, *(item for item in found if isinstance(item, type | types.ModuleType))):
            for name in {code.co_name, *code.co_names} - {"__dict__"}:
                if name in vars(holder) or (isinstance(holder, type) and hasattr(holder, name)):
                    self._add_name(holder, name, depth)
        for text in code.co_consts if {"environ", "getenv"} & {*code.co_names} else ():
            self._add_name(os.environ, text, 0) if isinstance(text, str) and text.isidentifier() else None

    def _add_name(self, holder: Any, name: str, depth: int) -> Any:
        if (id(holder), name) not in self._names:
            self._names[id(holder), name] = holder, name, (value := _value(holder, name))
            self.add(value, depth)
        return self._names[id(holder), name][2]

    def note_read(self, tensors: Iterable[Tensor]) -> None:
        self._read |= {id(tensor): (tensor, *_position(tensor)) for tensor in tensors if id(tensor) in self.tensors}

    def is_current(self, *, strictly: bool = False) -> bool:
        """Unless `strictly`, a tensor that no step reads may have been replaced by another."""
        if list(map(len, self._tables)) != list(map(len, self._copies)):
            return False
        now, before = (list(itertools.chain.from_iterable(map(_items, xs))) for xs in (self._tables, self._copies))
        now += [_value(holder, name) for holder, name, _ in self._names.values()]
        before += [value for _, _, value in self._names.values()]
        changed = itertools.compress(zip(now, before), map(operator.is_not, now, before))
        if not all(self._is_as_good(*pair, strictly) for pair in changed):
            return False
        return all(_position(tensor) == tuple(position) for tensor, *position in self._read.values())

    def _is_as_good(self, new: Any, old: Any, strictly: bool) -> bool:
        if isinstance(old, Tensor):
            return isinstance(new, Tensor) and not strictly and id(old) not in self._read
        is_comparable = isinstance(old, types.MethodType | types.BuiltinMethodType) or tree.is_constant([new, old])
        return type(new) is type(old) and is_comparable and new == old

    def restore(self) -> None:
        for table, copy in zip(self._tables, self._copies):
            if list(map(id, _items(table))) != list(map(id, _items(copy))):
                table.clear()
                table.extend(copy) if isinstance(table, list) else table.update(copy)
        for holder, name, value in self._names.values():
            if (
                value is not _MISSING
                and not self._is_as_good(now := _value(holder, name), value, True)
                and now is not value
            ):
                holder.update({name: value}) if isinstance(holder, dict) else setattr(holder, name, value)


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

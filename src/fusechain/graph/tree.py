"""Nested values: tuples, lists, dicts and dataclasses. Every walk over arguments or results goes through `branch`."""

from __future__ import annotations

import dataclasses
import enum
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .expr import Expr
from .nodes import Node

_SINGLETONS = (type(None), type(Ellipsis), bool, enum.Enum, torch.dtype, torch.memory_format)


class Branch(NamedTuple):
    """One level of a nested value."""

    kind: Any
    keys: Sequence[Any]  # Positions, a dict's keys, or the names of a record's fields.
    items: list[Any]
    is_record: bool = False  # A dataclass or a named tuple.

    def rebuild(self, items: Sequence[Any]) -> Any:
        if self.is_record:
            return build_record(self.kind, self.keys, items)
        if self.kind is Shape and not any(isinstance(item, Expr) for item in items):
            return torch.Size(items)
        return self.kind(zip(self.keys, items)) if issubclass(self.kind, dict) else self.kind(items)


class Shape(tuple):
    """A `torch.Size`, which may hold symbols."""


def build_record(kind: Any, names: Sequence[str], items: Sequence[Any]) -> Any:
    """A dataclass is filled without its `__post_init__`, which has had its effect on these items already."""
    if issubclass(kind, tuple | dict):
        return kind(**dict(zip(names, items)))
    record = object.__new__(kind)
    for name, item in zip(names, items):
        object.__setattr__(record, name, item)
    return record


def field_names(kind: Any) -> tuple[str, ...] | None:
    """Those of a dataclass."""
    is_record = not issubclass(kind, Node | Expr) and dataclasses.is_dataclass(kind)
    return tuple(field.name for field in dataclasses.fields(kind)) if is_record else None


def branch(value: Any) -> Branch | None:
    """None for a leaf. A user's subclass of a container, unless it is a record, is rebuilt as the plain container."""
    kind = type(value)
    if kind in (torch.Tensor, torch.nn.Parameter, int, float, str, bool, type(None)):
        return None
    if kind in (tuple, list):
        return Branch(kind, range(len(value)), list(value))
    if kind in (torch.Size, Shape):
        return Branch(Shape, range(len(value)), list(value))
    if (fields := field_names(kind)) is not None:
        # Dynamo can't list an object's attributes, such as those that `__post_init__` has added.
        has_more = not (torch.compiler.is_dynamo_compiling() or issubclass(kind, dict))
        names = [*dict.fromkeys([*fields, *getattr(value, "__dict__", ())])] if has_more else list(fields)
        names = [name for name in names if hasattr(value, name)] if has_more else names
        return Branch(kind, names, [getattr(value, name) for name in names], is_record=True)
    if issubclass(kind, tuple) and hasattr(value, "_fields") and kind.__module__ != "torch.return_types":
        return Branch(kind, value._fields, list(value), is_record=True)
    if issubclass(kind, tuple | list):
        plain = list if issubclass(kind, list) else tuple
        return Branch(kind if kind.__module__ == "torch.return_types" else plain, range(len(value)), list(value))
    return Branch(dict, list(value), list(value.values())) if issubclass(kind, dict) else None


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A frozen dataclass of constants, such as a quantised format, is one leaf."""
    if (found := branch(tree)) is None or (found.is_record and is_frozen(tree) and is_constant(tree)):
        return function(tree)
    return found.rebuild([map_leaves(function, item) for item in found.items])


def leaves(tree: Any) -> list[Any]:
    if (found := branch(tree)) is None or (found.is_record and is_frozen(tree) and is_constant(tree)):
        return [tree]
    return [leaf for item in found.items for leaf in leaves(item)]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def contents(value: Any) -> list[Any]:
    """All that a container holds, with a dict's keys and a set's members."""
    if isinstance(value, set | frozenset):
        return list(value)
    found = branch(value)
    return [] if found is None else [*(found.keys if found.kind is dict else ()), *found.items]


def is_singleton(value: Any) -> bool:
    return isinstance(value, _SINGLETONS)


def is_frozen(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen


def is_constant(value: Any) -> bool:
    """Whether it is plain data throughout, which a guard can compare by value."""
    if isinstance(value, Node | Expr):
        return False
    if isinstance(value, tuple | list | frozenset | set | dict) or is_frozen(value):
        return all(map(is_constant, contents(value)))
    return is_singleton(value) or isinstance(value, numbers.Number | str | slice | range | torch.device)


def is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict | set) or any(map(is_mutable, contents(value)))

"""Guards on what a function takes from outside its arguments: globals, closures, attributes and PyTorch's modes."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import numbers
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from ..graph.chain import UnsupportedError
from ..graph.code import Code
from .survey import CALLABLES, Reference, Survey, is_mutable, is_users, parts, plain_function

_SINGLETONS = (type(None), type(Ellipsis), bool, enum.Enum, torch.dtype, torch.memory_format)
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


def is_choice(value: Any) -> bool:
    return isinstance(value, _SINGLETONS)


def _is_frozen(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple | list | frozenset | set | dict) or _is_frozen(value):
        return all(map(is_constant, parts(value)))
    return is_choice(value) or isinstance(value, numbers.Number | str | slice | range | torch.device)


def _same(a: Any, b: Any) -> bool:
    """Equal, and of the same types throughout: 1 and 1.0 trace differently."""
    return type(a) is type(b) and is_constant(a) and repr(a) == repr(b)


def condition(code: Code, value: Any, source: str, name: str) -> str:
    """A Python expression that holds while `source` still means `value`."""
    kind = type(value)
    if is_choice(value) or kind is object or isinstance(plain_function(value), (*CALLABLES, functools.partial)):
        return f"{source} is {code.constant(value)}"
    if kind is types.MethodType and isinstance(value.__self__, type) and is_users(value.__func__):
        return f"{source} == {code.constant(value)}"
    if kind in (int, str):
        same = code.constant(value)
        return f"{source} is {same} or (type({source}) is {code.constant(kind)} and {source} == {same})"
    if is_constant(value) and not _is_frozen(value):
        same = code.constant(copy.deepcopy(value))  # An immutable value is its own copy.
        return f"{source} is {same} or {code.constant(_same)}({source}, {same})"
    checks = [f"type({source}) is {code.constant(kind)}"]
    if _is_frozen(value):
        held = {f".{field.name}": getattr(value, field.name) for field in dataclasses.fields(value)}
    elif kind is dict:
        checks.append(f"list({source}) == {code.constant(list(value))}")
        held = {f"[{code.constant(key)}]": part for key, part in value.items()}
    elif kind is list or isinstance(value, tuple):
        checks.append(f"len({source}) == {len(value)}")
        held = {f"[{place}]": part for place, part in enumerate(value)}
    else:
        raise UnsupportedError(
            f"{name} is a {kind.__name__}, which could change unnoticed between calls; "
            "pass its tensors and numbers as arguments"
        )
    checks += [f"({condition(code, part, source + path, f'an item of {name}')})" for path, part in held.items()]
    equal = " and ".join(checks)
    return equal if is_mutable(value) else f"{source} is {code.constant(value)} or ({equal})"


def mode_conditions(code: Code, names: Collection[str]) -> Iterator[str]:
    """Expressions that hold while those of PyTorch's modes that `names` ask for stay as they are."""
    for mode in (getattr(torch, name) for name in _MODES if name in names):
        yield f"{code.constant(mode)}() == {code.constant(mode())}"
    for mode, spellings in _DEVICE_MODES.items():
        if not spellings.isdisjoint(names):
            yield from (f"{code.constant(mode)}({kind!r}) is {code.constant(mode(kind))}" for kind in ("cpu", "cuda"))


def references(values: Sequence[Any]) -> list[Reference]:
    """All that a function, given first, and its arguments read from outside."""
    return list(Survey(values).references.values())

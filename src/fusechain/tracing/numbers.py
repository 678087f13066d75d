"""Stand-ins for Python numbers. Arithmetic stays symbolic; a branch or a conversion guards the value."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..graph import expr, sizes
from ..graph.errors import UnsupportedError
from ..graph.expr import Expr

MAX_FORMULA = 1000  # Characters of a plan's text. Python's parser takes only 200 nested brackets.


class Symbolic:
    def __init__(self, expression: Expr) -> None:
        self.expression = expression

    def read(self) -> Any:
        return sizes.current().read(self.expression)

    def __bool__(self) -> bool:
        return not sizes.current().holds("eq", self.expression, 0)

    def __neg__(self) -> Any:
        return wrap(expr.apply("mul", self.expression, -1))

    def __abs__(self) -> Any:
        return wrap(expr.apply("abs", self.expression))

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        return getattr(function, method)(*(x.read() if isinstance(x, Symbolic) else x for x in operands), **options)

    def __getattr__(self, name: str) -> Any:
        getattr(self.__class__, name)  # PyTorch probes for attributes that numbers lack. That mustn't guard.
        return getattr(self.read(), name)


# PyTorch's argument parser passes its own symbolic types along untouched, and reads the value of any other.
# `__class__` makes a function's own isinstance checks go as they do in eager mode.
class SymbolicInt(Symbolic, torch.SymInt):  # type: ignore[misc]
    __class__ = int  # type: ignore[assignment]


class SymbolicFloat(Symbolic, torch.SymFloat):  # type: ignore[misc]
    __class__ = float  # type: ignore[assignment]


def wrap(number: Any) -> Any:
    if not isinstance(number, Expr):
        return number
    if sizes.current().are_read:
        return sizes.current().read(number)
    return SymbolicFloat(number) if expr.is_float(number) else SymbolicInt(number)


def unwrap(number: Any) -> Any:
    if isinstance(number, Symbolic):
        return sizes.current().resolve(number.expression)
    return float(number) if isinstance(number, float) else number


def _binary(combine: Callable[[Any, Any], Any], swap: bool = False) -> Callable[[Symbolic, Any], Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return wrap(combine(*(unwrap(self), unwrap(other))[:: -1 if swap else 1]))

    return method


def _arithmetic(op: str) -> Callable[[Any, Any], Any]:
    def combine(a: Any, b: Any) -> Any:
        if op == "pow" and not (expr.is_float(a) or expr.is_float(b)):
            b = sizes.current().read(b)  # Its sign decides whether the result is an int.
            b = float(b) if b < 0 else b
        result = expr.apply(op, a, b)
        if expr.is_float(result) and len(expr.source(result)) > MAX_FORMULA:
            raise UnsupportedError("a float takes too many steps to compute; compute it outside the fused function")
        return result

    return combine


def _equal(a: Any, b: Any) -> bool:
    """Two sizes that the function finds equal become one, so that their tensors can share programs."""
    known = sizes.current()
    are_sizes = all(isinstance(item, Expr) and item.op == "int" for item in (a, b))
    if are_sizes and known.hint(a) == known.hint(b) and (a in known.widths) == (b in known.widths):
        known.unify(a, b)
        return True
    return known.holds("eq", a, b)


def _reading(function: Callable[..., Any], swap: bool = False) -> Callable[..., Any]:
    return lambda self, *rest: function(*[self.read(), *rest][:: -1 if swap else 1])


_METHODS: dict[str, Callable[..., Any]] = {
    "eq": _binary(_equal),
    "ne": _binary(lambda a, b: not _equal(a, b)),
    "index": _reading(operator.index),
}
for _op in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _METHODS |= {_op: _binary(_arithmetic(_op)), f"r{_op}": _binary(_arithmetic(_op), swap=True)}
for _op, _mirror in (("lt", "gt"), ("le", "ge")):
    for _name in (_op, _mirror):
        _METHODS[_name] = _binary(lambda a, b, op=_op: sizes.current().holds(op, a, b), _name == _mirror)  # type: ignore[misc]
_function: Any
for _function in (int, float, hash, repr, str, format, round, math.floor, math.ceil, math.trunc, operator.pos):
    _METHODS[_function.__name__] = _reading(_function)
for _function in (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift, divmod):
    _name = _function.__name__.rstrip("_")
    _METHODS |= {_name: _reading(_function), f"r{_name}": _reading(_function, swap=True)}
for _name, _method in _METHODS.items():
    setattr(Symbolic, f"__{_name}__", _method)

"""A call's arguments: proxies for the trace, and the Python that checks a later call and unpacks it."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers as abstract
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..graph import expr, sizes
from ..graph.chain import Node, UnsupportedError, buffer, memory_order
from ..graph.code import Code
from ..graph.expr import Expr
from ..steps import complex_numbers
from . import captured, numbers
from .proxy import Memory, Proxy
from .survey import Survey

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


@dataclass(frozen=True)
class Operand:
    variable: str
    tensor: torch.Tensor
    node: Node


def same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b:
        return True
    if not PLAIN.issuperset((type(a), type(b))):  # Others have no address to compare.
        return False
    if a.data_ptr() != b.data_ptr() or a.dtype != b.dtype or a.shape != b.shape or a.is_meta or not a.numel():
        return False
    return all(p == q or size == 1 for p, q, size in zip(a.stride(), b.stride(), a.shape))


class Arguments:
    """Each check that it writes ends in ``return MISS``."""

    def __init__(
        self, code: Code, device: torch.device, merged: Sequence[torch.Tensor] = (), unbatched: Collection[int] = ()
    ) -> None:
        """Arguments that are the same view as one in `merged` become one. Operands at `unbatched` stay 1 long."""
        self.code, self.device, self._merged, self._unbatched = code, device, merged, unbatched
        self.operands: list[Operand] = []
        self.numbers: list[tuple[str, Expr]] = []
        self.names: dict[Expr, str] = {}
        self._proxies: list[Proxy] = []
        self._outer: list[Any] = []  # The arguments and their types, which can lead to more code and values.
        self._guarded: set[tuple[int, str]] = set()

    def require(self, condition: str) -> None:
        self.code.add(f"if not ({condition}): return MISS")

    def visit(self, value: Any, variable: str, name: str, *, in_sequence: bool = False) -> Any:
        """The stand-in for `value`, which a plan holds in `variable`."""
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, variable, name)
        if isinstance(value, torch.SymInt):
            return self.number(example_value(value), variable, name)
        if isinstance(value, torch.SymFloat):
            return self.number(float(value), f"float({variable})", name)
        # An int in a sequence is a length or a size, so it is a run-time value. Any other int shapes the chain.
        if isinstance(value, abstract.Real) and not captured.is_choice(value):
            convert: Any = int if isinstance(value, abstract.Integral) else float
            if convert is float or in_sequence:
                self.require(f"type({variable}) is {self.code.constant(kind)}")
                source = variable if kind is convert else f"{convert.__name__}({variable})"
                return self.number(convert(value), source, name)
            if kind is not int:
                self.require(f"type({variable}) is {self.code.constant(kind)} and {variable} == {convert(value)}")
                return convert(value)
        self._outer.append(kind)
        if isinstance(value, list | tuple):
            self.require(f"type({variable}) is {self.code.constant(kind)} and len({variable}) == {len(value)}")
            parts = [
                self.visit(part, self.code.assign("part", f"{variable}[{place}]"), f"{name}_{place}", in_sequence=True)
                for place, part in enumerate(value)
            ]
            return value._make(parts) if hasattr(value, "_make") else kind(parts)
        if kind is dict:
            self.require(f"type({variable}) is dict and list({variable}) == {self.code.constant(list(value))}")
            return {
                key: self.visit(part, self.code.assign("part", f"{variable}[{self.code.constant(key)}]"), str(key))
                for key, part in value.items()
            }
        if dataclasses.is_dataclass(kind) and not captured.is_constant(value):
            self.require(f"type({variable}) is {self.code.constant(kind)}")
            fields = {}
            for key in (field.name for field in dataclasses.fields(value)):
                part = self.code.assign("part", f"getattr({variable}, {key!r})")
                fields[key] = self.visit(getattr(value, key), part, f"{name}_{key}")
            return kind(**fields)
        self.require(captured.condition(self.code, value, variable, f"the argument {name}"))
        self._outer.append(value)
        return value

    def require_captured(self, function: Any) -> Survey:
        """Check what the function and the visited arguments read from outside, unless it is checked already."""
        code, survey = self.code, Survey([function, *self._outer])
        for place, reference in survey.references.items():
            if place not in self._guarded:
                self._guarded.add(place)
                self.require(captured.condition(code, reference.value, reference.source(code), reference.label))
        return survey

    def doubt_widths(self) -> None:
        """A last axis may count tokens if it is as long as a leading axis of an operand with more axes."""
        known = sizes.current()
        for a, b in itertools.permutations((operand.node.shape for operand in self.operands), 2):
            if 1 < len(a) < len(b) and known.hint(a[-1]) in known.hint(b[:-1]):
                known.doubtful.update(expr.symbols(a[-1]))

    def number(self, value: float, source: str, name: str) -> Any:
        symbol = sizes.current().new(value)
        self.names[symbol] = name
        self.numbers.append((source, symbol))
        return numbers.wrap(symbol)

    def _tensor(self, tensor: torch.Tensor, variable: str, name: str) -> Proxy:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise UnsupportedError(f"{name} isn't an ordinary strided tensor")
        plain, dtype, device = map(
            self.code.constant, (PLAIN if type(tensor) in PLAIN else {type(tensor)}, tensor.dtype, self.device)
        )
        self.require(f"type({variable}) in {plain} and {variable}.dtype is {dtype} and {variable}.device == {device}")
        for operand, proxy in zip(self.operands, self._proxies):
            if any(same_view(tensor, other) for other in self._merged) and same_view(tensor, operand.tensor):
                first = operand.variable
                self.require(f"{variable} is {first} or {self.code.constant(same_view)}({variable}, {first})")
                return proxy
        is_complex = tensor.is_complex()
        if is_complex:
            tensor = _real_pairs(tensor)
            variable = self.code.assign("pairs", f"{self.code.constant(_real_pairs)}({variable})")
        known, last = sizes.current(), tensor.ndim - 1 - is_complex
        # An index tensor's last axis counts tokens, and any other's counts columns.
        has_columns = tensor.dtype not in (torch.int32, torch.int64, torch.bool)
        actual, strides = (tuple(map(example_value, values)) for values in (tensor.shape, tensor.stride()))
        shape = tuple(known.new(size, width=has_columns and axis >= last) for axis, size in enumerate(actual))
        if len(self.operands) in self._unbatched:
            known.pin(shape[0])
        order = memory_order(strides)
        node = buffer(name, shape, tensor.dtype, order)
        is_dense = strides == tuple(math.prod(actual[axis + 1 :]) for axis in range(tensor.ndim))
        memory = Memory(node, self.device, node, dense=is_dense)
        if is_complex:
            value = complex_numbers.from_pairs(node)
            memory, order = Memory(value, self.device, twin=(memory, node)), tuple(range(value.ndim))
        self.operands.append(Operand(variable, tensor, node))
        self._proxies.append(Proxy.of(memory, (), order, tensor.requires_grad))
        return self._proxies[-1]


def _real_pairs(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj())


def example_value(size: Any) -> int:
    """The value of a size, without a guard if it is symbolic. One that depends on data is taken to be large."""
    if not isinstance(size, torch.SymInt):
        return size
    return 8192 if size.node.hint is None else int(size.node.hint)

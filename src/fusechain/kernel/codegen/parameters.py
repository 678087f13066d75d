"""A kernel's parameters, named by their role so that equal kernels have equal source."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from ...graph import expr
from ...graph.code import Code
from ...graph.errors import UnsupportedError
from ...graph.expr import Expr, Size
from ...graph.nodes import Buffer, Node
from ..kernels import Parameter
from ..layout import WIDEST_ACCESS, Layout

# Triton's name for each dtype, in a signature and in source.
_TYPES = {
    torch.float64: ("fp64", "float64"),
    torch.float32: ("fp32", "float32"),
    torch.float16: ("fp16", "float16"),
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.int64: ("i64", "int64"),
    torch.int32: ("i32", "int32"),
    torch.int16: ("i16", "int16"),
    torch.int8: ("i8", "int8"),
    torch.uint8: ("u8", "uint8"),
    torch.bool: ("u1", "int1"),
}


def _names(dtype: torch.dtype) -> tuple[str, str]:
    held = torch.uint8 if dtype.is_floating_point and dtype.itemsize == 1 else dtype
    if held not in _TYPES:
        raise UnsupportedError(f"tensors of {dtype} can't be fused")
    return _TYPES[held]


def pointer_type(dtype: torch.dtype) -> str:
    return f"*{_names(dtype)[0]}"


def type_name(dtype: torch.dtype) -> str:
    return f"tl.{_names(dtype)[1]}"


class Parameters:
    def __init__(
        self,
        code: Code,
        layouts: Mapping[Any, Layout],
        names: Mapping[Expr, str],
        count_type: torch.dtype,
        divisors: Mapping[Size, int],
    ) -> None:
        """The plan checks that each size in `divisors` is a multiple of its number."""
        self._divisors = divisors
        self._code, self._layouts, self._names, self.count_type = code, layouts, names, count_type
        self._found: dict[tuple[Node | Expr, str], Parameter] = {}
        self._strides = {
            stride: node
            for node, layout in layouts.items()
            for stride in layout.strides
            if isinstance(stride, Expr) and stride.op == "stride"
        }

    def _add(self, argument: Node | Expr, type: str, name: str, divisor: int = 1) -> str:
        if (argument, type) not in self._found:
            if isinstance(argument, Expr) and type[0] == "i":
                divisor = max([divisor, *(n for size, n in self._divisors.items() if expr.divide(argument, size))])
            self._found[argument, type] = Parameter(self._code.name(name), type, divisor, argument)
        return self._found[argument, type].name

    def pointer(self, node: Buffer) -> str:
        return self._add(node, pointer_type(node.dtype), f"{node.name}_ptr", self._layouts[node].alignment)

    def number(self, value: Expr, dtype: torch.dtype) -> str:
        return self._add(value, _names(dtype)[0], self._names.get(value, "number"))

    def count(self, size: Size, name: str) -> str:
        """A number of rows or programs."""
        return str(size) if isinstance(size, int) else self._add(size, _names(self.count_type)[0], name)

    def hidden(self, count: int, name: str) -> str:
        """A constant that the compiler isn't told."""
        return self.count(Expr("abs", (count,)), name)

    def step(self, size: Size) -> list[str]:
        """The factors of an index's coefficient."""
        coefficient, atoms = expr.factors(size)
        factors = [str(coefficient)] if coefficient != 1 else []
        if isinstance(symbolic := expr.product(*atoms), Expr):
            owners = [self._strides[atom] for atom in atoms if atom in self._strides]
            divisor = math.prod(self._layouts[node].alignment // node.dtype.itemsize for node in owners)
            name = f"{owners[0].name}_stride" if owners else "size"
            factors.insert(0, self._add(symbolic, "i64", name, min(divisor, WIDEST_ACCESS)))
        return factors

    def used(self, words: set[str]) -> tuple[Parameter, ...]:
        """Pointers, then ints, then floats: Triton builds one launcher for each order of types."""
        found = [parameter for parameter in self._found.values() if parameter.name in words]
        return tuple(sorted(found, key=lambda parameter: "*if".index(parameter.type[0])))

"""Products of rows with one matrix. They sum in fp32, add the bias, and round once, as cuBLAS does."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph import expr, sizes
from ..graph.errors import UnsupportedError
from ..graph.nodes import Node, Product, reshape
from .arithmetic import add
from .casts import as_eager, cast, wide
from .reductions import total
from .registry import decomposes, gradients, traceable
from .views import permute

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def product(x: Node, weight: Node, *bias: Node) -> Node:
    return Product((x, weight, *bias), (*x.shape[:-1], weight.shape[0]), x.dtype)


@gradients.register(Product)
def _product_gradient(y: Product, g: Node) -> list[Node]:
    x, weight, *bias = y.operands
    rounded, rows = cast(g, y.dtype), expr.product(*x.shape[:-1])
    columns = (permute(reshape(each, (rows, each.shape[-1])), (1, 0)) for each in (rounded, x))
    found = [cast(each, wide(y.dtype)) for each in (product(rounded, permute(weight, (1, 0))), product(*columns))]
    return [*found, *(reshape(total(g, range(g.ndim - 1)), each.shape) for each in bias)]


@decomposes("F.linear", kind="product")
def _linear(input: Node, weight: Node, bias: Node | None = None) -> Node:
    if weight.ndim != 2 or not input.ndim:
        raise UnsupportedError("a product with anything but one matrix")
    if input.dtype not in _DTYPES:
        raise UnsupportedError(f"a product of {input.dtype}")
    known = sizes.current()
    columns, (outputs, inputs) = known.pin(input.shape[-1]), map(known.pin, weight.shape)
    known.note_rows(input.shape[:-1])
    if columns != inputs:
        raise RuntimeError(f"the matrix takes {inputs} columns, but its input has {columns}")
    operands = [cast(each, input.dtype) for each in (input, weight, bias) if each]  # They differ only under autocast.
    if bias and (bias.ndim != 1 or known.pin(bias.shape[0]) != outputs):
        return as_eager(add, product(*operands[:2]), operands[2])
    return product(*operands)


@traceable
def linear_in_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """For 16-bit operands, with the sums left unrounded. Only a thin product is fast."""
    return F.linear(x.float(), weight.float())


decomposes(linear_in_fp32)(lambda x, weight: replace(_linear(x, weight), dtype=torch.float32))


@decomposes("matmul", "__matmul__", "mm", kind="product")
def _matmul(input: Node, other: Any = None, *, mat2: Any = None) -> Node:
    matrix = other or mat2
    return _linear(input, permute(matrix, (1, 0)) if matrix.ndim == 2 else matrix)


@decomposes("addmm", kind="product")
def _addmm(input: Node, mat1: Node, mat2: Node, *, beta: Any = 1, alpha: Any = 1) -> Node:
    if (beta, alpha) != (1, 1) or input.ndim != 1 or mat2.ndim != 2:
        raise UnsupportedError("addmm with beta, alpha, or anything but a row to add (write c + x @ w)")
    return _linear(mat1, permute(mat2, (1, 0)), input)

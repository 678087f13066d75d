"""Complex values, as RoPE uses them. Each is a pair of real nodes, so no kernel ever sees one.

Products are spelled here, since no other operator takes them.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from ..graph import sizes
from ..graph.chain import Node, UnsupportedError
from .activations import cos, sin
from .arithmetic import fma, mul, neg
from .casts import as_node, cast, result_type, rounded
from .step import Operand, Step, decomposes
from .views import VIEWS, select, stack, unsqueeze

_complex = Step("complex")


@decomposes("torch.complex")
def join(real: Node, imag: Node) -> Node:
    if real.dtype not in (torch.float32, torch.float64) or imag.dtype != real.dtype:
        raise UnsupportedError(f"a complex number of {real.dtype} and {imag.dtype}; both must be fp32 or fp64")
    return _complex(real, imag, dtype=real.dtype.to_complex())


def parts(z: Operand, dtype: torch.dtype) -> tuple[Node, Node]:
    """The real and imaginary parts, in `dtype`."""
    if not isinstance(z, Node) or not z.dtype.is_complex:
        return as_node(z, dtype), as_node(0, dtype)
    if z.op == _complex.name:
        return cast(z.operands[0], dtype), cast(z.operands[1], dtype)
    if z.op not in (*VIEWS, "cat", "take", "copy"):
        raise UnsupportedError(f"{z.op} on complex numbers")
    pairs = [parts(operand, dtype) if operand.dtype.is_complex else (operand, operand) for operand in z.operands]
    real, imag = (replace(z, operands=operands, dtype=dtype) for operands in zip(*pairs))
    return real, imag


def _own_parts(z: Node) -> tuple[Node, Node]:
    if not z.dtype.is_complex:
        raise RuntimeError(f"a tensor of {z.dtype} has no imaginary part")
    return parts(z, z.dtype.to_real())


decomposes("torch.real", kind="maybe view", probe=False)(lambda z: _own_parts(z)[0] if z.dtype.is_complex else z)
decomposes("torch.imag", kind="view")(lambda z: _own_parts(z)[1])


@decomposes("view_as_complex", kind="view")
def from_pairs(x: Node) -> Node:
    if not x.ndim or sizes.current().pin(x.shape[-1]) != 2:
        raise RuntimeError("view_as_complex needs a last axis of size 2")
    return join(select(x, x.ndim - 1, 0), select(x, x.ndim - 1, 1))


decomposes("view_as_real", kind="view")(lambda z: stack(_own_parts(z), -1))
decomposes("polar")(lambda abs, angle: join(mul(abs, cos(angle)), mul(abs, sin(angle))))


@decomposes("conj", kind="maybe view", probe=False)
def _conjugate(z: Node) -> Node:
    return join(_own_parts(z)[0], neg(_own_parts(z)[1])) if z.dtype.is_complex else z


@decomposes("mul", "multiply", "__mul__", "__rmul__")
def multiply(a: Operand, other: Operand) -> Node:
    if not (dtype := result_type(a, other)).is_complex:
        return rounded(mul, a, other)
    (p, q), (r, s) = (parts(operand, dtype.to_real()) for operand in (a, other))
    return join(fma(p, r, neg(mul(q, s))), fma(p, s, mul(q, r)))


decomposes("__imul__", kind="update")(multiply)


@decomposes("outer")
def _outer(x: Node, vec2: Node) -> Node:
    if x.ndim != 1 or vec2.ndim != 1:
        raise RuntimeError(f"outer needs two tensors of one axis, but got {x.ndim} and {vec2.ndim} axes")
    return multiply(unsqueeze(x, 1), vec2)

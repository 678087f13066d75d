"""Complex values, as RoPE uses them. Each is a pair of real nodes, so no kernel ever sees one."""

from __future__ import annotations

import torch

from ..graph import sizes
from ..graph.errors import UnsupportedError
from ..graph.nodes import Node
from .activations import cos, sin
from .arithmetic import mul, neg
from .casts import complex_pair, complex_parts
from .registry import decomposes
from .views import select, stack


@decomposes("torch.complex")
def join(real: Node, imag: Node) -> Node:
    if real.dtype not in (torch.float32, torch.float64) or imag.dtype != real.dtype:
        raise UnsupportedError(f"a complex number of {real.dtype} and {imag.dtype}; both must be fp32 or fp64")
    return complex_pair(real, imag, dtype=real.dtype.to_complex())


def _own_parts(z: Node) -> tuple[Node, Node]:
    if not z.dtype.is_complex:
        raise RuntimeError(f"a tensor of {z.dtype} has no imaginary part")
    return complex_parts(z, z.dtype.to_real())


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

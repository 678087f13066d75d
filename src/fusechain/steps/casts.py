"""Dtypes: casts, type promotion, and the rule that puts each rounding where eager PyTorch has it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..graph import expr
from ..graph.chain import rewrite, topological
from ..graph.errors import UnsupportedError
from ..graph.expr import Expr
from ..graph.nodes import Cat, Constant, Copy, Gather, Node, Operand, Step, View, detach, number
from .registry import decomposes, gradients

# Kernels hold these as raw bytes, since not every GPU has them. With each, the name of its functions in `device`.
BYTE_FLOATS = {
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.float8_e5m2fnuz: "e5m2fnuz",
    torch.float8_e8m0fnu: "e8m0",
}
# The largest fp32 values that round to a finite one.
_LAST_FINITE = {torch.float8_e4m3fn: 464.0, torch.float8_e4m3fnuz: 248 - 2**-16, torch.float8_e5m2fnuz: 61440 - 2**-8}


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch does this dtype's arithmetic."""
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


def _pass_gradient(g: Node, y: Node, x: Node) -> tuple[Node]:
    return (cast(g, wide(x.dtype)),)


convert = Step("cast", "{0}.to({dtype})", _pass_gradient)
round_pairs = Step("round_pairs", "device.round_pairs({0}, {dtype})")
nonzero = Step("nonzero", "{0} != 0")
bitcast = Step("bitcast", "{0}.to({dtype}, bitcast=True)")
decode = {
    dtype: Step(f"from_{name}", f"device.from_{name}({{0}}, {{native}})", _pass_gradient)
    for dtype, name in BYTE_FLOATS.items()
}
encode = {
    dtype: Step(f"to_{name}", f"device.to_{name}({{0}}, {{native}})", _pass_gradient)
    for dtype, name in BYTE_FLOATS.items()
    if name != "e8m0"
}
nan_from = Step("nan_from", 'tl.where(tl.abs({0}) > {1}, float("nan"), {0})', lambda g, *_: (g, None))
to_e5m2_or_inf = Step("to_e5m2_or_inf", "device.to_e5m2_or_inf({0})", _pass_gradient)
complex_pair = Step("complex", "")  # A complex value is a pair of real ones, so no kernel ever sees this.
gradients.register(Copy, lambda y, g: (g,))


def cast(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype == dtype:
        return node
    if isinstance(node, Constant) and not isinstance(node.value, Expr) and dtype not in BYTE_FLOATS:
        value = torch.tensor(node.value, dtype=node.dtype, device="cpu").to(dtype).item()
        return replace(node, dtype=dtype, value=value)
    if node.dtype in decode:
        return cast(decode[node.dtype](node, dtype=torch.float32), dtype)
    if dtype in encode:
        return _to_fp8(cast(node, torch.float32), dtype)
    if any(kind.is_complex or (kind.is_floating_point and kind.itemsize == 1) for kind in (node.dtype, dtype)):
        raise UnsupportedError(f"a cast from {node.dtype} to {dtype}")
    if dtype == torch.bool:
        return nonzero(cast(node, wide(node.dtype)), dtype=dtype)
    if node.dtype.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
        # A value out of range wraps around, since PyTorch converts it to a wider integer first.
        return convert(cast(node, torch.int64 if dtype == torch.uint8 else torch.int32), dtype=dtype)
    if any(kind != wide(kind) for kind in (node.dtype, dtype)) and torch.float32 not in (node.dtype, dtype):
        node = convert(node, dtype=torch.float32)
    return convert(node, dtype=dtype)


def _to_fp8(node: Node, dtype: torch.dtype) -> Node:
    """The hardware saturates. PyTorch goes on to the next code, which is NaN or inf, or saturates, by release."""
    if torch.tensor(1e9, device="cpu").to(dtype).float().isfinite():
        return encode[dtype](node, dtype=dtype)
    if dtype == torch.float8_e5m2:
        return to_e5m2_or_inf(node, dtype=dtype)
    return encode[dtype](nan_from(node, _LAST_FINITE[dtype]), dtype=dtype)


def result_type(*operands: Operand) -> torch.dtype:
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    numbers = [operand for operand in operands if not isinstance(operand, Node)]
    return _promote(
        torch.get_default_dtype(),  # Part of the cache's key.
        frozenset(node.dtype for node in nodes if node.ndim),
        frozenset(node.dtype for node in nodes if not node.ndim),
        frozenset(bool if isinstance(item, bool) else float if expr.is_float(item) else int for item in numbers),
    )


@functools.cache
def _promote(
    default: torch.dtype, tensors: frozenset[torch.dtype], scalars: frozenset[torch.dtype], numbers: frozenset[type]
) -> torch.dtype:
    # Tensors with axes outrank those without, and those outrank Python numbers, within one kind of dtype.
    samples: list[Any] = [
        torch.empty(shape, dtype=functools.reduce(torch.promote_types, dtypes), device="cpu")
        for shape, dtypes in (((1,), tensors), ((), scalars))
        if dtypes
    ]
    result = samples[0] if samples else torch.tensor(False, device="cpu")
    for sample in [*samples[1:], *(kind(0) for kind in numbers)]:
        result = result.new_empty(result.shape, dtype=torch.result_type(result, sample))
    return result.dtype


def as_node(operand: Operand, dtype: torch.dtype) -> Node:
    if isinstance(operand, Expr) and not dtype.is_floating_point:  # A kernel takes it as what it is.
        return cast(number(operand, torch.float64 if expr.is_float(operand) else torch.int64), dtype)
    return cast(operand if isinstance(operand, Node) else number(operand, wide(dtype)), dtype)


def complex_parts(z: Operand, dtype: torch.dtype) -> tuple[Node, Node]:
    """The real and imaginary parts, in `dtype`."""
    if not isinstance(z, Node) or not z.dtype.is_complex:
        return as_node(z, dtype), as_node(0, dtype)
    if complex_pair.made(z):
        return cast(z.operands[0], dtype), cast(z.operands[1], dtype)
    if not isinstance(z, View | Cat | Gather | Copy):
        raise UnsupportedError("this operation on complex numbers")
    pairs = [complex_parts(x, dtype) if x.dtype.is_complex else (x, x) for x in z.operands]
    real, imag = (replace(z, operands=operands, dtype=dtype) for operands in zip(*pairs))
    return real, imag


def placed(constant: Node, on_host: bool) -> Node:
    """Note in a constant's numbers whether eager PyTorch holds it on the host. Python numbers have no such note."""

    def note(old: Node, node: Node) -> Node:
        return replace(node, on_host=on_host) if isinstance(node, Constant) else node

    return rewrite(topological([constant]), note)[constant]


def is_host_scalar(operand: Operand) -> bool:
    """Whether this is a CPU tensor without axes, which CUDA kernels take as they do a Python number."""
    if not isinstance(operand, Node) or operand.ndim:
        return False
    sources = [node for node in topological([operand]) if not node.operands]
    return {node.on_host if isinstance(node, Constant) else False for node in sources} - {None} == {True}


def as_eager(formula: Callable[..., Node], *operands: Operand, floating: bool = False) -> Node:
    """One eager operation: promote the operands, compute in the wide dtype, round once.

    Numbers and scalars on the host aren't rounded first.
    """
    dtype = result_type(*operands)
    if floating and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if dtype.is_complex:
        raise UnsupportedError("this operation on complex numbers")
    exact = torch.int32 if dtype == torch.bool else wide(dtype)
    promoted = (cast(item, dtype) if isinstance(item, Node) and not is_host_scalar(item) else item for item in operands)
    widened = (cast(item, exact) if isinstance(item, Node) else number(item, exact) for item in promoted)
    return cast(formula(*widened), dtype)


@decomposes("Tensor.to", "Tensor.type_as", kind="maybe view")
def _to(x: Node, *args: Any, non_blocking: bool = False, on_host: bool = True, **kwargs: Any) -> Node:
    fresh = kwargs.pop("copy", False)
    if is_packed := kwargs.get("memory_format") is torch.contiguous_format:
        del kwargs["memory_format"]
    source, targets = x, [*args, *kwargs.values()]
    # The tracer takes a device out of the arguments, so a call with none left gave one.
    stays = on_host and targets and all(is_host_scalar(target) for target in targets if isinstance(target, Node))
    if not stays and is_host_scalar(x):
        x = placed(x, on_host=False)
    for target in targets:
        if isinstance(target, Node | torch.dtype):
            x = cast(x, target.dtype if isinstance(target, Node) else target)
        elif target is not None and target is not torch.preserve_format:
            raise UnsupportedError(f"a conversion to {target}")
    if is_packed and (fresh or x.dtype != source.dtype):  # Otherwise PyTorch returns the tensor as it is.
        return clone(x, memory_format=torch.contiguous_format)
    return clone(x) if fresh else x


for _name in ("float", "double", "half", "bfloat16", "int", "long", "short", "bool"):
    decomposes(f"Tensor.{_name}", kind="maybe view")(functools.partial(cast, dtype=getattr(torch, _name)))


@decomposes("clone")
def clone(x: Node, *, memory_format: torch.memory_format = torch.preserve_format) -> Node:
    if memory_format not in (torch.preserve_format, torch.contiguous_format):
        raise UnsupportedError(f"the memory format {memory_format}")
    return Copy((x,), x.shape, x.dtype, memory_format == torch.contiguous_format)


decomposes("Tensor.contiguous", kind="maybe view")(functools.partial(clone, memory_format=torch.contiguous_format))
decomposes("detach", kind="view")(detach)

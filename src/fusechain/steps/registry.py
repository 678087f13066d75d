"""How PyTorch's functions are decomposed into nodes, and how a gradient passes back through a node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from ..graph import expr, sizes
from ..graph.errors import UnsupportedError
from ..graph.expr import Expr, Shape, Size
from ..graph.nodes import Node

F = TypeVar("F", bound=Callable[..., Any])


@functools.singledispatch
def gradients(y: Node, g: Node) -> Sequence[Node | None]:
    """The gradients of the operands of `y`, from its gradient `g`. Other kinds of node register their own."""
    if y.rule is None or y.rule.gradient is None:
        raise UnsupportedError(f"{y.rule or y} has no gradient")
    return y.rule.gradient(g, y, *y.operands)


@dataclass(frozen=True)
class Decomposition:
    """How to build nodes for one PyTorch function."""

    build: Callable[..., Any]
    # "factory": only the shape and dtype of its operand count. "view": the result shares its first argument's memory.
    # "maybe view": it is that argument, or a view of it, if the layout and dtype allow.
    # "update": the result replaces the first argument. "write": the result is a Store into the first argument.
    # "product": as "new", but autocast narrows its operands.
    kind: Literal["new", "product", "factory", "view", "maybe view", "update", "write"]
    # The tracer learns dtypes, layouts and errors by calling the PyTorch function on tiny tensors. Where an argument
    # depends on the real sizes, this is a function to call in its place, or False: the result is then contiguous.
    probe: Callable[..., Any] | bool = True
    asks_device: bool = False  # The host lays the result out otherwise than a GPU does.


DECOMPOSITIONS: dict[Callable[..., Any], Decomposition] = {}

_NAMESPACES = {"torch": torch, "Tensor": torch.Tensor, "F": torch.nn.functional, "linalg": torch.linalg}


def decomposes(
    *names: str | Callable[..., Any], kind: Any = "new", probe: Any = True, asks_device: bool = False
) -> Callable[[F], F]:
    """Register a builder for PyTorch functions: ``"add"`` covers every namespace and ``add_``, ``"F.add"`` one."""

    probe = kind not in ("view", "write") and probe

    def register(build: F) -> F:
        for name in names:
            if callable(name):
                DECOMPOSITIONS[name] = Decomposition(build, kind, probe, asks_device)
                continue
            prefix, _, name = name.rpartition(".")
            namespaces = [_NAMESPACES[prefix]] if prefix else [torch, torch.Tensor, torch.nn.functional]
            if not any(hasattr(namespace, name) for namespace in namespaces):
                raise ValueError(f"PyTorch has no function named {name!r}")
            for namespace in namespaces:
                if callable(function := getattr(namespace, name, None)) and not isinstance(function, type):
                    DECOMPOSITIONS[function] = Decomposition(build, kind, probe, asks_device)
                if kind == "new" and (function := getattr(namespace, name + "_", None)):
                    DECOMPOSITIONS[function] = Decomposition(build, "update", probe)
        return build

    return register


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a tracer intercept a function of ours as it does PyTorch's."""
    return torch.overrides.wrap_torch_function(lambda *args, **kwargs: args)(function)


@traceable
def keep_for_backward(operand: torch.Tensor) -> None:
    """Declare that an operation's backward may keep this operand itself, as PyTorch's own norms do, and not a copy."""


def static(number: Any) -> Any:
    """The value of an argument that shapes the chain, such as an axis or an exponent."""
    return sizes.current().read(number) if isinstance(number, Expr) else number


def axis_of(dim: Any, ndim: int) -> int:
    dim = static(dim)
    if not -max(ndim, 1) <= dim < max(ndim, 1):
        raise IndexError(f"axis {dim} is out of range for a tensor with {ndim} axes")
    return dim % max(ndim, 1)


def varargs(args: Sequence[Any]) -> tuple[Any, ...]:
    """Sizes or axes that PyTorch takes either one by one or as a sequence."""
    return tuple(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)


def with_size(shape: Shape, axis: int, *new: Size) -> Shape:
    return (*shape[:axis], *new, *shape[axis + 1 :])


def elements(node: Node) -> Size:
    return expr.product(*node.shape)

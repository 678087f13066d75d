"""What a step is, and how PyTorch functions are mapped to steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from ..graph import expr, sizes
from ..graph.chain import Node, Shape
from ..graph.expr import Expr, Number, Size

Operand = Node | Number
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Step:
    """One kind of node.

    `triton` is its expression, with ``{0}``, ``{1}`` for the operands and ``{dtype}`` for the result's type. It may
    call the functions in `device`, and pass them ``{native}``. Steps that only move data have none.
    `gradient` takes the result's gradient, the result and the operands, and returns the operands' gradients.
    """

    name: str
    triton: str | None = None
    gradient: Callable[..., Sequence[Node | None]] | None = None

    def __post_init__(self) -> None:
        STEPS[self.name] = self

    def text(self, *operands: str, **options: Any) -> str:
        assert self.triton, f"{self.name} has no Triton of its own"
        return self.triton.format(*operands, **options)

    def __call__(self, *operands: Operand, dtype: torch.dtype | None = None) -> Node:
        """Apply a pointwise step. Numbers take the last tensor's dtype, and so by default does the result."""
        nodes = [operand for operand in operands if isinstance(operand, Node)]
        shape = broadcast_shapes(*(node.shape for node in nodes))
        lifted = (item if isinstance(item, Node) else number(item, nodes[-1].dtype) for item in operands)
        return Node(self.name, tuple(expand(node, shape) for node in lifted), shape, dtype or nodes[-1].dtype)


@dataclass(frozen=True)
class Decomposition:
    """How to build nodes for one PyTorch function."""

    build: Callable[..., Any]
    # "factory": only the shape and dtype of its operand count. "view": the result shares its first argument's memory.
    # "maybe view": it is that argument, or a view of it, if the layout and dtype allow.
    # "update": the result replaces the first argument. "write": the result is a Store into the first argument.
    kind: Literal["new", "factory", "view", "maybe view", "update", "write"]
    # The tracer learns dtypes, layouts and errors by calling the PyTorch function on tiny tensors. Where an argument
    # depends on the real sizes, this is a function to call in its place, or False: the result is then contiguous.
    probe: Callable[..., Any] | bool = True


STEPS: dict[str, Step] = {}
DECOMPOSITIONS: dict[Callable[..., Any], Decomposition] = {}

_NAMESPACES = {"torch": torch, "Tensor": torch.Tensor, "F": torch.nn.functional, "linalg": torch.linalg}


def decomposes(*names: str | Callable[..., Any], kind: Any = "new", probe: Any = True) -> Callable[[F], F]:
    """Register a builder for PyTorch functions: ``"add"`` covers every namespace and ``add_``, ``"F.add"`` one."""

    probe = kind not in ("view", "write") and probe

    def register(build: F) -> F:
        for name in names:
            if callable(name):
                DECOMPOSITIONS[name] = Decomposition(build, kind, probe)
                continue
            prefix, _, name = name.rpartition(".")
            for namespace in [_NAMESPACES[prefix]] if prefix else [torch, torch.Tensor, torch.nn.functional]:
                if callable(function := getattr(namespace, name, None)) and not isinstance(function, type):
                    DECOMPOSITIONS[function] = Decomposition(build, kind, probe)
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


def number(value: Number, dtype: torch.dtype) -> Node:
    if not isinstance(value, Expr):
        value = bool(value) if dtype == torch.bool else float(value) if dtype.is_floating_point else int(value)
    if type(value) is int:  # It wraps around, as -1 does beside a uint8 tensor.
        value = (value - torch.iinfo(dtype).min) % 2 ** torch.iinfo(dtype).bits + torch.iinfo(dtype).min
    return Node("number", (), (), dtype, (value,))


def expand(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    return Node("expand", (node,), shape, node.dtype)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            a, b = result[axis], shape[axis]
            if a == 1 or b == 1 or a == b:
                result[axis] = b if a == 1 else a
                continue
            known = sizes.current()
            a, b = sorted(known.resolve((a, b)), key=lambda size: (size != 1, known.hint(size) != 1))
            if a == 1:
                result[axis] = b
            elif known.hint(a) == known.hint(b):
                result[axis] = known.unify(a, b)
            elif known.hint(a) == 1:
                known.pin(a)
                result[axis] = b
            else:
                listed = " and ".join(str(list(known.hint(shape))) for shape in shapes)
                raise RuntimeError(f"shapes {listed} can't be broadcast together")
    return tuple(result)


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

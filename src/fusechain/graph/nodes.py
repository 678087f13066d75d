"""The kinds of node in a chain. A pass asks a node's kind with `isinstance` or `match`, and reads its fields."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from .expr import Expr, Number, Order, Shape, Size
from .sizes import broadcast_shapes

STEPS: dict[str, Step] = {}
REDUCERS: dict[str, Reducer] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A tensor value, computed from `operands`."""

    operands: tuple[Node, ...]
    shape: Shape
    dtype: torch.dtype
    _: KW_ONLY
    label: str = ""  # The variable that held it in the traced function.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def fields(self) -> dict[str, Any]:
        """Those of its own kind."""
        return {name: item for name, item in vars(self).items() if name not in Node.__annotations__}

    @property
    def rule(self) -> Step | Reducer | None:
        return next((item for item in self.fields.values() if isinstance(item, Step | Reducer)), None)

    @property
    def own_axes(self) -> tuple[int, ...]:
        """Those that it reduces, cuts, joins or picks from."""
        return (
            self.axes if isinstance(self, Reduction) else (self.axis,) if isinstance(self, Slice | Cat | Pick) else ()
        )

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for nodes that do the same to their operands."""
        return (type(self), self.shape, self.dtype, *self.fields.values())

    def with_numbers(self, change: Callable[[Any], Any]) -> Node:
        return replace(self, shape=change(self.shape), **{name: change(item) for name, item in self.fields.items()})

    def __repr__(self) -> str:
        return f"{type(self).__name__}{list(self.shape)}"


Operand = Node | Number


@dataclass(frozen=True, eq=False, repr=False)
class Buffer(Node):
    """A tensor in memory."""

    name: str
    order: Order


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    value: Number
    on_host: bool | None = None  # Where eager PyTorch holds it, if it is a tensor there and not a Python number.


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Node):
    """Each element is its own position along `axis`."""

    axis: int


class Empty(Node):
    """Values that nothing has written."""


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Node):
    """Its operands have its shape."""

    step: Step


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(Node):
    """One of the results of a reducer. The `axes` keep a size of 1."""

    reducer: Reducer
    axes: tuple[int, ...]
    result: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Node):
    """An associative step over whole `axes`. Reductions become these when a chain is divided into kernels."""

    step: Step
    axes: tuple[int, ...]


class Product(Node):
    """``x @ weight.T``, plus a bias if there is a third operand."""


class View(Node):
    """It shares the memory of its operand."""


class Reshape(View): ...


class Expand(View): ...


class Detach(View): ...


@dataclass(frozen=True, eq=False, repr=False)
class Permute(View):
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Slice(View):
    axis: int
    start: Size
    step: int


@dataclass(frozen=True, eq=False, repr=False)
class Copy(Node):
    """The values of its first operand, in memory of their own."""

    is_contiguous: bool = False


class RefuseGradient(Copy):
    """It has a gradient if its second operand has, and raises when that is asked for."""


@dataclass(frozen=True, eq=False, repr=False)
class Cat(Node):
    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """The entries of a table along `axis`, at the positions in the second operand."""

    axis: int
    is_learned: bool  # The table has a gradient.
    is_asserted: bool = False  # A position out of range stops the kernel. Otherwise it reads NaN.


@dataclass(frozen=True, eq=False, repr=False)
class Pick(Node):
    """Each element is that of the first operand, but at the second's position along `axis`, which must be in range."""

    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """A pointwise operation.

    `triton` is its expression, with ``{0}``, ``{1}`` for the operands and ``{dtype}`` for the result's type. It may
    call the functions in `steps.device`, and pass them ``{native}``.
    `gradient` takes the result's gradient, the result and the operands, and returns the operands' gradients.
    """

    name: str
    triton: str
    gradient: Callable[..., Sequence[Node | None]] | None = None
    _: KW_ONLY
    is_costly: bool = False  # It takes many registers, so a program holds less of a looped row.
    # To be folded, a step needs its neutral value for a dtype, and a function of its name in `steps.device`.
    identity: Callable[[torch.dtype], float] | None = None

    def __post_init__(self) -> None:
        _register(STEPS, self)

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Operand, dtype: torch.dtype | None = None) -> Node:
        """Numbers take the last tensor's dtype, and so by default does the result."""
        nodes = [operand for operand in operands if isinstance(operand, Node)]
        shape = broadcast_shapes(*(node.shape for node in nodes))
        lifted = (item if isinstance(item, Node) else number(item, nodes[-1].dtype) for item in operands)
        return Pointwise(tuple(expand(node, shape) for node in lifted), shape, dtype or nodes[-1].dtype, self)

    def made(self, node: Node) -> bool:
        return isinstance(node, Pointwise) and node.step is self

    def neutral(self, dtype: torch.dtype) -> float:
        if self.identity is None:
            raise TypeError(f"the step {self.name} has no identity, so it can't be folded")
        return float(self.identity(dtype)) if dtype.is_floating_point else int(self.identity(dtype))


State = Sequence[Any]


@dataclass(frozen=True, eq=False, repr=False)
class Reducer:
    """A reduction, whose state may be several values.

    `start` makes the state of each single element from the operands. ``combine(fold, *state)`` joins many states into
    one, where ``fold(step, x)`` applies an associative step across them. `finish` makes the results from the state.
    If the state has several values, a long row is combined in parts, and then the parts' states are.
    ``gradient(g, y, *operands)`` is called for each result `y` that has a gradient `g`; `y.result` says which it is.
    """

    name: str
    combine: Callable[..., State]
    gradient: Callable[..., Sequence[Node | None]] | None = None
    _: KW_ONLY
    start: Callable[..., State] = lambda *operands: operands
    finish: Callable[..., State] = lambda *state: state

    def __post_init__(self) -> None:
        _register(REDUCERS, self)

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Node, axes: Sequence[int]) -> list[Node]:
        """Its results, for operands of one shape."""
        results = self.finish(*self.combined(self.start(*operands), axes))
        if results[0].shape == operands[0].shape:  # There is only one element to reduce.
            return list(results)
        return [Reduction(operands, x.shape, x.dtype, self, tuple(axes), n) for n, x in enumerate(results)]

    def combined(self, state: State, axes: Sequence[int]) -> State:
        return self.combine(functools.partial(fold, axes=axes), *state)


def _register(table: dict[str, Any], item: Step | Reducer) -> None:
    if item.name in STEPS or item.name in REDUCERS:  # An exported program knows them by name.
        raise ValueError(f"there is a step or a reducer named {item.name!r} already")
    table[item.name] = item


def fold(step: Step, x: Node, axes: Sequence[int]) -> Node:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return x if shape == x.shape else Fold((x,), shape, x.dtype, step, tuple(axes))


def buffer(name: str, shape: Shape, dtype: torch.dtype, order: Sequence[int] | None = None) -> Buffer:
    return Buffer((), shape, dtype, name, tuple(range(len(shape)) if order is None else order))


def number(value: Number, dtype: torch.dtype) -> Constant:
    if not isinstance(value, Expr):
        value = bool(value) if dtype == torch.bool else float(value) if dtype.is_floating_point else int(value)
    if type(value) is int:  # It wraps around, as -1 does beside a uint8 tensor.
        value = (value - torch.iinfo(dtype).min) % 2 ** torch.iinfo(dtype).bits + torch.iinfo(dtype).min
    return Constant((), (), dtype, value)


def iota(shape: Shape, axis: int) -> Iota:
    return Iota((), shape, torch.int64, axis)


def expand(x: Node, shape: Shape) -> Node:
    return x if shape == x.shape else Expand((x,), shape, x.dtype)


def reshape(x: Node, shape: Shape) -> Node:
    return x if shape == x.shape else Reshape((x,), shape, x.dtype)


def detach(x: Node) -> Node:
    return Detach((x,), x.shape, x.dtype)

"""Stand-ins for tensors. Views share a `Memory`, which turns in-place writes into new values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..graph import expr, sizes
from ..graph.chain import Store
from ..graph.errors import UnsupportedError
from ..graph.expr import Order
from ..graph.nodes import Buffer, Copy, Detach, Empty, Expand, Gather, Node, View, buffer
from ..graph.strides import Strides
from ..steps import views
from ..steps.registry import traceable
from . import effects, numbers
from .closure_scan import is_users_module

Path = tuple[Node, ...]  # View steps, from the whole memory to a part of it.

_NAMED_DTYPES = (torch.double, torch.float, torch.half, torch.bfloat16, torch.long, torch.int, torch.uint8, torch.bool)


@dataclass(frozen=True, eq=False, repr=False)
class Unreadable(Node):
    """Memory that an indexed write has changed. It is an error only if a result depends on it."""

    stores: tuple[Store, ...]  # If it holds nothing else.


def follow(path: Path, node: Node) -> Node:
    for step in path:
        node = step if step.operands[0] is node else replace(step, operands=(node, *step.operands[1:]))
    return node


def path_between(whole: Node, part: Node, kinds: Any = View) -> Path | None:
    path: Path = ()
    while part is not whole and isinstance(part, kinds):
        path, part = (part, *path), part.operands[0]
    return path if part is whole else None


def _rebased(view: Node, new: Node) -> Node:
    return (
        new
        if isinstance(view, Buffer)
        else replace(view, operands=(_rebased(view.operands[0], new), *view.operands[1:]))
    )


@dataclass(eq=False)
class Memory:
    value: Node
    device: torch.device
    buffer: Buffer | None = None  # Where it is a real tensor.
    order: Order = ()  # Of the axes of `value`, in memory.
    tracked: bool = False  # Any view of it requires a gradient.
    # Set where eager PyTorch may or may not have made a copy: the other memory, and its value at that time.
    twin: tuple[Memory, Node] | None = None
    written: list[Path] = field(default_factory=list)
    scattered: list[Store] = field(default_factory=list)
    began_empty: bool = False
    # For an argument on the host, what `tolist` gives.
    as_numbers: Callable[[], Any] | None = None
    copy_of: Memory | None = None  # Set if it holds the same values in another dtype or layout.
    viewed: Proxy | None = None  # Set if eager PyTorch has no memory for it, but sees that value as another dtype.

    def read(self, path: Path) -> Node:
        if self.twin and self.twin[0].value is not self.twin[1]:
            raise UnsupportedError("a read of what may be a view of a tensor that has since changed")
        return follow(path, self.value)

    def write(self, path: Path, value: Node) -> None:
        if self.as_numbers:
            raise UnsupportedError("an in-place change of a tensor on the host; move it to the GPU first")
        if self.twin:
            raise UnsupportedError("an in-place change of what may be a view or a copy; clone it first")
        if any(isinstance(step, Gather) for step in path):
            if self.buffer is None and isinstance(self.value, Empty):
                self.buffer, self.began_empty = buffer("out", self.value.shape, self.value.dtype), True
            if self.buffer is None or self.written:
                raise UnsupportedError("an indexed write to a value computed in the function")
            return self._scatter([Store(follow(path, self.buffer), value)])
        if self.scattered:
            raise UnsupportedError("a plain write after an indexed write to the same tensor")
        source, hint = value, sizes.current().hint
        while type(source) in (Copy, Detach, Expand) and hint(source.operands[0].shape) == hint(source.shape):
            source = source.operands[0]
        if isinstance(source, Unreadable) and source.stores and self.buffer is not None and not self.written:
            # A copy of a tensor that holds nothing but indexed writes is the same writes, made here.
            new = follow(path, self.buffer)
            return self._scatter([Store(_rebased(store.target, new), store.value) for store in source.stores])
        if value is self.read(path):
            return
        for depth in reversed(range(len(path))):
            value = views.write_through(path[depth], follow(path[:depth], self.value), value)
        self.value = value
        self.written.append(path)

    def _scatter(self, stores: list[Store]) -> None:
        self.scattered += stores
        contents = tuple(self.scattered) if self.began_empty else ()
        self.value = Unreadable((), self.value.shape, self.value.dtype, contents)

    def stores(self) -> list[Store]:
        """What reaches the real tensor. Each region gets its final value, so the stores' order doesn't matter."""
        if self.buffer is None:
            return []
        regions = {tuple(step.key for step in path): path for path in self.written}
        paths = [()] if () in regions else regions.values()
        return [*self.scattered, *(Store(follow(path, self.buffer), follow(path, self.value)) for path in paths)]


class Proxy(torch.Tensor):
    """It answers questions about its shape and type itself. Operations on it reach the tracer."""

    memory: Memory
    path: Path
    strides: Strides  # Those that it would have in eager PyTorch.
    real_strides: tuple[int, ...]  # The same in the traced call, with those of an image's axes of size 1.
    tracked: bool  # Its `requires_grad`.
    is_parameter: bool = False
    attribute: Callable[[str], Any] | None = None  # For an argument, it looks up what a user has stored on that.
    _seen: tuple[Node, Node]

    @staticmethod
    def of(memory: Memory, path: Path, strides: Strides, tracked: bool, real_strides: tuple[int, ...] = ()) -> Proxy:
        proxy = _BLANK.as_subclass(Proxy)
        proxy.memory, proxy.path, proxy.strides, proxy.tracked = memory, path, strides, tracked
        proxy.real_strides = real_strides or sizes.current().hint(strides.steps)
        memory.tracked |= tracked
        proxy._seen = (memory.value, follow(path, memory.value))
        return proxy

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # type: ignore[override]
        return torch.nn.Parameter if self.is_parameter else torch.Tensor

    def __getattr__(self, name: str) -> Any:
        if self.attribute and is_users_module(sys._getframe(1).f_globals.get("__name__")):
            return in_tracer(self.attribute, self, name)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Proxy.__annotations__:
            effects.refuse(f"a fused function can't set a tensor's {name}; set it outside the function")
        vars(self)[name] = value

    def tolist(self) -> Any:
        if self.memory.as_numbers is None or self.path:
            effects.refuse("fuse can't trace tolist: it would wait for the GPU; call it outside the function")
        return in_tracer(self.memory.as_numbers, self)

    @property
    def node(self) -> Node:
        if self._seen[0] is not self.memory.value or self.memory.twin:
            self._seen = (self.memory.value, self.memory.read(self.path))
        return self._seen[1]

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        known, shape = sizes.current(), self._seen[1].shape
        if len(shape) > 1 and shape[-1] not in known.doubtful:
            known.pin_widths(shape[-1])
        return torch.Size([numbers.wrap(size) for size in known.resolve(shape)])

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self._seen[1].ndim

    def numel(self) -> int:
        return numbers.wrap(expr.product(*map(numbers.unwrap, self.shape)))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.unbind())

    def __repr__(self, **unused: Any) -> str:  # type: ignore[override]
        return f"Proxy({self._seen[1]}, {self.dtype})"

    def type(self, dtype: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """PyTorch also names a dtype and a device by a string, such as ``torch.cuda.HalfTensor``."""
        names = {in_tracer(_type_name, self, kind, self.device): kind for kind in (self.dtype, *_NAMED_DTYPES)}
        return next(iter(names)) if dtype is None else self.to(names.get(dtype, dtype), **options)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def element_size(self) -> int:
        return self.dtype.itemsize

    ndimension, nelement = dim, numel
    data = property(torch.detach)  # type: ignore[assignment]
    itemsize = property(element_size)  # type: ignore[assignment]
    is_cpu = property(lambda self: self.device.type == "cpu")  # type: ignore[assignment]
    ndim = property(dim)  # type: ignore[assignment]
    dtype = property(lambda self: self._seen[1].dtype)  # type: ignore[assignment]
    device = property(lambda self: self.memory.device)  # type: ignore[assignment]
    is_cuda = property(lambda self: self.device.type == "cuda")  # type: ignore[assignment]
    requires_grad = property(lambda self: self.tracked)  # type: ignore[assignment]
    T = property(lambda self: self.permute(*reversed(range(self.ndim))))  # type: ignore[assignment]
    mT = property(lambda self: self.transpose(-1, -2))  # type: ignore[assignment]
    real = property(torch.real)  # type: ignore[assignment]
    imag = property(torch.imag)  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError("a value from inside a fused function was used after the function returned")


def _type_name(dtype: torch.dtype, device: torch.device) -> str:
    return torch.empty(0, dtype=dtype, device=device).type()


@traceable
def in_tracer(function: Callable[..., Any], proxy: Proxy, *args: Any) -> Any:
    """The tracer calls ``function(*args)``, while it is itself switched off, so that real tensors can be read."""


_BLANK = torch.empty(0, device="meta")

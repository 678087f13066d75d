"""A stand-in for logits that notes what a model does to them, so that their loss can run as one chain.

Views, casts and scalings are only noted. `F.cross_entropy` runs all of them fused. Any other use computes the tensors.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph.errors import UnsupportedError
from ..graph.tree import leaves, map_leaves, tensors_in
from ..internals import pytorch
from ..runtime.fuse import fuse
from ..tracing.arguments import PLAIN

Call = tuple[str, tuple[Any, ...]]  # A method of `Tensor`, and its arguments.
_NOTED = {"__add__", "__mul__", "__rmul__", "__truediv__", "__getitem__", "div", "mul", "tanh", "float", "to"}
_NOTED |= {"contiguous", "flatten", "reshape", "transpose", "view"}


def _replayed(operands: Sequence[Any], calls: Sequence[Call]) -> Tensor:
    logits = F.linear(*operands) if len(operands) > 1 else operands[0]
    for name, args in calls:
        logits = getattr(logits, name)(*args)
    return logits


@fuse
def cross_entropy(operands: Sequence[Any], calls: Sequence[Call], args: Any, kwargs: Any) -> Tensor:
    return F.cross_entropy(_replayed(operands, calls), *args, **kwargs)


class Family:
    """All stand-ins that come from the same `operands`: a tensor, or the arguments of `F.linear`."""

    def __init__(self, operands: Sequence[Any], tell: Callable[[Sequence[Call], str], None]) -> None:
        """`tell` hears of each loss: the calls that led to it, and why it wasn't fused, if it wasn't."""
        self.operands, self.tell, self.device = operands, tell, operands[0].device
        self.modes, self.is_real, self.members = self.current_modes(), False, list[weakref.ref[Deferred]]()
        self._changes: list[tuple[Tensor, int]] = []
        self.watch(operands)

    def watch(self, operands: Any) -> None:
        self._changes += [(x, pytorch.changes_of(x)) for x in tensors_in(operands)]

    def check(self) -> None:
        """Raise where putting the product off would show."""
        if any(pytorch.changes_of(x) != before for x, before in self._changes):
            raise RuntimeError("an operand of the logits has changed since the head's call; patch without logits=False")
        if self.modes[0] and pytorch.is_in_function():
            raise RuntimeError("an autograd.Function can't give these logits a gradient; patch without logits=False")

    def current_modes(self) -> tuple[bool, torch.dtype | None]:
        kind = self.device.type
        return torch.is_grad_enabled(), torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def first(self) -> Deferred:
        x, *rest = self.operands
        is_cast = rest and self.modes[1] and x.dtype != torch.float64
        shape = (*x.shape[:-1], rest[0].shape[0]) if rest else x.shape
        return Deferred(self, None, (), torch.empty(shape, dtype=self.modes[1] if is_cast else x.dtype, device="meta"))

    def make_real(self, reason: str) -> None:
        """All at once and in order, since the caller may go on to change one in place."""
        if self.is_real:
            return
        self.check()
        self.is_real, (has_grad, dtype) = True, self.modes
        with torch.set_grad_enabled(has_grad), torch.autocast(self.device.type, dtype, enabled=bool(dtype)):
            for member in [reference() for reference in self.members]:
                if member is not None:
                    member.make_real()
        self.tell((), reason)


class Deferred:
    """It is no `Tensor`, so that code which `__torch_function__` doesn't reach fails, and can't misread it."""

    def __init__(self, family: Family, parent: Deferred | None, calls: tuple[Call, ...], value: Tensor) -> None:
        self._family, self._parent, self._calls = family, parent, calls
        self._value = value  # On the meta device, until it is made real.
        family.members.append(weakref.ref(self))

    def make_real(self) -> None:
        parent, self._parent = self._parent, None
        self._value = (
            _replayed([parent._value], self._calls[-1:]) if parent is not None else _replayed(self._family.operands, ())
        )

    def real(self, reason: str) -> Tensor:
        self._family.make_real(reason)
        return self._value

    def _is_waiting(self) -> bool:
        return not self._family.is_real and self._family.current_modes() == self._family.modes

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name in _NOTED and not kwargs and self._is_waiting() and self._can_wait(name, args):
            self._family.watch(args)
            blank = map_leaves(lambda x: x.detach().to("meta") if isinstance(x, Tensor) else x, args)
            return Deferred(self._family, self, (*self._calls, (name, args)), getattr(self._value, name)(*blank))
        return getattr(self.real(f"the model calls {name} on the logits"), name)(*_real(args), **_real(kwargs))

    def _can_wait(self, name: str, args: tuple[Any, ...]) -> bool:
        if name == "to":
            return all(isinstance(x, torch.dtype) for x in args)
        is_bias = name == "__add__" and type(args[0]) in PLAIN and args[0].device == self._family.device
        return is_bias or all(isinstance(x, int | float | slice) or x is ... for x in leaves(args))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in ("shape", "size", "dtype", "ndim", "dim"):
            return getattr(self._value, name)
        if name == "device":
            return self._family.device
        if callable(getattr(Tensor, name)):
            return functools.partial(self._call, name)
        return getattr(self.real(f"the model reads {name} of the logits"), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        first, kwargs, reason = (
            args[0] if args else None,
            kwargs or {},
            f"the model gives the logits to {func.__name__}",
        )
        if isinstance(first, Deferred) and func in (torch.tanh, torch.mul, torch.div):
            return first._call(func.__name__, *args[1:], **kwargs)
        is_alone = not any(isinstance(x, Deferred) for x in leaves([args[1:], kwargs]))
        if isinstance(first, Deferred) and func is F.cross_entropy and is_alone and first._is_waiting():
            first._family.check()
            try:
                loss = cross_entropy(first._family.operands, first._calls, args[1:], kwargs)
            except UnsupportedError as error:
                reason = str(error)
            else:
                first._family.tell(first._calls, "")
                return loss
        return func(*_real(args, reason), **_real(kwargs, reason))


def _real(tree: Any, reason: str = "the model computes with the logits") -> Any:
    return map_leaves(lambda x: x.real(reason) if isinstance(x, Deferred) else x, tree)


for _name in ["add", "sub", "mul", "truediv", "pow", "matmul"]:
    for _each in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        if hasattr(Tensor, _each):
            setattr(Deferred, _each, functools.partialmethod(Deferred._call, _each))
for _name in [
    "getitem",
    "setitem",
    "len",
    "iter",
    "neg",
    "abs",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "bool",
    "array",
    "repr",
    "reduce_ex",
]:
    setattr(Deferred, f"__{_name}__", functools.partialmethod(Deferred._call, f"__{_name}__"))

"""The mode that turns each PyTorch call into nodes."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..graph import expr, sizes
from ..graph.chain import Node, Store, UnsupportedError
from ..graph.expr import Size
from ..steps import SPELLINGS, Spelling, casts, views
from ..steps.step import elements
from . import numbers
from .proxy import Memory, Path, Proxy, path_between

MAX_STEPS = 2000  # Of those that eager PyTorch would launch a kernel for. A transformer block has fewer than 100.

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_IRRELEVANT = {"out": None, "requires_grad": False, "layout": torch.strided, "pin_memory": False, "inplace": False}


class Tracer(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.grad_mode = torch.is_grad_enabled()
        self.changed: dict[Memory, None] = {}
        self.reads_autocast = False
        self.eager_traffic: list[Size] = []  # The bytes that each of eager PyTorch's kernels would move.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, dict(kwargs or {}))
        except UnsupportedError as error:
            raise UnsupportedError(f"fuse can't trace {_name(func)}{_user_line()}: {error}") from None

    def _call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        proxies: list[Proxy] = []
        spelling = SPELLINGS.get(func)
        if spelling is None:
            _convert((args, tuple(kwargs.values())), proxies)
            if proxies or isinstance(result := func(*args, **kwargs), torch.Tensor):
                raise UnsupportedError("it isn't a row operation that fuse knows; call it outside the function")
            return result
        if func is torch.Tensor.to:
            args = tuple(torch.device(item) if isinstance(item, str) else item for item in args)
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        destination = args[0] if spelling.kind == "update" or kwargs.pop("inplace", False) else kwargs.pop("out", None)
        if "on_host" in (getattr(spelling.build, "__kwdefaults__", None) or ()):
            kwargs["on_host"] = kwargs.get("device") is None and not any(type(a) is torch.device for a in args)
        kwargs = {_SYNONYMS.get(key, key): item for key, item in kwargs.items() if self._matters(key, item)}
        operands = _convert(tuple(item for item in args if self._matters("", item)), proxies)
        options = {key: _convert(item, proxies) for key, item in kwargs.items()}
        if spelling.autocasts and destination is None:
            operands = self._autocast(operands)
        try:
            result = spelling.build(*operands, **options)
        except TypeError:
            _check_signature(spelling, operands, options)
            raise
        if isinstance(result, Store):
            path = path_between(operands[0], result.target, (*views.VIEWS, "take"))
            return self._write(args[0], path or (), result, proxies)
        if destination is not None:
            if not torch.can_cast(result.dtype, destination.dtype):
                raise RuntimeError(f"a result of {result.dtype} can't be written to a tensor of {destination.dtype}")
            self._write(destination, (), Store(destination.node, casts.cast(result, destination.dtype)), proxies)
            return destination
        return _map_nodes(lambda node: self._proxy(node, spelling, proxies), result)

    @property
    def _is_paused(self) -> bool:
        """Whether the function has itself switched gradients off."""
        return self.grad_mode and not torch.is_grad_enabled()

    def _matters(self, key: str, item: Any) -> bool:
        if key == "device" or isinstance(item, torch.device):
            device = self.device if item is None else torch.device(item)
            if device.type != self.device.type or device.index not in (None, self.device.index):
                raise UnsupportedError(f"a tensor on {device}, while the operands are on {self.device}")
            return False
        return key not in _IRRELEVANT or item is not _IRRELEVANT[key]

    def _autocast(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        def widen(node: Node) -> Node:
            self.reads_autocast |= node.dtype != casts.wide(node.dtype)
            return casts.cast(node, casts.wide(node.dtype)) if torch.is_autocast_enabled("cuda") else node

        return _map_nodes(widen, operands)

    def _count(self, result: Node, operands: list[Proxy]) -> None:
        if len(self.eager_traffic) == MAX_STEPS:
            raise UnsupportedError(f"this is too long a chain, with over {MAX_STEPS} steps: split it in two")
        nodes = [result, *(min(proxy.node, proxy.memory.value, key=_hinted_bytes) for proxy in operands)]
        self.eager_traffic.append(expr.total(*map(_bytes, nodes)))

    def _write(self, proxy: Proxy, path: Path, store: Store, operands: list[Proxy]) -> None:
        known, memory = sizes.current(), proxy.memory
        if known.resolve(store.value.shape) != known.resolve(store.target.shape):
            shapes = [list(known.hint(node.shape)) for node in (store.value, store.target)]
            if shapes[0] != shapes[1]:
                raise RuntimeError(f"a result of shape {shapes[0]} can't be written to a tensor of shape {shapes[1]}")
        tracked = torch.is_grad_enabled() and any(operand.tracked for operand in [proxy, *operands])
        if tracked and (memory.buffer is not None or any(step.op == "take" for step in path)):
            raise UnsupportedError("an argument is changed in place while a gradient is required")
        is_hidden = self._is_paused or any(step.op == "detach" for step in proxy.path)
        if self.grad_mode and is_hidden and (tracked or memory.tracked):
            raise UnsupportedError("a value with a gradient is changed in place behind autograd's back; make a new one")
        memory.write(proxy.path + path, casts.detach(store.value) if self._is_paused else store.value)
        proxy.tracked |= tracked
        memory.tracked |= tracked
        self.changed[memory] = None
        self._count(store.value, operands[1:])

    def _proxy(self, node: Node, spelling: Spelling, operands: list[Proxy]) -> Proxy:
        tracked = torch.is_grad_enabled() and any(operand.tracked for operand in operands)
        tracked &= (node.dtype.is_floating_point or node.dtype.is_complex) and node.op != "detach"
        twin = None
        if spelling.kind != "new":
            source = operands[0]
            is_itself = node is source.node or (node.op == "copy" and node.attrs[0] and _is_contiguous(source))
            if is_itself and not (self._is_paused and spelling.kind == "view"):
                return source
            path = path_between(source.node, casts.detach(node) if self._is_paused else node)
            if path and (spelling.kind == "view" or _is_contiguous(source) or _only_splits(node)):
                return Proxy.of(source.memory, source.path + path, _view_order(source.order, path), tracked)
            if node.op in ("reshape", "copy") or (spelling.kind == "view" and node.op != "take"):
                twin = (source.memory, source.memory.value)
        if twin is None and node.op != "empty":
            self._count(node, operands)
        value = casts.detach(node) if self._is_paused and operands and node.op != "empty" else node
        order = _result_order(node, [] if spelling.contiguous else operands)
        return Proxy.of(Memory(value, self.device, twin=twin), (), order, tracked)


def _convert(item: Any, proxies: list[Proxy]) -> Any:
    if isinstance(item, Proxy):
        proxies.append(item)
        return item.node
    if isinstance(item, torch.Tensor):
        raise UnsupportedError("it uses a tensor that isn't an argument of the fused function; pass it as one")
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(_convert(part, proxies) for part in item)
    if isinstance(item, slice):
        return slice(*_convert((item.start, item.stop, item.step), proxies))
    return numbers.unwrap(item)


def _map_nodes(function: Callable[[Node], Any], item: Any) -> Any:
    if isinstance(item, list | tuple):
        parts = [_map_nodes(function, part) for part in item]
        return item._make(parts) if hasattr(item, "_make") else type(item)(parts)
    return function(item) if isinstance(item, Node) else item


def _bytes(node: Node) -> Size:
    return expr.product(elements(node), node.dtype.itemsize)


def _hinted_bytes(node: Node) -> int:
    return sizes.current().hint(_bytes(node))


def _is_contiguous(proxy: Proxy) -> bool:
    in_order = proxy.order == tuple(range(proxy.ndim))
    return in_order and proxy.memory.dense and all(step.op in ("reshape", "detach") for step in proxy.path)


def _only_splits(reshaped: Node) -> bool:
    """Whether each new axis lies within one old axis. Such a reshape never copies."""
    known = sizes.current()
    old, new = (
        {known.resolve(expr.product(*node.shape[:stop])) for stop in range(node.ndim + 1)}
        for node in (reshaped.operands[0], reshaped)
    )
    return old <= new


def _view_order(order: tuple[int, ...], path: Path) -> tuple[int, ...]:
    for step in path:
        if step.op == "permute":
            order = tuple(step.attrs.index(axis) for axis in order)
        elif step.op in ("reshape", "expand"):
            # A change to the last axes alone leaves the order of those before them.
            moved = max((place + 1 for place, axis in enumerate(order) if axis != place), default=0)
            old, new = (sizes.current().resolve(node.shape[:moved]) for node in (step.operands[0], step))
            order = (*order[:moved], *range(moved, step.ndim)) if old == new else tuple(range(step.ndim))
    return order


def _result_order(node: Node, operands: list[Proxy]) -> tuple[int, ...]:
    """A pointwise result is laid out like its first operand of full size. All others are contiguous."""
    if node.op not in ("cat", "take", "reshape") and not (node.op == "copy" and node.attrs[0]):
        known = sizes.current()
        for operand in operands:
            if known.resolve(operand.node.shape) == known.resolve(node.shape):
                return operand.order
    return tuple(range(node.ndim))


def _check_signature(spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(spelling.build).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"this form of the call ({error})") from None


def _name(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def _user_line() -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "fusechain"):
        frame = frame.f_back
    return f" ({frame.f_code.co_filename}, line {frame.f_lineno})" if frame else ""

"""The mode that turns each PyTorch call into nodes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..graph import sizes, strides
from ..graph.chain import Store, topological
from ..graph.errors import UnsupportedError
from ..graph.nodes import Copy, Detach, Empty, Gather, Node, Reshape, View, detach
from ..graph.strides import Strides
from ..graph.tree import leaves, map_leaves
from ..steps import DECOMPOSITIONS, Decomposition, casts
from ..steps.arithmetic import where
from ..steps.registry import keep_for_backward
from . import eager, effects, numbers
from .frames import assigned_variable, user_line
from .memory_format import IMAGE_AXES, resized
from .proxy import Memory, Path, Proxy, in_tracer, path_between

MAX_STEPS = 2000  # Of those that eager PyTorch would launch a kernel for. A transformer block has fewer than 100.

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_CHANNELS_LAST: dict[Any, int] = {torch.channels_last: 4, torch.channels_last_3d: 5}
_TAKE_A_FORMAT = (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone)
_IRRELEVANT = {"out": None, "requires_grad": False, "layout": torch.strided, "pin_memory": False, "inplace": False}


class Tracer(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.grad_mode = torch.is_grad_enabled()
        self.changed: dict[Memory, None] = {}
        self.reads_autocast = False
        self.saved: set[Memory] = set()  # What eager PyTorch would keep for its backward.
        self.eager_traffic: list[list[tuple[Node, ...]]] = []  # See `Trace.eager_traffic`.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with effects.unwatched():
            try:
                return args[0](*args[2:]) if func is in_tracer else self._call(func, args, dict(kwargs or {}))
            except UnsupportedError as error:
                what = "this" if func is in_tracer else _name(func)
                effects.refuse(f"fuse can't trace {what}{user_line()}: {error}")
            except Exception as error:
                if func is not in_tracer:
                    effects.note_error(error)
                raise

    def _call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is keep_for_backward:
            return self.saved.add(*(proxy.memory for proxy in _proxies(args)))
        decomposition = DECOMPOSITIONS.get(func)
        if decomposition is None:
            if _proxies((args, kwargs)) or isinstance(result := func(*args, **kwargs), torch.Tensor):
                raise UnsupportedError("it isn't a row operation that fuse knows; call it outside the function")
            return result
        if kwargs.get("memory_format") in _CHANNELS_LAST and func in _TAKE_A_FORMAT and args:
            return self._channels_last(func, args[0], kwargs["memory_format"])
        if func is torch.Tensor.to:
            args = tuple(torch.device(item) if isinstance(item, str) else item for item in args)
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        names_device = kwargs.get("device") is not None or any(type(item) is torch.device for item in args)
        args = tuple(item for item in args if self._matters("", item))
        kwargs = {key: item for key, item in kwargs.items() if self._matters(key, item)}
        call = (args, dict(kwargs))
        destination = (
            args[0] if decomposition.kind == "update" or kwargs.pop("inplace", False) else kwargs.pop("out", None)
        )
        if "on_host" in (getattr(decomposition.build, "__kwdefaults__", None) or ()):
            kwargs["on_host"] = not names_device
        proxies = _proxies((args, kwargs))
        if torch.is_grad_enabled() and not self.grad_mode and any(proxy.tracked for proxy in proxies):
            raise UnsupportedError("the function switches gradients on; do that outside it")
        given = map_leaves(_unwrapped, (args, {_SYNONYMS.get(key, key): item for key, item in kwargs.items()}))
        result, examples = _build(decomposition, *given), list[torch.Tensor]()
        if isinstance(result, Store):
            path = path_between(given[0][0], result.target, View | Gather)
            self._write(args[0], path or (), result, proxies)
            return args[0] if func.__name__.endswith("copy_") else None
        if isinstance(destination, Proxy) and isinstance(
            result, Node
        ):  # A size of 1 can't grow past the destination's.
            for own, wanted in zip(reversed(result.shape), reversed(destination.node.shape)):
                if sizes.current().hint(own) == sizes.current().resolve(wanted) == 1:
                    sizes.current().pin(own)
        if decomposition.probe and proxies and not (decomposition.kind == "maybe view" and result is proxies[0].node):
            probe = func if decomposition.probe is True else decomposition.probe
            result, examples = self._as_in_eager(result, decomposition, given, probe, call, destination is not None)
        if destination is not None:
            if result.dtype == torch.bool and destination.tracked and torch.is_grad_enabled():
                raise UnsupportedError("a truth value written over a value that has a gradient")
            is_narrowed = result.dtype != destination.dtype and not destination.dtype.is_floating_point
            if is_narrowed and func.__name__.startswith(("clamp", "clip")):
                raise UnsupportedError("bounds of a wider dtype in place, which PyTorch's devices treat differently")
            self._write(destination, (), Store(destination.node, casts.cast(result, destination.dtype)), proxies)
            return destination
        may_be_view = decomposition.kind == "view" or (
            decomposition.kind == "maybe view" and result is not proxies[0].node
        )
        if may_be_view and not examples and _is_image_view(result, proxies[0]):
            examples = eager.views_of(func, call)
        each = iter(examples)
        return map_leaves(lambda x: self._proxy(x, decomposition, proxies, next(each, None), names_device), result)

    def _channels_last(self, func: Callable[..., Any], x: Proxy, memory_format: torch.memory_format) -> Any:
        if x.ndim != (axes := _CHANNELS_LAST[memory_format]):
            raise RuntimeError(f"this memory format needs a tensor with {axes} axes, but got {x.ndim}")
        sizes.current().meets_image = True
        moved = self._call(torch.movedim, (x, 1, -1), {})
        packed = self._call(func, (moved,), {"memory_format": torch.contiguous_format})
        if packed is moved:
            return x
        image = self._call(torch.movedim, (packed, -1, 1), {})
        image.real_strides = eager.views_of(func, ((x,), {"memory_format": memory_format}))[0].stride()
        return image

    def _as_in_eager(
        self,
        result: Any,
        decomposition: Decomposition,
        given: Any,
        probe: Callable[..., Any],
        call: Any,
        is_in_place: bool,
    ) -> tuple[Any, list[torch.Tensor]]:
        """Raise what PyTorch would raise. Returns the result in PyTorch's dtypes, and PyTorch's own tiny results."""
        has_halves = any(proxy.dtype in (torch.float16, torch.bfloat16) for proxy in _proxies(call))
        is_listed = decomposition.kind == "product" or (has_halves and decomposition.kind == "new")
        may_autocast = is_listed and self.device.type != "meta"
        self.reads_autocast |= may_autocast
        is_autocast = may_autocast and torch.is_autocast_enabled(self.device.type)
        needs_device = is_autocast or (decomposition.asks_device and self.device.type == "cuda")
        answer = eager.ask(probe, call, self.device, needs_device=needs_device)
        self.saved.update(answer.saved)
        dtypes = _dtypes(answer.results)
        if is_autocast and not is_in_place and _dtypes(result) != dtypes:
            dtype = dtypes[0] if decomposition.kind == "product" else None
            result = _build(decomposition, *map_leaves(lambda leaf: _autocast(leaf, dtype), given))
        if not is_in_place and _dtypes(result) != dtypes:
            raise UnsupportedError(f"this form of the call, which gives {dtypes[0]} in PyTorch")
        return result, answer.results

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

    def _count(self, result: Node, operands: list[Proxy]) -> None:
        if len(self.eager_traffic) == MAX_STEPS:
            raise UnsupportedError(f"this is too long a chain, with over {MAX_STEPS} steps: split it in two")
        self.eager_traffic.append([(result,), *((proxy.node, proxy.memory.value) for proxy in operands)])

    def _write(self, proxy: Proxy, path: Path, store: Store, operands: list[Proxy]) -> None:
        known, memory = sizes.current(), proxy.memory
        if known.resolve(store.value.shape) != known.resolve(store.target.shape):
            shapes = [list(known.hint(node.shape)) for node in (store.value, store.target)]
            if shapes[0] != shapes[1]:
                raise RuntimeError(f"a result of shape {shapes[0]} can't be written to a tensor of shape {shapes[1]}")
        tracked = torch.is_grad_enabled() and any(operand.tracked for operand in [proxy, *operands])
        if tracked and (memory.buffer is not None or any(isinstance(step, Gather) for step in path)):
            raise UnsupportedError("an argument is changed in place while a gradient is required")
        is_hidden = self._is_paused or any(isinstance(step, Detach) for step in proxy.path)
        if self.grad_mode and is_hidden and (tracked or memory.tracked):
            raise UnsupportedError("a value with a gradient is changed in place behind autograd's back; make a new one")
        value = store.value
        if value is not store.target and any(value is operand.node for operand in operands):
            value = casts.clone(value)  # A result needs a node of its own, at which its gradient can be observed.
        if tracked and proxy.tracked and not _has_gradient(value, store.target):
            value = where(casts.as_node(False, torch.bool), store.target, value)  # It still has one, of zero.
        memory.write(proxy.path + path, detach(value) if self._is_paused else value)
        proxy.tracked |= tracked
        memory.tracked |= tracked
        self.changed[memory] = None
        self._count(store.value, operands[1:])

    def _proxy(
        self, node: Node, decomposition: Decomposition, operands: list[Proxy], example: Any, moves: bool
    ) -> Proxy:
        """The `example`, if there is one, lies in memory as PyTorch's result does."""
        tracked = torch.is_grad_enabled() and any(operand.tracked for operand in operands)
        tracked &= (node.dtype.is_floating_point or node.dtype.is_complex) and not isinstance(node, Detach)
        tracked &= decomposition.kind != "factory"
        memory = Memory(node, self.device)
        shape = sizes.current().hint(node.shape)
        order = None if example is None else eager.order_like(example, shape)
        if decomposition.kind in ("view", "maybe view") and not (moves and operands[0].device != self.device):
            source = operands[0]
            if (view := self._view(node, decomposition, source, tracked, example)) is not None:
                return view
            memory.copy_of = source.memory if not isinstance(node, Gather) else None
            is_part = (
                source.dtype.is_complex and not decomposition.probe and not isinstance(node, Reshape)
            )  # Such as `real`.
            if (decomposition.kind == "view" or is_part) and not isinstance(node, Gather):
                memory.viewed, order = source, source.strides.order if node.ndim == source.ndim else None
            if (
                memory.viewed is not None
                or isinstance(node, Reshape)
                or (isinstance(node, Copy) and node.is_contiguous)
            ):
                memory.twin = (source.memory, source.memory.value)
        elif any(node is operand.node for operand in operands):
            memory.value = casts.clone(node)
        if memory.twin is None and not isinstance(node, Empty):
            self._count(node, operands)
        if self._is_paused and operands and not isinstance(node, Empty):
            memory.value = detach(node)
        is_widened = casts.convert.made(node) and node.dtype.itemsize > node.operands[0].dtype.itemsize
        if node.operands and not is_widened and (label := assigned_variable()):
            memory.value = replace(memory.value, label=label)
        layout = strides.dense(node.shape, order)
        memory.order = layout.order
        real_strides = () if example is None else resized(example.shape, example.stride(), shape)
        return Proxy.of(memory, (), layout, tracked, real_strides)

    def _view(
        self, node: Node, decomposition: Decomposition, source: Proxy, tracked: bool, example: Any
    ) -> Proxy | None:
        """The result, if it certainly shares the memory of `source`."""
        resolve = sizes.current().resolve
        is_packed = isinstance(node, Copy) and node.is_contiguous and node.operands[0] is source.node
        if decomposition.kind == "maybe view" and (
            node is source.node
            or (is_packed and strides.is_contiguous(resolve(node.shape), Strides(*resolve(source.strides))))
        ):
            return source
        if node is source.node:  # PyTorch makes a new view, which has a gradient of its own.
            node = Reshape((node,), node.shape, node.dtype)
        path, layout = path_between(source.node, detach(node) if self._is_paused else node), source.strides
        for step in path or ():
            found = strides.of_view(step, layout, resolve)
            if found is None and decomposition.kind == "maybe view":
                return None
            layout = found or _as_in_this_call(step, layout)
        real_strides = () if example is None else example.stride()
        return Proxy.of(source.memory, source.path + path, layout, tracked, real_strides) if path else None


def _as_in_this_call(view: Node, source: Strides) -> Strides:
    """For a `view` that only some sizes allow. Its strides become symbols, so that it never passes for contiguous."""
    known = sizes.current()
    if (found := strides.of_view(view, source, known.hint)) is None:
        raise RuntimeError("this view needs other strides than the tensor has; use reshape")
    return Strides(tuple(step and known.new(known.hint(step)) for step in found.steps), found.order)


def _is_image_view(result: Any, source: Proxy) -> bool:
    """Whether it is a view or a reshape of a tensor that may be channels-last, or one that gives an image."""
    nodes = list(leaves(result))
    is_image = eager.has_real_layout(source) or any(node.ndim in IMAGE_AXES for node in nodes)
    return is_image and all(path_between(source.node, node) is not None for node in nodes)


def _proxies(tree: Any) -> list[Proxy]:
    tensors = [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]
    if not all(isinstance(tensor, Proxy) for tensor in tensors):
        raise UnsupportedError("it uses a tensor that isn't an argument of the fused function; pass it as one")
    return tensors  # type: ignore[return-value]


def _unwrapped(leaf: Any) -> Any:
    if isinstance(leaf, slice):
        return slice(*map(_unwrapped, (leaf.start, leaf.stop, leaf.step)))
    return leaf.node if isinstance(leaf, Proxy) else numbers.unwrap(leaf)


def _has_gradient(value: Node, source: Node) -> bool:
    return source in topological([value], lambda node: node.operands if node.dtype.is_floating_point else ())


def _autocast(leaf: Any, dtype: torch.dtype | None) -> Any:
    return casts.cast(leaf, dtype or casts.wide(leaf.dtype)) if isinstance(leaf, Node) else leaf


def _dtypes(result: Any) -> list[torch.dtype]:
    return [node.dtype for node in leaves(result)]


def _build(decomposition: Decomposition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return decomposition.build(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(decomposition.build).bind(*args, **kwargs)
        except TypeError as error:
            raise UnsupportedError(f"this form of the call ({error})") from None
        raise


def _name(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name

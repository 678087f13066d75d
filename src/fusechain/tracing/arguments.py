"""A call's arguments: proxies for the trace, and the Python that checks a later call and unpacks it."""

from __future__ import annotations

import functools
import itertools
import numbers as abstract
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..graph import expr, sizes, strides, tree
from ..graph.code import Code
from ..graph.errors import UnsupportedError
from ..graph.expr import Expr, Order
from ..graph.nodes import Buffer, Node, buffer
from ..internals import pytorch
from ..steps import casts, complex_numbers
from . import guards, numbers
from .closure_scan import ClosureScan
from .memory_format import IMAGE_AXES, may_be_channels_last, pattern
from .proxy import Memory, Proxy

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


@dataclass(frozen=True)
class Input:
    variable: str
    tensor: torch.Tensor
    node: Buffer


def same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b:
        return True
    if not PLAIN.issuperset((type(a), type(b))):  # Others have no address to compare.
        return False
    if a.data_ptr() != b.data_ptr() or a.dtype != b.dtype or a.shape != b.shape or a.is_meta or not a.numel():
        return False
    return all(p == q or size == 1 for p, q, size in zip(a.stride(), b.stride(), a.shape))


class Arguments:
    """It writes the first part of a plan."""

    def __init__(
        self,
        code: Code,
        device: torch.device,
        merged: Sequence[torch.Tensor] = (),
        unbatched: Collection[int] = (),
        *,
        has_images: bool = False,
    ) -> None:
        """Arguments that are the same view as one in `merged` become one. Operands at `unbatched` stay 1 long.

        With `has_images`, axis 1 of an operand with four axes or more counts columns, and its later axes count rows.
        """
        self.has_images = has_images
        self.code, self.device, self._merged, self._unbatched = code, device, merged, unbatched
        self.operands: list[Input] = []
        self.proxies: list[Proxy] = []  # One for each operand.
        self.numbers: list[tuple[str, Expr]] = []
        self.names: dict[Expr, str] = {}
        self.scan: ClosureScan | None = None  # What it has found decides which questions about a tensor need a guard.
        self._guarded: set[tuple[int, str]] = set()
        self._listed: set[Node] = set()

    def visit(self, value: Any, variable: str, name: str, *, in_sequence: bool = False) -> Any:
        """The stand-in for `value`, which a plan holds in `variable`."""
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, variable, name)
        if isinstance(value, torch.SymInt):
            return self.number(example_value(value), variable, name)
        if isinstance(value, torch.SymFloat):
            return self.number(float(value), f"float({variable})", name)
        # An int in a sequence is a length or a size, so it is a run-time value. Any other int shapes the chain.
        if isinstance(value, abstract.Real) and not tree.is_singleton(value):
            convert: Any = int if isinstance(value, abstract.Integral) else float
            if convert is float or in_sequence:
                self.code.require(f"type({variable}) is {self.code.constant(kind)}")
                source = variable if kind is convert else f"{convert.__name__}({variable})"
                return self.number(convert(value), source, name)
            if kind is not int:
                self.code.require(f"type({variable}) is {self.code.constant(kind)} and {variable} == {convert(value)}")
                return convert(value)
        found = tree.branch(value)
        is_known = isinstance(value, list | tuple) or kind is dict or (found and found.is_record)
        if not found or not is_known or (tree.is_frozen(value) and tree.is_constant(value)):
            self.code.require(guards.condition(self.code, value, variable, f"the argument {name}"))
            return value
        self.code.require(guards.same_structure(self.code, value, found, variable))
        items = []
        for key, item in zip(found.keys, found.items):
            part = self.code.assign(
                label := str(key) if kind is dict else f"{name}_{key}",
                guards.item_source(self.code, found, variable, key),
            )
            items.append(self.visit(item, part, label, in_sequence=isinstance(value, list | tuple)))
        return found.rebuild(items) if found.is_record or kind is dict else kind(items)

    def require_captured(self, scan: ClosureScan) -> None:
        """Check what the function and its arguments read from outside, unless it is checked already."""
        for position, reference in scan.references.items():
            if position not in self._guarded:
                self._guarded.add(position)
                source = reference.source(self.code)
                self.code.require(guards.condition(self.code, reference.value, source, reference.label))

    def require_memory_formats(self) -> None:
        """Check what a plan's check of the strides passes over, where the layout of a result can depend on it."""
        known = sizes.current()
        for operand, proxy in zip(self.operands, self.proxies):
            shape = known.hint(operand.node.shape)
            if len(shape) != proxy.ndim or len(shape) not in IMAGE_AXES:
                continue
            if self.has_images or may_be_channels_last(shape, proxy.real_strides):
                own = f"{self.code.constant(_pattern_of)}({operand.variable})"
                self.code.require(f"{own} == {pattern(shape, proxy.real_strides)}")
            elif known.joins_channels or shape[-1] == 1:  # With one channel or pixel, any strides pass for contiguous.
                self.code.require(f"not {self.code.constant(_may_be_channels_last)}({operand.variable})")

    def on_device(self, used: Collection[Node]) -> list[Input]:
        """The operands, with those on the host copied to the device. One that was only read as numbers is left out."""
        operands = []
        for operand in self.operands:
            if operand.tensor.device == self.device or operand.tensor.is_meta:
                operands.append(operand)
            elif operand.node in used or operand.node not in self._listed:
                moved = self.code.assign("moved", f"{operand.variable}.to({self.code.constant(self.device)})")
                operands.append(replace(operand, variable=moved, tensor=operand.tensor.to(self.device)))
        return operands

    def doubt_widths(self) -> None:
        """A last axis may count tokens if it is as long as a leading axis of an operand with more axes."""
        known = sizes.current()
        for a, b in itertools.permutations((operand.node.shape for operand in self.operands), 2):
            if 1 < len(a) < len(b) and not self.has_images and known.hint(a[-1]) in known.hint(b[:-1]):
                known.doubtful.update(expr.symbols(a[-1]))

    def number(self, value: float, source: str, name: str) -> Any:
        symbol = sizes.current().new(value)
        self.names[symbol] = name
        self.numbers.append((source, symbol))
        return numbers.wrap(symbol)

    def _tensor(self, tensor: torch.Tensor, variable: str, name: str) -> Proxy:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise UnsupportedError(f"{name} isn't an ordinary strided tensor")
        is_on_host = tensor.is_cpu and self.device.type != "cpu"
        is_any_plain = type(tensor) in PLAIN and not (self.scan and self.scan.has_user_code)
        plain = self.code.constant(PLAIN if is_any_plain else {type(tensor)}, "tensor_types")
        dtype, device = map(self.code.constant, (tensor.dtype, tensor.device if is_on_host else self.device))
        self.code.require(
            f"type({variable}) in {plain} and {variable}.dtype is {dtype} and {variable}.device == {device}"
        )
        if is_on_host and not tensor.ndim:
            return self._host_scalar(tensor, variable, name)
        repeated = self._repeated(tensor, variable)
        proxy = self._operand(tensor, variable, name) if repeated is None else repeated
        if is_on_host and repeated is None:
            proxy.memory.device = tensor.device
            proxy.memory.as_numbers = functools.partial(self._as_numbers, self.operands[-1], name)
        proxy.is_parameter = isinstance(tensor, torch.nn.Parameter)
        proxy.attribute = functools.cache(functools.partial(self._attribute, tensor, variable, name))
        return proxy

    def _repeated(self, tensor: torch.Tensor, variable: str) -> Proxy | None:
        """The stand-in for an argument that is the same as an earlier one, where that matters."""
        asks_identity = self.scan and self.scan.asks_identity
        for operand, proxy in zip(self.operands, self.proxies):
            if asks_identity and operand.tensor.dtype == tensor.dtype:
                self.code.require(f"{variable} is {'' if tensor is operand.tensor else 'not '}{operand.variable}")
                if tensor is operand.tensor:
                    return proxy
        for operand, proxy in zip(self.operands, self.proxies):
            if any(same_view(tensor, other) for other in self._merged) and same_view(tensor, operand.tensor):
                first = operand.variable
                self.code.require(f"{variable} is {first} or {self.code.constant(same_view)}({variable}, {first})")
                twin = Proxy.of(proxy.memory, (), proxy.strides, tensor.requires_grad, proxy.real_strides)
                return twin if asks_identity else proxy
        return None

    def _operand(self, tensor: torch.Tensor, variable: str, name: str) -> Proxy:
        is_complex = tensor.is_complex()
        if is_complex:
            tensor = _real_pairs(tensor)
            variable = self.code.assign("pairs", f"{self.code.constant(_real_pairs)}({variable})")
        known, last = sizes.current(), tensor.ndim - 1 - is_complex
        # An index tensor's last axis counts tokens, and any other's counts columns.
        has_columns = tensor.dtype not in (torch.int32, torch.int64, torch.bool)
        actual, steps = (tuple(map(example_value, values)) for values in (tensor.shape, tensor.stride()))
        is_image = self.has_images and tensor.ndim >= 4 and not is_complex
        columns = [1] if is_image else range(last, tensor.ndim)
        shape = tuple(known.new(size, width=has_columns and axis in columns) for axis, size in enumerate(actual))
        known.note_rows(shape[2:] if is_image else ())
        self.names |= {symbol: f"{name}_dim{axis}" for axis, symbol in enumerate(shape)}
        if len(self.operands) in self._unbatched:
            known.pin(shape[0])
        layout = strides.of_tensor(shape, actual, steps, len(self.operands))
        gaps = {Expr("stride", (len(self.operands), axis)): step for axis, step in enumerate(steps)}
        known.hints |= {symbol: step for symbol, step in gaps.items() if symbol in layout.steps}
        node = buffer(name, shape, tensor.dtype, layout.order)
        memory = Memory(node, self.device, node)
        if is_complex:
            value = complex_numbers.from_pairs(node)
            memory, layout = Memory(value, self.device, twin=(memory, node)), strides.dense(value.shape)
        self.operands.append(Input(variable, tensor, node))
        self.proxies.append(Proxy.of(memory, (), layout, tensor.requires_grad, () if is_complex else steps))
        return self.proxies[-1]

    def _host_scalar(self, tensor: torch.Tensor, variable: str, name: str) -> Proxy:
        """A kernel takes it as it does a Python number."""
        self.code.require(
            f"not {variable}.ndim and not ({variable}.requires_grad and {self.code.constant(torch.is_grad_enabled)}())"
        )
        convert = float if tensor.is_floating_point() else int
        number = self.number(convert(tensor), f"{convert.__name__}({variable})", name)
        value = casts.placed(casts.as_node(numbers.unwrap(number), tensor.dtype), on_host=True)
        return Proxy.of(Memory(value, tensor.device, as_numbers=lambda: number), (), strides.dense(()), False)

    def _as_numbers(self, operand: Input, name: str) -> Any:
        """`tolist` of an argument on the host."""
        self.code.require(f"{operand.variable}.shape == {tuple(map(sizes.current().pin, operand.node.shape))}")
        self._listed.add(operand.node)
        return self.visit(operand.tensor.tolist(), self.code.assign("listed", f"{operand.variable}.tolist()"), name)

    def _attribute(self, tensor: torch.Tensor, variable: str, name: str, key: str) -> Any:
        """What a user has stored on a tensor."""
        if type(tensor) not in PLAIN:
            raise UnsupportedError(f"{name}.{key} is hidden by torch.compile or a DTensor; pass it as an argument")
        if not hasattr(tensor, key):
            self.code.require(f"not hasattr({variable}, {key!r})")
            raise AttributeError(f"'Tensor' object has no attribute {key!r}")
        found = self.code.assign("attribute", f"getattr({variable}, {key!r}, MISS)")
        return self.visit(getattr(tensor, key), found, f"{name}_{key}")


def _real_pairs(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj())


def example_value(size: Any) -> int:
    """The value of a size, without a guard if it is symbolic. One that depends on data is taken to be large."""
    if not isinstance(size, torch.SymInt):
        return size
    return 8192 if (hint := pytorch.size_hint(size)) is None else int(hint)


def order_of(tensor: torch.Tensor) -> Order:
    """That of its axes in memory."""
    return strides.memory_order(*_shape_and_strides(tensor))


def _pattern_of(tensor: torch.Tensor) -> Any:
    return pattern(*_shape_and_strides(tensor))


def _may_be_channels_last(tensor: torch.Tensor) -> bool:
    return may_be_channels_last(*_shape_and_strides(tensor))


def _shape_and_strides(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """It adds no guard for a compiler's open sizes."""
    if type(tensor) in PLAIN:
        return tensor.shape, tensor.stride()
    return tuple(map(example_value, tensor.shape)), tuple(map(example_value, tensor.stride()))
